"""What `compare` returns for a program, as objects, as text and as JSON."""

import os
import threading
from dataclasses import dataclass, field, fields
from html import escape
from math import isfinite
from pathlib import Path
from textwrap import dedent
from typing import Any, NamedTuple

from ddpviz.api.result import Run
from ddpviz.comparison.blame import how_it_ended
from ddpviz.comparison.rows import Measurements, Row, Verdict
from ddpviz.comparison.table import COLUMNS, Table, what_changes, why
from ddpviz.trace import Finding
from ddpviz.trace.findings import BEYOND_COMPARE
from ddpviz.trace.fixes import COMPARED
from ddpviz.trace.phrases import capitalised, relative_distance

_LISTED = 8


class Edit(NamedTuple):
    """Lines of the user's file, from `line` on, and what should stand in their place."""

    file: str
    line: int
    old: tuple[str, ...]
    new: tuple[str, ...]
    note: str = ""  # where the edit cannot be written out, and `new` is `old`

    def __str__(self) -> str:
        file = os.path.relpath(self.file) if Path(self.file).is_relative_to(Path.cwd()) else self.file
        marks = " " * len(self.old) if self.note else "-" * len(self.old) + "+" * len(self.new)
        lines = dedent("\n".join(self.old if self.note else self.old + self.new)).split("\n")
        body = [f"  {mark} {line}" for mark, line in zip(marks, lines, strict=True)]
        return "\n".join([f"{file}:{self.line}  {self.note}".rstrip(), *body])


class Recommendation(NamedTuple):
    fix: str
    reason: str
    advice: str  # in the words of the framework that made the wrapper
    edits: list[Edit]

    def __str__(self) -> str:
        heading = f"Recommended: {self.fix} ({COMPARED[self.fix]}). It is exact."
        is_written_out = self.edits and not any(edit.note for edit in self.edits)
        advice = [] if is_written_out else [self.advice]
        return "\n\n".join([heading, *advice, *map(str, self.edits), self.reason])


@dataclass(frozen=True, kw_only=True, repr=False)
class ProgramRow(Row):
    recorded: Run | None = field(default=None, compare=False)

    @classmethod
    def failed(cls, run: Run, fix: str = "original", lost: list[str] | None = None) -> "ProgramRow":
        error = "It made no optimizer step." if run.outcome == "ok" else how_it_ended(run.trace)
        return cls(fix=fix, error=error, lost=lost or [], recorded=run)

    @property
    def title(self) -> str:
        return "The program as it is" if self.fix == "original" else super().title

    @property
    def findings(self) -> list[Finding]:
        """Those above a note. A few steps of local SGD look like a fault, which a longer run has ruled out."""
        meant = ("ranks-diverge", "unsynced-gradients") if self.diverges_on_purpose else ()
        findings = self.recorded.findings if self.recorded else []
        return [
            each
            for each in findings
            if each.severity != "note" and each.cause not in (*meant, *BEYOND_COMPARE)
        ]

    def run(self, steps: int = 2, record: bool = True, cancel: threading.Event | None = None) -> Run:
        """The run that was measured. It is not made again, so the arguments change nothing."""
        return self.recorded or super().run(steps, record, cancel)

    def as_json(self) -> dict[str, Any]:
        measured = {each.name: getattr(self, each.name) for each in fields(Measurements)}
        numbers = {name: _json_number(value) for name, value in measured.items()}
        changed = [{"parameter": name, "distance": _json_number(gap)} for name, gap in self.changed]
        return {
            "fix": self.fix,
            "verdict": self.verdict,
            "reason": self.reason,
            **numbers,
            "changed": changed,
        }


