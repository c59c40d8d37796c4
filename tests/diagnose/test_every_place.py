"""One run names every place that needs a fix, and its advice is followed to the letter."""

import re
import textwrap

import pytest
import torch
import torch.distributed as dist
from diagnose.faulty_steps import Net, batch, mlp, normed, steps
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


def run(step, *args, **options):
    return ddpviz.run(step, *args, buffer_sync="bump", device="cpu", **options)


def places(result):
    """Each finding's cause, with its line."""
    lines = {file: text.split("\n") for file, text in result.trace.sources.items()}
    return [(each.cause, lines[each.file][each.line - 1].strip()) for each in result.findings]


def two_models(rank, off=(), one_backward=False, apart=False):
    torch.manual_seed(rank)
    maker, judge = (DDP(normed(), broadcast_buffers=name not in off) for name in ("maker", "judge"))
    for _ in steps(maker, judge):
        made = maker(batch()).exp().sum()
        if apart:
            made.backward()
            made = 0
        made = made + maker(batch()).exp().sum()
        judged = judge(batch()).exp().sum()
        judged = judged + judge(batch()).exp().sum()
        for loss in [judged + made] if one_backward else [judged, made]:
            loss.backward()


@pytest.mark.parametrize("one_backward", [False, True])
def test_each_overwritten_model_has_a_finding(one_backward):
    failed = run(two_models, (), one_backward)
    assert [line.partition(" =")[0] for _, line in places(failed)] == ["judged", "made"]
    first, second = failed.findings
    assert "stopped: it found" in first.explanation and "before any backward came" in second.explanation
    assert [each.remedies[0].id for each in failed.findings] == ["sync-off"] * 2
    assert failed.text().count("forward_sync_buffers") == 1 and "did not run" not in failed.text()
    run(two_models, ("maker", "judge"), one_backward).assert_healthy()
    if not one_backward:
        assert second.remedies[-1].id == "backward-each"
        run(two_models, ("judge",), False, True).assert_healthy()
        # The prediction is what torch says once the first place is fixed.
        found, expected = re.search(r"find version (\d+) and expect (\d+)", second.explanation).groups()
        assert f"version {found}; expected version {expected}" in run(two_models, ("judge",)).error


def test_a_model_that_the_run_did_not_get_to_is_named():
    def step(rank):
        models = [DDP(type(name, (nn.Sequential,), {})(*net)) for name, net in nets().items()]
        for model in models:
            (model(batch()) * model(batch())).sum().backward()

    def nets():
        return {"Early": normed(), "Late": normed(), "Plain": mlp()}

    (finding,) = run(step).findings
    assert "DDP also broadcasts the buffers of Late: " in finding.explanation


@pytest.mark.parametrize("fails_in", [0, 2])
def test_a_graph_that_is_seen_to_be_abandoned_is_no_finding(fails_in):
    def step(rank):
        shown, judge = DDP(normed()), DDP(normed())
        for number in steps(judge):
            kept = [shown(batch()), shown(batch())]
            if fails_in == 0:
                kept.clear()
            sum(judge(batch()).exp().sum() for _ in range(1 + (number == fails_in))).backward()

    assert len(run(step).findings) == 1


def test_each_kind_of_writer_has_a_finding():
    def compute(net, x):
        y = net.second(net.first(x) * net.scale).tanh()
        y += 1
        net.scale.mul_(0.9)
        net.scale.add_(0.1)
        return y

    def step(rank):
        model = DDP(Net(compute))
        (model(batch()) * model(batch())).sum().backward()

    failed = run(step)
    assert places(failed) == [
        ("user-inplace", "y += 1"),
        ("user-inplace", "net.scale.mul_(0.9)"),
        ("buffer-broadcast", "(model(batch()) * model(batch())).sum().backward()"),
    ]
    assert (
        f"written again at test_every_place.py:{failed.findings[1].line + 1}"
        in failed.findings[1].explanation
    )


def test_each_in_place_layer_behind_one_line_is_named():
    def step(rank):
        net = nn.Sequential(*(mlp(lambda: nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True))) for _ in range(3)))
        DDP(net)(batch()).sum().backward()

    (finding,) = run(step).findings
    assert (
        "relu (module 2.1.1)" in finding.explanation and "in modules 1.1.1 and 0.1.1." in finding.explanation
    )


def test_a_carried_graph_is_one_fault():
    def step(rank):
        cell, head, state = DDP(mlp()), DDP(Net(lambda net, x: net.second(net.first(x)))), batch()
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (cell, head)]
        for _ in range(2):
            state = head(cell(state))
            state.sum().backward(retain_graph=True)
            optimizers[0].step()
            optimizers[1].step()

    (finding,) = run(step).findings
    assert [fix.id for fix in finding.remedies] == ["fresh-graph"]


