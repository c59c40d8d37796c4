"""What a lesson costs the book's build."""

import os
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from common import ROOT, Result, lesson_under_torchrun, timed


def _execute(page: Path) -> float:
    import jupytext
    from nbclient import NotebookClient

    client = NotebookClient(jupytext.read(page), resources={"metadata": {"path": page.parent}})
    with patch.dict(os.environ, DDPVIZ_BOOK_BUILD="1"):
        return timed(client.execute)


def lesson() -> Iterator[Result]:
    baseline = lesson_under_torchrun()
    for what, page, launches in (
        ("Lesson 6 in the book's build", ROOT / "notebooks" / "06_choosing_a_fix.py", 8),
        ("Its full table, the page “Every fix, measured”", ROOT / "book" / "every-fix.md", 12),
    ):
        ours = _execute(page)
        measured = f"{ours:.0f} s; torchrun {baseline:.1f} s: {ours / baseline:.1f}×"
        yield Result(what, measured, f"{launches}×", ours <= launches * baseline)
