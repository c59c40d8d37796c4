"""Follows one tensor along one rank's lane: its counter, its values and the copies saved for backward."""

from dataclasses import dataclass, field

from ddpviz.trace import events as ev
from ddpviz.views.timeline.model import Fate
from ddpviz.views.timeline.steps import Column, RankStep


@dataclass(frozen=True)
class Observed:
    """The tensor after a step, as last observed."""

    version: int | None = None
    values: ev.Values = field(default_factory=list)
    replaced: bool = False  # it differs from what was observed before, and no recorded write explains that


@dataclass
class Span:
    """What became of one save. `start`, `end` and the numbers in `writes` are columns."""

    save: ev.Save
    start: int
    end: int
    writes: list[tuple[int, ev.Change]] = field(default_factory=list)
    conflict: ev.Conflict | None = None
    used: bool = False
    released: bool = False

    @property
    def found(self) -> int:
        """The tensor's version at the end of the span."""
        if self.conflict:
            return self.conflict.version
        bumps = sum(change.version_after - change.version_before for _, change in self.writes)
        return self.save.version + bumps

    @property
    def fate(self) -> Fate:
        conflict = self.conflict
        if conflict and conflict.fate == "used":
            return "wrong" if conflict.changes_gradient else "harmless"
        if conflict and self.found != self.save.version:
            return "broken"
        if self.used:
            return "harmless" if self.writes else "intact"
        return "open"

    @property
    def hit(self) -> int | None:
        """The write that decided its fate: the first to bump it, or else the first to change it."""
        bumps = [at for at, change in self.writes if change.bumped]
        edits = [at for at, change in self.writes if change.value_differs]
        first = bumps + edits if self.fate == "broken" else edits if self.fate == "wrong" else []
        return next(iter(first or [at for at, _ in self.writes]), None)

    @property
    def verdict(self) -> str:
        """A few words for the end of its bar."""
        passed = f"{self.found} = {self.found}" if self.found == self.save.version else "used"
        return {
            "broken": f"{self.found}, not {self.save.version}",
            "wrong": "wrong",
            "harmless": passed,
            "intact": passed,
            "open": "dropped" if self.released else "unused",
        }[self.fate]


def observations(steps: list[RankStep | None], lasting: bool) -> list[Observed]:
    """The tensor after each column. A `lasting` tensor also has a value before its first step."""
    result: list[Observed] = []
    now = _before_first_write(steps) if lasting else Observed()
    whole = _whole_savers([step for step in steps if step])
    for step in steps:
        now = _after(step, now, whole) if step else Observed(now.version, now.values)
        result.append(now)
    return result


def _before_first_write(steps: list[RankStep | None]) -> Observed:
    for step in filter(None, steps):
        if step.changes:
            return Observed(step.changes[0].version_before, step.changes[0].before)
        if step.saves or step.kind == "gap":
            break
    return Observed()


def _whole_savers(steps: list[RankStep]) -> set[tuple[str, str | None]]:
    """The operations that save the tensor itself. A slice or a transpose starts with other elements."""
    changes = [change for step in steps for change in step.changes]
    seen = {tuple(values) for change in changes for values in (change.before, change.after)}
    return {(save.op, save.layer) for step in steps for save in step.saves if tuple(save.values) in seen}


def _after(step: RankStep, now: Observed, whole: set[tuple[str, str | None]]) -> Observed:
    if step.kind == "gap":
        return Observed()
    if step.changes:
        return Observed(step.changes[-1].version_after, step.changes[-1].after)
    if step.saves:
        save = step.saves[-1]
        if now.version is None:
            return Observed(save.version, save.values)
        differs = (save.op, save.layer) in whole and save.values != now.values
        replaced = differs or save.version != now.version
        return Observed(save.version, save.values if replaced else now.values, replaced)
    return Observed(step.conflicts[-1].version if step.conflicts else now.version, now.values)


def spans(columns: list[Column], rank: int) -> list[Span]:
    """Makes a span for each step that saved the tensor. Of several saves in a step, it keeps the worst."""
    found: dict[int, Span] = {}
    waiting: dict[int, Span] = {}
    for at, column in enumerate(columns):
        step = column.get(rank)
        if step is None:
            continue
        for save in step.saves:
            found[save.index] = waiting[save.index] = Span(save, at, len(columns) - 1)
        for change in step.changes:
            for index in found.keys() & change.spoils:
                if at > found[index].start or change.bumped:  # not the update that came with the save
                    found[index].writes.append((at, change))
        for conflict in step.conflicts:
            if span := found.get(conflict.save.index):
                span.conflict, span.end, span.used = conflict, at, conflict.fate == "used"
                waiting.pop(conflict.save.index, None)
        for index in found.keys() & (step.end.used if step.end else []):
            found[index].end, found[index].used = at, True
            waiting.pop(index, None)
        for index in waiting.keys() & step.released:
            span = waiting.pop(index)
            span.end, span.released = at, True
    worst: dict[int, Span] = {}
    for span in sorted(found.values(), key=seriousness):
        span.writes = [write for write in span.writes if write[0] <= span.end]
        worst[span.start] = span
    return sorted(worst.values(), key=lambda span: span.start)


def seriousness(span: Span) -> tuple[int, bool]:
    raised = span.conflict is not None and span.conflict.fate == "raised"
    return ["open", "intact", "harmless", "wrong", "broken"].index(span.fate), raised
