"""Cases as learners write them, on which a careless measurement would give the wrong verdict."""

import itertools
import random
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ddpviz
from ddpviz.comparison.layers import with_group_norm
from ddpviz.comparison.sketches import distance
from ddpviz.course.loops import applicability, dry_run

USUAL = {"original": "fails", "sync-off": "exact", "no-sync": "exact", "bypass-wrapper": "wrong"}


def plain():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5))


def batch(rank, step):
    return torch.randn(2, 6, 5) * (1 + 3 * rank)


def pair(net, batch):
    return (net(batch[0]) - net(batch[1])).square().mean()


def compared(fixes=USUAL, **parts):
    case = ddpviz.Case(**{"model": plain, "batch": batch, "loss": pair} | parts)
    return ddpviz.compare(case, "bump", fixes=fixes, device="cpu")


def verdicts(table):
    return {row.fix: row.verdict for row in table}


def test_the_same_batch_on_every_rank_does_not_hide_a_missing_average():
    fixed = torch.randn(2, 6, 5)
    table = compared(batch=lambda rank, step: fixed)
    assert verdicts(table) == USUAL
    assert "Every rank computes the same gradient" in table.setup


def unseeded_model():
    net = plain()
    net[3].weight.data *= random.Random().random()
    return net


def test_a_batch_and_a_model_are_drawn_once():
    counter, my_net = itertools.count(1), plain()

    def next_of_a_loader(rank, step):
        return batch(rank, step) * next(counter) + random.Random().random()

    expected = {"group-norm": "changes-training"} | USUAL
    for model in (lambda: my_net, unseeded_model):
        assert verdicts(compared(expected, model=model, batch=next_of_a_loader)) == expected


def test_what_cannot_be_repeated_is_refused():
    my_net = plain()
    with pytest.raises(ValueError, match="does not repeat itself"):
        compared(loss=lambda net, batch: pair(net, batch) * random.Random().random())
    with pytest.raises(ValueError, match="loss uses the original too"):
        compared(model=lambda: my_net, loss=lambda net, batch: pair(net, batch) + my_net[0].weight.norm())
    with pytest.raises(ValueError, match="zero at every step"):
        compared(loss=lambda net, batch: 0 * pair(net, batch))


def test_a_nan_is_infinitely_far():
    ones, with_nan = torch.ones(2), torch.tensor([nan, 1])
    assert distance(with_nan, ones) == distance(ones, with_nan) == distance(with_nan, with_nan) == inf

    def loss(net, batch):
        return pair(net, batch) * (nan if isinstance(net.module[1], nn.GroupNorm) else 1)

    assert compared(["group-norm"], loss=loss)["group-norm"].verdict == "wrong"


@pytest.mark.parametrize(
    ("module", "name"), [(applicability, "_gradient"), (dry_run, "refilled"), (dry_run.DryRun, "constant")]
)
def test_our_own_exception_is_no_verdict(module, name):
    def model():
        setattr(module, name, None)  # in the ranks only
        return plain()

    def loss(net, batch):
        return net(batch[0]).square().mean() + net(batch[1]).square().mean()

    with pytest.raises(RuntimeError, match="ddpviz itself failed"):
        compared(["concatenate", "backward-each"], model=model, loss=loss)


def test_a_shared_batchnorm_is_replaced_everywhere_by_one_layer():
    norm = nn.BatchNorm1d(8)
    net = with_group_norm(nn.Sequential(norm, norm, nn.Sequential(norm)))
    assert isinstance(net[0], nn.GroupNorm)
    assert net[0] is net[1] is net[2][0]
    assert net[0].weight is norm.weight


def test_no_sync_leaves_the_averaging_on_when_the_last_forward_records_no_gradients():
    def teacher_last(net, batch):
        first, second = net(batch[0]), net(batch[1])
        with torch.no_grad():
            target = net(batch[0] + batch[1])
        return F.mse_loss(first, target) + F.mse_loss(second, target)

    table = compared(loss=teacher_last)
    assert verdicts(table) == USUAL
    assert "return model.module(" in table["no-sync"].code


def test_the_distance_from_one_device_is_that_of_a_plain_run_on_the_joined_batch():
    data = torch.randn(2, 2, 6, 5, dtype=torch.float64), torch.randn(2, 6, dtype=torch.float64)
    net = plain().double()

    def loss(net, batch):
        """Each example is contrasted with the others, so that not even SyncBatchNorm matches one device."""
        views, weights = batch
        scores = net(views[0]) @ net(views[1]).T
        return (weights * F.cross_entropy(scores, torch.arange(len(scores)), reduction="none")).mean()

    def gradient(batch):
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss(net, batch), net.parameters())])

    batches = list(zip(*data, strict=True))
    whole = gradient((torch.cat(list(data[0]), dim=1), data[1].flatten()))
    expected = ((gradient(batches[0]) + gradient(batches[1])) / 2 - whole).norm() / whole.norm()
    table = compared(["sync-off"], model=lambda: net, batch=lambda rank, step: batches[rank], loss=loss)
    assert table["sync-off"].verdict == "exact"
    assert table["sync-off"].one_device_distance == pytest.approx(float(expected), rel=1e-6)


def test_dropout_masks_do_not_count_as_distance_from_one_device():
    table = compared(["sync-off", "sync-batchnorm"], model=lambda: nn.Sequential(plain(), nn.Dropout()))
    assert table["sync-batchnorm"].one_device_distance < 1e-9 < table["sync-off"].one_device_distance


def test_batches_that_cannot_be_joined_get_no_distance_from_one_device():
    table = compared(["sync-off"], loss=lambda net, batch: net(batch[0][:2]).square().mean())
    assert table["sync-off"].one_device_distance is None and "could not be joined" in table.setup


def test_a_fix_that_departs_only_in_a_later_step_is_not_exact():
    def late(net, batch):
        views, step = batch
        is_changed = step == 2 and not net.module[1].track_running_stats
        return pair(net, views) * (2 if is_changed else 1)

    table = compared(["no-running-stats"], batch=lambda rank, step: (batch(rank, step), step), loss=late)
    assert table["no-running-stats"].verdict == "changes-training"
    assert table["no-running-stats"].distance == pytest.approx(1)


def test_a_loss_that_calls_backward_is_told_so_and_an_error_shows_the_learners_line():
    def calls_backward(net, batch):
        (value := pair(net, batch)).backward()
        return value

    with pytest.raises(ValueError, match=r"calls backward\(\)"):
        compared(loss=calls_backward)
    with pytest.raises(ValueError, match="ZeroDivisionError") as raised:
        compared(loss=lambda net, batch: 1 / 0)
    assert (
        "compared(loss=lambda net, batch: 1 / 0)" in str(raised.value)
        and len(str(raised.value).splitlines()) == 4
    )
