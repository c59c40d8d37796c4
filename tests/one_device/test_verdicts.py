"""Each kind of loop gets its true verdict, and each piece of advice, once followed, gets `same`."""

import linecache
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from one_device import loops
from one_device.loops import contrastive, drawn, language_model, mlp, sentences, train
from torch import nn
from torch.utils.data import DataLoader

import ddpviz


def check(world_size=2, **parts):
    return ddpviz.one_device(partial(train, **parts), world_size=world_size, device="cpu")


def in_turn():
    return 4 // dist.get_world_size()


TOKENS = {"net": language_model, "batches": sentences}
DROPOUT = {"net": lambda: mlp(nn.Dropout(0.3))}
HEALTHY = {
    "three ranks": {"world_size": 3},
    "dropout, workers and clipping": {
        **DROPOUT,
        "batches": partial(loops.rows, num_workers=1),
        "after_backward": loops.clip,
    },
    "dropout in padded attention": {
        **TOKENS,
        "net": lambda: language_model(loops.Attention()),
        "loss": loops.global_token_mean,
    },
    "dropout in a checkpoint": {**DROPOUT, "loss": loops.checkpointed},
    "noise from torch and NumPy": {"loss": loops.noisy},
    "draws for one example at a time": {
        "loss": loops.cropped_by_example(loops.mean),
        "accumulates": lambda: 2,
    },
    "autocast": {"loss": loops.in_autocast(loops.mean)},
    "bfloat16 weights": {
        "net": lambda: mlp().bfloat16(),
        "loss": lambda model, x, y: (model(x.bfloat16()) - y.bfloat16()).square().mean(),
    },
    "accumulation": {"accumulates": lambda: 2},
    "accumulation by the world size": {**DROPOUT, "accumulates": in_turn},
    "the same, with BatchNorm and no loader": {
        "net": lambda: mlp(nn.BatchNorm1d(8)),
        "accumulates": in_turn,
        "batches": loops.prefetched,
    },
    "indices from torch": {"batches": drawn(lambda: torch.randint(100, (4,)))},
    "indices from a NumPy generator": {
        "batches": drawn(lambda: np.random.default_rng().integers(100, size=4))
    },
    "indices from Python": {"batches": drawn(lambda: random.sample(range(100), 4))},
    "a split by rank": {"batches": loops.split},
    "a dataset of whole batches": {"batches": lambda: DataLoader(loops.WholeBatches(), batch_size=None)},
    "a loader in a thread": {**DROPOUT, "batches": loops.in_a_thread},
    "short epochs": {"batches": loops.short_epochs},
    "a gather that is made up for": {"loss": loops.gathered_and_scaled},
    "a division that a hook makes up for": {
        "loss": loops.divided_by_world,
        "wrap": loops.with_hook(divides=False),
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_is_the_same(name):
    result = check(**HEALTHY[name])
    assert (result.verdict, result.findings) == ("same", []), str(result)
    assert result.distance < 1e-4 and result.scale == pytest.approx(1, abs=1e-4)
    assert not any("Dropout was off" in note for note in result.notes)


# Each fault, with its cause, a part of its line, its scale if the direction stays, and the loop after each fix.
FAULTS = {
    "a sum": (
        {"loss": loops.summed},
        "loss-not-a-mean",
        '"sum"',
        0.5,
        {"scale-sum": {"loss": loops.summed_and_scaled}, "take-mean": {"loss": loops.mean}},
    ),
    "a sum on three ranks": ({"loss": loops.summed, "world_size": 3}, "loss-not-a-mean", '"sum"', 1 / 3, {}),
    "a sum that clipping hides": (
        {"loss": loops.summed, "after_backward": loops.clip},
        "loss-not-a-mean",
        '"sum"',
        0.5,
        {},
    ),
    "a sum under autocast": ({"loss": loops.in_autocast(loops.summed)}, "loss-not-a-mean", '"sum"', 0.5, {}),
    "a sum of a split": ({"loss": loops.summed, "batches": loops.split}, "loss-not-a-mean", '"sum"', 0.5, {}),
    "a sum of two views, with dropout": (
        {**DROPOUT, "loss": loops.two_views(loops.summed)},
        "loss-not-a-mean",
        '"sum"',
        0.5,
        {},
    ),
    "a second division": (
        {"loss": loops.divided_by_world},
        "loss-not-a-mean",
        ".backward()",
        0.5,
        {"drop-division": {"loss": loops.mean}},
    ),
    "a mean over tokens": (
        {**TOKENS, "loss": loops.token_mean},
        "loss-not-a-mean",
        "ignore_index",
        None,
        {"global-count": {"loss": loops.global_token_mean}},
    ),
    "the same, inside the model": (
        {**TOKENS, "net": loops.ReturnsItsLoss, "loss": lambda model, x, y: model(tokens=x, targets=y)},
        "loss-not-a-mean",
        "ignore_index",
        None,
        {},
    ),
    "negatives of one rank": (
        {"loss": contrastive(lambda part: part)},
        "loss-not-a-mean",
        "cross_entropy",
        None,
        {"gather-for-loss": {"loss": contrastive(loops.gathered)}},
    ),
    "a gather": (
        {"loss": contrastive(loops.with_own_slot)},
        "gather-cuts-gradient",
        "dist.all_gather",
        0.5,
        {
            "collective-with-backward": {"loss": contrastive(loops.gathered)},
            "sum-in-backward": {"loss": contrastive(loops.SumsInBackward.apply)},
        },
    ),
    "a layer over the batch": (
        {"net": lambda: mlp(loops.Standardise())},
        "forward-mixes-samples",
        "x.mean(0)",
        None,
        {
            "share-statistics": {"net": lambda: mlp(loops.StandardiseOverRanks())},
            "per-example-layer": {"net": lambda: mlp(nn.LayerNorm(8))},
        },
    ),
    "the same, after dropout": (
        {"net": lambda: mlp(nn.Dropout(0.3), loops.Standardise())},
        "forward-mixes-samples",
        "x.mean(0)",
        None,
        {},
    ),
    "inputs that are centred": (
        {"loss": loops.standardised_first},
        "forward-mixes-samples",
        "x.mean(0)",
        None,
        {},
    ),
    "a hook that sums": (
        {"wrap": loops.with_hook(divides=False)},
        "reduction-differs",
        "register_comm_hook",
        2,
        {"average-once": {"wrap": loops.with_hook(divides=True)}},
    ),
    "clipping on each rank": (
        {"wrap": loops.unwrapped, "after_backward": lambda model: (loops.clip(model), loops.average(model))},
        "reduction-differs",
        ".backward()",
        None,
        {"clip-after-average": {"after_backward": lambda model: (loops.average(model), loops.clip(model))}},
    ),
}


def ids_of(finding):
    return [fix.id for fix in finding.remedies]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_its_fixes_work(name):
    parts, cause, code, scale, fixes = FAULTS[name]
    result = check(**parts)
    assert (result.verdict, [each.cause for each in result.findings]) == ("differs", [cause]), str(result)
    (finding,) = result.findings
    assert code in linecache.getline(finding.file, finding.line)
    assert ("the same direction" in result.reason) == bool(scale)
    if scale:
        assert (result.scale, result.distance) == pytest.approx((scale, abs(1 - scale)), rel=1e-3)
    assert ids_of(finding)[: len(fixes)] == list(fixes)
    for change in fixes.values():
        mended = check(**parts | change)
        assert (mended.verdict, mended.findings) == ("same", []), str(mended)


def test_batch_norm_alone_is_told_apart_and_sync_batch_norm_ends_it():
    result = check(net=lambda: mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)))
    (note,) = result.findings
    assert (result.verdict, note.cause, note.severity) == (
        "same-except-batch-norm",
        "per-rank-batch-norm",
        "note",
    )
    assert result.distance > 0.05 and ids_of(note) == ["share-batch-norm"]
    assert (
        check(net=lambda: nn.SyncBatchNorm.convert_sync_batchnorm(mlp(nn.BatchNorm1d(8)))).verdict == "same"
    )


