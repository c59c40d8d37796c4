"""Reads the stages of a step that differs: either why it does, or why the runs cannot be lined up."""

from collections.abc import Iterable
from math import degrees, isclose
from typing import Literal

from ddpviz.comparison.one_device.alone import TOLD_OF_MORE
from ddpviz.comparison.one_device.stages import Arrow, Step
from ddpviz.comparison.verdict import NOISE_MULTIPLE
from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.trace import Finding, Trace
from ddpviz.trace.events import Where
from ddpviz.trace.findings import Cause
from ddpviz.trace.fixes import advise
from ddpviz.trace.phrases import at, listed, relative_distance

Stage = Literal["examples", "outputs", "loss", "gradients", "average"]
STAGE_OF: dict[str, Stage] = {
    "per-rank-batch-norm": "outputs",
    "forward-mixes-samples": "outputs",
    "loss-not-a-mean": "loss",
    "gather-cuts-gradient": "gradients",
    "reduction-differs": "average",
}
TRY_SINGLE = (
    "If the program's own flags set the size of its batch or its world, "
    "give its command for one device with --single."
)
# A ReLU whose input rounds to the other side of zero changes a gradient by up to this, and no stage before it.
_KINK = 0.02
_OF_AVERAGING = ("unsynced-gradients", "ranks-diverge")
_SAME_DIRECTION = 0.01  # radians
_LENGTHS = {1: "just as long", 0.5: "half as long", 2: "twice as long"}


class NotLinedUp(Exception):
    """The message says why, and what to try."""


def cause_of(step: Step, trace: Trace, recorded: list[Finding]) -> Finding | None:
    """None if only rounding sets the runs apart. `recorded` is what `explain` finds in the ranks' run."""
    if step.own and not step.own.differs:
        return _reduction(step, trace, recorded)
    if reason := obstacle(step):
        raise NotLinedUp(reason)
    if step.outputs and step.outputs.differs:
        return _forward(step, trace)
    if TOLD_OF_MORE in step.one.met and _is_scaled_by_world(step):
        raise NotLinedUp(
            "The program has its world size written into it, so one device could not be told that it is alone. "
            f"The ranks' gradient has {described(step.arrow)}, and that may be why. Read the size from "
            "`dist.get_world_size()`, or give the command for one device with --single."
        )
    cut = next((each for each in recorded if each.cause == "gather-cuts-gradient"), None)
    if step.loss and step.loss.differs:
        return _loss(step, trace)
    if cut:
        return _cut(step, trace, cut)
    most = max(_KINK, NOISE_MULTIPLE * step.noise)
    is_rounding = not step.difference.lost and all(each.distance < most for each in step.difference.changed)
    return None if is_rounding and not step.is_hidden_by_clipping else _loss(step, trace)


def described(arrow: Arrow) -> str:
    """Gives "the same direction, half as long"."""
    is_turned = arrow.angle >= _SAME_DIRECTION
    direction = f"turned by {degrees(arrow.angle):.0f}°" if is_turned else "the same direction"
    return f"{direction}, {_in_words(arrow.length, _LENGTHS) or f'{arrow.length:.3g} times as long'}"


def what_it_does(step: Step) -> str:
    """What an optimizer makes of the difference."""
    if step.is_hidden_by_clipping:
        return "Clipping hides that, until a gradient is too short to be clipped."
    if step.arrow.angle >= _SAME_DIRECTION:
        return "No learning rate makes up for a direction."
    if not isclose(step.arrow.length, 1, rel_tol=0.005):
        steps = _in_words(step.arrow.length, {0.5: "halved", 2: "doubled"}) or "scaled by as much"
        return f"SGD's steps are {steps}; Adam hides most of it."
    parts = [f"{name} gets no gradient" for name in step.difference.lost]
    parts += [f"{name}'s is {relative_distance(distance)} away" for name, distance in step.difference.changed]
    return f"But {listed(parts, 2)}."


