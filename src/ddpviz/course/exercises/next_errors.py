"""Lesson 13."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from ddpviz.api.run import run_unchecked
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.look_alikes import refuse_faults
from ddpviz.course.exercises.steps import Task, judge, run_answer

HANG_SECONDS = 3


class TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Linear(4, 3)
        self.heads = nn.ModuleDict({name: nn.Linear(3, 1) for name in ("colour", "shape")})

    def forward(self, x: Tensor, head: str) -> Tensor:
        return self.heads[head](self.trunk(x).tanh())


def _multitask_loss(net: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    return (
        net(first, "shape").square().mean() + (net(first, "colour") - net(second, "colour")).square().mean()
    )


@exercise("repair-ready-twice")
def fix_ready_twice(multitask_step: Callable[..., Any]) -> str:
    task = Task(TwoHeads, lambda rank: list(torch.randn(2, 8, 4)), _multitask_loss)
    refuse_faults(judge(multitask_step, task))
    return "Each backward ticks every box once, and both ranks hold the averaged gradient of the whole loss."


def _two_epochs(rank: int, validate: Callable[..., Any]) -> tuple[list[Any], Tensor]:
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for batch, held_out in torch.randn(2, 2, 8, 4):
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        loss = validate(model, rank, held_out)
        losses.append(loss.item() if isinstance(loss, Tensor) else loss)
        dist.barrier()
    return losses, parameters_to_vector(model.parameters()).detach()


def _on_every_rank(model: nn.Module, rank: int, held_out: Tensor) -> Tensor:
    with torch.no_grad():
        loss = model.eval()(held_out).square().mean()
    model.train()
    return loss


@exercise("repair-validation")
def fix_validation(validate: Callable[..., Any]) -> str:
    if not callable(validate):
        raise NotYet("Pass the function itself, without calling it.")
    run = run_unchecked(_two_epochs, validate, buffer_sync="bump", device="cpu", timeout=HANG_SECONDS)
    if run.outcome == "hang" and run.findings:
        raise NotYet(f"It hangs. {run.findings[0].summary}", run)
    if run.outcome != "ok":  # again, with more patience, for the usual reply to a failure
        run = run_answer(_two_epochs, validate)
    refuse_faults(run)
    on_rank_0: list[Any] = [each.results[0] for each in (run, run_answer(_two_epochs, _on_every_rank))]
    (losses, weights), (right_losses, right_weights) = on_rank_0
    if not all(isinstance(loss, float) for loss in losses):
        raise NotYet("Nothing hangs, but rank 0 does not return the validation loss as a number.")
    if distance(weights, right_weights) > TOLERANCE:
        raise NotYet(
            "Nothing hangs, but the next epoch learns something else. Is the model back in train mode?"
        )
    if distance(torch.tensor(losses), torch.tensor(right_losses)) > 1e-6:
        raise NotYet(
            "Nothing hangs, but that is not the loss of rank 0's `held_out` in eval mode. In train mode, "
            "BatchNorm would use the statistics of the held-out data, and keep them."
        )
    return "All ranks make the same collective calls, rank 0 gets its loss, and training is undisturbed."
