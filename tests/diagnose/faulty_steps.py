"""Faulty training steps, each of which can also follow any one of the fixes that its finding offers.

`fix` is None for the fault, or else a fix's id. Each returns the modules that should have learned.
"""

import gc
from contextlib import nullcontext
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ddpviz.internals.buffer_broadcast import broadcast_flag

FAULTS = {}


def fault(cause, *fixes, unless=None):
    """`unless`: a fix that is offered under a condition that this step does not meet."""

    def register(step):
        FAULTS[step.__name__] = step, cause, list(fixes), unless
        return step

    return register


def batch():
    return torch.randn(5, 3)


def mlp(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(3, 3), middle(), nn.Linear(3, 3))


def normed():
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())


class Net(nn.Module):
    """Two layers, a buffer, and whatever forward a step needs."""

    def __init__(self, compute):
        super().__init__()
        self.first, self.second, self.compute = nn.Linear(3, 3), nn.Linear(3, 3), compute
        self.register_buffer("scale", torch.full((3,), 2.0))

    def forward(self, *args):
        return self.compute(self, *args)


class EachInput(nn.Sequential):
    def forward(self, *inputs):
        return [self[0](x) for x in inputs]


def wrap(net, fix=None, **flags):
    flags |= {broadcast_flag(): False} if fix == "sync-off" else {}
    flags |= {"find_unused_parameters": True} if fix in ("find-unused", "dynamic-graph") else {}
    return DDP(net, **flags)


def steps(*modules, count=3):
    optimizer = torch.optim.SGD([each for module in modules for each in module.parameters()], lr=0.1)
    for step in range(count):
        optimizer.zero_grad()
        yield step
        optimizer.step()


def two_calls(model, fix):
    if fix == "one-call":
        return model(batch(), batch())
    with model.no_sync() if fix == "no-sync" else nullcontext():
        first = model(batch())
    return first, model(batch())


@fault("buffer-broadcast", "sync-off", "no-sync", "one-call")
def siamese(fix):
    model = wrap(EachInput(normed()) if fix == "one-call" else normed(), fix)
    for _ in steps(model):
        first, second = two_calls(model, fix)
        (first - second).square().sum().backward()
    return [model]


@fault("buffer-broadcast", "sync-off", "no-sync", "clone-buffers")
def own_buffer(fix):
    model = wrap(
        Net(
            lambda net, x: net.second(
                net.first(x) * (net.scale.clone() if fix == "clone-buffers" else net.scale)
            )
        ),
        fix,
    )
    for _ in steps(model):
        first, second = two_calls(model, fix)
        (first - second.tanh()).square().sum().backward()
    return [model]


@fault("buffer-broadcast", "sync-off", "module-without-grad")
def teacher_last(fix):
    model = wrap(normed(), fix)
    for _ in steps(model):
        student = model(batch())
        with torch.no_grad():
            teacher = (model.module if fix == "module-without-grad" else model)(batch())
        (student - teacher).square().sum().backward()
    return [model]


@fault("buffer-broadcast", "sync-off", "no-sync", "one-call")
def two_students_and_a_teacher(fix):
    model = wrap(EachInput(normed()) if fix == "one-call" else normed(), fix)
    for _ in steps(model):
        if fix == "one-call":
            first, second, teacher = model(batch(), batch(), batch())
        else:
            first, second = two_calls(model, fix)
            with torch.no_grad():
                teacher = (model.module if fix == "no-sync" else model)(batch())
        (first * second - teacher.detach()).square().sum().backward()
    return [model]


@fault("buffer-broadcast", "backward-each", "sync-off")
def second_output_unused(fix):
    model = wrap(normed(), fix)
    for _ in steps(model):
        loss = model(batch()).exp().sum()
        if fix == "backward-each":
            loss.backward()
        unused = model(batch())
        if fix != "backward-each":
            loss.backward()
    return [model] if unused is not None else []


