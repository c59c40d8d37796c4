"""Lines one device's step up with the ranks', and measures how far apart they are at each stage."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import acos, prod
from statistics import fmean
from typing import NamedTuple

from ddpviz.comparison.one_device.joining import Glimpse
from ddpviz.comparison.one_device.steps import Layer
from ddpviz.comparison.one_device.tape import Entry, Tape, is_among, lone_stacks
from ddpviz.comparison.sketches import Sketches, relative
from ddpviz.comparison.trial import Key, Trial, Update, Updates
from ddpviz.comparison.verdict import (
    NOISE_MULTIPLE,
    Difference,
    Reference,
    averaged,
    difference,
    noise_between,
)

# What another batch size may change in float32, beyond what a repeat shows.
_VALUES_FLOOR, _LOSS_FLOOR = 1e-4, 1e-5
# Rounding of this size comes from many ReLUs that tip over, so it varies little, and three times it is enough.
_STEADY_NOISE = 0.005


class Gap(NamedTuple):
    distance: float
    differs: bool


class Arrow(NamedTuple):
    """A gradient beside one device's."""

    length: float  # as a multiple of that one's
    angle: float  # in radians

    @classmethod
    def of(cls, gradient: Sketches, right: Sketches) -> "Arrow":
        length, right_length = float(gradient.rows.norm()), float(right.rows.norm())
        if not length or not right_length:
            return cls(relative(length, right_length), 0.0)
        cosine = float((gradient.rows * right.rows).sum()) / (length * right_length)
        return cls(length / right_length, acos(max(-1, min(1, cosine))))


@dataclass
class Call:
    """One call of a module on one device. `start` and `end` are positions on its tape."""

    layer: Layer
    start: int
    parent: "Call | None"
    end: int | None = None
    children: list["Call"] = field(default_factory=list)


class Values:
    """The distance between the runs at each module's inputs and outputs, in some rounds of one device's tape."""

    def __init__(self, ranks: Sequence[Tape], one: Tape, rounds: range) -> None:
        lone = lone_stacks(ranks)
        self.entries = [
            each for each in one.entries if each.round in rounds and not is_among(each.stack, lone)
        ]
        self._theirs: dict[Hashable, list[list[Entry]]] = defaultdict(lambda: [[] for _ in ranks])
        for rank, tape in enumerate(ranks):
            for entry in tape.entries:
                if entry.round in rounds and entry.stack not in lone:
                    self._theirs[entry.kind, entry.name][rank].append(entry)
        self._totals: Counter[Hashable] = Counter()
        self._numbers = []
        for entry in self.entries:
            self._numbers.append(self._totals[entry.kind, entry.name])
            self._totals[entry.kind, entry.name] += 1

    def on_ranks(self, at: int) -> list[list[Entry]]:
        return self._theirs[self.entries[at].kind, self.entries[at].name]

    def is_dealt(self, at: int) -> bool:
        """Whether one device made the ranks' calls one after another."""
        entry, streams = self.entries[at], self.on_ranks(at)
        return len(streams) > 1 and self._totals[entry.kind, entry.name] == sum(map(len, streams))

    def distances(self, at: int) -> list[tuple[Glimpse, float]]:
        """For each of the entry's tensors that can be compared."""
        entry, streams = self.entries[at], self.on_ranks(at)
        if all(len(stream) == self._totals[entry.kind, entry.name] for stream in streams):
            choices = [[stream[self._numbers[at]].read() for stream in streams]]
        elif self.is_dealt(at):
            choices = [[each.read()] for stream in streams for each in stream]
        else:
            return []
        own, found = entry.read(), []
        choices = [choice for choice in choices if all(len(part) == len(own) for part in choice)]
        for number, glimpse in enumerate(own):
            gaps = [glimpse.distance_from([part[number] for part in choice]) for choice in choices]
            if known := [gap for gap in gaps if gap is not None]:
                found.append((glimpse, min(known)))
        return found

    def distance(self, at: int) -> float | None:
        return max((distance for _, distance in self.distances(at)), default=None)


