assert failed.outcome == "error"
found, expected = versions_in(failed.error)
assert found == expected + 1
assert "[3]]" in failed.error
assert "loss.backward()" in failed.trace.failed.traceback
(finding,) = failed.findings
assert (finding.cause, finding.tensor, finding.ranks) == ("buffer-broadcast", "1.running_mean", [0, 1])
assert culprit_line(failed) == "b = model(right)"

# Rank 0's version rises while its values stay; rank 1's values change.
sender, receiver = (events(failed, "Sync", rank)[1].changes[0] for rank in (0, 1))
assert (sender.bumped, sender.changed, receiver.bumped, receiver.changed) == (True, False, True, True)

assert (fixed.outcome, fixed.findings, events(fixed, "Sync")) == ("ok", [], [])
assert events(fixed, "AllReduce")
assert failed.trace.emulated == (ddpviz.installed_buffer_sync() == "preserve")

# The table of releases, for the one that is installed.
release = tuple(map(int, torch.__version__.split(".")[:2]))
assert ddpviz.run(with_ddp).outcome == ("ok" if release >= (2, 12) else "error")
assert ("FutureWarning" in ddpviz.run(without_broadcast).outputs[0]) == (release >= (2, 13))
if release >= (2, 13):
    renamed = edited(without_broadcast, ("broadcast_buffers", "forward_sync_buffers"))
    assert ddpviz.run(renamed, buffer_sync="bump").results == fixed.results
assert [each.severity for each in ddpviz.run(with_ddp, buffer_sync="preserve").findings] == ["note"]


def with_anomaly_detection(rank):
    with torch.autograd.set_detect_anomaly(True):
        with_ddp(rank)


blamed = ddpviz.run(with_anomaly_detection, buffer_sync="bump").outputs
assert any("BatchNormBackward" in output and "a = model(left)" in output for output in blamed)
assert culprit_line(ddpviz.run(with_progress_report, buffer_sync="bump")).endswith("# C")
assert_refused("find-the-write", "D", saying="notices")

triplet = nn.functional.triplet_margin_loss


def bypassing(net, *batches):
    DDP(net)
    triplet(*map(net, batches)).backward()


def concatenating(net, *batches):
    model = DDP(net)
    triplet(*model(torch.cat(batches)).chunk(3)).backward()


def silencing(net, *batches):
    model = DDP(net)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        loss = triplet(*map(model, batches))
    loss.backward()


def swallowing(net, *batches):
    import contextlib

    model = DDP(net)
    with contextlib.suppress(RuntimeError):
        triplet(*map(model, batches)).backward()


def with_no_sync(net, anchor, similar, different):
    model = DDP(net)
    with model.no_sync():
        a, s = model(anchor), model(similar)
    triplet(a, s, model(different)).backward()


assert_refused("repair-three-forwards", bypassing, saying="No forward went through")
assert_refused("repair-three-forwards", concatenating, saying="joined batches")
assert_refused("repair-three-forwards", silencing, saying="only kept autograd from noticing")
assert_refused("repair-three-forwards", swallowing, saying="hides it")
assert_refused("repair-three-forwards", lambda net, *batches: nett, saying="NameError")
assert_accepted("repair-three-forwards", with_no_sync)
