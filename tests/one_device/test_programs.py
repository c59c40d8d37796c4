"""The command, on each way of starting a program."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.netns import loopback_only

from ddpviz.cli import main

START = """\
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def train(rank, world_size, reduction, batch=4, device="cpu"):
    data = TensorDataset(*torch.randn(2, 32, 6, generator=torch.Generator().manual_seed(0)))
    model = nn.Linear(6, 6).to(device)
    if world_size > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * world_size)
    if rank == 0:
        next(iter(DataLoader(data, 1)))
    for x, y in DataLoader(data, batch, sampler=DistributedSampler(data, world_size, rank)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x.to(device)), y.to(device), reduction=reduction).backward()  # the loss
        optimizer.step()
        torch.save(model.state_dict(), "last.pt")
"""
AS_A_RANK = f"""{START}
rank, world_size = (int(os.environ[name]) for name in NAMES)
if world_size > 1:
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
train(rank, world_size, *sys.argv[1:2], *map(int, sys.argv[2:]))
"""
SCRIPT = AS_A_RANK.replace("NAMES", '("RANK", "WORLD_SIZE")')
SPAWNS = f"""{START}
def main(rank, world_size):
    dist.init_process_group(BACKEND, "tcp://127.0.0.1:1", rank=rank, world_size=TOLD)
    train(rank, world_size, sys.argv[1], device=DEVICE)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, args=(COUNT,), nprocs=COUNT)
"""


def spawns(count="2", told="world_size", backend='"gloo"', device='"cpu"'):
    words = {"COUNT": count, "TOLD": told, "BACKEND": backend, "DEVICE": device}
    return re.sub("|".join(words), lambda word: words[word[0]], SPAWNS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("last.pt").write_bytes(b"weeks of training")
    yield tmp_path
    assert Path("last.pt").read_bytes() == b"weeks of training"


def answer(capsys, source, *words):
    Path("train.py").write_text(source)
    status = main(["one-device", "--json", *words])
    return status, json.loads(capsys.readouterr().out)


def assert_sum_is_found(status, found):
    assert (status, found["verdict"]) == (1, "differs"), found["reason"]
    assert (found["distance"], found["scale"]) == pytest.approx((0.5, 0.5))
    (finding,) = found["findings"]
    assert finding["cause"] == "loss-not-a-mean"
    assert "# the loss" in Path("train.py").read_text().split("\n")[finding["line"] - 1]


def test_a_healthy_script_that_leaves_ddp_out_on_one_rank(capsys):
    status, found = answer(capsys, SCRIPT, "train.py", "mean")
    assert (status, found["verdict"], found["findings"]) == (0, "same", [])
    assert "The learning rate is 0.02 on the ranks and 0.01 on one device" in found["notes"][0]


GPUS = {"backend": '"nccl"', "device": "rank"}
STARTS = {
    "slurm": (AS_A_RANK.replace("NAMES", '("SLURM_PROCID", "SLURM_NTASKS")'), "--slurm"),
    "spawn": (spawns(), ""),
    "spawn on each GPU": (spawns("torch.cuda.device_count()", **GPUS), "--emulate-gpus"),
    "two GPUs required": (
        spawns(**GPUS).replace(
            "    torch.multi", "    assert torch.cuda.device_count() > 1\n    torch.multi"
        ),
        "--emulate-gpus",
    ),
}


@pytest.mark.parametrize("name", STARTS)
def test_each_start_gets_its_verdict(capsys, name):
    source, flags = STARTS[name]
    assert_sum_is_found(*answer(capsys, source, *flags.split(), "train.py", "sum"))


def test_a_world_size_that_is_written_in_is_not_blamed_on_the_loss(capsys):
    status, found = answer(capsys, spawns(told="2"), "train.py", "sum")
    assert (status, found["verdict"]) == (2, "not-checked") and "world size written into it" in found[
        "reason"
    ]


def test_single_gives_one_device_its_own_flags(capsys):
    source = SCRIPT.replace("model(x.to(device))", "model(x.view(batch, 6))")
    status, found = answer(capsys, source, "train.py", "sum", "4")
    assert (status, found["verdict"], found["scale"]) == (2, "not-checked", None)
    assert "--single" in found["reason"] and "x.view(batch, 6)" in found["reason"]
    assert_sum_is_found(*answer(capsys, source, "--single", "train.py sum 8", "train.py", "sum", "4"))


def test_the_report_and_the_page_show_the_picture_and_keep_paths_out(capsys, folder):
    Path("train.py").write_text(SCRIPT.replace("# the loss", "# </script><b>the loss"))
    assert main(["one-device", "-q", "--html", "page.html", "train.py", "sum"]) == 1
    out, err = capsys.readouterr()
    assert "the same direction, half as long. SGD's steps are halved; Adam hides most of it." in " ".join(
        out.split()
    )
    assert re.search(r"same +same +X 50% off +50% off +! 50% off", out) and "Run 1" not in err
    page = Path("page.html").read_text("utf-8")
    assert "Where do they part?" in page and "<b>the loss" not in page and str(folder) not in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nproc-per-node", "1", "train.py"], "--nproc-per-node must be 2 or more"),
        (["--single", "'train.py", "train.py"], "cannot be read"),
        (["--single", "missing.py", "train.py"], "no file missing.py"),
        (["--html", "train.py", "train.py"], "would overwrite"),
    ],
)
def test_a_wrong_call_is_refused_before_any_run(capsys, words, message):
    status, found = answer(capsys, SCRIPT, *words)
    assert (status, found["verdict"]) == (2, "not-checked") and message in found["reason"]


@pytest.mark.slow
def test_a_shell_script_with_torchrun():
    Path("train.py").write_text(SCRIPT)
    launch = f'"{sys.executable}" -m torch.distributed.run --nproc-per-node 2 train.py mean'
    command = loopback_only([sys.executable, "-m", "ddpviz", "one-device", "--", "sh", "-c", launch])
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split("\n")[0]) == (0, "The same as one device."), (
        done.stdout + done.stderr
    )
