"""`compare --against`: the verdict on an edited program."""

import threading
from collections.abc import Iterator
from dataclasses import replace

from ddpviz.api.explain import Series
from ddpviz.api.failure import describe_failure
from ddpviz.api.hints import remarks_on_flag
from ddpviz.api.program import Program
from ddpviz.comparison import saved
from ddpviz.comparison.blame import CannotCompare
from ddpviz.comparison.program_results import ProgramRow, Proof
from ddpviz.comparison.program_trials import ProgramTrial, Runner
from ddpviz.comparison.programs import (
    BUFFERS_MATTER,
    ON_PURPOSE,
    Announce,
    judge,
    reach_of,
    require_checked,
    with_nothing_overwritten,
)
from ddpviz.comparison.reference import Baseline
from ddpviz.comparison.verdict import Reference, began_elsewhere, difference
from ddpviz.comparison.without_ddp import WEIGHED
from ddpviz.comparison.wrappers import Switches
from ddpviz.trace.files import StrPath
from ddpviz.trace.phrases import counted, listed

_IN_FLOAT32 = "Both programs were compared in float32, as rounding in 16 bits would hide a small difference."
_FORMAT_1 = (
    "An earlier ddpviz saved this file, which holds gradients only. So the optimizers' settings, their updates "
    "and the buffers were not compared. For those, save the unedited program again."
)


def prove_edit(
    program: Program, against: StrPath, announce: Announce, cancel: threading.Event | None
) -> Proof:
    data = saved.read_saved(against)
    steps, most = program.max_steps or data["max_steps"], data["max_steps"]
    if steps > most:
        raise CannotCompare(
            f"{against} holds {counted(most, 'step')}, so {steps} cannot be compared. "
            f"Save the unedited program again, with --max-steps {steps}."
        )
    # The edit must hold under the behaviour that showed the fault.
    program = replace(program, buffer_sync=program.buffer_sync or data["buffer_sync"], max_steps=steps)
    with Series(program) as series:
        baseline = saved.unpack(data, series.folder)
        del data
        row, edited, reference, notes = _prove(Runner(program, series, announce, cancel), baseline, against)
        idle = edited.observed[0].idle_optimizers if row.runs else []
        notes += remarks_on_flag(edited.run.trace) + series.remark_on_files()
    reach = reach_of(reference, idle or baseline.idle_optimizers)
    return Proof(row, str(against), edited.run.trace.setup, max(reference.steps), reach, tuple(notes))


def _prove(
    runner: Runner, baseline: Baseline, against: StrPath
) -> tuple[ProgramRow, ProgramTrial, Reference, list[str]]:
    switches, follows = Switches(weighs_ranks=baseline.weighs_ranks), baseline.reference.trial
    edited = runner.start(
        "the edited program", switches, None if baseline.widens else follows, keeps_gradients=baseline.widens
    )
    trace = edited.run.trace
    if trace.outcome == "ok":
        require_checked(edited)
        if trace.world_size != baseline.world_size:
            raise CannotCompare(
                f"{against} was saved with {baseline.world_size} ranks, and this run had {trace.world_size}. "
                "Start the program in the same way both times."
            )
    measured = edited
    if baseline.widens and edited.ran:
        switches = replace(switches, protects_saves=True, widens=True)
        measured = runner.start("the edited program, in float32", switches, follows, record=False)
        if not measured.ran:
            raise CannotCompare(
                f"{against} was saved in float32, and the edited program runs only in its own precision.\n\n"
                f"{describe_failure(measured.run.trace)}"
            )
    if measured.ran:
        baseline = _over_the_same_steps(baseline, measured, runner.program.max_steps or 0)
    row, is_without_broadcast = judge(measured, runner, baseline, may_be_exact=True)
    if measured is not edited:
        row = replace(row, recorded=edited.run, **edited.traffic(min(baseline.reference.steps)))
        own = with_nothing_overwritten(edited, runner, edited.trial)
        if own and (error := difference(edited.ranks, Reference(own))).in_gradients:
            row = replace(row, gradient_error=error.distance)
    if row.runs and row.verdict != "exact" and (row.lost or row.changed):
        runner.repeat(measured, follows)
    notes = {
        _FORMAT_1: baseline.precision is None,
        _IN_FLOAT32: measured is not edited,
        WEIGHED: baseline.weighs_ranks,
        BUFFERS_MATTER: is_without_broadcast,
        ON_PURPOSE: row.diverges_on_purpose,
    }
    found = [note for note, holds in notes.items() if holds]
    if row.runs:
        precision = sorted(edited.observed[0].precision)
        if baseline.precision not in (None, precision):
            clause = f"it has {listed(precision)}, and had {listed(baseline.precision or [])}"
            row = replace(row, differences=[*row.differences, clause])
        found += _what_else_differs(measured, baseline, bool(row.changed))
    return row, edited, baseline.reference, found


def _what_else_differs(trial: ProgramTrial, baseline: Baseline, has_other_gradients: bool) -> Iterator[str]:
    buffers = sum(wrapper.buffers for wrapper in trial.observed[0].wrappers)
    if buffers != baseline.buffers:
        yield f"The models had {baseline.buffers} buffers and now have {buffers}, so eval may differ."
    if not has_other_gradients:
        return
    if name := began_elsewhere(trial.ranks, baseline.reference.trial):
        yield f"The edited program starts from other weights, such as {name}. That alone changes every gradient."
    if trial.run.trace.torch_version != baseline.torch_version:
        yield f"The file was saved on torch {baseline.torch_version}, which may draw other random numbers."


def _over_the_same_steps(baseline: Baseline, trial: ProgramTrial, steps: int) -> Baseline:
    """The user may ask for fewer steps than were saved. Under join(), format 1 holds only the first."""
    if baseline.precision is None and max(baseline.reference.steps) == 1:
        for each in trial.observed:
            each.updates = {key: update for key, update in each.updates.items() if key[1] == 0}
    if steps == baseline.max_steps:
        return baseline

    def cut(reference: Reference) -> Reference:
        ranks = [
            {
                key: update
                for key, update in theirs.items()
                if key in ours or (update.is_of_a_model and key[1] < steps)
            }
            for ours, theirs in zip(trial.ranks, reference.trial.ranks, strict=True)
        ]
        return replace(reference, trial=reference.trial._replace(ranks=ranks))

    other = baseline.without_broadcast()
    return replace(
        baseline, reference=cut(baseline.reference), without_broadcast=lambda: other and cut(other)
    )
