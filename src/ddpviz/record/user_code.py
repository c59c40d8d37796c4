"""Finds the line of the user's own code that is running."""

import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

from ddpviz.trace.events import StackFrame, Where

MAX_FRAMES = 32

_PACKAGE = Path(__file__).resolve().parents[1]
_CASES = _PACKAGE / "course" / "cases"  # the five cases count as the user's code
_INTERNAL = (_PACKAGE, Path(torch.__file__).resolve().parent)
_PYTHON = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts")]


def user_line() -> Where | None:
    """The innermost frame in the user's files; if there is none, in an installed package."""
    frame = sys._getframe(2)
    fallback = None
    while True:
        owner = owner_of(frame.f_code.co_filename)
        if owner == "user":
            return Where(frame.f_code.co_filename, frame.f_lineno or 0)
        if owner == "library" and fallback is None:
            fallback = frame
        if (outer := frame.f_back) is None:
            return fallback and Where(fallback.f_code.co_filename, fallback.f_lineno or 0)
        frame = outer


def user_stack(is_inside: Callable[[object], bool] | None = None) -> Where | None:
    """Like `user_line`, with all of the user's frames. It stops at a method whose `self` passes `is_inside`."""
    frames: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if owner_of(frame.f_code.co_filename) == "user":
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            if is_inside and is_inside(frame.f_locals.get("self")):
                frames.clear()
        frame = frame.f_back
    return _with_stack(tuple(frames)) if frames else user_line()


@lru_cache(4096)
def _with_stack(frames: tuple[tuple[str, int, str], ...]) -> Where:
    shown = frames if len(frames) <= MAX_FRAMES else frames[: MAX_FRAMES // 2] + frames[-MAX_FRAMES // 2 :]
    return Where(*frames[0][:2], tuple(StackFrame(*frame) for frame in reversed(shown)))


def calling_libraries() -> list[str]:
    """The modules of installed packages on the stack, innermost first. Empty if the user's code is the caller."""
    names: list[str] = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        owner = owner_of(frame.f_code.co_filename)
        if owner == "user" and not names:
            break
        if owner == "library":
            names.append(frame.f_globals.get("__name__", ""))
    return list(dict.fromkeys(names))


def is_users(module: torch.nn.Module) -> bool:
    """Whether the user wrote a module's forward, and so can edit it."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and owner_of(code.co_filename) == "user"


@cache
def owner_of(file: str) -> Literal["user", "library", "internal"]:
    """Whose code a file holds. "internal" means ddpviz, torch, or Python itself."""
    if file.startswith("<"):
        is_generated = file.startswith(("<frozen", "<eval_with_key")) or not linecache.getlines(file)
        return "internal" if is_generated else "user"
    path = Path(os.path.realpath(file))
    if path.is_relative_to(_CASES):
        return "user"
    if any(path.is_relative_to(folder) for folder in _INTERNAL):
        return "internal"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "internal" if any(path.is_relative_to(folder) for folder in _PYTHON) else "user"
