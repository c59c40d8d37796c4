"""Does ahead of time what every rank would do first. It starts no thread, so a fork stays safe."""

import atexit
import gc
import importlib
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from ddpviz.internals import imports
from ddpviz.internals.patching import patched

# DDP and the optimizers import torch._dynamo on first use, which takes as long as torch itself.
_ALWAYS = (
    "torch",
    imports.COMPILER,
    "numpy.random",
    "ddpviz.launch.rank.function",
    "ddpviz.launch.rank.script",
    "ddpviz.emulate.scratch_files",
)
_ON_EVERY_STACK = ("ddpviz.", "torch.nn.", "torch.autograd", "torch.overrides", "contextlib")


def preload(libraries: list[str]) -> None:
    gc.disable()  # a collection during imports finds nothing, and slows them
    if missing := [name for name in (*_ALWAYS, *libraries) if name not in sys.modules]:
        for name in missing:
            _import_quietly(name)
        _fill_caches()
        imports.remove_temporary_folder()
        importlib.invalidate_caches()  # a rank must find files that are written after this
    gc.freeze()  # or a fork's first collection would copy every page that holds an object


def reseed() -> None:
    """New processes draw different numbers, and forks of one fork server would all draw the same."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


@cache
def _import_quietly(name: str) -> None:
    """Import, but leave out torch's own exit handlers: they take longer than a lesson's whole step."""
    with suppress(Exception), patched(atexit, "register", _unless_torchs):  # the run will say what is wrong
        importlib.import_module(name)
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _unless_torchs(register: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
    is_torchs = str(getattr(handler, "__module__", "")).startswith(imports.COMPILER)
    return handler if is_torchs else register(handler, *args, **kwargs)


@cache
def _fill_caches() -> None:
    with suppress(Exception):
        from torch.distributed import BackendConfig

        from ddpviz.internals.buffer_broadcast import installed_buffer_sync
        from ddpviz.record import Recorder
        from ddpviz.record.user_code import owner_of
        from ddpviz.trace.messages import is_peers_fault, parse_inplace_error

        is_peers_fault("")  # these two compile their patterns
        parse_inplace_error("is at version 1; expected version 0")
        for name, module in list(sys.modules.items()):
            if name.startswith(_ON_EVERY_STACK) and (file := vars(module).get("__file__")):
                owner_of(file)
        installed_buffer_sync()
        BackendConfig("gloo")  # type: ignore[arg-type]  # searches every installed package for backends
        with Recorder(lambda messages: None):
            pass
