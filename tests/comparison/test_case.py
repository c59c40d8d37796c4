"""The learner's own steps, in many styles."""

import os
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import ddpviz

EXACT, CHANGES, WRONG, FAILS, NA = "exact", "changes-training", "wrong", "fails", "not-applicable"
ALWAYS = {"sync-off": EXACT, "no-sync": EXACT, "one-call": EXACT, "bypass-wrapper": WRONG}


def plain():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5))


def with_dropout():
    return nn.Sequential(nn.Dropout(0.2), plain(), nn.Dropout(0.2))


@dataclass
class Scores:
    logits: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = plain()

    def forward(self, x, mask=None, scale=1.0):
        y = self.body(x) * scale
        return Scores(y if mask is None else y @ mask, {"pair": (y.sum(1), y.argmax(1)), "name": "scores"})


class Policy(Structured):
    def forward(self, x):
        return torch.distributions.Normal(self.body(x), 1.0)


class Tower(nn.Module):
    """The model of tests/scripts/reported/sensor_pairs.py: backward reads a buffer that differs by rank."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(5, 3)
        self.register_buffer("spread", torch.ones(3))

    def forward(self, x):
        h = self.proj(x)
        self.spread = 0.5 * self.spread + 0.5 * h.detach().std(0)
        return h / self.spread


class Centred(Tower):
    """Its forward reads the buffer, and its backward does not."""

    def forward(self, x):
        h = self.proj(x)
        self.spread = 0.5 * self.spread + 0.5 * h.detach().mean(0)
        return (h - self.spread).tanh()


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(5, 4)
        self.register_buffer("gain", torch.full((4,), 2.0))

    def forward(self, x):
        return self.rnn(x.float())[0][-1] * self.gain


def batch(rank, step):
    return torch.randn(3, 6, 5) * (1 + 3 * rank)


def pair(net, batch):
    return (net(batch[0]) - net(batch[1])).square().mean()


def looped(net, batch):
    decay = sum(weight.square().sum() for weight in net.parameters())
    noisy = (x + torch.randn_like(x) for x in batch)
    return sum(F.mse_loss(net(x), x) for x in noisy) + 0.1 * decay


def keywords(net, batch):
    mask = torch.ones(5, 5).tril()
    first, second = net(batch[0], mask), net(mask=mask, x=batch[1, :4], scale=1.0)
    return first.logits.square().mean() + second.extras["pair"][0].square().mean()


def chained(net, batch):
    return net(net(batch[0])).square().mean()


def fed_without_gradient(net, batch):
    first = net(batch[0])
    return first.square().mean() + net(first.detach()).square().mean()


def teacher(net, batch):
    with torch.no_grad():
        target = net(batch[2])
    return F.mse_loss(net(batch[0]), target) + F.mse_loss(net(batch[1]), target)


def same_input(net, batch):
    return net(batch[0]).square().mean() + net(batch[0]).sin().mean()


def penalty(net, batch):
    mixed = ((batch[0] + batch[1]) / 2).requires_grad_()
    (slope,) = torch.autograd.grad(net(mixed).sum(dim=1).square().sum(), mixed, create_graph=True)
    return net(batch[0]).square().mean() + slope.square().mean()


def varying(net, batch):
    x, calls = batch
    return sum(net(x[call]).square().mean() for call in range(calls))


def reaching_inside(net, batch):
    return pair(net, batch) + net.module[0].weight.abs().sum()


def hinge(net, batch):
    return F.relu(net(batch[0]) - net(batch[1]) + 20).mean() + net(batch[2]).square().mean()


STYLES = {
    "pair": (plain, batch, pair, {"backward-each": NA, "concatenate": CHANGES, "instance-norm": NA}),
    "loop, dropout": (with_dropout, batch, looped, {"backward-each": EXACT, "module-after-first": EXACT}),
    "keywords": (
        Structured,
        batch,
        keywords,
        {"backward-each": EXACT, "concatenate": CHANGES, "clone-output": FAILS, "clone-buffers": EXACT},
    ),
    "distribution": (
        Policy,
        batch,
        lambda net, batch: -sum(net(x).log_prob(x).mean() for x in batch),
        {"backward-each": EXACT, "concatenate": CHANGES},
    ),
    "chained": (plain, batch, chained, {"backward-each": NA, "concatenate": NA}),
    "fed": (plain, batch, fed_without_gradient, {"backward-each": EXACT, "concatenate": NA}),
    "teacher": (plain, batch, teacher, {"backward-each": EXACT, "concatenate": CHANGES}),
    "same input": (plain, batch, same_input, {"concatenate": EXACT}),
    "penalty": (plain, batch, penalty, {"backward-each": EXACT, "concatenate": NA}),
    "varying": (
        plain,
        lambda rank, step: (batch(rank, step), 2 + step % 2),
        varying,
        {"concatenate": CHANGES},
    ),
    "inside": (plain, batch, reaching_inside, {"group-norm": CHANGES, "sync-batchnorm": CHANGES}),
    "hinge": (plain, batch, hinge, {"backward-each": NA}),
    "no source": (plain, batch, eval("lambda n, b: (n(b[0]) * n(b[1])).mean()"), {"backward-each": NA}),
    "time first, float32": (
        TimeFirst,
        lambda rank, step: torch.randn(2, 7, 3, 5),
        pair,
        {"concatenate": EXACT, "group-norm": NA, "clone-buffers": EXACT},
    ),
}


def verdicts(table):
    return {row.fix: row.verdict for row in table.rows}


@pytest.mark.parametrize("style", STYLES)
def test_any_style_of_step(style):
    model, make_batch, loss, expected = STYLES[style]
    expected = {"original": FAILS} | ALWAYS | expected
    table = ddpviz.compare(ddpviz.Case(model, make_batch, loss), "bump", fixes=expected)
    assert verdicts(table) == expected, table
    assert all(row.reason for row in table if row.verdict == NA)
    assert "inplace operation" in table.original.error


def test_the_new_sync_can_be_silently_wrong():
    table = ddpviz.compare(ddpviz.Case(Tower, batch, pair), "preserve")
    assert table.original.verdict == WRONG
    assert table.original.weights_agree
    assert table.original.gradient_error > 0.05
    assert table.headline.startswith("The original runs, but its gradient is")
    # With clones the gradient is right, but the second forward still starts from rank 0's buffer.
    expected = ALWAYS | {"clone-output": WRONG, "clone-buffers": CHANGES, "group-norm": NA}
    assert expected.items() <= verdicts(table).items()
    run = table["no-sync"].run()
    assert (run.outcome, run.results[0]) == ("ok", run.results[1])


def test_a_sync_that_changes_only_the_forward_is_not_wrong():
    table = ddpviz.compare(ddpviz.Case(Centred, batch, pair), "preserve", fixes=["original", "sync-off"])
    assert verdicts(table) == {"original": EXACT, "sync-off": CHANGES}


def test_one_call_needs_no_fix():
    case = ddpviz.Case(with_dropout, batch, lambda net, batch: net(batch[0]).square().mean())
    expected = {"original": EXACT, "backward-each": EXACT, "concatenate": EXACT, "no-grad-second": NA}
    assert verdicts(ddpviz.compare(case, "bump", fixes=expected)) == expected


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os._exit(3), "crashed"),
        pytest.param(lambda: threading.Event().wait(), "hung", marks=pytest.mark.course),
    ],
)
def test_trouble_on_one_rank_costs_only_its_own_row(trouble, message):
    def loss(net, batch):
        if dist.get_rank() == 1 and any(isinstance(layer, nn.GroupNorm) for layer in net.modules()):
            trouble()
        return pair(net, batch)

    expected = {"sync-off": EXACT, "group-norm": FAILS, "no-sync": EXACT}
    timeout = 5 if message == "hung" else 60
    table = ddpviz.compare(ddpviz.Case(plain, batch, loss), "preserve", fixes=expected, timeout=timeout)
    assert verdicts(table) == expected
    assert message in table["group-norm"].error


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": plain()}, "not the net itself"),
        ({"batch": torch.zeros(2)}, "batch must be a function"),
        ({"batch": lambda: 0}, r"batch\(rank, step\)"),
        ({"loss": lambda net: 0}, r"loss\(net, batch\)"),
        ({"model": lambda: "net"}, "must return an nn.Module"),
        ({"model": nn.ReLU}, "no parameter"),
        ({"batch": lambda rank, step: None}, "returned None"),
        ({"loss": lambda net, batch: net(batch[0])}, r"one number, not shape \[6, 5\]"),
        ({"loss": lambda net, batch: pair(net, batch).item()}, "one number, not float"),
        ({"loss": lambda net, batch: pair(net, batch) * torch.nan}, "NaN"),
        ({"loss": lambda net, batch: next(net.parameters()).sum()}, "never calls net"),
        ({"loss": lambda net, batch: net.head(batch).sum()}, "through net.module"),
        ({"loss": lambda net, batch: net(batch[0]).exp().add_(1).sum()}, "even without DDP"),
    ],
)
def test_a_bad_case_is_named(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ddpviz.compare(ddpviz.Case(**{"model": plain, "batch": batch, "loss": pair} | parts))


@pytest.mark.course
def test_a_bert_can_be_concatenated():
    def bert():
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        return BertModel(BertConfig(vocab_size=30, **sizes)).eval()

    def similarity(net, tokens):
        return (net(input_ids=tokens[0]).pooler_output * net(input_ids=tokens[1]).pooler_output).sum()

    case = ddpviz.Case(bert, lambda rank, step: torch.randint(30, (2, 3, 5)), similarity)
    table = ddpviz.compare(case, buffer_sync="bump", fixes=["concatenate"], device="cpu")
    assert (table.original.verdict, table["concatenate"].verdict) == ("fails", "exact")
