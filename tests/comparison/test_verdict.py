"""The one judge, on trials made in this process."""

import pytest
import torch
from torch import nn

from ddpviz.comparison import trial
from ddpviz.comparison.apply import rounding_anew
from ddpviz.comparison.sketches import GRADIENT_WIDTH, Sketches
from ddpviz.comparison.trial import Store, TooLarge, Trial, UpdateRecorder
from ddpviz.comparison.verdict import Reference, difference, gradient_difference, noise_between


def trained(follows=None, store=None, head_weight=1e-9, one_by_one=False, momentum=0.1, rate=1e-3, nudge=0):
    torch.manual_seed(0)
    # Neither the first bias nor anything of the first BatchNorm but its weight gets a gradient, but for rounding.
    body = nn.Sequential(
        nn.Linear(4, 1), nn.BatchNorm1d(1), nn.Linear(1, 8), nn.BatchNorm1d(8, momentum=momentum)
    )
    net = nn.ModuleDict({"body": body, "head": nn.Linear(8, 1)})
    optimizer = torch.optim.Adam(net.parameters(), lr=rate)
    recorder = UpdateRecorder(lambda: {"": net}, follows, store)
    with recorder.installed():
        for x in torch.randn(3, 16, 4):
            optimizer.zero_grad()
            hidden = body(x)
            terms = [(hidden - x[:, :1]).square().mean(), hidden.sin().mean()]
            terms.append(head_weight * net.head(hidden).square().mean())
            for term in terms if one_by_one else [sum(terms)]:
                term.backward(retain_graph=True)
            optimizer.step()
            body[2].bias.data += nudge  # which the BatchNorm after it takes out again
    return [recorder.updates]


@pytest.fixture
def reference(tmp_path):
    first = Trial(trained(store=(store := Store(str(tmp_path), steps=3))), store)
    with rounding_anew():
        return Reference(first, noise_between(trained(first), first))


def test_sums_in_another_order_are_the_same_even_where_the_gradient_is_only_rounding(reference):
    found = difference(trained(reference.trial, one_by_one=True), reference, keeps_buffers=True)
    assert not found and 0 < found.distance < 1e-5


def test_a_tiny_head_is_not_hidden_by_the_body(reference):
    found = difference(trained(reference.trial, head_weight=1.5e-9), reference)
    assert {name for name, _ in found.changed} == {"head.weight", "head.bias"}
    assert found.distance == pytest.approx(0.5, rel=1e-3)
    assert difference(trained(reference.trial, head_weight=0), reference).lost == ["head.weight", "head.bias"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"rate": 0}, "Adam's lr is 0 in step 1, and was 0.001"),
        ({"nudge": 0.002}, "step 2 begins with other values in body.2.bias"),
        ({"momentum": 0}, "rank 0's body.3.running_mean and body.3.running_var differ"),
    ],
)
def test_the_same_gradient_is_not_enough(reference, edit, words):
    found = difference(trained(reference.trial, **edit), reference, keeps_buffers=True)
    assert not found.in_gradients and words in found.others[0]


def test_parameters_are_matched_when_an_edit_renames_or_reorders_them():
    one, two = torch.ones(2), torch.ones(3)
    before = {"a.weight": one, "b.weight": two}
    assert not gradient_difference({"net.b.weight": two, "net.a.weight": one}, before)
    found = gradient_difference({"x": 0 * one, "y": two / 2}, before)
    assert (found.lost, found.changed) == (["a.weight"], [("b.weight", 0.5)])


@pytest.mark.parametrize("size", [GRADIENT_WIDTH + 1, 70_000, 1_000_000])
def test_a_large_tensors_distance_is_close_and_every_value_counts(size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    last_changed = torch.cat([values[:-1], values[-1:] + 3])
    for other in (values + 0.3, values.roll(1), last_changed):
        ours, theirs = (Sketches.of({"w": each}, GRADIENT_WIDTH) for each in (other, values))
        assert ours.distance_from(theirs) == pytest.approx(
            float((other - values).norm() / values.norm()), rel=0.1
        )


def test_too_many_gradients_are_refused_before_any_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "MAX_BYTES", 1000)
    with pytest.raises(TooLarge):
        trained(store=Store(str(tmp_path), steps=100))
    assert not any(tmp_path.iterdir())
