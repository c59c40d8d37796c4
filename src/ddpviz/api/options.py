"""Checks the options that every way of starting ranks shares."""

import numbers
from typing import Any

from ddpviz.launch.protocol import MAX_WORLD_SIZE


class OptionError(ValueError):
    """An argument has a value that it cannot have. The command line names `option` by its flag."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option, self.problem = option, problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def check_options(world_size: Any, buffer_sync: Any, timeout: Any) -> None:
    if not is_count(world_size) or world_size > MAX_WORLD_SIZE:
        raise OptionError(
            "world_size", f"must be a whole number from 1 to {MAX_WORLD_SIZE}, not {world_size!r}."
        )
    if buffer_sync not in (None, "bump", "preserve"):
        raise OptionError("buffer_sync", f'must be "bump", "preserve" or None, not {buffer_sync!r}.')
    if not isinstance(timeout, numbers.Real) or isinstance(timeout, bool) or not float(timeout) > 0:
        raise OptionError("timeout", f"must be a number of seconds above 0, not {timeout!r}.")
