"""The answer of `one-device`: as text, as JSON and as a picture."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec

from ddpviz.api.failure import describe_failure
from ddpviz.api.result import Run
from ddpviz.comparison.one_device.causes import STAGE_OF, Stage, described, what_it_does
from ddpviz.comparison.one_device.in_process import Conditions, Plan
from ddpviz.comparison.one_device.stages import Lineup, Step
from ddpviz.diagnose.cut_collectives import lines_cut_on_one_rank
from ddpviz.trace import Finding, files
from ddpviz.trace.events import Where
from ddpviz.trace.parsed import parse
from ddpviz.trace.phrases import counted, listed, relative_distance
from ddpviz.trace.sharing import shareable
from ddpviz.trace.short_paths import ShortPaths
from ddpviz.views import parting
from ddpviz.views.view import View

Verdict = Literal["same", "same-except-batch-norm", "differs", "not-checked"]
_HEADLINES: dict[Verdict, tuple[Literal["good", "warn", "info"], str]] = {
    "same": ("good", "The same as one device"),
    "same-except-batch-norm": ("good", "The same as one device, except for BatchNorm"),
    "differs": ("warn", "Not the same as one device"),
    "not-checked": ("info", "Not checked"),
}


class Outcome(NamedTuple):
    """Of two runs that were lined up."""

    lineup: Lineup
    conditions: Conditions
    plan: Plan
    cause: Finding | None


@dataclass(repr=False)
class OneDevice:
    """Whether the ranks got one device's gradient. As the last line of a cell, it shows where the runs part."""

    verdict: Verdict
    """`"same"`, `"same-except-batch-norm"`, `"differs"` or `"not-checked"`."""
    reason: str
    """The verdict in a few sentences. For `"not-checked"`, why, and what to try."""
    run: Run
    """The recorded run on the ranks, with its own pictures."""
    findings: list[Finding]
    """The cause first, and then what `explain` finds in the ranks' run."""
    distance: float | None = None
    """The norm of the difference between the gradients, over the norm of one device's."""
    scale: float | None = None
    """The length of the ranks' gradient, over that of one device's."""
    notes: list[str] = field(default_factory=list)
    """What was changed in both runs, and what the verdict does not cover."""
    failed: Run | None = None
    stages: parting.Stages | None = None

    def as_json(self) -> dict[str, Any]:
        findings = msgspec.to_builtins(self.findings)
        for finding in findings:
            del finding["focus"]
        reason = "\n\n".join(filter(None, [self.reason, self._failure]))
        numbers = {"distance": self.distance, "scale": self.scale}
        return {
            "verdict": self.verdict,
            "reason": reason,
            **numbers,
            "findings": findings,
            "notes": self.notes,
        }

    def picture(self, *, from_start: bool = False) -> View:
        """Where do they part? With `from_start` it opens on the examples."""
        tone, headline = _HEADLINES[self.verdict]
        if tone == "good" and any(finding.cause != "per-rank-batch-norm" for finding in self.findings):
            tone, headline = "info", f"{headline}, but see what was found"
        answer = parting.Answer(tone, headline, self.reason, self._failure, self.findings, self.notes)
        return parting.picture(self.run.trace, answer, self.stages, from_start)

    def save_html(self, path: files.StrPath) -> None:
        """Write the picture as one page, without your paths or your program's arguments."""
        paths, trace = ShortPaths(), self.run.trace
        sources = {
            file: "\n".join(map(paths.in_source, text.split("\n"))) for file, text in trace.sources.items()
        }
        shared = replace(
            self,
            run=Run(msgspec.structs.replace(trace, sources=sources)),
            failed=self.failed and Run(shareable(self.failed.trace)),
            findings=[
                msgspec.structs.replace(each, explanation=paths.in_source(each.explanation))
                for each in self.findings
            ],
            notes=[paths.in_text(note) for note in self.notes],
        )
        files.write(path, shared.picture().page().encode("utf-8", "replace"), files.PAGE)

    @property
    def _failure(self) -> str:
        """A failure that a finding of the first run explains needs no traceback."""
        is_explained = self.failed is self.run and self.run.diagnosis.is_result
        return describe_failure(self.failed.trace) if self.failed and not is_explained else ""

    def __str__(self) -> str:
        return self.picture().text

    def __repr__(self) -> str:
        return f"<OneDevice {self.verdict}: {self.reason}>"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return self.picture()._repr_mimebundle_(**kwargs)


