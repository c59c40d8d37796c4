means = [each for state in alone.states for each in state.variables if each.name == "mean"]
assert alone.error is None
assert {each.version for each in means} == {1}
assert len({tuple(each.values) for each in means}) == 3
assert any(kept.name == "mean" for kept in alone.states[-1].kept)
assert is_unharmed == {"train": True, "eval": False}

assert (one_rank.outcome, eval_mode.outcome) == ("error", "error")
assert {
    change.changed for rank in (0, 1) for sync in events(eval_mode, "Sync", rank) for change in sync.changes
} == {False}
assert {name: [each.tensor for each in result.findings] for name, result in tried.items()} == {
    "Scale": ["1.constant"],
    "Shift": [],
    "Positions": ["1.position_ids"],
    "Mask": ["1.mask"],
    "LayerNorm": [],
    "GroupNorm": [],
}
assert [name for name, result in tried.items() if result.outcome == "ok"] == [
    "Shift",
    "LayerNorm",
    "GroupNorm",
]
assert versions_in(counted.error) == (5, 4)
assert versions_in(run(lambda: nn.BatchNorm1d(3)).error) == (4, 3)


def copied(rank, count):
    model = DDP(nn.BatchNorm1d(3).double())
    sum(model(torch.randn(8, 3).double()) for _ in range(count)).sum().backward()
    return model.module.running_mean._version


for count, numbers in {2: (3, 2), 6: (7, 6)}.items():
    assert versions_in(ddpviz.run(copied, count, buffer_sync="bump", device="cpu").error) == numbers
assert ddpviz.run(copied, 6, buffer_sync="preserve", device="cpu").results == [1, 1]

assert_refused("write-the-message", after_one_good_step, 6, 5, saying="too high")
assert_refused("write-the-message", after_one_good_step, 5, 3, saying="latest forward")


def scaling_by(factor):
    class Layer(SafeScale):
        def forward(self, x):
            return x * factor(self.scale)

    return Layer


assert_refused("make-a-layer-safe", scaling_by(lambda scale: scale.data), saying="only hides")
assert_refused("make-a-layer-safe", scaling_by(lambda scale: scale.detach()), saying="in-place error")
assert_refused("make-a-layer-safe", scaling_by(lambda scale: 2), saying="whatever `scale` holds")
assert_accepted("make-a-layer-safe", scaling_by(lambda scale: scale + 0))
