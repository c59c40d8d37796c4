"""Runs a program under one treatment after another, and measures each run against the reference."""

import os
import threading
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from math import isclose
from typing import Any

from torch import Tensor

from ddpviz.api.explain import Series, run_in_series
from ddpviz.api.program import Program
from ddpviz.api.result import Run
from ddpviz.fixes.blame import how_it_ended, own_fault
from ddpviz.fixes.distances import distance, distance_with_masks
from ddpviz.fixes.programs.gradients import Change, Gradients, distance_between, lost_and_changed, mean_over
from ddpviz.fixes.programs.notes import MAX_GRADIENT_BYTES, Notes, Treatment
from ddpviz.fixes.programs.reference import Reference
from ddpviz.fixes.programs.results import ProgramRow
from ddpviz.fixes.programs.treatment import treated
from ddpviz.fixes.verdicts import TOLERANCE, Measurements
from ddpviz.trace.events import AllReduce, Blind, Collective, Conflict, Forward, Sync

_SHORTEST_TIMEOUT = 20


class NotRepeatable(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The program does not repeat itself from run to run, so there is no verdict. Two runs {what}.\n"
            "ddpviz seeds the global generators of torch, NumPy and `random`. Look for a seed that comes from "
            "the clock or from torch.seed(), a generator with no seed such as numpy.random.default_rng(), a "
            "checkpoint that one run writes and the next resumes from, or GPU kernels that are not "
            "deterministic."
        )


@dataclass
class Trial:
    """One run of the program."""

    treatment: Treatment
    run: Run
    ranks: list[Notes]  # of those that reported

    @property
    def ran(self) -> bool:
        return self.run.outcome == "ok" and any(rank.gradients for rank in self.ranks)

    @property
    def joins(self) -> bool:
        return any(rank.joins for rank in self.ranks)

    @cached_property
    def gradients(self) -> list[Gradients]:
        """By rank. Under Join, later steps of the same number need not be the same step."""
        return [
            {at: value for at, value in rank.gradients.items() if at[1] == 0 or not self.joins}
            for rank in self.ranks
            if rank.gradients
        ]

    @cached_property
    def mean(self) -> Gradients:
        return mean_over(self.gradients)

    def distance_from(self, reference: Gradients) -> float:
        return max((distance_between(rank, reference) for rank in self.gradients), default=0.0)

    @cached_property
    def weight_spread(self) -> float:
        weights = [
            {at: value for at, value in rank.weights.items() if at[1] == 0 or not self.joins}
            for rank in self.ranks
        ]
        return _spread(weights, distance)

    @property
    def buffer_spread(self) -> float | None:
        """None where a model with buffers was not called again after a backward."""
        first = self.ranks[0]
        if any(each.buffers and place not in first.buffers for place, each in enumerate(first.wrappers)):
            return None
        return _spread([rank.buffers for rank in self.ranks], distance_with_masks)

    @property
    def is_averaged(self) -> bool:
        return self.weight_spread <= TOLERANCE and self.distance_from(self.mean) <= TOLERANCE

    @property
    def may_have_used_overwritten_values(self) -> bool:
        events = (event for rank in self.run.trace.ranks for event in rank.events)
        return any(finding.severity != "note" for finding in self.run.findings) or any(
            isinstance(event, Blind) or (isinstance(event, Conflict) and event.changes_gradient)
            for event in events
        )

    def starts_as(self, other: "Trial") -> bool:
        theirs = {rank.rank: rank for rank in other.ranks}
        return all(
            is_same(rank.first_weights, theirs[rank.rank].first_weights)
            and is_same(rank.first_input, theirs[rank.rank].first_input)
            for rank in self.ranks
            if rank.rank in theirs
        )


def is_same(checksum: float | None, other: float | None) -> bool:
    return checksum is None or other is None or isclose(checksum, other, rel_tol=1e-6)