def _in_words(length: float, words: dict[float, str]) -> str | None:
    return next((text for times, text in words.items() if isclose(length, times, rel_tol=0.005)), None)


def batch_norm_note(step: Step, trace: Trace, distance: float, is_all: bool) -> Finding:
    entries = step.values.entries
    layer = next(
        (each for each in entries if each.kind == "in" and getattr(each.name, "kind", "") == "BatchNorm"),
        None,
    )
    where = layer.where if layer else None
    rest = "Nothing else differs." if is_all else "The other findings hold with the statistics shared."
    lines = [
        quoted(trace, "Each rank's BatchNorm takes the mean and variance of its own examples", where),
        f"One device takes those of the whole batch. {rest}",
        "Most DDP programs train so. It matters most with few examples on each rank, or unlike ones.",
    ]
    away = relative_distance(distance)
    summary = f"BatchNorm normalises each rank's share. The gradient is {away} from one device's."
    return _finding("per-rank-batch-norm", step, where, summary, lines, ["share-batch-norm"])


def obstacle(step: Step) -> str | None:
    """Why one device is not known to have had the ranks' examples. A gradient that agrees shows that it had."""
    if not step.received.differs or (step.own and not step.own.differs):
        return None
    if unjoined := [each for each in step.values.entries if each.kind == "unjoined"]:
        return (
            f"Each rank draws its own random numbers{at(unjoined[0].where)}, and one device draws them once for "
            f"all the examples. For this check, turn that off, or draw the same there on every rank. {TRY_SINGLE}"
        )
    if step.outputs is None:
        return (
            "The gradients differ, but no module's outputs could be matched between the two runs, so one device "
            f"may have had other examples. {TRY_SINGLE}"
        )
    if step.outputs.differs:
        between = {each.kind for each in step.before_parting}
        is_mixed_before_the_model = "loader" in step.one.met and "mix" in between and "draw" not in between
        if is_mixed_before_the_model or (step.examples and not step.examples.differs):
            return None
    elif step.has_grown or len({step.loss_of(tape) for tape in step.ranks}) == 1:
        return None
    where = step.values.entries[step.first_inputs[0]].where if step.first_inputs else None
    if "loader" in step.one.met:
        advice = (
            "The loader gave it theirs, so something after the loader treats a batch as a whole, as mixup or "
            "padding on the left does. For this check, turn that off."
        )
    else:
        advice = (
            "Examples can be joined only if they come from a DataLoader, from random draws, or from a split "
            "such as `data[rank::world_size]`."
        )
    return f"On one device, the model{at(where)} did not get the ranks' examples. {advice} {TRY_SINGLE}"


def _forward(step: Step, trace: Trace) -> Finding:
    before, call = step.before_parting, step.culprit
    if draws := [each for each in before if each.kind == "draw"]:
        raise NotLinedUp(
            f"The outputs differ just after a random draw{at(draws[0].where)}, whose numbers may have gone to "
            "other examples on one device. For this check, turn that draw off."
        )
    mixes = [each for each in before if each.kind in ("mix", "term")]
    where = (mixes[0] if mixes else step.values.entries[call.start if call else step.parting or 0]).where
    name = f"`{call.layer.kind}`" if call else "the code outside the modules"
    lines = [
        quoted(trace, f"The inputs of {name} are one device's, and its outputs are not", where),
        "So what it gives for one example depends on the others in the batch, or on the batch's size or padding. "
        "Each rank has only its share.",
    ]
    summary = f"What {name} computes depends on which examples share a rank."
    fixes = ["share-statistics", "per-example-layer"]
    return _finding("forward-mixes-samples", step, where, summary, lines, fixes)


