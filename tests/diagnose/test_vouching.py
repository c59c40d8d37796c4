"""Silent faults that a clean report must not cover, each beside the healthy programs that look like it."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ddpviz
from ddpviz.api.report import as_text
from ddpviz.trace import event_log


def net():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def train(
    model, optimizer=None, steps=3, before_step=lambda step: None, after_step=lambda step: None, **settings
):
    """With a warm-up that is too slow for any difference to show in the weights."""
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(weights, **{"lr": 1e-6} | settings)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 500)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        before_step(step)
        optimizer.step()
        warmup.step()
        after_step(step)


def run_of(job, *args, **options):
    def seeded(rank):
        torch.manual_seed(rank)
        job(rank, *args)

    return ddpviz.run(seeded, device="cpu", **options)


def only_finding(run, cause):
    (finding,) = run.findings
    assert (finding.cause, finding.severity) == (cause, "wrong")
    assert "Nothing was found" not in as_text(run)
    return finding, run.trace.sources[finding.file].split("\n")[finding.line - 1].strip()


def with_backbone():
    model = net()
    model[0].requires_grad_(False)
    return DDP(model)


@pytest.mark.parametrize("at", [0, 2])
def test_frozen_weights_that_one_rank_loads_are_traced_to_that_line(at):
    def job(rank):
        def load(step):
            if (rank, step) == (0, at):
                model.module[0].weight.data.copy_(torch.randn(3, 3))

        model = with_backbone()
        load(0)
        train(model, after_step=load)

    finding, code = only_finding(run_of(job), "ranks-diverge")
    assert (finding.tensors, code) == (["0.weight"], "model.module[0].weight.data.copy_(torch.randn(3, 3))")
    assert [fix.id for fix in finding.remedies] == ["same-writes"]


def test_a_frozen_weight_that_one_rank_replaces_is_found_once_beside_two_optimizers():
    def job(rank):
        model = with_backbone()
        if rank:
            model.module[0].bias = nn.Parameter(torch.ones(3), requires_grad=False)
        for weight in model.module[2].parameters():
            train(model, torch.optim.SGD([weight], lr=0.1))

    finding, _ = only_finding(run_of(job), "ranks-diverge")
    assert finding.tensors == ["0.bias"] and "In all" not in finding.explanation


def test_frozen_weights_count_among_those_that_were_compared():
    assert "4 parameters stayed equal" in as_text(run_of(lambda rank: train(with_backbone())))


@pytest.mark.parametrize(("at", "width"), [(1, 3), (7, 3), (7, 5000)])
def test_unlike_gradients_are_found_under_a_warm_up(at, width):
    def job(rank):
        def add_noise(step):
            if step >= at:
                model.module[0].weight.grad += 0.1 * torch.randn(width, 3)

        model = DDP(nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1)))
        train(model, steps=at, before_step=add_noise)

    finding, code = only_finding(run_of(job), "ranks-diverge")
    assert (finding.tensors, code, finding.remedies[0].id) == (
        ["0.weight"],
        "optimizer.step()",
        "same-update",
    )
    assert (
        f"the gradient of 0.weight first differed between ranks 0 and 1 at step {at}." in finding.explanation
    )


@pytest.mark.parametrize(("setting", "name"), [("lr", "learning rate"), ("weight_decay", "weight_decay")])
def test_unlike_settings_are_found_under_a_warm_up(setting, name):
    run = run_of(lambda rank: train(DDP(net()), **{setting: 1e-6 * (rank + 1)}))
    finding, _ = only_finding(run, "ranks-diverge")
    assert f"The {name} was" in finding.explanation and finding.remedies[0].id == "same-settings"


def test_gradients_that_were_never_averaged_are_wrong_under_a_warm_up_too():
    def job(rank):
        model = DDP(net())
        train(model.module)

    only_finding(run_of(job), "unsynced-gradients")


def test_nan_on_one_rank_does_not_count_as_equal_once_it_has_spread(tmp_path):
    def job(rank):
        model = DDP(net())
        train(model, torch.optim.SGD(model.parameters(), lr=math.inf if rank else 0.1), steps=5)

    run = run_of(job)
    finding, _ = only_finding(run, "ranks-diverge")
    assert "first held NaN values on rank 1 after step 1" in finding.explanation
    run.save(tmp_path / "run.json")
    assert str(ddpviz.load(tmp_path / "run.json").findings[0]) == str(finding)


@pytest.mark.parametrize("world_size", [1, 2])
def test_nan_on_all_ranks_is_found(world_size):
    def job(rank):
        model = DDP(net())
        train(
            model, steps=6, before_step=lambda step: step == 4 and model.module[2].bias.grad.fill_(math.nan)
        )

    finding, code = only_finding(run_of(job, world_size=world_size), "non-finite-weights")
    assert (finding.tensor, code) == ("2.bias", "optimizer.step()") and "after step 4" in finding.explanation


class Masked(nn.Linear):
    def __init__(self, trainable=False, fill=-math.inf):
        super().__init__(3, 3)
        self.mask = nn.Parameter(torch.tensor([0, 0, fill]), requires_grad=trainable)
        self.register_buffer("other_mask", torch.tensor([0, 0, fill]))

    def forward(self, x):
        return (super().forward(x) + self.mask + self.other_mask).softmax(-1)


def test_masks_that_differ_are_compared_although_they_hold_infinities():
    def job(rank):
        model = DDP(Masked())
        model.module.mask.data[rank] = -math.inf
        train(model)

    assert only_finding(run_of(job), "ranks-diverge")[0].tensors == ["mask"]


def masks(rank):
    for trainable, fill in [(False, -math.inf), (True, -math.inf), (False, torch.finfo().min)]:
        model = DDP(Masked(trainable, fill))
        optimizer = torch.optim.Adam(model.parameters())
        train(
            model, optimizer, after_step=lambda step, model=model: model.module.mask.data[0].fill_(-math.inf)
        )


def overflowing_scaler(rank):
    for fused in (False, True):
        model, scaler = DDP(net()), torch.amp.GradScaler("cpu", init_scale=2.0**22)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=fused)
        for _ in range(14):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 3) * (1 + 9 * rank)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**22


def rolled_back(rank):
    model = DDP(net())
    good = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    poison = lambda step: step == 2 and model.module[2].bias.grad.fill_(math.nan)  # noqa: E731
    train(model, optimizer, 4, poison, lambda step: step == 2 and model.load_state_dict(good))


def zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = with_backbone()
    train(model, ZeroRedundancyOptimizer(model.module[2].parameters(), torch.optim.Adam, lr=1e-6))


def zero_by_hand(rank):
    """Each rank spoils the gradients of the parameters that it does not own, and takes those from their owner."""

    class Sharded(torch.optim.Optimizer):
        def step(self):
            for at, weight in enumerate(self.param_groups[0]["params"]):
                weight.grad.mul_(at % 2 == rank)
                weight.data -= self.param_groups[0]["lr"] * weight.grad
                dist.broadcast(weight.data, at % 2)

    model = DDP(net())
    train(model, Sharded(model.parameters(), {"lr": 1e-6}))


def local_sgd(rank):
    def average(step):
        for weight in model.parameters() if step % 3 == 0 else ():
            dist.all_reduce(weight.data)
            weight.data /= 2

    for lr in (1e-7, 1e-4, 1e-1):
        model = DDP(net())
        with model.no_sync():
            train(model, steps=8, after_step=average, lr=lr)


def joined_with_a_warm_up(rank):
    model = DDP(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 500)
    for _ in range(2):
        with model.join():
            for _ in range(2 + 2 * rank):
                optimizer.zero_grad()
                model(torch.randn(4, 3)).sum().backward()
                optimizer.step()
                warmup.step()


def a_model_for_each_group(rank):
    group, _ = dist.new_subgroups(1)
    model = net()
    model[0].requires_grad_(False)
    train(DDP(model, process_group=group), lr=0.1 * (rank + 1))


def accumulated_and_clipped(rank):
    model = DDP(net(), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-8, momentum=0.9, nesterov=True, foreach=True)
    for batch in range(12):
        with contextlib.nullcontext() if batch % 2 else model.no_sync():
            model(torch.randn(4, 3)).sum().backward()
        if batch % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def average_kept_on_rank_0(rank):
    class WithAverage(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.average = net(), net().requires_grad_(False)

        def forward(self, x):
            return self.net(x)

    model = DDP(WithAverage())
    train(model, after_step=lambda step: rank or model.module.average[0].bias.data.mul_(0.5))


def one_reduction_spelled_in_three_ways(rank):
    train(DDP(net()))
    dist.all_reduce(torch.ones(1), **({"op": dist.ReduceOp.SUM} if rank else {}))
    dist.all_reduce(torch.ones(1), dist.ReduceOp(dist.ReduceOp.MAX) if rank else dist.ReduceOp.MAX)


@pytest.mark.parametrize(
    "job",
    [
        *(masks, overflowing_scaler, rolled_back, zero, zero_by_hand, local_sgd, joined_with_a_warm_up),
        *(a_model_for_each_group, accumulated_and_clipped, average_kept_on_rank_0),
        one_reduction_spelled_in_three_ways,
    ],
)
def test_a_healthy_program_raises_no_alarm(job):
    run = run_of(job)
    assert (run.outcome, [str(finding) for finding in run.findings]) == ("ok", [])
    assert (job is average_kept_on_rank_0) == any("Frozen weights differed" in limit for limit in run.limits)


def test_an_early_collective_with_two_reductions_is_found_after_many_others(monkeypatch):
    def job(rank):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
        for _ in range(30):
            dist.all_reduce(torch.ones(2))

    monkeypatch.setattr(event_log, "KEPT_CALLS", 10)
    run = run_of(job)
    finding, code = only_finding(run, "collective-mismatch")
    assert len(run.trace.ranks[0].calls) == 10 and "ReduceOp.MAX" in code
    assert "Rank 0 passed SUM" in finding.explanation and "Rank 1 passed MAX" in finding.explanation


class Cell(nn.Linear):
    """`state` is replaced at each call, and `kind` says what it holds."""

    def __init__(self, kind):
        super().__init__(3, 3)
        self.kind, self.state = kind, torch.arange(3) if kind == "index" else torch.ones(4, 3)

    def forward(self, x):
        return torch.stack([checkpoint(self.block, x + t, use_reentrant=False) for t in range(4)])

    def block(self, x):
        y, state = super().forward(x.sin()), self.state
        self.state = (
            state.roll(1) if self.kind == "index" else state if self.kind == "constant" else y.detach()
        )
        if self.kind == "index":
            return y[:, state]
        return torch.where(state > 0, y, 0.0) if self.kind == "mask" else y * state


@pytest.mark.parametrize("kind", ["values", "mask", "index", "constant"])
def test_a_checkpointed_block_that_replaces_its_state_in_a_loop(kind):
    run = run_of(lambda rank: train(DDP(Cell(kind))))
    if kind == "constant":
        run.assert_healthy()
    else:
        assert "checkpoint(self.block" in only_finding(run, "recomputation-differs")[1]


EPOCHS = """
import torch, torch.distributed as dist
from torch.utils.data import DataLoader
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for batch in DataLoader(torch.randn(3, 2)):
        list(DataLoader(torch.randn(2, 2)))  # a pass without a step is no epoch
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("max_steps", "is_said"), [(3, True), (4, False), (None, False)])
def test_a_run_that_is_stopped_in_its_first_epoch_says_so(max_steps, is_said, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(EPOCHS)
    run = ddpviz.explain(script, max_steps=max_steps)
    run.assert_healthy()
    assert ("before an epoch was seen to end" in as_text(run)) == is_said
