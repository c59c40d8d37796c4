"""`ddpviz.watch`: records inside a job that starts its own ranks."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.result import Run
from ddpviz.diagnose.coverage import limits
from ddpviz.diagnose.weights import Comparison
from ddpviz.internals import groups
from ddpviz.internals.buffer_broadcast import installed_buffer_sync
from ddpviz.internals.support import require_supported_torch
from ddpviz.record import Recorder, sigterm
from ddpviz.trace import EventLog, RankTrace, Trace, storage
from ddpviz.trace.events import Message
from ddpviz.trace.first_failure import settle
from ddpviz.trace.phrases import printable

# The file is rewritten from the bounded log once this many messages have been appended to it.
REWRITE_AFTER = 20_000


class watch:
    """Explain a failure, or a silent fault, in the block that this surrounds.

    It adds no collectives. With `save_to`, a folder, each rank keeps `rank<N>.json` up to date
    there, so that even a hang or an abort leaves a trace for `ddpviz.load`.
    After the block, `run` holds this rank's own trace and findings.
    """

    run: Run

    def __init__(self, save_to: storage.StrPath | None = None) -> None:
        require_supported_torch()
        self._folder = None if save_to is None else Path(save_to).absolute()
        if self._folder and self._folder.exists() and not self._folder.is_dir():
            raise NotADirectoryError(
                f"save_to names a folder for the ranks' traces, but {save_to} is a file."
            )

    def __enter__(self) -> "watch":
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        self._log = EventLog()
        self._rank = RankTrace(rank=0)
        self._trace = Trace(
            torch_version=str(torch.__version__),
            world_size=1,
            backend="no backend",
            buffer_sync=installed_buffer_sync(),
            began_at=time.time(),
            ranks=[self._rank],
        )
        self._knows_group = False
        self._file: Path | None = None
        self._appended = 0
        self._find_group()
        self._recording = ExitStack()
        if outer := Recorder.active():  # under `ddpviz explain` or `run`, or inside another watch
            self._recording.enter_context(outer.also_sending_to(self._receive))
            return self
        recorder = self._recording.enter_context(Recorder(self._receive, after_imports=True))
        # Known from the start, so that a loop which only ever calls `.module` is noticed too.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), DistributedDataParallel) and "reducer" in vars(candidate):
                recorder.add_wrapper(candidate)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, stack: TracebackType | None
    ) -> None:
        self._recording.__exit__(kind, error, stack)
        if isinstance(error, Exception):
            self._note_failure(error)
        elif error is None or (isinstance(error, SystemExit) and not error.code):
            self._rank.status = "ok"
        elif isinstance(error, KeyboardInterrupt | SystemExit):  # a handler of SIGTERM raises the second
            self._rank.status = self._trace.outcome = "interrupted"
        self._save()
        sigterm.stop_noting()
        self.run = Run(self._current())
        report = self._report()
        if report and isinstance(error, Exception):
            _attach(error, report)
        elif report:
            print(report, file=sys.stderr, flush=True)

    def _note_failure(self, error: Exception) -> None:
        rank = self._rank
        rank.status = "error"
        rank.error, rank.error_type, rank.failed_at = str(error), type(error).__name__, time.time()
        rank.traceback = "".join(traceback.format_exception(error))
        self._trace.outcome, self._trace.first_failed = settle([rank])

    def _report(self) -> str:
        # One rank cannot compare collectives, nor mind that the others are missing from its trace.
        parts = [
            *map(str, self.run.findings),
            *limits(self.run.trace, self.run.findings, Comparison()),
        ]
        if (waiting := self._log.waiting) and not self.run.findings and self._rank.status != "interrupted":
            how = f'ddpviz.load("{self._folder}")' if self._folder else "watch(save_to=...) and ddpviz.load"
            parts.append(
                f"This rank was in {waiting.op} at {waiting.where}. To see where the others were, use {how}."
            )
        return printable("\n".join([f"ddpviz, on rank {self._rank.rank}:", *parts])) if parts else ""

    def _receive(self, messages: list[Message]) -> None:
        self._log.extend(messages)
        if self._folder is None and self._knows_group:
            return
        was_known = self._knows_group
        self._find_group()
        self._appended += len(messages)
        if self._file is None or self._appended > REWRITE_AFTER or was_known != self._knows_group:
            if self._knows_group:
                self._save()
        else:
            self._write(lambda file: storage.append(messages, file))

    def _find_group(self) -> None:
        """The process group may start, and end, inside the block."""
        if self._knows_group:
            return
        if dist.is_initialized():
            self._knows_group = True
            self._rank.rank, self._trace.world_size = dist.get_rank(), dist.get_world_size()
            self._trace.backend = str(dist.get_backend())
            self._trace.job = groups.job_name() if self._folder else ""
        elif os.environ.get("RANK", "").isdigit() and os.environ.get("WORLD_SIZE", "").isdigit():
            self._rank.rank, self._trace.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def _current(self) -> Trace:
        if torch.cuda.is_initialized():
            self._rank.device = f"cuda:{torch.cuda.current_device()}"
        self._log.fill(self._rank)
        self._trace.sources = self._log.sources
        return self._trace

    def _save(self) -> None:
        if self._folder:
            self._file, self._appended = self._folder / f"rank{self._rank.rank}.json", 0
            self._write(lambda file: storage.save(self._current(), file))
            self._write(sigterm.note_in)

    def _write(self, write: Callable[[Path], None]) -> None:
        """A full disk must not end the training that is being watched."""
        try:
            if self._file:
                write(self._file)
        except OSError as error:
            print(f"ddpviz has stopped saving this rank's trace: {error}", file=sys.stderr)
            self._folder = self._file = None


def _attach(error: Exception, report: str) -> None:
    if hasattr(error, "add_note"):
        error.add_note(report)
    elif len(error.args) == 1 and isinstance(error.args[0], str):  # Python 3.10 has no notes
        error.args = (f"{error.args[0]}\n{report}",)
    else:
        print(report, file=sys.stderr, flush=True)
