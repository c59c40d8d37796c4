"""`ddpviz.explorer`: every fix's verdict, and any two of them side by side."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, cast, get_args

from ddpviz.api.result import Run
from ddpviz.comparison.compare import compare
from ddpviz.comparison.progress import Progress, is_book_build, progress_in_cell
from ddpviz.comparison.rows import Row, known_id
from ddpviz.comparison.table import Table
from ddpviz.comparison.training_loop import TrainingLoop
from ddpviz.course.cases import reported_cases
from ddpviz.course.cases.reported_cases import NAMES, ReportedCase
from ddpviz.course.widgets.explorer.descriptions import describe
from ddpviz.course.widgets.explorer.first_steps import record_series
from ddpviz.course.widgets.on_demand import Choice, Live, OnDemand
from ddpviz.trace import BufferSync
from ddpviz.trace.fixes import COMPARED
from ddpviz.trace.messages import is_inplace_error
from ddpviz.views.pictures import Pictures, build_pictures
from ddpviz.views.timeline.build import build_timeline
from ddpviz.views.timeline.model import Timeline


def explorer(
    case: str | Sequence[str] | TrainingLoop = "gan",
    buffer_sync: BufferSync = "bump",
    *,
    fixes: Sequence[str] = ("original", "sync-off"),
    device: str = "auto",
    run_all: bool | None = None,
) -> "Explorer":
    """Compare every fix on `case`, and show the two `fixes` side by side.

    `case` is one of the five, which then are all on offer, or a list of those to offer, or your own
    `ddpviz.Case`. Other choices are run when they are made. `run_all=True` runs them all now, for a page with
    no kernel, as a book build does.
    `buffer_sync` is the behaviour that it opens on, `fixes` are the ids that it opens in panes A and B, and
    `device` is as for `ddpviz.run`.
    """
    case, names = _cases_on_offer(case)
    if buffer_sync not in get_args(BufferSync):
        raise ValueError(f'buffer_sync must be "bump" or "preserve", not {buffer_sync!r}.')
    if not isinstance(fixes, list | tuple) or len(fixes) != 2:
        raise ValueError(f'fixes must name two fixes, as in ("original", "sync-off"), not {fixes!r}.')
    fixes = [known_id(fix, COMPARED) for fix in fixes]
    choice = {"case": case.name, "sync": buffer_sync, "a": fixes[0], "b": fixes[1]}
    made = Explorer(case, names, choice, device)
    with progress_in_cell() as progress:
        made.results_for(made.choice, progress, threading.Event())
        if is_book_build() if run_all is None else run_all:
            made.run_all(progress)
    return made


def _cases_on_offer(given: object) -> tuple[TrainingLoop, list[str]]:
    """The case to open on, and the names of all."""
    if isinstance(given, list | tuple) and given and all(isinstance(name, str) for name in given):
        cases = [reported_cases.case(name) for name in given]
        return cases[0], list(dict.fromkeys(case.name for case in cases))
    case = reported_cases.case(given) if isinstance(given, str) else given
    if not isinstance(case, TrainingLoop):
        raise TypeError(
            f'explorer takes a name such as "gan", a list of names, or a ddpviz.Case(...), not {case!r:.80}.'
        )
    return case, list(NAMES) if isinstance(case, ReportedCase) else [case.name]


@dataclass
class _Measured:
    """All that has been run with one set of `compare`'s options."""

    options: dict[str, Any]
    tables: dict[str, Table] = field(default_factory=dict)  # by "case/sync"
    timelines: dict[str, Timeline | Pictures] = field(default_factory=dict)  # by "case/sync/fix"


