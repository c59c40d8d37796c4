"""The many ways to step on gradients that were never averaged, and what only looks like one."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ddpviz


def stepped(parameters, loss):
    loss.square().sum().backward()
    torch.optim.SGD(parameters, lr=0.1).step()


def by_hand(net, x):
    model = DDP(net)
    model.module(x).sum().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


def head_outside(net, x):
    model, head = DDP(net), nn.Linear(2, 2)
    stepped([*model.parameters(), *head.parameters()], head(model(x)))


def bare_temperature(net, x):
    model, temperature = DDP(net), nn.Parameter(torch.ones(1))
    stepped([*model.parameters(), temperature], model(x) / temperature)


def assigned(net, x):
    model = DDP(net)
    net.weight.grad, net.bias.grad = torch.autograd.grad(model(x).sum(), [net.weight, net.bias])
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def second_backward(net, x):
    model = DDP(net)
    first, second = model(x), model(x + 1)
    first.sum().backward()
    stepped(model.parameters(), second)


def checkpointed_twice(net, x):
    class Twice(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], checkpoint(self[0], x, use_reentrant=True), use_reentrant=True)

    model = DDP(Twice(net))
    stepped(model.parameters(), model(x.requires_grad_()))


def local_sgd(net, x):
    model = DDP(net)
    with model.no_sync():
        stepped(model.parameters(), model(x))
    for weight in model.parameters():
        dist.all_reduce(weight.data)


def torchs_local_sgd(net, x):
    from torch.distributed.algorithms.model_averaging.utils import average_parameters

    model = DDP(net)
    with model.no_sync():
        stepped(model.parameters(), model(x))
    average_parameters(model.parameters(), dist.group.WORLD)


def logged_and_clipped(net, x):
    model = DDP(net)
    with model.no_sync():
        stepped(model.parameters(), model(x))
    dist.all_reduce(x.sum())
    net.weight.data.clamp_(-0.01, 0.01)


def wrapper_dropped(net, x):
    DDP(net)
    gc.collect()
    stepped(net.parameters(), net(x))


def converted_midway(net, x):
    model = DDP(net)
    stepped(model.parameters(), model(x))
    stepped(model.double().parameters(), model(x.double()))


def loaded_by_assignment(net, x):
    model = DDP(net)
    net.load_state_dict({"weight": torch.ones(2, 2)}, assign=True)
    stepped(model.parameters(), model(x))


def converted_and_wrapped_again(net, x):
    old = DDP(net)
    model = DDP(old.module.double())
    stepped(model.parameters(), model(x.double()))


def unwrapped_when_done(net, x):
    model = DDP(net)
    stepped(model.parameters(), model(x))
    del model
    gc.collect()
    stepped(net.parameters(), net(x))


def a_group_each(net, x):
    model = DDP(net, process_group=dist.new_subgroups(1)[0])
    stepped(model.parameters(), model.module(x))


def own_probe(net, x):
    model, probe = DDP(net), nn.Linear(2, 2)
    stepped(model.parameters(), model(x))
    stepped(probe.parameters(), probe(x))


@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        (by_hand, [("unsynced-gradients", None)]),
        (
            head_outside,
            [("unsynced-gradients", f"Linear (line {head_outside.__code__.co_firstlineno + 2}).weight")],
        ),
        (bare_temperature, [("unsynced-gradients", "a parameter of shape [1]")]),
        (assigned, [("unsynced-gradients", None)]),
        (second_backward, [("unsynced-gradients", None)]),
        (checkpointed_twice, [("ready-twice", "0.weight")]),
        (wrapper_dropped, [("unsynced-gradients", None)]),
        (logged_and_clipped, [("unsynced-gradients", None)]),
        (converted_midway, [("unsynced-gradients", "weight")]),
        (loaded_by_assignment, [("unsynced-gradients", "weight")]),
        (converted_and_wrapped_again, []),
        (local_sgd, []),
        (torchs_local_sgd, []),
        (unwrapped_when_done, []),
        (a_group_each, []),
        (own_probe, []),
    ],
)
def test_habit(habit, expected):
    run = ddpviz.run(
        lambda rank: habit(nn.Linear(2, 2, bias=habit is assigned), torch.randn(3, 2)), device="cpu"
    )
    assert [(finding.cause, finding.tensor) for finding in run.findings] == expected
    assert {finding.severity for finding in run.findings} <= {"wrong"}
    assert run.trace.setup in run.text()
