"""A process's connection to the caller."""

import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection as connections
from typing import Any, NoReturn

from ddpviz.launch.process_tree import kill_descendants, kill_group
from ddpviz.launch.protocol import ADDRESS_VARIABLE, KEY_VARIABLE, Job, Posted, receive
from ddpviz.launch.rank.tracebacks import current_stack
from ddpviz.launch.scratch import remove_scratch

_of_rank_0: list["Connection"] = []


def post(value: object) -> None:
    """Inside a function's rank 0: passes `value` to the caller's `on_post`. On other ranks it does nothing."""
    for connection in _of_rank_0:
        connection.report(Posted(value))


class Connection:
    def __init__(self, orders: Iterator[Any], write: Callable[[object], None]) -> None:
        self._orders, self._write = orders, write
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._folders: list[str | None] = []

    @classmethod
    def on_standard_streams(cls) -> "Connection":
        """For a process that the caller started, with pipes for orders and reports as input and output."""
        connection = cls(receive(_pipe(0)), _pipe(1).send)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
        return connection

    @classmethod
    def dial(cls, variables: dict[str, str]) -> "Connection":
        """For a process that the program started."""
        try:
            channel = connections.Client(
                variables[ADDRESS_VARIABLE], authkey=variables[KEY_VARIABLE].encode()
            )
            channel.send(os.getpid())
        except (OSError, EOFError):
            print("The ddpviz run that this process belongs to is over.", file=sys.stderr, flush=True)
            os._exit(1)
        if hasattr(os, "register_at_fork"):  # a fork's copy would hide this process's death
            os.register_at_fork(after_in_child=channel.close)
        return cls(receive(channel), channel.send)

    @property
    def is_ours(self) -> bool:
        """False in a fork of the process, such as a DataLoader worker."""
        return os.getpid() == self._pid

    def wait_for_job(self) -> Job:
        job: Job = next(self._orders, None) or self._leave()
        self._folders = [job.scratch, job.series]
        _of_rank_0[:] = [self] if job.rank == 0 else []
        threading.Thread(target=self._obey, name="ddpviz orders", daemon=True).start()
        return job

    def report(self, message: object) -> None:
        if self.is_ours:
            with self._lock:
                try:
                    self._write(message)
                except OSError:
                    self._leave()

    def report_changes(self, measure: Callable[[], object], interval: float) -> None:
        """Tell the caller of progress whenever `measure` gives something new."""

        def poll() -> None:
            last = measure()
            while True:
                time.sleep(interval)
                if last != (last := measure()):
                    self.report([])

        threading.Thread(target=poll, name="ddpviz progress", daemon=True).start()

    def wait_to_be_ended(self) -> NoReturn:
        while True:
            time.sleep(60)

    def _obey(self) -> None:
        for _ in self._orders:
            self.report(current_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        self._leave()

    def _leave(self) -> NoReturn:
        """The caller is gone, so nobody else will clear up."""
        kill_descendants(self._pid)
        remove_scratch(*self._folders)
        kill_group(self._pid)
        os._exit(1)


def _pipe(fd: int) -> Any:
    if sys.platform == "win32":
        import msvcrt

        return connections.PipeConnection(msvcrt.get_osfhandle(os.dup(fd)))
    return connections.Connection(os.dup(fd))


def _unbuffered(fd: int) -> io.TextIOWrapper:
    """Keeps output in order, and leaves none behind in a rank that is killed."""
    raw = io.FileIO(fd, "w", closefd=False)
    return io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", write_through=True)
