"""One process of a run, as the caller sees it: threads that read its pipes, and what it has reported."""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BufferedReader
from typing import Any, cast

import psutil

from ddpviz.launch.caller.output import Echo, Output
from ddpviz.launch.caller.processes import Process, StartError
from ddpviz.launch.process_tree import kill_descendants, kill_group
from ddpviz.launch.protocol import (
    Command,
    Ending,
    Job,
    Posted,
    Printed,
    Refusal,
    Script,
    Setup,
    Stack,
    receive,
    sigterm_note,
)
from ddpviz.trace import EventLog, RankTrace

LATER_THAN_ITS_CAUSE = 60  # seconds: two deaths may be noticed in either order


class Handle:
    def __init__(self, job: Job, news: threading.Event, echo: Echo | None) -> None:
        self.job = job
        self.log = EventLog()
        self.posts: deque[Any] = deque()
        self.output = Output()
        self.setup: Setup | None = None
        self.stack: Stack | None = None
        self.ending: Ending | None = None
        self.refusal: Exception | None = None
        self.crash: str | None = None
        # These four are on the monotonic clock.
        self.began_at = self.last_progress = time.monotonic()
        self.joined_at: float | None = None
        self.ended_at: float | None = None  # when it reported its end or died
        self._died_at: float | None = None
        self._news, self._echo = news, echo
        self._killed = False
        self._listening = True

    @property
    def rank(self) -> int | None:
        return self.setup.rank if self.setup and self.joined_at else None

    @property
    def is_starting(self) -> bool:
        return not self.setup and self.ended_at is None

    @property
    def has_failed(self) -> bool:
        return self.ending.status == "error" if self.ending else bool(self.crash)

    def ask_for_stack(self) -> None:
        raise NotImplementedError

    def kill(self) -> None:
        raise NotImplementedError

    def wait_until_gone(self) -> None:
        raise NotImplementedError

    def stop_listening(self) -> None:
        """What a rank says from here on would only be about its peers being killed."""
        self._listening = False

    def trace(self, number: int) -> RankTrace:
        rank = RankTrace(rank=number, output=str(self.output))
        if self.setup:
            rank.device = self.setup.device
        if ending := self.ending:
            rank.status, rank.failed_at, rank.traceback = ending.status, ending.failed_at, ending.traceback
            rank.error, rank.error_type = ending.error, ending.error_type
        elif self.crash:
            rank.status, rank.error, rank.failed_at = "crash", self.crash, self._died_at
        return self.log.fill(rank)

    def _thread(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, name=f"ddpviz rank {self.job.rank}", daemon=True)
        thread.start()
        return thread

    def _hear(self, reports: Iterable[Any]) -> None:
        for report in reports:
            if not self._listening:
                continue
            self.last_progress = time.monotonic()
            match report:
                case list():  # the recorder's messages; an empty batch is a sign of life
                    self.log.extend(report)
                    continue
                case Printed():
                    self._printed(report.text.encode(errors="backslashreplace"))
                    continue
                case Posted():
                    self.posts.append(report.value)
                case Setup():
                    self.setup = report
                    self._note_setup(report)
                case Stack():
                    self.stack = report
                case Refusal():
                    self.refusal = report.error
                case Ending():
                    self.ending, self.ended_at = report, time.monotonic()
            self._news.set()

    def _note_setup(self, setup: Setup) -> None:
        if setup.rank is not None and self.joined_at is None:
            self.joined_at = time.monotonic()

    def _printed(self, text: bytes) -> None:
        if self._echo and self._echo.source == "prints":
            self._echo.add(self.rank, text)