@fault("buffer-broadcast", "sync-off", "one-call")
def detached_target(fix):
    model = wrap(EachInput(normed()) if fix == "one-call" else normed(), fix)
    for _ in steps(model):
        if fix == "one-call":
            first, second, target = model(batch(), batch(), batch())
        else:
            first, second, target = *two_calls(model, fix), model(batch()).detach()
        (first * second - target.detach()).square().sum().backward()
    return [model]


@fault("buffer-broadcast", "backward-each", unless="sync-off")
def a_backward_for_each_comes_late(fix):
    model = wrap(normed())
    for _ in steps(model):
        losses = (model(batch()).exp().sum() for _ in range(2))
        for loss in losses if fix else list(losses):
            loss.backward()
    return [model]


@fault("buffer-broadcast", "one-forward")
def exits_with_find_unused(fix):
    def compute(net, x, *exits):
        return [(net.first, net.second)[exit](x) * net.scale for exit in exits]

    model = wrap(Net(compute), find_unused_parameters=True)
    for _ in steps(model):
        outputs = model(batch(), 0, 1) if fix else [*model(batch(), 0), *model(batch(), 1)]
        sum(outputs).square().sum().backward()
    return [model]


@fault("buffer-broadcast", "wrap-first")
def wrapped_after_a_forward(fix):
    net = normed()
    early = None if fix else net(batch())
    model = wrap(net)
    for _ in steps(model, count=1):
        (model(batch()) if fix else early).exp().sum().backward()
    return [model]


@fault("optimizer-step", "step-later", "forward-again")
def critic_stepped_early(fix):
    maker, critic = wrap(mlp()), wrap(mlp())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (maker, critic)]
    for _ in range(2):
        made = maker(batch())
        judged = critic.module(made)
        critic(made.detach()).square().sum().backward()
        if fix != "step-later":
            optimizers[1].step()
        judged = critic.module(made) if fix == "forward-again" else judged
        judged.sum().backward(inputs=list(maker.parameters()))
        for optimizer in optimizers[: 1 + (fix == "step-later")]:
            optimizer.step()
        maker.zero_grad()
        critic.zero_grad()
    return [maker, critic]


@fault("optimizer-step", "fresh-graph")
def carried_state(fix):
    model, state = wrap(mlp()), batch()
    for _ in steps(model):
        state = model(state.detach() if fix else state)
        state.square().sum().backward(retain_graph=not fix)
    return [model]


def trained(net, fix=None, inputs=lambda step: (batch(),), **flags):
    model = wrap(net, fix, **flags)
    for step in steps(model):
        model(*inputs(step)).float().square().sum().backward()
    return [model]


@fault("user-inplace", "out-of-place")
def residual(fix):
    def compute(net, x):
        hidden = net.first(x).tanh()
        return net.second(hidden + 1 if fix else hidden.add_(1))

    return trained(Net(compute))


@fault("user-inplace", "out-of-place")
def residual_in_a_checkpoint(fix):
    def block(net, x):
        hidden = net.first(x)
        return (hidden + net.second(hidden) if fix else hidden.add_(net.second(hidden))).tanh()

    return trained(Net(lambda net, x: checkpoint(block, net, x, use_reentrant=False)))


@fault("user-inplace", "out-of-place", "write-without-grad")
def clamped_weight(fix):
    def compute(net, x):
        weight = net.first.weight
        weight = {None: weight.clamp_, "out-of-place": weight.clamp}.get(fix, lambda *_: weight)(-5, 5)
        return net.second(nn.functional.linear(x, weight, net.first.bias))

    model = wrap(Net(compute))
    for _ in steps(model):
        model(batch()).square().sum().backward()
        if fix == "write-without-grad":
            with torch.no_grad():
                model.module.first.weight.clamp_(-5, 5)
    return [model]


@fault("user-inplace", "clone-buffers", "write-later")
def queue(fix):
    model = wrap(
        Net(
            lambda net, x: (
                net.second(net.first(x)) * (net.scale.clone() if fix == "clone-buffers" else net.scale)
            )
        )
    )
    for _ in steps(model):
        loss = model(batch()).square().sum()
        if fix == "write-later":
            loss.backward()
        model.module.scale.mul_(0.9)
        if fix != "write-later":
            loss.backward()
    return [model]


