"""`compare` on a program: each fix is switched on from outside, in a run of its own."""

import threading
from collections.abc import Callable
from dataclasses import replace

from ddpviz.api.explain import Series
from ddpviz.api.failure import describe_failure
from ddpviz.api.program import Program
from ddpviz.api.report import as_text
from ddpviz.comparison import saved
from ddpviz.comparison.blame import CannotCompare
from ddpviz.comparison.layers import OF_BATCH_NORM
from ddpviz.comparison.program_results import ProgramRow, ProgramTable
from ddpviz.comparison.program_trials import ProgramTrial, Runner
from ddpviz.comparison.progress import Progress
from ddpviz.comparison.recommend import recommend
from ddpviz.comparison.reference import Baseline, baseline_of, in_float32, protected_trial, reference_of
from ddpviz.comparison.rows import measure
from ddpviz.comparison.trial import Trial
from ddpviz.comparison.verdict import Reference, difference, spread
from ddpviz.comparison.without_ddp import WEIGHED
from ddpviz.comparison.wrappers import Observed, Switches
from ddpviz.trace.files import StrPath
from ddpviz.trace.findings import BEYOND_COMPARE
from ddpviz.trace.phrases import counted, listed

DEFAULT_STEPS = 3
# The fixes that leave the model's arithmetic alone, and so can be exact.
KEEPING = ("sync-off", "no-sync", "clone-buffers")
SWITCHABLE = ("original", *KEEPING, "sync-batchnorm", "group-norm", "instance-norm", "bypass-wrapper")

_AS_IT_IS = "the program as it is"
BUFFERS_MATTER = (
    "The forward reads buffers that differ between the ranks, so the gradient depends on when they are "
    "broadcast. Here, exact means that it is the same once the broadcast is taken out of both."
)
ON_PURPOSE = "The ranks differ on purpose, as in local SGD, so each was compared with the same rank."
_UNPROTECTED = (
    "The program does not run with copies of its saved tensors, so its own gradient is the reference, and "
    "only its findings can show that a value was overwritten."
)

Announce = Callable[[str], object]


def compare_fixes(
    program: Program,
    fixes: list[str] | None,
    save: StrPath | None,
    progress: Progress,
    announce: Announce,
    cancel: threading.Event | None,
) -> ProgramTable:
    """With no `fixes`, all are tried, unless there is no sign that the program needs one."""
    if save is not None:
        saved.check_can_save(save)
    program = replace(program, max_steps=program.max_steps or DEFAULT_STEPS)
    with Series(program) as series:
        table, baseline = _table(Runner(program, series, announce, cancel), fixes, save is not None, progress)
        table = replace(table, notes=(*table.notes, *series.remark_on_files()))
        if save is None or baseline is None:
            return table
        try:
            saved.save(baseline, save)
        except OSError as error:
            return replace(table, save_error=str(error))
        return replace(table, saved=str(save))