def test_each_of_two_optimizers_is_compared():
    healthy, summed = (
        ddpviz.one_device(loops.adversarial, how, device="cpu") for how in (torch.mean, torch.sum)
    )
    assert healthy.verdict == "same" and "each of 2 optimizers" in healthy.reason
    assert (summed.verdict, summed.scale) == ("differs", pytest.approx(0.5))


def test_gradients_that_are_never_averaged_lead_to_the_recorded_finding():
    result = check(loss=lambda model, x, y: loops.mean(model.module, x, y))
    assert [each.cause for each in result.findings] == ["reduction-differs", "unsynced-gradients"]


def test_batch_norm_does_not_hide_a_second_cause():
    result = check(net=lambda: mlp(nn.BatchNorm1d(8)), loss=loops.summed)
    assert [each.cause for each in result.findings] == ["loss-not-a-mean", "per-rank-batch-norm"]
    assert (result.verdict, result.scale) == ("differs", pytest.approx(0.5, rel=1e-3))


def test_masks_that_go_to_other_examples_are_not_taken_for_a_fault():
    result = check(**DROPOUT, loss=loops.two_views(loops.mean))
    assert result.verdict == "same" and any("Dropout was off" in note for note in result.notes)


def test_a_gradient_that_one_rank_cuts_too_is_still_reported():
    def without_own_slot(part):
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, part)
        return torch.cat(parts)

    def loss(model, x, y):
        outputs = model(x)
        return (outputs @ without_own_slot(outputs).T).square().mean()

    result = check(loss=loss)
    assert (result.verdict, [each.cause for each in result.findings]) == ("same", ["gather-cuts-gradient"])
    assert "but see what was found" in str(result)


