"""Tracebacks as the user would see them without ddpviz in between."""

import os
import time
import traceback
from pathlib import Path
from types import FrameType

from ddpviz.launch.protocol import Ending, Stack

_PACKAGE = Path(__file__).parents[2]
_FOLDERS = ("launch", "record", "emulate", "internals", "comparison/one_device")
_MACHINERY = tuple(f"{_PACKAGE / name}{os.sep}" for name in _FOLDERS)
_ENTRY = str(Path(__file__).with_name("main.py"))
_WAITS = tuple(os.path.join("torch", *part) for part in (["distributed"], ["nn", "parallel"], ["autograd"]))


def _trimmed(frames: traceback.StackSummary) -> traceback.StackSummary:
    kept: list[traceback.FrameSummary] = []
    for previous, frame in zip([None, *frames], frames, strict=False):
        if not frame.filename.startswith((*_MACHINERY, "<frozen runpy>")):
            kept.append(frame)
        elif previous and previous.name == "handle_torch_function" and kept and kept[-1] is previous:
            del kept[-2:]  # torch's detour into the recorder, which then calls the same function again
    return traceback.StackSummary.from_list(kept)


def format_error(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        link = pending.pop()
        link.stack = _trimmed(link.stack)
        pending += filter(None, (link.__cause__, link.__context__))
    return "".join(report.format())


def failure(error: BaseException) -> Ending:
    failed_at = time.time()
    # mp.spawn, Hydra and others catch an exception, put it aside or print it, and call sys.exit(1).
    if isinstance(error, SystemExit) and error.code == 1 and isinstance(error.__context__, Exception):
        error = error.__context__
    try:
        message = str(error)
    except Exception:
        message = object.__repr__(error)
    if isinstance(error, SystemExit):
        message = f"It called sys.exit({error.code!r})."
    return Ending("error", None, message, type(error).__name__, format_error(error), failed_at)


def current_stack(frame: FrameType) -> Stack:
    frames = traceback.extract_stack(frame)
    # Unlike a traceback, a stack reaches up to the line that started the process.
    entry = next((index for index, each in enumerate(frames) if each.filename == _ENTRY), 0)
    shown = _trimmed(traceback.StackSummary.from_list(frames[entry:]))
    waiting = bool(shown) and any(folder in shown[-1].filename for folder in _WAITS)
    return Stack("".join(["It stood here (most recent call last):\n", *shown.format()]), waiting)
