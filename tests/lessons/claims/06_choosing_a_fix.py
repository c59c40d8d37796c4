from ddpviz.trace.messages import is_inplace_error

assert is_inplace_error(four.original.error)
assert [row.verdict for row in four] == ["exact", "exact", "exact", "changes-training"]
assert [row.one_device_distance > 0.05 for row in four] == [True, True, True, False]
assert four["sync-batchnorm"].one_device_distance < 1e-9
assert [four[name].buffers_agree for name in ("sync-off", "no-sync", "one-call")] == [False, True, True]
assert four["sync-batchnorm"].collectives >= four["no-sync"].collectives + 4

assert skipped.findings == [] and skipped.results[0] == skipped.results[1]
assert [len(events(skipped, kind)) for kind in ("Sync", "AllReduce")] == [1, 1]
assert trapped.results[0] != trapped.results[1] and not events(trapped, "AllReduce")
assert trapped.findings[0].cause == "unsynced-gradients" and "warn" not in "".join(trapped.outputs).lower()
advised = edited(
    with_metric, ("        on_fake =", "    on_fake ="), ("model(real).mean()", "model.module(real).mean()")
)
for loss, behaviour in [(with_no_sync, "bump"), (advised, "bump"), (original, "preserve")]:
    by_hand = ddpviz.Case(make_net, make_batch, loss)
    assert not ddpviz.compare(by_hand, behaviour, fixes=["original"], device="cpu").needs_fix

# A learner's own network, which has no seed and draws random numbers, gets the same verdicts.
changed = ddpviz.Case(lambda: make_net().insert(2, nn.Dropout()), make_batch, original)
assert {row.verdict for row in ddpviz.compare(changed, "bump", fixes=fixes[:3], device="cpu")} == {"exact"}

rows = every_fix.tables["gan/bump"]
assert rows["bypass-wrapper"].verdict == "wrong" and not rows["bypass-wrapper"].weights_agree
assert {rows[name].verdict for name in ("concatenate", "group-norm")} == {"changes-training"}
still_raise = ["clone-output", "retain-graph", "batchnorm-eval", "find-unused"]
assert all(is_inplace_error(rows[name].error) for name in still_raise)
assert rows["backward-each"].verdict == "exact"
assert rows["backward-each"].collectives > rows["no-sync"].collectives


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        return x * self.scale


def with_sync_batch_norm(rank, change):
    model = DDP(change(nn.SyncBatchNorm.convert_sync_batchnorm(make_net())))
    original(model, make_batch(rank, 0)).backward()


for ranks, change in [(1, nn.Module.train), (2, nn.Module.eval), (2, lambda net: net.append(Scaled()))]:
    returned = ddpviz.run(with_sync_batch_norm, change, world_size=ranks, buffer_sync="bump", device="cpu")
    assert is_inplace_error(returned.error)

# Any exact fix passes the first exercise, with its own cost and no other.
turned_off = edited(semi_supervised_step, ("DDP(net)", "DDP(net, broadcast_buffers=False)"))
two_backwards = edited(
    semi_supervised_step,
    ("    prediction =", "    supervised.backward()\n    prediction ="),
    ("model(weak)", "model.module(weak)"),
    ("supervised + ", ""),
)
all_but_the_last = edited(
    semi_supervised_step,
    ("    supervised =", "    with model.no_sync():\n        supervised ="),
    ("    prediction =", "        prediction ="),
)
assert_accepted("fix-and-say-the-cost", turned_off, "a")
assert_accepted("fix-and-say-the-cost", two_backwards, "B")
assert_refused("fix-and-say-the-cost", turned_off, "C", saying="not its cost")
assert_refused("fix-and-say-the-cost", turned_off, "ABC", saying="Now set")
assert_refused("fix-and-say-the-cost", all_but_the_last, "C", saying="would diverge")


def contrasting(first, second, **options):
    def step(net, left, right):
        model = DDP(net, **options)
        a, b = first(model)(left), second(model)(right)
        nn.functional.cross_entropy(a @ b.T, torch.arange(len(a))).backward()

    return step


wrapper, inner = (lambda model: model), (lambda model: model.module)
assert_refused("repair-a-repair", contrastive_step, saying="different gradients")
assert_refused(
    "repair-a-repair", contrasting(wrapper, wrapper, broadcast_buffers=False), saying="never broadcasts"
)
assert_refused("repair-a-repair", contrasting(inner, wrapper), saying="in-place error")
assert_accepted("repair-a-repair", contrasting(wrapper, inner))

for name, saying in {
    "sync-off": "buffers of its own",
    "no-running-stats": "eval mode",
    "concatenate": "does not apply",
    "group-norm": "changes training",
    "bypass-wrapper": "different weights",
    "upgrade": "Choose from",
}.items():
    assert_refused("choose-by-measuring", denoiser, name, saying=saying)
assert_accepted("choose-by-measuring", denoiser, "no_sync")