@fault("user-inplace", "renorm-after-step", "clone-weight")
def renormed_embedding(fix):
    def compute(net, x):
        weight = net.table.weight.clone() if fix == "clone-weight" else net.table.weight
        return net.second(net.first(x) @ weight) + net.table(torch.arange(3)).sum()

    net = Net(compute)
    net.table = nn.Embedding(3, 3, max_norm=None if fix == "renorm-after-step" else 0.1)
    model = wrap(net)
    for _ in steps(model):
        if fix == "renorm-after-step":
            net.table.weight.data.renorm_(2, 0, 0.1)
        model(batch()).square().sum().backward()
    return [model]


@fault("hidden-write", "write-a-copy", "write-later")
def logged_in_place(fix):
    model = wrap(normed())
    for _ in steps(model):
        output = model(batch())
        loss = output.square().sum()
        if fix == "write-later":
            loss.backward()
        dist.all_reduce(output.detach().clone() if fix == "write-a-copy" else output.data)
        if fix != "write-later":
            loss.backward()
    return [model]


@fault("hidden-write", "own-memory", "write-later")
def reused_array(fix):
    import numpy

    model, array = wrap(mlp()), numpy.zeros((5, 3), "float32")
    for _ in steps(model):
        array[:] = numpy.random.rand(5, 3)
        loss = model(torch.tensor(array) if fix == "own-memory" else torch.from_numpy(array)).square().sum()
        if fix == "write-later":
            loss.backward()
        array[:] = 0
        if fix != "write-later":
            loss.backward()
    return [model]


@fault("hidden-write", "clone-before-use")
def power_iteration(fix):
    def compute(net, x):
        net.vector.data = net.vector.data + 1
        return net.second(net.first(x)) * (net.vector.clone() if fix else net.vector)

    net = Net(compute)
    net.vector = nn.Parameter(torch.ones(3), requires_grad=False)
    model = wrap(net, "sync-off")
    for _ in steps(net.first, net.second):
        (model(batch()) - model(batch()).tanh()).square().mean().backward()
    return [model]


@fault("hidden-write", "train-forwards-first")
def eval_then_train(fix):
    model = wrap(normed(), "sync-off")
    for _ in steps(model):
        first, second = (model.train(mode)(batch()) for mode in ((True, False) if fix else (False, True)))
        (first * second).sum().backward()
    return [model]


@fault("hidden-write", "resize-first")
def resized(fix):
    def compute(net, x):
        if len(net.gain) != 3:
            net.gain.data = torch.ones(3)
        return net.second(net.first(x)) * net.gain[None]

    net = Net(compute)
    net.gain = nn.Parameter(torch.ones(1))
    if fix:
        net(batch())
    return trained(net)


def run_block(block, x, fix, reentrant=False, **options):
    return block(x) if fix == "no-checkpoint" else checkpoint(block, x, use_reentrant=reentrant, **options)


@fault("recomputation-differs", "stateless-checkpoint", "no-checkpoint")
def block_with_state(fix):
    def compute(net, x):
        def block(x):
            scale = copy if fix == "stateless-checkpoint" else net.scale.mul_(0.5).clone()
            return (net.second(x) * scale).tanh()

        copy = net.scale.mul_(0.5).clone() if fix == "stateless-checkpoint" else None
        return run_block(block, net.first(x), fix)

    return trained(Net(compute))


@fault("recomputation-differs", "keep-random-state", "no-checkpoint")
def block_with_dropout(fix):
    def compute(net, x):
        block = nn.Sequential(nn.Dropout(), net.second)
        return run_block(block, net.first(x), fix, reentrant=True, preserve_rng_state=bool(fix))

    return trained(Net(compute))


@fault("ready-twice", "non-reentrant")
def checkpointed_twice(fix):
    def compute(net, x):
        x = net.first(x)
        for _ in range(2):
            x = checkpoint(net.second, x, use_reentrant=not fix)
        return x

    return trained(Net(compute))


