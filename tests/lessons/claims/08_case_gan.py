assert "[256]]" in failed.error and versions_in(failed.error) == (3, 2)
assert culprit_line(failed) == "fake_loss = bce(discriminator(fake.detach()), 0)"
assert [(each.module, each.tensor) for each in failed.findings] == [("Discriminator", "6.running_mean")]
assert {each.tensor.module == sync.module for sync in events(failed, "Sync") for each in sync.changes} == {
    True
}
assert list(removals.values()) == ["ok"] * 3
assert by_world_size[1].error == failed.error and by_world_size[2].outcome == "ok"
assert [each for each in events(by_world_size[2], "Save") if each.tensor.role == "buffer"] == []

assert [row.verdict for row in table] == ["exact", "exact", "changes-training", "changes-training"]
assert table["sync-batchnorm"].one_device_distance < 1e-9
assert table["backward-each"].buffers_agree and not table["sync-off"].buffers_agree
assert table["backward-each"].bytes > 1.3 * table["sync-off"].bytes

flag_only = edited(
    train, ("to_device(Discriminator())", "to_device(Discriminator()), broadcast_buffers=False")
)
assert_accepted("fix-the-loop", flag_only, original=train)


class Silenced(nn.BatchNorm2d):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            return super().forward(x)


assert_accepted("replace-batchnorm", nn.InstanceNorm2d)
stateless = ddpviz.check("replace-batchnorm", lambda width: nn.BatchNorm2d(width, track_running_stats=False))
assert stateless.passed and "eval" in stateless.message
assert_refused("replace-batchnorm", nn.Identity, saying="does not normalise")
assert_refused("replace-batchnorm", Silenced, saying="from noticing")


def forward_outside(discriminator, real, fake):
    loss = bce(discriminator(real), 1)
    with discriminator.no_sync():
        loss.backward()
    bce(discriminator(fake), 0).backward()


def never_averaging(discriminator, real, fake):
    with discriminator.no_sync():
        discriminator_step(discriminator, real, fake)


def one_backward(discriminator, real, fake):
    with discriminator.no_sync():
        on_real = discriminator(real)
    (bce(on_real, 1) + bce(discriminator(fake), 0)).backward()


assert_refused("average-once", forward_outside, saying="2 times")
assert_refused("average-once", never_averaging, saying="different gradients")
assert_accepted("average-once", one_backward)
