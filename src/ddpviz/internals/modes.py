"""Works with torch's stack of function modes, and keeps ddpviz's code out of torch.compile."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn, overrides

from ddpviz.internals.patching import patched

RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd
_WITH_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


@contextmanager
def pushed(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """Like `with mode`, but it also works if the user leaves another mode on top of it."""
    overrides._push_mode(mode)
    try:
        yield
    finally:
        stack = [overrides._pop_mode() for _ in overrides._get_current_function_mode_stack()]
        for other in reversed(stack):
            if other is not mode:
                overrides._push_mode(other)


@contextmanager
def active_in_backward(mode: overrides.TorchFunctionMode, is_recorded: Callable[[], bool]) -> Iterator[None]:
    """A mode is off inside the call that it handles. Turn it on for backward's hooks and recomputations."""

    def with_mode(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_recorded() or mode in overrides._get_current_function_mode_stack():
            return run(*args, **kwargs)
        with mode:
            return run(*args, **kwargs)

    with patched(torch.autograd, RUN_BACKWARD, with_mode):
        yield


def may_take_fast_path(module: nn.Module) -> bool:
    return isinstance(module, _WITH_FAST_PATH) and not module.training


@contextmanager
def hidden_from_fast_path(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """Attention layers leave their fast path if any mode is on, and then compute other values."""

    def without_mode(has_torch_function: Callable[[Any], bool], args: Any) -> bool:
        if overrides._get_current_function_mode() is not mode:
            return has_torch_function(args)
        with overrides._pop_mode_temporarily():
            return has_torch_function(args)

    with patched(overrides, "has_torch_function", without_mode):
        yield


def compiled_frames() -> int:
    """How many functions torch.compile has looked at in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities.counters.get("frames", {}).get("total", 0) if utilities else 0


def is_tracing() -> bool:
    """Whether torch.compile, torch.jit.trace or make_fx is tracing, and would trace the recorder's calls too."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function run as plain Python, even where torch.compile has compiled its caller."""
    return torch.compiler.disable(function)


def untraced_around(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `untraced`, but the functions that it calls are still compiled."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)  # unlike torch.compiler.disable, this adds no frame to a traceback
    return function


def uncompiled(module: nn.Module) -> nn.Module:
    inner: Any = module._modules  # a TorchScript module's has no `get`
    return inner["_orig_mod"] if "_orig_mod" in inner else module  # noqa: SIM401