PROGRAM = """\
import torch
import torch.distributed as dist
from torch import nn

class Own(nn.Linear):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.thin, self.own = nn.Conv1d(4, 4, 1), nn.Conv1d(2, 2, 1), Own(3, 3)

    def forward(self, x):
        h = self.wide(x)
{}
        return h

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)
with {}:
    output = model(torch.randn(5, 4, 3))
    output.square().sum().backward()
print(sum(each.grad.square().sum().item() for each in model.parameters() if each.grad is not None))
"""
CLONE = "h = h.clone()"
# The body of a forward, and the code that its findings must give, in their order.
WRITES = {
    "two lines": (
        "h[:, :2] = self.thin(h[:, :2])  # é\nh = self.wide(h)\nh[:, 2:] = self.thin(h[:, 2:]) / h.size(1)",
        ["h[:, 2:] = self.thin(h[:, 2:].clone()) / h.size(1)", "h[:, :2] = self.thin(h[:, :2].clone())"],
    ),
    "in a loop, through the user's module": (
        "for t in range(1, 4):\n    h[:, t : t + 1] = self.own(h[:, t - 1 : t]).sin() * h[:, t : t + 1]",
        ["h[:, t : t + 1] = self.own(h[:, t - 1 : t].clone()).sin() * h[:, t : t + 1].clone()"],
    ),
    "saved earlier": ("h = h.tanh()\nh[:, 0] = 0", [CLONE]),
    "saved earlier and on the line": (
        "h = h.tanh()\nh[:, :2] = self.thin(h[:, :2])",
        [CLONE, "h[:, :2] = self.thin(h[:, :2].clone())"],
    ),
    "read under another name": (
        "part = h[:, 2:]\nh[:, :2] = h[:, :2] * part",
        [CLONE, "h[:, :2] = h[:, :2].clone() * part"],
    ),
    "over several lines": (
        "h[:, :2] += self.thin(\n    h[:, 2:]  # the other half\n)",
        ["h[:, :2] += self.thin(h[:, 2:].clone())"],
    ),
    "a method": ("h[:, :2].copy_(self.thin(h[:, :2]))", ["h[:, :2].copy_(self.thin(h[:, :2].clone()))"]),
    "an operator": ("h = h.tanh()\nh -= x + 1", ["h = h - (x + 1)"]),
    "an item of a list": ("hs = [h.tanh()]\nhs[0] *= 2\nh = hs[0]", ["hs[0] = hs[0] * 2"]),
}


@pytest.fixture
def explained(tmp_path):
    def explain(body, context="torch.enable_grad()"):
        script = tmp_path / "train.py"
        script.write_text(PROGRAM.format(textwrap.indent(body, " " * 8), context), encoding="utf-8")
        return ddpviz.explain(script, world_size=1)

    return explain


def code_in(finding):
    return re.findall(r"`([^`]+)`", finding.remedies[0].advice)


def followed(body, finding):
    """Puts the advice's code where it says."""
    lines, at = body.split("\n"), finding.line - PROGRAM.split("\n").index("{}") - 1
    margin, codes = lines[at].removesuffix(lines[at].lstrip()), code_in(finding)
    if codes[-1] != CLONE:
        lines[at : len(lines) if lines[at].endswith("(") else at + 1] = []
    lines[at:at] = [margin + code for code in codes]
    return "\n".join(lines)


@pytest.mark.parametrize("name", WRITES)
def test_the_edited_line_is_shown_and_keeps_the_gradient(name, explained):
    body, expected = WRITES[name]
    failed = explained(body)
    assert [code for finding in failed.findings for code in code_in(finding)] == expected
    edited = body
    for finding in failed.findings:
        edited = followed(edited, finding)
    fixed = explained(edited)
    assert (fixed.outcome, fixed.findings) == ("ok", [])
    # With a copy of every saved tensor, the unedited code gives the gradient that it asks for.
    meant = explained(body, "torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)")
    assert float(fixed.outputs[0].split()[-1]) == pytest.approx(float(meant.outputs[0].split()[-1]))


def test_a_write_by_something_that_the_line_calls_gets_the_general_advice(explained):
    (finding,) = explained("h = h.tanh()\nx[:, :2] = nn.ReLU(inplace=True)(h)[:, :2].detach()").findings
    *_, before, after = code_in(finding)
    assert "inplace=False" in finding.remedies[0].advice
    around = "y, f, i = h.tanh(), self.thin, (slice(None), slice(2))\n{}\nh = y".format
    assert (explained(around(before)).outcome, explained(around(after)).outcome) == ("error", "ok")


def with_sync_batch_norm(rank, change):
    net = nn.SyncBatchNorm.convert_sync_batchnorm(normed())
    if change == "added later":
        net.append(nn.BatchNorm1d(3))
    if change == "a constant":
        net.append(Net(lambda net, x: net.second(net.first(x)) * net.scale))
    model = DDP(nn.Sequential(nn.LayerNorm(3), net)).train(change != "eval")
    (model(batch()) * model(batch())).sum().backward()


@pytest.mark.parametrize(
    ("change", "world_size", "reason"),
    [
        ("", 1, "with only one rank"),
        ("eval", 2, "in eval mode"),
        ("added later", 2, "module 1.3 is not one of"),
        ("a constant", 2, "it only stops the saving of its own statistics, not of scale"),
    ],
)
def test_a_finding_says_why_sync_batch_norm_did_not_help(change, world_size, reason):
    (finding,) = run(with_sync_batch_norm, change, world_size=world_size).findings
    assert f"SyncBatchNorm did not help, because {reason}" in finding.explanation


def test_the_old_flag_comes_with_the_copy_that_it_skips():
    def step(rank, off=False, copies=False, seed=None):
        torch.manual_seed(rank if seed is None else seed)
        net = Net(lambda net, x: net.second(net.first(x) * net.scale))
        net.scale.normal_()
        for buffer in net.buffers() if copies else []:
            dist.broadcast(buffer, 0)
        model = DDP(net, broadcast_buffers=not off)
        (model(batch()) * model(batch())).sum().backward()
        return net.scale.tolist()

    assert "different values of scale. So first call" in run(step).findings[0].remedies[0].advice
    assert "skips the copy" not in run(step, False, True).text()
    alone, copied, seeded = (run(step, True, *rest).results for rest in ([], [True], [False, 0]))
    assert alone[0] != alone[1] and copied == seeded == [alone[0]] * 2
