"""Programs on which a verdict is easy to get wrong, and what the command then says."""

import json
import os
import textwrap
from pathlib import Path

import pytest
import torch

import ddpviz
from ddpviz.api.program import describe_program
from ddpviz.cli import main
from ddpviz.comparison.programs import compare_fixes

# Each word among its arguments switches one part on.
PROGRAM = """\
import random, sys
import torch, torch.distributed as dist, torch.utils.checkpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

has = sys.argv.__contains__
dist.init_process_group("gloo")
torch.manual_seed(0)


class Shuffled(torch.autograd.Function):
    '''Adds in another order each time, as a GPU does, and checks strides, as its attention does.'''

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, torch.zeros(5, 8)[:, :5])
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight, mask = ctx.saved_tensors
        assert mask.stride() == (8, 1)
        order = random.SystemRandom().sample(range(len(x)), len(x))
        return gradient @ weight, gradient[order].T @ x[order]


net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
if has("gpu"):
    net[0].forward = lambda x: Shuffled.apply(x, net[0].weight) + net[0].bias
if has("checkpoint"):
    net[1].forward = lambda x: torch.utils.checkpoint.checkpoint(nn.BatchNorm1d.forward, net[1], x, use_reentrant=False)
if has("graph"):
    net.register_forward_pre_hook(lambda net, inputs: inputs[:1])
graph = [torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6))] * has("graph")
dtype = torch.bfloat16 if has("all-bf16") else torch.float32
model = DDP(net.to(dtype), broadcast_buffers=not has("flag"))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=has("scaler"), maximize=has("ascent"))
if has("rare"):
    rare = torch.optim.SGD(DDP(nn.Linear(1, 1)).parameters(), 0.1)
scaler = torch.amp.GradScaler("cpu", 2.0**21, enabled=has("scaler"))
autocast = torch.autocast("cpu", torch.float16 if has("scaler") else torch.bfloat16, has("bf16") or has("scaler"))
torch.manual_seed(1 + dist.get_rank())
for step in range(1, 100):
    x, other = torch.randn(2, 32, 8).to(dtype)
    if has("attack"):
        change = torch.zeros_like(x, requires_grad=True)
        inner = torch.optim.Adam([change], 0.01)
        (change.grad,) = torch.autograd.grad(net(x + change).square().mean(), change)
        inner.step()
        x = x + change.detach().sign() / 100
    optimizer.zero_grad()
    model.require_backward_grad_sync = not has("local")
    with autocast:
        loss = (model(x, *graph) - x[:, :4]).square().mean()
    if has("each"):
        loss.backward()
        loss = 0
    if has("two"):
        with autocast:
            second = model(other)
        loss = loss + 0.003 * (second.detach() if has("detach") else second).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if has("local") and not has("never") and step % 8 == 0:
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(2))
"""


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(PROGRAM)


def compared(*words, **options):
    return ddpviz.compare("train.py", *words, **{"buffer_sync": "bump"} | options)


@pytest.mark.parametrize("part", ["attack", "scaler", "gpu", "checkpoint", "graph"])
def test_a_healthy_program_is_told_so_within_three_runs(part, capfd):
    assert main(["compare", "--json", "--buffer-sync", "bump", "train.py", part]) == 0
    out, err = capfd.readouterr()
    assert [(row["fix"], row["verdict"]) for row in json.loads(out)["rows"]] == [("original", "exact")]
    assert err.startswith("Run 1: the program as it is\n") and 2 <= err.count("Run ") <= 3


@pytest.mark.parametrize("parts", [["attack", "gpu"], ["scaler"]])
def test_such_a_program_with_the_fault_gets_its_fix(parts):
    table = compared("two", *parts, fixes=["sync-off", "group-norm"])
    assert (table.recommended, table["group-norm"].verdict) == ("sync-off", "changes-training")
    assert table["sync-off"].weights_agree


@pytest.mark.parametrize("precision", ["bf16", "all-bf16"])
def test_in_16_bits_a_reordered_sum_is_exact_and_a_detached_small_term_is_not(precision):
    assert compared("two", precision, fixes=["sync-off"], save="before.pt").recommended == "sync-off"
    proof = compared("two", precision, "each", against="before.pt")
    assert proof.verdict == "exact" and "in float32" in repr(proof)
    assert compared("two", precision, "flag", "detach", against="before.pt").verdict == "changes-training"
    headline = compared("two", "flag", against="before.pt").headline
    assert "it has torch.float32 parameters, and had" in headline and "torch.bfloat16" in headline


