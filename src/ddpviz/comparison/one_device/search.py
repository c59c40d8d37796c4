"""Decides which runs a verdict needs, and starts them."""

import linecache
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

import msgspec

from ddpviz.api.result import Run
from ddpviz.comparison.one_device.causes import TRY_SINGLE, NotLinedUp, batch_norm_note, cause_of, obstacle
from ddpviz.comparison.one_device.draws import ALIKE, UNLIKE, UNLIKE_IN_SETUP
from ddpviz.comparison.one_device.in_process import Conditions, Plan
from ddpviz.comparison.one_device.loaders import LOADS_ALONE
from ddpviz.comparison.one_device.result import OneDevice, Outcome, with_verdict
from ddpviz.comparison.one_device.runs import Runs, Taped
from ddpviz.comparison.one_device.stages import Lineup
from ddpviz.comparison.one_device.steps import MORE_BACKWARDS
from ddpviz.comparison.one_device.tape import Tape, lone_stacks
from ddpviz.comparison.trial import Trial
from ddpviz.comparison.verdict import began_elsewhere
from ddpviz.trace import Trace
from ddpviz.trace.phrases import relative_distance

_WIDEST_TOLERANCE = 0.25


class _Failed(NotLinedUp):
    def __init__(self, reason: str, run: Run) -> None:
        super().__init__(reason)
        self.run = run


def check(runs: Runs) -> OneDevice:
    first = runs.on_ranks("the program on its ranks", Conditions())
    try:
        result = _Search(runs, first).verdict()
    except NotLinedUp as reason:
        failed = reason.run if isinstance(reason, _Failed) else None
        result = OneDevice("not-checked", str(reason), first.run, first.run.findings, failed=failed)
    result.notes += runs.series.remark_on_files() if runs.series.changed_files() else []
    return result


class _Search:
    def __init__(self, runs: Runs, first: Taped) -> None:
        self._runs, self._first, self._plan = runs, first, Plan()
        self._trace = _with_sources(first.run.trace, first.tapes)

    def verdict(self) -> OneDevice:
        ranks, conditions = _trained(self._first), Conditions()
        if any(tape.observed.uses_16_bits for tape in ranks):
            conditions = replace(conditions, widens=True)
            ranks = self._on_ranks("in float32", conditions)
        as_it_is, note = self._line_up(ranks, conditions), None
        # Where one device takes the ranks' batches in turn, its BatchNorm sees what theirs does.
        if "batch norm" in ranks[0].met and not self._plan.deals and as_it_is.step.received.differs:
            sharing = replace(conditions, shares_batch_norm=True, lone=lone_stacks(ranks))
            shared = self._on_ranks("with BatchNorm's statistics shared", sharing)
            outcome = self._judge(self._line_up(shared, sharing), sharing)
            if outcome.conditions.without_dropout:
                conditions = replace(conditions, without_dropout=True)
                as_it_is = self._line_up(self._on_ranks("without dropout", conditions), conditions)
            note = batch_norm_note(as_it_is.step, self._trace, as_it_is.distance, not outcome.cause)
        else:
            outcome = self._judge(as_it_is, conditions)
        return with_verdict(outcome, as_it_is, note, Run(self._trace))

    def _on_ranks(self, change: str, conditions: Conditions) -> list[Tape]:
        return _trained(self._runs.on_ranks(f"the ranks {change}", conditions), f" {change}")

    def _judge(self, lineup: Lineup, conditions: Conditions) -> Outcome:
        """A dropout mask that went to other examples would look like a layer that mixes them."""
        try:
            outcome = self._outcome(lineup, conditions)
            if not (outcome.cause and outcome.cause.cause == "forward-mixes-samples"):
                return outcome
        except NotLinedUp:
            if "dropout" not in lineup.one.met:
                raise
        if "dropout" not in lineup.one.met:
            return outcome
        conditions = replace(conditions, without_dropout=True)
        return self._outcome(
            self._line_up(self._on_ranks("without dropout", conditions), conditions), conditions
        )

    def _outcome(self, lineup: Lineup, conditions: Conditions) -> Outcome:
        if lineup.step.received.differs:
            title, plan = "one device again, to measure the rounding", replace(self._plan, rounds_anew=True)
            repeat = self._runs.on_one_device(title, conditions, [*lineup.ranks], plan)
            if repeat.run.outcome != "ok" or not repeat.tapes:
                raise _Failed("The program ran on one device once, and not a second time.", repeat.run)
            lineup = Lineup(lineup.ranks, lineup.one, repeat.tapes[0])
            if lineup.reference.tolerance > _WIDEST_TOLERANCE:
                raise NotLinedUp(
                    f"Two runs on one device differ by {relative_distance(lineup.noise)}, which would hide a fault. "
                    "Look for random numbers from the clock or from a generator with no seed. If there are "
                    "none, rounding does it: try a larger batch, or trained weights."
                )
        step = lineup.step
        cause = cause_of(step, self._trace, self._first.run.findings) if step.received.differs else None
        return Outcome(lineup, conditions, self._plan, cause)

    def _line_up(self, ranks: list[Tape], conditions: Conditions) -> Lineup:
        """Tries each way to give one device the ranks' examples, until its model is seen to get them."""
        attempts: list[Tape] = []
        best: tuple[Lineup, Plan] | None = None
        failure: NotLinedUp | None = None
        for plan in _plans(self._plan, ranks, attempts):
            how = "their batches in turn" if plan.deals else "all their examples"
            one = self._runs.on_one_device(f"one device, with {how}", conditions, ranks, plan)
            attempts += one.tapes
            if one.tapes and MORE_BACKWARDS in one.tapes[0].met:
                continue
            try:
                lineup = _lineup(ranks, one)
            except NotLinedUp as reason:
                failure = failure or reason
                continue
            if not obstacle(lineup.step):
                best = lineup, plan
                break
            best = best or (lineup, plan)
        if best is None:
            raise failure or NotLinedUp(TRY_SINGLE)
        lineup, self._plan = best
        return lineup


