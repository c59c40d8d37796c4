"""`compare` names each model as its edits do: by its variable, or else by the line that wraps it."""

from types import SimpleNamespace

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz
from ddpviz.record.names import Names
from ddpviz.trace.events import Wrap

PAIRS = """\
import torch
from torch import nn

torch.distributed.init_process_group("gloo")
critic = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
(critic(torch.randn(6, 2)) * critic(torch.randn(6, 2))).sum().backward()
"""


@pytest.mark.usefixtures("empty_folder")
def test_the_cause_names_the_variable(tmp_path):
    (tmp_path / "train.py").write_text(PAIRS)
    shown = repr(ddpviz.compare(tmp_path / "train.py", "bump", fixes=["sync-off"]))
    assert "1.running_mean of critic" in " ".join(shown.split()) and "of Sequential" not in shown


def test_only_a_variable_that_gets_the_wrapper_names_it():
    def wrap_many(rank):
        Names.prefers_variables = True
        holder = SimpleNamespace()
        first = DDP(nn.Linear(1, 1))
        holder.second = DDP(
            nn.Linear(1, 1),
        )
        third = DDP(nn.Linear(1, 1)) if rank >= 0 else None
        result = repr(DDP(nn.Linear(1, 1)))
        return len([first, third, result])

    (rank,) = ddpviz.run(wrap_many, world_size=1, device="cpu").trace.ranks
    *named, unnamed = (event for event in rank.events if isinstance(event, Wrap))
    assert [wrap.module for wrap in named] == ["first", "second", "third"]
    assert unnamed.module == f"Linear (line {unnamed.where.line})"
