"""Builds the timeline of a run: for each tensor on offer, a scene of its steps, values and saves."""

from collections import Counter

from msgspec.structs import asdict

from ddpviz.trace import Diagnosis, Finding, Trace
from ddpviz.trace import events as ev
from ddpviz.trace.parsed import ParsedTrace, parse
from ddpviz.trace.phrases import counted, ending_of, nonzero_counts
from ddpviz.views.report import build_report
from ddpviz.views.scenes import Narration, Scene
from ddpviz.views.timeline.lanes import Observed, Span, observations, seriousness, spans
from ddpviz.views.timeline.model import Bar, Cell, LaneColumn, Lanes, Timeline
from ddpviz.views.timeline.panels import flow_of, formatter, panels
from ddpviz.views.timeline.sentences import StepContext, describe_step
from ddpviz.views.timeline.steps import Column, RankStep, StepReader, line_up, with_evidence
from ddpviz.views.timeline.tensors import Tensors

MAX_TENSORS = 12
MAX_FRAMES = 48
MAX_BAR_ROWS = 3


def build_timeline(
    trace: Trace, diagnosis: Diagnosis, tensor: str | None = None, limit: int = MAX_TENSORS
) -> Timeline:
    """The timeline of a run, with a track for each of up to `limit` tensors. `tensor` names the first."""
    trace = parse(trace)
    events = {rank.rank: with_evidence(rank) for rank in trace.ranks}
    tensors = Tensors([event for own in events.values() for event in own], diagnosis.findings)
    first = diagnosis.findings[0] if diagnosis.findings else None
    offered: list[ev.TensorId | None] = [*tensors.offered(tensor, limit)]
    if not offered and any(rank.events or rank.waiting for rank in trace.ranks):
        offered = [None]
    built = (TrackBuilder(trace, events, tensors, each, first).track() for each in offered)
    tracks = [track for track in built if track.frames]
    notes = []
    if not trace.recorded:
        notes.append("This run was not recorded (`record=False`), so there are no steps to show.")
    elif not tracks:
        notes.append("No step of this run was recorded: it ran no model, backward pass or collective.")
    folded = [each for each in tensors if each not in offered] if limit > 1 else []
    if any(each.is_lasting for each in folded):
        roles = ", ".join(counted(n, role) for role, n in Counter(each.role for each in folded).most_common())
        notes.append(f'Folded away: {roles}. `run.timeline("name")` opens any of them.')
    return Timeline(**asdict(build_report(trace, diagnosis)), tracks=tracks, folded=len(folded), notes=notes)


