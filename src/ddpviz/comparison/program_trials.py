"""Runs a program under one set of switches after another, each time from the same files."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from math import isclose
from typing import Any

from ddpviz.api.explain import Series, run_in_series
from ddpviz.api.program import Program
from ddpviz.api.result import Run
from ddpviz.comparison.apply import switched_on
from ddpviz.comparison.blame import CannotCompare, how_it_ended, own_fault
from ddpviz.comparison.trial import Store, Trial, Updates
from ddpviz.comparison.verdict import began_elsewhere, beyond_rounding
from ddpviz.comparison.wrappers import Observed, Switches
from ddpviz.trace.events import AllReduce, Collective, Conflict, Forward, Sync, Unrecorded
from ddpviz.trace.findings import BEYOND_COMPARE, Finding
from ddpviz.trace.phrases import relative_distance

_SHORTEST_TIMEOUT = 20


@dataclass
class ProgramTrial:
    switches: Switches
    run: Run
    observed: list[Observed]  # by the ranks that reported
    store: Store | None
    diverges_on_purpose: bool = False

    @property
    def ranks(self) -> list[Updates]:
        by_rank = {each.rank: each.updates for each in self.observed}
        return [by_rank.get(rank, {}) for rank in range(self.run.trace.world_size)]

    @property
    def trial(self) -> Trial:
        return Trial(self.ranks, self.store)

    @property
    def ran(self) -> bool:
        return self.run.outcome == "ok" and any(self.ranks)

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.run.findings if finding.cause not in BEYOND_COMPARE]

    @property
    def has_fault(self) -> bool:
        return any(finding.severity != "note" for finding in self.findings)

    @property
    def may_have_used_overwritten_values(self) -> bool:
        events = (event for rank in self.run.trace.ranks for event in rank.events)
        return self.has_fault or any(
            isinstance(event, Unrecorded) or (isinstance(event, Conflict) and event.changes_gradient)
            for event in events
        )

    @property
    def buffer_spread(self) -> float | None:
        """None where a model with buffers was not called again after a backward."""
        gaps = [0.0]
        for wrappers in zip(*(each.wrappers for each in self.observed), strict=False):
            if wrappers[0].buffers and wrappers[0].last_buffers is None:
                return None
            buffers = filter(None, (wrapper.last_buffers for wrapper in wrappers))
            gaps += [other.distance_from(one) for one, other in combinations(buffers, 2)]
        return max(gaps)

    def traffic(self, steps: int) -> dict[str, Any]:
        """Rank 0's, as a mean for each step."""
        rank = self.run.trace.ranks[0]
        if rank.dropped:
            return {}
        first = next((event.index for event in rank.events if isinstance(event, Forward)), 0)
        sent = [
            event
            for event in rank.events
            if isinstance(event, Sync | AllReduce) or (isinstance(event, Collective) and event.index > first)
        ]
        calls = sum(1 if isinstance(event, Collective) else event.collectives for event in sent)
        return {"collectives": round(calls / steps), "bytes": sum(event.bytes for event in sent) // steps}

    def drop_gradients(self) -> None:
        if self.store:
            self.store.clear()
            self.store = None


class Runner:
    """`announce` is told of each run as it begins."""

    def __init__(
        self,
        program: Program,
        series: Series,
        announce: Callable[[str], object],
        cancel: threading.Event | None,
    ) -> None:
        self.program, self.series, self._announce, self._cancel = program, series, announce, cancel
        self._runs, self._has_run_whole = 0, False

    def start(
        self,
        title: str,
        switches: Switches,
        follows: Trial | None = None,
        *,
        keeps_gradients: bool = False,
        record: bool = True,
        more_steps: int = 0,
    ) -> ProgramTrial:
        self._runs += 1
        self._announce(f"Run {self._runs}: {title}")
        began, steps = time.monotonic(), (self.program.max_steps or 0) + more_steps
        store = (
            Store(os.path.join(self.series.folder, f"run{self._runs}"), steps) if keeps_gradients else None
        )
        run = run_in_series(
            replace(self.program, max_steps=steps),
            self.series,
            partial(switched_on, switches, follows, store),
            record=record,
            cancel=self._cancel,
            # A vocabulary that is built from a set of strings would otherwise differ in each new interpreter.
            environment={"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")},
            subcommand="compare",
        )
        # A program that fails early has not come to its writes yet.
        if not self._has_run_whole and (changed := self.series.changed_files()):
            raise CannotCompare(
                f"{changed}\nSo nothing more was run. To go on, compare in a copy of the folder, with --keep-files."
            )
        if run.outcome == "ok":  # each fix that hangs costs a timeout, and a whole run shows what is enough
            self._has_run_whole = True
            enough = max(_SHORTEST_TIMEOUT, 5 * (time.monotonic() - began))
            self.program = replace(self.program, timeout=min(self.program.timeout, round(enough)))
        observed: list[Observed] = [each for each in run.results if each is not None]
        for each in observed:
            if each.own_fault:
                raise own_fault(each.own_fault)
            if each.too_large:
                raise CannotCompare(
                    f"{each.too_large} Compare a smaller model of the same kind, or fewer steps."
                )
        return ProgramTrial(switches, Run(run.trace), observed, store)

    def repeat(self, trial: ProgramTrial, follows: Trial, rounds_anew: bool = False) -> ProgramTrial:
        """Runs it again, and raises unless that differs by rounding at most."""
        switches = replace(trial.switches, rounds_anew=rounds_anew)
        again = self.start("the same again, to measure the rounding", switches, follows, record=False)
        if again.ran and not beyond_rounding(again.ranks, trial.trial):
            return again
        if rounds_anew:  # a sign or a threshold can turn the last bit into a large difference
            return self.repeat(trial, follows)
        raise CannotCompare(
            f"The program does not repeat itself from run to run, so there is no verdict. {_cause(trial, again)}"
        )


def _cause(first: ProgramTrial, second: ProgramTrial) -> str:
    """The earliest thing that differed between two runs of the same code."""
    generator = "a generator with no seed, such as numpy.random.default_rng()"
    if not second.ran:
        return f"It ran the first time, and not the second: {how_it_ended(second.run.trace)}"
    pairs = list(zip(first.observed, second.observed, strict=False))
    for one, other in pairs:
        if one.seed != other.seed:
            return f"It seeds torch with another number each time: {one.seed}, then {other.seed}. Use a fixed one."
    if name := began_elsewhere(second.ranks, first.trial):
        return f"{name} began with other values. Look for {generator}, where the model is built."
    # Once a gradient has differed, so will the inputs that a model makes for another.
    steps = range(1, 1 + max(map(len, first.ranks)))
    cut = (([dict([*rank.items()][:count]) for rank in second.ranks], count) for count in steps)
    alike = next(count - 1 for ranks, count in cut if beyond_rounding(ranks, first.trial))
    for one, other in pairs:
        for number, ((ours, line, before), (theirs, *_)) in enumerate(
            zip(one.inputs, other.inputs, strict=False), 1
        ):
            if before <= alike and not isclose(ours, theirs, rel_tol=1e-4):
                return (
                    f"On rank {one.rank}, forward {number}{line} got other inputs. "
                    f"Look for {generator}, in the data's loading or its augmentation."
                )
    change = beyond_rounding(second.ranks, first.trial)
    assert change
    return (
        f"The weights and the inputs were the same, but the gradient of {change.parameter} differed by "
        f"{relative_distance(change.distance)}. Look for {generator}, in the forward or the loss."
    )
