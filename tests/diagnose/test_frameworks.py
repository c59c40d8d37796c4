"""Where a framework makes the wrapper, the advice is its own line. Each line is run exactly as it is given."""

import re
import tempfile

import pytest
import torch
from torch import nn

import ddpviz
from ddpviz.launch.caller.processes import pool

pytestmark = [pytest.mark.course, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def ranks_that_have_imported_the_frameworks():
    """An import takes longer than all of a framework's runs. tests/programs has ranks that do their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_libraries", lambda: ["accelerate", "transformers.trainer", "lightning"])
        yield
    pool.empty()


class Net(nn.Module):
    def __init__(self, spare):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False))
        self.spare = nn.Linear(1, 1) if spare else None

    def forward(self, x):
        return self.layers(x)


def follow(line, names, **others):
    """Evaluate a line of advice, with the program's other arguments in place of its dots."""
    return eval(
        line.replace("(..., ", "(**others, ").replace("Accelerator(", "Accelerator(**others, "),
        names | {"others": others},
    )


def loss_of(model, batch, calls, quiet=None, names=None):
    with eval(quiet, names) if quiet else torch.enable_grad():
        first = model(batch)
    return first.exp().sum() + (model(batch + 1).exp().sum() if calls == 2 else 0)


def with_accelerate(rank, calls, line, quiet):
    import accelerate

    accelerator = follow(line or "Accelerator()", vars(accelerate), cpu=True)
    net = Net(spare=calls == 1)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
    for _ in range(2):
        accelerator.backward(loss_of(model, torch.randn(4, 3), calls, quiet, locals()))
        optimizer.step()


def with_trainer(rank, calls, line, quiet):
    import transformers

    class Pairs(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs["x"], calls, quiet, {"model": model})

    with tempfile.TemporaryDirectory() as folder:
        others = {
            "output_dir": folder,
            "use_cpu": True,
            "max_steps": 2,
            "save_strategy": "no",
            "report_to": [],
        }
        others |= {} if line and "unused" in line else {"ddp_find_unused_parameters": False}
        names = {"TrainingArguments": transformers.TrainingArguments}
        arguments = follow(line or "TrainingArguments(..., )", names, **others)
        Pairs(
            Net(spare=calls == 1), arguments, train_dataset=[{"x": torch.randn(3)} for _ in range(64)]
        ).train()


def with_fabric(rank, calls, line, quiet):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    names = {"Fabric": Fabric, "DDPStrategy": DDPStrategy}
    fabric = follow(line or "Fabric(..., strategy=DDPStrategy())", names, accelerator="cpu", devices=2)
    fabric.launch()
    net = Net(spare=calls == 1)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    for _ in range(2):
        fabric.backward(loss_of(model, torch.randn(4, 3), calls, quiet, locals()))
        optimizer.step()


def with_lightning(rank, calls, line, quiet):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Module(LightningModule):
        """A whole training_step is one call of the wrapper, so the graph must outlive one."""

        def __init__(self):
            super().__init__()
            self.net, self.held_over = Net(spare=calls == 1), 0

        def training_step(self, batch):
            loss = loss_of(self.net, batch, 1) + self.held_over
            self.held_over = loss_of(self.net, batch + 1, 1) if calls == 2 else 0
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    names = {"Trainer": Trainer, "DDPStrategy": DDPStrategy}
    others = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "barebones": True}
    trainer = follow(line or "Trainer(..., strategy=DDPStrategy())", names, **others)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(32, 3), batch_size=4))


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (with_accelerate, "DistributedDataParallelKwargs(broadcast_buffers=False)"),
        (with_trainer, "ddp_broadcast_buffers=False"),
        (with_fabric, "Fabric(..., strategy=DDPStrategy("),
        (with_lightning, "Trainer(..., strategy=DDPStrategy("),
    ],
    ids=["accelerate", "trainer", "fabric", "lightning"],
)
@pytest.mark.timeout(600)
def test_the_frameworks_own_line_is_given_and_works(job, words):
    def run(*args):
        return ddpviz.run(job, *args, buffer_sync="bump", device="cpu", timeout=200)

    def code(finding):
        return {fix.id: re.findall(r"`(?:with )?(.*?):?`", fix.advice)[:1] for fix in finding.remedies}

    (broadcast,), (unused,) = run(2, None, None).findings, run(1, None, None).findings
    assert (broadcast.cause, unused.cause) == ("buffer-broadcast", "unused-parameters")
    assert words in broadcast.remedies[0].advice
    run(2, *code(broadcast)["sync-off"], None).assert_healthy()
    run(1, *code(unused)["find-unused"], None).assert_healthy()
    assert ("no-sync" in code(broadcast)) == (job is not with_lightning)
    if job is not with_lightning:
        run(2, None, *code(broadcast)["no-sync"]).assert_healthy()
