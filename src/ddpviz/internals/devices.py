"""The private names that the emulation of GPUs and of their kernels needs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._device import _device_constructors

from ddpviz.internals.patching import replaced

TensorBase: Any = torch._C.TensorBase  # has Tensor's own methods, even while those of Tensor are replaced
parse_to = torch._C._nn._parse_to  # reads the arguments of `Module.to`
tensor_factories = _device_constructors  # returns the functions that follow `torch.set_default_device`
MEMORY_TOOLS = ("_record_memory_history", "_dump_snapshot", "_set_allocator_settings")  # in torch.cuda.memory
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # its backward has "_backward" added


def wrap_kernels(patches: ExitStack, names: list[str], around: Callable[..., Any]) -> None:
    """Call `around(name, kernel, *args, **kwargs)` in place of these aten kernels, below autocast and autograd.

    A dispatch mode could do the same, but it would stop foreach optimizers from bumping version counters.
    Every call passes the dispatch key BackendSelect, and only tensor factories have a kernel there.
    """
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)

    def kernel(name: str, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = partial(op.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect))
        with torch._C.DisableTorchFunction():
            return around(name, below, *args, **kwargs)

    for name in names:
        op = getattr(torch.ops.aten, name).default
        library.impl(name, partial(kernel, name, op), "BackendSelect", with_keyset=True)


def untyped(storage: Any) -> torch.UntypedStorage:
    return getattr(storage, "_untyped_storage", storage)


def has_cpu_kernel(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op, "CPU")


def disable_compiler() -> None:
    torch._dynamo.config.disable = True


def keep_cuda_uninitialised(patches: ExitStack) -> None:
    def refuse() -> NoReturn:
        raise RuntimeError("Cannot initialize CUDA: the GPUs are emulated.")

    patches.enter_context(replaced(torch.cuda, "_lazy_init", refuse))
    if hasattr(torch._C, "_cuda_clearCublasWorkspaces"):
        patches.enter_context(replaced(torch._C, "_cuda_clearCublasWorkspaces", lambda: None))
