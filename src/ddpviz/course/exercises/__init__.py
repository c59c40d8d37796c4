"""Checkers for the lessons' exercises. Each runs the learner's code, and says what is wrong and why."""

import pkgutil
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import get_close_matches
from html import escape
from importlib import import_module
from typing import Any, TypeVar

from ddpviz.api.notebook import brief_errors
from ddpviz.api.result import Run
from ddpviz.record.user_code import owner_of

Checker = TypeVar("Checker", bound=Callable[..., "str | Reply"])

# Learners keep edited lessons, so an exercise's name is public.
_CHECKERS: dict[str, Callable[..., "str | Reply"]] = {}


class NotYet(Exception):
    """Raised by a checker, with what is wrong and why, and the run that showed it."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


@dataclass(frozen=True)
class Reply:
    """A checker's verdict. In a cell, it comes with the picture of the attempt."""

    passed: bool
    message: str
    run: Run | None = field(default=None, compare=False)
    picture: str | None = None  # shown at once; with none, the one that fits is a click away

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{self._verdict} {self.message}"

    @property
    def _verdict(self) -> str:
        return "Correct." if self.passed else "Not yet."

    def _repr_html_(self) -> str:
        mark, colour = ("✓", "#2e8540") if self.passed else ("✗", "#c77700")
        pieces = escape(self.message).split("`")
        text = "".join(f"<code>{piece}</code>" if odd % 2 else piece for odd, piece in enumerate(pieces))
        return (
            f'<div role="status" style="border-left:4px solid {colour};padding:.4em .8em;white-space:pre-wrap;'
            f'overflow-wrap:anywhere"><strong>{mark} {self._verdict}</strong> {text}</div>{self._attempt()}'
        )

    def _attempt(self) -> str:
        if self.run is None:
            return ""
        return (
            f'<details{" open" if self.picture else ""}><summary style="cursor:pointer;padding:.4em 0">'
            f"The picture of your attempt</summary>{self.run.picture(self.picture).html()}</details>"
        )


def exercise(name: str) -> Callable[[Checker], Checker]:
    """Register a checker. It returns why the answer is right, or a whole Reply, or raises NotYet."""

    def register(checker: Checker) -> Checker:
        _CHECKERS[name] = checker
        return checker

    return register


def check(name: str, *answer: Any, **named: Any) -> Reply:
    """Check an answer to the named exercise. A wrong one gets a reply, never an exception.

    The reply has `passed` and `message`. Where the answer ran on ranks and missed, `run` is that attempt.
    """
    for module in pkgutil.iter_modules(__path__):
        if name not in _CHECKERS:
            import_module(f"{__name__}.{module.name}")
    if name not in _CHECKERS:
        close = get_close_matches(str(name), _CHECKERS, n=1)
        raise ValueError(
            f"There is no exercise {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")
        )
    if any(part is ... for part in (*answer, *named.values())):
        return Reply(False, "Replace each `...` with your answer.")
    try:
        with brief_errors():
            reply = _CHECKERS[name](*answer, **named)
        return reply if isinstance(reply, Reply) else Reply(True, reply)
    except NotYet as reason:
        return Reply(False, str(reason), reason.run)
    except Exception as error:
        raised = f"Checking it raised {traceback.format_exception_only(error)[-1].strip()}"
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line for frame in frames if frame.line and owner_of(frame.filename) == "user"]
        return Reply(False, f"{raised}\nSee `{lines[-1]}`." if lines else raised)
