"""The reducer picture: a checklist of the parameters in their buckets, ticked as their gradients arrive."""

from itertools import groupby
from math import ceil
from typing import Literal

from msgspec import Struct

from ddpviz.trace import Finding
from ddpviz.trace import events as ev
from ddpviz.trace.messages import says
from ddpviz.trace.parsed import ModelCall, ParsedRank, ParsedTrace
from ddpviz.trace.phrases import backward_raises, counted, listed, nonzero_counts
from ddpviz.views.scenes import OLD_TRACE, Absent, Narration, Scene, blamed_first, rank_at_fault, wrapped

MAX_BUCKETS = 8
MAX_FORWARDS = 3
MAX_ARRIVALS = 8  # frames for one backward's gradients
MAX_NAMED = 24  # with more parameters, only a few at fault are named
MAX_NAMED_AT_FAULT = 4


class Tick(Struct, omit_defaults=True):
    at: int
    kind: Literal["gradient", "unused", "again", "missing"]
    until: int | None = None


class Entry(Struct, omit_defaults=True):
    name: str
    ticks: list[Tick]
    named: bool = True

    @property
    def fault(self) -> str:
        return next((tick.kind for tick in self.ticks if tick.kind in ("again", "missing")), "")


class Bucket(Struct, omit_defaults=True):
    number: int
    entries: list[Entry]
    leaves: int | None = None  # the frame at which its all-reduce starts
    stays: str = ""  # why it never does


class Drawing(Struct):
    buckets: list[Bucket]
    end: int  # the last frame
    ranks: list[int]


def reducer_scenes(trace: ParsedTrace, finding: Finding | None) -> list[Scene]:
    rank = rank_at_fault(trace, finding)
    reached = [reduction.module for _, reduction in rank.reductions()]
    if not reached:
        raise Absent(f"No backward was seen to bring a gradient to a DDP wrapper on rank {rank.rank}.")
    known = {layout.module for layout in rank.events_of(ev.Buckets)}
    if not known.intersection(reached):
        raise Absent(
            "No call through the wrapper was seen, so DDP kept no checklist." if rank.calls else OLD_TRACE
        )
    modules = blamed_first([module for module in reached if module in known], finding)
    return [Checklist(trace, rank, module, finding).scene() for module in modules]


