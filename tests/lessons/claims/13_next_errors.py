from torch.utils.checkpoint import checkpoint

assert (healthy.outcome, healthy.findings, len(events(healthy, "AllReduce"))) == ("ok", [], 1)
assert (
    "Expected to have finished reduction" in colour_only.error
    and "find_unused_parameters" in colour_only.error
)
assert len(events(colour_only, "Step")) == 1 and "model(x, head)" in colour_only.trace.failed.traceback
assert colour_only.findings[0].tensor.startswith("heads.shape")
assert one_step.outcome == "ok" and not torch.equal(*one_step.results)
assert searched.outcome == "ok" and torch.equal(*searched.results)

assert "Expected to mark a variable ready only once" in with_both.error
assert all(name.startswith("heads.colour") for name in with_both.findings[0].tensors)
assert "Your training graph has changed" in alternating.error
assert len(events(alternating, "Step")) == 1 and len(events(alternating, "Backward")) == 2
assert table == {
    "one head": ["unused-parameters", "ok", "ok"],
    "both heads": ["ok", "ready-twice", "ok"],
    "in turn": ["unused-parameters", "ok", "static-graph-changed"],
}, table
# Where the table says "ok" twice for one loop, both settings learn the same.
for plan, options in [(one_head, {"find_unused_parameters": True}), (both_heads, {})]:
    for weights in attempt(plan, static_graph=True).results:
        torch.testing.assert_close(weights, attempt(plan, **options).results[0])


def three_steps(rank, make_net, options):
    model = DDP(make_net(), **options)
    for x in torch.randn(3, 8, 4):
        model(x).sum().backward()


class Frozen(TwoHeads):
    def __init__(self):
        super().__init__()
        self.heads["shape"].requires_grad_(False)

    def forward(self, x):
        return TwoHeads.forward(self, x, "colour")


class Everything(TwoHeads):
    def forward(self, x):
        return torch.cat([head(self.trunk(x)) for head in self.heads.values()])


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.layer, self.reentrant = nn.Linear(4, 4), nn.Linear(4, 4), reentrant

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=self.reentrant)
        return x


def causes(make_net, **options):
    return [each.cause for each in ddpviz.run(three_steps, make_net, options, device="cpu").findings]


assert causes(Frozen) == []
assert [causes(Everything, **options) for options in settings.values()] == [[], [], []]
assert causes(lambda: Checkpointed(True)) == ["ready-twice"]
assert causes(lambda: Checkpointed(False)) == []

assert (validation.outcome, validation.findings[0].cause) == ("hang", "collective-mismatch")
for behaviour in {"bump", "preserve"} - {ddpviz.installed_buffer_sync()}:
    assert ddpviz.run(train_and_validate, timeout=3, buffer_sync=behaviour, device="cpu").outcome == "hang"
assert [(rank.waiting.op, rank.waiting.purpose) for rank in validation.trace.ranks] == [
    ("broadcast", "buffers"),
    ("barrier", "user"),
]


def without_buffers(rank):
    model = DDP(nn.Linear(4, 3))
    model(torch.randn(8, 4)).square().mean().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(torch.randn(8, 4))
    dist.barrier()


assert ddpviz.run(without_buffers, device="cpu").outcome == "ok"


assert "Expected to have finished reduction" in flag_on.error and "is enabled" in flag_on.error


class WithFeatures(TwoHeads):
    def forward(self, x, pack):
        features = self.trunk(x)
        return pack([(0, features), (1, self.heads["colour"](features))])


def train_on_returned_features(rank):
    for pack in (dict, lambda pairs: tuple(tensor for _, tensor in pairs)):
        model = DDP(WithFeatures(), find_unused_parameters=True)
        for x in torch.randn(2, 8, 4):
            model(x, pack)[0].square().mean().backward()


assert ddpviz.run(train_on_returned_features, device="cpu").outcome == "ok"

assert stranded.outcome == "hang"
assert [rank.waiting.op for rank in stranded.trace.ranks] == ["barrier", "all_reduce"]
assert joined.outcome == "ok" and torch.equal(*joined.results)


def two_uneven_epochs(rank, momentum=0.0, own_collective=False):
    torch.manual_seed(rank)
    model = DDP(nn.Linear(4, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    weight, batches = model.module.weight, torch.randn(2 + rank, 8, 4)
    with model.join():
        for x in batches:
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            if own_collective:
                dist.barrier()
    share = (weight.grad / x.sum(0)).mean().item()
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    return share, weight.detach()


def after_join(momentum):
    return zip(*ddpviz.run(two_uneven_epochs, momentum, device="cpu", record=False).results, strict=True)


shares, weights = after_join(momentum=0.0)
assert abs(shares[1] - 0.5) < 1e-5 and torch.equal(*weights)
shares, weights = after_join(momentum=0.9)
assert not torch.allclose(*weights)
assert ddpviz.run(two_uneven_epochs, 0.0, True, timeout=3, device="cpu").outcome != "ok"


def backward_for_each_head(call=lambda model: model, **options):
    def step(net, first, second):
        wrapper = DDP(net, **options)
        model = call(wrapper)
        model(first, "shape").square().mean().backward()
        (model(first, "colour") - model(second, "colour")).square().mean().backward()

    return step


assert_accepted("repair-ready-twice", backward_for_each_head(find_unused_parameters=True))
assert_refused("repair-ready-twice", backward_for_each_head(), saying="got no gradient")
assert_refused("repair-ready-twice", backward_for_each_head(lambda ddp: ddp.module), saying="different grad")


def validating(before=False, after=True, alone=True):
    def validate(model, rank, held_out):
        if alone and rank != 0:
            return None
        with torch.no_grad():
            loss = (model.module if alone else model).train(before)(held_out).square().mean()
        model.train(after)
        return loss

    return validate


assert_accepted("repair-validation", validating(alone=False))
assert_refused("repair-validation", validating(after=False), saying="back in train mode")
assert_refused("repair-validation", validating(before=True), saying="in eval mode")
assert_refused("repair-validation", lambda *_: None, saying="does not return")
assert_refused("repair-validation", lambda *_: modle, saying="NameError")
