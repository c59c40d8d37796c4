"""Autocast and GradScaler for the emulated GPU are the CPU's own.

Leaving autocast off would not do: it saves casts of some tensors for backward, in place of the tensors.
Most CPUs multiply 16-bit numbers slowly, so those kernels compute in float32 and round their results.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ddpviz.emulate.gpus.visibility import show_to_program
from ddpviz.internals import devices
from ddpviz.internals.patching import patched

# The CPU leaves more losses in float16 than a GPU does. At torch's 65536 they overflow, and steps are skipped.
LARGEST_FIRST_SCALE = 256.0
_16_BIT = (torch.float16, torch.bfloat16)
_PRODUCTS = [
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"),
    *(devices.CPU_ATTENTION, f"{devices.CPU_ATTENTION}_backward"),
]


def install(patches: ExitStack) -> None:
    patches.enter_context(patched(torch.autocast, "__init__", _autocast))
    patches.enter_context(patched(torch.amp.GradScaler, "__init__", _grad_scaler))
    devices.wrap_kernels(patches, _PRODUCTS, _in_float32)
    for decorator in ("custom_fwd", "custom_bwd"):
        patches.enter_context(patched(torch.amp, decorator, _for_the_cpu))
    show_to_program(
        torch,
        is_autocast_enabled=lambda device_type="cuda": torch.is_autocast_enabled(_real(device_type)),
        get_autocast_dtype=_autocast_dtype,
        get_autocast_gpu_dtype=lambda: _autocast_dtype("cuda"),
    )


def _in_float32(name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A GPU adds up in float32 too. Autograd is above this, so it saves the same 16-bit tensors."""
    dtype = args[0].dtype
    if dtype not in _16_BIT:
        return op(*args, **kwargs)
    is_attention = name.startswith(devices.CPU_ATTENTION)
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    is_plain = all(tensor.layout == torch.strided and tensor.is_cpu for tensor in tensors)
    if not is_plain or not (is_attention or all(tensor.dtype == dtype for tensor in tensors)):
        return op(*args, **kwargs)  # a mix of types must raise torch's own error

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    result = op(*map(widened, args), **{key: widened(value) for key, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    if is_attention and len(result) == 2:  # the second is a float32 statistic in any case
        return result[0].to(dtype), result[1]
    return tuple(None if part is None else part.to(dtype) for part in result)


def _real(device_type: Any) -> Any:
    return "cpu" if str(device_type).startswith("cuda") else device_type


def _autocast_dtype(device_type: str) -> torch.dtype:
    return torch.get_autocast_dtype(_real(device_type) if torch.is_autocast_enabled("cpu") else device_type)


def _autocast(
    init: Callable[..., None],
    autocast: Any,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    if _real(device_type) != device_type:
        dtype = dtype or _autocast_dtype("cuda")
        enabled = enabled and dtype != torch.float32  # which a GPU accepts, and which casts nothing down
    init(autocast, _real(device_type), dtype, enabled, cache_enabled)


def _grad_scaler(
    init: Callable[..., None],
    scaler: Any,
    device: Any = "cuda",
    init_scale: float = 2.0**16,
    *args: Any,
    **kwargs: Any,
) -> None:
    init(scaler, "cpu", min(init_scale, LARGEST_FIRST_SCALE), *args, **kwargs)


def _for_the_cpu(decorator: Callable[..., Any], *args: Any, device_type: str, **kwargs: Any) -> Any:
    return decorator(*args, device_type=_real(device_type), **kwargs)
