"""A collective inside the loss is a finding only if the other ranks' gradients do not come back through it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as with_backward
from diagnose.many_jobs import blamed_code, record_all
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ddpviz
from ddpviz.diagnose.cut_collectives import lines_cut_on_one_rank
from ddpviz.emulate.sync_batch_norm import sync_batch_norm_on_cpu
from ddpviz.trace.parsed import parse


def gathered(own, **options):
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    if work := dist.all_gather(parts, own, **options):
        work.wait()
    return parts


@torch.no_grad()  # Gloo refuses a tensor with a graph otherwise
def into_one_tensor(own):
    everyone = own.new_empty(dist.get_world_size() * len(own), 3)
    dist.all_gather_into_tensor(everyone, own)
    return everyone


def summed(own, op=dist.ReduceOp.SUM):
    dist.all_reduce(own, op)
    return own


def put_back(own, sent):
    parts = gathered(sent)
    parts[dist.get_rank()] = own
    return torch.cat(parts)


def assigned(own):
    everyone = into_one_tensor(own.detach())
    everyone[4 * dist.get_rank() :][:4] = own
    return everyone


@torch.no_grad()
def without_grad(own):
    return torch.cat(gathered(own))


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        return torch.stack(gathered(own))

    @staticmethod
    def backward(ctx, gradients):
        return gradients[dist.get_rank()]


class GatherAndSum(Gather):
    @staticmethod
    def backward(ctx, gradients):
        return summed(gradients.clone())[dist.get_rank()]


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(own):
        return summed(own.clone())

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        return own / summed(own.abs().mean())

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def scores(queries, keys):
    return (queries @ keys.reshape(-1, 3).T).logsumexp(1).mean()


def beside(_, loss):
    return loss


def soft_targets(own):
    with torch.no_grad():
        return torch.cat(gathered(own)).softmax(0)


def backward_by_hand(own):
    everyone = torch.stack(gathered(own)).requires_grad_()
    everyone.square().sum().backward()
    return (own * summed(everyone.grad)[dist.get_rank()]).sum()


def sum_with_a_hook(own):
    total = summed(own.T @ own)
    total.register_hook(lambda gradient: summed(gradient.clone()))
    return total.square().sum()


AVG, MAX = dist.ReduceOp.AVG, dist.ReduceOp.MAX
# Each is a loss of the model's output. The flag says whether a run on one rank has the cut too.
CUT = {
    "gather": (lambda z: scores(z, torch.cat(gathered(z))), True),
    "async": (lambda z: scores(z, torch.cat(gathered(z, async_op=True))), True),
    "one tensor": (lambda z: scores(z, into_one_tensor(z).tanh()), True),
    "helper under no_grad": (lambda z: scores(z, without_grad(z)), True),
    "own part put back": (lambda z: scores(z, put_back(z, z)), False),
    "detached and put back": (lambda z: scores(z, put_back(z, z.detach().clone())), False),
    "own part assigned": (lambda z: scores(z, assigned(z)), False),
    "function": (lambda z: scores(z, Gather.apply(z)), False),
    "function with setup_context": (lambda z: Sum.apply(z.T @ z).square().sum(), False),
    "sum": (lambda z: summed(z.T @ z).div_(8).square().sum(), False),
    "summed loss, divided": (lambda z: summed(z.square().mean()) / 2, False),
    "in a checkpoint": (
        lambda z: checkpoint(lambda z: scores(z, put_back(z, z)), z, use_reentrant=False),
        False,
    ),
}
HEALTHY = {
    "torch's gather": lambda z: scores(z, torch.cat(with_backward.all_gather(z))),
    "torch's sum": lambda z: with_backward.all_reduce(z.T @ z).square().sum(),
    "function that sums": lambda z: scores(z, GatherAndSum.apply(z)),
    "function with a statistic": lambda z: Rescale.apply(z).square().sum(),
    "function for a metric": lambda z: beside(Gather.apply(z).mean(), z.square().sum()),
    "gathered metric": lambda z: beside(scores(z, torch.cat(gathered(z))).item(), z.square().sum()),
    "summed copy of the loss": lambda z: beside(summed((loss := z.square().sum()).clone()), loss),
    "summed loss": lambda z: summed(z.square().mean()),
    "count": lambda z: z.square().sum() / summed((z > -9).sum().float()),
    "maximum": lambda z: (z - summed(z.max().clone(), MAX)).exp().sum(),
    "keys without a graph": lambda z: scores(z, without_grad(z.detach().tanh())),
    "detached on purpose": lambda z: scores(z, torch.cat(gathered(z)).detach()),
    "targets": lambda z: scores(z, soft_targets(z)),
    "indices": lambda z: z[torch.cat(gathered(z)).argmax(1)].sum(),
    "backward by hand": backward_by_hand,
    "sum with a hook": sum_with_a_hook,
}
# Not every release of Gloo has AVG.
MEANS = {
    "mean, one loss": lambda z: summed(z.T @ z, AVG).square().sum(),
    "mean, own losses": lambda z: (z - summed(z.mean(0), AVG)).pow(3).sum(),
}


def train(loss_of, rank, net=None, group=None):
    model = DDP(net or nn.Linear(3, 3), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model(torch.randn(4, 3))).backward()
        optimizer.step()


def shared_batch_norm(rank):
    with sync_batch_norm_on_cpu():
        train(lambda z: z.pow(3).sum(), rank, nn.Sequential(nn.Linear(3, 3), nn.SyncBatchNorm(3)))


def shared_batch_norm_first(rank):
    with sync_batch_norm_on_cpu():
        train(lambda z: z.pow(3).sum(), rank, nn.SyncBatchNorm(3))


def tensor_parallel(rank):
    train(
        lambda z: Sum.apply(z).square().sum(), rank, group=[dist.new_group([each]) for each in (0, 1)][rank]
    )


def with_average(loss_of, rank):
    try:
        summed(torch.ones(1), AVG)
    except RuntimeError:
        return
    train(loss_of, rank)


@pytest.fixture(scope="module")
def runs():
    losses = {name: loss for name, (loss, _) in CUT.items()} | HEALTHY
    jobs = {name: partial(train, loss) for name, loss in losses.items()}
    jobs |= {name: partial(with_average, loss) for name, loss in MEANS.items()}
    return record_all(
        jobs
        | {
            "SyncBatchNorm": shared_batch_norm,
            "first SyncBatchNorm": shared_batch_norm_first,
            "tensor parallel": tensor_parallel,
        }
    )


@pytest.mark.parametrize("name", CUT)
def test_a_cut_is_a_note_at_the_collectives_line(runs, name):
    (finding,) = runs[name].findings
    assert (finding.cause, finding.severity, finding.ranks) == ("gather-cuts-gradient", "note", [0, 1])
    assert "dist.all_" in blamed_code(runs[name], finding) and "ddpviz one-device" in finding.explanation
    assert bool(lines_cut_on_one_rank(parse(runs[name].trace))) == CUT[name][1]


@pytest.mark.parametrize("name", [*HEALTHY, "SyncBatchNorm", "first SyncBatchNorm", "tensor parallel"])
def test_a_healthy_collective_is_no_finding(runs, name):
    assert runs[name].diagnosis.saw_ddp and runs[name].findings == []


def test_a_mean_over_the_ranks_is_cut_only_if_their_losses_differ(runs):
    if not runs["mean, one loss"].diagnosis.saw_ddp:
        pytest.skip("this Gloo has no ReduceOp.AVG")
    assert [[each.cause for each in runs[name].findings] for name in MEANS] == [[], ["gather-cuts-gradient"]]


def lengths_against_one_device(rank):
    examples = torch.arange(24.0).view(8, 3).sin()

    def gradient(wrap, inputs, join):
        torch.manual_seed(0)
        model = wrap(nn.Linear(3, 3, bias=False))
        everyone = join(model(inputs)).reshape(8, 3)
        scores(everyone, everyone).backward()
        return next(model.parameters()).grad

    alone = gradient(lambda net: net, examples, lambda z: z)
    joins = Gather.apply, GatherAndSum.apply, lambda z: torch.cat(with_backward.all_gather(z))
    return [(gradient(DDP, examples.chunk(2)[rank], join) / alone).flatten().tolist() for join in joins]


def test_the_cut_halves_the_gradient_and_each_fix_gives_one_devices():
    cut, *fixed = ddpviz.run(lengths_against_one_device, device="cpu").results[0]
    assert cut == pytest.approx([0.5] * 9, rel=1e-3)
    assert fixed == [pytest.approx([1] * 9, rel=1e-3)] * 2
