"""What stands in DDP's place when a loop is run to find the gradient that it ought to have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpviz.comparison.layers import clone_buffers

WEIGHED = (
    "Every rank computes the same gradient, as when all have the same batch. That would hide a fix that "
    "stops the averaging, so each rank's gradient was given another weight, with a mean of 1."
)


class Unwrapped(nn.Module):
    """Has DDP's `.module` and `no_sync()`, and only calls the module."""

    def __init__(self, module: nn.Module, **flags: bool) -> None:
        super().__init__()
        self.module = module
        self.in_no_sync = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.in_no_sync = self.in_no_sync, True
        try:
            yield
        finally:
            self.in_no_sync = before


class Alone(Unwrapped):
    """Starts from rank 0's weights and buffers. After that each rank computes by itself."""

    def __init__(self, module: nn.Module, **flags: bool) -> None:
        super().__init__(module)
        take_rank_0s([*module.parameters(), *module.buffers()])


class WithHarmlessSync(Alone):
    """Each forward sees the buffers that it would under DDP, but as new tensors: no save is overwritten."""

    def __init__(self, module: nn.Module, **flags: bool) -> None:
        super().__init__(module)
        self.syncs = all(flags.get(name, True) for name in ("broadcast_buffers", "forward_sync_buffers"))
        self.sync_is_due = self.syncs

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.sync_is_due:
            clone_buffers(self.module)
            take_rank_0s(self.module.buffers())
        self.sync_is_due = self.syncs and torch.is_grad_enabled() and not self.in_no_sync
        return self.module(*args, **kwargs)


def weigh_by_rank(module: nn.Module) -> None:
    """Scale this rank's gradients, by factors whose mean is 1.

    Where all ranks compute the same gradient, only this shows whether it is averaged.
    """
    size = dist.get_world_size()
    factor = 1 + (dist.get_rank() - (size - 1) / 2) / size
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: None if gradient is None else gradient * factor)


@torch.no_grad()
def average_gradients(parameters: Iterable[Tensor], group: Any = None) -> None:
    """As DDP does, it leaves None where no rank has a gradient."""
    by_type = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad:
            by_type[parameter.dtype].append(parameter)
    for alike in by_type.values():
        own = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in alike]
        total = torch.cat([gradient.reshape(-1) for gradient in own]).div_(dist.get_world_size(group))
        dist.all_reduce(total, group=group)
        for parameter, part in zip(alike, total.split([each.numel() for each in alike]), strict=True):
            if parameter.grad is not None or part.any():
                parameter.grad = part.view(parameter.shape)


@torch.no_grad()
def take_rank_0s(tensors: Iterable[Tensor]) -> None:
    by_type = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.dtype].append(tensor)
    for group in by_type.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in group])
        dist.broadcast(joined, src=0)
        for tensor, values in zip(group, joined.split([each.numel() for each in group]), strict=True):
            tensor.copy_(values.view_as(tensor))
