"""Compares the ranks' fingerprints, to find the first step at which each parameter differs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, repeat

from ddpviz.trace.events import Collective, Unrecorded, Where, Wrap
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.weights import History, Parameter, Reading

# These are relative to a parameter's norm. A difference below ROUNDING may be rounding. One above CERTAIN is not.
ROUNDING, CERTAIN = 1e-6, 1e-5

Readings = dict[int, Reading]  # of one moment, by rank


@dataclass(eq=False)
class Divergence:
    """The first moment at which a parameter was not the same on all ranks."""

    parameter: Parameter
    optimizer: str
    position: int
    readings: Readings
    last_equal: int | None  # the latest step after which it was still equal; None if it never was
    ranks: list[int]  # the first rank, and the ranks that differ from it
    is_after_training: bool  # no step followed

    @property
    def reading(self) -> Reading:
        return self.readings[self.ranks[-1]]

    @property
    def name(self) -> str:
        return name_of(self.parameter)

    @property
    def write(self) -> Where | None:
        """The line that wrote to the parameter. Of several, it is the one that the fewest ranks ran."""
        lines = Counter(
            line for each in self.readings.values() for line in each.writes.get(self.position, [])
        )
        return min(lines, key=lines.__getitem__, default=None)


@dataclass
class Comparison:
    diverged: list[Divergence] = field(default_factory=list)
    equal: list[Parameter] = field(default_factory=list)
    # These differ for a while, on purpose: under local SGD, inside `join()`, or in a meta-learner's inner steps.
    averaged_later: list[Parameter] = field(default_factory=list)
    put_back: list[Parameter] = field(default_factory=list)
    in_join: list[Parameter] = field(default_factory=list)


def name_of(parameter: Parameter) -> str:
    name = parameter.id
    return name.name if parameter.place == "wrapped" or name.module is None else f"{name.module}.{name.name}"


def compare_weights(trace: ParsedTrace) -> Comparison:
    comparison = Comparison()
    wraps, unrecorded = trace.events_of(Wrap), trace.events_of(Unrecorded)
    if not wraps:
        return comparison
    # Parameters outside DDP may be split over the ranks on purpose.
    is_split = any(wrap.group for wrap in wraps) or any(event.feature == "fsdp" for event in unrecorded)
    collectives = trace.events_of(Collective)
    gathers = any(call.op.startswith(("all_gather", "all_to_all")) and call.bytes for call in collectives)
    for histories in _same_on_each_rank(trace):
        moments = list(_moments(trace, histories))
        first = next(iter(histories.values()))
        for position in range(len(first.parameters)):
            by_group: dict[object, list[int]] = defaultdict(list)
            for rank, history in histories.items():
                by_group[history.parameters[position].group].append(rank)
            for ranks in by_group.values():
                parameter = histories[ranks[0]].parameters[position]
                if parameter.place == "wrapped" or (parameter.place != "ignored" and not is_split):
                    own = [{rank: each[rank] for rank in ranks if rank in each} for each in moments]
                    own = [each for each in own if len(each) > 1]
                    _judge(comparison, parameter, first.optimizer, position, own, gathers)
    comparison.diverged.sort(key=lambda found: found.reading.index)
    return comparison


def _same_on_each_rank(trace: ParsedTrace) -> list[dict[int, History]]:
    """Matches the ranks' histories by sizes and order, as labels differ where one rank runs more models."""
    found: dict[object, dict[int, History]] = defaultdict(dict)
    for rank in trace.ranks:
        seen: Counter[object] = Counter()
        # Writes that come before an optimizer's first step, as in sharpness-aware training, are no steps.
        stepped = {each.id for history in rank.weights if history.optimizer for each in history.parameters}
        for history in rank.weights:
            if not history.optimizer and stepped.issuperset(each.id for each in history.parameters):
                continue
            key = history.optimizer, *((each.id.name, each.bytes) for each in history.parameters)
            seen[key] += 1
            found[key, seen[key]][rank.rank] = history
    return [histories for histories in found.values() if len(histories) > 1]


