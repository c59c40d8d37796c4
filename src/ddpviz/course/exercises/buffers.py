"""Lessons 4 and 5."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.run import run
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.steps import Rescale, Task, judge, run_answer
from ddpviz.course.exercises.two_forwards import small_net, three_batches
from ddpviz.trace.events import Conflict, Sync
from ddpviz.trace.messages import parse_inplace_error
from ddpviz.trace.phrases import percent

MakeLayer = Callable[[], nn.Module]


@exercise("write-the-message")
def write_the_message(step: Callable[[int], Any], is_at: int, expected: int) -> str:
    if not (isinstance(is_at, int) and isinstance(expected, int)):
        raise NotYet("Answer with two whole numbers.")
    message = run(step, buffer_sync="bump", device="cpu").error or ""
    found = parse_inplace_error(message)
    if not found:
        raise NotYet("This step no longer raises the in-place error. Put it back as it was.")
    if is_at < expected:
        raise NotYet("A counter only goes up, so the version that it is at comes first, and is the larger.")
    if is_at > found.version:
        raise NotYet(
            "The first number is too high. A copied buffer starts at 0, and not every call broadcasts."
        )
    if is_at < found.version:
        raise NotYet(
            "The first number is too low. Wrapping counts, and so do the broadcasts of a step that went well."
        )
    if expected != found.expected:
        raise NotYet(
            "The first number is right. For the second: backward meets the latest forward's save first."
        )
    return f"The run says: {found.versions}."


def _gradient_across_a_sync(rank: int, make_layer: MakeLayer) -> Tensor | None:
    layer = make_layer().double()
    net = nn.Sequential(nn.PReLU(init=1.0).double(), layer)
    model, x = DistributedDataParallel(net), torch.ones(1, 3, dtype=torch.float64, requires_grad=True)
    first = model(x)
    if rank == 0:
        layer.scale = torch.full((3,), 5.0, dtype=torch.float64)
    (first + model(x)).sum().backward()
    return x.grad


@exercise("make-a-layer-safe")
def make_a_layer_safe(make_layer: MakeLayer) -> str:
    layer = make_layer()
    if "scale" not in dict(layer.named_buffers()):
        raise NotYet(
            "`scale` is no longer a buffer, so it would be missing from checkpoints. Keep it as one."
        )
    start = layer.get_buffer("scale").double()
    layer.scale = torch.tensor([1.0, 2.0, 3.0])
    if not torch.allclose(layer(torch.full((2, 3), 2.0)), torch.tensor([2.0, 4.0, 6.0])):
        raise NotYet("The layer should still multiply its input by whatever `scale` holds.")
    try:
        gradient = run_answer(_gradient_across_a_sync, make_layer).results[1]
    except NotYet as reason:
        raise NotYet(
            f"{reason} Views and `detach()` share the buffer's counter, so they do not help.", reason.run
        ) from None
    if gradient is None:
        raise NotYet("No gradient gets through the layer any more.")
    if (error := distance(gradient[0], start + 5)) > TOLERANCE:
        raise NotYet(
            "It no longer raises, but backward still reads the buffer's own memory. When the broadcast brought rank 1 "
            f"a new value, its gradient was {percent(error)} off. `.data` only hides the write."
        )
    return "Backward keeps its own copy, so the gradient is right even when a broadcast changes the buffer."


def _two_forwards(rank: int, make_layer: MakeLayer) -> None:
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 3), make_layer()))
    left, right, _ = three_batches(rank)
    (model(left) - model(right)).square().mean().backward()


@exercise("who-is-at-risk")
def who_is_at_risk(layers: Sequence[type[nn.Module]], answer: Any) -> str:
    chosen = {getattr(each, "__name__", each) for each in ([answer] if isinstance(answer, str) else answer)}
    if unknown := chosen - {layer.__name__ for layer in layers}:
        raise NotYet(f"There is no layer called {unknown.pop()!r} here.")
    for layer in layers:
        name, result = layer.__name__, run_answer(_two_forwards, layer, buffer_sync="preserve")
        is_wrong = any(finding.severity == "wrong" for finding in result.findings)
        if is_wrong and name not in chosen:
            raise NotYet(
                "One that you left out has a buffer that backward reads, and that differs between ranks."
            )
        if name in chosen and not is_wrong:
            is_saved = any(isinstance(event, Conflict) for event in result.trace.ranks[1].events)
            why = (
                "its buffer is the same on every rank"
                if is_saved
                else "its backward does not need the buffer"
            )
            raise NotYet(f"`{name}`'s gradient was right in a real run: {why}.")
    return "Real runs agree. It takes a buffer that backward reads, and a broadcast that changes it."


def _net_that_reads_its_buffer() -> nn.Module:
    return small_net().append(Rescale(2))


def _pair_loss(net: nn.Module, left: Tensor, right: Tensor) -> Tensor:
    return (net(left) - net(right)).square().mean()


def _two_batches(rank: int) -> list[Tensor]:
    return three_batches(rank)[:2]


@exercise("right-on-every-release")
def right_on_every_release(pair_step: Callable[..., Any]) -> str:
    task = Task(_net_that_reads_its_buffer, _two_batches, _pair_loss)
    for buffer_sync, releases in (("preserve", "From 2.12"), ("bump", "Up to 2.11")):
        try:
            result = judge(pair_step, task, buffer_sync)  # type: ignore[arg-type]
        except NotYet as reason:
            raise NotYet(f"{releases}: {reason}", reason.run) from None
    if not any(isinstance(event, Sync) for event in result.trace.ranks[0].events):
        raise NotYet(
            "The gradient is right, but the buffers are never broadcast now. Keep the first broadcast only."
        )
    return "The buffers are broadcast once, before anything is saved, and the gradient is exact on every release."
