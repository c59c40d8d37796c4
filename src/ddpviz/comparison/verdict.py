"""Compares two trials, parameter by parameter. It is the only judge of whether training is the same."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpviz.comparison.sketches import GRADIENT_WIDTH, Sketches, relative
from ddpviz.comparison.trial import Key, Trial, Update, Updates, floor
from ddpviz.trace.phrases import counted, listed, relative_distance

TOLERANCE = floor(torch.finfo(torch.float64).eps)
NOISE_MULTIPLE = 10
_QUANTITIES = ("gradients", "weights", "moves", "buffers")

# By quantity, optimizer and name: how much a repeat of the trial differed, against the norm of the whole step.
Noise = dict[tuple[str, int, str], float]


@dataclass(frozen=True)
class Reference:
    """A trial to compare others with."""

    trial: Trial
    noise: Noise = field(default_factory=dict)
    # The steps and parameters in which the ranks differ on purpose, as between the averages of local SGD.
    apart: frozenset[tuple[Key, str]] = frozenset()

    @property
    def tolerance(self) -> float:
        """For the reader. Each parameter has its own."""
        updates = [update for rank in self.trial.ranks for update in rank.values()]
        noise = max((size for key, size in self.noise.items() if key[0] == "gradients"), default=0.0)
        return max(floor(update.epsilon) for update in updates) + NOISE_MULTIPLE * noise

    @property
    def steps(self) -> list[int]:
        """How many steps each optimizer took. One that is made anew for each step counts as one optimizer."""
        updates = self.trial.ranks[0].values()
        of_models = [update for update in updates if update.is_of_a_model] or updates
        return list(Counter(tuple(update.gradients.names) for update in of_models).values())


class Change(NamedTuple):
    parameter: str
    distance: float


@dataclass
class Difference:
    distance: float = 0.0  # of the gradient, in the first step in which it differs. With none, the largest
    lost: list[str] = field(default_factory=list)  # the parameters that no longer get any gradient
    changed: list[Change] = field(default_factory=list)  # the others whose gradient differs, furthest first
    others: list[str] = field(default_factory=list)  # what else differs, each as a clause

    @property
    def in_gradients(self) -> bool:
        return bool(self.lost or self.changed)

    def __bool__(self) -> bool:
        return self.in_gradients or bool(self.others)


def difference(ranks: Sequence[Updates], reference: Reference, keeps_buffers: bool = False) -> Difference:
    """Each rank is compared with the same rank of the reference. Only rank 0's buffers are, if any."""
    found = Difference()
    changed: dict[str, float] = {}
    others: dict[str, str] = {}
    distances = []  # of the gradients that differ
    pairs = [
        (key, rank, ours[key], right)
        for rank, (ours, theirs) in enumerate(zip(ranks, reference.trial.ranks, strict=False))
        for key, right in theirs.items()
        if key in ours
    ]
    last_step = inf  # later ones began from other weights, so they would only repeat the difference
    for key, rank, update, right in sorted(pairs, key=lambda pair: pair[0][1]):
        if key[1] > last_step:
            break
        distance = update.gradients.distance_from(right.gradients)
        found.distance = max(found.distance, distance)
        if changes := _changes("gradients", update, right, key, reference.noise):
            changed |= {name: max(gap, changed.get(name, 0)) for name, gap in changes.items()}
            # A small parameter's difference is lost in the norm of the whole.
            distances.append(distance if distance > reference.tolerance else max(changes.values()))
        for topic, clause in _other_differences(
            update, right, key, reference.noise, keeps_buffers and not rank
        ):
            if topic == "settings" or not changed:
                others.setdefault(topic, clause)
        if changed or "moves" in others:
            last_step = key[1]
    if other_steps := next(filter(None, map(_other_steps, ranks, reference.trial.ranks)), None):
        others["steps"] = other_steps
    found.lost = _lost(ranks, reference)
    found.changed = sorted(
        (Change(name, gap) for name, gap in changed.items() if name not in found.lost),
        key=lambda each: -each[1],
    )
    found.others = list(others.values())
    found.distance = max(distances, default=1.0 if found.lost else found.distance)
    return found


def gradient_difference(ours: Mapping[str, Tensor], right: Mapping[str, Tensor]) -> Difference:
    """For a single gradient, by parameter name."""
    epsilon = max(torch.finfo(each.dtype).eps for each in right.values())
    one, other = ({(0, 0): Update(Sketches.of(each, GRADIENT_WIDTH), epsilon)} for each in (ours, right))
    return difference([one], Reference(Trial([other])))


