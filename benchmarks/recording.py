"""What recording costs, and how that grows with the job."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from common import Result, timed

import ddpviz


def _trainer(net: Any, *shape: int) -> Callable[[], None]:
    import torch

    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(*shape)).square().mean().backward()
        optimizer.step()

    return step


def _resnet_steps(rank: int, anomaly: bool) -> float:
    import torch
    from torchvision.models import resnet18

    step = _trainer(resnet18(), 4, 3, 64, 64)
    with torch.autograd.set_detect_anomaly(anomaly):
        return median([timed(step) for _ in range(10)][3:])


def recorder() -> Iterator[Result]:
    modes = [(False, False), (True, False), (False, True)]
    rounds = [
        [ddpviz.run(_resnet_steps, anomaly, record=record).results[0] for record, anomaly in modes]
        for _ in range(15)
    ]
    # A machine's speed drifts, so each round is compared with its own plain step.
    ratios = [(plain, recorded / plain, anomaly / plain) for plain, recorded, anomaly in rounds]
    plain, recorded, anomaly = map(median, zip(*ratios, strict=True))
    measured = f"{recorded:.2f}× a plain step of {plain:.3f} s; anomaly mode {anomaly:.2f}×"
    yield Result("Recorded ResNet-18 step", measured, "1.10×", recorded <= 1.10)
    yield _emulated_autocast()


_AUTOCAST = """
import time
from statistics import median

import torch
import torch.distributed as dist
from torchvision.models import resnet50

dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(resnet50().cuda(), device_ids=[0])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
scalers = {half: torch.amp.GradScaler("cuda", enabled=half) for half in (False, True)}


def seconds(half):
    began = time.process_time()
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16, enabled=half):
        loss = model(torch.randn(4, 3, 224, 224, device="cuda")).square().mean()
    scalers[half].scale(loss).backward()
    scalers[half].step(optimizer)
    scalers[half].update()
    return time.process_time() - began


print(median([seconds(True) / seconds(False) for _ in range(7)][2:]))
"""


def _emulated_autocast() -> Result:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(_AUTOCAST, encoding="utf-8")
        run = ddpviz.explain(script, world_size=1, emulate_gpus=True, timeout=600)
    ratio = float(run.outputs[0].split()[-1])
    what = "ResNet-50 under float16 autocast, with `--emulate-gpus`"
    return Result(what, f"{ratio:.2f}× the CPU time of a float32 step", "1.5×", ratio <= 1.5)


def _watched(rank: int, steps: int) -> tuple[float, int, int]:
    from torch import nn

    step = _trainer(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1)), 8, 16)
    with ddpviz.watch() as watching:
        times = [timed(step) for _ in range(steps)]
        size = psutil.Process().memory_info().rss
    return median(times[-80:]), size, watching.run.trace.ranks[0].events[-1].step + 1


def watch() -> Iterator[Result]:
    rounds = [
        [ddpviz.run(_watched, steps, record=False).results[0] for steps in (100, 1000)] for _ in range(3)
    ]
    ratio = median(long[0] / short[0] for short, long in rounds)
    growth = median(long[1] - short[1] for short, long in rounds) / 1e6
    last = rounds[0][1][2]
    measured = f"{ratio:.2f}× the time for a step, {growth:+.1f} MB, kept up to step {last}"
    met = ratio < 1.15 and growth < 5 and last == 1000
    yield Result("`watch`, 1,000 steps against 100", measured, "under 1.15× and 5 MB", met)


def _unrolled(rank: int, length: int) -> float:
    import torch

    layer = torch.nn.BatchNorm1d(16)

    def step() -> None:
        hidden = torch.randn(4, 16)
        for _ in range(length):
            hidden = layer(hidden)
        hidden.sum().backward()

    return min(timed(step) for _ in range(5))


def _tiny_operations(rank: int) -> float:
    import torch
    from torch import nn

    class Gated(nn.ModuleList):
        def forward(self, hidden: torch.Tensor) -> torch.Tensor:
            for _ in range(100):
                hidden = hidden + self[0](hidden).tanh() * self[1](hidden).sigmoid()
            return hidden

    step = _trainer(Gated([nn.Linear(16, 16), nn.Linear(16, 16)]), 4, 16)
    return median([timed(step) for _ in range(25)][5:])


def _running_total(rank: int) -> float:
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
    optimizer, total = torch.optim.SGD(model.parameters(), 1e-4), [torch.zeros(())]

    def step() -> None:
        loss = model(torch.randn(4, 4)).sum()
        loss.backward()
        optimizer.step()
        total[0] = total[0] + loss

    with ddpviz.watch():
        times = [timed(step) for _ in range(3000)]
    return median(times[-300:]) / median(times[100:400])


def _saved_often(rank: int) -> float:
    import torch

    hidden, growth = torch.ones(1, 1024, requires_grad=True), []
    for _ in range(5):  # the first write also pages in torch's kernels
        table = torch.eye(1024)
        for _ in range(1000):
            hidden = hidden @ table
        before = psutil.Process().memory_info().rss
        table.data.mul_(2)
        growth.append((psutil.Process().memory_info().rss - before) / table.nbytes)
    return median(growth)


def _slowdown(work: Callable[..., float], *args: Any) -> float:
    def seconds(record: bool) -> float:
        return ddpviz.run(work, *args, world_size=1, record=record).results[0]

    return median(seconds(True) / seconds(False) for _ in range(7))


def scaling() -> Iterator[Result]:
    copies = ddpviz.run(_saved_often, world_size=1).results[0]
    yield Result("A write to a tensor that is saved 1,000 times", f"{copies:.1f} copies", "one", copies < 2)
    short, long = _slowdown(_unrolled, 100), _slowdown(_unrolled, 1000)
    measured = f"{short:.0f}× a plain step at 100 calls, {long:.0f}× at 1,000"
    yield Result("One BatchNorm in an unroll", measured, "the same ratio", long < 1.3 * short)
    growth = ddpviz.run(_running_total, world_size=1, record=False).results[0]
    yield Result(
        "`total = total + loss` under `watch`",
        f"step 3,000 takes {growth:.2f}× step 300",
        "flat",
        growth < 1.15,
    )
    ratio = _slowdown(_tiny_operations)
    yield Result("Recorded step of 600 tiny operations", f"{ratio:.1f}× a plain step", "3×", ratio <= 3)
