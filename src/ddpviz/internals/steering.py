"""The private names that `compare` needs to change a program without editing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from ddpviz.internals.patching import patched, replaced

BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"
undispatched = _disable_current_modes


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
def without_checkpointing() -> Iterator[None]:
    """Both kinds of activation checkpoint become a plain call."""
    plain_call = staticmethod(lambda function, preserve_rng_state, *args: function(*args))
    with (
        replaced(checkpoint.CheckpointFunction, "apply", plain_call),
        replaced(checkpoint._checkpoint_hook, "__enter__", lambda hook: None),
        replaced(checkpoint._checkpoint_hook, "__exit__", lambda hook, *exception: None),
    ):
        yield