def noise_between(repeat: Sequence[Updates], trial: Trial) -> Noise:
    noise: Noise = defaultdict(float)
    for key, update, right in _pairs(repeat, trial.ranks):
        for quantity in _QUANTITIES:
            ours, theirs = getattr(update, quantity), getattr(right, quantity)
            if ours and theirs and (size := float(theirs.rows.norm())):
                for name, gap in zip(theirs.names, ours.gaps_from(theirs).tolist(), strict=True):
                    noise[quantity, key[0], name] = max(noise[quantity, key[0], name], gap / size)
    return dict(noise)


def beyond_rounding(repeat: Sequence[Updates], trial: Trial) -> Change | None:
    """A parameter whose gradient differs by more than rounding can explain, in a repeat of the same trial."""
    for _, update, right in _pairs(repeat, trial.ranks):
        gaps, norms = update.gradients.gaps_from(right.gradients), right.gradients.norms
        least = floor(right.epsilon)
        excess = gaps - min(30 * least, 0.1) * norms - least * norms.norm()
        if len(excess) and not excess.max() <= 0:
            at = int(excess.argmax())
            return Change(right.gradients.names[at], relative(float(gaps[at]), float(norms[at])))
    return None


def spread(ranks: Sequence[Updates]) -> dict[tuple[Key, str], float]:
    """For each step and parameter in which a rank differs from rank 0: by how much, in gradient or weight."""
    found: dict[tuple[Key, str], float] = {}
    for key, update, first in _pairs(ranks[1:], [ranks[0]] * len(ranks)):
        if _is_of_inputs(first, ranks[0]):
            continue
        least = max(floor(first.epsilon) / 100, TOLERANCE)
        for ours, theirs in (
            (update.gradients, first.gradients),
            (_weights_after(update), _weights_after(first)),
        ):
            if ours and theirs and not torch.equal(ours.rows, theirs.rows):
                for name, gap in _beyond(
                    ours.gaps_from(theirs), least * _layer_norms(theirs), theirs
                ).items():
                    found[key, name] = gap
    return found


def averaged(ranks: Sequence[Updates]) -> Trial:
    """What each rank would have been given, had these gradients been averaged."""

    def mean(key: Key, update: Update) -> Update:
        if _is_of_inputs(update, ranks[0]):
            return update
        alike = [each[key].gradients for each in ranks if key in each]
        rows = [each.rows for each in alike if each.shapes == update.gradients.shapes]
        return Update(update.gradients.with_rows(torch.stack(rows).mean(0)), update.epsilon)

    return Trial([{key: mean(key, update) for key, update in rank.items()} for rank in ranks])


def began_elsewhere(ranks: Sequence[Updates], trial: Trial) -> str | None:
    """A parameter that has another value as the first step begins."""
    for _, update, right in _pairs([dict([*rank.items()][:1]) for rank in ranks], trial.ranks):
        if update.weights and right.weights:
            allowed = floor(right.epsilon) * right.weights.norms
            return next(iter(_beyond(update.weights.gaps_from(right.weights), allowed, right.weights)), None)
    return None


def _is_of_inputs(update: Update, updates: Updates) -> bool:
    """Each rank has its own inputs. Where no optimizer has a model's parameters, they are copies of those."""
    return not update.is_of_a_model and any(each.is_of_a_model for each in updates.values())


def _pairs(ranks: Sequence[Updates], others: Sequence[Updates]) -> Iterator[tuple[Key, Update, Update]]:
    for ours, theirs in zip(ranks, others, strict=False):
        yield from ((key, ours[key], right) for key, right in theirs.items() if key in ours)


def _allowed(quantity: str, right: Update, key: Key, noise: Noise) -> Tensor:
    theirs: Sketches = getattr(right, quantity)
    measured = theirs.rows.new_tensor([noise.get((quantity, key[0], name), 0.0) for name in theirs.names])
    # A bias before BatchNorm gets nothing but rounding, whose size is told by the weight beside it.
    allowed = floor(right.epsilon) * (theirs.norms + _layer_norms(theirs) / 10)
    if quantity == "moves" and right.weights:
        allowed += right.epsilon * right.weights.norms
    whole = theirs.rows.norm()
    # Where the repeat shows that its terms all but cancel, a forward that rounds otherwise changes all of it.
    is_rounding = measured * whole > NOISE_MULTIPLE * floor(right.epsilon) * theirs.norms
    return allowed + whole * (NOISE_MULTIPLE * measured + is_rounding * floor(right.epsilon))