UNCHECKED = {
    "examples that only a rank has": ({"batches": loops.by_rank}, "did not get the ranks' examples"),
    "targets that only a rank has": (
        {"batches": lambda: [(torch.ones(4, 6), torch.full((4, 6), dist.get_rank() + 1.0))] * 3},
        "did not get the ranks' examples",
    ),
    "padding on the left": (
        {**TOKENS, "batches": partial(sentences, "left"), "loss": loops.token_mean},
        "padding on the left",
    ),
    "mixup": ({"loss": loops.mixup}, "Each rank draws its own random numbers at loops.py"),
    "a batch size that is written in": (
        {"loss": lambda model, x, y: loops.mean(model, x.view(4, 6), y)},
        "fails on one device",
    ),
    "no seed": ({"loss": loops.with_an_unseeded_target}, "Two runs on one device differ"),
    "no gradient": ({"loss": lambda model, x, y: loops.mean(model, x, y) * 0}, "zero"),
    "a failure of its own": ({"loss": lambda model, x, y: 1 / 0}, "ZeroDivisionError"),
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_what_cannot_be_lined_up_gets_no_verdict(name):
    parts, reason = UNCHECKED[name]
    answer = check(**parts).as_json()
    assert (answer["verdict"], answer["distance"]) == ("not-checked", None)
    assert reason in answer["reason"]


class SlowOnOneDevice(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        if dist.get_world_size() == 1:  # inside one of torch's functions, as a slow kernel is
            torch.zeros(1).apply_(lambda value: time.sleep(self.seconds) or value)
        return x


def with_slow_layers(count, seconds):
    def net():
        return mlp(nn.Sequential(*(SlowOnOneDevice(seconds) for _ in range(count))))

    return ddpviz.one_device(partial(train, net=net), device="cpu", timeout=3, max_steps=1)


def test_a_forward_that_outlasts_the_timeout_is_no_hang():
    result = with_slow_layers(25, 0.2)
    assert result.verdict == "same", str(result)


def test_a_layer_that_is_stuck_is_shown_at_the_users_line():
    result = with_slow_layers(1, 600)
    assert result.verdict == "not-checked" and "time.sleep(self.seconds" in str(result)
    assert "in_process.py" not in str(result) and "steps.py" not in str(result)
