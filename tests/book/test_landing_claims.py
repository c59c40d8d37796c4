"""What the landing page, the common questions and the cheat sheet say. Measured tables check themselves."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ddpviz
from ddpviz.internals.buffer_broadcast import broadcast_flag

BOOK = Path(__file__).parents[2] / "book"
PAGE, CHEAT_SHEET = ((BOOK / name).read_text("utf-8") for name in ("index.md", "reference/cheat-sheet.md"))
FIXES = dict(re.findall(r"\{container\} fix\n\*\*(.*?)\*\*\n\n```python\n(.*?)```", PAGE, re.S))
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
WRAP, FORWARDS = "model = DDP(net)\n", "a = model(left)\nb = model(right)\n"


def make_net(norm=nn.BatchNorm1d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), norm(3)).double()


def make_batch(rank, step=0):
    torch.manual_seed(1 + rank)
    return torch.randn(2, 8, 4).double()


def step(rank, code, make=make_net):
    net = make()
    left, right = make_batch(rank)
    names = {"DDP": DDP, "torch": torch, "net": net, "left": left, "right": right}
    exec(code, names)
    (names["a"] - names["b"]).square().mean().backward()
    return net[0].weight.grad


def run(function, *args, buffer_sync="bump", **options):
    return ddpviz.run(function, *args, buffer_sync=buffer_sync, device="cpu", **options)


def test_the_ranges_of_releases_hold_for_this_one():
    assert run(step, WRAP + FORWARDS, buffer_sync=None).outcome == ("error" if RELEASE < (2, 12) else "ok")
    assert broadcast_flag() == ("broadcast_buffers" if RELEASE < (2, 13) else "forward_sync_buffers")


def test_the_fixes_as_printed_give_the_exact_gradient():
    right = sum(step(rank, f"model = net\n{FORWARDS}") for rank in (0, 1)) / 2
    codes = [FIXES["Turn the broadcast off"] + FORWARDS, WRAP + FIXES["Or keep it, and skip it once"]]
    for code in codes:
        for gradient in run(step, code).results:
            torch.testing.assert_close(gradient, right, rtol=1e-9, atol=1e-12)


def test_the_new_flag_is_named_only_with_its_release():
    pages = [BOOK / "index.md", BOOK / "faq.md", BOOK / "decoder.md", BOOK / "reference/cheat-sheet.md"]
    for page in [*pages, *BOOK.glob("workshop/*.md"), *BOOK.glob("workshop/deck/*.py")]:
        lines = re.findall(r".*forward_sync_buffers.*", page.read_text("utf-8"))
        assert all("2.13" in line for line in lines), page.name


def test_a_last_forward_under_no_grad_needs_the_module():
    advised = re.search(r"### My last forward.*?```python\n(.*?)```", PAGE, re.S)[1]
    right = sum(step(rank, f"model = net\n{FORWARDS}") for rank in (0, 1)) / 2
    for gradient in run(step, WRAP + advised).results:
        torch.testing.assert_close(gradient, right, rtol=1e-9, atol=1e-12)
    all_but_the_last = advised.replace("b = ", "    b = ").replace("model.module", "model")
    unaveraged = run(step, WRAP + all_but_the_last)
    assert unaveraged.outcome == "ok" and not torch.allclose(*unaveraged.results)


def test_in_place_layers_are_innocent_where_the_step_runs_without_ddp():
    def make(inplace):
        return lambda: make_net().append(nn.ReLU(inplace=inplace))

    assert step(0, f"model = net\n{FORWARDS}", make(True)).any()
    assert run(step, WRAP + FORWARDS, make(False)).outcome == "error"


def test_without_running_statistics_a_prediction_depends_on_its_batch():
    def make():
        return make_net(lambda size: nn.BatchNorm1d(size, track_running_stats=False))

    right = sum(step(rank, f"model = net\n{FORWARDS}") for rank in (0, 1)) / 2
    torch.testing.assert_close(run(step, WRAP + FORWARDS, make).results[0], right, rtol=1e-9, atol=1e-12)
    batch = make_batch(0)[0]
    alike = [torch.allclose(net(batch)[:4], net(batch[:4])) for net in (make_net().eval(), make().eval())]
    assert alike == [True, False]


def test_only_the_new_flag_copies_buffers_at_wrapping():
    def wrap(rank, flag):
        layer = nn.BatchNorm1d(1)
        layer.running_mean.fill_(rank)
        return DDP(layer, **{flag: False}).module.running_mean.item()

    assert run(wrap, "broadcast_buffers").results == [0, 1]
    assert RELEASE < (2, 13) or run(wrap, "forward_sync_buffers").results == [0, 0]


class RandomScale(nn.Module):
    def __init__(self, size, seed):
        super().__init__()
        self.register_buffer("scale", 1 + torch.rand(size, generator=torch.Generator().manual_seed(seed)))

    def forward(self, x):
        return x * self.scale


class RunningScale(RandomScale):
    def forward(self, x):
        self.scale = 0.5 * self.scale + 0.5 * x.detach().std(0)
        return x * self.scale


def test_when_the_flag_changes_rank_0s_checkpoint():
    copy_once = re.search(r"### A buffer that starts differently.*?```python\n(.*?)```", PAGE, re.S)[1]
    wrappings = {"off": FIXES["Turn the broadcast off"], "copied once": copy_once}
    if RELEASE >= (2, 13):
        wrappings["new flag"] = "model = DDP(net, forward_sync_buffers=False)"

    def trained(rank, layer, wrapping):
        names = {"DDP": DDP, "dist": dist, "net": make_net(layer)}
        exec(wrapping, names)
        optimizer = torch.optim.SGD(names["net"].parameters(), lr=0.1)
        for batch in make_batch(rank):
            optimizer.zero_grad()
            (names["model"](batch) - 1).square().mean().backward()
            optimizer.step()
        return torch.cat([tensor.flatten() for tensor in names["net"].state_dict().values()])

    def wrappings_that_change_it(rank):
        layers = {
            "BatchNorm": nn.BatchNorm1d,
            "equal constant": lambda size: RandomScale(size, seed=0),
            "random constant": lambda size: RandomScale(size, seed=rank),
            "running scale": lambda size: RunningScale(size, seed=0),
        }
        return {
            name: [
                wrapping
                for wrapping, code in wrappings.items()
                if not torch.equal(trained(rank, layer, code), trained(rank, layer, WRAP))
            ]
            for name, layer in layers.items()
        }

    assert run(wrappings_that_change_it, record=False).results[0] == {
        "BatchNorm": [],
        "equal constant": [],
        "random constant": ["off"],
        "running scale": list(wrappings),
    }


def test_which_collectives_bump_a_version_on_gloo():
    def bumps(rank):
        one, two = torch.ones(1), torch.ones(2)
        calls = {
            "broadcast": lambda out: dist.broadcast(out, 1),
            "all_reduce": dist.all_reduce,
            "all_gather": lambda out: dist.all_gather([out, two.clone()], two),
            "all_gather_into_tensor": lambda out: dist.all_gather_into_tensor(out, one),
            "gather": lambda out: dist.gather(two, [out, two.clone()] if rank == 0 else None),
            "reduce_scatter_tensor": lambda out: dist.reduce_scatter_tensor(out, torch.ones(4)),
        }
        outputs = {name: torch.full((2,), rank + 5.0) for name in calls}
        for name, call in calls.items():
            call(outputs[name])
        return {name: output._version > 0 for name, output in outputs.items() if (output != 5).all()}

    bumping, silent = re.search(r"\*\*Bump:(.*)\n\n\*\*Write with no bump:(.*)", CHEAT_SHEET).groups()
    measured = run(bumps, record=False).results[0]
    assert len(measured) == 6
    for name, is_bumped in measured.items():
        assert (f"`{name}`" in bumping, f"`{name}`" in silent) == (is_bumped, not is_bumped), name


def test_one_rank_and_a_call_under_no_grad_still_raise():
    assert run(step, WRAP + FORWARDS, world_size=1).outcome == "error"
    assert run(step, f"{WRAP}a = model(left)\nwith torch.no_grad(): b = model(right)").outcome == "error"
    assert run(step, f"{WRAP}a = model(left)\nb = model.eval()(right)").outcome == "error"


def test_the_verdicts_on_other_fixes():
    verdicts = {
        "exact": ["module-after-first", "one-call", "backward-each"],
        "changes-training": ["concatenate", "group-norm", "sync-batchnorm"],
        "wrong": ["bypass-wrapper"],
        "fails": [
            "clone-output",
            "retain-graph",
            "find-unused",
            "batchnorm-eval",
            "module-first",
            "no-sync-second",
        ],
    }
    expected = {fix: verdict for verdict, fixes in verdicts.items() for fix in fixes}
    case = ddpviz.Case(make_net, make_batch, lambda net, batch: sum(net(x).exp().mean() for x in batch))
    table = ddpviz.compare(case, "bump", fixes=list(expected), device="cpu", timeout=120)
    assert {fix: table[fix].verdict for fix in expected} == expected


class Scaled(nn.SyncBatchNorm):
    def __init__(self, size):
        super().__init__(size)
        self.register_buffer("scale", torch.ones(size))

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.parametrize(
    ("norm", "world_size", "outcome"),
    [
        (nn.SyncBatchNorm, 2, "ok"),
        (nn.SyncBatchNorm, 1, "error"),
        (lambda size: nn.SyncBatchNorm(size).eval(), 2, "error"),
        (Scaled, 2, "error"),
    ],
    ids=["at work", "one rank", "eval mode", "another buffer"],
)
def test_sync_batch_norm_helps_only_where_it_is_at_work(norm, world_size, outcome):
    def attempt(code):
        return run(step, code, lambda: make_net(norm), world_size=world_size).outcome

    assert attempt(WRAP + FORWARDS) == outcome
    assert attempt(f"model = DDP(net, {broadcast_flag()}=False)\n{FORWARDS}") == "ok"
    assert attempt(WRAP + FIXES["Or keep it, and skip it once"]) == "ok"


class Heads(nn.ModuleList):
    def forward(self, x, heads, reentrant=None):
        if reentrant is None:
            return sum(self[head](x).sum() for head in heads)
        return sum(checkpoint(self[head], x, use_reentrant=reentrant).sum() for head in heads)


@pytest.mark.parametrize(
    ("calls", "find_unused", "reentrant", "raises"),
    [
        ([[0], [1]], True, None, True),
        ([[0, 1]], True, None, False),
        ([[0], [1]], False, None, False),
        ([[1, 0, 0]], False, True, True),
        ([[1, 0, 0]], False, False, False),
    ],
)
def test_ready_twice_outlasts_the_flag_and_the_upgrade(calls, find_unused, reentrant, raises):
    def train(rank):
        net = Heads([nn.Linear(4, 1), nn.Linear(4, 1)])
        model = DDP(net, find_unused_parameters=find_unused, **{broadcast_flag(): False})
        for _ in range(2):
            sum(model(torch.randn(8, 4, requires_grad=True), heads, reentrant) for heads in calls).backward()

    assert ("marked as ready twice" in (run(train, buffer_sync="preserve").error or "")) == raises


def test_with_the_broadcast_off_ranks_evaluate_alike_only_after_a_broadcast():
    def evaluate(rank):
        model = DDP(make_net(), **{broadcast_flag(): False})
        model(make_batch(rank)[0]).sum().backward()
        before = model.eval()(make_batch(0)[0]).detach()
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)
        return before, model(make_batch(0)[0]).detach()

    before, after = zip(*run(evaluate).results, strict=True)
    assert not torch.equal(*before) and torch.equal(*after)
