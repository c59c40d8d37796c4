"""A comparison in the explorer's terms: each fix's numbers, and what they mean in a sentence or two."""

from typing import Any

from ddpviz.comparison.rows import Row
from ddpviz.comparison.table import COLUMNS, Table, cells, what_changes, why
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.trace.fixes import other_name_for


def describe(table: Table, about: str = "", data: str = "") -> dict[str, Any]:
    return {
        "about": about,
        "headline": table.headline,
        "needsFix": table.needs_fix,
        "setup": f"{table.setup} {data}".strip(),
        "columns": COLUMNS,
        "rows": [_describe(row) for row in table],
    }


def _describe(row: Row) -> dict[str, Any]:
    return {
        "fix": row.fix,
        "title": row.title,
        "verdict": row.verdict,
        "meaning": _meaning(row),
        "catch": _catch(row),
        "cells": cells(row),
        "diff": row.diff.splitlines(),
        "helpers": row.helpers,
        "otherName": other_name_for(row.diff),
    }


def _eval_changes(row: Row) -> bool:
    return (row.eval_distance or 0) > TOLERANCE


def _catch(row: Row) -> str:
    """What an exact fix changes all the same."""
    if row.verdict != "exact":
        return ""
    return "eval changes" if _eval_changes(row) else "" if row.buffers_agree else "buffers differ"


def _meaning(row: Row) -> str:
    if not row.runs:
        return why(row)
    gradient_error, distance, *_ = cells(row)
    if row.verdict == "wrong":
        faults = [
            (row.gradient_error or 0) > TOLERANCE and f"the gradient is {gradient_error} off",
            not row.weights_agree and "the ranks end with different weights",
        ]
        return f"Nothing raises, but {' and '.join(fault for fault in faults if fault)}."
    if row.verdict == "changes-training" and not (row.lost or row.changed):
        return f"The ranks train together, on the original's gradient, but {what_changes(row)}."
    if row.verdict == "changes-training":
        return f"The ranks train together, on a gradient that is {distance} away from the original's."
    sentences = [
        "The ranks train together, on the original's gradient.",
        not row.buffers_agree and "Each rank has buffers of its own.",
        _eval_changes(row) and "In eval mode the model gives other outputs.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)