@fault("ready-twice", "one-forward", "backward-each")
def a_head_for_each_forward(fix):
    def compute(net, x, *heads):
        return [(net.first, net.second)[head](x) for head in heads]

    model = wrap(Net(compute), find_unused_parameters=True)
    for _ in steps(model):
        if fix == "backward-each":
            for head in (0, 1):
                model(batch(), head)[0].square().sum().backward()
        else:
            outputs = model(batch(), 0, 1) if fix else [*model(batch(), 0), *model(batch(), 1)]
            sum(outputs).square().sum().backward()
    return [model]


@fault("ready-twice", "inside-forward")
def head_used_outside(fix):
    model = wrap(
        Net(lambda net, x: net.second(net.first(x)) if fix else net.first(x)), find_unused_parameters=True
    )
    for _ in steps(model):
        output = model(batch())
        (output if fix else model.module.second(output)).square().sum().backward()
    return [model]


@fault("unused-parameters", "find-unused")
def sometimes_skipped(fix):
    net = Net(lambda net, x, step: net.first(x) if step == 1 else net.second(net.first(x)))
    return trained(net, fix, lambda step: (batch(), step))


def frozen(net, fix):
    net.second.requires_grad_(fix != "freeze-unused")
    return net


@fault("unused-parameters", "find-unused", "freeze-unused")
def skipped_at_first(fix):
    net = Net(lambda net, x, step: net.first(x) if step == 0 else net.second(net.first(x)))
    return trained(frozen(net, fix), fix, lambda step: (batch(), step))


@fault("unused-parameters", "use-output", "freeze-unused")
def output_left_out(fix):
    model = wrap(frozen(Net(lambda net, x: (net.first(x), net.second(x))), fix))
    for _ in steps(model):
        main, side = model(batch())
        (main + side if fix == "use-output" else main).square().sum().backward()
    return [model]


@fault("unused-parameters", "keep-graph", "freeze-unused")
def detached(fix):
    def compute(net, x):
        hidden = net.second(x)
        return net.first(hidden if fix == "keep-graph" else hidden.detach())

    return trained(frozen(Net(compute), fix))


@fault("unused-parameters", "keep-graph", "freeze-unused")
def under_no_grad(fix):
    def compute(net, x):
        with torch.set_grad_enabled(fix == "keep-graph"):
            hidden = net.second(x)
        return net.first(hidden)

    return trained(frozen(Net(compute), fix))


@fault("unused-parameters", "non-reentrant")
def checkpoint_of_plain_inputs(fix):
    return trained(Net(lambda net, x: net.first(checkpoint(net.second, x, use_reentrant=not fix))))


@fault("unused-parameters", "non-reentrant")
def checkpoint_hidden_by_find_unused(fix):
    net = Net(lambda net, x: net.first(checkpoint(net.second, x, use_reentrant=not fix)))
    return trained(net, find_unused_parameters=True)


@fault("unused-parameters", "autocast-without-cache")
def cast_under_no_grad(fix):
    def compute(net, x):
        with torch.autocast("cpu", cache_enabled=not fix):
            with torch.no_grad():
                guess = net.second(x)
            hidden = net.second(x + guess).float()
        return net.first(hidden)

    return trained(Net(compute))


@fault("ready-twice", "one-backward")
def two_losses_of_one_forward(fix):
    model = wrap(Net(lambda net, x: (hidden := net.first(x), net.second(hidden))))
    for _ in steps(model):
        hidden, output = model(batch())
        if not fix:
            hidden.square().sum().backward(retain_graph=True)
        (output.square().sum() + bool(fix) * hidden.square().sum()).backward()
    return [model]


@fault("static-graph-changed", "dynamic-graph")
def layer_joins_late(fix):
    net = Net(lambda net, x, step: net.first(x) if step < 2 else net.second(net.first(x)))
    return trained(net, fix, lambda step: (batch(), step), static_graph=not fix)


