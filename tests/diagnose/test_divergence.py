"""Whether the ranks diverge is measured, however long the run, and a report says what it covered."""

import contextlib
import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz
from ddpviz.api.explain import Series, describe_program, run_in_series
from ddpviz.api.report import as_json, as_text, exit_status
from ddpviz.internals.tensors import fingerprint
from ddpviz.trace import weights
from ddpviz.trace.events import TensorId
from ddpviz.trace.messages import is_inplace_error


def loop(rank, count, before_step=lambda *_: None, optimizer=None, **flags):
    torch.manual_seed(rank)
    model = DDP(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), **flags)
    optimizer = (optimizer or (lambda each: torch.optim.SGD(each, lr=0.01, momentum=0.9)))(model.parameters())
    for step in range(1, count + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().sum().backward()
        before_step(model, step)
        optimizer.step()
    return model


def nudge(model, step):
    if step == 38 and dist.get_rank() == 1:
        model.module[2].bias.data += 0.1


def code_of(run, finding):
    return run.trace.sources[finding.file].split("\n")[finding.line - 1].strip()


def test_the_first_step_the_parameter_and_the_line_are_named_long_after():
    run = ddpviz.run(lambda rank: loop(rank, 90, nudge) and None, device="cpu")
    (finding,) = run.findings
    assert (finding.cause, finding.tensors) == ("ranks-diverge", ["2.bias"])
    assert code_of(run, finding) == "model.module[2].bias.data += 0.1"
    assert [frame.function for frame in finding.stack][-2:] == ["loop", "nudge"]
    assert "after step 37" in finding.explanation


def test_it_is_measured_in_traces_from_watch_and_adds_no_collective(tmp_path):
    def job(rank, folder):
        with ddpviz.watch(folder) if folder else torch.enable_grad():
            loop(rank, 45, nudge)
        return dist.group.WORLD._get_sequence_number_for_group()

    watched, alone = (ddpviz.run(job, folder, record=False, device="cpu") for folder in (tmp_path, None))
    assert watched.results == alone.results
    assert [(each.cause, each.tensor) for each in ddpviz.load(tmp_path).findings] == [
        ("ranks-diverge", "2.bias")
    ]


def test_two_independent_faults_are_both_reported():
    def job(rank):
        model = loop(rank, 60, nudge)
        model(torch.randn(4, 3)).exp().add_(1).sum().backward()

    assert [each.cause for each in ddpviz.run(job, device="cpu").findings] == [
        "user-inplace",
        "ranks-diverge",
    ]


def test_weights_that_are_initialised_after_wrapping_are_traced_to_that_line():
    def job(rank):
        model = DDP(nn.Linear(3, 3))
        nn.init.normal_(model.module.weight)
        model(torch.randn(4, 3)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    run = ddpviz.run(job, device="cpu")
    assert [code_of(run, each) for each in run.findings] == ["nn.init.normal_(model.module.weight)"]


def post_local_sgd(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = DDP(nn.Linear(3, 3))
    model.register_comm_hook(
        hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), hook.post_localSGD_hook
    )
    averager = PeriodicModelAverager(period=30, warmup_steps=2)
    optimizer = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), averager)
    for _ in range(58):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()


def joined_with_momentum(rank):
    model = DDP(nn.Linear(3, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        with model.join():
            for _ in range(2 + 3 * rank):
                optimizer.zero_grad()
                model(torch.randn(4, 3)).square().sum().backward()
                optimizer.step()


def sharpness_aware(rank):
    model = DDP(nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        x = torch.randn(4, 3)
        with model.no_sync():
            model(x).square().sum().backward()
        nudges = [0.05 * each.grad / each.grad.norm() for each in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), nudges)
        optimizer.zero_grad()
        model(x).square().sum().backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), nudges)
        optimizer.step()
        optimizer.zero_grad()


def inner_steps_put_back(rank):
    model = DDP(nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        start = copy.deepcopy(model.state_dict())
        for net in (model.module, model):
            model.load_state_dict(start)
            optimizer.zero_grad()
            net(torch.randn(4, 3)).square().sum().backward()
            optimizer.step()


def best_weights_on_rank_0(rank):
    model = loop(rank, 3)
    if rank == 0:
        model.module.load_state_dict({name: 0 * value for name, value in model.module.state_dict().items()})


def sharded_classes(rank):
    model, centres = DDP(nn.Linear(3, 3)), nn.Parameter(torch.randn(3, 3))
    optimizer = torch.optim.SGD([*model.parameters(), centres], lr=0.1)
    own = model(torch.randn(4, 3))
    parts = torch.distributed.nn.functional.all_gather(own)
    (torch.cat(parts) @ centres).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "job",
    [
        post_local_sgd,
        joined_with_momentum,
        sharpness_aware,
        inner_steps_put_back,
        best_weights_on_rank_0,
        sharded_classes,
    ],
)
def test_ranks_that_differ_on_purpose_raise_no_alarm(job):
    assert ddpviz.run(job, device="cpu").findings == []