@dataclass(frozen=True, repr=False)
class ProgramTable(Table):
    recommendation: Recommendation | None = None
    saved: str | None = None  # the file that holds the reference
    save_error: str | None = None  # why that file could not be written
    columns = tuple(name for name in COLUMNS if name not in ("From one device", "Eval output", "Step"))

    @property
    def recommended(self) -> str | None:
        """The id of the fix to make. None if the program needs none, or if none is exact."""
        return self.recommendation.fix if self.recommendation else None

    @property
    def findings(self) -> list[Finding]:
        return self.original.findings if isinstance(self.original, ProgramRow) else []

    @property
    def needs_fix(self) -> bool:
        return super().needs_fix or bool(self.findings)

    @property
    def headline(self) -> str:
        if self.original.verdict != "exact":
            return super().headline
        if self.findings:
            return "The original runs, and no overwritten value changed its gradient, but it has a fault."
        return f"The original needs none of these fixes: it trains as it would with nothing overwritten, {self.reach}"

    @property
    def conclusion(self) -> str:
        parts = []
        if self.recommendation:
            parts += [f"The cause: {finding.summary}" for finding in self.findings[:1]]
            parts.append(str(self.recommendation))
        elif self.needs_fix:
            parts += [
                "No fix is recommended, as none of these removes the fault and keeps the gradient.",
                *map(str, self.findings),
            ]
        elif any(finding.cause == "buffer-broadcast" for finding in self.original.run().findings):
            parts.append(
                "The buffer broadcast does write over a saved buffer, which raises up to torch 2.11. "
                "To compare the fixes for those releases, add --buffer-sync bump."
            )
        if self.saved:
            parts.append(f"After your edit, check it with --against {self.saved}.")
        elif self.needs_fix and not self.save_error:
            parts.append("To check an edit, compare with --save FILE before it, and --against FILE after it.")
        return "\n\n".join(parts)

    def as_json(self) -> dict[str, Any]:
        chosen = self.recommendation
        return {
            "rows": [row.as_json() for row in self.rows if isinstance(row, ProgramRow)],
            "recommended": self.recommended,
            "reason": chosen and chosen.reason,
            "advice": chosen and chosen.advice,
            "edits": [edit._asdict() for edit in chosen.edits] if chosen else [],
            "needs_fix": self.needs_fix,
            "headline": self.headline,
            "findings": list(map(_finding_as_json, self.findings)),
            "saved": self.saved,
            "setup": self.setup,
        }


@dataclass(frozen=True, repr=False)
class Proof:
    """The verdict on an edited program, against the training that was saved before the edit."""

    row: ProgramRow
    against: str
    ran_on: str
    steps: int
    reach: str  # how far the verdict holds, as the end of a sentence
    notes: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        return self.row.verdict

    @property
    def lost(self) -> list[str]:
        """The parameters that had a gradient before the edit, and get none now."""
        return self.row.lost

    @property
    def headline(self) -> str:
        row = self.row
        if row.verdict == "exact":
            return f"The edited program trains as the one in {self.against}, {self.reach}"
        if row.verdict == "fails":
            return f"The edited program does not run. {why(row)}"
        if row.verdict == "changes-training":
            return f"The edited program runs, but it trains differently from {self.against}: {what_changes(row)}."
        if not row.weights_agree:
            return "The edited program runs, but its ranks' weights diverge: each trains a model of its own."
        return f"The edited program runs, but its gradient is {relative_distance(row.gradient_error)} off."

    @property
    def setup(self) -> str:
        return self.ran_on

    def __repr__(self) -> str:
        row, parts = self.row, [f"{self.verdict}: {self.headline}"]
        if row.lost:
            parts.append(_listed("These parameters lost their gradient:", row.lost))
        if row.changed and row.verdict == "changes-training":
            changes = [f"{name}: {relative_distance(gap)}" for name, gap in row.changed]
            parts.append(_listed("These still get a gradient, but it differs by:", changes))
        if row.verdict == "changes-training":
            others = [clause for clause in row.differences if clause != what_changes(row)]
            parts += [f"{capitalised(clause)}." for clause in others]
        if row.verdict == "exact" and row.buffers_agree is False:
            parts.append("Each rank now has buffers of its own.")
        return "\n\n".join([*parts, *map(str, row.findings), *self.notes, self.setup])

    def _repr_html_(self) -> str:
        style = "white-space:pre-wrap"
        return f'<pre class="tex2jax_ignore mathjax_ignore" style="{style}">{escape(repr(self))}</pre>'

    def as_json(self) -> dict[str, Any]:
        measured = {
            name: value for name, value in self.row.as_json().items() if name not in ("fix", "reason")
        }
        return measured | {
            "headline": self.headline,
            "findings": list(map(_finding_as_json, self.row.findings)),
            "notes": self.notes,
            "setup": self.setup,
        }


def _listed(heading: str, items: list[str]) -> str:
    more = [f"and {len(items) - _LISTED} more; --json lists them all"] if len(items) > _LISTED + 1 else []
    return "\n  ".join([heading, *(items[:_LISTED] if more else items), *more])


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in ("cause", "severity", "file", "line", "summary")}


def _json_number(value: Any) -> Any:
    """JSON has no infinity."""
    return None if isinstance(value, float) and not isfinite(value) else value
