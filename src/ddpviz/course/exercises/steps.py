"""Judges a learner's training step by the gradients that it leaves on real ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ddpviz.api.failure import users_line
from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE, Difference, gradient_difference
from ddpviz.course.exercises import NotYet
from ddpviz.trace import BufferSync
from ddpviz.trace.events import Event, Forward, Save, Where
from ddpviz.trace.messages import is_inplace_error
from ddpviz.trace.phrases import percent

WORLD_SIZE = 2

Kind = TypeVar("Kind", bound=Event)


@dataclass(frozen=True)
class Task:
    """A step whose right gradient is that of `loss(net, *batch)` without DDP, averaged over the ranks."""

    net: Callable[[], nn.Module]
    batch: Callable[[int], Sequence[Tensor]]  # given the rank
    loss: Callable[..., Tensor]

    def prepare(self, rank: int) -> tuple[nn.Module, list[Tensor]]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            net = _in_float64(self.net())
            torch.manual_seed(1 + rank)
            return net, [part.double() if part.is_floating_point() else part for part in self.batch(rank)]

    def difference(self, gradient: Tensor, right: Tensor) -> Difference:
        """Between two gradients, each with all the parameters in one vector."""
        sizes = {name: weight.numel() for name, weight in self.prepare(0)[0].named_parameters()}
        ours, theirs = (
            dict(zip(sizes, each.split([*sizes.values()]), strict=True)) for each in (gradient, right)
        )
        return gradient_difference(ours, theirs)

    def right_gradient(self) -> Tensor:
        return self.own_gradients().mean(0)

    def own_gradients(self) -> Tensor:
        """A row for each rank: its gradient before any averaging."""
        total = []
        for rank in range(WORLD_SIZE):
            net, batch = self.prepare(rank)
            self.loss(net, *batch).backward()
            total.append(torch.cat([_flat_gradient(weight) for weight in net.parameters()]))
        return torch.stack(total)

    def one_device_gradient(self) -> Tensor:
        """The gradient of one device that holds every rank's batch."""
        nets, batches = zip(*map(self.prepare, range(WORLD_SIZE)), strict=True)
        self.loss(nets[0], *map(torch.cat, zip(*batches, strict=True))).backward()
        return torch.cat([_flat_gradient(weight) for weight in nets[0].parameters()])