def _table(
    runner: Runner, fixes: list[str] | None, is_saving: bool, progress: Progress
) -> tuple[ProgramTable, Baseline | None]:
    original = runner.start(_AS_IT_IS, Switches(), keeps_gradients=True)
    require_checked(original)
    protected = protected_trial(runner, original)
    is_healthy = original.ran and not original.findings and fixes is None
    if protected and _ranks_compute_alike(protected) and (is_saving or not is_healthy):
        original = runner.start(
            f"{_AS_IT_IS}, with its ranks weighed", Switches(weighs_ranks=True), keeps_gradients=True
        )
        protected = protected_trial(runner, original)
    trace, title = original.run.trace, runner.program.command_line("compare")
    wanted = fixes or list(SWITCHABLE)
    if protected is None:
        if is_saving:
            raise CannotCompare(
                f"Nothing was saved, as the program fails even without DDP.\n\n{as_text(original.run)}"
            )
        failed = ProgramRow.failed(original.run)
        reason = "The program fails even with nothing overwritten and no broadcast."
        rows = [failed if fix == "original" else ProgramRow(fix=fix, reason=reason) for fix in wanted]
        return ProgramTable(title, [*rows], failed, trace.setup, trace.emulated, 0), None

    reference = reference_of(protected)
    if is_saving or not is_healthy or difference(original.ranks, reference, True):
        reference = reference_of(protected, runner)
    if original.ran and not original.has_fault and difference(original.ranks, reference, True):
        # A first run may differ for no fault of DDP's, as when it fills a cache and draws numbers to do so.
        original = runner.start(f"{_AS_IT_IS}, again", original.switches, reference.trial)
    found = {"original": _row(original, reference, lambda: reference.trial)}
    is_exact = found["original"].verdict == "exact"
    causes = {finding.cause for finding in found["original"].findings}
    is_broadcast_at_fault = not is_exact and (not causes or "buffer-broadcast" in causes)
    baseline = baseline_of(protected, reference, runner, is_broadcast_at_fault)
    wanted = ["original"] if is_healthy and is_exact else wanted
    total = len({"original", *wanted})
    progress(1, total, "original")
    buffers_matter = False
    for fix in (fix for fix in wanted if fix != "original"):
        found[fix], is_without_broadcast = _try(fix, runner, protected, baseline)
        buffers_matter |= is_without_broadcast
        progress(len(found), total, fix)
    # A seed from the clock can stay the same for a few runs, so a difference is checked once more.
    if any(found[fix].runs and found[fix].verdict != "exact" for fix in KEEPING if fix in found):
        runner.repeat(protected, protected.trial)
    notes = {
        WEIGHED: baseline.weighs_ranks,
        BUFFERS_MATTER: buffers_matter,
        ON_PURPOSE: protected.diverges_on_purpose,
        _UNPROTECTED: not protected.switches.protects_saves,
    }
    # The original may have failed before it showed these, so every row's run is asked.
    for finding in (each for row in found.values() if row.recorded for each in row.recorded.findings):
        if finding.cause in BEYOND_COMPARE:
            notes[f"Apart from these fixes: {finding.summary} `ddpviz explain` says more."] = True
    table = ProgramTable(
        title,
        [found[fix] for fix in wanted],
        found["original"],
        trace.setup,
        trace.emulated,
        steps=max(reference.steps),
        notes=tuple(note for note, holds in notes.items() if holds),
        reach=reach_of(reference, baseline.idle_optimizers),
        recommendation=recommend(found, protected.observed[0], buffers_matter),
    )
    if is_saving and (wide := in_float32(protected, runner)) is not protected:
        in_wide = baseline_of(wide, reference_of(wide, runner), runner, is_broadcast_at_fault)
        baseline = replace(in_wide, precision=baseline.precision)
    if is_saving:
        baseline.without_broadcast()  # now, so that no run comes after the last look at the user's files
    return table, baseline


def _try(fix: str, runner: Runner, protected: ProgramTrial, baseline: Baseline) -> tuple[ProgramRow, bool]:
    first = protected.observed[0]
    if obstacle := _obstacle(fix, first):
        return ProgramRow(fix=fix, reason=obstacle), False
    switches = Switches(
        fix,
        wrappers=frozenset(first.exposed_wrappers),
        routes={each.rank: each.routes for each in protected.observed if fix == "no-sync"},
        weighs_ranks=baseline.weighs_ranks,
    )
    trial = runner.start(fix, switches, baseline.reference.trial)
    return judge(trial, runner, baseline, may_be_exact=fix in KEEPING)


