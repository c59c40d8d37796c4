"""What each fix costs in training: a small net on scikit-learn's digits, on two real ranks."""

import gzip
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpviz.comparison.layers import with_group_norm
from ddpviz.internals.buffer_broadcast import broadcast_flag
from ddpviz.launch.rank.connection import post

METHODS = ("sync-on", "sync-off", "concatenate", "sync-batchnorm", "group-norm")
SHARDS = ("even", "skewed")
BATCH_SIZE = 32
CHECKS = 15

_LAYERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "sync-batchnorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "group-norm": with_group_norm,
}


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor


class Check(NamedTuple):
    """One rank's model after some steps."""

    step: int
    accuracy: float  # in eval mode, on held-out images of all ten digits
    running_mean: list[float]  # as that evaluation found it; empty without BatchNorm
    weight_sum: float


def _rows() -> Tensor:
    """Read from scikit-learn's own file. Importing it would cost the kernel 80 MB for good."""
    package = find_spec("sklearn")
    if not (package and package.origin):
        raise ImportError("The digits come with scikit-learn: pip install scikit-learn")
    with gzip.open(Path(package.origin).parent / "datasets/data/digits.csv.gz", "rt") as lines:
        return torch.tensor([[float(value) for value in line.split(",")] for line in lines])


def load(seed: int) -> tuple[Digits, Digits]:
    """1,297 images to train on and 500 held out."""
    rows = _rows()
    pixels, labels = rows[:, :-1], rows[:, -1]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    images, labels = pixels[order].float() / 16, labels[order].long()
    return Digits(images[500:], labels[500:]), Digits(images[:500], labels[:500])


def train_all(
    rank: int, training: Digits, held_out: Digits, steps: int, seed: int
) -> dict[tuple[str, str], list[Check]]:
    """Posts the number of each training that has ended."""
    ours = {
        "even": torch.arange(len(training.labels)) % 2 == rank,
        "skewed": training.labels // 5 == rank,
    }
    found = {}
    for shards in SHARDS:
        shard = Digits(*(part[ours[shards]] for part in training))
        for method in METHODS:
            torch.default_generator.manual_seed(2 * seed + rank)
            found[shards, method] = _train(method, shard, held_out, steps)
            post(len(found))
    return found


def _train(method: str, shard: Digits, held_out: Digits, steps: int) -> list[Check]:
    net: nn.Module = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    net = _LAYERS[method](net) if method in _LAYERS else net
    model = DDP(net, **{broadcast_flag(): method != "sync-off"})  # type: ignore[arg-type]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    due = {-(-steps * check // CHECKS) for check in range(1, CHECKS + 1)}
    checks = []
    for step in range(1, steps + 1):
        chosen = torch.randint(len(shard.labels), (BATCH_SIZE,))
        clean, labels = shard.images[chosen], shard.labels[chosen]
        damaged = clean * (torch.rand_like(clean) > 0.2)
        if method == "concatenate":
            first, second = model(torch.cat([clean, damaged])).chunk(2)
        else:
            # With the broadcast on, this is what lets the step run on every release: one broadcast, at its start.
            with model.no_sync() if method == "sync-on" else nullcontext():
                first = model(clean)
            second = model(damaged)
        optimizer.zero_grad()
        ((F.cross_entropy(first, labels) + F.cross_entropy(second, labels)) / 2).backward()
        optimizer.step()
        if step in due:
            checks.append(_check(model, step, held_out))
    return checks


@torch.no_grad()
def _check(model: DDP, step: int, held_out: Digits) -> Check:
    right = model.eval()(held_out.images).argmax(1) == held_out.labels
    model.train()
    running_mean = getattr(model.module[1], "running_mean", torch.zeros(0))
    weight_sum = sum(float(weight.double().sum()) for weight in model.parameters())
    return Check(step, float(right.double().mean()), running_mean.tolist(), weight_sum)
