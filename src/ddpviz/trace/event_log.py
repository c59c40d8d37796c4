"""Turns a recorder's messages into a RankTrace of bounded size."""

from collections import deque
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from ddpviz.trace import events as ev
from ddpviz.trace.trace import RankTrace
from ddpviz.trace.weights import History, Reading

KEPT_STEPS = 20
KEPT_EVENTS = 30_000
KEPT_CALLS = 2_000
KEPT_FIRST_REDUCTIONS = 500
# These limit what is kept from steps before the latest ones.
KEPT_EVIDENCE = 2_000
KEPT_PASSES = 4  # of the loaders on one line
KEPT_WHOLE_STEPS = 10
KEPT_CONTEXT = 20_000  # events of those whole steps


class EventLog:
    """Keeps the latest steps, and each earlier step in which something new happened."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self.waiting: ev.Waiting | None = None
        self.dropped = 0
        self._calls: deque[ev.Waiting] = deque(maxlen=KEPT_CALLS)
        self._new_shapes: list[ev.Waiting] = []
        self._first_reductions: list[ev.Waiting] = []
        self._weights: dict[int, History] = {}
        self._recent: deque[ev.AnyEvent] = deque()
        self._earlier: list[ev.AnyEvent] = []
        self._seen: set[Hashable] = set()
        self._evidence: set[int] = set()  # by index
        self._whole_steps: set[int] = set()

    def resume(self, rank: RankTrace) -> None:
        """Continue the log that `fill` wrote into `rank`."""
        self.dropped, self.waiting = rank.dropped, rank.waiting
        self._calls.extend(rank.calls)
        self._new_shapes, self._first_reductions = list(rank.new_shapes), list(rank.first_reductions)
        self.extend([*rank.weights, *rank.events])

    def extend(self, messages: Iterable[ev.Message]) -> None:
        recent = self._recent
        for message in messages:
            if isinstance(message, ev.Event):
                recent.append(message)
                if type(message) is not ev.Save:  # by far the commonest
                    self._note(message)
            elif isinstance(message, ev.Called):
                self._add_call(message.call)
            elif isinstance(message, Reading):
                if history := self._weights.get(message.history):
                    history.add(message)
            elif isinstance(message, History):  # copied, as one recorder may feed two logs
                self._weights.setdefault(message.number, replace(message, readings=list(message.readings)))
            elif isinstance(message, ev.Source):
                self.sources[message.file] = message.text
            else:
                self.waiting = message if isinstance(message, ev.Waiting) else None
        while recent and (len(recent) > KEPT_EVENTS or recent[-1].step - recent[0].step >= KEPT_STEPS):
            self._retire(recent.popleft())

    def fill(self, rank: RankTrace) -> RankTrace:
        rank.events, rank.calls = [*self._earlier, *self._recent], list(self._calls)
        rank.weights, rank.new_shapes = list(self._weights.values()), list(self._new_shapes)
        rank.dropped, rank.waiting = self.dropped, self.waiting
        rank.first_reductions = list(self._first_reductions)
        return rank

    def _add_call(self, call: ev.Waiting) -> None:
        if call.purpose == "buffers":
            last = next((each for each in reversed(self._new_shapes) if each.module == call.module), None)
            if last and last.shapes == call.shapes:
                call.shapes = last.shapes  # one copy, however many calls are kept
            elif len(self._new_shapes) < KEPT_CALLS:
                self._new_shapes.append(call)
        elif call.reduce_op and len(self._first_reductions) < KEPT_FIRST_REDUCTIONS:
            self._first_reductions.append(call)
        self._calls.append(call)

    def _note(self, event: ev.Event) -> None:
        key = _evidence_key(event)
        if key is not None and key not in self._seen and len(self._seen) < KEPT_EVIDENCE:
            self._seen.add(key)
            self._evidence.add(event.index)
            needs_context = not isinstance(event, ev.InLoss | ev.Fetched)
            if needs_context and len(self._whole_steps) < KEPT_WHOLE_STEPS:
                self._whole_steps.add(event.step)

    def _retire(self, event: ev.AnyEvent) -> None:
        is_context = event.step in self._whole_steps and len(self._earlier) < KEPT_CONTEXT
        if is_context or event.index in self._evidence:
            self._earlier.append(event)
        else:
            self.dropped += 1


def _evidence_key(event: ev.Event) -> Hashable:
    """Events that tell diagnosis the same thing share a key. Those that tell it nothing have None."""
    match event:
        case ev.Wrap():
            return "wrap", event.module
        case ev.Buckets():
            return "buckets", event.index
        case ev.Forward(through="ddp") | ev.Sync() | ev.Resized():
            return type(event), event.tensor if isinstance(event, ev.Resized) else event.module
        case ev.Refused():
            return "refused", event.where
        case ev.Recomputed():
            return "recomputed", event.where, event.raised
        case ev.Unrecorded():
            return "blind", event.feature
        case ev.InLoss():
            return "in loss", event.index
        case ev.Fetched(ended=True) if event.number <= KEPT_PASSES:
            return "pass", event.index
        case ev.Conflict():
            writes = frozenset((write.where, write.changed) for write in event.writes)
            tensor = event.save.tensor
            return tensor.module, tensor.name, event.fate, event.changes_gradient, writes
        case ev.Step() if event.unsynced:
            return tuple((found.module, found.reason, found.forward) for found in event.unsynced)
        case ev.BackwardEnd():
            faults = [
                (each.module, *each.missing, None, *each.repeated, *(cut.where for cut in each.cuts))
                for each in event.reductions
                if each.missing or each.repeated or each.cuts or each.comm_hook
            ]
            return (*faults, bool(event.error)) if faults or event.error else None
    return None
