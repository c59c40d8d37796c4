"""Advice counts as true once it has been followed: the step runs, the ranks agree, and every layer learns."""

import pytest
import torch
from diagnose.faulty_steps import FAULTS
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ddpviz
from ddpviz.trace.fixes import FIXES

NOTES = ("same-draws", "gather-cuts-gradient")
# tests/comparison/test_one_device.py follows these, as only that measurement offers them.
OF_ONE_DEVICE = {
    *("scale-sum", "take-mean", "global-count", "gather-for-loss", "drop-division", "average-once"),
    *("clip-after-average", "share-statistics", "per-example-layer", "share-batch-norm"),
}


def train(rank, step, fix):
    torch.manual_seed(rank)
    learned = set()

    def note_gradients(optimizer, *_):
        weights = (each for group in optimizer.param_groups for each in group["params"])
        learned.update(id(each) for each in weights if each.grad is not None and each.grad.any())

    register_optimizer_step_pre_hook(note_gradients)
    named = [each for model in step(fix) for each in model.named_parameters() if each[1].requires_grad]
    return [each.tolist() for _, each in named], [name for name, each in named if id(each) not in learned]


@pytest.mark.parametrize("name", FAULTS)
def test_each_fix_on_offer_works(name):
    step, cause, fixes, unless = FAULTS[name]
    options = {"buffer_sync": "bump", "device": "cpu"}
    faulty = ddpviz.run(train, step, None, timeout=4 if cause == "collective-mismatch" else 60, **options)
    if name == "cast_under_no_grad" and faulty.outcome == "ok":
        pytest.skip("this torch no longer keeps the casts that it made under no_grad")
    offered = [(each.cause, [fix.id for fix in each.remedies]) for each in faulty.findings]
    assert offered == [(cause, [*fixes, unless] if unless else fixes)]
    assert not unless or faulty.findings[0].remedies[-1].advice.startswith("Only if")
    if cause not in NOTES:
        with pytest.raises(AssertionError, match=cause):
            faulty.assert_healthy()

    for fix in fixes:
        fixed = ddpviz.run(train, step, fix, **options)
        fixed.assert_healthy()
        assert cause not in NOTES or fixed.findings == []
        (weights, untrained), (other_weights, _) = fixed.results
        assert (fix, untrained, weights) == (fix, [], other_weights)


def test_no_advice_goes_unfollowed():
    followed = {fix for _, _, fixes, _ in FAULTS.values() for fix in fixes}
    assert {fix.id for fix in FIXES.values() if fix.advice} == followed | OF_ONE_DEVICE