def test_local_sgd_is_not_wrong_and_ranks_that_never_average_are():
    table = compared("local", fixes=["sync-off"])
    assert (
        not table.needs_fix and table["sync-off"].verdict == "exact" and not table["sync-off"].weights_agree
    )
    assert main(["compare", "--fix", "sync-off", "--save", "before.pt", "train.py", "local", "never"]) == 1


def test_a_first_run_that_fills_a_cache_is_not_taken_for_a_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    fills = """
import os
if not os.path.exists(cached := f"hf/datasets/{dist.get_rank()}"):
    os.makedirs(cached)
    torch.randn(3)
"""
    Path("train.py").write_text(PROGRAM.replace("for step in", f"{fills}for step in"))
    assert not compared().needs_fix


def test_data_that_a_spawning_script_draws_is_the_same_in_every_run():
    body = textwrap.indent(
        PROGRAM.replace('"gloo"', '"gloo", "tcp://127.0.0.1:1", rank=rank, world_size=2'), "    "
    )
    body = body.replace("model(x,", "model(x * SHIFT * random.random(),")
    Path("train.py").write_text(
        f"import torch\nSHIFT = torch.randn(8)\ndef work(rank):\n{body}"
        "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')"
    )
    runs = []
    assert not compare_fixes(describe_program("train.py"), None, None, print, runs.append, None).needs_fix
    assert len(runs) == 2


def test_spawned_ranks_that_seed_nothing_draw_different_numbers():
    Path("train.py").write_text("""
import random, numpy, torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=2)
    drawn = [None, None]
    dist.all_gather_object(drawn, {random.random(), numpy.random.rand()})
    assert not drawn[0] & drawn[1]
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))(torch.randn(2)).backward()
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
""")
    assert not compared().needs_fix


def test_a_verdict_says_how_far_it_reaches():
    compared("two", "rare", fixes=["original"], save="before.pt")
    headline = compared("two", "rare", "flag", against="before.pt").headline
    assert (
        "in 23 steps" in headline and "the SGD that is made at train.py:39, which never stepped" in headline
    )
    assert "maximize is True" in compared("two", "rare", "flag", "ascent", against="before.pt").headline
    with pytest.raises(ValueError, match="holds 3 steps, so 50 cannot"):
        compared("two", "flag", against="before.pt", max_steps=50)
    assert "in 2 steps" in compared("two", "flag", against="before.pt", max_steps=2).headline


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_after_the_result(capfd):
    assert (
        main(
            [
                "compare",
                "--buffer-sync",
                "bump",
                "--fix",
                "sync-off",
                "--save",
                "/dev/full",
                "train.py",
                "two",
            ]
        )
        == 2
    )
    out, err = capfd.readouterr()
    assert out.index("The original fails") < out.index("+ model = DDP(") < out.index("Verdict")
    assert "Cannot write /dev/full: No space left on device." in err


def test_more_ranks_than_the_limit_are_refused(capfd):
    Path("nine.py").write_text(
        "import torch.distributed as dist, torch.multiprocessing as mp\n"
        "def join(rank): dist.init_process_group('gloo', 'tcp://127.0.0.1:1', rank=rank, world_size=9)\n"
        "mp.start_processes(join, nprocs=9, start_method='fork')"
    )
    assert main(["compare", "nine.py"]) == 2
    assert "starts 9 ranks, and the limit is 8" in capfd.readouterr().err


def test_a_gpus_kernels_are_made_repeatable():
    def settings(rank):

        from ddpviz.comparison.wrappers import make_gpu_repeatable

        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        make_gpu_repeatable()
        cudnn = torch.backends.cudnn
        return (
            cudnn.benchmark,
            cudnn.allow_tf32,
            torch.backends.cuda.matmul.allow_tf32,
            not cudnn.deterministic,
        )

    assert ddpviz.run(settings, world_size=1, record=False).results == [(False,) * 4]