class Explorer(OnDemand):
    script, title = "explorer.js", "Fix explorer"

    def __init__(self, case: TrainingLoop, names: list[str], choice: Choice, device: str) -> None:
        self.choice, self._names, self._device = choice, names, device
        self._own = None if isinstance(case, ReportedCase) else case
        self._measured = _Measured({})

    @property
    def tables(self) -> dict[str, Table]:
        """The comparisons made so far with the current settings, under keys such as "gan/bump"."""
        return dict(self._measured.tables)

    def __str__(self) -> str:
        tables = self.tables
        return repr(tables.get("{case}/{sync}".format(**self.choice)) or next(iter(tables.values())))

    def menu(self) -> dict[str, Any]:
        return {"cases": self._names}

    def results(self) -> dict[str, Any]:
        described = {key: self._describe(table, self._measured) for key, table in self.tables.items()}
        return described | self._measured.timelines

    def results_for(self, choice: Choice, progress: Progress, cancel: threading.Event) -> dict[str, Any]:
        return self._measure(self._measured, choice, progress, cancel)

    def run_all(self, progress: Progress) -> None:
        measured, never = self._measured, threading.Event()
        for name, sync in product(self._names, get_args(BufferSync)):
            table = self._table(measured, name, sync, progress, never)
            if not self._own and not measured.options:
                progress(0, 1, f"Recording every fix on {name}")
                self._record_in_series(name, sync)
            self._recorded(measured, f"{name}/{sync}", [row.fix for row in table], progress, never)

    def _record_in_series(self, name: str, sync: BufferSync) -> None:
        key, timelines = f"{name}/{sync}", self._measured.timelines
        # Other errors may leave a collective half done, so those fixes get ranks of their own.
        rows = [row for row in self._measured.tables[key] if row.runs or is_inplace_error(row.error)]
        codes = [row.code or "" for row in rows]
        runs = record_series(self._case(name), codes, buffer_sync=sync, device=self._device)
        for row, run in zip(rows, runs, strict=False):
            if _shows_verdict(run, row):
                timelines.setdefault(f"{key}/{row.fix}", _tell(run, timelines.get(f"{key}/original")))

    def rerun(
        self, options: dict[str, Any], choice: Choice, progress: Progress, cancel: threading.Event
    ) -> dict[str, Any]:
        """Measure afresh with other options for `compare`. They hold from then on, unless this raises."""
        fresh = _Measured(options)
        results = self._measure(fresh, choice, progress, cancel)
        self._measured = fresh
        return results

    def controls(self, live: Live) -> list[Any]:
        from ddpviz.course.widgets.explorer.controls import rerun_controls

        return [rerun_controls(live, self.rerun, lambda: self._measured.options, with_data=self._own is None)]

    def _measure(
        self, measured: _Measured, choice: Choice, progress: Progress, cancel: threading.Event
    ) -> dict[str, Any]:
        key = "{case}/{sync}".format(**choice)
        table = self._table(measured, choice["case"], cast(BufferSync, choice["sync"]), progress, cancel)
        timelines = self._recorded(measured, key, [choice["a"], choice["b"]], progress, cancel)
        return {key: self._describe(table, measured), **timelines}

    def _table(
        self, measured: _Measured, name: str, sync: BufferSync, progress: Progress, cancel: threading.Event
    ) -> Table:
        key = f"{name}/{sync}"
        if key not in measured.tables:
            running = f"Running every fix on {name}"
            progress(0, len(COMPARED), running)
            measured.tables[key] = compare(
                self._case(name),
                sync,
                device=self._device,
                progress=lambda done, total, fix: progress(done, total, running),
                cancel=cancel,
                **measured.options,
            )
        return measured.tables[key]

    def _recorded(
        self, measured: _Measured, key: str, fixes: list[str], progress: Progress, cancel: threading.Event
    ) -> dict[str, Any]:
        table, timelines = measured.tables[key], {}
        for fix in ("original", *fixes):
            if table[fix].code is not None:
                if f"{key}/{fix}" not in measured.timelines:
                    progress(0, 1, f"Recording: {table[fix].title}")
                    original = measured.timelines.get(f"{key}/original")
                    run = _record(table[fix], table.steps, cancel)
                    measured.timelines[f"{key}/{fix}"] = _tell(run, original)
                timelines[f"{key}/{fix}"] = measured.timelines[f"{key}/{fix}"]
        return timelines

    def _case(self, name: str) -> TrainingLoop:
        return self._own or reported_cases.case(name)

    def _describe(self, table: Table, measured: _Measured) -> dict[str, Any]:
        case = self._case(table.case)
        if not isinstance(case, ReportedCase):
            return describe(table)
        batch_size = measured.options.get("batch_size") or case.batch_size
        data = f"Batch size {batch_size}, skew {measured.options.get('skew', 0):g}."
        return describe(table, about=case.title, data=data)


def _record(row: Row, steps: int, cancel: threading.Event) -> Run:
    run = row.run(steps=1, cancel=cancel)
    return run if _shows_verdict(run, row) else row.run(steps=steps, cancel=cancel)


def _shows_verdict(run: Run, row: Row) -> bool:
    """False for a first step of a fix whose trouble starts in a later one."""
    if row.verdict == "wrong":
        return any(finding.severity == "wrong" for finding in run.findings)
    return row.runs == (run.outcome == "ok")


def _tell(run: Run, original: Timeline | Pictures | None) -> Timeline | Pictures:
    """Its timeline, and before it the picture that fits, where that is another."""
    timeline = _timeline(run, original.run if isinstance(original, Pictures) else original)
    faults = [finding.cause for finding in run.findings if finding.severity != "note"]
    if faults[:1] in ([], ["buffer-broadcast"]) and run.outcome != "hang":
        return timeline  # most runs end here, which spares drawing every picture
    state = build_pictures(run.trace, run.diagnosis)
    state.run, state.pictures = (
        timeline,
        [each for each in state.pictures if each.name in ("timeline", state.fits)],
    )
    return state


def _timeline(run: Run, original: Timeline | None) -> Timeline:
    timeline = None
    # Side by side, two timelines should follow the same tensor, unless one has a fault of its own.
    if original and original.tracks and all(finding.severity == "note" for finding in run.findings):
        with suppress(ValueError):  # the fix did away with that tensor
            timeline = build_timeline(run.trace, run.diagnosis, original.tracks[0].label, limit=1)
    timeline = timeline or build_timeline(run.trace, run.diagnosis, limit=1)
    timeline.outputs = []  # a case's losses would only crowd the pane
    for track in timeline.tracks:  # with no fault to open on, show the backward that now passes
        if track.target is None:
            ends = [bar.end for bar in track.drawing.bars if bar.fate in ("intact", "harmless")]
            track.start = min(ends, default=track.start)
    return timeline
