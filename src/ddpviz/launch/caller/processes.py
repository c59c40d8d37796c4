"""Hands out fresh processes: forked from a fork server where that is safe, spawned ahead elsewhere."""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import IO, Any, Protocol, cast

import psutil

from ddpviz.launch.caller import environment
from ddpviz.launch.protocol import REQUEST_BYTES, WORTH_PRELOADING

METHOD_VARIABLE = "DDPVIZ_START_METHOD"
MOST_SPARES = 4  # each holds its own copy of torch
IDLE_SECONDS = 120.0  # then what was kept for the next run ends, as it holds more memory than its caller


class StartError(RuntimeError):
    """No process could be made for a rank."""


class Process(Protocol):
    """A process that waits for a Job on `orders`."""

    orders: Any  # this and `reports` are connections of multiprocessing's
    reports: Any
    output: IO[bytes]

    def wait_for_pid(self) -> int: ...

    def wait_for_exit(self) -> int | None:
        """Its exit code, where that can be known."""


def start_method() -> str:
    # macOS has fork, but its system libraries do not survive one.
    method = os.environ.get(METHOD_VARIABLE) or ("fork" if sys.platform == "linux" else "spawn")
    known = ("fork", "spawn") if sys.platform == "linux" else ("spawn",)
    if method not in known:
        raise ValueError(f"{METHOD_VARIABLE} is {method!r}; here it must be {' or '.join(known)}.")
    return method


def _python(module: str, argument: object) -> list[str]:
    # Without the working folder, where a learner's file could hide a module that torch needs.
    path = [entry for entry in sys.path if isinstance(entry, str) and entry]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import main; main({argument!r})"
    return [sys.executable, "-u", "-c", code]  # -u reaches C's buffers too


class _ForkServer:
    def __init__(self, variables: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        # Packets keep each request together with its pipes.
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                _python("ddpviz.launch.rank.fork_server", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=variables,
                start_new_session=True,  # out of reach of Ctrl-C and of a kernel's interrupt
            )
        # It outlives its replacement for as long as one of its ranks is running.
        self.close = weakref.finalize(self, self._close, os.getpid(), self.process, self.control, self.log)

    @staticmethod
    def _close(owner: int, process: subprocess.Popen, control: socket.socket, log: IO[bytes]) -> None:
        control.close()
        log.close()
        if os.getpid() == owner:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)  # time to end its ranks, unless it is still importing
            process.kill()
            process.wait()


class _Forked:
    def __init__(self, fork_server: _ForkServer, libraries: list[str], folders: list[str | None]) -> None:
        self._fork_server = fork_server
        (orders, self.orders), (self.reports, reports) = Pipe(duplex=False), Pipe(duplex=False)
        output, status = os.pipe(), os.pipe()
        self.output: IO[bytes] = os.fdopen(output[0], "rb")
        self._status = os.fdopen(status[0], "rb")
        theirs = [_descriptor(orders), _descriptor(reports), output[1], status[1]]
        request = pickle.dumps((libraries, folders))
        assert len(request) <= REQUEST_BYTES
        with suppress(OSError):  # a dead fork server shows in wait_for_pid
            socket.send_fds(fork_server.control, [request], theirs)
        for pipe in theirs:
            os.close(pipe)

    def wait_for_pid(self) -> int:
        if line := self._status.readline():
            self._pid = int(line)
            return self._pid
        self._status.close()
        with suppress(subprocess.TimeoutExpired):
            self._fork_server.process.wait(1)  # so that the next run sees that it is dead
        said = ""
        with suppress(ValueError, OSError):  # it was closed, with the request of a cancelled run unanswered
            said = os.pread(self._fork_server.log.fileno(), 20_000, 0).decode(errors="replace")
        raise StartError(f"The process that starts ranks ended before it could.\n{said}".strip())

    def wait_for_exit(self) -> int | None:
        with self._status:
            if line := self._status.readline():
                return int(line)
        # The fork server died. Its ranks go on, but they are nobody's children now.
        with suppress(psutil.Error):
            orphan = psutil.Process(self._pid)
            while orphan.is_running() and orphan.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
        return None


