"""`compare` on a program: the table of fixes, and the verdict on an edit."""

import threading
from collections.abc import Callable
from dataclasses import replace

from ddpviz.api.explain import Series
from ddpviz.api.failure import describe_failure
from ddpviz.api.program import Program
from ddpviz.api.report import as_text
from ddpviz.fixes.programs.gradients import distance_between
from ddpviz.fixes.programs.notes import Notes, Treatment
from ddpviz.fixes.programs.recommendation import recommend
from ddpviz.fixes.programs.reference import Reference, check_can_save, load_reference
from ddpviz.fixes.programs.results import ProgramRow, ProgramTable, Proof
from ddpviz.fixes.programs.trials import NotRepeatable, Trial, Trials, is_same
from ddpviz.fixes.verdicts import TOLERANCE
from ddpviz.fixes.without_ddp import WEIGHED
from ddpviz.trace.storage import StrPath

# The fixes that leave the model's arithmetic alone, and so can be exact.
KEEPING = ("sync-off", "no-sync", "clone-buffers")
OF_BATCH_NORM = ("sync-batchnorm", "group-norm", "instance-norm")
SWITCHABLE = ("original", *KEEPING, *OF_BATCH_NORM, "bypass-wrapper")

_JOINS = "The program uses Join, so only the first step of each optimizer is compared."
_BUFFERS_MATTER = (
    "The forward reads buffers that differ between the ranks, so the gradient depends on when they are "
    "broadcast. Here, exact means that it is the same once the broadcast is taken out of both."
)
_ON_PURPOSE = (
    "If the ranks are meant to diverge between averages, as in local SGD, these verdicts do not apply."
)
_UNPROTECTED = (
    "The program does not run with copies of its saved tensors, so its own gradient is the reference, and "
    "only its findings can show that a value was overwritten."
)


def compare_fixes(
    program: Program,
    fixes: list[str],
    save: StrPath | None,
    progress: Callable[[int, int, str], object],
    cancel: threading.Event | None,
) -> ProgramTable:
    if save is not None:
        check_can_save(save)
    with Series(program) as series:
        table = _compare_fixes(Trials(program, series, cancel), fixes, save, progress)
        return replace(table, notes=(*table.notes, *series.remark_on_files()))


def _compare_fixes(
    trials: Trials, fixes: list[str], save: StrPath | None, progress: Callable[[int, int, str], object]
) -> ProgramTable:
    program = trials.program
    original, protected = _original_and_protected(trials)
    trace, steps = original.run.trace, program.max_steps or 0
    if protected is None:
        if save is not None:
            raise ValueError(
                f"Nothing was saved, as the program fails even without DDP.\n\n{as_text(original.run)}"
            )
        failed = ProgramRow.failed(original.run)
        reason = "The program fails even with nothing overwritten and no broadcast."
        rows = [failed if fix == "original" else ProgramRow(fix=fix, reason=reason) for fix in fixes]
        return ProgramTable(
            program.command_line("compare"), [*rows], failed, trace.setup, trace.emulated, steps
        )

    reference = _reference(protected, steps)
    found = {"original": trials.measure(original, reference, is_reference_code=True)}
    others = [fix for fix in fixes if fix != "original"]
    progress(1, 1 + len(others), "original")
    causes = {finding.cause for finding in found["original"].findings}
    may_be_broadcast = not causes or "buffer-broadcast" in causes
    if found["original"].verdict != "exact" and reference.buffers and may_be_broadcast:
        without = trials.start(
            replace(protected.treatment, skips_broadcast=True, follows=reference.gradients)
        )
        if without.ran and distance_between(without.mean, reference.gradients) > reference.tolerance:
            trials.require_repeats(protected, reference.tolerance)
            reference.without_broadcast = without.mean
    elif protected.treatment.averages_by_hand and reference.buffers:
        reference.without_broadcast = reference.gradients
    for fix in others:
        if obstacle := _obstacle(fix, protected.ranks[0]):
            found[fix] = ProgramRow(fix=fix, reason=obstacle)
        else:
            trial = trials.start(_treatment(fix, protected, reference))
            _require_same_start(trial, protected)
            found[fix] = trials.measure(trial, reference)
        progress(len(found), 1 + len(others), fix)
    # A seed from the clock can stay the same for a few runs, so the check that counts is a late one.
    tried = [found[fix].verdict for fix in KEEPING if fix in found and found[fix].reason is None]
    if set(tried) != {"exact"}:
        trials.require_repeats(protected, reference.tolerance)
    if save is not None:
        reference.save(save)
    return ProgramTable(
        program.command_line("compare"),
        [found[fix] for fix in fixes],
        found["original"],
        trace.setup,
        trace.emulated,
        steps=max(step for _, step in reference.gradients) + 1,
        notes=(*_notes(reference, original), *[_UNPROTECTED] * (protected is original)),
        recommendation=recommend(found, protected.ranks[0], reference.buffers_matter),
        saved=None if save is None else str(save),
    )