def with_verdict(outcome: Outcome, as_it_is: Lineup, batch_norm: Finding | None, run: Run) -> OneDevice:
    """`as_it_is` is without shared statistics, where `outcome` is with them."""
    lineup, cause = outcome.lineup, outcome.cause
    shown = as_it_is if batch_norm and not cause else lineup
    reach = (
        f"{_steps(lineup)}, to within {relative_distance(max(lineup.reference.tolerance, lineup.distance))}"
    )
    away = relative_distance(shown.distance)
    verdict: Verdict
    if cause:
        verdict, step = "differs", lineup.step
        reason = f"In step {step.key[1] + 1}, the ranks' gradient is {away} from one device's: {described(step.arrow)}."
        reason += f" {what_it_does(step)}" + " That is with BatchNorm's statistics shared." * bool(batch_norm)
    elif batch_norm:
        verdict = "same-except-batch-norm"
        reason = f"The gradient is {away} from one device's. With BatchNorm's statistics "
        reason += f"shared, it is the same {reach}."
    else:
        verdict, reason = "same", f"Every optimizer gets one device's gradient {reach}."
    findings = [*filter(None, [cause, batch_norm]), *_still_true(run, cause)]
    stages = _stages(shown.step, cause or batch_norm)
    return OneDevice(
        verdict, reason, run, findings, shown.distance, shown.step.arrow.length, _notes(outcome), None, stages
    )


def _still_true(run: Run, cause: Finding | None) -> list[Finding]:
    """One run cannot tell whether a program makes up for a collective's missing backward. Two can."""
    cut = lines_cut_on_one_rank(parse(run.trace))
    return [
        finding
        for finding in run.findings
        if finding.cause != "gather-cuts-gradient"
        or (_where(finding) in cut and not (cause and _where(cause) == _where(finding)))
    ]


def _where(finding: Finding) -> Where | None:
    return Where(finding.file, finding.line) if finding.file and finding.line else None


def _steps(lineup: Lineup) -> str:
    counts = list(Counter(place for place, _ in lineup.keys).values())
    if len(set(counts)) > 1:
        return f"in {listed(counts, 7)} steps of its optimizers"
    return f"in {counted(counts[0], 'step')}" + f" of each of {len(counts)} optimizers" * (len(counts) > 1)


def _notes(outcome: Outcome) -> list[str]:
    first, one, conditions = outcome.lineup.ranks[0], outcome.lineup.one, outcome.conditions
    key = outcome.lineup.keys[0]
    rates = [(tape.observed.updates[key].settings or [{}])[0].get("lr") for tape in (first, one)]
    is_shared = conditions.shares_batch_norm or "sync batch norm" in first.met
    notes = {
        "Both runs were in float32, with autocast off.": conditions.widens or "autocast" in first.met,
        "Dropout was off in both runs, so that its masks could not be at fault.": conditions.without_dropout,
        "ddpviz shared BatchNorm's statistics with its own code, in SyncBatchNorm's place.": is_shared,
        "One device accumulates more batches, so it was given the ranks' in turn.": outcome.plan.deals,
        f"The learning rate is {rates[0]} on the ranks and {rates[1]} on one device. Only gradients were "
        "compared.": rates[0] != rates[1],
        f"The verdict does not cover {listed(first.observed.idle_optimizers)}, which never stepped. "
        "Raise --max-steps to reach it.": first.observed.idle_optimizers,
    }
    return [note for note, holds in notes.items() if holds]


def _stages(step: Step, cause: Finding | None) -> parting.Stages:
    def place(kind: str, positions: list[int] | None = None) -> Where | None:
        entries = [step.values.entries[at] for at in positions or []] or step.one.of_kind(
            kind, step.last_round
        )
        return entries[-1].where if entries else None

    gaps = {"examples": step.examples, "outputs": step.outputs, "loss": step.loss, "gradients": step.own}
    gaps["average"] = step.received
    parted: Stage | None = STAGE_OF[cause.cause] if cause else None
    if parted == "loss" and step.loss and not step.loss.differs:
        parted = "gradients"
    places = {
        "examples": place("in", step.first_inputs[:1]),
        "outputs": place("out", step.last_outputs),
        "loss": place("term") or place("loss"),
        "gradients": place("loss"),
        "average": place("loss"),
    }
    if cause and parted:
        places[parted] = _where(cause) or places[parted]
    return parting.Stages(
        step=step.key[1] + 1,
        gaps=[gap and parting.Gap(gap.distance, gap.differs) for gap in gaps.values()],
        places=list(places.values()),
        parted=None if parted is None else list(gaps).index(parted),
        cause=cause.summary if cause else "",
        is_fault=bool(cause and cause.severity != "note"),
        rows=step.rows[0],
        whole=step.rows[1],
        losses=[step.loss_of(tape) for tape in (*step.ranks, step.one)] if step.loss else [],
        own=[parting.Arrow(*arrow) for arrow in step.own_arrows],
        received=parting.Arrow(*step.arrow),
        effect=f"{described(step.arrow)}. {what_it_does(step)}" if cause else "",
    )
