"""Gives 32 bits that are equal where two ranks hold equal data, and from which the data cannot be rebuilt."""

import ctypes
import sys
import zlib
from collections import UserDict
from collections.abc import Iterator
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from ddpviz.internals.tensors import is_readable

# Of a large value, only the start is read.
MAX_ELEMENTS = 1_000_000
MAX_ITEMS = 256
MAX_PARTS = 20_000
MAX_BYTES = 32_000_000
MAX_DEPTH = 8
_UNREADABLE = object()
_PRINTABLE = (str, bytes, int, float, complex, type(None), range, PurePath, Enum, torch.dtype, torch.device)


def checksum(value: Any) -> int | None:
    """None if a part of the value cannot be read."""
    total = size = 0
    for part in parts_of(value):
        try:
            data = _bytes_of(part)
        except Exception:  # a batch may hold anything, and must never fail because it is recorded
            return None
        if data is None:
            return None
        total, size = zlib.crc32(data, total), size + len(data)
        if size > MAX_BYTES:
            break
    return total


def parts_of(value: Any) -> Iterator[Any]:
    """A batch or a dataset, followed by all that it holds."""
    return islice(_walk(value, MAX_DEPTH), MAX_PARTS)


def length_of(part: Any) -> int:
    """The first dimension of a list, a tensor or an array, and 0 for anything else."""
    is_array = (isinstance(part, Tensor) and not part.is_nested) or _is_numpy(part)
    return len(part) if type(part) in (list, tuple) or (is_array and part.ndim) else 0


def _walk(value: Any, depth: int) -> Iterator[Any]:
    yield value
    try:
        items = list(islice(_contents(value) or (), MAX_ITEMS))
    except Exception:
        items = [_UNREADABLE]
    for item in items:
        yield from _walk(item, depth - 1) if depth else [_UNREADABLE]


def _contents(value: Any) -> Any:
    """What a container holds, or None for anything else."""
    if isinstance(value, (Tensor, *_PRINTABLE)):
        return None
    if _is_numpy(value):
        return value.flat[:MAX_ITEMS].tolist() if value.dtype.hasobject else None
    if isinstance(value, dict | UserDict):
        return dict.values(value.data if isinstance(value, UserDict) else value)
    if isinstance(value, list | tuple):
        return value
    if callable(value) or isinstance(value, torch.Generator) or "random" in type(value).__module__:
        return ()  # a dataset's transforms and generators are not its examples
    return getattr(value, "__dict__", {}).values() or None


def _bytes_of(part: Any) -> bytes | None:
    if isinstance(part, Tensor):
        return _tensor_bytes(part)
    if isinstance(part, _PRINTABLE):
        return part[:MAX_ELEMENTS] if isinstance(part, bytes) else ascii(part).encode()
    if _is_numpy(part) and not part.dtype.hasobject:
        return part.flat[:MAX_ELEMENTS].tobytes()
    return None if _contents(part) is None else b"[%d" % length_of(part)


def _tensor_bytes(tensor: Tensor) -> bytes | None:
    if not is_readable(tensor):
        return b"" if not tensor.is_nested and tensor.numel() == 0 else None
    head = tensor.detach()
    while head.numel() > MAX_ELEMENTS:
        rows = MAX_ELEMENTS * len(head) // head.numel()
        head = head[:rows] if rows else head[0]
    head = head.contiguous().to("cpu")
    # `numpy()` would need NumPy, and would change the storage: it could no longer be resized.
    return ctypes.string_at(head.data_ptr(), head.nbytes)


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
