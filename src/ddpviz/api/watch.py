"""`ddpviz.watch`: records inside a job that starts its own ranks."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.rank_file import RankFile
from ddpviz.api.result import Run
from ddpviz.diagnose.coverage import limits
from ddpviz.diagnose.weights import Comparison
from ddpviz.internals import groups
from ddpviz.internals.buffer_broadcast import installed_buffer_sync
from ddpviz.internals.support import require_supported_torch
from ddpviz.record import Recorder
from ddpviz.trace import EventLog, RankTrace, Trace, storage
from ddpviz.trace.events import Message
from ddpviz.trace.first_failure import settle
from ddpviz.trace.phrases import printable


class watch:
    """Explain a failure, or a silent fault, in the block that this surrounds.

    It adds no collectives. With `save_to`, a folder, each rank keeps `rank<N>.json` up to date
    there, so that even a hang or an abort leaves a trace for `ddpviz.load`. The file holds what
    `Run.save` would write. If it cannot be written, a line on standard error says so, and the job goes on.
    After the block, `run` holds this rank's own trace and findings.
    """

    run: Run

    def __init__(self, save_to: storage.StrPath | None = None) -> None:
        require_supported_torch()
        self._folder = None if save_to is None else os.path.abspath(os.path.expanduser(save_to))

    def __enter__(self) -> "watch":
        self._file: RankFile | None = None
        if self._folder:
            with self._saving():
                self._file = RankFile(self._folder)
        self._log = EventLog()
        self._rank = RankTrace(rank=0)
        self._trace = Trace(
            torch_version=str(torch.__version__),
            world_size=1,
            backend="no backend",
            buffer_sync=installed_buffer_sync(),
            began_at=time.time(),
            ranks=[self._rank],
            arguments=sys.argv[1:],
        )
        self._knows_group = False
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
        if self._file:
            self._file.close()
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
            how = f'ddpviz.load("{self._folder}")' if self._file else "watch(save_to=...) and ddpviz.load"
            parts.append(
                f"This rank was in {waiting.op} at {waiting.where}. To see where the others were, use {how}."
            )
        return printable("\n".join([f"ddpviz, on rank {self._rank.rank}:", *parts])) if parts else ""

    def _receive(self, messages: list[Message]) -> None:
        self._log.extend(messages)
        self._find_group()
        if not (self._file and self._knows_group):
            return
        if self._file.needs_rewrite:
            self._save()
        else:
            with self._saving():
                self._file.append(messages, self._log.sources)

    def _find_group(self) -> None:
        """Note this rank's number as soon as there is a process group, which may start inside the block."""
        if self._knows_group:
            return
        if dist.is_initialized():
            self._knows_group = True
            self._rank.rank, self._trace.world_size = dist.get_rank(), dist.get_world_size()
            self._trace.backend = groups.backend_name()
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
        if self._file:
            with self._saving():
                self._file.rewrite(self._current())

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Report a failure to save, and stop saving. It must not end the training that is being watched."""
        try:
            yield
        except Exception as error:
            if self._file:
                self._file.close()
            self._file = None
            with suppress(OSError):  # standard error may go to the same full disk
                print(f"ddpviz has stopped saving this rank's trace. {error}", file=sys.stderr)


def _attach(error: Exception, report: str) -> None:
    if hasattr(error, "add_note"):
        error.add_note(report)
    elif len(error.args) == 1 and isinstance(error.args[0], str):  # Python 3.10 has no notes
        error.args = (f"{error.args[0]}\n{report}",)
    else:
        print(report, file=sys.stderr, flush=True)
