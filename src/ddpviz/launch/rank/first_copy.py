"""Finds out whether a script is one rank, or starts its ranks itself.

Its first copy is started alone, as rank 0. The other copies wait until it joins a process group. If it starts
ranks instead, it loses the launcher's variables and carries on, so its first lines have run only once.
"""

import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ddpviz.internals.patching import wrapped
from ddpviz.launch.protocol import is_launcher

_RANK = re.compile(r"RANK$|PROCID$|LOCALID$")
_WORLD_SIZE = re.compile(r"WORLD_SIZE$|TASKS|NPROCS$")


class LaunchersVariables:
    """Notes which of them the script reads, and what each would hold if `python` had started the script."""

    def __init__(self, alone: dict[str, str | None], on_read: Callable[..., None]) -> None:
        self._alone, self._kind = alone, type(os.environ)
        unset_by_script = set(alone)

        class Watched(self._kind):  # type: ignore[name-defined]
            def __getitem__(self, name: str) -> Any:
                if name in unset_by_script and _RANK.search(name):
                    on_read(read_rank=True)
                elif name in unset_by_script and _WORLD_SIZE.search(name):
                    on_read(read_world_size=True)
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                alone.pop(name, None)
                unset_by_script.discard(name)
                super().__setitem__(name, value)

            def setdefault(self, name: str, value: str) -> Any:
                if name in alone and alone[name] is None:
                    alone[name] = value
                return super().setdefault(name, value)

        os.environ.__class__ = Watched

    def keep(self) -> None:
        os.environ.__class__ = self._kind

    def take_away(self) -> None:
        self.keep()
        for name, value in self._alone.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def notice_own_ranks(script: str, before_they_start: Callable[[int], None]) -> None:
    """A child that joins a process group shows it too, but has the launcher's variables by then."""

    def spawn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before_they_start(args[2] if args[2:] else kwargs.get("nprocs", 1))
        return original(*args, **kwargs)

    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        commands = (each for each in (*args, kwargs.get("args")) if isinstance(each, str | list | tuple))
        command = next(commands, "")
        words = command.split() if isinstance(command, str) else [str(word) for word in command]
        if is_launcher(words) or (sys.executable in words and path in map(os.path.abspath, words)):
            before_they_start(0)
        return original(*args, **kwargs)

    path = os.path.abspath(script)
    torch_spawn: Any = sys.modules["torch.multiprocessing.spawn"]
    torch_spawn.start_processes = wrapped(torch_spawn.start_processes, spawn)
    torch.multiprocessing.start_processes = torch_spawn.start_processes
    subprocess.Popen.__init__ = wrapped(subprocess.Popen.__init__, run)  # type: ignore[method-assign]
    os.system = wrapped(os.system, run)


def lightning_wants_other_ranks(error: BaseException | None) -> bool:
    """It takes the ranks that it is given if they are as many as its `devices`. Alone, it starts its own."""
    if not isinstance(error, ValueError):
        return False
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return innermost.name == "validate_settings" and "lightning" in innermost.filename