def _layer_norms(sketches: Sketches) -> Tensor:
    layers = [name.rpartition(".")[0] or name for name in sketches.names]
    squares: dict[str, float] = defaultdict(float)
    norms = sketches.norms.tolist()
    for layer, shape, norm in zip(layers, sketches.shapes, norms, strict=True):
        squares[layer] += norm * norm if shape else 0  # not a counter, such as num_batches_tracked
    return sketches.rows.new_tensor(
        [max(squares[layer] ** 0.5, own) for layer, own in zip(layers, norms, strict=True)]
    )


def _beyond(gaps: Tensor, allowed: Tensor, theirs: Sketches) -> dict[str, float]:
    positions = (~(gaps <= allowed)).nonzero().flatten().tolist()
    norms = theirs.norms if positions else gaps
    return {theirs.names[at]: relative(float(gaps[at]), float(norms[at])) for at in positions}


def _changes(quantity: str, update: Update, right: Update, key: Key, noise: Noise) -> dict[str, float]:
    ours, theirs = getattr(update, quantity), getattr(right, quantity)
    if not (ours and theirs) or not (gaps := ours.gaps_from(theirs)).any():
        return {}
    changes = _beyond(gaps, _allowed(quantity, right, key, noise), theirs)
    if quantity == "buffers" and changes:  # an edit may turn a buffer into a plain attribute
        gone = {name for name, at in zip(theirs.names, ours.counterparts(theirs), strict=True) if at is None}
        return {name: gap for name, gap in changes.items() if name not in gone}
    return changes


def _other_differences(
    update: Update, right: Update, key: Key, noise: Noise, with_buffers: bool
) -> Iterator[tuple[str, str]]:
    step = f"in step {key[1] + 1}"
    positions = update.gradients.counterparts(right.gradients)
    gets_one = update.gradients.rows.any(1).tolist()
    if new := [
        name for at, name in enumerate(update.gradients.names) if gets_one[at] and at not in positions
    ]:
        yield "settings", f"it also trains {listed(new)}"
    if update.kind and right.kind and update.kind != right.kind:
        yield "settings", f"the optimizer is {update.kind}, and was {right.kind}"
    for at, theirs in zip(positions, right.settings or [], strict=False):
        ours = update.settings[at] if update.settings and at is not None else theirs
        if ours != theirs:
            for name in (name for name in theirs if name in ours and not _is_same(ours[name], theirs[name])):
                yield (
                    "settings",
                    f"{right.kind}'s {name} is {_shown(ours[name])} {step}, and was {_shown(theirs[name])}",
                )
    if changes := _changes("weights", update, right, key, noise):  # as after a write between two steps
        yield "moves", f"step {key[1] + 1} begins with other values in {listed(changes, 2)}"
    if changes := _changes("moves", update, right, key, noise):
        name = max(changes, key=changes.__getitem__)
        yield "moves", f"the update of {name} is {relative_distance(changes[name])} away {step}"
    if with_buffers and (changes := _changes("buffers", update, right, key, noise)):
        yield (
            "buffers",
            f"rank 0's {listed(changes, 2)} {'differs' if len(changes) == 1 else 'differ'} {step}, which changes eval",
        )


def _other_steps(ours: Updates, theirs: Updates) -> str | None:
    taken, right = (Counter(place for place, _ in updates) for updates in (ours, theirs))
    for place in (place for place in right | taken if taken[place] != right[place]):
        update = theirs.get((place, 0)) or ours[place, 0]
        trained = listed(update.gradients.names, 1)
        return f"the optimizer of {trained} takes {counted(taken[place], 'step')}, and took {right[place]}"
    return None


def _lost(ranks: Sequence[Updates], reference: Reference) -> list[str]:
    had: dict[str, None] = {}
    has: set[str] = set()
    for ours, theirs in zip(ranks, reference.trial.ranks, strict=False):
        for key, right in theirs.items():
            names, update = right.gradients.names, ours.get(key)
            gets_one = update.gradients.rows.any(1).tolist() if update else []
            positions = update.gradients.counterparts(right.gradients) if update else [None] * len(names)
            has |= {
                name for name, at in zip(names, positions, strict=True) if at is not None and gets_one[at]
            }
            if not has.issuperset(names):
                allowed = _allowed("gradients", right, key, reference.noise)
                had |= dict.fromkeys(_beyond(right.gradients.norms, allowed, right.gradients))
    return [name for name in had if name not in has]


def _weights_after(update: Update) -> Sketches | None:
    if update.weights and update.moves:
        return replace(update.weights, rows=update.weights.rows + update.moves.rows)
    return None


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return isclose(ours, theirs, rel_tol=1e-5)
    return bool(ours == theirs)


def _shown(setting: Any) -> str:
    return f"{setting:g}" if isinstance(setting, float) else str(setting)
