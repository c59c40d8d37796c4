"""Changes one argument in each call of a library's function, from when the library is imported."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from ddpviz.emulate.imports import after_import
from ddpviz.internals.patching import wrapped


class Argument(NamedTuple):
    function: str  # as "module:name" or "module:Class.method"
    position: int | None  # `self` is at 0; None where it is only ever given by keyword
    keyword: str


# It is given the argument, or None if that was left out, and then all the arguments of the call.
Change = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def change_arguments(changes: Iterable[tuple[Argument, Change]]) -> None:
    by_module = defaultdict(list)
    for argument, change in changes:
        by_module[argument.function.partition(":")[0]].append((argument, change))
    after_import({name: partial(_wrap_functions, own) for name, own in by_module.items()})


def given(args: tuple[Any, ...], kwargs: dict[str, Any], position: int | None, keyword: str) -> Any:
    return args[position] if position is not None and position < len(args) else kwargs.get(keyword)


def _wrap_functions(changes: list[tuple[Argument, Change]], module: ModuleType) -> None:
    for argument, change in changes:
        *owners, name = argument.function.partition(":")[2].split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        if hasattr(owner, name):  # not every release has each one
            stand_in: Any = wrapped(getattr(owner, name), partial(_call, argument, change))
            is_static = isinstance(vars(owner).get(name), staticmethod)
            setattr(owner, name, staticmethod(stand_in) if is_static else stand_in)


def _call(argument: Argument, change: Change, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _, position, keyword = argument
    old = given(args, kwargs, position, keyword)
    if (new := change(old, args, kwargs)) is old:
        return call(*args, **kwargs)
    if position is not None and position < len(args):
        return call(*args[:position], new, *args[position + 1 :], **kwargs)
    return call(*args, **kwargs | {keyword: new})
