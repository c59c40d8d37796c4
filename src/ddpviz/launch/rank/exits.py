"""Notices each way in which a Python process of a program can end."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from ddpviz.internals.patching import wrapped

# Called with the exception, or with None, perhaps more than once.
listeners: list[Callable[[BaseException | None], None]] = []


def notice_exit_of_python() -> None:
    exits: list[SystemExit] = []

    def exit(original: Callable[..., Any], *args: Any) -> None:
        try:
            original(*args)
        except SystemExit as leaving:
            exits[:] = [leaving]
            raise

    def uncaught(original: Callable[..., Any], kind: Any, error: BaseException, stack: Any) -> None:
        _end(error)
        original(kind, error, stack)

    def at_exit() -> None:
        # An exit that the program caught has not come as far as the outermost frame.
        left = [each for each in exits if each.__traceback__ and not each.__traceback__.tb_frame.f_back]
        _end(getattr(sys, "last_value", None) or next(iter(left), None))
        if listeners:
            time.sleep(0.02)  # a thread of Gloo's that needs the interpreter once it has shut down aborts

    sys.exit = wrapped(sys.exit, exit)
    sys.excepthook = wrapped(sys.excepthook, uncaught)
    atexit.register(at_exit)


def notice_exits_of_forks() -> None:
    """A child of multiprocessing's, and one that calls os._exit, end with no exit handler or excepthook."""

    def run(original: Callable[[], None]) -> None:
        try:
            original()
        except BaseException as error:
            _end(error)
            raise
        _end(None)

    def bootstrap(original: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
        process.run = wrapped(process.run, run)
        return original(process, *args, **kwargs)

    def exit_at_once(original: Callable[[int], None], status: int) -> None:
        _end(SystemExit(status))
        original(status)

    BaseProcess._bootstrap = wrapped(BaseProcess._bootstrap, bootstrap)  # type: ignore[attr-defined]
    os._exit = wrapped(os._exit, exit_at_once)


def _end(error: BaseException | None) -> None:
    for listener in listeners:
        listener(error)
