"""BatchNorm over the examples of all ranks, which rounds alike however they are split.

SyncBatchNorm rounds otherwise than BatchNorm does. In a deep network that tips enough ReLUs over to move the
gradient by several percent, which could hide a fault. So both runs use this in the place of either.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        if dist.is_initialized():
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _SumOverRanks.apply(gradient)  # type: ignore[no-untyped-call]


def shared_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Takes what `F.batch_norm` takes in train mode."""
    by_channel = input.reshape(*input.shape[:2], input.shape[2:].numel())
    # Each example's own numbers are the same in any batch, and adding them in float64 loses none of their bits.
    variances, means = (each.double() for each in torch.var_mean(by_channel, 2, correction=0))
    moments = (
        torch.stack([torch.ones_like(means), means, variances + means.square()]).sum(1) * by_channel.shape[2]
    )
    count, total, squares = _SumOverRanks.apply(moments)  # type: ignore[no-untyped-call]
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        running_mean.data.lerp_(mean.detach().to(running_mean), momentum)
        running_var.data.lerp_((variance * count / (count - 1)).detach().to(running_var), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (input.dim() - 2))
    return input * scale.to(input).view(shape) + shift.to(input).view(shape)
