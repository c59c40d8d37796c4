"""Lesson 18, and its puzzle in lesson 15. `one_device` judges each answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import isclose
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.failure import failure_in_brief, users_line
from ddpviz.comparison.one_device.api import one_device
from ddpviz.comparison.one_device.result import OneDevice
from ddpviz.course.exercises import Reply, exercise

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]
RANKS = 3


@dataclass(frozen=True, repr=False)
class _Measured(Reply):
    result: OneDevice | None = field(default=None, compare=False)

    def _attempt(self) -> str:
        if not (self.result and self.result.stages):
            return ""
        return (
            '<details><summary style="cursor:pointer;padding:.4em 0">The picture of your attempt</summary>'
            f"{self.result.picture().html()}</details>"
        )


def _share(tensor: Tensor) -> Tensor:
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def _step(rank: int, net: nn.Module, x: Tensor, y: Tensor, answer: Loss, right: Loss) -> None:
    """One device computes the loss that was asked for, so that another loss cannot pass by being consistent."""
    model = DistributedDataParallel(net)
    (answer if dist.get_world_size() > 1 else right)(model, _share(x), _share(y)).backward()


def _measure(function: Callable[..., Any], *args: Any, world_size: int = RANKS) -> OneDevice:
    return one_device(function, *args, world_size=world_size, max_steps=1, timeout=10, device="cpu")


def _missed(result: OneDevice, hint: str = "") -> Reply:
    if result.failed and (rank := result.failed.trace.failed):
        message = f"{failure_in_brief(result.failed.trace)}\n{users_line(rank)}".strip()
        return _Measured(False, message, result.run)
    return _Measured(False, f"{result.reason} {hint}".strip(), result.run, result=result)


def _is_scaled(result: OneDevice, times: float) -> bool:
    numbers = zip((result.scale, result.distance), (times, abs(1 - times)), strict=True)
    return all(ours is not None and isclose(ours, right, rel_tol=1e-3) for ours, right in numbers)


def _seeded(make: Callable[[], Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


def _sentences() -> tuple[nn.Module, Tensor, Tensor]:
    tokens = torch.randint(1, 20, (12, 14)).tril(2)
    return nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 20)), tokens[:, :-1], tokens[:, 1:]


def _pairs() -> tuple[nn.Module, Tensor, Tensor]:
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(12, 4), torch.randn(12, 4)


def _token_mean(model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), ignore_index=0)


@exercise("mean-over-all-tokens")
def mean_over_all_tokens(loss: Loss) -> Reply:
    result = _measure(_step, *_seeded(_sentences), loss, _token_mean)
    if result.verdict == "same":
        message = f"All {RANKS} ranks get the gradient of one device's mean over every token."
        return _Measured(True, message, result=result)
    if _is_scaled(result, 1 / RANKS):
        return _missed(result, f"Every token has the same weight now, but DDP still divides by {RANKS}.")
    return _missed(result)


def _contrastive(
    gather: Callable[[Tensor], Tensor], own_rows: bool, model: nn.Module, x: Tensor, y: Tensor
) -> Tensor:
    left, right = model(x), gather(model(y))
    labels = torch.arange(len(right))
    if own_rows:
        return functional.cross_entropy(left @ right.T, _share(labels))
    return functional.cross_entropy(gather(left) @ right.T, labels)


@exercise("gather-with-backward")
def gather_with_backward(function: type[torch.autograd.Function]) -> Reply:
    right = partial(_contrastive, torch.clone, False)
    for own_rows in (False, True):
        result = _measure(
            _step, *_seeded(_pairs), partial(_contrastive, partial(_apply, function), own_rows), right
        )
        if result.verdict != "same":
            hint = "That is with each rank scoring only its own rows, so that the ranks' losses differ."
            return _missed(result, hint * own_rows)
    message = (
        f"All {RANKS} ranks get one device's gradient, whether each scores all the rows or only its own."
    )
    return _Measured(True, message, result=result)


def _apply(function: Any, part: Tensor) -> Any:
    return function.apply(part)


def _whole_step(rank: int, step: Callable[..., Any], net: nn.Module, x: Tensor, y: Tensor) -> None:
    step(net, _share(x), _share(y))


@exercise("puzzle-twice-as-long")
def twice_as_long(step: Callable[..., Any]) -> Reply:
    result = _measure(_whole_step, step, *_seeded(_pairs), world_size=2)
    if result.verdict == "same":
        return _missed(result, "What could the ranks do that changes nothing when there is only one?")
    if not _is_scaled(result, 2):
        return _missed(result)
    if result.findings[0].cause != "reduction-differs":
        return _missed(result, "But the loss has changed too. Leave it as it is.")
    return _Measured(
        True, "The losses match, the ranks agree, and every step is twice as long.", result=result
    )