class Lineup:
    """`repeat` is one device once more, rounded in another way."""

    def __init__(self, ranks: Sequence[Tape], one: Tape, repeat: Tape | None = None) -> None:
        self.ranks, self.one, self.repeat = ranks, one, repeat
        first, theirs = ranks[0].observed.updates, one.observed.updates
        has_models = any(update.is_of_a_model for update in first.values())
        wanted = [key for key, update in first.items() if update.is_of_a_model or not has_models]
        self.keys = [
            key
            for key in wanted
            if all(key in tape.steps for tape in (one, *ranks))
            and all(
                tape.observed.updates[key].gradients.shapes == theirs[key].gradients.shapes for tape in ranks
            )
        ]
        self.covers_every_optimizer = {place for place, _ in self.keys} == {place for place, _ in wanted}
        trial = Trial([self._gradients(one)])
        noise = noise_between([self._gradients(repeat)], trial) if repeat else {}
        self.noise = max(noise.values(), default=0.0)
        if self.noise > _STEADY_NOISE:
            noise = {key: size * 3 / NOISE_MULTIPLE for key, size in noise.items()}
        self.reference = Reference(Trial(trial.ranks * len(ranks)), noise)

    def _gradients(self, tape: Tape, own: bool = False) -> Updates:
        """Under the names that the ranks have for the parameters, as one device may have no wrapper."""
        found = {}
        for key in self.keys:
            named = self.ranks[0].observed.updates[key]
            update = tape.observed.updates.get(key)
            sketches = tape.own_gradients.get(key) if own else update and update.gradients
            if sketches and sketches.shapes == named.gradients.shapes:
                found[key] = Update(named.gradients.with_rows(sketches.rows), named.epsilon)
        return found

    @cached_property
    def step(self) -> "Step":
        """The first in which the runs differ, or else the first."""
        steps = (Step(self, key) for key in self.keys)
        return next((step for step in steps if step.received.differs), Step(self, self.keys[0]))

    @property
    def distance(self) -> float:
        if self.step.received.differs:
            return self.step.received.distance
        return difference([self._gradients(tape) for tape in self.ranks], self.reference).distance

    def compare(self, key: Key, own: bool) -> Difference | None:
        """What the optimizer got, or with `own` the mean of what the ranks' backwards computed."""
        updates = [self._gradients(tape, own) for tape in (self.one, *self.ranks)]
        if not all(key in each for each in updates):
            return None
        right, *ranks = ({key: each[key]} for each in updates)
        reference = replace(self.reference, trial=Trial([right] * len(ranks)))
        return difference(averaged(ranks).ranks if own else ranks, reference)


