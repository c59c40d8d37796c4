import copy

assert "[512]]" in failed.error and versions_in(failed.error) == (9, 8)
assert [line.strip() for line in blamed] == [
    "same_ct = to_ct(encoder(real_ct))",
    "return F.relu(self.body(x) + self.downsample(x))",
]
assert "same_mr" not in anomaly.outputs[0] + anomaly.trace.failed.traceback

conflicts = events(failed, "Conflict")
(raised,) = [conflict for conflict in conflicts if conflict.fate == "raised"]
(write,) = raised.writes
assert raised.save.tensor.name.startswith("layer4.downsample.")
assert (raised.save.call, write.call) == (7, 8)
assert failed.trace.code(write.where) == "same_mr = to_mr(encoder(real_mr))"
overwritten = {}
for conflict in conflicts:
    overwritten.setdefault(conflict.save.tensor.module, set()).add(conflict.save.call)
assert [overwritten[finding.module] for finding in failed.findings] == [{3, 4, 5, 6, 7}, {2, 3}, {2, 3}]
assert len(overwritten) == 3
cell = failed.trace.sources[events(failed, "Wrap")[0].where.file].split("\n")
wrapped_at = [int(finding.explanation.rstrip(".").split()[-1]) for finding in failed.findings]
assert [cell[line - 1].strip().partition("=")[0] for line in wrapped_at] == ["encoder", "to_mr", "to_ct"]
assert [distance > 0 for distance in moved] == [False] + [True] * 6

# The reply, with both of its changes.
stepping = edited(
    train, ("        g_optimizer.step()", "        e_optimizer.step()\n        g_optimizer.step()")
)
encoder_off = ("Encoder())", "Encoder(), broadcast_buffers=False)")
decoders_off = ("Decoder())", "Decoder(), broadcast_buffers=False)")
assert_accepted(
    "fix-the-loop", edited(main, encoder_off, decoders_off, ("train(", "stepping(")), original=main
)
assert_refused("fix-the-loop", edited(main, encoder_off), original=main, saying="in-place error")
stepping(*nets)
assert not torch.equal(next(nets[0].parameters()), before[0])

assert_refused("choose-the-wrappers", ["encoder"], lean_step, saying="of judge_mr")
assert_refused("choose-the-wrappers", ["judge_mr"], lean_step, saying="of encoder")
assert_refused(
    "choose-the-wrappers", ["to_mr", "encoder", "judge_mr"], lean_step, saying="`to_mr` could keep"
)
assert_refused("choose-the-wrappers", "encoder", lean_step, saying="list of names")


def comparing(snapshot, verdict=all):
    def never_trained(models, train_step):
        before = {name: snapshot(model) for name, model in models.items()}
        train_step()
        return {name for name in models if verdict(map(torch.equal, before[name], snapshot(models[name])))}

    return never_trained


def copied_parameters(model):
    return [weight.clone() for weight in model.parameters()]


def copied_state(model):
    return copy.deepcopy(model.state_dict()).values()


assert_accepted("find-the-untrained", comparing(copied_parameters))
assert_refused("find-the-untrained", comparing(copied_parameters, any), saying="any one of its parameters")
assert_refused(
    "find-the-untrained", comparing(lambda model: model.state_dict().values()), saying="keep copies"
)
assert_refused("find-the-untrained", comparing(copied_state), saying="buffers still change")
