"""Groups each rank's events into the steps that concern one tensor, and lines the ranks up."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from ddpviz.trace import events as ev
from ddpviz.trace.parsed import ModelCall, ParsedRank


@dataclass
class RankStep:
    """One step on one rank."""

    kind: str  # an event's kind, "gap" or "end"
    event: ev.Event
    last: int  # the index of the last event that it covers
    count: int = 1
    changes: list[ev.Change] = field(default_factory=list)
    saves: list[ev.Save] = field(default_factory=list)
    conflicts: list[ev.Conflict] = field(default_factory=list)
    end: ev.BackwardEnd | None = None
    released: list[int] = field(default_factory=list)
    call: ModelCall | None = None  # set for a forward
    recomputed: bool = False  # a save or a write that came in the middle of a backward

    @property
    def bumped(self) -> bool:
        return any(change.bumped for change in self.changes)

    @property
    def changed(self) -> bool:
        return any(change.value_differs for change in self.changes)


Column = dict[int, RankStep]  # by rank


def changes_of(event: ev.Event) -> list[ev.Change]:
    return [event.change] if isinstance(event, ev.Write) else getattr(event, "changes", [])


def with_evidence(rank: ParsedRank) -> list[ev.Event]:
    """The rank's events, together with the dropped saves and writes that a Conflict still holds."""
    events: dict[int, ev.Event] = {event.index: event for event in rank.events}
    for conflict in rank.events_of(ev.Conflict) if rank.dropped else []:
        save, version = conflict.save, conflict.save.version
        events.setdefault(save.index, save)
        for write in conflict.writes:
            change = ev.Change(save.tensor, version, write.version, write.changed, [], [], [save.index])
            recalled = ev.Write(
                write.by, write.op, change, index=write.index, step=save.step, where=write.where
            )
            events.setdefault(write.index, recalled)
            version = write.version
    return [events[index] for index in sorted(events)]


class StepReader:
    """Makes one rank's steps. Only calls of the models in `modules` get a step, unless they save the tensor."""

    def __init__(self, rank: ParsedRank, tensor: ev.TensorId | None, modules: set[str]) -> None:
        self.rank, self.tensor, self.modules = rank, tensor, modules
        self.steps: list[RankStep] = []
        self._forward: ev.Forward | None = None
        self._backward: RankStep | None = None
        self._calls = {call.forward.index: call for call in rank.model_calls}

    def read(self, events: list[ev.Event]) -> list[RankStep]:
        expected = 0
        for event in events:
            if self.rank.dropped and event.index > expected and not self._is_last("gap"):
                self._add("gap", ev.Event(index=expected, step=event.step)).last = event.index - 1
            expected = event.index + 1
            self._take(event)
        return self.steps

    def _take(self, event: ev.Event) -> None:
        changes = [change for change in changes_of(event) if change.tensor == self.tensor]
        match event:
            case ev.Save() if event.tensor == self.tensor:
                self._home_of(event).saves.append(event)
            case ev.Write(by="batch-norm") if changes and self._is_last("forward", "save"):
                self._extend(event).changes += changes
            case ev.Write() | ev.Collective() if changes or isinstance(event, ev.Collective):
                self._add_or_repeat(event).changes += changes
            case ev.Wrap() | ev.Sync() if changes or event.module in self.modules:
                self._add(_kind(event), event).changes = changes
            case ev.Forward():
                self._forward = event
                if event.module in self.modules:
                    self._add("forward", event).call = self._calls[event.index]
            case ev.Step() if changes or not event.modules or self.modules.intersection(event.modules):
                self._add("step", event).changes = changes
            case ev.Release() if self.steps:
                self.steps[-1].released += event.saves
            case ev.Backward():
                self._backward = self._add("backward", event)
            case ev.Conflict() if event.save.tensor == self.tensor:
                self._backward_for(event, event.save.index).conflicts.append(event)
            case ev.AllReduce() if self.modules.intersection(event.modules):
                self._add("allreduce", event)
            case ev.BackwardEnd():
                self._backward_for(event, max(event.used, default=0)).end = event
                self._backward = None
                if event.error and self._is_last("allreduce"):
                    self.steps.pop()  # the all-reduce did not finish, so the timeline ends with the error

    def _add(self, kind: str, event: ev.Event) -> RankStep:
        recomputed = self._backward is not None and kind in ("save", "write")
        self.steps.append(RankStep(kind, event, event.index, recomputed=recomputed))
        return self.steps[-1]

    def _extend(self, event: ev.Event) -> RankStep:
        self.steps[-1].last = event.index
        return self.steps[-1]

    def _is_last(self, *kinds: str) -> bool:
        return bool(self.steps) and self.steps[-1].kind in kinds

    def _add_or_repeat(self, event: ev.Write | ev.Collective) -> RankStep:
        """A loop that writes or sends on one line is one step."""
        last = self.steps[-1].event if self._is_last(_kind(event)) else None
        if isinstance(last, ev.Write | ev.Collective) and (last.op, last.where) == (event.op, event.where):
            self.steps[-1].count += 1
            return self._extend(event)
        return self._add(_kind(event), event)

    def _home_of(self, save: ev.Save) -> RankStep:
        """A save belongs to its forward, unless some other step has come between them."""
        forward, last = self._forward, self.steps[-1].event if self.steps else None
        if forward and (save.module, save.call) == (forward.module, forward.call):
            if last is None or last.index < forward.index:
                # This is another model's forward, which matters now that it saves this tensor.
                self._add("forward", forward).call = self._calls[forward.index]
            if self.steps[-1].event is forward:
                return self._extend(save)
        if isinstance(last, ev.Save) and last.where == save.where:
            return self._extend(save)
        return self._add("save", save)

    def _backward_for(self, event: ev.Event, newest_save: int) -> RankStep:
        if self._backward is None or self._is_last("gap"):  # its start was dropped
            self._backward = self._add("backward", event)
        backward = self._backward
        backward.last = event.index
        # A checkpointed block runs again inside backward. Backward uses its saves, so it moves after them.
        if newest_save > backward.event.index:
            start = backward.event.index
            inside = (at for at, step in enumerate(self.steps) if step.recomputed and step.last > start)
            at = next(at for at, step in enumerate(self.steps) if step is backward)
            self.steps.insert(max([at, *inside]), self.steps.pop(at))
        return backward


def line_up(steps: dict[int, list[RankStep]]) -> list[Column]:
    """Steps that several ranks share go in one column; the rest get columns of their own."""
    merged: list[tuple[Hashable, Column]] = []
    for rank, own in steps.items():
        seen: Counter[Hashable] = Counter()
        keys: list[Hashable] = []
        for key in map(_key, own):
            seen[key] += 1
            keys.append((key, seen[key]))
        matcher = SequenceMatcher(None, [key for key, _ in merged], keys, autojunk=False)
        earlier, merged = merged, []
        for tag, left_from, left_to, own_from, own_to in matcher.get_opcodes():
            merged += earlier[left_from:left_to]
            for offset, at in enumerate(range(own_from, own_to)):
                if tag == "equal":
                    earlier[left_from + offset][1][rank] = own[at]
                else:
                    merged.append((keys[at], {rank: own[at]}))
    return [column for _, column in merged]


def _kind(event: ev.Event) -> str:
    return type(event).__name__.lower()


def _key(step: RankStep) -> Hashable:
    event = step.event
    if step.kind == "end":
        return "end"
    # The call's number is no use here: once one rank has made an extra forward, it never matches again.
    place = event.where if step.kind in ("forward", "save", "write") else None
    return step.kind, event.step, place, getattr(event, "module", None), getattr(event, "op", None)
