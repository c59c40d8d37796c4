"""Reads tensors and their version counters, without changing what the program sees."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ddpviz.trace.events import Values

SAMPLE_SIZE = 6
# A prime, so that it seldom lines up with a tensor's own rows. Shorter rows are read at half the speed.
_ROW = 2039
_SAMPLED = 512  # the most elements in a sampled fingerprint
_PLAIN = (Tensor, torch.nn.Parameter)

# Inside `with unwatched():`, no function mode sees a torch call, so the recorder does not record itself.
unwatched = torch._C.DisableTorchFunction


def version(tensor: Tensor) -> int:
    """The version counter. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    set_counter: Any = torch._C._autograd._unsafe_set_version_counter
    try:
        set_counter(tuple(tensors), tuple(versions))
    except TypeError:  # older releases take one tensor at a time
        for tensor, version in zip(tensors, versions, strict=True):
            set_counter(tensor, version)


def share_counter(one: Tensor, other: Tensor) -> bool:
    """Torch cannot be asked, so bump one counter, see whether the other moves, and put it back."""
    if one.is_inference() or other.is_inference():
        return one is other
    own, others = one._version, other._version
    set_versions([one], [own + 1])
    moved = other._version != others
    set_versions([one], [own])
    return moved


# Equal for the storages of tensors that share their memory. It does not keep that memory alive.
storage_key = attrgetter("_cdata")


def storage_of(tensor: object) -> torch.UntypedStorage | None:
    """The memory that a tensor shares with its views, or None if it is no ordinary dense tensor."""
    if not isinstance(tensor, Tensor) or (type(tensor) not in _PLAIN and _is_lazy_or_wrapper(tensor)):
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse, or inside a torch.func transform
        return None


def _is_lazy_or_wrapper(tensor: Tensor) -> bool:
    return (
        torch.nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[Any, str, Any]]:
    """The role, name and value of a module's own tensors, many times faster than `named_parameters`."""
    for role, tensors in (("parameter", module._parameters), ("buffer", module._buffers)):
        for name, tensor in tensors.items():
            yield role, name, tensor


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Reading a value would then raise, and spoil the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_readable(tensor: object) -> bool:
    """Whether it is a dense tensor whose values can be read now. FSDP frees the memory of its parameters."""
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() > 0 and not is_capturing()


def sample(tensor: Tensor) -> Values:
    size = tensor.numel()
    if not size or tensor.is_complex() or not is_readable(tensor):
        return []
    head = tensor.detach() if tensor.requires_grad else tensor
    if head.is_contiguous():
        head = head.as_strided((min(size, SAMPLE_SIZE),), (1,))
    else:  # flattening it whole would copy it whole
        while head.dim() > 1 and head.numel() >= SAMPLE_SIZE * len(head):
            head = head[0]
        head = head[:SAMPLE_SIZE].reshape(-1)[:SAMPLE_SIZE]
    values = head.tolist()
    if head.is_floating_point() and math.isfinite(sum(values)):
        return values
    return finite(values)


def fingerprint(tensor: Tensor) -> Tensor:
    """A projection on a fixed random direction, and roughly the norm. It reads the tensor once."""
    flat = _as_vector(tensor)
    flat = flat if flat.dtype in (torch.float32, torch.float64) else flat.float()
    whole = len(flat) - len(flat) % _ROW
    if whole > 16 * _ROW:  # each row first, so that the direction need not be as long as the tensor
        rows = flat[:whole].view(-1, _ROW).mv(_direction(_ROW, flat.dtype, flat.device))
        flat = torch.cat([rows, flat[whole:]])
    return torch.stack(
        [flat.dot(_direction(len(flat), flat.dtype, flat.device)), torch.linalg.vector_norm(flat)]
    )


def sampled_fingerprints(tensors: list[Tensor]) -> list[list[float]]:
    """Like `fingerprint` of each, from evenly spaced elements. Its cost does not grow with their sizes."""
    found: list[list[float]] = [[] for _ in tensors]
    batches: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for at, tensor in enumerate(tensors):
        flat = _as_vector(tensor)
        batches.setdefault((flat.device, flat.dtype), {})[at] = flat[:: (flat.numel() // _SAMPLED + 1) | 1]
    for (device, _), samples in batches.items():
        rows = torch.nn.utils.rnn.pad_sequence(list(samples.values()), batch_first=True).float()
        projections = rows.mv(_direction(rows.size(1), rows.dtype, device))
        pairs = torch.stack([projections, torch.linalg.vector_norm(rows, dim=1)], 1).tolist()
        for at, pair in zip(samples, pairs, strict=True):
            found[at] = pair
    return found


def _as_vector(tensor: Tensor) -> Tensor:
    plain = tensor.detach() if tensor.requires_grad else tensor
    return (torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain).reshape(-1)


def made_finite(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A copy whose fingerprint cannot overflow, and how many NaNs and infinities the tensor has."""
    flat = _as_vector(tensor)
    flat = flat if flat.dtype == torch.float64 else flat.float()
    return flat.nan_to_num(0.5, 1, -1).clamp(-1e12, 1e12), int(flat.isnan().sum()), int(flat.isinf().sum())


@lru_cache(256)
def _direction(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers with no pattern and a variance of 1, made without touching any random generator."""
    with torch.inference_mode(False):
        positions = torch.arange(1, size + 1, dtype=torch.float64, device="cpu")
        return (positions.square().mul(1.618).sin() * math.sqrt(2)).to(device, dtype)


@contextmanager
def in_full_precision() -> Iterator[None]:
    with unwatched(), torch._C._DisableAutocast():
        yield


def finite(values: list[float]) -> Values:
    return [float(value) if math.isfinite(value) else None for value in values]


def layout(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that see the same elements."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def snapshot(tensor: Tensor) -> Tensor | None:
    return _without_repeats(tensor).clone() if is_readable(tensor) else None


def differs(tensor: Tensor, earlier: Tensor | None) -> bool:
    """Whether `tensor` has changed since its snapshot. A NaN that stays NaN has not."""
    if earlier is None or not is_readable(tensor):
        return False
    now = _without_repeats(tensor)
    if (now.shape, now.dtype, now.device) != (earlier.shape, earlier.dtype, earlier.device):
        return True
    return not torch.equal(now, earlier) and bool(((now != earlier) & ~(now.isnan() & earlier.isnan())).any())


@contextmanager
def rewound(tensor: Tensor, earlier: Tensor) -> Iterator[None]:
    """Put a snapshot's values back for a moment. Writing through `.data` leaves the version counter alone."""
    memory = _without_repeats(tensor).data
    current = memory.clone()
    try:
        memory.copy_(earlier)
        yield
    finally:
        memory.copy_(current)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """The tensors in an argument or a result, as DDP finds them."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth and isinstance(value, dict):
        yield from tensors_in(list(value.values()), depth)
    elif depth and hasattr(type(value), "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__], depth)


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor shows one element many times, and cannot be written to."""
    plain = tensor.detach() if tensor.requires_grad else tensor
    if plain.is_contiguous():
        return plain
    for dim, stride in enumerate(plain.stride()):
        if stride == 0 and plain.size(dim) > 1:
            plain = plain.narrow(dim, 0, 1)
    return plain
