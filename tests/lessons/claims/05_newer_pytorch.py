assert (old.outcome, new.outcome) == ("error", "ok")
assert old.trace.emulated != new.trace.emulated
before, after = (events(each, "Sync", rank=1)[1].changes[0] for each in (old, new))
assert before.after == after.after != after.before
assert (before.bumped, after.bumped) == (True, False)
assert {change.bumped for change in events(new, "Wrap")[0].changes} == {True}
assert batch_norm_error < 1e-12
assert [each.severity for each in new.findings] == ["note"]

assert ddpviz.run(step, Normalise, buffer_sync="bump", device="cpu").outcome == "error"
assert (silent.outcome, right.findings) == ("ok", [])
assert [each["loss"] for each in silent.results] == [each["loss"] for each in right.results]
assert torch.equal(*(each["gradient"] for each in silent.results))
assert silent_error > 0.1
(finding,) = silent.findings
assert (finding.cause, finding.severity, finding.tensor, finding.ranks) == (
    "buffer-broadcast",
    "wrong",
    "1.spread",
    [1],
)
assert list(severities.values()) == ["note", "note", "note", "wrong"]

release = tuple(map(int, torch.__version__.split(".")[:2]))
assert ddpviz.installed_buffer_sync() == ("preserve" if release >= (2, 12) else "bump")
assert after_wrapping == [0, 1]
assert ("FutureWarning" in ddpviz.run(wrap_only, device="cpu").outputs[0]) == (release >= (2, 13))
if release >= (2, 13):
    renamed = edited(wrap_only, ("broadcast_buffers", "forward_sync_buffers"))
    assert ddpviz.run(renamed, device="cpu").results == [0, 0]

assert_refused("who-is-at-risk", [Centre, Gate, Decay], ["Centre", "Gate"], saying="does not need the buffer")
assert_refused("who-is-at-risk", [Decay], ["Decay"], saying="same on every rank")
assert_refused("who-is-at-risk", [Gate], [], saying="left out")


def with_module(net, left, right):
    model = DDP(net)
    (model(left) - model.module(right)).square().mean().backward()


def with_sync_off(net, left, right):
    model = DDP(net, broadcast_buffers=False)
    (model(left) - model(right)).square().mean().backward()


assert_accepted("right-on-every-release", with_module)
assert_refused("right-on-every-release", with_sync_off, saying="never broadcast")
