"""Reads a trace's events into calls, backward passes and steps. Diagnosis and every picture start here."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import asdict

from ddpviz.trace import events as ev
from ddpviz.trace.trace import RankTrace, Trace

E = TypeVar("E", bound=ev.Event)


@dataclass(eq=False)
class ModelCall:
    """One call of a model, with what DDP did before and after its forward."""

    forward: ev.Forward
    sync: ev.Sync | None = None  # the buffer broadcast before it
    broadcast_due: bool = False  # DDP's flag `require_forward_param_sync` as the call began
    broadcast_off: bool = False  # the wrapper was built with no buffer broadcast
    previous_context: str = ""  # the `context` of the call before it through the wrapper
    returned: ev.Returned | None = None
    buffer_saves: list[ev.Save] = field(default_factory=list)

    @property
    def through_ddp(self) -> bool:
        return self.forward.through == "ddp"

    @property
    def context(self) -> str:
        """The context manager that stops this call from preparing an all-reduce, if there is one."""
        return "no_grad" if not self.forward.grad_enabled else "no_sync" if self.forward.no_sync else ""

    @property
    def prepares_all_reduce(self) -> bool:
        """Such a call also turns the flag on, so that the next call broadcasts the buffers."""
        return self.through_ddp and not self.context

    @property
    def has_ended(self) -> bool:
        """The end of a call under no_grad is not recorded, so it is assumed."""
        return self.returned is not None or not self.forward.grad_enabled


@dataclass(eq=False)
class BackwardPass:
    """One backward that came to an end, with or without an error."""

    end: ev.BackwardEnd
    calls: list[ModelCall]  # the calls of any model since the backward before it
    conflicts: list[ev.Conflict]
    graph: ev.Graph | None  # only some backward passes record theirs

    def reduction_of(self, module: str | None) -> ev.Reduction | None:
        return next((reduction for reduction in self.end.reductions if reduction.module == module), None)


class ParsedRank(RankTrace, kw_only=True):
    """One rank's trace, with its events grouped. Every list is in the order of time."""

    model_calls: list[ModelCall]
    backwards: list[BackwardPass]
    saves: dict[int, ev.Save]  # by index, with the dropped ones that a Conflict still holds
    by_type: dict[type, list[Any]]

    @property
    def steps(self) -> list[ev.Step]:
        return self.events_of(ev.Step)

    @property
    def last_seen_at(self) -> ev.Where | None:
        return next((event.where for event in reversed(self.events) if event.where), None)

    def events_of(self, kind: type[E]) -> list[E]:
        return self.by_type.get(kind, [])

    def between(self, kind: type[E], after: int, before: int) -> list[E]:
        return [event for event in self.events_of(kind) if after < event.index < before]

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self.events_of(kind)), None)

    def wrap_of(self, module: str | None) -> ev.Wrap | None:
        return next((wrap for wrap in reversed(self.events_of(ev.Wrap)) if wrap.module == module), None)

    def calls_to(self, module: str | None) -> list[ModelCall]:
        return [call for call in self.model_calls if call.forward.module == module]

    def forward_before(self, index: int, module: str | None, number: int | None) -> ev.Forward | None:
        """Forwards are numbered afresh after each step, so this gives the latest one with that number."""
        earlier = (forward for forward in reversed(self.events_of(ev.Forward)) if forward.index < index)
        return next((each for each in earlier if (each.module, each.call) == (module, number)), None)

    def reductions(self, module: str | None = None) -> list[tuple[BackwardPass, ev.Reduction]]:
        """What the reducer of this model, or of every model, did in each backward that reached it."""
        pairs = ((backward, each) for backward in self.backwards for each in backward.end.reductions)
        return [(backward, reduction) for backward, reduction in pairs if module in (None, reduction.module)]


class ParsedTrace(Trace, kw_only=True):
    ranks: list[ParsedRank]  # type: ignore[assignment]

    @property
    def failed(self) -> ParsedRank | None:
        return self.rank(self.first_failed)

    def rank(self, number: int | None) -> ParsedRank | None:
        return next((rank for rank in self.ranks if rank.rank == number), None)

    def events_of(self, kind: type[E]) -> list[E]:
        return [event for rank in self.ranks for event in rank.events_of(kind)]

    def peers_of(self, rank: ParsedRank, modules: list[str]) -> set[int]:
        """The other ranks with which DDP averages the gradients of any of these models."""
        wraps = filter(None, map(rank.wrap_of, modules))
        return {peer for wrap in wraps for peer in wrap.group or range(self.world_size)} - {rank.rank}


def parse(trace: Trace) -> ParsedTrace:
    if isinstance(trace, ParsedTrace):
        return trace
    fields: dict[str, Any] = asdict(trace) | {"ranks": [_parse_rank(rank) for rank in trace.ranks]}
    return ParsedTrace(**fields)


def _parse_rank(rank: RankTrace) -> ParsedRank:
    by_type = defaultdict(list)
    for event in rank.events:
        by_type[type(event)].append(event)
    parsed = ParsedRank(**asdict(rank), model_calls=[], backwards=[], saves={}, by_type=dict(by_type))
    wrappers: dict[str | None, _Wrapper] = defaultdict(_Wrapper)
    calls: list[ModelCall] = []
    conflicts: list[ev.Conflict] = []
    graph = None
    for event in rank.events:
        match event:
            case ev.Save():
                parsed.saves[event.index] = event
                if event.tensor.role == "buffer" and (call := wrappers[event.tensor.module].latest):
                    call.buffer_saves.append(event)
            case ev.Wrap() | ev.Sync() | ev.Returned():
                wrappers[event.module].note(event)
            case ev.Forward():
                calls.append(wrappers[event.module].call(event))
                parsed.model_calls.append(calls[-1])
            case ev.Conflict():
                conflicts.append(event)
                parsed.saves[event.save.index] = event.save
            case ev.Graph():
                graph = event
            case ev.BackwardEnd():
                parsed.backwards.append(BackwardPass(event, calls, conflicts, graph))
                calls, conflicts, graph = [], [], None
    return parsed


@dataclass
class _Wrapper:
    """Follows the DDP wrapper of one model from call to call."""

    flag: bool = True
    broadcast_off: bool = False
    sync: ev.Sync | None = None  # a broadcast whose forward has not begun
    latest: ModelCall | None = None  # through the wrapper, or through `.module`
    previous: ModelCall | None = None  # through the wrapper

    def note(self, event: ev.Wrap | ev.Sync | ev.Returned) -> None:
        if isinstance(event, ev.Wrap):
            self.flag, self.broadcast_off = True, not event.syncs_buffers
        elif isinstance(event, ev.Sync):
            self.sync = event
        elif self.previous:
            self.previous.returned = event

    def call(self, forward: ev.Forward) -> ModelCall:
        call = ModelCall(forward)
        if forward.through != "plain":
            self.latest = call
        if call.through_ddp:
            # Trace format 1 does not hold the flag, so there it follows from the call before.
            due = self.flag if forward.broadcast_due is None else forward.broadcast_due
            call.sync, call.broadcast_due = self.sync, due or self.sync is not None
            call.broadcast_off = self.broadcast_off
            call.previous_context = self.previous.context if self.previous else ""
            self.sync, self.flag, self.previous = None, call.prepares_all_reduce, call
        return call