@fault("static-graph-changed", "no-static-graph")
def static_graph_accumulates(fix):
    model = wrap(mlp(), static_graph=not fix)
    for _ in steps(model):
        with model.no_sync():
            model(batch()).sum().backward()
        model(batch()).sum().backward()
    return [model]


@fault("collective-mismatch", "module-alone")
def validation_on_rank_0(fix):
    (model,) = trained(normed())
    if dist.get_rank() == 0:
        with torch.no_grad():
            (model.module if fix else model).eval()(batch())
    return [model]


@fault("collective-mismatch", "same-batch-count", "join")
def uneven_shards(fix):
    model = wrap(mlp())
    with model.join(enable=fix == "join"):
        for _ in steps(model, count=2 + dist.get_rank() * (fix != "same-batch-count")):
            model(batch()).square().sum().backward()
    return [model]


@fault("collective-mismatch", "collectives-after-join")
def logging_inside_join(fix):
    model, total = wrap(mlp()), torch.zeros(7)
    with model.join():
        for _ in steps(model, count=2 + dist.get_rank()):
            model(batch()).square().sum().backward()
            if not fix:
                dist.all_reduce(total)
    dist.all_reduce(total)
    return [model]


@fault("collective-mismatch", "same-backwards")
def skipped_batch(fix):
    model = wrap(mlp())
    for step in steps(model, count=4):
        loss, skips = model(batch()).square().sum(), torch.tensor(float((dist.get_rank(), step) == (1, 2)))
        if fix:
            dist.all_reduce(skips)
        if not skips:
            loss.backward()
    return [model]


@fault("collective-mismatch", "same-collectives")
def logging_on_rank_0(fix):
    models = trained(mlp())
    if fix or dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    return models


