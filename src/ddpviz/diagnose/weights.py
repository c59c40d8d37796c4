"""Compares the ranks' fingerprints, to find the first step at which each parameter differs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import NamedTuple

from ddpviz.trace.events import Collective, Unrecorded, Values, Where, Wrap
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.weights import History, Parameter, Reading

# These are relative to a parameter's norm. A difference below ROUNDING may be rounding. One above CERTAIN is not.
ROUNDING, CERTAIN = 1e-6, 1e-5
CERTAIN_IN_GRADIENT = 1e-4

Readings = dict[int, Reading]  # of one moment, by rank
Moment = tuple[int, int, bool]


class UnlikeInput(NamedTuple):
    """Something that reached the optimizer at one step, and was not the same on all ranks."""

    name: str  # "gradient", "learning rate", or the name of another setting
    ranks: list[int]  # the first rank, and the ranks that differ from it
    values: dict[int, str]  # of a setting, by rank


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
    unlike_input: UnlikeInput | None = None
    is_hidden: bool = False  # only `unlike_input` shows it: the weights still differ too little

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
    unused: list[Parameter] = field(default_factory=list)  # frozen ones that differ, but that no forward used


def name_of(parameter: Parameter) -> str:
    name = parameter.id
    return name.name if parameter.place == "wrapped" or name.module is None else f"{name.module}.{name.name}"


def compare_weights(trace: ParsedTrace, non_finite: dict[tuple[int, int, int], Moment]) -> Comparison:
    """`non_finite` says when a parameter became NaN or infinite, by its rank, history and position."""
    comparison = Comparison()
    wraps, unrecorded = trace.events_of(Wrap), trace.events_of(Unrecorded)
    if not wraps:
        return comparison
    # Parameters outside DDP may be split over the ranks on purpose.
    is_split = any(wrap.group for wrap in wraps) or any(event.feature == "fsdp" for event in unrecorded)
    collectives = trace.events_of(Collective)
    gathers = any(call.op.startswith(("all_gather", "all_to_all")) and call.bytes for call in collectives)
    hooks = {reduction.comm_hook for rank in trace.ranks for _, reduction in rank.reductions()}
    is_local_sgd = any("post_localSGD_hook" in hook for hook in hooks)
    matched = _same_on_each_rank(trace)
    # A frozen parameter is listed beside every optimizer of its model, and may be in one of them too.
    judged = {each.id for own in matched for each in next(iter(own.values())).parameters if not each.frozen}
    for histories in matched:
        moments = list(_moments(trace, histories))
        first = next(iter(histories.values()))
        share = sum(each.bytes for each in first.parameters if not each.frozen) / (2 * len(histories))
        for position, listed in enumerate(first.parameters):
            if listed.frozen and listed.id in judged:
                continue
            judged.add(listed.id)
            by_group: dict[object, list[int]] = defaultdict(list)
            for rank, history in histories.items():
                by_group[history.parameters[position].group].append(rank)
            for ranks in by_group.values():
                parameter = histories[ranks[0]].parameters[position]
                if parameter.place == "wrapped" or (parameter.place != "ignored" and not is_split):
                    ends = (non_finite.get((rank, histories[rank].number, position)) for rank in ranks)
                    end = min(filter(None, ends), default=None)
                    own = _moments_of(moments, ranks, position, end)
                    is_used = not any(histories[rank].parameters[position].unused for rank in ranks)
                    replicas = _Replicas(
                        parameter, first.optimizer, position, own, gathers, is_used, bool(end), share
                    )
                    _judge(comparison, replicas)
    # Where some weights differ on purpose, so do the gradients of the others.
    on_purpose = {
        each.id.module for each in comparison.averaged_later + comparison.put_back + comparison.in_join
    }
    comparison.diverged = [
        found
        for found in sorted(comparison.diverged, key=lambda found: found.reading.index)
        if not (found.is_hidden and (is_local_sgd or found.parameter.id.module in on_purpose))
    ]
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


def _moments_of(
    moments: list[Readings], ranks: list[int], position: int, end: Moment | None
) -> list[Readings]:
    """The moments at which these ranks can be compared. After the moment `end`, a NaN makes all ranks look alike."""
    kept: list[Readings] = []
    for readings in ({rank: moment[rank] for rank in ranks if rank in moment} for moment in moments):
        is_read = any(each.norms[position] is not None for each in readings.values())
        # Weights are not read once their wrapper is freed. Collectives that wrote to them may have averaged them.
        may_be_averaged = kept and any(each.after == "writes" and each.sent for each in readings.values())
        is_early = end is None or all(each.moment <= end for each in readings.values())
        if len(readings) > 1 and (is_read or may_be_averaged) and is_early:
            kept.append(readings)
    return kept


class _Replicas(NamedTuple):
    """One parameter on the ranks that should agree on it."""

    parameter: Parameter
    optimizer: str
    position: int
    moments: list[Readings]
    gathers: bool  # the ranks gather tensors from each other
    is_used: bool
    ends_non_finite: bool
    share: float  # collectives of at least this many bytes may have carried the weights of its optimizer


def _judge(comparison: Comparison, replicas: _Replicas) -> None:
    """Adds the parameter to the list in `comparison` that fits it, if any does."""
    parameter, optimizer, position, moments, gathers = replicas[:5]
    # Dividing by the largest norm so far keeps old rounding small when a parameter passes near zero.
    norms = (max(each.norms[position] or 0 for each in readings.values()) for readings in moments)
    distances = list(map(_distances, moments, repeat(position), accumulate(norms, max)))
    worst = [max(each.values()) for each in distances]
    if not any(reading.steps for readings in moments for reading in readings.values()):
        return
    if max(worst) <= CERTAIN:
        return _judge_inputs(comparison, replicas, worst)
    if not replicas.is_used:
        return comparison.unused.append(parameter)
    first = next(at for at, distance in enumerate(worst) if distance > ROUNDING)
    began_apart = first == 0 and not any(reading.steps for reading in moments[0].values())
    if began_apart and (parameter.place == "apart" or (parameter.place == "beside" and gathers)):
        return  # each rank has its own, as with a probe or a shard of a layer
    if replicas.ends_non_finite:
        worst[-1] = 1  # weights that are NaN on all ranks have not become equal again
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
    found.unlike_input = _unlike_input(parameter, position, moments[first])
    comparison.diverged.append(found)


def _judge_inputs(comparison: Comparison, replicas: _Replicas, worst: list[float]) -> None:
    """For weights that still look equal: a warm-up may be hiding that the ranks step differently."""
    parameter, optimizer, position, moments = replicas[:4]
    inputs = (_unlike_input(parameter, position, readings) for readings in moments)
    first, unlike = next(((at, unlike) for at, unlike in enumerate(inputs) if unlike), (0, None))
    if unlike is None:
        return None if replicas.ends_non_finite else comparison.equal.append(parameter)
    if replicas.gathers and parameter.place != "wrapped":
        return  # it may be a shard of a layer
    could_share = [max(each.sent for each in readings.values()) >= replicas.share for readings in moments]
    old, new = (next(iter(moments[at].values())) for at in (max(first - 1, 0), -1))
    has_moved = _gap(old.projections, old.norms, new.projections, new.norms, position) > CERTAIN * (
        new.norms[position] or 0
    )
    if any(could_share[at] and not worst[at] and any(worst[first:at]) for at in range(first, len(moments))):
        comparison.averaged_later.append(parameter)
    elif (has_moved and not worst[-1]) or (any(could_share[first:]) and not any(worst)):
        comparison.equal.append(
            parameter
        )  # the optimizer ignores the difference, or the ranks share its result
    elif any(reading.joins for reading in moments[first].values()):
        comparison.in_join.append(parameter)
    else:
        found = Divergence(
            parameter, optimizer, position, moments[first], None, unlike.ranks, False, unlike, True
        )
        comparison.diverged.append(found)


def _unlike_input(parameter: Parameter, position: int, readings: Readings) -> UnlikeInput | None:
    (rank, first), group = next(iter(readings.items())), parameter.param_group
    if parameter.frozen or any(
        each.after != "step" or each.moment != first.moment for each in readings.values()
    ):
        return None
    # GradScaler lets a fused optimizer see gradients that have overflowed, and that step does nothing.
    if any(
        position >= len(each.gradients) or each.gradient_norms[position] is None for each in readings.values()
    ):
        return None
    settings = {
        own: {
            "learning rate": _rate(each, group),
            **(each.settings[group] if group < len(each.settings) else {}),
        }
        for own, each in readings.items()
    }
    for name, value in settings[rank].items():
        values = {own: each.get(name, value) for own, each in settings.items()}
        if others := [own for own in values if values[own] != value]:
            return UnlikeInput(name, [rank, *others], values)
    size = max(each.gradient_norms[position] or 0 for each in readings.values())
    others = [
        own
        for own, each in readings.items()
        if _gap(first.gradients, first.gradient_norms, each.gradients, each.gradient_norms, position)
        > CERTAIN_IN_GRADIENT * size
    ]
    return UnlikeInput("gradient", [rank, *others], {}) if others else None


def _rate(reading: Reading, group: int) -> str:
    return rate_text(reading.rates[group]) if group < len(reading.rates) else ""


def rate_text(rate: float | None) -> str:
    return "not finite" if rate is None else f"{rate:g}"


def _gap(
    projections: Values, norms: Values, other_projections: Values, other_norms: Values, at: int
) -> float:
    return max(
        abs((a[at] or 0) - (b[at] or 0)) for a, b in ((projections, other_projections), (norms, other_norms))
    )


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
        sizes = ((each, sum(p.bytes for p in each.parameters if not p.frozen)) for each in rank.weights)
        return any(reading.sent >= size for history, size in sizes for reading in history.readings)
    sent: Counter[int] = Counter()
    for event in rank.events_of(Collective):
        sent[event.step] += event.bytes
    return max(sent.values(), default=0) > 64  # more than a few logged numbers