class Trials:
    def __init__(self, program: Program, series: Series, cancel: threading.Event | None) -> None:
        self.program, self._series, self._cancel = program, series, cancel
        self._is_first = True

    def start(self, treatment: Treatment) -> Trial:
        began = time.monotonic()
        # A vocabulary that is built from a set of strings would otherwise differ in each new interpreter.
        environment = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
        around = partial(treated, treatment)
        run = run_in_series(
            self.program,
            self._series,
            around,
            cancel=self._cancel,
            environment=environment,
            subcommand="compare",
        )
        if self._is_first and (changed := self._series.changed_files()):
            raise ValueError(
                f"{changed}\nSo no fix was tried. Compare in a copy of the folder, with --keep-files."
            )
        self._is_first = False
        ranks = [notes for notes in run.results if notes is not None]
        if run.outcome == "ok":  # each fix that hangs costs a timeout, and a whole run shows what is enough
            enough = max(_SHORTEST_TIMEOUT, 5 * (time.monotonic() - began))
            self.program = replace(self.program, timeout=min(self.program.timeout, round(enough)))
        for notes in ranks:
            if notes.own_fault:
                raise own_fault(notes.own_fault)
            if notes.is_too_large:
                raise ValueError(
                    f"The gradients of these steps take more than {MAX_GRADIENT_BYTES / 10**9:g} GB, the limit. "
                    "Compare a smaller model of the same kind, or lower --max-steps."
                )
        return Trial(treatment, Run(run.trace), ranks)

    def require_repeats(self, trial: Trial, tolerance: float) -> None:
        again = self.start(trial.treatment)
        if not again.ran:
            raise NotRepeatable(f"ended differently. The second: {how_it_ended(again.run.trace)}")
        if not again.starts_as(trial) or distance_between(again.mean, trial.mean) > tolerance:
            raise NotRepeatable("of the same code gave different gradients")

    def measure(self, trial: Trial, reference: Reference, is_reference_code: bool = False) -> ProgramRow:
        """`is_reference_code`: the reference was made from this very code."""
        fix, tolerance = trial.treatment.fix, reference.tolerance
        lost: list[str] = []
        changed: list[Change] = []
        if trial.gradients:
            # What a failed run never got to is not lost.
            steps = {at: value for at, value in reference.gradients.items() if trial.ran or at in trial.mean}
            lost, changed = lost_and_changed(trial.mean, steps, tolerance)
        if not trial.ran:
            was_stepped = any(at[1] for rank in trial.ranks for at in rank.weights)
            return ProgramRow.failed(trial.run, fix, lost if was_stepped else [])
        gap = error_size = trial.distance_from(reference.gradients)
        if gap > tolerance and not is_reference_code:
            error_size = trial.distance_from(self._own_reference(trial))
        found = Measurements(
            gradient_error=error_size,
            distance=gap,
            weight_spread=trial.weight_spread,
            buffer_spread=trial.buffer_spread,
            tolerance=tolerance,
            **_traffic(trial),
        )
        if gap > tolerance and found.is_right and reference.without_broadcast is not None:
            # Each fix moves the broadcast, and the faulty program has no gradient that says where it belongs.
            apart = reference.without_broadcast
            without = self.start(replace(trial.treatment, skips_broadcast=True, follows=apart))
            if without.ran and (gap := without.distance_from(apart)) <= tolerance:
                found, (lost, changed) = replace(found, distance=gap), ([], [])
        return ProgramRow(fix=fix, lost=lost, changed=changed, recorded=trial.run, **asdict(found))

    def _own_reference(self, trial: Trial) -> Gradients:
        """What the same code gives with nothing overwritten."""
        if trial.weight_spread <= TOLERANCE and trial.may_have_used_overwritten_values:
            protected = self.start(replace(trial.treatment, protects_saves=True, follows=trial.mean))
            if protected.ran:
                return protected.mean
        return trial.mean


def _spread(ranks: list[dict[Any, Tensor]], between: Any) -> float:
    pairs = combinations(ranks, 2)
    gaps = [between([other[at]], [one[at]]) for one, other in pairs for at in one if at in other]
    return max(gaps, default=0.0)


def _traffic(trial: Trial) -> dict[str, Any]:
    """Rank 0's, as a mean for each step of the optimizer that stepped least."""
    rank, counts = trial.run.trace.ranks[0], {place: step + 1 for place, step in trial.ranks[0].gradients}
    if rank.dropped or not counts:
        return {}
    first = next((event.index for event in rank.events if isinstance(event, Forward)), 0)
    sent = [
        event
        for event in rank.events
        if isinstance(event, Sync | AllReduce) or (isinstance(event, Collective) and event.index > first)
    ]
    calls = sum(1 if isinstance(event, Collective) else event.collectives for event in sent)
    steps = min(counts.values())
    return {"collectives": round(calls / steps), "bytes": sum(event.bytes for event in sent) // steps}
