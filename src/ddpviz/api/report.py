"""The report on a run, as text, as JSON and as an exit status."""

import json
from typing import Protocol

import msgspec

from ddpviz.api.failure import describe_failure
from ddpviz.diagnose.coverage import why_no_ddp
from ddpviz.trace import Diagnosis, Trace
from ddpviz.trace.phrases import counted, listed, named_ranks


class Diagnosed(Protocol):
    """What a report needs of a `Run`."""

    @property
    def trace(self) -> Trace: ...

    @property
    def diagnosis(self) -> Diagnosis: ...


def has_fault(run: Diagnosed) -> bool:
    return any(finding.severity != "note" for finding in run.diagnosis.findings)


def exit_status(run: Diagnosed) -> int:
    if not run.diagnosis.is_result:
        return 2
    if has_fault(run):
        return 1
    # Someone who asks for one rank may well be after a fault that needs no DDP.
    expects_ddp = run.trace.world_size > 1 or run.trace.backend == "no backend"
    return 0 if run.trace.outcome == "ok" and (run.diagnosis.saw_ddp or not expects_ddp) else 2


def require_health(run: Diagnosed) -> None:
    if run.trace.outcome != "ok" or has_fault(run) or not run.diagnosis.saw_ddp:
        failure = [] if run.diagnosis.is_result else [describe_failure(run.trace)]
        raise AssertionError("\n\n".join(["The run is not known to be healthy.", as_text(run), *failure]))


def as_json(run: Diagnosed) -> str:
    findings = msgspec.to_builtins(run.diagnosis.findings)
    for finding in findings:
        del finding["focus"]  # indexes into a trace that is not here
    checked = run.diagnosis.checked
    report = {
        "outcome": run.trace.outcome,
        "error": run.trace.error,
        "findings": findings,
        "saw_ddp": run.diagnosis.saw_ddp,
        "checked": {"models": checked.models, "steps": checked.steps, "ranks": checked.ranks},
        "limits": run.diagnosis.limits,
    }
    return json.dumps(report, indent=2)


def as_text(run: Diagnosed) -> str:
    parts = [run.trace.setup, *map(str, run.diagnosis.findings)]
    if run.trace.outcome in ("ok", "interrupted"):
        parts.append(_coverage(run))
    elif run.diagnosis.is_result and not any(
        finding.severity == "error" for finding in run.diagnosis.findings
    ):
        parts.append(f"Rank {run.trace.first_failed} failed: {run.trace.error}")
    return "\n\n".join([*parts, *run.diagnosis.limits])


def _coverage(run: Diagnosed) -> str:
    """Say what was checked, and what was not."""
    checked, statuses = run.diagnosis.checked, {rank.status for rank in run.trace.ranks}
    end = "was stopped at --max-steps" if "stopped" in statuses else "ran to its end"
    end = "was interrupted" if run.trace.outcome == "interrupted" else end
    if not run.diagnosis.saw_ddp:
        what = "DDP's part" if run.diagnosis.findings else "Nothing"
        verb = "was not checked" if run.diagnosis.findings else "was checked"
        reason = why_no_ddp(run.trace)
        return f"{what} {verb}: no DDP wrapper took part in a forward. The script {end}. {reason}"
    steps = counted(checked.steps, "optimizer step")
    if len({count for _, count in checked.optimizers}) > 1:
        steps = listed([f"{counted(count, 'step')} of {name}" for name, count in checked.optimizers], 5)
    elif len(checked.optimizers) > 1:
        steps = f"{counted(checked.steps, 'step')} of each of {len(checked.optimizers)} optimizers"
    models = listed(checked.models, 7)
    lines = [
        ("" if run.diagnosis.findings else "Nothing was found. ")
        + f"The script {end}, after {steps}, with {models} under DDP on {named_ranks(checked.ranks)}."
    ]
    if not checked.backwards:
        return f"{lines[0]}\nNo backward ran, so no gradient was checked."
    if not has_fault(run):
        weights = f" {counted(checked.compared, 'parameter')} stayed equal on all ranks." * bool(
            checked.compared
        )
        lines.append(
            "It was checked for writes to tensors that backward needed, for missing gradients, "
            f"and for weights that become NaN.{weights}"
        )
        lines.append("Code that did not run was not checked.")
        if len(checked.ranks) > 1:
            lines.append("To check whether one device would get these gradients, use `ddpviz one-device`.")
    return "\n".join(lines)
