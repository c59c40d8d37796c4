"""What stands above and below every picture: how the run ended, what was found, and what the ranks printed."""

import textwrap

from msgspec import Struct

from ddpviz.trace import Diagnosis, Finding, Fix
from ddpviz.trace.messages import parse_inplace_error
from ddpviz.trace.parsed import ParsedTrace
from ddpviz.trace.phrases import printable
from ddpviz.views.scenes import Tone, wrapped

MAX_TEXT = 4000

_ASCII = str.maketrans({"…": "...", "×": "x", "“": '"', "”": '"'})  # not every console can show these
# The label and the headline of a silent fault that is not a wrong gradient.
_NOT_GRADIENTS = {
    "ranks-diverge": ("Ranks diverge", "Ran, but the ranks diverged"),
    "non-finite-weights": ("Weights not finite", "Ran, but weights became NaN or infinite"),
    "collective-mismatch": ("Wrong result", "Ran, but a collective gave a wrong result"),
    "same-batches": ("Same batches", "Ran, but the ranks trained on the same batches"),
    "same-order": ("Same order", "Ran, but every epoch had the same order"),
}
_SEVERITIES: dict[str, tuple[Tone, str]] = {
    "error": ("bad", "Cause"),
    "wrong": ("warn", "Wrong gradients"),
    "note": ("info", "Note"),
}


class ShownFinding(Struct):
    """The parts of a finding that a reader sees."""

    tone: Tone
    label: str
    summary: str
    explanation: str
    remedies: list[Fix]


class Report(Struct):
    tone: Tone
    headline: str
    setup: str
    error: str
    versions: str  # the part of `error` that gives the two version numbers, if it has one
    traceback: str
    ranks: list[int]
    findings: list[ShownFinding]
    limits: list[str]
    outputs: list[str]


def build_report(trace: ParsedTrace, diagnosis: Diagnosis) -> Report:
    failed, numbers = trace.failed, parse_inplace_error(trace.error)
    return Report(
        *_headline(trace, diagnosis),
        setup=trace.setup,
        error=_shorten(": ".join(filter(None, [failed.error_type, failed.error]))) if failed else "",
        versions=numbers.versions if numbers else "",
        traceback=_shorten(failed.traceback or "") if failed else "",
        ranks=[rank.rank for rank in trace.ranks],
        findings=list(map(_shown, diagnosis.findings)),
        limits=diagnosis.limits,
        outputs=[_shorten(rank.output) for rank in trace.ranks],
    )


def _shown(finding: Finding) -> ShownFinding:
    tone, label = _SEVERITIES[finding.severity]
    if finding.severity == "wrong" and finding.cause in _NOT_GRADIENTS:
        label = _NOT_GRADIENTS[finding.cause][0]
    return ShownFinding(tone, label, finding.summary, finding.explanation, finding.remedies)


def _shorten(text: str) -> str:
    # A progress bar redraws its line after a carriage return: keep what was drawn last.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    text = printable("\n".join(lines)).rstrip()
    if len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half} characters left out …]\n{text[-half:]}"


def _headline(trace: ParsedTrace, diagnosis: Diagnosis) -> tuple[Tone, str]:
    findings = diagnosis.findings
    if trace.outcome == "interrupted":
        return "info", "Interrupted"
    if trace.outcome != "ok":
        return "bad", {"error": "Raised an error", "hang": "Hung", "crash": "Crashed"}[trace.outcome]
    backward_raised = any(backward.end.error for rank in trace.ranks for backward in rank.backwards)
    if backward_raised or any(finding.severity == "error" for finding in findings):
        return "bad", "Raised an error, which your code caught"
    if wrong := [finding.cause for finding in findings if finding.severity == "wrong"]:
        _, headline = _NOT_GRADIENTS.get(wrong[0], ("", "Ran, with wrong gradients"))
        return "warn", headline
    if not any(rank.events for rank in trace.ranks):
        return "info", "Ran, but nothing was checked"
    if (trace.world_size > 1 or trace.backend == "no backend") and not diagnosis.saw_ddp:
        return "info", "Ran without DDP, so nothing was checked"
    has_forward = any(rank.saves for rank in trace.ranks)
    if has_forward and not any(rank.backwards or rank.dropped for rank in trace.ranks):
        return "info", "Ran with no backward, so nothing that was saved was checked"
    return "good", "Ran without error"


def report_as_text(report: Report, *picture: str) -> str:
    """Puts a picture's text between how the run ended and what was found."""
    blocks = [f"{report.headline}.\n{report.setup}", report.error]
    blocks += (block.translate(_ASCII) for block in picture)
    blocks += map(_finding_as_text, report.findings)
    if report.limits:
        limits = (wrapped(limit, "  - ") for limit in report.limits)
        blocks.append("\n".join(["What could not be seen:", *limits]))
    blocks += [
        f"Rank {rank} printed:\n{textwrap.indent(output, '  ')}"
        for rank, output in zip(report.ranks, report.outputs, strict=True)
        if output
    ]
    return printable("\n\n".join(filter(None, blocks)))


def _finding_as_text(finding: ShownFinding) -> str:
    lines = [wrapped(f"{finding.label}: {finding.summary}")]
    lines += [line if line.startswith(" ") else wrapped(line) for line in finding.explanation.split("\n")]
    if finding.remedies:
        lines += ["What to do:", *(wrapped(f"{fix.advice} {fix.cost}", "  - ") for fix in finding.remedies)]
    return "\n".join(lines)