def prove_edit(program: Program, against: StrPath, cancel: threading.Event | None) -> Proof:
    reference = load_reference(against)
    # The edit must hold under the behaviour that showed the fault, and over the same steps.
    buffer_sync = program.buffer_sync or reference.buffer_sync
    program = replace(program, buffer_sync=buffer_sync, max_steps=reference.max_steps)
    with Series(program) as series:
        proof = _prove_edit(Trials(program, series, cancel), reference, against)
        return replace(proof, notes=(*proof.notes, *series.remark_on_files()))


def _prove_edit(trials: Trials, reference: Reference, against: StrPath) -> Proof:
    edited = trials.start(
        Treatment(
            weighs_ranks=reference.weighs_ranks, follows=reference.gradients, tolerance=reference.tolerance
        )
    )
    trace = edited.run.trace
    if trace.outcome == "ok":
        _require_checked(edited)
        if trace.world_size != reference.world_size:
            raise ValueError(
                f"{against} was saved with {reference.world_size} ranks, and this run had {trace.world_size}. "
                "Start the program in the same way both times."
            )
    row = trials.measure(edited, reference)
    notes = _notes(reference, edited)
    if row.runs:
        if row.verdict != "exact":
            trials.require_repeats(edited, reference.tolerance)
        notes += _differences(edited, reference, row.verdict == "exact")
    steps = max(step for _, step in reference.gradients) + 1
    return Proof(row, str(against), trace.setup, steps, tuple(notes))


def _original_and_protected(trials: Trials) -> tuple[Trial, Trial | None]:
    """The program as it is, and with nothing overwritten. The second is None if that fails too."""
    original = trials.start(Treatment())
    _require_checked(original)
    # Copies cannot end a hang, and it would cost a timeout to see that.
    protected = original if original.run.outcome == "hang" else trials.start(Treatment(protects_saves=True))
    if not protected.ran:
        by_hand = trials.start(Treatment(protects_saves=True, averages_by_hand=True))
        protected = original if original.ran and not by_hand.ran else by_hand
    if protected.run.outcome != "ok":
        return original, None
    if not protected.ran:
        raise ValueError(
            "The program made no optimizer step and left no gradient, so nothing can be compared."
        )
    _require_same_start(original, protected)
    own = [rank.own_gradients for rank in protected.ranks]
    if len(own) > 1 and all(theirs == own[0] for theirs in own):
        weighed = trials.start(replace(original.treatment, weighs_ranks=True))
        is_original, original = protected is original, weighed
        protected = weighed if is_original else trials.start(replace(protected.treatment, weighs_ranks=True))
    if not protected.is_averaged and not protected.treatment.averages_by_hand:
        by_hand = trials.start(replace(protected.treatment, averages_by_hand=True))
        protected = by_hand if by_hand.ran else protected
    values = [
        value for step in protected.mean.values() for value in step.values() if not isinstance(value, tuple)
    ]
    if not all(value.isfinite().all() for value in values):
        raise ValueError("The program's gradient is NaN or infinite even with nothing overwritten.")
    if not any(value.any() for value in values):
        raise ValueError(
            "The program's gradient is zero in all these steps, so every fix would look the same."
        )
    return original, protected