def _moments(trace: ParsedTrace, histories: dict[int, History]) -> Iterator[Readings]:
    """Yields the ranks' readings at each moment, and their last readings if they ended at different steps."""
    own = {rank: {each.moment: each for each in history.readings} for rank, history in histories.items()}
    last = {rank: max(readings, default=(0, 0, False)) for rank, readings in own.items()}
    ended = {rank.rank for rank in trace.ranks if rank.status == "ok"}
    for moment in sorted({moment for readings in own.values() for moment in readings}):
        at_step = *moment[:2], False
        found = {}
        for rank, readings in own.items():
            # A rank that went on without a reading after writes made no writes, so its step's reading holds.
            made_none = moment[2] and (last[rank] > moment or rank in ended)
            if reading := readings.get(moment) or (readings.get(at_step) if made_none else None):
                found[rank] = reading
        yield found
    if ended >= set(own) and all(own.values()) and len({moment[:2] for moment in last.values()}) > 1:
        yield {rank: own[rank][last[rank]] for rank in own}


def _judge(
    comparison: Comparison,
    parameter: Parameter,
    optimizer: str,
    position: int,
    moments: list[Readings],
    gathers: bool,
) -> None:
    """Adds the parameter to the list in `comparison` that fits it, if any does."""
    # Dividing by the largest norm so far keeps old rounding small when a parameter passes near zero.
    norms = (max(each.norms[position] or 0 for each in readings.values()) for readings in moments)
    distances = list(map(_distances, moments, repeat(position), accumulate(norms, max)))
    worst = [max(each.values()) for each in distances]
    if not any(reading.steps for readings in moments for reading in readings.values()):
        return
    if max(worst) <= CERTAIN:
        comparison.equal.append(parameter)
        return
    first = next(at for at, distance in enumerate(worst) if distance > ROUNDING)
    began_apart = first == 0 and not any(reading.steps for reading in moments[0].values())
    if began_apart and (parameter.place == "apart" or (parameter.place == "beside" and gathers)):
        return  # each rank has its own, as with a probe or a shard of a layer
    later = zip(moments[first:], worst[first:], strict=True)
    sent_when_equal = (
        each.sent for readings, distance in later if not distance for each in readings.values()
    )
    if any(sent >= parameter.bytes for sent in sent_when_equal):
        comparison.averaged_later.append(parameter)
        return
    equal_again = (moments[at] for at in range(first, len(moments)) if worst[at] <= ROUNDING)
    if worst[-1] <= ROUNDING and any(all(each.after == "step" for each in at.values()) for at in equal_again):
        comparison.put_back.append(parameter)
        return
    if any(reading.joins for reading in moments[first].values()) and parameter.place == "wrapped":
        comparison.in_join.append(parameter)
        return
    ranks = [
        rank for at, (rank, distance) in enumerate(distances[first].items()) if not at or distance > ROUNDING
    ]
    last_equal = min(each.steps for each in moments[first - 1].values()) if first else None
    is_last = first == len(moments) - 1 and any(each.after == "writes" for each in moments[first].values())
    found = Divergence(parameter, optimizer, position, moments[first], last_equal, ranks, is_last)
    comparison.diverged.append(found)


def _distances(readings: Readings, position: int, size: float) -> dict[int, float]:
    """The distance of each rank's parameter from the first rank's, divided by `size`."""
    prints = {rank: (each.projections[position], each.norms[position]) for rank, each in readings.items()}
    projection, norm = next(iter(prints.values()))
    distances = {}
    for rank, (own_projection, own_norm) in prints.items():
        if projection is None or norm is None or own_projection is None or own_norm is None:
            distances[rank] = float((norm is None) != (own_norm is None))  # NaN on one rank alone
        else:
            gap = max(abs(own_projection - projection), abs(own_norm - norm))
            distances[rank] = gap / (size or 1)
    return distances


def may_average_by_hand(rank: ParsedRank) -> bool:
    """Whether the user's own collectives ever carried enough bytes to average the whole model."""
    if rank.weights:
        sizes = ((each, sum(parameter.bytes for parameter in each.parameters)) for each in rank.weights)
        return any(reading.sent >= size for history, size in sizes for reading in history.readings)
    sent: Counter[int] = Counter()
    for event in rank.events_of(Collective):
        sent[event.step] += event.bytes
    return max(sent.values(), default=0) > 64  # more than a few logged numbers
