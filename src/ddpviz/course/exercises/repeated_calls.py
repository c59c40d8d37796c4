"""Lessons 7 to 9."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.cases.gan import bce
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.steps import Task, judge_fix, run_answer
from ddpviz.trace.events import AllReduce, Forward, Unrecorded
from ddpviz.trace.messages import parse_inplace_error
from ddpviz.trace.phrases import percent


def require_function(answer: object) -> None:
    if not callable(answer) or isinstance(answer, nn.Module):
        raise NotYet("Pass the function itself, without calling it.")


def _count(run: Run, kind: type) -> int:
    return sum(isinstance(event, kind) for event in run.trace.ranks[0].events)


def _image_net(make_norm: Callable[[int], nn.Module] = nn.BatchNorm2d, outputs: int = 10) -> nn.Sequential:
    """For 3 x 8 x 8 images. Its widths are multiples of 32, to suit any usual GroupNorm."""
    first = [nn.Conv2d(3, 32, 3, stride=2), make_norm(32), nn.LeakyReLU(0.2)]
    second = [nn.Conv2d(32, 64, 2), make_norm(64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64 * 2 * 2, outputs))


_CLASSIFY = Task(
    _image_net,
    lambda rank: [torch.randn(6, 3, 8, 8) * (1 + rank), torch.randint(10, (6,))],
    lambda net, images, labels: F.cross_entropy(net(images), labels),
)


def _wrapping_first(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda net, *batch: step(DistributedDataParallel(net), *batch)


def _returns_mirrored_scores(rank: int, step: Callable[..., Any]) -> bool:
    net, (images, labels) = _CLASSIFY.prepare(rank)
    right = copy.deepcopy(net)(images.flip(3))
    scores = _wrapping_first(step)(net, images, labels)
    return isinstance(scores, Tensor) and distance(scores.detach(), right.detach()) <= TOLERANCE


@exercise("keep-the-second-look")
def keep_the_second_look(step: Callable[..., Any]) -> str:
    require_function(step)
    judge_fix(_wrapping_first(step), _CLASSIFY, width=10)
    if not all(run_answer(_returns_mirrored_scores, step, record=False).results):
        raise NotYet(
            "The gradient is right, but the step no longer returns the model's scores for the mirrored "
            "images, in train mode. Keep the second forward."
        )
    return "The mirrored images are still scored, and no broadcast overwrites what the first forward saved."


@exercise("bend-the-concatenation-rule")
def bend_the_concatenation_rule(second_view: Callable[[Tensor], Tensor]) -> str:
    require_function(second_view)
    net, (images, labels) = _CLASSIFY.prepare(0)
    other = second_view(images.clone())
    if not isinstance(other, Tensor) or other.shape != images.shape:
        raise NotYet(f"Return a tensor with the shape of `images`, here {list(images.shape)}.")
    if torch.allclose(other.double(), images, atol=1e-3):
        raise NotYet("That is the same batch again, or very nearly. Find one that differs.")

    def gradient(batch: Tensor) -> Tensor:
        loss = F.cross_entropy(net(batch)[: len(images)], labels)
        return parameters_to_vector(torch.autograd.grad(loss, list(net.parameters())))

    error = distance(gradient(torch.cat([images, other])), gradient(images))
    if error > TOLERANCE:
        raise NotYet(
            f"Joined to that batch, the gradient is {percent(error)} away from the original. At some "
            "BatchNorm, your batch has another mean or variance than `images` has."
        )
    return (
        "Your batch differs, yet every BatchNorm sees the same mean and variance, so the gradient is exact."
    )


def _judge_loss(net: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    return bce(net(real), 1) + bce(net(fake), 0)


def _real_and_fake(rank: int) -> list[Tensor]:
    return [torch.randn(6, 3, 8, 8) * (1 + rank), torch.rand(6, 3, 8, 8)]


def _discriminator(make_norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Sequential:
    return _image_net(make_norm, outputs=1).append(nn.Sigmoid())


def _reporters_step(rank: int, make_norm: Callable[[int], nn.Module]) -> tuple[bool, bool]:
    """Whether the layer normalises, and whether it does so as BatchNorm would."""
    torch.manual_seed(rank)
    model = DistributedDataParallel(_discriminator(make_norm))
    _judge_loss(model, *_real_and_fake(rank)).backward()
    layer, x = make_norm(32), torch.randn(6, 32, 4, 4)
    with torch.no_grad():
        y = layer(x.clone())
        normalises = bool(y.std() > 0) and distance(layer(10 * x), y) < 0.01
        return normalises, distance(y, nn.BatchNorm2d(32)(x)) < 1e-4


@exercise("replace-batchnorm")
def replace_batchnorm(make_norm: Callable[[int], nn.Module]) -> str:
    require_function(make_norm)
    if not isinstance(make_norm(32), nn.Module):
        raise NotYet("`make_norm` must return a layer: an instance of `nn.Module`.")
    if isinstance(make_norm(32), nn.SyncBatchNorm):
        raise NotYet(
            "That is a fix on two or more GPUs, but DDP refuses it on the CPU, where this is checked."
        )
    run = run_answer(_reporters_step, make_norm)
    results: list[Any] = run.results
    normalises, is_like_batch_norm = results[0]
    if run.findings or _count(run, Unrecorded):
        raise NotYet("It runs, but by keeping autograd from noticing. Use a layer that saves no buffer.")
    if not normalises:
        raise NotYet(
            "It runs, but that layer does not normalise: an input ten times as large changes its output."
        )
    if is_like_batch_norm:
        return (
            "It saves no buffer, and in training it computes what BatchNorm does. Check what it does in eval "
            "mode: without running statistics it goes on using the batch's."
        )
    return "It saves no buffer, so the step runs. But this is a different discriminator to train."


@exercise("average-once")
def average_once(step: Callable[..., Any]) -> str:
    require_function(step)
    run = judge_fix(_wrapping_first(step), Task(_discriminator, _real_and_fake, _judge_loss), width=1)
    if (times := _count(run, AllReduce)) > 1:
        raise NotYet(
            f"The gradient is right, but the ranks average it {times} times. DDP decides during a forward "
            "whether the backward after it will average."
        )
    return "The ranks average once, and both end with the gradient of the summed loss."


def _small_embedder() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16))


def _with_embedder(rank: int, step: Callable[..., Any]) -> None:
    torch.manual_seed(rank)
    step(_small_embedder(), *torch.randn(2, 8, 4))


@exercise("tell-another-story")
def tell_another_story(step: Callable[..., Any]) -> str:
    require_function(step)
    run = run_unchecked(_with_embedder, step, buffer_sync="bump", device="cpu", timeout=20)
    if run.outcome == "ok":
        raise NotYet("It runs. For once, the task is to make it fail.")
    if (found := parse_inplace_error(run.error)) is None:
        raise NotYet(f"It fails, but with another error: {(run.error or run.outcome)[:300]}")
    if (forwards := _count(run, Forward)) != 2:
        raise NotYet(f"Call the model exactly twice. The recording shows {forwards} forwards.")
    if [finding.cause for finding in run.findings] != ["buffer-broadcast"]:
        raise NotYet(
            "DDP's broadcast should be the only write between a save and backward. Make yours earlier."
        )
    if found != ([16], 5, 4):
        raise NotYet(
            f"Its tensor of shape {found.shape} {found.versions}. You need the buffer at version 5, with 4 expected."
        )
    return "Two forwards, and the same two numbers. The message counts writes, whoever made them."
