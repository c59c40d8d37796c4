"""Runs a lesson in a fresh kernel, finds its exercises, and hands its outputs to the book."""

import ast
import os
import re
import sys
from pathlib import Path

BOOK_CACHE = Path(__file__).parents[2] / "book/_build/.jupyter_cache"  # where Jupyter Book looks
SOLUTION = re.compile(r"<summary>Solution</summary>.*?```python\n(.*?)```", re.S)


def exercises(notebook):
    """Each exercise's cell, with the prose between it and the next code."""
    for position, cell in enumerate(notebook.cells):
        if "exercise" in cell.metadata.get("tags", []):
            yield cell, notebook.cells[position + 1].source


def solutions(notebook):
    """A cell for each exercise that holds its solution, and then checks it."""
    from nbformat.v4 import new_code_cell

    return [
        new_code_cell(f"{SOLUTION.search(after)[1]}\n{ast.unparse(ast.parse(cell.source).body[-1])}")
        for cell, after in exercises(notebook)
    ]


def execute(notebook, folder, monkeypatch):
    from nbclient import NotebookClient

    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    # A time in a cell's metadata would keep the book from recognising the cell.
    client = NotebookClient(
        notebook, timeout=600, record_timing=False, resources={"metadata": {"path": folder}}
    )
    client.execute()


def keep_for_book(notebook, path):
    """The book's build then takes the lesson's outputs from this run, and does not run it again."""
    import jupytext
    from filelock import FileLock
    from jupyter_cache import get_cache
    from jupyter_cache.base import CacheBundleIn

    BOOK_CACHE.parent.mkdir(exist_ok=True)
    with FileLock(f"{BOOK_CACHE}.lock"):  # two workers may both find that there is no cache yet
        cache = get_cache(BOOK_CACHE)
        kept = cache.cache_notebook_bundle(CacheBundleIn(notebook, str(path)), overwrite=True)
        assert cache.match_cache_notebook(jupytext.read(path)).pk == kept.pk


def reply(cell):
    return cell.outputs[-1].data["text/plain"]
