"""Trains one small model in six ways on two ranks, and notes what its normalisation layer does."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpviz.internals.buffer_broadcast import broadcast_flag
from ddpviz.trace.events import Where

SKEWS = (0.0, 0.5, 1.0, 2.0, 4.0)
SIZES = (2, 4, 8, 16, 32)  # samples of one rank in one forward
STEPS = 5
WORLD_SIZE = 2
SECOND_SHIFT = 1.5  # the second input differs from the first, as fake images differ from real ones

Forwards = Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]


def two_forwards(model: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    a = model(first)
    b = model(second)
    return a, b


def first_under_no_sync(model: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    with model.no_sync():
        a = model(first)
    b = model(second)
    return a, b


def concatenated(model: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    both = torch.cat([first, second])
    a, b = model(both).chunk(2)
    return a, b


def batch_norm() -> nn.Module:
    return nn.BatchNorm1d(8)


def group_norm() -> nn.Module:
    return nn.GroupNorm(2, 8)


def ways() -> dict[str, tuple[Callable[[], nn.Module], Forwards, dict[str, Any]]]:
    """For each way with DDP: the layer, the forwards and the wrapper's arguments."""
    return {
        "ddp": (batch_norm, first_under_no_sync, {}),
        "broadcast-off": (batch_norm, two_forwards, {broadcast_flag(): False}),
        "sync-batch-norm": (lambda: nn.SyncBatchNorm(8), two_forwards, {}),
        "concatenation": (batch_norm, concatenated, {}),
        "group-norm": (group_norm, two_forwards, {}),
    }


@dataclass
class LayerCall:
    """Channel 0 of the normalisation layer, in one forward."""

    where: Where  # the function that made the call, and the line in its body
    samples: list[float]
    mean: float  # the one that it subtracted
    running: list[float]  # before and after; empty where there is no running mean


@dataclass
class Measured:
    steps: list[list[LayerCall]] = field(default_factory=list)
    distances: dict[str, float] = field(default_factory=dict)  # of the first step's gradients


Results = dict[tuple[str, float, int], Measured]  # by way, skew and size


def measure(rank: int) -> Results:
    results: Results = {}
    for skew, size in product(SKEWS, SIZES):
        data = list(_batches(skew, size))
        whole = [[part.flatten(0, 1) for part in batch] for batch in data]
        own = [[part[rank] for part in batch] for batch in data]
        results["one-device", skew, size], with_batch_norm = _train(_net(batch_norm), two_forwards, whole)
        _, with_group_norm = _train(_net(group_norm), two_forwards, whole[:1])
        for way, (layer, forwards, options) in ways().items():
            measured, gradients = _train(DDP(_net(layer), **options), forwards, own)
            reference = with_group_norm if layer is group_norm else with_batch_norm
            measured.distances = _distances(gradients, reference)
            results[way, skew, size] = measured
        results["one-device", skew, size].distances = _distances(with_batch_norm, with_batch_norm)
    return results


def _batches(skew: float, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Two inputs and their labels, each with a row for each rank. The ranks' means are `skew` apart."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        # The same draws for every size, so that a larger batch only adds samples.
        noise = torch.randn(2, WORLD_SIZE, max(SIZES), 4, generator=generator, dtype=torch.float64)[
            :, :, :size
        ]
        first, second = noise + skew * torch.arange(WORLD_SIZE).view(-1, 1, 1)
        yield first, second + SECOND_SHIFT, (noise[0, :, :, 1] > 0).long()


def _net(layer: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    net = nn.Sequential()
    net.stem, net.norm = nn.Linear(4, 8, bias=False), layer()
    net.tanh, net.head = nn.Tanh(), nn.Linear(8, 2)
    with torch.no_grad():  # channel 0 shows the first feature as it is
        net.get_parameter("stem.weight")[0] = torch.eye(4)[0]
    return net.double()


def _train(
    model: nn.Module, forwards: Forwards, data: list[list[Tensor]]
) -> tuple[Measured, dict[str, Tensor]]:
    """No optimizer steps, so that every way sees the same weights. Returns the first gradients too."""
    net = model.module if isinstance(model, DDP) else model
    norm, measured = net.get_submodule("norm"), Measured()
    gradients: dict[str, Tensor] = {}
    running: list[float] = []

    def note_running(*_: object) -> None:
        running.extend(buffer[0].item() for name, buffer in norm.named_buffers() if name == "running_mean")

    def note_forward(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        note_running()
        x, y = inputs[0][:, 0].tolist(), output[:, 0].tolist()
        # The output is (x - mean) / deviation, so two samples give away the mean that the layer used.
        mean = x[0] - y[0] * (x[1] - x[0]) / (y[1] - y[0])
        line = next(line for frame, line in traceback.walk_stack(None) if frame.f_code is forwards.__code__)
        where = Where(forwards.__name__, line - forwards.__code__.co_firstlineno)
        measured.steps[-1].append(LayerCall(where, x, mean, running[-2:]))

    norm.register_forward_pre_hook(note_running)
    norm.register_forward_hook(note_forward)
    for first, second, labels in data:
        measured.steps.append([])
        a, b = forwards(model, first, second)
        loss = nn.functional.cross_entropy(a, labels) + nn.functional.cross_entropy(b, labels)
        loss.backward()
        gradients = gradients or {
            name: each.grad.clone() for name, each in net.named_parameters() if each.grad is not None
        }
    return measured, gradients


def _distances(gradients: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    return {name: ((gradients[name] - each).norm() / each.norm()).item() for name, each in reference.items()}
