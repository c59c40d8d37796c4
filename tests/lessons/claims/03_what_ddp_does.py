first, second = real.results
assert all(map(torch.equal, first.parameters(), second.parameters()))
assert [len(events(real, kind)) for kind in ("Wrap", "AllReduce", "Sync")] == [1, 2, 2]
assert {change.tensor.role for sync in events(real, "Sync") for change in sync.changes} == {"buffer"}
assert any(change.changed for change in events(real, "Wrap", rank=1)[0].changes)
sent, received = (events(real, "Sync", rank)[1].changes[0] for rank in (0, 1))
assert sent.before == received.after != received.before
assert events(real, "Sync")[0].collectives == 2  # one message for each data type

assert exchanged.results == [{"broadcast": 10, "all_reduce": 33}] * 3
assert max(differences) < 1e-6
assert (direct.outcome, direct.findings) == ("ok", [])
assert (copying.outcome, copying.trace.emulated) == ("error", False)
assert versions_in(copying.error) == (3, 2)
assert culprit_line(copying) == "buffer.copy_(message)"
assert {which: run.outcome for which, run in skipping.items()} == {"first": "ok", "second": "error"}
assert len(events(skipping["first"], "Sync")) == len(events(skipping["first"], "AllReduce")) == 1

import torchvision

with torch.device("meta"):
    assert len(list(torchvision.models.resnet50().buffers())) == 159


def each_gradient(action):
    return lambda net: [action(parameter.grad) for parameter in net.parameters()]


assert_refused("average-the-gradients", each_gradient(dist.all_reduce), saying="the sum")
assert_refused(
    "average-the-gradients", each_gradient(lambda grad: dist.broadcast(grad, 0)), saying="not on the mean"
)
assert_accepted(
    "average-the-gradients", each_gradient(lambda grad: dist.all_reduce(grad.div_(dist.get_world_size())))
)


def packed(write):
    def sync(net):
        buffers = list(net.buffers())
        message = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(message, src=0)
        for buffer, piece in zip(buffers, message.split([each.numel() for each in buffers]), strict=True):
            write(buffer, piece.view_as(buffer))

    return sync


assert_refused("sync-in-one-broadcast", packed(lambda buffer, piece: None), saying="copy the pieces")
assert_refused(
    "sync-in-one-broadcast", packed(lambda buffer, piece: buffer.data.copy_(piece)), saying="does not raise"
)
assert (trapped.outcome, events(trapped, "AllReduce")) == ("ok", []) and not torch.equal(*trapped.results)

advised = edited(
    with_teacher, ("model.no_sync()", "torch.enable_grad()"), ("teacher = model(", "teacher = model.module(")
)
followed = ddpviz.run(advised, buffer_sync="bump", device="cpu")
assert followed.findings == [] and torch.equal(*followed.results)
