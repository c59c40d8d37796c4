"""What the commands share in writing to a terminal."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ddpviz.trace import files

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class CommandError(Exception):
    """A wrong call. Its message is all that the user is shown, and the exit status is 2."""


def plain(text: str) -> str:
    """Remove colours and escape control characters, so that a terminal shows the text and obeys none of it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))


@contextmanager
def showing_runs() -> Iterator[Callable[[str], None]]:
    """A terminal shows one line, which is gone at the end. A file gets a line for each run."""
    is_terminal = sys.stderr.isatty()

    def show(run: str) -> None:
        print(f"\r{run:<79.79}\r" if is_terminal else f"{run}\n", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if is_terminal:
            show("")


def check_page(page: Path) -> None:
    """Refuse a wrong --html now, because the run may be long."""
    if page.suffix in (".py", ".ipynb"):  # most likely --html has taken the script for its FILE
        raise CommandError(f"--html would overwrite {page}. Name the page to write, such as timeline.html.")
    try:
        files.check_can_write(page, files.PAGE)
    except OSError as error:
        raise CommandError(str(error)) from None
