"""Healthy habits get no finding, and what cannot be seen is said."""

import contextlib
import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ddpviz


class Net(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        if habit == "tied":
            self.head.weight = self.stem.weight

    def forward(self, x):
        x = self.stem(x)
        if self.habit.startswith("checkpoint"):
            return self.head(checkpoint(self.body, x, use_reentrant=self.habit.endswith("reentrant")))
        return self.head(self.body(x))


def train(rank, habit):
    torch.manual_seed(rank)
    flags = {"static_graph": habit == "static", "find_unused_parameters": habit == "find-unused"}
    model = DDP(Net(habit), **flags)
    average = copy.deepcopy(model.module)
    optimizer = torch.optim.AdamW(
        model.parameters(), **({habit: True} if habit in ("foreach", "fused") else {})
    )
    scaler = torch.amp.GradScaler("cpu", enabled=habit == "autocast")
    with model.join() if habit == "join" else contextlib.nullcontext():
        for _ in range(3 + rank * (habit == "join")):
            for _ in range(2 * (habit == "accumulation")):
                with model.no_sync():
                    model(torch.randn(5, 4)).sum().backward()
            with torch.autocast("cpu", enabled=habit == "autocast"):
                loss = model(torch.randn(5, 4)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if habit == "ema":
                for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                    slow.data.lerp_(fast.data, 0.1)
                average(torch.randn(5, 4))
            if habit == "logging":
                dist.all_reduce(loss.detach())


HABITS = """accumulation autocast checkpoint checkpoint-reentrant foreach fused ema tied static
find-unused join logging"""


@pytest.mark.parametrize("habit", HABITS.split())
@pytest.mark.parametrize("buffer_sync", ["bump", "preserve"])
def test_habit_is_healthy(habit, buffer_sync):
    run = ddpviz.run(train, habit, buffer_sync=buffer_sync, device="cpu")
    assert (run.outcome, run.findings) == ("ok", [])


def test_torchvisions_in_place_activations_are_healthy():
    models = pytest.importorskip("torchvision.models")

    def step(rank):
        for net in (models.resnet18(num_classes=3), models.mobilenet_v3_small(num_classes=3)):
            model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), lr=0.01)
            model(torch.randn(2, 3, 32, 32)).sum().backward()
            optimizer.step()

    run = ddpviz.run(step, device="cpu")
    assert (run.outcome, run.findings, run.limits) == ("ok", [], [])


def test_a_hidden_write_that_backward_never_reads_is_no_fault():
    def step(rank):
        layer = nn.Conv1d(1, 1, 2)  # its weight is saved, and needed only for the input's gradient
        loss = layer(torch.randn(1, 1, 4)).sum()
        layer.weight.data.zero_()
        loss.backward()

    assert ddpviz.run(step, world_size=1, device="cpu").findings == []


def test_one_rank_has_nobody_to_average_with():
    def step(rank):
        model = DDP(nn.Linear(2, 2))
        model.module(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    assert ddpviz.run(step, world_size=1, device="cpu").findings == []
    assert [each.cause for each in ddpviz.run(step, device="cpu").findings] == ["unsynced-gradients"]


def test_a_slow_rank_is_not_called_a_mismatch():
    def step(rank):
        time.sleep(600 * rank)
        dist.barrier()

    with pytest.raises(ddpviz.RankError, match="waiting in barrier") as raised:
        ddpviz.run(step, timeout=2, device="cpu")
    assert (raised.value.run.outcome, raised.value.run.findings) == ("hang", [])


def test_a_write_that_was_missed_is_admitted():
    def step(rank):
        y = torch.ones(2, requires_grad=True).exp()
        torch.autograd.graph.increment_version(y)
        y.sum().backward()

    run = ddpviz.run(step, world_size=1, device="cpu")
    assert (run.outcome, run.findings) == ("error", [])
    assert "missed the write" in run.limits[0]
    assert "exp output" in run.limits[0]


@pytest.mark.slow
@pytest.mark.parametrize("inside", [True, False], ids=["compile-then-wrap", "wrap-then-compile"])
def test_compiled_code_runs_the_same_and_is_declared_unseen(inside):
    def step(rank):
        torch.manual_seed(rank)
        net = Net("plain")
        model = (
            DDP(torch.compile(net, backend="aot_eager"))
            if inside
            else torch.compile(DDP(net), backend="aot_eager")
        )
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.randn(5, 4)).square().sum().backward()
            optimizer.step()
        return net.stem.weight.tolist()

    watched, alone = (ddpviz.run(step, record=record, device="cpu") for record in (True, False))
    assert (watched.results, watched.findings) == (alone.results, [])
    assert any("torch.compile" in limit for limit in watched.limits)


def test_fsdp_is_declared_unseen():
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP that runs on CPU")

    def step(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(Net("plain"), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.randn(5, 4)).sum().backward()
            optimizer.step()

    run = ddpviz.run(step, device="cpu")
    assert run.findings == []
    assert any("FSDP" in limit for limit in run.limits)


@pytest.mark.slow
@pytest.mark.course
def test_bert_called_twice_is_traced_to_its_buffer():
    def step(rank):
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        model = DDP(BertModel(BertConfig(vocab_size=30, **sizes)))
        first = model(torch.randint(30, (2, 5))).pooler_output
        second = model(torch.randint(30, (2, 5))).pooler_output
        (first * second).sum().backward()

    run = ddpviz.run(step, buffer_sync="bump", device="cpu")
    (finding,) = run.findings
    assert (finding.cause, finding.tensor) == ("buffer-broadcast", "embeddings.position_ids")
    assert run.trace.sources[finding.file].split("\n")[finding.line - 1].strip().startswith("second =")


def test_the_error_is_still_explained_when_the_script_raises_another_over_it():
    def step(rank, still_handling):
        y = torch.ones(2, requires_grad=True).exp()
        try:
            y.add_(1).sum().backward()
        except RuntimeError as error:
            if still_handling:
                raise ValueError("step failed") from error
        raise KeyError("a typo")

    run = ddpviz.run(step, True, world_size=1, device="cpu")
    assert (run.error, run.findings[0].cause) == ("step failed", "user-inplace")
    with pytest.raises(ddpviz.RankError, match="a typo"):
        ddpviz.run(step, False, world_size=1, device="cpu")


def test_a_torchscript_module_runs_and_is_declared_unseen():
    run = ddpviz.run(
        lambda rank: torch.jit.script(nn.Linear(2, 2))(torch.ones(2)).sum().backward(), device="cpu"
    )
    assert any("TorchScript" in limit for limit in run.limits)
