"""`compare` on a case: every fix on one set of ranks, and on new ones after any that leaves them stuck."""

import threading
from dataclasses import replace
from typing import Any

from ddpviz.api.failure import describe_failure, users_line
from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.blame import CannotCompare, how_it_ended, own_fault
from ddpviz.comparison.loops_in_rank import OwnFault, Prepared, measure_all
from ddpviz.comparison.progress import Progress
from ddpviz.comparison.rows import Measurements, Row
from ddpviz.comparison.table import Table
from ddpviz.comparison.training_loop import Data, Impossible, TrainingLoop
from ddpviz.launch.scratch import temporary_folder
from ddpviz.trace import Trace


def compare_case(
    case: TrainingLoop,
    wanted: list[str],
    data: Data,
    options: dict[str, Any],
    progress: Progress,
    cancel: threading.Event | None,
) -> Table:
    """`options` are those of `ddpviz.run`."""
    case.check(data)
    if data.steps < 3:
        raise ValueError(
            "steps must be at least 3: one to warm up, one to time and one to count collectives."
        )
    everything = list(dict.fromkeys(["original", *wanted]))
    found: dict[str, Measurements] = {}

    prepared: list[Prepared] = []

    def note(posted: Prepared | tuple[str, Measurements]) -> None:
        if isinstance(posted, Prepared):
            prepared.append(posted)
        elif posted[0] not in found:
            found[posted[0]] = posted[1]
            progress(len(found), len(everything), posted[0])

    while len(found) < len(everything):
        # An original that is right is the yardstick, so new ranks need to run it again.
        turn = [fix for fix in everything if fix not in found or (fix == "original" and found[fix].is_right)]
        prepared.clear()
        with temporary_folder() as folder:
            work = measure_all, case, data, turn, folder
            trace = run_unchecked(
                *work, record=False, cancel=cancel, folder=folder, on_post=note, **options
            ).trace
        if trace.failed and trace.failed.error_type == OwnFault.__name__:
            raise own_fault(describe_failure(trace))
        if not prepared:
            raise CannotCompare(_unusable(case, trace))
        if stuck := next((fix for fix in turn if fix not in found), None):
            note((stuck, Measurements(error=how_it_ended(trace))))
    codes = prepared[0].codes

    def start(code: str, steps: int, record: bool, cancel: threading.Event | None = None) -> Run:
        return case.start(code, replace(data, steps=steps), record=record, cancel=cancel, **options)

    def row(fix: str) -> Row:
        if isinstance(code := codes[fix], Impossible):
            return Row(fix=fix, reason=code.reason)
        return Row(fix=fix, code=code, original_code=case.loop_source, start=start, **vars(found[fix]))

    rows = [row(fix) for fix in wanted]
    notes, reach = tuple(prepared[0].notes), f"in {data.steps} steps, in float64."
    return Table(case.name, rows, row("original"), trace.setup, trace.emulated, data.steps, notes, reach)


def _unusable(case: TrainingLoop, trace: Trace) -> str:
    if trace.failed and trace.failed.error_type == CannotCompare.__name__:
        return f"Nothing can be compared for {case.name}. {trace.error}"
    message = f"Nothing can be compared, because {case.name} fails even without DDP, in float64."
    return "\n".join([message, how_it_ended(trace), users_line(trace.failed) if trace.failed else ""]).strip()
