"""Tensors of any size as short rows of numbers, from which the distance between them can be told.

A tensor that fits in a row is copied, so its distances are exact. In a larger one, each value is added to one
number of the row, with a fixed random sign. Every value counts, and distances are right to within a few percent.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import inf, isnan

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# Primes, so that no dimension of a tensor lines up with the row.
GRADIENT_WIDTH, WEIGHT_WIDTH = 1021, 127
_BLOCK = 1 << 16  # values at a time, so that a large tensor is never copied whole

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sketches:
    names: list[str]
    shapes: list[Shape]
    rows: Tensor  # float64, on the CPU

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor | Shape], width: int) -> "Sketches":
        """A shape stands for zeros, as for a parameter that has no gradient."""
        zeros = torch.zeros(width, dtype=torch.float64, device="cpu")
        folded = [_folded(each, width) if isinstance(each, Tensor) else zeros for each in tensors.values()]
        rows = pad_sequence([*folded, zeros], batch_first=True)[:-1]  # the last one sets the width
        shapes = [tuple(each.shape) if isinstance(each, Tensor) else each for each in tensors.values()]
        return cls(list(tensors), shapes, rows)

    def with_rows(self, rows: Tensor) -> "Sketches":
        return replace(self, rows=rows)

    def counterparts(self, other: "Sketches") -> list[int | None]:
        """For each tensor of `other`, the position of the same one here. An edit may have renamed them."""
        if self.shapes == other.shapes and (self.names == other.names or set(self.names) != set(other.names)):
            return list(range(len(self.names)))
        spare = {key: at for at, key in enumerate(zip(self.names, self.shapes, strict=True))}
        wanted = list(zip(other.names, other.shapes, strict=True))
        found = [spare.pop(key, None) for key in wanted]
        for at, (name, shape) in enumerate(wanted):
            moved = (key for key in spare if key[1] == shape and key[0].endswith(f".{name}"))
            if found[at] is None and (key := next(moved, None)):
                found[at] = spare.pop(key)
        return found

    def gaps_from(self, other: "Sketches") -> Tensor:
        """The norm of the difference, for each tensor of `other`. A missing one counts as zeros."""
        rows = self.rows
        if (self.names, self.shapes) != (other.names, other.shapes):
            positions = [len(rows) if at is None else at for at in self.counterparts(other)]
            rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[positions]
        return (rows - other.rows).norm(dim=1).nan_to_num(inf, inf)

    @property
    def norms(self) -> Tensor:
        return self.rows.norm(dim=1)

    def distance_from(self, other: "Sketches") -> float:
        """Over all the tensors together."""
        return relative(float(self.gaps_from(other).norm()), float(other.rows.norm()))


def relative(gap: float, size: float) -> float:
    """A NaN is infinitely far."""
    distance = gap / size if size > 0 else gap and 1.0
    return inf if isnan(distance) or isnan(size) or gap == inf else distance


def distance(values: Tensor, reference: Tensor) -> float:
    """The norm of the difference, over the norm of the reference."""
    if values.shape != reference.shape:
        return inf
    return relative(float((values - reference).norm()), float(reference.norm()))


def without_infinities(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For buffers and outputs, in which an infinity or a NaN may be meant, as in a mask."""
    return [
        values.double().nan_to_num(0.5, 1e6, -1e6).clamp_(-1e30, 1e30)
        if values.is_floating_point()
        else values
        for values in map(stored_values, tensors)
    ]


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor, such as a graph's adjacency, may be far too large to make dense."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor.values() if "sparse" in str(tensor.layout) else tensor.to_dense()


def _folded(tensor: Tensor, width: int) -> Tensor:
    """At most `width` numbers."""
    values = tensor.detach().to_dense()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).flatten()
    if values.numel() <= width:
        return values.to("cpu", torch.float64)
    signs, total = _signs(values.device), values.new_zeros(width, dtype=torch.float64)
    for number, block in enumerate(values.split(_BLOCK // width * width)):
        start, size = number * 7919 % _BLOCK, block.numel()
        signed, whole = block * signs[start : start + size], size // width * width
        total += signed[:whole].view(-1, width).sum(0)
        total[: size - whole].add_(signed[whole:])
    return total.cpu()


@cache
def _signs(device: torch.device) -> Tensor:
    """From a hash, so that every release of torch gives the same, and a saved file stays valid."""
    bits = torch.frombuffer(bytearray(hashlib.shake_128(b"ddpviz").digest(2 * _BLOCK)), dtype=torch.uint8)
    return (2 * (bits & 1).double() - 1).to(device)