class Started(Handle):
    """A process that ddpviz started. What its children print arrives with its own output."""

    def __init__(self, process: Process, job: Job, news: threading.Event, echo: Echo | None) -> None:
        super().__init__(job, news, echo)
        self._process = process
        self._may_begin = threading.Event()
        self._pid: int | None = None
        self._is_gone = False
        self._lock = threading.Lock()
        self._readers = [self._thread(self._read_reports), self._thread(self._read_output)]
        self._attendant = self._thread(self._attend)

    @property
    def rank(self) -> int | None:
        return super().rank if self.job.rank is None else self.job.rank

    @property
    def is_starting(self) -> bool:
        return super().is_starting and not isinstance(self.job.work, Command)

    def begin(self) -> None:
        """Until this is called, the process waits for its job."""
        self.began_at = self.last_progress = time.monotonic()
        self._may_begin.set()

    def ask_for_stack(self) -> None:
        if self.setup:  # so the job has been read, and this write cannot block
            with suppress(OSError, ValueError):
                self._process.orders.send("stack")

    def kill(self) -> None:
        with self._lock:
            if self._killed:
                return
            self._killed = True
            self._may_begin.set()
            if not self._pid:
                self._process.orders.close()  # which withdraws the request for a process
                return
            if not isinstance(self.job.work, bytes) and not self._is_gone:
                kill_descendants(self._pid)
            kill_group(self._pid)

    def wait_until_gone(self) -> None:
        if self._pid:
            self._attendant.join(10)

    def _attend(self) -> None:
        try:
            pid = self._process.wait_for_pid()
        except StartError as error:
            self._process.orders.close()
            self.refusal = error
            self._news.set()
            return
        with self._lock:
            self._pid = pid
            if self._killed:
                kill_group(pid)
        self._may_begin.wait()
        with suppress(OSError, ValueError):
            if not self._killed:
                self._process.orders.send(self.job)
        code = self._process.wait_for_exit()
        self._is_gone = True
        self._died_at, by_itself = time.time(), self._listening and not self._killed
        self.kill()  # its workers hold its pipes open
        with suppress(OSError):
            self._process.orders.close()
        for reader in self._readers:
            reader.join(2)
        if by_itself and not self.ending:
            if code == 0 and self.setup and isinstance(self.job.work, Script):
                self.ending = Ending("ok")
            else:
                self.crash = _describe_exit(code)
            self.ended_at = time.monotonic()
        self._news.set()

    def _read_reports(self) -> None:
        with self._process.reports as pipe:
            self._hear(receive(pipe))

    def _read_output(self) -> None:
        with cast(BufferedReader, self._process.output) as pipe:
            while chunk := pipe.read1(65536):
                self.output.add(chunk)
                self.last_progress = time.monotonic()
                if self._echo and self._echo.source == "all":
                    self._echo.add(self.job.rank, chunk)


class Followed(Handle):
    """A Python process that the program started, and that has called back."""

    def __init__(self, channel: Any, pid: int, job: Job, news: threading.Event, echo: Echo | None) -> None:
        super().__init__(job, news, echo)
        self._channel = channel
        self._process = psutil.Process(pid)  # which knows when the number has gone to another process
        self._reader = self._thread(self._read_reports)

    def ask_for_stack(self) -> None:
        if self.setup:
            with suppress(OSError):
                self._channel.send("stack")

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        if self._process.is_running():
            kill_descendants(self._process.pid)
            kill_group(self._process.pid)
        elif sys.platform != "win32" and not psutil.pid_exists(self._process.pid):
            with suppress(OSError):  # its group may have outlived it
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait_until_gone(self) -> None:
        self._reader.join(10)
        if not self._reader.is_alive():
            self._channel.close()

    def _printed(self, text: bytes) -> None:
        self.output.add(text)
        super()._printed(text)

    def _read_reports(self) -> None:
        with suppress(OSError):
            self._channel.send(self.job)
        self._hear(receive(self._channel))
        self._died_at = time.time()
        if self._listening and not self._killed and not self.ending:
            note = sigterm_note(self.job, self._process.pid)
            was_told_to = note.is_file() and note.stat().st_size > 0
            if self.setup and self.setup.has_left and (was_told_to or sys.platform == "win32"):
                self.ending = Ending("ok")  # a pool ends its idle workers so
            elif was_told_to:
                self.crash = (
                    "The process was ended by SIGTERM, which a launcher sends when another has failed."
                )
                self._died_at += LATER_THAN_ITS_CAUSE
            else:
                self.crash = _describe_exit(None)
            self.ended_at = time.monotonic()
        self._news.set()


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "The process ended without a Python exception."
    if code >= 0:
        return f"The process exited with code {code}, without a Python exception."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = {
        "SIGKILL": " The system sends that when memory runs out.",
        "SIGSEGV": " That is a segmentation fault in native code.",
        "SIGABRT": " Native code gave up; its output may say why.",
    }.get(name, "")
    return f"The process was ended by {name}.{hint}"
