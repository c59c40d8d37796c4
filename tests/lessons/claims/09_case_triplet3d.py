assert not any(getattr(each, "inplace", False) for each in Embedder().modules())
assert (layer.num_features, layer.running_mean._version) == (1024, 1)
assert "[1024]]" in failed.error and versions_in(failed.error) == (5, 4)
assert failed.findings[0].tensor.startswith("blocks.4.4.")
fates = {
    (conflict.save.call, conflict.save.version, conflict.version, conflict.fate)
    for conflict in events(failed, "Conflict")
    if conflict.save.tensor.name == failed.findings[0].tensor
}
assert fates == {(1, 3, 5, "unreached"), (2, 4, 5, "raised")}


def four_forwards(rank):
    model = DDP(make_embedder().double().float())  # the buffers are copies, as after a move to a GPU
    sum(model(random_volumes()) for _ in range(4)).sum().backward()


assert ddpviz.run(four_forwards, buffer_sync="bump").error == failed.error
assert all(weight.grad is not None for weight in parallel.parameters())
assert outcomes["like_data_parallel"] == "It runs."
assert "modified by an inplace operation" in outcomes["like_ddp"]

assert logged.outcome == "ok" and logged.results[0] != logged.results[1]
assert (logged.findings[0].cause, logged.findings[0].severity) == ("unsynced-gradients", "wrong")
assert events(logged, "AllReduce") == []
safe = edited(
    train_and_log,
    ("            negative =", "        negative ="),
    ("held_out = model(", "held_out = model.module("),
)
assert_accepted("fix-the-loop", safe, original=edited(safe, ("model.no_sync()", "torch.enable_grad()")))
broadcasts = events(ddpviz.run(safe, buffer_sync="bump"), "Sync")
assert [each.call for each in broadcasts] == [1, 1]  # one in each step, before its first forward
assert_refused("fix-the-loop", train_and_log, original=train, saying="silently wrong")

flag_off = ("DDP(make_embedder())", "DDP(make_embedder(), broadcast_buffers=False)")
assert_accepted("fix-the-loop", edited(train, flag_off), original=train)
joined = edited(
    train,
    ("anchor = model(anchors)", "outputs = model(torch.cat([anchors, positives, negatives]))"),
    ("positive = model(positives)", "anchor, positive, negative = outputs.chunk(3)"),
    ("negative = model(negatives)", ""),
)
silenced = edited(
    train,
    (
        "    model = DDP",
        "    torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t).__enter__()\n    model = DDP",
    ),
)
for answer, reason in [
    (joined, "changes training"),
    (silenced, "from noticing"),
    (edited(train, ("DDP(make_embedder())", "make_embedder()")), "diverge"),
    (edited(train, flag_off, ("optimizer.zero_grad()", "pass")), "changes training"),
    (edited(train, flag_off, ("range(2)", "range(1)")), "other steps"),
    (lambda rank: None, "never calls"),
    (None, "function itself"),
]:
    assert_refused("fix-the-loop", answer, original=train, saying=reason)
assert_refused("fix-the-loop", safe, original=lambda rank: typo, saying="original loop has been changed")


def wrapped_twice(net, left, right):
    DDP(net)
    siamese_step(net, left, right)


def three_calls(net, left, right):
    model = DDP(net)
    (model(left) + model(right) + model(left)).sum().backward()


def forged(net, left, right):
    raise RuntimeError(failed.error)


assert_accepted("tell-another-story", wrapped_twice)
assert_refused("tell-another-story", three_calls, saying="exactly twice")
assert_refused("tell-another-story", forged, saying="exactly twice")
assert_refused("tell-another-story", lambda net, left, right: None, saying="make it fail")
assert_refused("tell-another-story", lambda net, left, right: nett, saying="another error")
