import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz
from ddpviz.internals import support
from ddpviz.record import Recorder, StepLimit
from ddpviz.record.step_limit import step_limit
from ddpviz.trace import events as kinds
from ddpviz.trace.event_log import KEPT_STEPS


def of_kind(run, kind, rank=0):
    return [event for event in run.trace.ranks[rank].events if isinstance(event, kind)]


def two_forwards(rank):
    torch.manual_seed(rank)
    model = DDP(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).to(ddpviz.device()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    left, right = torch.randn(2, 4, 2, device=ddpviz.device())
    a = model(left)
    b = model(right)
    (a * b).sum().backward()
    optimizer.step()
    return model.module[1].running_mean._version, model.module[1].weight.grad.tolist()


@pytest.fixture(scope="module")
def run():
    return ddpviz.run(two_forwards, buffer_sync="preserve", device="cpu")


def test_events_come_in_order_with_their_lines(run):
    coarse = kinds.Wrap | kinds.Sync | kinds.Forward | kinds.Backward | kinds.AllReduce | kinds.Step
    assert [(type(event).__name__, run.trace.code(event.where)[:9]) for event in of_kind(run, coarse)] == [
        ("Wrap", "model = D"),
        ("Sync", "a = model"),
        ("Forward", "a = model"),
        ("Sync", "b = model"),
        ("Forward", "b = model"),
        ("Backward", "(a * b).s"),
        ("AllReduce", "(a * b).s"),
        ("Step", "optimizer"),
    ]


def test_a_sync_carries_rank_0s_values_to_the_others(run):
    sent, received = (of_kind(run, kinds.Sync, rank)[1].changes[0] for rank in (0, 1))
    assert sent.tensor.name == "1.running_mean"
    assert sent.before == sent.after == received.after != received.before
    assert sent.version_after == run.results[0][0]


def test_an_all_reduce_shows_the_mean_of_the_ranks_gradients(run):
    first, second = (of_kind(run, kinds.AllReduce, rank)[0] for rank in (0, 1))
    mean = [(a + b) / 2 for a, b in zip(first.before, second.before, strict=True)]
    assert first.after == second.after == pytest.approx(mean, rel=1e-4)
    assert (first.collectives, first.bytes) == (1, 4 * (6 + 3 + 3 + 3))


def test_batch_norm_changes_its_statistics_without_a_bump(run):
    write = next(each for each in of_kind(run, kinds.Write) if each.change.tensor.name == "1.running_var")
    assert (write.by, write.change.changed, write.change.bumped) == ("batch-norm", True, False)


def test_a_long_run_keeps_its_last_steps_and_an_early_fault():
    def train(rank):
        model = DDP(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(100):
            y = model(torch.randn(3, 2))
            if step == 3:
                y.data.round_()
            y.sum().backward()
            optimizer.step()

    run = ddpviz.run(train, device="cpu")
    # Before the last steps come the first, the one that rebuilds the buckets, and the one at fault.
    assert [event.step for event in of_kind(run, kinds.Step)] == [0, 1, 3, *range(100 - KEPT_STEPS, 100)]
    assert [finding.cause for finding in run.findings] == ["hidden-write"]


def test_an_asynchronous_collective_is_caught_at_backward():
    def step(rank):
        y = torch.ones(2, requires_grad=True).exp()
        dist.all_reduce(y.detach(), async_op=True).wait()
        y.sum().backward()

    (finding,) = ddpviz.run(step, device="cpu").findings
    assert (finding.cause, finding.severity) == ("hidden-write", "wrong")


def test_models_of_one_class_go_by_their_variables_or_their_lines():
    def wrap_five(rank):
        def wrap():
            return DDP(nn.Linear(1, 1))

        first = DDP(nn.Linear(1, 1))
        critic = DDP(nn.Linear(1, 1))
        through_a_helper = wrap()
        return len([first, critic, through_a_helper, DDP(nn.Linear(1, 1)), DDP(nn.Linear(1, 1))])

    wraps = of_kind(ddpviz.run(wrap_five, device="cpu"), kinds.Wrap)
    labels = ["Linear", "critic", "through_a_helper", f"Linear (line {wraps[3].where.line})", "Linear #2"]
    assert [wrap.module for wrap in wraps] == labels


@pytest.mark.parametrize("limited", [lambda limit: Recorder(list, limit), step_limit])
@pytest.mark.parametrize("fused", [True, False])
def test_a_step_that_the_scaler_skips_does_not_count_towards_the_limit(limited, fused):
    weight, scaler, scales = (
        nn.Parameter(torch.ones(1)),
        torch.amp.GradScaler("cpu"),
        [math.inf] * 3 + [1] * 5,
    )
    with pytest.raises(StepLimit), limited(2):
        optimizer = torch.optim.Adam([weight], fused=fused)
        while scales:
            optimizer.zero_grad()
            scaler.scale(weight * scales.pop(0)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert len(scales) == 3


def test_a_moved_private_name_gives_one_clear_message(monkeypatch):
    monkeypatch.delattr(DDP, "_run_ddp_forward")
    with pytest.raises(ddpviz.UnsupportedTorch, match=r"(?s)_run_ddp_forward.*ddpviz snippet"):
        support.require_supported_torch.__wrapped__()


def test_an_old_torch_is_pointed_to_the_snippet(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "1.13.1")
    with pytest.raises(ddpviz.UnsupportedTorch, match=r"(?s)2\.4 or later.*ddpviz snippet"):
        support.require_supported_torch.__wrapped__()


def test_the_probe_agrees_with_a_real_run():
    run = ddpviz.run(two_forwards, record=False, device="cpu")
    assert run.outcome == {"bump": "error", "preserve": "ok"}[ddpviz.installed_buffer_sync()]


@pytest.mark.gpu
@pytest.mark.parametrize(("buffer_sync", "severity"), [("bump", "error"), ("preserve", "note")])
def test_recording_on_cuda(buffer_sync, severity):
    watched, alone = (
        ddpviz.run(two_forwards, buffer_sync=buffer_sync, device="cuda", record=record)
        for record in (True, False)
    )
    assert (watched.error, watched.results) == (alone.error, alone.results)
    assert [(each.cause, each.severity) for each in watched.findings] == [("buffer-broadcast", severity)]
