"""The wrapper picture: the three phases of each call, and the flag that links one call to the next."""

from typing import Literal

from msgspec import Struct

from ddpviz.trace import Finding
from ddpviz.trace import events as ev
from ddpviz.trace.parsed import BackwardPass, ModelCall, ParsedRank, ParsedTrace
from ddpviz.trace.phrases import backward_raises, listed, nonzero_counts, why_unaveraged
from ddpviz.views.scenes import (
    MARKS,
    Absent,
    Narration,
    Saved,
    Scene,
    Tone,
    aligned,
    blamed_first,
    place_of,
    rank_at_fault,
)

MAX_ROWS = 10
HEALTHY_ROWS = 4  # a run with no fault shows whole iterations until it has this many

Item = ModelCall | BackwardPass | ev.Step  # each gets a row


class Box(Struct, omit_defaults=True):
    at: int  # the frame at which it appears
    phase: int  # 0 is the broadcast, 1 the forward, and 2 the all-reduce
    tone: str  # a Tone, "plain", or "idle" for what did not happen
    title: str
    detail: str = ""
    sign: str = ""
    version: int | None = None
    bumped: bool = False
    hit: str = ""
    saved: Saved | None = None
    check: str = ""


class SourceRow(Struct, omit_defaults=True):
    kind: Literal["call", "bypass", "backward", "step"]
    code: str
    place: str
    boxes: list[Box]
    manner: str = ""
    flag: bool | None = None  # as this call leaves it
    rail: Literal["", "start", "through", "end"] = ""  # from preparing an all-reduce to making it


class Drawing(Struct):
    rows: list[SourceRow]
    flag: bool  # before the first row
    buffer: str  # the one whose versions are shown


def wrapper_scenes(trace: ParsedTrace, finding: Finding | None) -> list[Scene]:
    rank = rank_at_fault(trace, finding)
    called = [call.forward.module for call in rank.model_calls if call.forward.through != "plain"]
    if not called:
        raise Absent(f"No call to a model that is wrapped in DDP was recorded on rank {rank.rank}.")
    return [WrapperScene(trace, rank, module, finding).scene() for module in blamed_first(called, finding)]


def _event_of(item: Item) -> ev.Event:
    if isinstance(item, ModelCall):
        return item.forward
    return item.end if isinstance(item, BackwardPass) else item


def _items(rank: ParsedRank, module: str) -> list[Item]:
    """Lists the calls, backward passes and steps that concern this model, in the order of time."""
    calls = [call for call in rank.calls_to(module) if call.forward.through != "plain"]
    items: list[Item] = []
    candidates: list[Item] = [*calls, *rank.backwards, *rank.steps]
    for item in sorted(candidates, key=lambda item: _event_of(item).index):
        if isinstance(item, BackwardPass):
            failed_after_call = item.end.error and items and isinstance(items[-1], ModelCall)
            has_conflict = any(conflict.save.tensor.module == module for conflict in item.conflicts)
            if item.reduction_of(module) or has_conflict or failed_after_call:
                items.append(item)
        elif isinstance(item, ModelCall) or (items and module in item.modules):
            items.append(item)
    return items


def _window(items: list[Item], fault: int | None) -> range:
    """Chooses the iteration that holds the event `fault`. With no fault it chooses the first iterations."""
    ends = [at + 1 for at, item in enumerate(items) if isinstance(item, ev.Step)]
    ends = ends or [at + 1 for at, item in enumerate(items) if isinstance(item, BackwardPass)]
    if fault is None:
        return range(min(next((end for end in ends if end >= HEALTHY_ROWS), len(items)), MAX_ROWS))
    at = next((at for at, item in enumerate(items) if _event_of(item).index >= fault), len(items) - 1)
    stop = min(next((end for end in ends if end > at), len(items)), at + 2)
    return range(max(0, stop - MAX_ROWS, *(end for end in ends if end <= at)), stop)


