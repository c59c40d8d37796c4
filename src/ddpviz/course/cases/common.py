"""What the five cases share."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor, nn

Batches = Iterable[tuple[Tensor, ...]]
Models = list[nn.Module]


def moved(net: nn.Module, device: torch.device) -> nn.Module:
    """`net.to(device)`, which on the CPU too replaces each buffer by a copy, as a move to a GPU does."""
    for layer in net.modules():
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(device, copy=True))
    return net.to(device)


def examples(labels: Tensor, shape: tuple[int, ...], shift: float) -> Tensor:
    """Made-up data that can be learned: a fixed pattern for each of ten classes, plus noise."""
    patterns = _patterns(shape, torch.get_default_dtype())
    return (patterns[labels] + 0.5 * torch.randn(len(labels), *shape)) * (1 + shift) + shift


@cache
def _patterns(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.randn(10, *shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
