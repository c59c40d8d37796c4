"""A finished comparison, as text and as HTML."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from math import isinf
from typing import ClassVar

from ddpviz.comparison.rows import Row
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.trace.messages import parse_inplace_error
from ddpviz.trace.phrases import capitalised, relative_distance

COLUMNS = (
    "Gradient error",
    "From original",
    "From one device",
    "Weights",
    "Buffers",
    "Eval output",
    "Collectives",
    "Sent",
    "Step",
)
_MARKS = {"exact": "✓", "changes-training": "≈", "wrong": "‼", "fails": "✗", "not-applicable": "–"}
_TINTS = {"exact": "#2da44e30", "changes-training": "#4c8dff30", "wrong": "#d4a72c48", "fails": "#e5534b30"}


@dataclass(frozen=True, repr=False)
class Table:
    case: str
    rows: list[Row]
    original: Row  # measured even where it is not among the rows
    ran_on: str
    emulated: bool
    steps: int
    notes: tuple[str, ...] = ()
    reach: str = ""  # how far its verdicts hold, as the end of a sentence
    columns: ClassVar[tuple[str, ...]] = COLUMNS

    def __getitem__(self, fix: str) -> Row:
        for row in self.rows:
            if row.fix == fix:
                return row
        raise KeyError(f"This table has no fix {fix!r}. It has: {', '.join(row.fix for row in self.rows)}.")

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def needs_fix(self) -> bool:
        return self.original.verdict != "exact"

    @property
    def headline(self) -> str:
        original = self.original
        if not self.needs_fix:
            return f"The original needs no fix here: it runs, and its gradient is right {self.reach}"
        if not original.runs:
            return f"The original fails. {why(original)}"
        if isinf(original.gradient_error or 0):
            return "The original runs, but its gradient is NaN or infinite."
        if original.weights_agree:
            return f"The original runs, but its gradient is {relative_distance(original.gradient_error)} off."
        return "The original runs, but the ranks' weights diverge."

    @property
    def setup(self) -> str:
        """What ran, with every emulation named."""
        measured = [f"Compared {self.reach}"] if self.reach and self.needs_fix else []
        return " ".join([*measured, *self.notes, self.ran_on])

    @property
    def conclusion(self) -> str:
        """What to do, where the table can say."""
        return ""

    def _cells(self, row: Row) -> list[str]:
        return [text for name, text in zip(COLUMNS, cells(row), strict=False) if name in self.columns]

    def __repr__(self) -> str:
        header = ["Fix", "Verdict", *self.columns]
        lines = [header, *([row.fix, row.verdict, *self._cells(row)] for row in self.rows)]
        widths = [max(len(line[at]) for line in lines if at < len(line)) for at in range(len(header))]
        texts = ["  ".join(map(str.ljust, line, widths)) for line in lines]
        notes = ["", *(f"  {_remark(row) if row.runs else why(row)}" for row in self.rows)]
        body = [(text + note).rstrip() for text, note in zip(texts, notes, strict=True)]
        return "\n\n".join(filter(None, [self.headline, self.conclusion, "\n".join(body), self.setup]))

    def _repr_html_(self) -> str:
        def cell(text: str, style: str = "", tag: str = "td", extra: str = "") -> str:
            return f'<{tag}{extra} style="text-align:left;padding:.25em .5em;{style}">{text}</{tag}>'

        def line(row: Row) -> str:
            name = (
                f"{escape(row.title)}<br><small><code>{escape(row.fix)}</code> {escape(_remark(row))}</small>"
            )
            tint = f"white-space:nowrap;background:{_TINTS.get(row.verdict, 'none')}"
            numbers = [cell(escape(text), "white-space:nowrap") for text in self._cells(row)]
            return "".join(
                [
                    '<tr style="border-top:1px solid #8884">',
                    cell(name, "font-weight:normal;min-width:13em", "th", ' scope="row"'),
                    cell(f"{_MARKS[row.verdict]} {row.verdict}", tint),
                    *(numbers or [cell(escape(why(row)), extra=f' colspan="{len(self.columns)}"')]),
                    "</tr>",
                ]
            )

        conclusion = f'<pre style="white-space:pre-wrap">{escape(self.conclusion)}</pre>'
        header = "".join(
            cell(name, tag="th", extra=' scope="col"') for name in ("Fix", "Verdict", *self.columns)
        )
        return (
            f'<div class="ddpviz-table tex2jax_ignore mathjax_ignore"><p><b>{escape(self.headline)}</b></p>'
            f"{conclusion if self.conclusion else ''}"
            '<div style="overflow-x:auto" tabindex="0" role="group" aria-label="Fixes compared">'
            '<table style="border-collapse:collapse;table-layout:auto;margin:0;font-size:.85em">'
            f"<thead><tr>{header}</tr></thead><tbody>{''.join(map(line, self.rows))}</tbody></table></div>"
            f"<p><small>{escape(self.setup)}</small></p></div>"
        )


def cells(row: Row) -> list[str]:
    """The text under each of COLUMNS; none for a fix that did not run."""
    if not row.runs:
        return []
    size, is_same = row.bytes or 0, row.eval_distance is not None and row.eval_distance <= TOLERANCE
    sent = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
    return [
        relative_distance(row.gradient_error),
        relative_distance(row.distance),
        relative_distance(row.one_device_distance),
        "agree" if row.weights_agree else "differ",
        {True: "agree", False: "differ", None: "n/a"}[row.buffers_agree],
        "same" if is_same else relative_distance(row.eval_distance),
        *(["n/a", "n/a"] if row.collectives is None else [str(row.collectives), sent]),
        f"{1000 * (row.step_seconds or 0):.0f} ms",
    ]


def why(row: Row) -> str:
    """The reason or the error, cut down to a line."""
    if row.reason is not None:
        return row.reason
    error = row.error or ""
    if numbers := parse_inplace_error(error):
        return f"In-place error: a tensor of shape {numbers.shape} {numbers.versions}."
    first = error.removeprefix("RuntimeError: ").split("\n")[0]
    return first if len(first) <= 140 else first[:140].rsplit(". ", 1)[0] + "…"


def what_changes(row: Row) -> str:
    """For a row that changes training: the difference that says most, as a clause."""
    if row.lost or row.changed:
        is_one_part = row.changed and row.distance == row.changed[0].distance
        whose = f"the gradient of {row.changed[0].parameter}" if is_one_part else "its gradient"
        return f"{whose} is {relative_distance(row.distance)} away"
    return next(iter(row.differences), f"its gradient is {relative_distance(row.distance)} away")


def _remark(row: Row) -> str:
    """What the columns cannot show."""
    is_unseen = row.verdict == "changes-training" and not (row.lost or row.changed)
    return f"{capitalised(what_changes(row))}." if is_unseen else ""
