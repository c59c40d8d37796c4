assert versions_in(written.error) == (3, 1)
assert versions_in(spare.error) == (5, 3)
assert {
    change.version_after
    for change in events(spare, "Wrap")[0].changes
    if change.tensor.name.endswith(("running_mean", "running_var"))
} == {2}
assert "from 3 to 4" in (told := " ".join(spare.picture("graph").text.split())) and "from 4 to 5" in told
assert (taught.outcome, taught.findings) == ("ok", [])
assert [len(events(taught, kind)) for kind in ("Sync", "AllReduce")] == [1, 1]

miss = ddpviz.check("puzzle-one-broadcast", three_calls)
assert culprit_line(miss.run) in ("b = model(y)", "c = model(z)")
assert "<details open>" in miss._repr_html_() and 'class="ddpviz"' in miss._repr_html_()
assert_refused("puzzle-one-broadcast", 3, saying="the function itself")


def forging(net, x, y):
    raise RuntimeError(spare.error)


def writing(net, x, y):
    loss = DDP(net)(x).sum()
    x.add_(1)
    loss.backward()


assert_refused("puzzle-make-it-raise", forging, saying="not with the in-place error")
assert_refused("puzzle-make-it-raise", writing, saying="must be DDP's broadcast")


# The checker's network has the counters that the text quotes.
(wrapping,) = events(ddpviz.check("puzzle-make-it-raise", working).run, "Wrap")
assert {each.version_after for each in wrapping.changes if "running" in each.tensor.name} == {2}
unchecked = ddpviz.check("puzzle-make-it-raise", lambda net, x, y: [*map(DDP(net), (x, y))])
assert "it has no backward" in unchecked.message and unchecked.run.text().startswith("Ran with no backward")


def triple(calls, **options):
    def step(net, x, y, z):
        model = DDP(net, **options)
        a, b, c = calls(model, x, y, z)
        (a * b - c).square().mean().backward()

    return step


class Passes(nn.Module):
    def __init__(self, net, passes):
        super().__init__()
        self.net, self.passes = net, passes

    def forward(self, *batches):
        return self.passes(self.net, *batches)


def in_one_call(passes, **options):
    def step(net, *batches):
        model = DDP(Passes(net, passes), **options)
        model(*batches).square().mean().backward()

    return step


def padded(net, x, y):
    model = DDP(net)
    model(x)
    first = model(x).square().mean()
    (first + model.module(y).abs().mean()).backward()


assert_accepted("puzzle-one-broadcast", triple(lambda m, x, y, z: (m(x), m.module(y), m.module(z))))
assert_accepted("puzzle-one-broadcast", in_one_call(lambda net, x, y, z: net(x) * net(y) - net(z)))
assert_refused(
    "puzzle-one-broadcast", triple(lambda m, *each: map(m, each), broadcast_buffers=False), saying="is 0"
)
assert_refused("puzzle-one-broadcast", triple(lambda m, *each: m(torch.cat(each)).chunk(3)), saying="joined")
assert_refused("puzzle-two-broadcasts", padded, saying="no more than 2 forwards")


def pair(through=lambda model: model, afterwards=lambda net: None, hook=None):
    def step(net, x, y):
        model = DDP(net, broadcast_buffers=False)
        if hook:
            model.register_comm_hook(None, hook)
        (through(model)(x) - through(model)(y)).square().mean().backward()
        afterwards(net)

    return step


def keep_own(state, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


assert_refused("puzzle-run-and-be-wrong", pair(), saying="DDP averaged")
assert_refused("puzzle-run-and-be-wrong", pair(lambda model: model.module), saying="too easy")
assert_refused(
    "puzzle-run-and-be-wrong",
    pair(afterwards=lambda net: net[0].bias.grad.add_(dist.get_rank() - 0.5)),
    saying="as they are",
)
assert_accepted("puzzle-run-and-be-wrong", pair(hook=keep_own))


def teaching(quietly, **options):
    def step(net, x, y, z):
        model = DDP(net, **options)
        with model.no_sync():
            with torch.set_grad_enabled(not quietly):
                teacher = model(z).detach()
            a = model(x)
        (a + model(y) - teacher).square().mean().backward()

    return step


assert_refused("puzzle-teacher", distil, saying="would diverge")
assert_accepted("puzzle-teacher", teaching(quietly=True))
assert_accepted("puzzle-teacher", in_one_call(lambda net, x, y, z: net(x) + net(y) - torch.no_grad()(net)(z)))
detaching = in_one_call(lambda net, x, y, z: net(x) + net(y) - net(z).detach())
assert_refused("puzzle-teacher", detaching, saying="must stay under")
assert_refused("puzzle-teacher", teaching(quietly=False), saying="must stay under")
assert_refused("puzzle-teacher", teaching(quietly=True, broadcast_buffers=False), saying="must stay on")


def scaling(use):
    class Layer(Scale):
        def forward(self, x):
            self.scale = x.detach().abs().mean(0)
            return use(x, self.scale)

    return Layer


assert_refused("puzzle-silently-wrong", Scale, saying="already there")
assert_refused("puzzle-silently-wrong", scaling(torch.add), saying="save the buffer itself")
assert_refused("puzzle-silently-wrong", lambda: Scale(), saying="the class itself")
assert_accepted("puzzle-silently-wrong", scaling(torch.div))


class Unread(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(3)


assert_refused("puzzle-silently-wrong", Unread, saying="never reads it")

assert ddpviz.check("puzzle-two-heads", two_heads).run.findings[0].cause == "ready-twice"
both_heads = lambda net, x, y: net(x, 0) - net(y, 1)  # noqa: E731
assert_accepted("puzzle-two-heads", in_one_call(both_heads, find_unused_parameters=True))
assert_refused("puzzle-two-heads", in_one_call(both_heads), saying="diverge")


def sleeping(net, x, y):
    import time

    model = DDP(net)
    time.sleep(600 * dist.get_rank())
    model(x)


assert_refused("puzzle-make-it-hang", sleeping, saying="does not count")


def gathering(net, x, y):
    everyone = [torch.empty(2, *x.shape, dtype=x.dtype) for _ in range(2)]
    dist.all_gather(everyone, torch.stack([x, y]))
    pair()(net, *torch.cat(everyone, dim=1))


assert_accepted("puzzle-one-device", gathering)
assert_refused("puzzle-one-device", like_one_device, saying="away from one device's")

scaled = edited(twice_as_long, ("loss.backward()", "(loss * dist.get_world_size()).backward()"))
assert_refused("puzzle-twice-as-long", scaled, saying="Leave it as it is")