@fault("collective-mismatch", "start-both")
def ring(fix):
    models, other = trained(mlp()), 1 - dist.get_rank()
    if fix:
        calls = [dist.P2POp(call, torch.ones(2), other) for call in (dist.irecv, dist.isend)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
    else:
        dist.recv(torch.ones(2), other)
        dist.send(torch.ones(2), other)
    return models


@fault("collective-mismatch", "same-groups")
def group_made_on_one_rank(fix):
    models = trained(mlp())
    if fix or dist.get_rank() == 0:
        dist.new_group([0, 1])
    dist.barrier()
    return models


@fault("collective-mismatch", "same-model")
def sized_by_own_data(fix):
    return trained(nn.Linear(3, 3 if fix else 2 + dist.get_rank()))


@fault("collective-mismatch", "same-sizes", "plain-attribute")
def growing_buffer(fix):
    net = Net(lambda net, x: net.second(net.first(x)))
    if fix == "plain-attribute":
        del net.scale
    model = wrap(net)
    for _ in steps(model):
        net.scale = torch.ones(9 if fix == "same-sizes" else 9 - 6 * dist.get_rank())
        model(batch()).square().sum().backward()
    return [model]


@fault("unsynced-gradients", "through-wrapper")
def around_the_wrapper(fix):
    model = wrap(mlp())
    for _ in steps(model):
        (model if fix else model.module)(batch()).square().sum().backward()
    return [model]


@fault("unsynced-gradients", "last-outside-no-sync")
def teacher_after_no_sync(fix):
    model = wrap(mlp())
    for _ in steps(model):
        with nullcontext() if fix else model.no_sync():
            student = model(batch())
        with torch.no_grad():
            teacher = model(batch())
        (student - teacher).square().sum().backward()
    return [model]


@fault("unsynced-gradients", "forward-each")
def second_backward(fix):
    model = wrap(mlp())
    for _ in steps(model):
        losses = (model(batch()).square().sum() for _ in range(2))
        for loss in losses if fix else list(losses):
            loss.backward()
    return [model]


@fault("unsynced-gradients", "wrap-everything")
def head_with_its_own_optimizer(fix):
    model, head = wrap(mlp()), wrap(mlp()) if fix else mlp()
    for _ in zip(steps(model), steps(head), strict=True):
        head(model(batch())).square().sum().backward()
    return [model, head]


@fault("unsynced-gradients", "wrap-last")
def converted(fix):
    model = wrap(mlp().double()) if fix else wrap(mlp()).double()
    for _ in steps(model, count=1):
        model(batch().double()).square().sum().backward()
    return [model]


@fault("unsynced-gradients", "keep-wrapper")
def wrapper_dropped(fix):
    net = mlp()
    net = [wrap(net), net][not fix]
    gc.collect()
    for _ in steps(net):
        net(batch()).square().sum().backward()
    return [net]


@fault("unsynced-gradients", "use-backward")
def gradients_assigned(fix):
    model = wrap(mlp())
    for _ in steps(model, count=1):
        loss, weights = model(batch()).square().sum(), list(model.parameters())
        if fix:
            loss.backward()
        for weight, gradient in () if fix else zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
    return [model]


@fault("unsynced-gradients", "freeze-after-wrap")
def unfrozen(fix):
    net = mlp()
    net[0].requires_grad_(False)
    model = wrap(net)
    net.requires_grad_(True)
    model = wrap(net) if fix else model
    for _ in steps(model):
        model(batch()).square().sum().backward()
    return [model]


@fault("ranks-diverge", "same-writes")
def noise_on_the_weights(fix):
    model = wrap(mlp())
    for _ in steps(model):
        model.module[0].bias.data.add_(torch.randn(3))
        if fix:
            dist.broadcast(model.module[0].bias.data, 0)
        model(batch()).square().sum().backward()
    return [model]


@fault("ranks-diverge", "same-settings")
def scheduler_on_rank_0(fix):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(3):
        model(batch()).square().sum().backward()
        optimizer.step()
        if fix or dist.get_rank() == 0:
            scheduler.step()
    return [model]


@fault("ranks-diverge", "same-steps")
def step_skipped(fix):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        model(batch()).square().sum().backward()
        skips = torch.tensor(float((dist.get_rank(), step) == (1, 1)))
        if fix:
            dist.all_reduce(skips)
        if not skips:
            optimizer.step()
    return [model]


@fault("ranks-diverge", "same-update")
def clipped_on_rank_0(fix):
    model = wrap(mlp())
    for _ in steps(model):
        model(batch()).square().sum().backward()
        if fix or dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return [model]


@fault("ranks-diverge", "same-writes")
def frozen_layer_loaded_on_rank_0(fix):
    net = mlp()
    net[0].requires_grad_(False)
    model, pretrained = wrap(net), nn.Linear(3, 3)
    if dist.get_rank() == 0:
        net[0].load_state_dict(pretrained.state_dict())
    for weight in net[0].parameters() if fix else ():
        dist.broadcast(weight, 0)
    for _ in steps(net[2]):
        model(batch()).square().sum().backward()
    return [model]


@fault("collective-mismatch", "same-reduction")
def sum_against_max(fix):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.SUM if fix or dist.get_rank() == 0 else dist.ReduceOp.MAX)
    return trained(mlp())


@fault("non-finite-weights", "lower-rate")
def rate_too_high(fix):
    model = wrap(nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 if fix else 100)
    for _ in range(20):
        optimizer.zero_grad()
        model(batch()).square().sum().backward()
        optimizer.step()
    return [model]


@fault("non-finite-weights", "finite-loss", "skip-non-finite")
def root_of_zero(fix):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        squares = model(batch()).square().sum() * ((step, dist.get_rank()) != (1, 1))
        (squares + 1e-8 * (fix == "finite-loss")).sqrt().backward()
        if fix != "skip-non-finite" or nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
    return [model]


@fault("non-finite-weights", "optimizer-settings")
def adam_on_float16_weights(fix):
    model = wrap(nn.Linear(3, 3).half())
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-4 if fix else 1e-8)
    (model(batch().half()).sum() * 1e-4).backward()
    optimizer.step()
    return [model]


