"""Records the first step of many loops on one set of ranks: starting ranks costs more than such a step."""

import contextlib
import gc
import io
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.apply import seed
from ddpviz.comparison.training_loop import Data, TrainingLoop
from ddpviz.launch.rank import devices
from ddpviz.launch.rank.tracebacks import format_error
from ddpviz.record import Recorder
from ddpviz.trace import EventLog, RankTrace
from ddpviz.trace.first_failure import settle


def record_series(loop: TrainingLoop, codes: Sequence[str], **options: Any) -> list[Run]:
    """A run for each loop, or none if the ranks fell out of step. A loop must end alike on every rank."""
    whole = run_unchecked(_record_each, loop, codes, world_size=loop.world_size, record=False, **options)
    if whole.outcome != "ok":
        return []
    runs = []
    for parts in zip(*whole.results, strict=True):
        ranks = [rank for rank, _ in parts]
        outcome, failed = settle(ranks)
        trace = msgspec.structs.replace(
            whole.trace,
            recorded=True,
            outcome=outcome,
            first_failed=failed,
            ranks=ranks,
            sources={file: text for _, sources in parts for file, text in sources.items()},
        )
        runs.append(Run(trace))
    return runs


def _record_each(
    rank: int, loop: TrainingLoop, codes: Sequence[str]
) -> list[tuple[RankTrace, dict[str, str]]]:
    device, recorded = devices.device(), []
    for code in codes:
        log, trace = EventLog(), RankTrace(rank=rank, device=str(device), status="ok")
        train = loop.load(code)
        seed(0)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as output, Recorder(log.extend):
                train(loop.seeded_batches(Data(steps=1), device), device)
        except RuntimeError as error:
            trace.status, trace.failed_at, trace.traceback = "error", time.time(), format_error(error)
            trace.error, trace.error_type = str(error), type(error).__name__
        trace.output = output.getvalue()
        recorded.append((log.fill(trace), log.sources))
        gc.collect()
        gc.freeze()  # or every later collection would go through these events again
    return recorded
