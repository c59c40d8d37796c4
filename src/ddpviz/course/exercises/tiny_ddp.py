"""The learner's own DDP: its short form in lesson 2, and its parts in lesson 3."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.run import run_unchecked
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, Reply, exercise
from ddpviz.course.exercises.steps import run_answer, why_it_failed
from ddpviz.course.exercises.two_forwards import small_net
from ddpviz.trace.events import Collective
from ddpviz.trace.messages import is_inplace_error

RANKS = 3  # with two, dividing by a fixed 2 would pass


def _flat(tensors: Iterable[Any]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def _both_gradients(rank: int, average: Callable[[nn.Module], Any]) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    net = small_net().double()
    real = DistributedDataParallel(deepcopy(net))
    torch.manual_seed(1 + rank)
    batch = torch.randn(8, 4, dtype=torch.float64)
    for model in (real, net):
        model(batch).square().mean().backward()
    average(net)
    return _flat(weight.grad for weight in net.parameters()), _flat(
        weight.grad for weight in real.parameters()
    )


@exercise("average-the-gradients")
def average_the_gradients(average: Callable[[nn.Module], Any]) -> str:
    _require_the_mean(run_answer(_both_gradients, average, world_size=RANKS).results)
    return f"On {RANKS} ranks, your gradients are those of the real DDP."


def _require_the_mean(results: list[tuple[Tensor, Tensor]]) -> None:
    """`results` has each rank's own gradient, and the real DDP's."""
    own, real = results[0]
    if any(distance(other, own) > TOLERANCE for other, _ in results):
        raise NotYet(
            "The ranks still have different gradients. Each `parameter.grad` has to go through a collective, "
            "which writes into the tensor that you pass."
        )
    if distance(own, real * RANKS) <= TOLERANCE:
        raise NotYet(
            "The ranks agree, but on the sum. DDP gives the mean, so that more ranks do not mean bigger steps."
        )
    if distance(own / own.norm(), real / real.norm()) > TOLERANCE:
        raise NotYet(
            "The ranks agree, but not on the mean. Every rank's gradient must count: a broadcast keeps only one."
        )
    if distance(own, real) > TOLERANCE:
        raise NotYet(
            f"The direction is right, but not the size. This check has {RANKS} ranks: ask for the number."
        )


def _beside_the_real_one(rank: int, wrapper: Callable[[nn.Module], Any]) -> dict[str, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    net = small_net().double()
    real, own = DistributedDataParallel(deepcopy(net)), wrapper(net)
    torch.manual_seed(1 + rank)
    for batch in torch.randn(2, 8, 4, dtype=torch.float64):
        for model in (real, own):
            model.zero_grad()
            model(batch).square().mean().backward()
        own.average_gradients()
    gradients = [_flat(weight.grad for weight in model.parameters()) for model in (net, real)]
    return {
        "buffers": (_flat(net.buffers()), _flat(real.buffers())),
        "gradients": (gradients[0], gradients[1]),
    }


def _called_twice(rank: int, wrapper: Callable[[nn.Module], Any]) -> None:
    torch.manual_seed(rank)
    model = wrapper(small_net())
    (model(torch.randn(8, 4)) - model(torch.randn(8, 4))).square().mean().backward()


@exercise("write-your-own-ddp")
def write_your_own_ddp(wrapper: Callable[[nn.Module], Any]) -> Reply:
    if not isinstance(wrapper, type):
        raise NotYet("Pass the class itself, without calling it.")
    results = run_answer(_beside_the_real_one, wrapper, world_size=RANKS).results
    if any(distance(*result["buffers"]) > TOLERANCE for result in results):
        raise NotYet(
            "Line 1: the buffers are not those of the real DDP. Before each forward, every rank's `buffer` must "
            "get the values in `message`."
        )
    try:
        _require_the_mean([result["gradients"] for result in results])
    except NotYet as reason:
        raise NotYet(f"The buffers are right. Line 2: {reason}") from None
    run = run_unchecked(_called_twice, wrapper, device="cpu", timeout=20)
    if run.outcome == "ok":
        raise NotYet(
            "It trains as the real DDP does, and two forwards raise nothing, because your write does not bump the "
            "version. You have written DDP as it is from 2.12. Now use a write that autograd counts."
        )
    if not (run.findings and is_inplace_error(run.error)):
        raise NotYet(f"With two forwards it fails in another way. {why_it_failed(run)}")
    message = (
        "It trains as the real DDP does. Called twice, it raises the same error, and the write is yours."
    )
    return Reply(True, message, run, "timeline")


def _sync_between_forwards(rank: int, sync: Callable[[nn.Module], Any]) -> tuple[Tensor, Tensor, bool]:
    torch.manual_seed(rank)
    net = small_net()
    loss = net(torch.randn(8, 4)).square().mean()
    before = _flat(net.buffers())
    sync(net)
    after = _flat(net.buffers())
    try:
        (loss + net(torch.randn(8, 4)).square().mean()).backward()
    except RuntimeError as error:
        if not is_inplace_error(str(error)):
            raise
        return before, after, True
    return before, after, False


@exercise("sync-in-one-broadcast")
def sync_in_one_broadcast(sync: Callable[[nn.Module], Any]) -> str:
    run = run_answer(_sync_between_forwards, sync)
    rank_0s = run.results[0][0]
    if any(distance(after, rank_0s) > 1e-6 for _, after, _ in run.results):
        raise NotYet(
            "Afterwards, not every rank has rank 0's buffers. Did you copy the pieces of the message back?"
        )
    sent = [event for event in run.trace.ranks[0].events if isinstance(event, Collective)]
    if len(sent) > 2:  # real DDP, too, sends one message for each of the two data types
        raise NotYet(f"The buffers arrive, but in {len(sent)} messages. Pack them into one tensor first.")
    if not all(raised for _, _, raised in run.results):
        raise NotYet(
            "The buffers arrive, but backward does not raise on every rank. Write into each existing buffer with "
            "`copy_`, on rank 0 too. `.data`, or replacing the buffer, leaves its counter alone."
        )
    return (
        "One message, a `copy_` into each buffer, and backward raises on both ranks. That is DDP up to 2.11."
    )
