"""What `ddpviz compare` and `ddpviz one-device` cost on a program, from a new terminal."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from common import ROOT, Result, Unavailable, timed, torchrun

import ddpviz

SCRIPT = ROOT / "tests" / "scripts" / "reported" / "patch_discriminator.py"
_START = """
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
"""
# 25 million parameters. Its argument is the number of forwards in a step.
_LARGE = f"""{_START}
layers = [layer for _ in range(10) for layer in (nn.Linear(1600, 1600), nn.BatchNorm1d(1600))]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for step in range(100):
    optimizer.zero_grad()
    sum((model(x) - x).square().mean() for x in torch.randn(int(sys.argv[1]), 8, 1600)).backward()
    optimizer.step()
"""
_WITH_A_LOADER = f"""{_START}
data = torch.utils.data.TensorDataset(torch.randn(24, *SHAPE, generator=torch.Generator()), torch.arange(24) % 3)
model = nn.parallel.DistributedDataParallel(NET)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for inputs, labels in torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels, reduction=REDUCTION).backward()
    optimizer.step()
"""
# A fault takes one more run than a healthy program does.
_SMALL = f"import torch\nSHAPE, NET, REDUCTION = [6], torch.nn.Linear(6, 3), 'sum'{_WITH_A_LOADER}"
_RESNET = "from torchvision.models import resnet50\n"
_RESNET += f"SHAPE, NET, REDUCTION = [3, 224, 224], resnet50(), 'mean'{_WITH_A_LOADER}"
# In its three steps, the two ranks read each of 10,002 images once.
_READS_FILES = f"""{_START}
from torchvision import datasets, transforms
data = datasets.ImageFolder("data", transforms.ToTensor())
loader = torch.utils.data.DataLoader(data, 1667, sampler=torch.utils.data.DistributedSampler(data))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(192, 10), nn.BatchNorm1d(10)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for images, labels in loader:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images) + model(images.flip(3)), labels).backward()
    optimizer.step()
    torch.save(model.state_dict(), f"latest{{dist.get_rank()}}.pt")
"""


def compare_script() -> Iterator[Result]:
    def compare() -> None:
        command = [sys.executable, "-m", "ddpviz", "compare", "--buffer-sync", "bump", "--json", str(SCRIPT)]
        result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        assert result["recommended"] == "sync-off" and len(result["rows"]) == 8

    # The baseline's frame makes the process group, and ends it.
    body = "".join(line for line in SCRIPT.read_text().splitlines(True) if "_process_group(" not in line)
    baseline = torchrun(f"import torch\nBODY = {body!r}\n", "exec(BODY)")
    ours = median(timed(compare) for _ in range(3))
    measured = f"{ours:.1f} s; torchrun {baseline:.1f} s: {ours / baseline:.2f}×"
    yield Result("`ddpviz compare` on a small script", measured, "at most 3×", ours <= 3 * baseline)


def _measured(source: str, *words: str, status: int = 0) -> tuple[float, int, str]:
    """The seconds, the peak memory of all its processes and the standard error of a ddpviz command."""
    if sys.platform != "linux":
        raise Unavailable("only Linux tells how much of a shared page is a process's own")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        Path(folder, "train.py").write_text(source)
        began, peak = time.perf_counter(), 0
        command = psutil.Popen(
            [sys.executable, "-m", "ddpviz", *words], cwd=folder, stdout=subprocess.DEVNULL, stderr=errors
        )
        while command.poll() is None:
            with suppress(psutil.Error):
                processes = [command, *command.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in processes))
            time.sleep(0.2)
        assert command.returncode == status
        errors.seek(0)
        return time.perf_counter() - began, peak, errors.read()


def compare_large() -> Iterator[Result]:
    base_seconds, base_peak, _ = _measured(_LARGE, "explain", "--max-steps", "3", "train.py", "2")
    seconds, peak, _ = _measured(_LARGE, "compare", "train.py", "2")
    _, few_peak, _ = _measured(_LARGE, "compare", "--fix", "sync-off", "train.py", "2")
    _, long_peak, _ = _measured(_LARGE, "compare", "--fix", "sync-off", "--max-steps", "9", "train.py", "2")
    what = "`compare` on 25 million parameters"
    measured = f"{peak / 1e9:.1f} GB; `explain` {base_peak / 1e9:.1f} GB: {peak / base_peak:.1f}×"
    yield Result(f"Peak memory of {what}", measured, "2×", peak <= 2 * base_peak)
    measured = f"8 rows {peak / few_peak:.2f}× 2 rows; 9 steps {long_peak / few_peak:.2f}× 3 steps"
    yield Result(
        "Its growth with fixes and steps", measured, "under 1.15×", max(peak, long_peak) < 1.15 * few_peak
    )
    measured = f"{seconds:.0f} s; `explain` {base_seconds:.1f} s: {seconds / base_seconds:.1f}×"
    yield Result("Its time", measured, "8×", seconds <= 8 * base_seconds)


def one_device() -> Iterator[Result]:
    source = _SMALL.replace('dist.init_process_group("gloo")\n', "")
    baseline = torchrun(f"import torch\nBODY = {source!r}\n", "exec(BODY, {})")
    ours = median(_measured(_SMALL, "one-device", "train.py", status=1)[0] for _ in range(3))
    measured = f"{ours:.1f} s; torchrun {baseline:.1f} s: {ours / baseline:.2f}×"
    yield Result("`ddpviz one-device` on a small script", measured, "at most 1.5×", ours <= 1.5 * baseline)
    base_peak = _measured(_RESNET, "explain", "--max-steps", "3", "train.py")[1]
    peak = _measured(_RESNET, "one-device", "train.py")[1]
    measured = f"{peak / 1e9:.1f} GB; `explain` {base_peak / 1e9:.1f} GB: {peak / base_peak:.1f}×"
    yield Result("Peak memory of `one-device` on ResNet-50", measured, "2×", peak <= 2 * base_peak)


def compare_healthy() -> Iterator[Result]:
    runs = _measured(_LARGE.replace("1600", "16"), "compare", "train.py", "1")[2].count("Run ")
    yield Result("`compare` on a program with no finding", f"{runs} runs", "at most 3", runs <= 3)


def own_files() -> Iterator[Result]:
    from PIL import Image

    def seconds(keep_files: bool) -> float:
        return timed(lambda: ddpviz.compare("train.py", "bump", fixes=["sync-off"], keep_files=keep_files))

    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            Path("train.py").write_text(_READS_FILES)
            for number in range(10_002):
                Path(f"data/{number % 10}").mkdir(parents=True, exist_ok=True)
                Image.frombytes("RGB", (8, 8), os.urandom(192)).save(f"data/{number % 10}/{number}.png")
            seconds(True)
            # Each goes first in half of the pairs, since a machine's speed drifts.
            orders = [(False, True), (True, False)] * 7
            pairs = [{keep: seconds(keep) for keep in order} for order in orders]
        finally:
            os.chdir(before)
    ratio = median(pair[False] / pair[True] for pair in pairs)
    measured = f"{ratio:.3f}× a `compare --keep-files` of {median(pair[True] for pair in pairs):.1f} s"
    yield Result("Leaving the files alone, with 10,000 images read", measured, "under 1.05×", ratio < 1.05)
