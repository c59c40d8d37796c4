"""The paste-in snippet. $DDPVIZ_OLD_PYTHON names an interpreter with a torch too old for ddpviz."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ddpviz

SNIPPET = Path(ddpviz.__file__).parent.joinpath("cli", "snippet.txt").read_text()
TRAINING = """
import sys, torch
from torch import nn
torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=0, world_size=1)
net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3))
model = nn.parallel.DistributedDataParallel(net)
with name_the_buffer(model):
    model(torch.randn(5, 4)).sum().backward()
    first = model(torch.randn(5, 4))
    second = model(torch.randn(5, 4))
    (first * second).sum().backward()
"""
AS_UP_TO_2_11 = (
    "from ddpviz.emulate.buffer_broadcast import behaving_as\nold = behaving_as('bump')\nold.__enter__()\n"
)


@pytest.mark.parametrize("python", ["this", "old"])
@pytest.mark.slow
def test_it_names_the_buffer_and_the_call(python, tmp_path):
    executable = sys.executable if python == "this" else os.environ.get("DDPVIZ_OLD_PYTHON")
    if not executable:
        pytest.skip("DDPVIZ_OLD_PYTHON is not set")
    script = tmp_path / "train.py"
    script.write_text((AS_UP_TO_2_11 if python == "this" else "") + SNIPPET + TRAINING)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    job = subprocess.run(
        [executable, script, tmp_path / "store"], env=environment, capture_output=True, text=True
    )

    assert "modified by an inplace operation" in job.stderr
    lines = job.stdout.splitlines()
    assert [line.split(" in the call")[0] for line in lines] == [
        "DDP overwrote buffer 2.running_var [3]",
        "DDP overwrote buffer 2.running_mean [3]",
    ]
    assert all(line.endswith("second = model(torch.randn(5, 4))") for line in lines)
