"""Lesson 17 shows Lightning's Trainer through a stand-in. The real one must behave as that does."""

from importlib.util import find_spec

import pytest

import ddpviz
from ddpviz.trace.events import AllReduce, Save, Sync

pytestmark = [
    pytest.mark.slow,
    pytest.mark.course,
    pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning"),
]

SCRIPT = """
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn


class Retriever(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(100, 8), nn.Embedding(16, 8)
        self.register_buffer("position_ids", torch.arange(16), persistent=False)

    def forward(self, tokens):
        return (self.words(tokens) * self.positions(self.position_ids[: tokens.shape[1]])).mean(1)

    def training_step(self, batch):
        return (self(batch[:, 0]) - self(batch[:, 1])).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


for strategy in DDPStrategy(), DDPStrategy(broadcast_buffers=False):
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=2, barebones=True)
    trainer.fit(Retriever(), torch.utils.data.DataLoader(torch.randint(100, (16, 2, 12)), batch_size=4))
"""


def test_two_forwards_in_one_training_step_get_one_broadcast_and_the_flag_stops_that(tmp_path):
    script = tmp_path / "retriever.py"
    script.write_text(SCRIPT)
    run = ddpviz.explain(script, buffer_sync="bump", timeout=120)
    assert (run.outcome, run.findings) == ("ok", [])

    events = run.trace.ranks[0].events
    saves = [each for each in events if isinstance(each, Save) and each.tensor.name == "position_ids"]
    assert len(saves) == 2 * 4
    assert sum(isinstance(each, AllReduce) for each in events) == 4
    assert [each.step for each in events if isinstance(each, Sync)] == [0, 1]
