"""Each way of running, once. It passes anywhere, and CI runs it on Windows' own Python and PyTorch, under Wine."""

import _thread
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpviz
from ddpviz.api.run import run_unchecked

SCRIPTS = Path(__file__).parents[1] / "scripts"
SPAWNING = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank):
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29531", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    first = model(torch.randn(3, 2))
    second = model(torch.randn(3, 2))
    (first * second).sum().backward()

if __name__ == "__main__":
    mp.spawn(work, nprocs=2)
"""


def two_forwards(rank):
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    (model(torch.randn(3, 2)) * model(torch.randn(3, 2))).sum().backward()


def test_a_function_is_run_and_diagnosed():
    run = ddpviz.run(two_forwards, buffer_sync="bump", device="cpu")
    assert [(each.cause, each.tensor) for each in run.findings] == [("buffer-broadcast", "running_mean")]
    assert "running_mean" in run.picture().page()


def test_a_script_is_explained():
    run = ddpviz.explain(SCRIPTS / "further" / "robot_actions.py")
    assert [(each.cause, each.line) for each in run.findings] == [("unsynced-gradients", 26)]


def test_a_command_is_explained(tmp_path):
    script = tmp_path / "mon entraînement.py"
    script.write_text(SPAWNING)
    options = ["--json", "--buffer-sync", "bump", "--timeout", "200"]
    command = [sys.executable, "-m", "ddpviz", "explain", *options, "--", sys.executable, script]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert done.returncode == 1, done.stderr.decode(errors="replace")
    assert [(each["cause"], each["line"]) for each in json.loads(done.stdout)["findings"]] == [
        ("buffer-broadcast", 8)
    ]


def test_fixes_are_compared():
    table = ddpviz.compare(
        ddpviz.case("triplet3d"), "bump", fixes=["original", "no-sync", "bypass-wrapper"], device="cpu"
    )
    assert [row.verdict for row in table] == ["fails", "exact", "wrong"]


def test_a_program_is_compared_and_its_files_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saves = (
        "    torch.save(model.state_dict(), f'{rank}.pt')\n    assert torch.load(f'{rank}.pt')\n    first ="
    )
    Path("train.py").write_text(SPAWNING.replace("    first =", saves))
    Path("0.pt").write_text("kept")
    table = ddpviz.compare("train.py", buffer_sync="bump", fixes=["sync-off"], save="before.pt", timeout=200)
    assert table.recommended == "sync-off"
    assert sorted(os.listdir()) == ["0.pt", "before.pt", "train.py"] and Path("0.pt").read_text() == "kept"
    assert (
        ddpviz.compare("train.py", against="before.pt", buffer_sync="preserve", timeout=200).verdict
        == "exact"
    )


def test_a_rank_that_waits_for_one_that_has_finished_hangs():
    run = ddpviz.run(lambda rank: rank or dist.barrier(), timeout=10, device="cpu")
    assert (run.outcome, [each.cause for each in run.findings]) == ("hang", ["collective-mismatch"])


def test_the_rank_that_crashed_is_blamed():
    run = run_unchecked(lambda rank: os._exit(3) if rank else dist.barrier(), device="cpu")
    assert (run.outcome, run.trace.first_failed) == ("crash", 1)


def test_an_interrupt_ends_the_ranks(tmp_path):
    def stuck(rank):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    def interrupt():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.1)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        ddpviz.run(stuck, timeout=600, device="cpu")
    assert not any(psutil.pid_exists(int(each.name)) for each in tmp_path.iterdir())