def judge(
    trial: ProgramTrial, runner: Runner, baseline: Baseline, may_be_exact: bool
) -> tuple[ProgramRow, bool]:
    """Its row, and whether that is exact only with the broadcast taken out."""
    reference = baseline.reference
    row = _row(trial, reference, lambda: with_nothing_overwritten(trial, runner, reference.trial))
    if may_be_exact and row.verdict == "changes-training" and (other := baseline.without_broadcast()):
        switches = replace(trial.switches, skips_broadcast=True)
        without = runner.start("the same with no broadcast", switches, other.trial, record=False)
        if without.ran and not (found := difference(without.ranks, other, True)):
            same = replace(row, distance=found.distance, lost=[], changed=[], differences=[])
            return same, other is not reference
    return row, False


def with_nothing_overwritten(trial: ProgramTrial, runner: Runner, follows: Trial) -> Trial | None:
    if trial.switches.protects_saves or spread(trial.ranks) or not trial.may_have_used_overwritten_values:
        return None
    switches = replace(trial.switches, protects_saves=True)
    protected = runner.start("the same with nothing overwritten", switches, follows, record=False)
    return protected.trial if protected.ran else None


def _row(trial: ProgramTrial, reference: Reference, own_reference: Callable[[], Trial | None]) -> ProgramRow:
    fix = trial.switches.fix
    if not trial.ran:
        # What a failed run never got to is not lost.
        pairs = zip(trial.ranks, reference.trial.ranks, strict=False)
        reached = Trial([{key: theirs[key] for key in ours if key in theirs} for ours, theirs in pairs])
        lost = difference(trial.ranks, replace(reference, trial=reached)).lost if any(reached.ranks) else []
        return ProgramRow.failed(trial.run, fix, lost)
    found = measure(trial.ranks, reference, fix not in OF_BATCH_NORM, own_reference)
    found = replace(found, buffer_spread=trial.buffer_spread, **trial.traffic(min(reference.steps)))
    return ProgramRow(fix=fix, recorded=trial.run, **vars(found))


def reach_of(reference: Reference, idle_optimizers: list[str]) -> str:
    """How far a verdict holds, as the end of a sentence."""
    counts = reference.steps
    reach = f"in {counted(counts[0], 'step')}"
    if len(set(counts)) > 1:
        reach = f"in {listed(counts, 7)} steps of its optimizers"
    elif len(counts) > 1:
        reach += f" of each of {len(counts)} optimizers"
    updates = reference.trial.ranks[0].values()
    if not any(update.kind for update in updates):
        reach += ", by its gradients alone"
    elif not any(update.buffers for update in updates):
        reach += ", apart from the buffers, which activation checkpoints update twice"
    reach += f", to within {reference.tolerance:.0e}."
    if idle_optimizers:
        reach += f" That does not cover {listed(idle_optimizers)}, which never stepped. Raise --max-steps to reach it."
    return reach


def require_checked(trial: ProgramTrial) -> None:
    run = trial.run
    if not run.diagnosis.is_result and run.outcome != "ok":
        reason = describe_failure(run.trace)
        raise CannotCompare(
            f"Nothing was compared, as the program fails for a reason of its own.\n\n{reason}"
        )
    if (trial.observed and not any(each.wrappers for each in trial.observed)) or not run.trace.ranks:
        raise CannotCompare(
            f"Nothing was compared, as the program wrapped no model in DDP.\n\n{as_text(run)}"
        )


def _ranks_compute_alike(trial: ProgramTrial) -> bool:
    own = [each.own_gradients for each in trial.observed]
    return len(own) > 1 and all(theirs == own[0] for theirs in own)


def _obstacle(fix: str, observed: Observed) -> str | None:
    if fix in OF_BATCH_NORM and not any(wrapper.batch_norms for wrapper in observed.wrappers):
        return "No wrapped model has a BatchNorm."
    if fix == "clone-buffers" and not any(wrapper.buffers for wrapper in observed.wrappers):
        return "No wrapped model has buffers."
    if fix == "instance-norm" and any(wrapper.has_flat_batch_norm for wrapper in observed.wrappers):
        return (
            "A BatchNorm gets one value for each example and channel: InstanceNorm has nothing to normalise."
        )
    return None
