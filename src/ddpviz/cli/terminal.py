"""What the commands share in writing to a terminal."""

import argparse
import re
from typing import TypeAlias

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class CommandError(Exception):
    """A wrong call. Its message is all that the user is shown, and the exit status is 2."""


def plain(text: str) -> str:
    """Remove colours and escape control characters, so that a terminal shows the text and obeys none of it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))