def test_a_fingerprint_sees_an_update_that_sums_to_nothing():
    weight = torch.randn(64, 2039)
    moved = weight.clone()
    moved[0] += 0.01
    moved[1] -= 0.01
    assert fingerprint(weight)[0] != fingerprint(moved)[0]
    assert torch.equal(fingerprint(weight), fingerprint(weight.clone()))


def test_a_history_is_bounded_and_keeps_its_first_and_last_steps():
    history = weights.History(0, "SGD", [weights.Parameter(TensorId("w", "parameter"), 4, "wrapped")] * 200)
    for step in range(1, 5002):
        history.add(weights.Reading(0, step, "step", [], []))
    kept = [each.steps for each in history.readings]
    assert history.steps == 5001 and kept[:20] == list(range(1, 21)) and kept[-1] == 5001
    assert 200 < len(kept) < 500


GAN = """
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
maker, critic = DDP(nn.Linear(2, 2)), DDP(nn.Linear(2, 1))
optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (maker, critic)]
for step in range(10**6):
    critic(torch.randn(3, 2)).sum().backward()
    optimizers[1].step()
    if step % {every} == {every} - 1:
        maker(torch.randn(3, 2)).exp().{op}(1).sum().backward()
        optimizers[0].step()
"""


@pytest.mark.parametrize(
    ("every", "op", "steps", "causes"),
    [
        (1, "add_", None, ["user-inplace"]),
        (1, "add", [1, 1], []),
        (5, "add", [5, 1], []),
        (10**5, "add", [21], []),
    ],
)
def test_max_steps_gives_every_optimizer_its_steps(every, op, steps, causes, tmp_path):
    script = tmp_path / "gan.py"
    script.write_text(GAN.format(every=every, op=op))
    run = ddpviz.explain(script, max_steps=1)
    assert [finding.cause for finding in run.findings] == causes
    if steps:
        assert [count for _, count in run.diagnosis.checked.optimizers] == steps
        assert json.loads(as_json(run))["checked"]["steps"] == steps[0]
        assert any("optimizer" in limit for limit in run.limits) == (len(steps) == 1)


def test_max_steps_counts_updates_by_hand(tmp_path):
    script = tmp_path / "by_hand.py"
    loop = "while True:\n    maker(torch.randn(2)).sum().backward()\n    maker.module.bias.data -= 0.1"
    script.write_text(GAN.partition("optimizers =")[0] + loop)
    assert ddpviz.explain(script, max_steps=2).diagnosis.checked.steps == 2


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (lambda rank: None, "No model ran"),
        (lambda rank: nn.Linear(1, 1)(torch.ones(1)).backward(), "ran without a wrapper"),
        (lambda rank: DDP(nn.Linear(1, 1)) and None, "the wrapper was never called"),
    ],
)
def test_a_run_that_never_reached_ddp_vouches_for_nothing(job, reason):
    run = ddpviz.run(job, device="cpu")
    assert "Nothing was checked" in as_text(run) and reason in as_text(run)
    assert "Nothing was found" not in as_text(run)
    assert (exit_status(run), json.loads(as_json(run))["saw_ddp"]) == (2, False)
    with pytest.raises(AssertionError, match=reason):
        run.assert_healthy()


def test_a_clean_report_names_what_it_covered():
    run = ddpviz.run(lambda rank: loop(rank, 30) and None, device="cpu")
    run.assert_healthy()
    assert json.loads(as_json(run))["checked"] == {"models": ["Sequential"], "steps": 30, "ranks": [0, 1]}
    assert "after 30 optimizer steps, with Sequential under DDP on ranks 0 and 1" in as_text(run)
    assert "4 parameters stayed equal" in as_text(run) and exit_status(run) == 0


def test_an_error_that_the_user_caught_is_not_healthy():
    def job(rank):
        with contextlib.suppress(RuntimeError):
            loop(rank, 1)(torch.randn(4, 3)).exp().add_(1).sum().backward()

    run = ddpviz.run(job, device="cpu")
    assert (run.outcome, exit_status(run)) == ("ok", 1)
    with pytest.raises(AssertionError, match="user-inplace"):
        run.assert_healthy()


def test_two_calls_through_one_helper_are_told_apart():
    def job(rank):
        model = DDP(nn.BatchNorm1d(2))

        def embed():
            return model(torch.randn(3, 2))

        left = embed()
        right = embed()
        (left * right).sum().backward()

    run = ddpviz.run(job, buffer_sync="bump", device="cpu")
    (finding,) = run.findings
    assert code_of(run, finding.stack[-2]) == "right = embed()"
    assert finding.explanation.index("left = embed()") < finding.explanation.index("right = embed()")


def test_a_run_that_is_not_recorded_gives_every_optimizer_its_steps_too(tmp_path):
    script = tmp_path / "gan.py"
    script.write_text(GAN.format(every=1, op="add_"))
    program = describe_program(script, max_steps=1)
    with Series(program) as series:
        run = run_in_series(program, series, record=False)
    assert is_inplace_error(run.error)