@fault("unsynced-gradients", "step-after-backward")
def stepped_in_a_hook(fix):
    model = wrap(nn.Linear(3, 3, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if not fix:
        model.module.weight.register_post_accumulate_grad_hook(lambda weight: optimizer.step())
    model(batch()).square().sum().backward()
    if fix:
        optimizer.step()
    return [model]


@fault("collective-mismatch", "same-collectives")
def logging_before_backward(fix):
    model = wrap(mlp())
    for _ in steps(model):
        loss = model(batch()).square().sum()
        if fix or dist.get_rank() == 0:
            dist.barrier()
        loss.backward()
    return [model]


@fault("collective-mismatch", "same-arguments")
def each_rank_is_the_source(fix):
    models = trained(mlp())
    dist.broadcast(torch.ones(1), 0 if fix else 1 - dist.get_rank())
    return models


@fault("collective-mismatch", "same-batch-count")
def two_models_in_join(fix):
    first, second = wrap(mlp()), wrap(mlp())
    with Join([first, second]):
        for _ in steps(first, second, count=1 + dist.get_rank() * (not fix)):
            (first(batch()) + second(batch())).square().sum().backward()
    return [first, second]


@fault("collective-mismatch", "join-everywhere")
def join_on_rank_0(fix):
    model = wrap(mlp())
    with model.join() if fix or dist.get_rank() == 0 else nullcontext():
        for _ in steps(model, count=1 + dist.get_rank()):
            model(batch()).square().sum().backward()
    return [model]


@fault("recomputation-differs", "stateless-checkpoint", "no-checkpoint")
def block_with_a_cache(fix):
    def compute(net, x):
        def block(x):
            own = list(cache) if fix == "stateless-checkpoint" else cache
            own.append(net.second(x))
            return torch.cat(own).tanh()

        cache = []
        return run_block(block, net.first(x), fix)

    return trained(Net(compute))


@fault("unused-parameters", "freeze-unused", "find-unused")
def frozen_after_wrapping(fix):
    model = wrap(frozen(Net(lambda net, x: net.second(net.first(x))), fix), fix)
    model.module.second.requires_grad_(False)
    for _ in steps(model):
        model(batch()).square().sum().backward()
    return [model]


ROWS = torch.arange(48.0).view(16, 3).sin()


def trained_on(batches):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs in batches:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return [model]


def epochs(sampler, sets_epoch):
    loader = DataLoader(ROWS, batch_size=4, sampler=sampler, shuffle=sampler is None)
    for epoch in range(2):
        if sets_epoch:
            sampler.set_epoch(epoch)
        yield from loader


@fault("same-batches", "distributed-sampler")
def no_sampler(fix):
    torch.manual_seed(0)
    return trained_on(epochs(DistributedSampler(ROWS) if fix else None, sets_epoch=fix))


@fault("same-batches", "split-by-rank")
def whole_stream(fix):
    class Stream(IterableDataset):
        def __iter__(self):
            return islice(ROWS, dist.get_rank(), None, dist.get_world_size()) if fix else iter(ROWS)

    return trained_on(DataLoader(Stream(), batch_size=4))


@fault("same-order", "set-epoch")
def no_set_epoch(fix):
    return trained_on(epochs(DistributedSampler(ROWS), sets_epoch=fix))


@fault("same-draws", "seed-by-rank")
def one_seed(fix):
    torch.manual_seed(7 + dist.get_rank() * bool(fix))
    return trained_on(rows + torch.randn_like(rows) for rows in epochs(DistributedSampler(ROWS), True))


@fault("gather-cuts-gradient", "collective-with-backward", "sum-in-backward")
def gathered_negatives(fix):
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, own):
            parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, own)
            return tuple(parts)

        @staticmethod
        def backward(ctx, *gradients):
            total = torch.stack(gradients)
            if fix:
                dist.all_reduce(total)
            return total[dist.get_rank()]

    gather = torch.distributed.nn.functional.all_gather if fix == "collective-with-backward" else Gather.apply
    model = wrap(mlp())
    for _ in steps(model):
        everyone = torch.cat(gather(model(batch())))
        (everyone @ everyone.T).logsumexp(1).mean().backward()
    return [model]
