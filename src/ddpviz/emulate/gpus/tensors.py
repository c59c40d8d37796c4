"""Tensors on an emulated GPU. As on a real one, a move copies a tensor unless it is on that device already.

That matters here, because a copy has a new version counter and does not see a write to the original.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ddpviz.emulate.gpus.placement import Current, gpu_named, gpu_of, put_on, storage
from ddpviz.emulate.gpus.visibility import is_programs, show_to_program
from ddpviz.internals import devices, modes
from ddpviz.internals.patching import patched, replaced
from ddpviz.internals.tensors import unwatched

_TENSOR_TYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}
_real = devices.TensorBase


def install(patches: ExitStack) -> None:
    for name, value in vars(_TensorMethods).items():
        if not name.startswith("__"):
            patches.enter_context(replaced(Tensor, name, value))
    show_to_program(torch.cuda, **_GPU_TYPES)
    show_to_program(torch, Generator=_Generator, set_default_tensor_type=_set_default_tensor_type)

    patches.enter_context(modes.pushed(_Devices()))
    # A mode is active in one thread only, and is off inside the call that it handles, such as backward.
    patches.enter_context(patched(threading.Thread, "_bootstrap_inner", _under_the_mode))
    patches.enter_context(patched(torch.autograd, modes.RUN_BACKWARD, _under_the_mode))
    patches.enter_context(patched(devices.DeviceContext, "__torch_function__", _on_default_device))

    for kind in (torch.UntypedStorage, torch.TypedStorage):
        patches.enter_context(replaced(kind, "cuda", _storage_to_gpu))
    torch.serialization.register_package(0, lambda memory: None, _load_on_gpu)


def _move(tensor: Tensor, gpu: int | None, **kwargs: Any) -> Tensor:
    """To the GPU of that number, or with None to the host."""
    kwargs["copy"] = kwargs.get("copy") or gpu_of(tensor) != gpu
    moved: Tensor = put_on(gpu, _real.to(tensor, device="cpu", **kwargs))
    return moved


def _means_the_host(caller: FrameType) -> bool:
    """Torch's own code sees "cpu" as the device of an emulated GPU's tensor, so there "cpu" means no move."""
    is_module_to = (caller.f_globals.get("__name__"), caller.f_code.co_name) == (
        nn.Module.__module__,
        "convert",
    )
    return is_module_to or is_programs(caller)


class _TensorMethods:
    """These replace Tensor's own methods. A function mode could not tell who calls them."""

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        target: Any = args[0] if args else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
        is_tensor = isinstance(target, Tensor)
        gpu = gpu_of(target) if is_tensor else gpu_named(target)
        is_cpu = isinstance(target, str | torch.device) and str(target).startswith("cpu")
        if gpu is None and not (is_cpu and _means_the_host(sys._getframe(1))):
            return _real.to(self, *args, **kwargs)
        names = (
            ("device", "non_blocking", "copy") if is_tensor else ("device", "dtype", "non_blocking", "copy")
        )
        given = dict(zip(names, args, strict=False)) | kwargs | ({"dtype": target.dtype} if is_tensor else {})
        return _move(self, gpu, **{k: v for k, v in given.items() if k not in ("device", "other", "tensor")})

    def cuda(self: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        gpu = gpu_named(device)
        return _move(self, Current.gpu if gpu is None else gpu, **kwargs)

    def cpu(self: Any, **kwargs: Any) -> Tensor:
        return _move(self, None, **kwargs)

    def type_as(self: Any, other: Tensor) -> Any:
        gpu = gpu_of(other)
        return _real.type_as(self, other) if gpu is None else _move(self, gpu, dtype=other.dtype)

    def type(self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            name = _real.type(self)
            is_shown = gpu_of(self) is not None and is_programs(sys._getframe(1))
            return name.replace("torch.", "torch.cuda.") if is_shown else name
        if wanted := _gpu_dtype(dtype):
            gpu = gpu_of(self)
            return _move(self, Current.gpu if gpu is None else gpu, dtype=wanted)
        return _real.type(self, dtype, *args, **kwargs)

    @property
    def device(self: Any) -> Any:
        if is_programs(sys._getframe(1)) and (gpu := gpu_of(self)) is not None:
            with unwatched():
                return torch.device("cuda", gpu)
        return _real.device.__get__(self)

    @property
    def is_cuda(self: Any) -> bool:
        return is_programs(sys._getframe(1)) and gpu_of(self) is not None

    def get_device(self: Any) -> int:
        gpu = gpu_of(self) if is_programs(sys._getframe(1)) else None
        return -1 if gpu is None else gpu

    def pin_memory(self: Any, device: Any = None) -> Any:
        return self if self.is_pinned() else _pin(self.clone())

    def is_pinned(self: Any, device: Any = None) -> bool:
        return hasattr(storage(self), "_ddpviz_pinned")

    def record_stream(self: Any, stream: Any) -> None:
        pass


def _pin(tensor: Tensor) -> Tensor:
    if (memory := storage(tensor)) is not None:
        vars(memory)["_ddpviz_pinned"] = True
    return tensor


class _Devices(TorchFunctionMode):
    """Handles `device=`, and puts each result where the arguments are."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device or func is devices.parse_to:
            # On a build without CUDA, torch cannot tell what kind of device a bare number means.
            args = [*map(_spelled_out, args[:1]), *args[1:]]
            return func(*args, **{k: _spelled_out(v) if k == "device" else v for k, v in kwargs.items()})
        if kwargs.get("pin_memory"):
            return _pin(func(*args, **kwargs | {"pin_memory": False}))
        if kwargs.get("device") is not None:
            return _made_on(gpu_named(kwargs["device"]), func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple | list):
            _place_with(result, [*args, *kwargs.values()])
        return result


def _spelled_out(device: Any) -> Any:
    return f"cuda:{gpu_named(device)}" if type(device) is int else device


def _made_on(gpu: int | None, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if gpu is None:
        return func(*args, **kwargs)
    if func in (torch.as_tensor, torch.asarray) and args:  # they share the memory of what is there already
        return _move(func(*args, **kwargs | {"device": "cpu"}), gpu)
    return put_on(gpu, func(*args, **kwargs | {"device": "cpu"}))


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list) and value and isinstance(value[0], Tensor):
            yield from _tensors(value)


def _place_with(result: Any, arguments: list[Any]) -> None:
    gpu = next((gpu for gpu in map(gpu_of, _tensors(arguments)) if gpu is not None), None)
    if gpu is not None:
        for tensor in _tensors([result]):
            is_new = gpu_of(tensor) is None and not any(
                storage(tensor) is storage(given) for given in _tensors(arguments)
            )
            if is_new:
                put_on(gpu, tensor)


def _under_the_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with modes.pushed(_Devices()):
        return original(*args, **kwargs)


def _on_default_device(
    original: Callable[..., Any], context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Torch keeps the mode of `set_default_device` below all others."""
    kwargs, gpu = kwargs or {}, gpu_named(context.device)
    if gpu is not None and func in devices.tensor_factories() and kwargs.get("device") is None:
        return _made_on(gpu, func, args, kwargs)
    return original(context, func, types, args, kwargs)


class _GpuTensorType(type):
    """The class of `torch.cuda.FloatTensor` and its like."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return put_on(Current.gpu, getattr(torch, cls.__name__)(*args).clone())

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == cls.dtype and gpu_of(value) is not None


_GPU_TYPES = {name: _GpuTensorType(name, (), {"dtype": dtype}) for name, dtype in _TENSOR_TYPES.items()}


def _gpu_dtype(kind: Any) -> torch.dtype | None:
    if isinstance(kind, _GpuTensorType):
        return kind.dtype
    return _TENSOR_TYPES.get(kind.removeprefix("torch.cuda.")) if isinstance(kind, str) else None


def _set_default_tensor_type(kind: Any) -> None:
    if dtype := _gpu_dtype(kind):
        torch.set_default_dtype(dtype)
        torch.set_default_device("cuda")
    else:
        torch.set_default_tensor_type(kind)
        torch.set_default_device(None)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch.Generator(device if gpu_named(device) is None else "cpu")

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Generator)


class _Generator(metaclass=_AnyGenerator):
    pass


def _storage_to_gpu(memory: Any, device: Any = None, *_: Any, **__: Any) -> Any:
    copy = memory.clone()
    put_on(Current.gpu if device is None else gpu_named(device), devices.untyped(copy))
    return copy


def _load_on_gpu(memory: Any, location: str) -> Any:
    """For `map_location`, and for a checkpoint that a real GPU wrote."""
    gpu = gpu_named(location)
    return None if gpu is None else put_on(gpu, memory)
