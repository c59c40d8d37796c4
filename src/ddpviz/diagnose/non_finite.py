"""Finds and explains weights that became NaN or infinite."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.diagnose.weights import Comparison, name_of
from ddpviz.trace import Finding, Focus
from ddpviz.trace.events import Where
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedTrace
from ddpviz.trace.phrases import named_ranks
from ddpviz.trace.weights import History, Reading

EXPLODED = 1_000  # times the norm of all the weights before the first step


class NonFinite(NamedTuple):
    """The reading at which a parameter became NaN or infinite on one rank, and stayed so."""

    rank: int
    history: History
    position: int
    reading: Reading


def find_non_finite(trace: ParsedTrace) -> Iterator[NonFinite]:
    """A mask may hold infinities, or even NaN, on purpose. So this looks for a rise in their number."""
    for rank in trace.ranks:
        for history in rank.weights:
            readings = [
                reading for reading in history.readings if any(norm is not None for norm in reading.norms)
            ]
            while readings and readings[-1].after == "writes":  # no step used what was written last
                readings.pop()
            for position in readings[-1].non_finite if readings else ():
                # If the program put finite weights back, only what came after that counts.
                start = max(
                    (at for at, each in enumerate(readings) if position not in each.non_finite), default=0
                )
                for old, new in pairwise(readings[start:]):
                    old_nans, old_infinities = old.non_finite.get(position, (0, 0))
                    nans, infinities = new.non_finite[position]
                    is_stepped = new.after == "step" and new.steps == old.steps + 1
                    is_stepped &= not history.parameters[position].frozen
                    if old_nans and not new.finite_gradients:  # it had NaNs from the start, and they are used
                        yield NonFinite(rank.rank, history, position, old)
                    elif nans > old_nans or (is_stepped and infinities > old_infinities):
                        yield NonFinite(rank.rank, history, position, new)
                    else:
                        continue
                    break


def non_finite_findings(
    trace: ParsedTrace, non_finite: list[NonFinite], comparison: Comparison, others: list[Finding]
) -> list[Finding]:
    """If the ranks had diverged by then, this adds a sentence to that finding and makes none of its own."""
    if not non_finite:
        return []
    found = sorted(non_finite, key=lambda each: (each.reading.index, each.rank))
    first, reading = found[0], found[0].reading
    parameter = first.history.parameters[first.position]
    ranks = sorted({each.rank for each in found if each.reading.moment == reading.moment})
    what = "NaN" if reading.non_finite[first.position][0] else "infinite"
    earlier = [each.steps for each in first.history.readings if each.moment < reading.moment]
    when = f"after step {reading.steps}" if reading.steps else "before the first step"
    if earlier and earlier[-1] < reading.steps - 1:
        when = f"between steps {earlier[-1]} and {reading.steps}"
    measured = f"Measured: {name_of(parameter)} first held {what} values on {named_ranks(ranks)} {when}."
    diverged = next((each for each in others if each.cause == "ranks-diverge"), None)
    if diverged and comparison.diverged[0].reading.moment <= reading.moment:
        diverged.explanation += f"\n{measured}"
        return []
    where, why, fixes = _why(first)
    return [
        finding(
            where,
            [name_of(each.history.parameters[each.position]) for each in found],
            [measured, quoted(trace, why, where), "Nothing raised."],
            cause="non-finite-weights",
            severity="wrong",
            module=parameter.id.module,
            ranks=ranks,
            summary=f"{name_of(parameter)} became {what}, so the model no longer learns.",
            remedies=advise(*fixes),
            focus=Focus(first.rank, parameter.id, end=reading.index),
        )
    ]


def _why(found: NonFinite) -> tuple[Where | None, str, list[str]]:
    history, reading = found.history, found.reading
    if reading.after == "writes" or not history.optimizer or history.parameters[found.position].frozen:
        where = next(iter(reading.writes.get(found.position, ())), reading.where)
        return where, "Those values were written outside any optimizer", ["finite-loss"]
    earlier = (each for each in history.readings if each.moment < reading.moment)
    sizes = [sum(norm or 0 for norm in each.norms) for each in earlier]
    if sizes and sizes[-1] > EXPLODED * sizes[0] > 0:
        why = f"The weights had grown more than {EXPLODED:,} times when {history.optimizer} stepped"
        return reading.where, why, ["lower-rate"]
    if reading.finite_gradients:
        return reading.where, f"{history.optimizer} made them from a finite gradient", ["optimizer-settings"]
    why = f"{history.optimizer} stepped on a gradient that was not finite"
    return reading.where, why, ["finite-loss", "skip-non-finite"]