def _in_float64(net: nn.Module) -> nn.Module:
    """`net.double()` would replace the buffers, and their counters would not be those that the lessons quote."""
    for tensor in (*net.parameters(), *net.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.double()
    return net


class Rescale(nn.Module):
    """Keeps a buffer that differs between ranks and that backward reads: hiding the error breaks it."""

    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        self.scale = 1 + x.detach().abs().amax(0)
        return x / self.scale


def run_answer(
    function: Callable[..., Any], *args: Any, buffer_sync: BufferSync = "bump", **options: Any
) -> Run:
    """Run on real ranks. Any failure becomes a reply that says why."""
    run = run_unchecked(function, *args, buffer_sync=buffer_sync, device="cpu", timeout=20, **options)
    if run.outcome != "ok":
        raise NotYet(why_it_failed(run), run if run.findings else None)
    return run


def attempt(
    answer: Callable[..., Any], task: Task, buffer_sync: BufferSync = "bump", timeout: float = 20
) -> Run:
    """Run `answer(net, *batch)`, which wraps `net` and calls backward. Each rank's result is its gradient."""
    if not callable(answer):
        raise NotYet("Pass the function itself, without calling it.")
    return run_unchecked(
        _gradients_after,
        answer,
        task,
        world_size=WORLD_SIZE,
        buffer_sync=buffer_sync,
        device="cpu",
        timeout=timeout,
    )


def agreed_gradient(run: Run) -> Tensor:
    """The gradient that an attempt left on every rank. Raises NotYet if it failed, or the ranks differ."""
    gradients = gradients_of(run)
    if distance(gradients[1], gradients[0]) > TOLERANCE:
        raise NotYet(
            f"It runs, but the ranks end with different gradients, and would diverge. {_unaveraged(run)}", run
        )
    return gradients[0]


def gradients_of(run: Run) -> list[Tensor]:
    """Each rank's gradient after an attempt. Raises NotYet unless it ran, and left one."""
    if run.outcome != "ok":
        raise NotYet(why_it_failed(run), run if run.findings else None)
    for finding in run.findings:
        if finding.severity == "error":
            raise NotYet(f"The error still happens, and your code hides it. {finding.summary}", run)
    if not run.results[0].any():
        raise NotYet(
            "It runs, but `net` is left with no gradient. Call `backward()`, and do not clear the result.",
            run,
        )
    return run.results


def judge(answer: Callable[..., Any], task: Task, buffer_sync: BufferSync = "bump") -> Run:
    """An attempt at `task`. Raises NotYet unless its gradient is exact."""
    run = attempt(answer, task, buffer_sync)
    if found := task.difference(agreed_gradient(run), task.right_gradient()):
        raise NotYet(
            f"It runs, but the gradient is {percent(found.distance)} away from the original step's without DDP. "
            f"{_changed(run, task)}",
            run,
        )
    return run


def judge_fix(answer: Callable[..., Any], task: Task, width: int) -> Run:
    """As `judge`, and again with a last layer of `width` features that exposes a silenced error."""
    run = judge(answer, task)

    def stricter() -> nn.Module:
        net = task.net()
        assert isinstance(net, nn.Sequential)
        return net.append(Rescale(width))

    try:
        judge(answer, Task(stricter, task.batch, task.loss))
    except NotYet as reason:
        raise NotYet(
            "It works for this network, but DDP still overwrites the saved buffers: you have only kept "
            f"autograd from noticing. With one more layer, whose backward reads its buffer, it fails. {reason}",
            reason.run,
        ) from None
    return run


def events_of(run: Run, kind: type[Kind], rank: int = 0) -> list[Kind]:
    return [event for event in run.trace.ranks[rank].events if isinstance(event, kind)]


def _gradients_after(rank: int, answer: Callable[..., Any], task: Task) -> Tensor:
    net, batch = task.prepare(rank)
    weights = list(net.parameters())
    answer(net, *batch)
    return torch.cat([_flat_gradient(weight) for weight in weights])


def _flat_gradient(weight: Tensor) -> Tensor:
    return (torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()


def _unaveraged(run: Run) -> str:
    forwards = events_of(run, Forward)
    wrapped = [forward for forward in forwards if forward.through == "ddp"]
    if not wrapped:
        return "No forward went through the DDP wrapper, so nothing averaged the gradients."
    if all(forward.no_sync or not forward.grad_enabled for forward in wrapped):
        return (
            "Every call of the wrapper was under `no_sync()` or `no_grad()`. DDP averages a backward only "
            "after a call that is outside both."
        )
    return "DDP averages one backward after a call of the wrapper, and only while a variable still holds it."


def _changed(run: Run, task: Task) -> str:
    events = run.trace.ranks[0].events
    for finding in run.findings:
        if finding.severity == "wrong":
            is_sync = finding.cause == "buffer-broadcast"
            return (
                "A broadcast gave a saved buffer another value, and backward read it."
                if is_sync
                else finding.summary
            )
    if any(isinstance(event, Forward) and not event.training for event in events):
        return "In eval mode BatchNorm uses its running statistics, and not those of the batch."
    rows = len(task.prepare(0)[1][0])
    norms = [event for event in events if isinstance(event, Save) and event.op == "batch_norm"]
    if any(len(save.shape) > 1 and save.shape[0] > rows for save in norms):
        return "BatchNorm now takes its mean and variance over the joined batches, so every output changes."
    return "It now computes something else. Compare the forward and the loss with the original, line by line."


def _misplaced_no_sync(run: Run) -> str:
    forwards = events_of(run, Forward)
    is_late = len(forwards) > 1 and not forwards[0].no_sync and any(each.no_sync for each in forwards)
    return " `no_sync()` skips the broadcast of the call after it, not its own." if is_late else ""


def why_it_failed(run: Run) -> str:
    failed, errors = run.trace.failed, [each for each in run.findings if each.severity == "error"]
    if errors:
        opening = "The in-place error is raised." if is_inplace_error(run.error) else "It fails."
        code = run.trace.code(Where(errors[0].file or "", errors[0].line or 0))
        line = f" See `{code}`." if code else ""
        return f"{opening} {errors[0].summary}{line}{_misplaced_no_sync(run)}"
    assert failed is not None
    if run.outcome == "hang":
        return "It hangs. Do all ranks make the same collective calls, in the same order?"
    code = users_line(failed).partition("\n")[2].strip()
    said = f"Rank {failed.rank} failed with {failed.error_type or 'a crash'}: {(failed.error or '')[:600]}"
    return f"{said}\nSee `{code}`." if code else said
