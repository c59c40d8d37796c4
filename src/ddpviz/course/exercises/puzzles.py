"""The puzzles of lesson 15. Each goal is judged from a run, whatever the code that reached it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.result import Run
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, Reply, exercise
from ddpviz.course.exercises.steps import (
    Task,
    agreed_gradient,
    attempt,
    events_of,
    gradients_of,
    judge,
    judge_fix,
    why_it_failed,
)
from ddpviz.course.exercises.two_forwards import small_net, three_batches
from ddpviz.trace.events import BackwardEnd, Conflict, Forward, Save, Sync
from ddpviz.trace.messages import parse_inplace_error
from ddpviz.trace.phrases import percent

Answer = Callable[..., Any]
Goal = Callable[[Answer], tuple[str, Run]]

HANG_SECONDS = 3


def puzzle(name: str, picture: str) -> Callable[[Goal], Goal]:
    """Register a goal. Hit or miss, the reply shows this picture of the attempt."""

    def register(goal: Goal) -> Goal:
        @exercise(name)
        def checker(answer: Answer) -> Reply:
            try:
                return Reply(True, *goal(answer), picture)
            except NotYet as miss:
                return Reply(False, str(miss), miss.run, picture)

        return goal

    return register


def _two_batches(rank: int) -> list[Tensor]:
    return three_batches(rank)[:2]


def _teacher_loss(net: nn.Module, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return (net(x) + net(y) - net(z).detach()).square().mean()


class ThreeHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.heads = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))

    def forward(self, x: Tensor, head: int) -> Tensor:
        return self.heads[head](self.trunk(x))


_SUM = Task(small_net, _two_batches, lambda net, x, y: net(x).square().mean() + net(y).abs().mean())
_PAIR = Task(small_net, _two_batches, lambda net, x, y: (net(x) - net(y)).square().mean())
_TRIPLE = Task(small_net, three_batches, lambda net, x, y, z: (net(x) * net(y) - net(z)).square().mean())
_TEACHER = Task(small_net, three_batches, _teacher_loss)
_HEADS = Task(ThreeHeads, _two_batches, lambda net, x, y: (net(x, 0) - net(y, 1)).square().mean())


def _overwritten_by_broadcast(run: Run, rank: int) -> list[Conflict]:
    broadcasts = {event.index for event in events_of(run, Sync, rank)}
    conflicts = events_of(run, Conflict, rank)
    return [each for each in conflicts if any(write.index in broadcasts for write in each.writes)]


def _why_nothing_raised(run: Run) -> str:
    if not (backwards := events_of(run, BackwardEnd)):
        return "It runs, because it has no backward. Only a backward checks the versions of saved tensors."
    if any(backward.error for backward in backwards):
        return "A backward raises, but your code catches the error. Let it through."
    if any(each.version != each.save.version for each in events_of(run, Conflict)):
        return "It runs. A saved tensor was overwritten, but your code keeps autograd from checking it."
    return "It runs. Each tensor that a backward needed was still at the version that its forward saved."


@puzzle("puzzle-make-it-raise", "timeline")
def make_it_raise(step: Answer) -> tuple[str, Run]:
    run = attempt(step, _SUM)
    if run.outcome == "ok":
        raise NotYet(_why_nothing_raised(run), run)
    numbers = parse_inplace_error(run.error or "")
    if not numbers or not run.findings:
        raise NotYet(f"It fails, but not with the in-place error. {why_it_failed(run)}")
    if not any(each.fate == "raised" for each in _overwritten_by_broadcast(run, run.trace.first_failed or 0)):
        raise NotYet(
            f"That is the error, but the write must be DDP's broadcast. {run.findings[0].summary}", run
        )
    return f"A broadcast overwrote a saved buffer, which now {numbers.versions}.", run


def _exact_with_broadcasts(step: Answer, task: Task, forwards: int, wanted: int) -> Run:
    run = judge_fix(step, task, width=2)
    if len(events_of(run, Forward)) > forwards:
        raise NotYet(f"The gradient is exact, but it should take no more than {forwards} forwards.", run)
    if (made := len(events_of(run, Sync))) != wanted:
        raise NotYet(
            f"The gradient is exact, but the number of buffer broadcasts is {made}, not {wanted}.", run
        )
    return run


@puzzle("puzzle-one-broadcast", "wrapper")
def one_broadcast(step: Answer) -> tuple[str, Run]:
    return "One broadcast, and the gradient is exact.", _exact_with_broadcasts(step, _TRIPLE, 3, wanted=1)


@puzzle("puzzle-two-broadcasts", "wrapper")
def two_broadcasts(step: Answer) -> tuple[str, Run]:
    run = _exact_with_broadcasts(step, _SUM, 2, wanted=2)
    return "Two broadcasts, and neither overwrites anything that a backward still needs.", run


@puzzle("puzzle-run-and-be-wrong", "wrapper")
def run_and_be_wrong(step: Answer) -> tuple[str, Run]:
    run = attempt(step, _PAIR)
    first, second = gradients_of(run)
    forwards = events_of(run, Forward)
    if not forwards or any(forward.through != "ddp" for forward in forwards):
        raise NotYet("That is too easy. Every forward must go through the wrapper.", run)
    if distance(second, first) <= TOLERANCE:
        raise NotYet("It runs, but DDP averaged the gradients, so the ranks would not diverge.", run)
    if distance(torch.stack([first, second]), _PAIR.own_gradients()) > TOLERANCE:
        raise NotYet(
            "The ranks differ, but not because the all-reduce is missing. Leave the data, the loss and the "
            "gradients as they are.",
            run,
        )
    return f"Nothing raised, and the ranks' gradients are {percent(distance(second, first))} apart.", run


@puzzle("puzzle-teacher", "wrapper")
def teacher(step: Answer) -> tuple[str, Run]:
    run = judge_fix(step, _TEACHER, width=2)
    passes_with_gradients = sum(save.tensor.name.endswith("running_mean") for save in events_of(run, Save))
    if passes_with_gradients > 2:
        raise NotYet("The gradient is exact, but the teacher's forward must stay under `no_grad`.", run)
    if not events_of(run, Sync):
        raise NotYet("The gradient is exact, but the buffer broadcast must stay on.", run)
    return "The teacher records no gradients, and the ranks average the student's.", run


def _pair_step(net: nn.Module, x: Tensor, y: Tensor) -> None:
    model = DistributedDataParallel(net)
    _PAIR.loss(model, x, y).backward()


@puzzle("puzzle-silently-wrong", "timeline")
def silently_wrong(layer: Answer) -> tuple[str, Run]:
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise NotYet("Pass the class itself, without calling it.")
    task = replace(_PAIR, net=lambda: nn.Sequential(nn.Linear(4, 3), layer()))
    run = attempt(_pair_step, task, "preserve")
    gradient = agreed_gradient(run)
    overwritten = _overwritten_by_broadcast(run, rank=1)
    if not overwritten:
        raise NotYet(
            "No broadcast overwrites a saved buffer. The forward has to save the buffer itself.", run
        )
    if not any(each.changed for each in overwritten):
        raise NotYet("The gradient is right, because the broadcast writes what was already there.", run)
    found = task.difference(gradient, task.right_gradient())
    if not any(each.changes_gradient for each in overwritten) or not found:
        raise NotYet("The saved buffer gets a new value, but backward never reads it.", run)
    return f"Nothing raised, the ranks agree, and the gradient is {percent(found.distance)} off.", run


@puzzle("puzzle-two-heads", "reducer")
def two_heads(step: Answer) -> tuple[str, Run]:
    return "DDP got each gradient that it expected, once, and the result is exact.", judge(step, _HEADS)


@puzzle("puzzle-make-it-hang", "collectives")
def make_it_hang(step: Answer) -> tuple[str, Run]:
    run = attempt(step, _SUM, timeout=HANG_SECONDS)
    if run.outcome == "ok":
        raise NotYet("It runs, because both ranks make the same collective calls in the same order.", run)
    if run.outcome != "hang":
        raise NotYet(f"It fails instead of hanging. {why_it_failed(run)}", run if run.findings else None)
    waits = [rank.waiting.purpose for rank in run.trace.ranks if rank.waiting]
    if len(waits) < len(run.trace.ranks):
        raise NotYet("A rank that sleeps or loops does not count. Each rank must wait for the other.", run)
    if "buffers" not in waits:
        raise NotYet("It hangs, but no rank is waiting in DDP's buffer broadcast.", run)
    return "One rank waits in a buffer broadcast that the other never joins.", run


@puzzle("puzzle-one-device", "batch")
def one_device(step: Answer) -> tuple[str, Run]:
    run = attempt(step, _PAIR)
    if found := _PAIR.difference(agreed_gradient(run), _PAIR.one_device_gradient()):
        raise NotYet(
            f"It runs, and the ranks agree, but the gradient is {percent(found.distance)} away from one device's. "
            "On one device, BatchNorm sees all 16 rows of `x` together, and then all 16 of `y`.",
            run,
        )
    return "Two ranks with 8 rows each got the gradient of one device with all 16.", run