def _require_checked(trial: Trial) -> None:
    run = trial.run
    if not run.diagnosis.is_result and run.outcome != "ok":
        reason = describe_failure(run.trace)
        raise ValueError(f"Nothing was compared, as the program fails for a reason of its own.\n\n{reason}")
    if (trial.ranks and not any(rank.wrappers for rank in trial.ranks)) or not run.trace.ranks:
        raise ValueError(f"Nothing was compared, as the program wrapped no model in DDP.\n\n{as_text(run)}")


def _require_same_start(trial: Trial, other: Trial) -> None:
    if not trial.starts_as(other):
        raise NotRepeatable("began with different weights or different batches")


def _reference(protected: Trial, max_steps: int) -> Reference:
    trace, first = protected.run.trace, protected.ranks[0]
    epsilon = max(rank.epsilon for rank in protected.ranks) or 1e-7
    return Reference(
        gradients=protected.mean,
        # Above what adding in another order does in float64, in float32, and in 16 bits.
        tolerance=TOLERANCE if epsilon < 1e-10 else 1e-4 if epsilon < 1e-5 else 4 * epsilon,
        weighs_ranks=protected.treatment.weighs_ranks,
        first_weights=first.first_weights,
        first_input=first.first_input,
        buffers=sum(wrapper.buffers for wrapper in first.wrappers),
        world_size=trace.world_size,
        max_steps=max_steps,
        buffer_sync=trace.buffer_sync,
        torch_version=trace.torch_version,
    )


def _obstacle(fix: str, notes: Notes) -> str | None:
    if fix in OF_BATCH_NORM and not any(wrapper.batch_norms for wrapper in notes.wrappers):
        return "No wrapped model has a BatchNorm."
    if fix == "clone-buffers" and not any(wrapper.buffers for wrapper in notes.wrappers):
        return "No wrapped model has buffers."
    if fix == "instance-norm" and any(wrapper.has_flat_batch_norm for wrapper in notes.wrappers):
        return (
            "A BatchNorm gets one value for each example and channel: InstanceNorm has nothing to normalise."
        )
    return None


def _treatment(fix: str, protected: Trial, reference: Reference) -> Treatment:
    return Treatment(
        fix,
        wrappers=frozenset(protected.ranks[0].exposed_wrappers),
        routes={rank.rank: rank.routes for rank in protected.ranks if fix == "no-sync"},
        weighs_ranks=reference.weighs_ranks,
        follows=reference.gradients if fix in KEEPING else {},
        tolerance=reference.tolerance,
    )


def _notes(reference: Reference, trial: Trial) -> list[str]:
    holds = {
        WEIGHED: reference.weighs_ranks,
        _JOINS: trial.joins,
        _BUFFERS_MATTER: reference.buffers_matter,
        _ON_PURPOSE: trial.weight_spread > TOLERANCE,
    }
    return [note for note, is_so in holds.items() if is_so]


def _differences(edited: Trial, reference: Reference, is_exact: bool) -> list[str]:
    """What else the edit changed, as far as the notes show it."""
    first, version = edited.ranks[0], edited.run.trace.torch_version
    buffers = sum(wrapper.buffers for wrapper in first.wrappers)
    found = []
    if buffers != reference.buffers:
        found.append(
            f"The models had {reference.buffers} buffers and now have {buffers}, so eval may differ."
        )
    if is_exact:
        return found
    if not is_same(first.first_weights, reference.first_weights):
        found.append("The edited program starts from other weights, which alone changes every gradient.")
    elif not is_same(first.first_input, reference.first_input):
        found.append("The first forward of the edited program gets other inputs.")
    if version != reference.torch_version:
        found.append(
            f"The gradients were saved on torch {reference.torch_version}, which may draw other numbers."
        )
    return found
