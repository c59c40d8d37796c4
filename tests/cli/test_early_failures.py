"""What `explain` says of a program that fails before it trains."""

import subprocess
import sys

import pytest

import ddpviz
from ddpviz.cli import main

PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument({}, type=int)\nparser.parse_args()\n"
TRAINS = """
import torch
torch.distributed.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
"""
# It fails as torchrun does, with an error that says only that its child failed.
LAUNCHER = """
import subprocess, sys, torch
class ChildFailedError(Exception): pass
if subprocess.run([sys.executable, *sys.argv[1:], "--local-rank=0"]).returncode:
    raise ChildFailedError("train.py FAILED")
"""


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launcher.py").write_text(LAUNCHER)

    def explain(text, *before):
        (tmp_path / "train.py").write_text(text)
        status = main(["explain", "--quiet", *before, "train.py"])
        return status, capsys.readouterr().err.strip()

    return explain


@pytest.mark.parametrize(
    ("text", "before", "error"),
    [
        ("def load():\n    return {}['rate']\nload()", [], "KeyError: 'rate'"),
        (PARSER.format("'size'"), [], "train.py: error: the following arguments are required: size"),
        ("import absent", ["--", "python"], "ModuleNotFoundError: No module named 'absent'"),
        ("import absent", ["launcher.py"], "ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_its_own_error_comes_first_and_once(explain, text, before, error):
    status, said = explain(text, *before)
    assert status == 2 and said.removeprefix("ddpviz explain: ").startswith(f"{error}\n")
    assert said.count(error) == 1 and "Rank 0" not in said and "ChildFailedError" not in said
    assert 'train.py", line' in said or "required" in error


def test_a_rejected_local_rank_takes_one_line(explain):
    status, said = explain(PARSER.format("'--local_rank'"), "launcher.py")
    assert status == 2 and said.startswith("The program rejects the --local-rank") and "\n" not in said
    advised = said.partition("add_argument(")[2].partition(", type=int")[0]
    subprocess.run([sys.executable, "-c", PARSER.format(advised), "--local-rank=0"], check=True)


# No test machine has too few GPUs or a Mac's, so the program raises their messages unless it sees two CUDA devices.
@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("CUDA error: invalid device ordinal", "more GPUs than this computer has"),
        ("You requested gpu: [0, 1]\n But your machine only has: [0]", "more GPUs than this computer has"),
        (
            "You set `strategy=ddp` but strategies from the DDP family are not supported on the MPS accelerator.",
            "this Mac's GPU",
        ),
    ],
)
def test_a_lack_of_gpus_leads_to_emulating_them(explain, message, reason):
    fault = f"import torch\nif torch.cuda.device_count() != 2:\n    raise RuntimeError({message!r})"
    status, said = explain(fault + TRAINS)
    assert status == 2 and reason in said and said.endswith("ddpviz explain --emulate-gpus train.py")
    ddpviz.explain("train.py", emulate_gpus=True).assert_healthy()
