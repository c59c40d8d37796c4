"""Runs torch's own nn.SyncBatchNorm on the CPU, by adding its five kernels and skipping two device checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals.ddp import CHECK_SYNC_BATCH_NORM
from ddpviz.internals.devices import has_cpu_kernel
from ddpviz.internals.patching import patched

_torchs_forward: Any = nn.SyncBatchNorm.forward


@contextmanager
def sync_batch_norm_on_cpu(on_use: Callable[[], object] = lambda: None) -> Iterator[None]:
    """`on_use` is called each time that torch would have refused the layer."""

    def accept(check: Callable[..., None], ddp: Any, module: nn.Module) -> None:
        if ddp.device_type == "cpu" and any(isinstance(each, nn.SyncBatchNorm) for each in module.modules()):
            on_use()
        else:
            check(ddp, module)

    def forward(original: Callable[..., Tensor], layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if not (input.is_cpu and layer.training and dist.is_initialized()):
            return original(layer, input)
        if not torch.compiler.is_compiling():
            on_use()
        return on_cpu(layer, input)

    on_cpu = _forward_on_cpu()
    with (
        patched(DistributedDataParallel, CHECK_SYNC_BATCH_NORM, accept),
        patched(nn.SyncBatchNorm, "forward", forward),
    ):
        yield


@cache
def _forward_on_cpu() -> Callable[[nn.Module, Tensor], Tensor]:
    """Torch's own code, with "cpu" for "cuda" in its list of the devices that it accepts."""
    code = _torchs_forward.__code__
    constants = tuple("cpu" if constant == "cuda" else constant for constant in code.co_consts)
    forward: Any = FunctionType(code.replace(co_consts=constants), _torchs_forward.__globals__)
    forward.kernels = torch.library.Library("aten", "IMPL")  # they stay for as long as this object does
    for kernel in (_stats, _gather_stats_with_counts, _elemt, _backward_reduce, _backward_elemt):
        name = f"batch_norm{kernel.__name__}"
        if not has_cpu_kernel(f"aten::{name}"):
            forward.kernels.impl(name, kernel, "CPU")
    return forward  # type: ignore[no-any-return]


def _by_channel(x: Tensor) -> Tensor:
    """As (samples, channels, positions), in at least float32, as the GPU's kernels compute."""
    return x.reshape(*x.shape[:2], x.shape[2:].numel()).to(torch.promote_types(x.dtype, torch.float32))


def _like(x: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(values.reshape(x.shape))


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_by_channel(x), (0, 2), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype)
    shares = (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * counts.sum() / (counts.sum() - 1))):
        if running is not None:  # through `.data`, as the GPU's kernel leaves the version counter alone
            running.data.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (_by_channel(x) - mean[:, None]) * (invstd if weight is None else invstd * weight)[:, None]
    return _like(x, y if bias is None else y + bias[:, None])


def _backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sum_dy = _by_channel(dy).sum((0, 2))
    sum_dy_xmu = (_by_channel(dy) * (_by_channel(x) - mean[:, None])).sum((0, 2))
    dtype = mean.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def _backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    through_variance = (_by_channel(x) - mean[:, None]) * (invstd**2 * sum_dy_xmu / count)[:, None]
    centred = _by_channel(dy) - (sum_dy / count)[:, None] - through_variance
    return _like(x, centred * (invstd if weight is None else invstd * weight)[:, None])