class Checklist:
    """Builds the scene of the backward at fault, or else of the last one."""

    def __init__(self, trace: ParsedTrace, rank: ParsedRank, module: str, finding: Finding | None) -> None:
        self.trace, self.rank, self.module = trace, rank, module
        self.story = Narration(trace)
        backwards = [(backward.end, reduction) for backward, reduction in rank.reductions(module)]
        fault = finding.focus.end if finding and finding.focus and finding.module == module else None
        backwards = [pair for pair in backwards if fault is None or pair[0].index <= fault] or backwards
        self.end, self.reduction = backwards[-1]
        calls = (call for call in rank.calls_to(module) if call.prepares_all_reduce)
        self.calls = [call for call in calls if call.forward.index < self.end.index]
        # Every backward since the last of those calls worked on the same checklist, so each is shown.
        began = self.calls[-1].forward.index if self.calls and self.reduction.armed else self.end.index
        armed = [(end, reduction) for end, reduction in backwards[:-1] if reduction.armed]
        self.before = [pair for pair in armed if pair[0].index < began]
        self.shown = [*armed[len(self.before) :], backwards[-1]]
        layouts = [layout for layout in rank.events_of(ev.Buckets) if layout.module == module]
        layout = ([each for each in layouts if each.index < self.end.index] or layouts[:1])[-1]
        self.buckets = [
            Bucket(number, [Entry(name, []) for name in names])
            for number, names in enumerate(layout.buckets, 1)
        ]
        self.entries = {entry.name: entry for bucket in self.buckets for entry in bucket.entries}
        self.ready: set[str] = set()
        self.excused: list[str] = []
        self.twice: list[str] = []

    def scene(self) -> Scene:
        if self.reduction.armed:
            since = self.before[-1][0].index if self.before else -1
            for call in [call for call in self.calls if call.forward.index > since][-MAX_FORWARDS:]:
                self._clear(call)
        else:
            text = "No call to the wrapper has prepared an all-reduce for this backward, so DDP keeps no checklist."
            self.story.add("forward", text, self.reduction.forward)
        for end, reduction in self.shown:
            self._deliver(end, reduction)
        fault = self._conclude()
        shown = sorted(self.buckets, key=lambda bucket: not any(entry.fault for entry in bucket.entries))
        shown = sorted(shown[:MAX_BUCKETS], key=lambda bucket: bucket.number)
        if len(self.entries) > MAX_NAMED:
            at_fault = [entry for entry in self.entries.values() if entry.fault][:MAX_NAMED_AT_FAULT]
            for entry in self.entries.values():
                entry.named = any(entry is each for each in at_fault)
        drawing = Drawing(shown, len(self.story.frames) - 1, [rank.rank for rank in self.trace.ranks])
        notes = nonzero_counts({"more bucket": len(self.buckets) - len(shown)})
        return self.story.scene(
            f"{self.module} on rank {self.rank.rank}", drawing, _as_text(shown), notes, fault
        )

    def _clear(self, call: ModelCall) -> None:
        at, forward = len(self.story.frames), call.forward
        for name in self.excused:
            self.entries[name].ticks[-1].until = at
        verb = "starts a new checklist, in place of the last" if at else "starts a checklist"
        text = f"At the end of forward {forward.call}, DDP {verb}: it expects one gradient for each of "
        text += f"{counted(len(self.entries), 'parameter')}."
        if not at:
            text += " They are grouped in buckets, and DDP averages a bucket as soon as it is full."
        self.excused = [name for name in self._unused(call) if name in self.entries]
        if self.excused and self.reduction.static_graph:
            text += f" It ticks {_in_brief(self.excused)} itself, as the first step did not use them."
        elif self.excused:
            text += f" This forward did not use {_in_brief(self.excused)}, so DDP will tick those itself."
        for name in self.excused:
            self.entries[name].ticks.append(Tick(at, "unused"))
        self.ready = set(self.excused)
        self.story.add(f"forward {forward.call}", text, forward.where)

    def _unused(self, call: ModelCall) -> list[str]:
        if self.reduction.static_graph:
            first = set(self.before[0][1].arrived) if self.before else self.entries.keys()
            return [name for name in self.entries if name not in first]
        return call.returned.unreached if call.returned and self.reduction.find_unused_parameters else []

    def _deliver(self, end: ev.BackwardEnd, reduction: ev.Reduction) -> None:
        arrived = [name for name in reduction.arrived if name in self.entries]
        if reduction.static_graph and not (end.error and reduction.repeated):
            # A static graph may deliver one gradient many times. Only the last time counts.
            arrived = list(dict.fromkeys(reversed(arrived)))[::-1]
        layers = [list(names) for _, names in groupby(arrived, lambda name: name.rpartition(".")[0])]
        size = ceil(len(layers) / MAX_ARRIVALS) or 1
        for start in range(0, len(layers), size):
            self._tick([name for layer in layers[start : start + size] for name in layer], end)

    def _tick(self, names: list[str], end: ev.BackwardEnd) -> None:
        at, again = len(self.story.frames), []
        for name in names:
            is_again = self.reduction.armed and name in self.ready
            if is_again:
                again.append(name)
            self.entries[name].ticks.append(Tick(at, "again" if is_again else "gradient"))
            self.ready.add(name)
        self.twice += again
        text = f"Backward delivers the gradient{'s' * (len(names) > 1)} of {_in_brief(names)}."
        if again:
            text += f" But {_in_brief(again)} had been ticked already."
        elif self.reduction.armed and not self.twice and (self.before or not self.reduction.static_graph):
            text += self._send_full_buckets(at)
        self.story.add("gradients", text, end.where, "bad" if again else "info")

    def _send_full_buckets(self, at: int) -> str:
        """Buckets leave in order, so that every rank makes the same all-reduces."""
        sent = []
        for bucket in self.buckets:
            if not all(entry.name in self.ready for entry in bucket.entries):
                break
            if bucket.leaves is None:
                bucket.leaves = at
                sent.append(str(bucket.number))
        if len(sent) > 1:
            return f" Buckets {sent[0]} to {sent[-1]} are full, and each leaves in an all-reduce."
        return f" Bucket {sent[0]} is full, and leaves in an all-reduce." if sent else ""

    def _conclude(self) -> int | None:
        end, reduction, at = self.end, self.reduction, len(self.story.frames)
        if reduction.complete:
            self._send_full_buckets(at)
        missing = [name for name in reduction.missing if name in self.entries and not end.error]
        for name in missing:
            self.entries[name].ticks.append(Tick(at, "missing"))
        for bucket in self.buckets:
            is_short = any(entry.fault == "missing" for entry in bucket.entries)
            waits = "the bucket is not full" if is_short else "buckets leave in order"
            bucket.stays = (
                "backward raised" if end.error else waits if reduction.armed else "none was prepared"
            )
        if self.twice:
            result = "DDP raises." if end.error else "Nothing raises, and the second one is never averaged."
            return self.story.add("ticked twice", f"{self._why_twice()} {result}", end.where, "bad")
        if end.error:
            return self.story.add("error", backward_raises(end.error), end.where, "bad")
        if missing:
            text = f"Backward ends, and no gradient has come for {_in_brief(missing)}."
            text += f"{_why_missing(reduction, missing[0])} A bucket that is not full never leaves."
            if says(self.rank.error, "unfinished-reduction", "graph-changed"):
                text += " The next forward finds the checklist unfinished, and raises."
            elif self.trace.outcome == "hang":
                text += " A rank that has sent this bucket waits for ever."
            return self.story.add("unfinished", text, end.where, "bad")
        if reduction.complete:
            text = "Every bucket has been averaged, so each rank now holds the same gradients for these parameters."
            self.story.add("finished", text, end.where, "good")
        else:
            self.story.add("finished", "Backward ends, and the gradients stay this rank's own.", end.where)
        return None

    def _why_twice(self) -> str:
        name = self.twice[-1]
        if name not in self.excused:
            return f"`{name}` is ticked twice: two gradients came for it, and one forward allows only one."
        decider = "the first step" if self.reduction.static_graph else "the last forward"
        return f"`{name}` is ticked twice: by DDP, as {decider} did not use it, and then by its gradient."


