"""A progress bar for a notebook cell that is still running."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape

Progress = Callable[[int, int, str], object]  # done, total, and what it is about


def is_book_build() -> bool:
    """Whether the page being made will have no kernel behind it. The book's settings say so."""
    return os.environ.get("DDPVIZ_BOOK_BUILD") == "1"


@contextmanager
def progress_in_cell() -> Iterator[Progress]:
    """It leaves nothing behind, and does nothing outside a kernel's own thread."""
    ipython = sys.modules.get("IPython")
    is_in_cell = ipython and hasattr(ipython.get_ipython(), "kernel")
    if (
        not ipython
        or not is_in_cell
        or is_book_build()
        or threading.current_thread() != threading.main_thread()
    ):
        yield lambda done, total, running: None
        return
    handle = ipython.display.display({"text/html": ""}, raw=True, display_id=True)

    def progress(done: int, total: int, running: str) -> None:
        bar = f'<label><progress value="{done}" max="{total}"></progress> {escape(running)}</label>'
        handle.update({"text/html": bar}, raw=True)

    try:
        yield progress
    finally:
        handle.update({"text/html": ""}, raw=True)
