"""Where each rank's tensor lies within one device's, and how far they are apart there."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpviz.comparison.nested_tensors import leaves, refilled
from ddpviz.comparison.sketches import Shape, distance, relative

_KEPT_WHOLE = 4096  # values
_CORNER = (1024, 32, 4)  # of a larger tensor. Any further dimension is cut to 2
_AT_A_TIME = 1 << 18  # values, so that a large activation is never copied whole


def example_dim(whole: Shape, parts: Sequence[Shape]) -> int | None:
    """The dimension along which the parts make up the whole. In the others they may have less padding."""
    if len(parts) < 2 or any(len(part) != len(whole) for part in parts):
        return None
    sizes = list(zip(whole, *parts, strict=True))
    if any(max(theirs) > size for size, *theirs in sizes):
        return None
    return next((dim for dim, (size, *theirs) in enumerate(sizes) if size == sum(theirs) and size), None)


def blocks(whole: Tensor, parts: Sequence[Shape], dim: int | None) -> list[Tensor]:
    """The view of `whole` that each part takes up. With no `dim`, all begin in the same corner."""
    starts = accumulate((0 if dim is None else part[dim] for part in parts), initial=0)
    return [
        whole[tuple(slice(start, start + size) if at == dim else slice(size) for at, size in enumerate(part))]
        for part, start in zip(parts, starts, strict=False)
    ]


def joined_batches(batches: Sequence[Any]) -> Any:
    """For a dataset that makes whole batches itself."""
    columns = zip(*map(leaves, batches), strict=True)
    return refilled(batches[0], (torch.cat(each) if _has_rows(each[0]) else each[0] for each in columns))


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _finite_copy(values: Tensor) -> Tensor:
    """A mask's infinities must compare as equal."""
    values = values.abs() if values.is_complex() else values
    return values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num().clamp_(-1e9, 1e9)


class Glimpse(NamedTuple):
    """Enough of a tensor to tell whether another run had the same."""

    shape: Shape
    corner: Tensor
    sums: Tensor  # of all its absolute values, and of their squares
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Glimpse":
        values = tensor.detach()
        sizes = values.shape if values.numel() <= _KEPT_WHOLE else (*_CORNER, *[2] * values.dim())
        corner = _finite_copy(values[tuple(slice(size) for size in sizes[: values.dim()])]).cpu()
        parts = map(_finite_copy, values.chunk(1 + values.numel() // _AT_A_TIME))
        sums = torch.stack([torch.stack([part.abs_().sum(), part.square_().sum()]) for part in parts])
        return cls(tuple(tensor.shape), corner, sums.to("cpu", torch.float64).sum(0), tensor.requires_grad)

    def distance_from(self, parts: Sequence["Glimpse"]) -> float | None:
        """From the ranks' tensors joined, or from each if it has no examples. None if it cannot be told."""
        shapes = [part.shape for part in parts]
        dim = example_dim(self.shape, shapes)
        if dim is None and self.shape != tuple(map(max, zip(*shapes, strict=False))):
            return None
        if dim is None:
            return max(self._distance([part], None) or 0.0 for part in parts)
        return self._distance(parts, dim)

    def _distance(self, parts: Sequence["Glimpse"], dim: int | None) -> float | None:
        is_padded = prod(self.shape) != sum(prod(part.shape) for part in parts)
        totals = torch.stack([part.sums for part in parts]).sum(0)
        by_sums = (
            None if is_padded else max(map(relative, (totals - self.sums).abs().tolist(), self.sums.tolist()))
        )
        if dim is not None and self.corner.shape[dim] != self.shape[dim]:
            return by_sums
        ours = blocks(self.corner, [tuple(part.corner.shape) for part in parts], dim)
        theirs = [
            blocks(part.corner, [tuple(own.shape)], None)[0] for part, own in zip(parts, ours, strict=True)
        ]
        one, other = (torch.cat([each.flatten() for each in side]).double() for side in (ours, theirs))
        in_place, in_any_order = distance(other, one), distance(other.sort().values, one.sort().values)
        # A program may put the same examples in another order, as one that stacks two views of each does.
        is_reordered = not is_padded and in_any_order < min(in_place / 100, 1e-4)
        return max(in_any_order if is_reordered else in_place, by_sums or 0.0)
