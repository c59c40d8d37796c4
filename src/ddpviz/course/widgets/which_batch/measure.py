"""Trains one small model in six ways on two ranks, and notes what its normalisation layer does."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

SKEWS = (0.0, 0.5, 1.0, 2.0, 4.0)
SIZES = (2, 4, 8, 16, 32)  # samples of one rank in one forward
STEPS = 5
WORLD_SIZE = 2
SECOND_SHIFT = 1.5  # the second input differs from the first, as fake images differ from real ones

Pairs = Iterable[tuple[Tensor, Tensor]]
Way = Callable[[nn.Module, Pairs], Pairs]  # yields the two outputs of each step


# The widget shows the body of each way, up to its `yield`.
def one_device(net: nn.Module, whole_batches: Pairs) -> Pairs:
    model = net  # no DDP
    for first, second in whole_batches:
        a = model(first)
        b = model(second)
        yield a, b


def ddp(net: nn.Module, batches: Pairs) -> Pairs:
    model = DDP(net)
    for first, second in batches:
        with model.no_sync():  # lesson 6's fix
            a = model(first)
        b = model(second)
        yield a, b


def broadcast_off(net: nn.Module, batches: Pairs) -> Pairs:
    model = DDP(net, broadcast_buffers=False)
    for first, second in batches:
        a = model(first)
        b = model(second)
        yield a, b


def sync_batch_norm(net: nn.Module, batches: Pairs) -> Pairs:
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    model = DDP(net)
    for first, second in batches:
        a = model(first)
        b = model(second)
        yield a, b


def concatenation(net: nn.Module, batches: Pairs) -> Pairs:
    model = DDP(net)
    for first, second in batches:
        both = torch.cat([first, second])
        a, b = model(both).chunk(2)
        yield a, b


def group_norm(net: nn.Module, batches: Pairs) -> Pairs:
    net.norm = nn.GroupNorm(2, 8)  # was BatchNorm
    model = DDP(net)
    for first, second in batches:
        a = model(first)
        b = model(second)
        yield a, b


WITH_DDP: dict[str, Way] = {
    "ddp": ddp,
    "broadcast-off": broadcast_off,
    "sync-batch-norm": sync_batch_norm,
    "concatenation": concatenation,
    "group-norm": group_norm,
}


@dataclass
class LayerCall:
    """Channel 0 of the normalisation layer, in one forward."""

    line: int  # in the body of its way
    samples: list[float]
    mean: float  # the one that it subtracted
    running: list[float]  # before and after; empty where there is no running mean


@dataclass
class Measured:
    steps: list[list[LayerCall]] = field(default_factory=list)
    distances: dict[str, float] = field(default_factory=dict)  # of the first step's gradients


Results = dict[tuple[str, float, int], Measured]  # by way, skew and size


def measure(rank: int) -> Results:
    warnings.filterwarnings("ignore", ".*broadcast_buffers")  # the spelling that every release takes
    torch.set_default_dtype(torch.float64)
    results: Results = {}
    for skew, size in product(SKEWS, SIZES):
        data = list(_batches(skew, size))
        whole = [[part.flatten(0, 1) for part in batch] for batch in data]
        own = [[part[rank] for part in batch] for batch in data]
        results["one-device", skew, size], with_batch_norm = _train(one_device, nn.BatchNorm1d(8), whole)
        _, with_group_norm = _train(one_device, nn.GroupNorm(2, 8), whole[:1])
        for name, way in WITH_DDP.items():
            measured, gradients = _train(way, nn.BatchNorm1d(8), own)
            reference = with_group_norm if way is group_norm else with_batch_norm
            measured.distances = _distances(gradients, reference)
            results[name, skew, size] = measured
        results["one-device", skew, size].distances = _distances(with_batch_norm, with_batch_norm)
    return results


def _batches(skew: float, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Two inputs and their labels, each with a row for each rank. The ranks' means are `skew` apart."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        # The same draws for every size, so that a larger batch only adds samples.
        noise = torch.randn(2, WORLD_SIZE, max(SIZES), 4, generator=generator)[:, :, :size]
        first, second = noise + skew * torch.arange(WORLD_SIZE).view(-1, 1, 1)
        yield first, second + SECOND_SHIFT, (noise[0, :, :, 1] > 0).long()


def _net(norm: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    net = nn.Sequential()
    net.stem, net.norm = nn.Linear(4, 8, bias=False), norm
    net.tanh, net.head = nn.Tanh(), nn.Linear(8, 2)
    with torch.no_grad():  # channel 0 shows the first feature as it is
        net.get_parameter("stem.weight")[0] = torch.eye(4)[0]
    return net


def _train(way: Way, norm: nn.Module, data: list[list[Tensor]]) -> tuple[Measured, dict[str, Tensor]]:
    """No optimizer steps, so that every way sees the same weights. Returns the first gradients too."""
    net, measured = _net(norm), Measured()
    gradients: dict[str, Tensor] = {}
    running: list[float] = []

    def note_running(layer: nn.Module, *_: object) -> None:
        running.extend(buffer[0].item() for name, buffer in layer.named_buffers() if name == "running_mean")

    def note_forward(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        note_running(layer)
        x, y = inputs[0][:, 0].tolist(), output[:, 0].tolist()
        # The output is (x - mean) / deviation, so two samples give away the mean that the layer used.
        mean = x[0] - y[0] * (x[1] - x[0]) / (y[1] - y[0])
        line = next(line for frame, line in traceback.walk_stack(None) if frame.f_code is way.__code__)
        measured.steps[-1].append(LayerCall(line - way.__code__.co_firstlineno, x, mean, running[-2:]))

    def batches() -> Pairs:
        layer = net.get_submodule("norm")  # by now the way has put its own layer there
        layer.register_forward_pre_hook(note_running)
        layer.register_forward_hook(note_forward)
        for first, second, _ in data:
            measured.steps.append([])
            yield first, second

    for (a, b), (*_, labels) in zip(way(net, batches()), data, strict=True):
        loss = nn.functional.cross_entropy(a, labels) + nn.functional.cross_entropy(b, labels)
        loss.backward()
        gradients = gradients or {
            name: each.grad.clone() for name, each in net.named_parameters() if each.grad is not None
        }
    return measured, gradients


def _distances(gradients: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    return {name: ((gradients[name] - each).norm() / each.norm()).item() for name, each in reference.items()}