def _plans(first: Plan, ranks: list[Tape], attempts: list[Tape]) -> Iterator[Plan]:
    """`attempts` fills as the plans are tried. Those that could only repeat a run are left out."""

    def met() -> set[str]:
        return {each for tape in attempts for each in tape.met}

    yield first
    tried = [first]
    for grows in ({UNLIKE, UNLIKE_IN_SETUP}, {UNLIKE, ALIKE}, set[str]()):
        if MORE_BACKWARDS not in met() and all(grows & met() != plan.grows & met() for plan in tried):
            tried.append(Plan(grows=frozenset(grows)))
            yield tried[-1]
    if MORE_BACKWARDS in met():
        last = Plan(deals=True)
    else:
        theirs = _draws(ranks)
        counts = (_draws([tape]).items() for tape in attempts)
        per_example = frozenset(name for each in counts for name, count in each if count == theirs[name])
        last = Plan(merges=LOADS_ALONE in met(), per_example=per_example)
    if last not in tried:
        yield last


def _draws(tapes: list[Tape]) -> Counter[Hashable]:
    """In the first step, of those that all of these runs make."""
    counts = [Counter(entry.name for entry in tape.of_kind("draw", range(1))) for tape in tapes]
    return Counter(
        {
            name: sum(each[name] for each in counts)
            for name in counts[0]
            if all(name in each for each in counts)
        }
    )


def _trained(ranks: Taped, change: str = "") -> list[Tape]:
    run, tapes = ranks
    if run.outcome != "ok":
        advice = "Mend that first." if run.diagnosis.is_result and not change else ""
        raise _Failed(
            f"The program fails on its ranks{change}, so nothing was compared. {advice}".strip(), run
        )
    if not any(tape.steps for tape in tapes):
        raise NotLinedUp(
            "The program made no optimizer step and left no gradient, so there is nothing to compare."
        )
    if tapes[0].world_size < 2:
        raise NotLinedUp(
            "The program trained on one rank, so there is nothing to compare it with. Start it on two or more, "
            "with the flag that turns its own distributed training on."
        )
    if [tape.observed.rank for tape in tapes] != list(range(tapes[0].world_size)):
        raise NotLinedUp("Not every rank took an optimizer step. `ddpviz explain` shows what each one did.")
    gradients = [update.gradients.rows for tape in tapes for update in tape.observed.updates.values()]
    if not all(rows.isfinite().all() for rows in gradients):
        raise NotLinedUp("The ranks' gradient is NaN or infinite. `ddpviz explain` says where that begins.")
    if not any(rows.any() for rows in gradients):
        raise NotLinedUp("The ranks' gradient is zero in all these steps. Raise --max-steps.")
    return tapes


def _lineup(ranks: list[Tape], one: Taped) -> Lineup:
    if one.run.outcome != "ok":
        raise _Failed(f"The program fails on one device, with all the ranks' examples. {TRY_SINGLE}", one.run)
    if len(one.tapes) > 1 or any(tape.world_size > 1 for tape in one.tapes):
        raise NotLinedUp(
            "The program still starts several ranks. Give its command for one device with --single."
        )
    lineup = Lineup(ranks, one.tapes[0]) if one.tapes else None
    if not lineup or not lineup.covers_every_optimizer:
        raise NotLinedUp(
            "On one device, the program does not step optimizers with the same parameters. A model that is split "
            f"over the ranks, as by FSDP, cannot be checked. {TRY_SINGLE}"
        )
    alone = Trial([lineup.one.observed.updates] * len(ranks))
    if name := began_elsewhere([tape.observed.updates for tape in ranks], alone):
        raise NotLinedUp(
            f"{name.capitalize() if ' ' in name else name} does not begin with the same values on every rank and on "
            "one device. Seed what builds the model, in the same way on each."
        )
    return lineup


def _with_sources(trace: Trace, tapes: list[Tape]) -> Trace:
    """The recorder keeps only the files that its own events point into."""
    files = {
        entry.stack[0][0] for tape in tapes for entry in tape.entries if entry.stack
    } - trace.sources.keys()
    for file in files:
        linecache.checkcache(file)
    sources = {file: "".join(linecache.getlines(file)) for file in files} | trace.sources
    # Torch's SyncBatchNorm does not run here, and a note says so.
    return msgspec.structs.replace(trace, sources=sources, sync_batch_norm_on_cpu=False)
