"""How a program trains when nothing is overwritten."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

from ddpviz.comparison.blame import CannotCompare
from ddpviz.comparison.program_trials import ProgramTrial, Runner
from ddpviz.comparison.verdict import Reference, difference, noise_between, spread
from ddpviz.comparison.wrappers import Switches
from ddpviz.trace import BufferSync

# How much longer ranks that differ are watched, to see whether the program averages them itself.
STEPS_TO_COME_TOGETHER = 64

_PROTECTED = "the program with nothing overwritten"


@dataclass
class Baseline:
    """All that a fix or an edit is compared with."""

    reference: Reference
    # A faulty program does not settle when its buffers ought to be broadcast. Where that changes its gradient,
    # this gives the reference with no broadcast.
    without_broadcast: Callable[[], Reference | None]
    weighs_ranks: bool
    buffers: int  # how many the wrapped models have
    world_size: int
    max_steps: int
    buffer_sync: BufferSync
    torch_version: str
    widens: bool = False
    precision: list[str] | None = None  # None in a file of format 1
    idle_optimizers: list[str] = field(default_factory=list)


def protected_trial(runner: Runner, original: ProgramTrial) -> ProgramTrial | None:
    """The program with nothing overwritten, and with its gradients averaged. None if even that fails."""
    if original.run.outcome == "hang":  # copies cannot end a hang, and it would cost a timeout to see that
        return None
    switches = replace(original.switches, protects_saves=True)
    protected = runner.start(_PROTECTED, switches, original.trial, keeps_gradients=True)
    if not protected.ran or (spread(protected.ranks) and not _diverges_on_purpose(runner, protected)):
        switches = replace(switches, averages_by_hand=True)
        by_hand = runner.start(
            f"{_PROTECTED}, averaged by ddpviz", switches, original.trial, keeps_gradients=True
        )
        protected = next((each for each in (by_hand, protected, original) if each.ran), by_hand)
    if protected is not original:
        original.drop_gradients()
    if protected.run.outcome != "ok":
        return None
    gradients = [update.gradients.rows for rank in protected.ranks for update in rank.values()]
    if not gradients:
        raise CannotCompare(
            "The program made no optimizer step and left no gradient, so nothing can be compared."
        )
    if not all(rows.isfinite().all() for rows in gradients):
        raise CannotCompare("The program's gradient is NaN or infinite even with nothing overwritten.")
    if not any(rows.any() for rows in gradients):
        raise CannotCompare(
            "The program's gradient is zero in all these steps, so every fix would look the same."
        )
    return protected


def _diverges_on_purpose(runner: Runner, trial: ProgramTrial) -> bool:
    """Whether `explain` finds no fault in it, at once or when the program has had time to average."""
    if trial.has_fault and any(rank.status == "stopped" for rank in trial.run.trace.ranks):
        title = "a longer run, to see whether the ranks come together again"
        longer = runner.start(title, trial.switches, more_steps=STEPS_TO_COME_TOGETHER)
        if not longer.ran or longer.has_fault:
            return False
    elif trial.has_fault:
        return False
    trial.diverges_on_purpose = True
    return True


def reference_of(protected: ProgramTrial, runner: Runner | None = None) -> Reference:
    """With a `runner`, the rounding is measured by a repeat."""
    apart = frozenset(spread(protected.ranks) if protected.diverges_on_purpose else ())
    if runner is None:
        return Reference(protected.trial, {}, apart)
    # A fix that is switched on adds in the same order. In 16 bits, another order would only blur the comparison.
    rounds_anew = not any(each.uses_16_bits for each in protected.observed)
    repeat = runner.repeat(protected, protected.trial, rounds_anew)
    return Reference(protected.trial, noise_between(repeat.ranks, protected.trial), apart)


def baseline_of(
    protected: ProgramTrial, reference: Reference, runner: Runner, is_broadcast_at_fault: bool
) -> Baseline:
    trace, first = protected.run.trace, protected.observed[0]
    buffers = sum(wrapper.buffers for wrapper in first.wrappers)

    @cache
    def without_broadcast() -> Reference | None:
        if buffers and protected.switches.averages_by_hand:
            return reference
        if not (buffers and is_broadcast_at_fault):
            return None
        switches = replace(protected.switches, skips_broadcast=True)
        title = f"{_PROTECTED} and no broadcast"
        without = runner.start(title, switches, reference.trial, keeps_gradients=True, record=False)
        if without.ran and difference(without.ranks, reference).in_gradients:
            return replace(reference, trial=without.trial)
        without.drop_gradients()
        return None

    return Baseline(
        reference,
        without_broadcast,
        protected.switches.weighs_ranks,
        buffers,
        trace.world_size,
        runner.program.max_steps or 0,
        trace.buffer_sync,
        trace.torch_version,
        protected.switches.widens,
        sorted(first.precision),
        first.idle_optimizers,
    )


def in_float32(protected: ProgramTrial, runner: Runner) -> ProgramTrial:
    """A right edit may add in another order. In 16 bits that differs as much as a wrong edit does."""
    if not any(each.uses_16_bits for each in protected.observed):
        return protected
    switches: Switches = replace(protected.switches, widens=True)
    wide = runner.start(f"{_PROTECTED}, in float32", switches, keeps_gradients=True, record=False)
    wide.diverges_on_purpose = protected.diverges_on_purpose
    return wide if wide.ran else protected