def _loss(step: Step, trace: Trace) -> Finding:
    losses, right = [step.loss_of(tape) for tape in step.ranks], step.loss_of(step.one)
    size, mean = len(losses), sum(losses) / len(losses)
    terms, backwards = step.differing_terms, step.one.of_kind("loss", step.last_round)
    where = next((each.where for each in (*terms[-1:], *backwards[-1:])), None)
    numbers = f"The ranks' losses are {listed([f'{loss:.5g}' for loss in losses], 7)}, and their mean is {mean:.5g}."
    numbers += f" One device's is {right:.5g}."
    if isclose(mean * size, right, rel_tol=1e-3) and terms:
        summary, fixes = "The loss is a sum, and DDP averages the ranks' sums.", ["scale-sum", "take-mean"]
    elif isclose(mean * size, right, rel_tol=1e-3) or isclose(mean, right * size, rel_tol=1e-3):
        summary, fixes = "The loss is scaled by the number of ranks.", ["drop-division"]
    else:
        summary = "The mean of the ranks' losses is not the loss of all their examples."
        fixes = ["global-count", "gather-for-loss"]
        if not min(losses) <= right <= max(losses):  # no weighted mean of them could be
            fixes = ["gather-for-loss", "scale-sum", "global-count"]
    lines = [
        quoted(trace, "The outputs are one device's. The runs part in the loss", where),
        numbers if backwards else "",
        "DDP gives every rank's loss the same weight. That is one device's loss only if each is a mean over an "
        "equal share.",
    ]
    return _finding("loss-not-a-mean", step, where, summary, lines, fixes)


def _cut(step: Step, trace: Trace, recorded: Finding) -> Finding:
    where = Where(recorded.file, recorded.line) if recorded.file and recorded.line else None
    lines = [
        quoted(
            trace, "The loss is one device's, and its gradient is not. It goes through the collective", where
        ),
        "That call has no backward. So what another rank's loss has to say about this rank's outputs never "
        "comes back, and DDP then averages the parts that are left.",
    ]
    summary = "A collective inside the loss does not carry the other ranks' gradients back."
    return _finding(
        "gather-cuts-gradient", step, where, summary, lines, ["collective-with-backward", "sum-in-backward"]
    )


def _reduction(step: Step, trace: Trace, recorded: list[Finding]) -> Finding:
    hooks, backwards = step.ranks[0].of_kind("hook"), step.ranks[0].of_kind("loss", step.last_round)
    where = next((each.where for each in (*hooks, *backwards[-1:])), None)
    place = "The averaging is done by the hook that is registered" if hooks else "They are computed"
    if not step.ranks_agree:
        summary, fixes = "The ranks step with different gradients.", ["average-once"]
        if why := next((each for each in recorded if each.cause in _OF_AVERAGING), None):
            summary, fixes = f"{summary} The `{why.cause}` finding says why.", []
    elif _is_scaled_by_world(step):
        how = "add up the ranks' gradients, and never divide" if step.arrow.length > 1 else "divide twice"
        summary, fixes = f"The ranks {how} by the world size.", ["average-once"]
    else:
        summary, fixes = "The gradients are changed before they are averaged.", ["clip-after-average"]
    lines = [
        "The mean of the ranks' own gradients is one device's, but the optimizer gets something else.",
        quoted(trace, place, where),
        "A hook that compresses the gradients does this on purpose."
        * bool(hooks and "clip-after-average" in fixes),
    ]
    return _finding("reduction-differs", step, where, summary, lines, fixes)


def _is_scaled_by_world(step: Step) -> bool:
    size = len(step.ranks)
    is_by_size = any(isclose(step.arrow.length, times, rel_tol=0.005) for times in (size, 1 / size))
    return is_by_size and step.arrow.angle < _SAME_DIRECTION


def _finding(
    cause: Cause,
    step: Step,
    where: Where | None,
    summary: str,
    lines: Iterable[str],
    fixes: Iterable[str],
) -> Finding:
    return finding(
        where,
        [*step.difference.lost, *(each.parameter for each in step.difference.changed)],
        lines,
        cause=cause,
        severity="note" if cause == "per-rank-batch-norm" else "wrong",
        module=None,
        ranks=list(range(len(step.ranks))),
        summary=summary,
        remedies=advise(*fixes),
    )