def _is_harmed_by_broadcast(conflict: ev.Conflict, module: str) -> bool:
    write = conflict.decisive_write if conflict.harm and conflict.save.tensor.module == module else None
    return write is not None and write.by == "ddp" and write.call is not None


class WrapperScene:
    def __init__(self, trace: ParsedTrace, rank: ParsedRank, module: str, finding: Finding | None) -> None:
        self.trace, self.rank, self.module = trace, rank, module
        self.story = Narration(trace)
        self.all_items = _items(rank, module)
        # Local SGD and averaging by hand step on local gradients too, so only a finding makes that a fault.
        self.is_blamed = finding is not None and finding.module == module and finding.severity != "note"
        focus = finding.focus if finding and self.is_blamed else None
        last = _event_of(self.all_items[-1]).index if trace.outcome != "ok" else None
        self.shown = _window(self.all_items, focus.end if focus and focus.end is not None else last)
        self.items = self.all_items[self.shown.start : self.shown.stop]
        conflicts = [each for item in self.items if isinstance(item, BackwardPass) for each in item.conflicts]
        harmed = [each for each in conflicts if _is_harmed_by_broadcast(each, module)]
        calls = [item for item in self.items if isinstance(item, ModelCall)]
        saved = [save.tensor for call in calls for save in call.buffer_saves]
        self.first_flag = next((call.broadcast_due for call in calls if call.through_ddp), True)
        self.buffer = harmed[0].save.tensor if harmed else saved[-1] if saved else None
        self.harmed = [each for each in harmed if each.save.tensor == self.buffer]
        self.tags: dict[int, Saved] = {}  # by the index of a Save
        self.prepared = False
        self.calls: list[ModelCall] = []  # since the last backward
        self.averaged = False  # by the last backward
        self.unaveraged = ""  # why not

    def scene(self) -> Scene:
        rows = [self._row(item) for item in self.items]
        drawing = Drawing(rows, self.first_flag, self.buffer.name if self.buffer else "")
        left_out = {"earlier line": self.shown.start, "later line": len(self.all_items) - self.shown.stop}
        notes = [f"{lines} that used this model" for lines in nonzero_counts(left_out)]
        faults = [at for at, frame in enumerate(self.story.frames) if frame.tone in ("bad", "warn")]
        label = f"{self.module} on rank {self.rank.rank}"
        return self.story.scene(label, drawing, _as_text(drawing), notes, faults[-1] if faults else None)

    def _row(self, item: Item) -> SourceRow:
        where = _event_of(item).where
        row = SourceRow("step", self.trace.code(where), place_of(where, _event_of(self.items[0]).where), [])
        row.rail = "through" if self.prepared else ""
        if isinstance(item, BackwardPass):
            row.kind, row.boxes = "backward", self._backward(item)
            reduction = item.reduction_of(self.module)
            self.averaged = bool(reduction and reduction.complete)
            if self.averaged or item.end.error:
                row.rail, self.prepared = "end" if self.prepared else "", False
            self.calls = []
        elif isinstance(item, ev.Step):
            row.boxes = [self._step(item)]
        else:
            self.calls.append(item)
            if item.forward.through == "bypass":
                row.kind, row.manner, row.boxes = "bypass", ".module", [self._forward(item)]
                return row
            row.kind, row.manner = "call", item.context
            row.boxes = [self._broadcast(item), self._forward(item)]
            if item.has_ended:
                row.boxes.append(self._prepare(item))
                row.flag = item.prepares_all_reduce
                row.rail = row.rail or ("start" if item.prepares_all_reduce else "")
                self.prepared |= item.prepares_all_reduce
        return row

    def _broadcast(self, call: ModelCall) -> Box:
        number, where = call.forward.call, call.forward.where
        label = f"forward {number}: broadcast"
        if call.sync is None:
            if call.broadcast_off and (wrap := self.rank.wrap_of(self.module)):
                why, short = f"the wrapper was built with `{wrap.sync_flag}=False`", "switched off for good"
            elif call.broadcast_due:
                why, short = "the model has no buffers to send", "there are no buffers"
            else:
                why = short = "the flag is off"
                if call.previous_context:
                    why += f", because the call before it ran under `{call.previous_context}`"
            text = f"DDP skips the buffer broadcast before forward {number}: {why}."
            return Box(self.story.add(label, text, where), 0, "idle", "skipped", short, "none")
        index = call.sync.index
        hits = [each for each in self.harmed if (write := each.decisive_write) and write.index == index]
        text = f"The flag is on, so DDP copies rank 0's buffers into every rank before forward {number}."
        change = next((each for each in call.sync.changes if each.tensor == self.buffer), None)
        box = Box(len(self.story.frames), 0, "info", "broadcast", "", "broadcast")
        if change:
            box.version, box.bumped = change.version_after, change.bumped
        tone: Tone = "info"
        if hits:
            save, fate = hits[0].save, hits[0].harm
            tone = "bad" if fate == "broken" else "warn"
            text += f" That overwrites `{save.tensor.name}`, which forward {save.call} saved for backward."
            box.tone, box.hit, box.detail = tone, fate or "", f"overwrites what forward {save.call} saved"
            for hit in hits:
                if tag := self.tags.get(hit.save.index):
                    tag.hit, tag.fate = box.at, hit.harm
        elif not any(each.spoils for each in call.sync.changes):
            text += " No forward has saved them for a backward yet, so this is harmless."
            box.detail = "nothing is saved yet"
        else:
            box.detail = "over saved buffers"
            text += " That writes over buffers that an earlier forward saved"
            is_bumped = any(each.bumped for each in call.sync.changes)
            text += "." if is_bumped else ", but it leaves their version counters as they were."
        self.story.add(label, text, where, tone)
        return box

    def _forward(self, call: ModelCall) -> Box:
        forward = call.forward
        name = f"forward {forward.call}"
        if forward.through == "bypass":
            text = f"Forward {forward.call} goes round the wrapper, so DDP broadcasts and prepares nothing."
        else:
            text = f"Your model computes forward {forward.call}."
        box = Box(len(self.story.frames), 1, "plain", name, "" if forward.grad_enabled else "builds no graph")
        if saves := [save for save in call.buffer_saves if save.tensor == self.buffer]:
            box.saved = Saved(saves[0].version)
            self.tags |= dict.fromkeys((save.index for save in saves), box.saved)
            text += f" It saves `{saves[0].tensor.name}` for backward at version {saves[0].version}."
        elif not forward.grad_enabled:
            text += " Under `no_grad` it saves nothing."
        self.story.add(name, text, forward.where)
        return box

    def _prepare(self, call: ModelCall) -> Box:
        label, where = f"forward {call.forward.call}: prepare", call.forward.where
        if call.prepares_all_reduce:
            text = "DDP prepares to average the next backward's gradients, and turns the flag on for the next call."
            return Box(self.story.add(label, text, where), 2, "good", "prepared", "", "good")
        kept = " The one that an earlier call prepared still stands." if self.prepared else ""
        text = (
            f"Under `{call.context}`, DDP prepares no all-reduce, and turns the flag off. "
            f"So it is the next call that will skip its broadcast.{kept}"
        )
        at = self.story.add(label, text, where)
        return Box(at, 2, "idle", "not prepared", f"under {call.context}", "none")

    def _backward(self, backward: BackwardPass) -> list[Box]:
        end, reduction = backward.end, backward.reduction_of(self.module)
        at = len(self.story.frames)
        box = Box(at, 1, "plain", "backward")
        conflict = next((each for each in backward.conflicts if each in self.harmed), None)
        if conflict and (write := conflict.decisive_write):
            save = conflict.save
            cause = f"The flag was on, so the broadcast before forward {write.call} overwrote `{save.tensor.name}`"
            cause += f", which forward {save.call} had saved."
        if end.error:
            box.tone, box.detail, text = "bad", "raises", backward_raises(end.error)
            if conflict:
                box.check = f"{conflict.version}, not {save.version}"
                text = (
                    f"Backward raises: it needs version {save.version}, and finds {conflict.version}. {cause}"
                )
            self.story.add("backward", text, end.where, "bad")
            return [box, Box(at, 2, "idle", "not finished", "", "none")]
        if reduction and reduction.complete:
            other = Box(at, 2, "good", "all-reduce", "gradients are averaged", "exchange")
            text = "Backward computes the gradients, and DDP averages them over the ranks."
            self.unaveraged = ""
        elif reduction and reduction.armed:
            other = Box(at, 2, "warn", "unfinished", "gradients are missing", "waits")
            missing = listed(reduction.missing, most=1, quote="`")
            text = f"Backward ends while DDP still waits for the gradient of {missing}."
        else:
            self.unaveraged = self._why_not_prepared()
            is_used = self.is_blamed and self._is_stepped_on(end)
            other = Box(at, 2, "warn" if is_used else "idle", "no all-reduce", "none was prepared", "none")
            text = f"Backward computes this rank's own gradients, and DDP averages nothing. {self.unaveraged}"
        tone: Tone = "warn" if other.tone == "warn" else "good" if other.tone == "good" else "info"
        if conflict:
            box.tone, box.check, box.detail, tone = "warn", "wrong", "reads the new value", "warn"
            text = f"Backward reads a changed value, and nothing raises. {cause}"
        self.story.add("backward", text, end.where, tone)
        return [box, other]

    def _is_stepped_on(self, end: ev.BackwardEnd) -> bool:
        """Whether an optimizer takes these gradients before any later backward averages them."""
        later = (step for step in self.rank.steps if step.index > end.index)
        step = next((step for step in later if self.module in step.modules), None)
        return step is not None and any(found.module == self.module for found in step.unsynced)

    def _why_not_prepared(self) -> str:
        if not self.calls:
            return "One call prepares one all-reduce, and no call has come since the last backward."
        ways: dict[str, list[int]] = {}
        for call in self.calls:
            if not call.prepares_all_reduce:
                way = f"ran under `{call.context}`" if call.through_ddp else "went round the wrapper"
                ways.setdefault(way, []).append(call.forward.call)
        told = [f"forward{'s' * (len(own) > 1)} {listed(own, None)} {way}" for way, own in ways.items()]
        return f"No call prepared an all-reduce: {', and '.join(told)}." if told else ""

    def _step(self, step: ev.Step) -> Box:
        found = next((each for each in step.unsynced if each.module == self.module), None)
        title = f"{step.optimizer} step"
        if found is None or self.trace.world_size == 1:
            averaged = " with the gradients that DDP averaged over the ranks" if self.averaged else ""
            text = f"{step.optimizer} updates the parameters{averaged}."
        elif not self.is_blamed:
            text = f"{step.optimizer} steps on gradients that DDP did not average."
        else:
            left_out = listed(found.parameters, most=1, quote="`")
            why = self.unaveraged or f"DDP left out {left_out}: {why_unaveraged(found)}."
            text = (
                f"{step.optimizer} steps on each rank's own gradients, so the ranks' weights diverge. {why}"
            )
            at = self.story.add("step", text, step.where, "warn")
            return Box(at, 1, "warn", f"{title} on each rank's own gradients", "the ranks diverge", "warn")
        return Box(self.story.add("step", text, step.where), 1, "plain", title)


def _as_text(drawing: Drawing) -> list[str]:
    table = [["", "broadcast buffers?", "your forward", "prepare the all-reduce?", ""]]
    for row in drawing.rows:
        cells = ["", "", ""]
        for box in row.boxes:
            mark = f"{MARKS[box.tone]} " if box.tone in MARKS else ""
            version = f"v{box.version}" if box.version is not None else ""
            tag = f"v{box.saved.version} saved" if box.saved else version or box.check
            title = box.title.split(" on each")[0]
            cells[box.phase] = f"[{mark}{title}{': ' if tag else ''}{tag}]"
        flag = "" if row.flag is None else f"-> flag {'on' if row.flag else 'off'}"
        table.append([f"{row.place} {row.manner}", *cells, flag])
    return aligned(table)