class TrackBuilder:
    """Builds the scene that follows one tensor. With no tensor, the scene shows only the calls."""

    def __init__(
        self,
        trace: ParsedTrace,
        events: dict[int, list[ev.Event]],
        tensors: Tensors,
        tensor: ev.TensorId | None,
        finding: Finding | None,
    ) -> None:
        self.trace, self.tensors, self.tensor = trace, tensors, tensor
        self.finding = finding = tensors.at_fault.get(tensor, finding) if tensor else finding
        self.models = {tensor.module} if tensor and tensor.module else tensors.models
        self.lasting = tensor is None or tensor.is_lasting
        steps = {
            rank.rank: StepReader(rank, tensor, self.models).read(events[rank.rank]) for rank in trace.ranks
        }
        self.columns = line_up(steps)
        if trace.outcome != "ok" and not self._ends_in_backward(steps):
            self.columns.append(self._ending())
        self.spans = {rank: spans(self.columns, rank) for rank in steps}
        self.observed = {
            rank: observations([column.get(rank) for column in self.columns], self.lasting) for rank in steps
        }
        self.focus = finding.focus if finding else None

    def track(self) -> Scene:
        target, target_name, origin = self._target()
        start = self._start_of_iteration(origin)
        shown = self._window(start, target)
        element, cells = self._cells(shown)
        story = Narration(self.trace)
        columns = [self._column(story, at, row) for at, row in zip(shown, cells, strict=True)]
        bars, crowded = self._bars(shown)
        notes = nonzero_counts({"earlier step": shown.start, "later step": len(self.columns) - shown.stop})
        if any(rank.dropped for rank in self.trace.ranks):
            notes.insert(0, "the start of the run, which is no longer kept")
        if crowded:
            notes.append(f"{counted(crowded, 'more save')} of this tensor")
        if others := sorted(self.tensors.models - self.models):
            notes.append(f"calls of {', '.join(others)} that do not touch this tensor")
        return Scene(
            label=self.tensors.label(self.tensor) if self.tensor else "calls",
            role=self.tensor.role if self.tensor else "",
            frames=story.with_excerpts(),
            drawing=Lanes(columns, bars, element),
            start=start - shown.start if start in shown else 0,
            target=None if target is None or target not in shown else target - shown.start,
            target_name=target_name,
            notes=notes,
        )

    def _kind(self, at: int) -> str:
        return next(iter(self.columns[at].values())).kind

    def _start_of_iteration(self, at: int) -> int:
        while at > 0 and self._kind(at - 1) not in ("step", "gap"):
            at -= 1
        return at

    def _ends_in_backward(self, steps: dict[int, list[RankStep]]) -> bool:
        """Whether the failure already has its step: a backward that raised on the rank that failed first."""
        own = steps.get(self.trace.first_failed or 0)
        return self.trace.outcome == "error" and bool(own and own[-1].end and own[-1].end.error)

    def _ending(self) -> Column:
        finding = self.finding
        blamed = ev.Where(finding.file, finding.line) if finding and finding.file and finding.line else None
        places = {rank.rank: rank.waiting.where if rank.waiting else blamed for rank in self.trace.ranks}
        return {rank: RankStep("end", ev.Event(index=-1, where=where), -1) for rank, where in places.items()}

    def _target(self) -> tuple[int | None, str, int]:
        """Returns the column that matters most, a name for it, and a column in the iteration to open on."""
        focus = self.focus if self.focus and self.focus.tensor == self.tensor else None
        hit = [(rank, span) for rank, own in self.spans.items() for span in own if span.hit is not None]

        def weight(pair: tuple[int, Span]) -> tuple[object, ...]:
            rank, span = pair
            focused = focus is not None and rank == focus.rank and self._holds(span.start, rank, focus.save)
            return focused, seriousness(span), -span.start

        span = max(hit, key=weight)[1] if hit else None
        failed = self.trace.outcome != "ok" and bool(self.columns)
        if span and span.hit is not None:
            # BatchNorm's harmless update of its own statistics is not the write that anyone looks for.
            notable = not failed and self._kind(span.hit) not in ("forward", "save")
            if notable or span.fate in ("broken", "wrong"):
                return span.hit, "the write", span.start
        if failed:
            last = len(self.columns) - 1
            return last, "the hang" if self.trace.outcome == "hang" else "the failure", max(0, last - 1)
        if self.focus:
            for at in range(len(self.columns)):
                if self._holds(at, self.focus.rank, self.focus.end):
                    return at, "the fault", at
        return None, "", 0

    def _holds(self, at: int, rank: int, index: int | None) -> bool:
        step = self.columns[at].get(rank)
        return step is not None and index is not None and step.event.index <= index <= step.last

    def _window(self, start: int, target: int | None) -> range:
        low, high = 0, len(self.columns)
        if not self.lasting:  # an activation lives for one iteration
            steps = ((at, step) for at, column in enumerate(self.columns) for step in column.values())
            alive = [at for at, step in steps if step.saves or step.changes]
            last = max([*alive, *(span.end for own in self.spans.values() for span in own)], default=0)
            low = self._start_of_iteration(min(alive, default=0))
            high = next((at + 1 for at in range(last, high) if self._kind(at) == "step"), high)
        if high - low > MAX_FRAMES:
            low = max(low, min(max(start, (target or 0) - MAX_FRAMES // 2), high - MAX_FRAMES))
        return range(low, min(high, low + MAX_FRAMES))

    def _context(self, at: int) -> StepContext:
        column = self.columns[at]
        preferred = self.focus.rank if self.focus else self.trace.first_failed
        lead = preferred if preferred is not None and preferred in column else min(column)
        several = len(self.tensors.models) > 1
        replaced = self.observed[lead][at].replaced
        return StepContext(self.trace, self.tensor, self.columns, at, lead, self.spans, several, replaced)

    def _cells(self, shown: range) -> tuple[int, list[list[Cell | None]]]:
        """The lanes have room for one element, so this chooses the one that varies most."""
        seen = [own[at].values for own in self.observed.values() for at in shown if own[at].values]
        width = min(map(len, seen), default=1)

        def variety(index: int) -> list[int]:
            return [len({round(values[index] or 0, digits) for values in seen}) for digits in (2, 3, 9)]

        element = max(range(width), key=variety)
        write = formatter([[values[element]] for values in seen], 3)
        endings = {rank.rank: ending_of(rank)[0] for rank in self.trace.ranks}

        def cell(rank: int, step: RankStep | None, state: Observed) -> Cell | None:
            if step is None or step.kind == "end":
                return Cell(note=endings[rank]) if step else None
            value = write(state.values[element]) if state.values else ""
            return Cell(state.version, value, step.bumped, step.changed or state.replaced)

        return element, [
            [cell(rank, self.columns[at].get(rank), own[at]) for rank, own in self.observed.items()]
            for at in shown
        ]

    def _column(self, story: Narration, at: int, cells: list[Cell | None]) -> LaneColumn:
        context = self._context(at)
        step, (sentence, tone) = context.step, describe_step(context)
        label, detail = self._heading(step)
        story.add(label, sentence, step.event.where, tone)
        values = panels(context, {rank: own[at] for rank, own in self.observed.items()})
        flow, source = flow_of(step.event)
        aside = flow is not None and not any(each.changes for each in context.column.values())
        return LaneColumn(step.kind, detail, cells, values, flow, source, aside)

    def _heading(self, step: RankStep) -> tuple[str, str]:
        times = f"×{step.count}" if step.count > 1 else ""
        match event := step.event:
            case ev.Wrap():
                return "wrap", event.module if len(self.models) > 1 else "in DDP"
            case ev.Sync():
                return "broadcast", event.module if len(self.models) > 1 else "buffers"
            case ev.Forward():
                manners = {
                    event.module: self.models != {event.module},
                    ".module": event.through == "bypass",
                    "no_grad": not event.grad_enabled,
                    "no_sync": event.no_sync,
                    "eval": not event.training,
                }
                return f"forward {event.call}", next((name for name, holds in manners.items() if holds), "")
            case ev.Save():
                return event.op, "saves it"
            case ev.Write():
                return ("broadcast", "buffers") if event.by == "ddp" else (event.op, times or "in place")
            case ev.Collective():
                return event.op, times or "your call"
            case ev.AllReduce():
                return "all-reduce", "gradients"
            case ev.Step():
                return "step", event.optimizer
        return {"gap": ("…", "not kept"), "end": (self.trace.outcome, "")}.get(step.kind, (step.kind, ""))

    def _bars(self, shown: range) -> tuple[list[Bar], int]:
        """Packs each lane's bars into a few rows. Returns them, and how many in a lane found no room."""
        bars: list[Bar] = []
        crowded = 0
        for lane, own in enumerate(self.spans.values()):
            visible = [span for span in own if span.start in shown]
            kept: list[Span] = []
            for span in sorted(visible, key=seriousness, reverse=True):
                if sum(other.start <= span.end and span.start <= other.end for other in kept) < MAX_BAR_ROWS:
                    kept.append(span)
            crowded = max(crowded, len(visible) - len(kept))
            row_ends: dict[int, int] = {}
            for span in sorted(kept, key=lambda span: span.start):
                row = next((row for row, end in row_ends.items() if end < span.start), len(row_ends))
                row_ends[row] = span.end
                end = min(span.end, shown.stop - 1) - shown.start
                hit = span.hit - shown.start if span.hit is not None and span.hit in shown else None
                start = span.start - shown.start
                bars.append(Bar(lane, row, start, end, span.save.version, span.fate, span.verdict, hit))
        return bars, crowded
