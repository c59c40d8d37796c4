"""The private names that `compare` needs to change a program without editing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.utils import checkpoint

from ddpviz.internals.patching import patched, replaced

BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like torch.compiler.disable, but the slow import of the compiler waits until the first call."""
    return torch._disable_dynamo(
        lambda *args, **kwargs: function(*args, **kwargs)
    )  # a method needs the lambda


def children(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dictionary of its submodules, in which one can be replaced."""
    return vars(module).get("_modules", {})


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def on_joining_a_group(callback: Callable[[int], None]) -> Iterator[None]:
    """`callback(rank)` runs inside init_process_group, under whatever name the program imported that."""

    def update(original: Callable[[Any], None], group: Any) -> None:
        original(group)
        if group is not None:
            callback(group.rank())

    with patched(distributed_c10d, "_update_default_pg", update):
        yield


@contextmanager
def on_each_collective(callback: Callable[[tuple[Any, ...]], None]) -> Iterator[None]:
    """`callback(args)` runs before each. DDP's own are made in C++, and only the dispatcher sees them all.

    A dispatch mode would send every other operation through Python too.
    """
    key = torch._C.DispatchKey.BackendSelect  # every call passes it, and no collective has a kernel there

    def kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback(args)
        return op.redispatch(keys.remove(key), *args, **kwargs)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for op in _collectives():
            library.impl(op, partial(kernel, op), key.name, with_keyset=True)
        yield


@cache
def _collectives() -> list[Any]:
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    return [getattr(torch.ops.c10d, name).default for space, _, name in names if space == "c10d"]


@contextmanager
def without_checkpointing(on_checkpoint: Callable[[], None]) -> Iterator[None]:
    """Both kinds of activation checkpoint become a plain call."""

    def plain_call(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        on_checkpoint()
        return function(*args)

    with (
        replaced(checkpoint.CheckpointFunction, "apply", staticmethod(plain_call)),
        replaced(checkpoint._checkpoint_hook, "__enter__", lambda hook: on_checkpoint()),
        replaced(checkpoint._checkpoint_hook, "__exit__", lambda hook, *exception: None),
    ):
        yield
