"""Runs a function when a module is imported, without importing it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddpviz.internals.patching import wrapped

Load = Callable[[ModuleType], None]


class _Finder:
    def __init__(self, hooks: Mapping[str, Callable[[Load, ModuleType], None]]) -> None:
        self._hooks = dict(hooks)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:  # libraries also search for a module that they never import
            spec.loader.exec_module = wrapped(spec.loader.exec_module, self._load)
        return spec  # type: ignore[no-any-return]

    def _load(self, load: Load, module: ModuleType) -> None:
        hook = self._hooks.pop(module.__name__, None)
        return hook(load, module) if hook else load(module)


def around_import(hooks: Mapping[str, Callable[[Load, ModuleType], None]]) -> None:
    """Each hook is called once, as `hook(load, module)`, and must call `load(module)`."""
    sys.meta_path.insert(0, _Finder(hooks))


def after_import(hooks: Mapping[str, Load]) -> None:
    """The hook of a module that is already imported is called now."""

    def load_then_hook(load: Load, module: ModuleType) -> None:
        name = module.__name__
        load(module)
        hooks[name](sys.modules[name])

    around_import({name: load_then_hook for name in hooks if name not in sys.modules})
    for name in hooks.keys() & sys.modules.keys():
        hooks[name](sys.modules[name])