def _in_brief(names: list[str]) -> str:
    return listed(names, most=1, quote="`")


def _why_missing(reduction: ev.Reduction, name: str) -> str:
    cut = next((each for each in reduction.cuts if name in each.parameters), None)
    if cut is None:
        return ""
    if cut.by == "unused-result":
        return f" The forward used `{name}`, but the loss does not depend on the result."
    what = f"`{cut.op}`" if cut.by == "operation" else f"`{cut.by}`"
    place = f" on line {cut.where.line}" if cut.where else ""
    return f" The forward used `{name}`, but {what}{place} cut its gradient."


def _as_text(buckets: list[Bucket]) -> list[str]:
    lines = ["[x] its gradient came   [u] ticked by DDP, as unused   [ ] not ticked"]
    marks = {"gradient": "x", "again": "x", "unused": "u", "missing": ""}
    for bucket in buckets:
        state = "all-reduce" if bucket.leaves is not None else f"no all-reduce: {bucket.stays}"
        lines.append(f"bucket {bucket.number} -> {state}")
        for entry in bucket.entries:
            ticks = "".join(marks[tick.kind] for tick in entry.ticks if tick.until is None)
            fault = {"again": "  <- X ticked twice", "missing": "  <- X never came"}.get(entry.fault, "")
            if entry.named:
                lines.append(f"  [{ticks or ' '}] {entry.name}{fault}")
        if unnamed := [entry for entry in bucket.entries if not entry.named]:
            ticked = sum(any(t.until is None and t.kind != "missing" for t in each.ticks) for each in unnamed)
            lines.append(wrapped(f"{counted(len(unnamed), 'other parameter')}, {ticked} ticked", "  "))
    return lines
