"""Inside a trial: makes a program that starts several ranks start one, however it starts them."""

import os
import re
import sys
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist

from ddpviz.comparison.one_device.tape import Tape
from ddpviz.emulate.imports import after_import
from ddpviz.internals.patching import patched, wrapped

TOLD_OF_MORE = "a world size of its own"
_COUNTS_RANKS = re.compile("world|gpus|procs|processes|ranks|devices|replicas|^size$", re.I)
_LIGHTNING = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def run_alone(tape: Tape, cleanup: ExitStack) -> None:
    """A launcher's other processes end here, and the first is told that it is the only one."""
    if any(os.environ.get(name, "0") not in ("", "0", "-1") for name in ("RANK", "LOCAL_RANK")):
        raise SystemExit
    _tell_of_one_rank()

    def init_process_group(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        call = signature(original).bind(*args, **kwargs)
        rank, size = (call.arguments.get(name, -1) for name in ("rank", "world_size"))
        if (rank if rank != -1 else int(os.environ.get("RANK") or 0)) != 0:
            raise SystemExit
        if (size if size != -1 else int(os.environ.get("WORLD_SIZE") or 1)) > 1:
            tape.met.add(TOLD_OF_MORE)
            call.arguments["world_size"] = 1
            _tell_of_one_rank()
        original(*call.args, **call.kwargs)

    cleanup.enter_context(patched(dist, "init_process_group", init_process_group))
    for module in (sys.modules["torch.multiprocessing.spawn"], torch.multiprocessing):
        cleanup.enter_context(patched(module, "start_processes", _start_one))
    after_import(dict.fromkeys(_LIGHTNING, _give_one_device))


def _tell_of_one_rank() -> None:
    os.environ.update({name: "1" for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE") if name in os.environ})


def _start_one(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = signature(start).bind(*args, **kwargs)
    if (count := call.arguments.get("nprocs", 1)) > 1:
        call.arguments.update(fn=_Alone(call.arguments["fn"], count), nprocs=1)
    return start(*call.args, **call.kwargs)


@dataclass
class _Alone:
    """Calls mp.spawn's function with 1 for the world size. What it tells init_process_group shows if that worked."""

    function: Callable[..., Any]
    count: int

    def __call__(self, *args: Any) -> Any:
        call = signature(self.function).bind(*args)
        variables = getattr(self.function, "__globals__", {})
        options = (each if isinstance(each, dict) else getattr(each, "__dict__", None) for each in args)
        for names in (call.arguments, variables, *options):
            if isinstance(names, MutableMapping):
                for name, value in [*names.items()]:
                    if type(value) is int and value == self.count and _COUNTS_RANKS.search(str(name)):
                        names[name] = 1
        return self.function(*call.args, **call.kwargs)


def _give_one_device(module: Any) -> None:
    def construct(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"devices": 1})

    kind = getattr(module, _LIGHTNING[module.__name__])
    kind.__init__ = wrapped(kind.__init__, construct)