class _Spawned:
    def __init__(self, variables: dict[str, str], libraries: list[str] | None) -> None:
        (orders, self.orders), (self.reports, reports) = Pipe(duplex=False), Pipe(duplex=False)
        theirs = _descriptor(orders), _descriptor(reports)
        self.process = subprocess.Popen(
            _python("ddpviz.launch.rank.main", libraries),
            stdin=theirs[0],
            stdout=theirs[1],
            stderr=subprocess.PIPE,
            env=variables,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        for pipe in theirs:
            os.close(pipe)
        self.output = cast(IO[bytes], self.process.stderr)

    def wait_for_pid(self) -> int:
        return self.process.pid

    def wait_for_exit(self) -> int:
        return self.process.wait()

    def discard(self) -> None:
        self.process.kill()
        self.process.communicate()


def _descriptor(end: Any) -> int:
    """Turns one end of a pipe into a file descriptor, to give to a new process."""
    if sys.platform == "win32":
        import msvcrt

        handle, end._handle = end.fileno(), None
        return msvcrt.open_osfhandle(handle, 0)
    with end:
        return os.dup(end.fileno())


def without_torch() -> Process:
    """For a command, whose own processes import it."""
    return _Spawned(environment.inherited(), None)


class ProcessPool:
    """What is kept between runs, so that the next one need not wait for `import torch`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fork_server: _ForkServer | None = None
        self._spares: list[_Spawned] = []
        self._loaded_under: object = None
        self._used: set[str] = set()
        self._runs = 0
        self._idle_timer: threading.Timer | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Round each run. The pool is emptied once it has had none for IDLE_SECONDS."""
        with self._lock:
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                self._restart_idle_timer()

    def take(self, count: int, folders: list[str | None]) -> list[Process]:
        """The fork server removes `folders` if the caller is killed."""
        with self._lock:
            if fork_server := self._load(count):
                return [_Forked(fork_server, self._libraries(), folders) for _ in range(count)]
            return [self._spares.pop(0) for _ in range(count)]

    def warm_up(self) -> None:
        """Start loading torch for a first run of two ranks."""
        with self._lock:
            self._restart_idle_timer()
            self._load(2)

    def prepare(self, count: int, used: Iterable[str]) -> None:
        """Get ready for another run like the last, while the learner reads its result."""
        with self._lock:
            self._used.update(used)
            if self._loaded_under == ("spawn", environment.read_at_import(environment.inherited())):
                self._top_up(min(count, MOST_SPARES))

    def empty(self) -> None:
        self._fork_server = self._loaded_under = None
        while self._spares:
            self._spares.pop().discard()

    def disown(self) -> None:
        """In a fork of the caller, whose copy of the socket would hide the caller's death."""
        if self._fork_server:
            self._fork_server.control.close()
        vars(self).update(vars(ProcessPool()))

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = threading.Timer(IDLE_SECONDS, self._end_if_idle)
        self._idle_timer.name, self._idle_timer.daemon = "ddpviz idle timer", True
        self._idle_timer.start()

    def _end_if_idle(self) -> None:
        with self._lock:
            if self._runs or self._idle_timer is not threading.current_thread():
                return
            if self._fork_server:
                self._fork_server.close()  # a finished run may still refer to it
            self.empty()

    def _load(self, count: int) -> _ForkServer | None:
        variables, method = environment.inherited(), start_method()
        conditions = method, environment.read_at_import(variables)
        if conditions != self._loaded_under:
            self.empty()
            self._loaded_under = conditions
        if method == "spawn":
            self._top_up(count)
        elif self._fork_server is None or self._fork_server.process.poll() is not None:
            self._fork_server = _ForkServer(variables)
        return self._fork_server

    def _top_up(self, count: int) -> None:
        for dead in [spare for spare in self._spares if spare.process.poll() is not None]:
            self._spares.remove(dead)
            dead.discard()
        while len(self._spares) < count:
            self._spares.append(_Spawned(environment.inherited(), self._libraries()))

    def _libraries(self) -> list[str]:
        return [name for name in WORTH_PRELOADING if name in sys.modules or name in self._used]


pool = ProcessPool()
atexit.register(pool.empty)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.disown)
