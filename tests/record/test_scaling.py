"""The recorder's work grows as the job's does, and it leaves no mark on what else watches torch."""

import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ddpviz
from ddpviz.record import Recorder, writes
from ddpviz.trace.events import Recomputed, Save, Write


@pytest.fixture
def calls(monkeypatch):
    """How often the recorder copies a tensor, and how many saves it looks through."""
    counts = {"snapshot": 0, "saves": 0}
    snapshot, saves_in = writes.snapshot, writes._saves_in

    def counted_snapshot(tensor):
        counts["snapshot"] += 1
        return snapshot(tensor)

    def counted_saves(state, storage, *args):
        listed = state.saves.get(storage)
        counts["saves"] += len(listed.read) if listed else 0
        return saves_in(state, storage, *args)

    monkeypatch.setattr(writes, "snapshot", counted_snapshot)
    monkeypatch.setattr(writes, "_saves_in", counted_saves)
    return counts


def test_a_tensor_that_is_saved_often_is_copied_once_at_a_write(calls):
    table, hidden = torch.eye(300), torch.ones(1, 300, requires_grad=True)
    with Recorder(lambda messages: None):
        for _ in range(200):
            hidden = hidden @ table
        table.data.mul_(2)
    assert calls["snapshot"] == 1


def test_each_call_of_an_unrolled_batch_norm_costs_the_same():
    events, layer, hidden = [], nn.BatchNorm1d(2), torch.randn(4, 2)
    with Recorder(events.extend):
        for _ in range(100):
            hidden = layer(hidden)
    assert (
        max(len(each.change.spoils) for each in events if isinstance(each, Write)) == writes.MAX_UNREAD_SHOWN
    )


def test_a_running_total_of_losses_leaves_no_saves_to_look_through(calls):
    layer, total = nn.Linear(2, 2), 0
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with Recorder(lambda messages: None):
        for _ in range(50):
            loss = layer(layer(torch.randn(2))).sum()
            loss.backward()
            optimizer.step()
            total = total + loss
    assert calls["saves"] == 0


def both_ways(function):
    with Recorder(lambda messages: None):
        recorded = function()
    return recorded, function()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_gives_the_same_graphs():
    net, x = (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)).eval(),
        torch.randn(2, 4),
    )
    recorded, alone = both_ways(
        lambda: [node.kind() for node in torch.jit.trace(net, x).inlined_graph.nodes()]
    )
    assert recorded == alone
    recorded, alone = both_ways(lambda: [str(node.target) for node in make_fx(net)(x).graph.nodes])
    assert recorded == alone


def test_warnings_point_at_the_users_lines_and_each_line_gets_its_own():
    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for _ in range(2):
                F.mse_loss(torch.ones(3, 1), torch.ones(3))
                F.mse_loss(torch.ones(3, 1), torch.ones(3))
                torch.ones(1).std()
                torch.ones(1).std()
        return [(each.filename, each.lineno, str(each.message)) for each in caught]

    recorded, alone = both_ways(warned)
    assert recorded == alone and len(alone) == 4


def test_a_warning_from_ddps_constructor_points_at_the_users_line():
    def shown(rank):
        seen = []
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, file, *_: seen.append(file)
        nn.parallel.DistributedDataParallel(nn.Linear(1, 1), check_reduction=True)
        return seen

    assert ddpviz.run(shown, world_size=1, device="cpu").results == [[__file__]]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_checkpoint_has_the_same_gradients_and_runs_as_often(reentrant, keeps_state):
    def step():
        torch.manual_seed(0)
        layers, runs = (
            nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.ReLU(inplace=True)),
            [],
        )

        def block(x):
            runs.append(1)
            return checkpoint(
                layers, x * (len(runs) if keeps_state else 1) ** torch.arange(3), use_reentrant=reentrant
            ).tanh()

        checkpoint(block, torch.randn(4, 3, requires_grad=True), use_reentrant=reentrant).sum().backward()
        return [each.grad.tolist() for each in layers.parameters()], len(runs), torch.rand(1).item()

    events = []
    with Recorder(events.extend):
        recorded = step()
    assert recorded == step()
    assert any(isinstance(each, Recomputed) for each in events) == keeps_state


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda hidden, model, optimizer: hidden[:1].mul_(2), "user-inplace"),
        (lambda hidden, model, optimizer: hidden.data.mul_(2), "hidden-write"),
        (lambda hidden, model, optimizer: hidden.detach().numpy().fill(1), "hidden-write"),
        (lambda hidden, model, optimizer: optimizer.step(), "optimizer-step"),
        (lambda hidden, model, optimizer: model(torch.randn(4, 3)), "buffer-broadcast"),
    ],
)
def test_a_late_fault_in_a_large_step_is_found_although_its_saves_were_left_unread(write, cause):
    def train(rank):
        layers = [layer for _ in range(30) for layer in (nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(6):
            hidden = model(torch.randn(4, 3))
            loss = hidden.square().sum()
            if step == 5:
                write(hidden, model, optimizer)
            loss.backward()
            optimizer.step()

    run = ddpviz.run(train, world_size=1, buffer_sync="bump", device="cpu")
    assert [finding.cause for finding in run.findings] == [cause]
    saves = Counter(event.step for event in run.trace.ranks[0].events if isinstance(event, Save))
    assert saves[4] < saves[2] / 10