class Step:
    """One step of one optimizer, stage by stage. A stage that cannot be compared is None."""

    def __init__(self, lineup: Lineup, key: Key) -> None:
        self.key, self.ranks, self.one, self._repeat = key, lineup.ranks, lineup.one, lineup.repeat
        self.noise = lineup.noise
        self._lineup, last = lineup, lineup.one.steps.index(key)
        self.last_round = range(last, last + 1)
        # A generator's forward may have come before the discriminator's step.
        before = (key[0], key[1] - 1)
        self._rounds = range(self.one.steps.index(before) + 1 if before in self.one.steps else 0, last + 1)
        found = lineup.compare(key, own=False)
        assert found is not None
        self.difference = found
        self.arrow = max((self._arrow(tape, own=False) for tape in self.ranks), key=_how_far)
        self.received = Gap(found.distance, found.in_gradients)
        self.is_hidden_by_clipping = False
        if not found.in_gradients and (ratio := self._ratio_before_clipping()):
            self.is_hidden_by_clipping = True
            self.received, self.arrow = Gap(abs(ratio - 1), True), Arrow(ratio, self.arrow.angle)

    def _arrow(self, tape: Tape, own: bool) -> Arrow:
        ours, right = (
            each.own_gradients[self.key] if own else each.observed.updates[self.key].gradients
            for each in (tape, self.one)
        )
        return Arrow.of(ours, right)

    def _ratio_before_clipping(self) -> float | None:
        """Clipping gives two gradients of one direction the same length, for as long as both are long."""
        ours, right = (
            [each.read() for each in tape.of_kind("clip", self.last_round)]
            for tape in (self.ranks[0], self.one)
        )
        ratios = [norm / other for norm, other in zip(ours, right, strict=False) if other]
        allowed = 10 * self._lineup.reference.tolerance
        return next((ratio for ratio in ratios if len(ours) == len(right) and abs(ratio - 1) > allowed), None)

    @cached_property
    def own(self) -> Gap | None:
        found = self._lineup.compare(self.key, own=True)
        return None if found is None else Gap(found.distance, found.in_gradients)

    @property
    def own_arrows(self) -> list[Arrow]:
        return [self._arrow(tape, own=True) for tape in self.ranks] if self.own else []

    @property
    def ranks_agree(self) -> bool:
        first, *others = (tape.observed.updates[self.key].gradients for tape in self.ranks)
        return all(other.distance_from(first) <= _VALUES_FLOOR for other in others)

    def loss_of(self, tape: Tape) -> float:
        return sum(entry.read() for entry in tape.of_kind("loss", self.last_round))

    @cached_property
    def loss(self) -> Gap | None:
        if not self.one.of_kind("loss", self.last_round):
            return None
        right = self.loss_of(self.one)
        distance = relative(abs(fmean(map(self.loss_of, self.ranks)) - right), abs(right))
        noise = relative(abs(self.loss_of(self._repeat) - right), abs(right)) if self._repeat else 0
        return Gap(distance, distance > _LOSS_FLOOR + NOISE_MULTIPLE * noise)

    @cached_property
    def values(self) -> Values:
        return Values(self.ranks, self.one, self._rounds)

    @cached_property
    def _rounding(self) -> Values | None:
        return Values([self._repeat], self.one, self._rounds) if self._repeat else None

    def gap_at(self, at: int | None) -> Gap | None:
        if at is None or (distance := self.values.distance(at)) is None:
            return None
        noise = 0.0
        if distance > _VALUES_FLOOR and self._rounding:
            noise = self._rounding.distance(self._rounding.entries.index(self.values.entries[at])) or 0.0
        return Gap(distance, distance > _VALUES_FLOOR + NOISE_MULTIPLE * noise)

    @cached_property
    def calls(self) -> list[Call]:
        """The outermost calls of modules that have parameters."""
        outermost: list[Call] = []
        current: Call | None = None
        for at, entry in enumerate(self.values.entries):
            if entry.kind == "in" and isinstance(entry.name, Layer):
                call = Call(entry.name, at, current)
                (current.children if current else outermost).append(call)
                current = call
            elif entry.kind == "out" and current:
                current.end, current = at, current.parent
        return [call for call in outermost if call.layer.has_parameters]

    @cached_property
    def first_inputs(self) -> list[int]:
        """Keyword arguments are not seen, so the first module that gets another kind stands in."""

        def first(call: Call) -> Iterator[int]:
            if self.values.distances(call.start):
                yield call.start
            for child in call.children:
                yield from first(child)

        return [at for call in self.calls if (at := next(first(call), None)) is not None]

    @cached_property
    def examples(self) -> Gap | None:
        """The models' inputs, up to the first output that differs."""
        end = len(self.values.entries) if self.parting is None else self.parting
        inputs = (pair for at in self.first_inputs if at <= end for pair in self.values.distances(at))
        distance = max((distance for glimpse, distance in inputs if not glimpse.requires_grad), default=None)
        return None if distance is None else Gap(distance, distance > _VALUES_FLOOR)

    @cached_property
    def last_outputs(self) -> list[int]:
        """A model that returns only its loss has the outputs of its parts in their place."""

        def outputs(call: Call) -> Iterator[int]:
            if call.end is not None and self.values.distances(call.end):
                yield call.end
            else:
                yield from (
                    at for child in call.children if child.layer.has_parameters for at in outputs(child)
                )

        return [at for call in self.calls for at in outputs(call)]

    @cached_property
    def outputs(self) -> Gap | None:
        gaps = [gap for at in self.last_outputs if (gap := self.gap_at(at))]
        return max(gaps, key=lambda gap: (gap.differs, gap.distance), default=None)

    @cached_property
    def parting(self) -> int | None:
        """Where the outputs differ: the position of the first inputs or outputs that do."""
        if not (self.outputs and self.outputs.differs):
            return None
        inside = (at for call in self.calls for at in range(call.start, (call.end or call.start) + 1))
        of_modules = (at for at in inside if self.values.entries[at].kind in ("in", "out"))
        return next((at for at in of_modules if (gap := self.gap_at(at)) and gap.differs), None)

    @property
    def culprit(self) -> Call | None:
        """The innermost call whose inputs agree, and in which the runs part."""
        found, calls = None, self.calls
        while self.parting is not None and (
            call := next((each for each in calls if each.start < self.parting <= (each.end or 0)), None)
        ):
            found, calls = call, call.children
        return found

    @property
    def before_parting(self) -> list[Entry]:
        """What one device did between the last values that agree and the first that do not."""
        entries, end = self.values.entries, self.parting or 0
        agreeing = (at for at in reversed(range(end)) if entries[at].kind in ("batch", "in", "out"))
        earlier = (at for at in agreeing if entries[at].kind == "batch" or self.gap_at(at))
        return entries[next(earlier, -1) + 1 : end]

    @property
    def differing_terms(self) -> list[Entry]:
        """The single numbers, computed from many, whose mean over the ranks is not one device's."""
        found = []
        for at, entry in enumerate(self.values.entries):
            if entry.kind == "term" and entry.round in self.last_round and all(self.values.on_ranks(at)):
                ours = fmean(each.read() for stream in self.values.on_ranks(at) for each in stream)
                right = fmean(each.read() for each in self.values.entries if each[:2] == entry[:2])
                found += [entry] * (relative(abs(ours - right), abs(right)) > _LOSS_FLOOR)
        return found

    @cached_property
    def rows(self) -> tuple[list[int], int]:
        """The first dimension of the model's first input: on each rank, and on one device."""
        if not self.first_inputs:
            return [], 0
        at = self.first_inputs[0]
        firsts = [*(stream[0] for stream in self.values.on_ranks(at)), self.values.entries[at]]
        *ranks, one = (entry.read()[0].shape[0] for entry in firsts)
        return ranks, sum(ranks) if self.values.is_dealt(at) else one

    @property
    def has_grown(self) -> bool:
        """Whether one device's model got more than a rank's did."""

        def size(entries: list[Entry]) -> int:
            return sum(prod(glimpse.shape) for entry in entries for glimpse in entry.read())

        return any(
            self.values.is_dealt(at)
            or size([self.values.entries[at]]) > size(self.values.on_ranks(at)[0][:1])
            for at in self.first_inputs
        )


def _how_far(arrow: Arrow) -> float:
    return abs(arrow.length - 1) + arrow.angle
