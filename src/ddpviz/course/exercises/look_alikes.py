"""Lesson 12."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD

from ddpviz.api.result import Run
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.steps import Task, judge, run_answer
from ddpviz.trace.phrases import percent

Answer = Callable[..., Any]


def weights_of(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach()


def refuse_faults(run: Run) -> None:
    """A run that ended well may still have swallowed an error, or used an overwritten tensor."""
    for finding in run.findings:
        if finding.severity == "error":
            raise NotYet(f"The error still happens, and your code hides it. {finding.summary}", run)
        if finding.severity == "wrong":
            raise NotYet(f"It runs, but is silently wrong. {finding.summary}\n{finding.explanation}", run)


def _padded_batch(rank: int) -> list[Tensor]:
    return [torch.randn(8, 4), torch.arange(4) >= torch.randint(2, 5, (8, 1))]


def _attention_loss(net: nn.Module, values: Tensor, is_padding: Tensor) -> Tensor:
    weights = net(values).softmax(dim=1) * ~is_padding
    return ((weights * values).sum(dim=1) - 1).square().mean()


@exercise("repair-masked-weights")
def fix_masked_weights(attention_step: Answer) -> str:
    judge(attention_step, Task(lambda: nn.Linear(4, 4), _padded_batch, _attention_loss))
    return "Softmax's saved output now reaches backward whole, and the gradient is that of the masked loss."


def _moves(rank: int, build: Callable[[], list[nn.Module]], train: Callable[..., Any]) -> list[Tensor]:
    """How far `train(*models, *optimizers)` moves the weights of each wrapped model."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank)
    models = [DistributedDataParallel(net) for net in build()]
    before = [weights_of(model) for model in models]
    train(*models, *(SGD(model.parameters(), lr=0.5) for model in models))
    return [weights_of(model) - start for model, start in zip(models, before, strict=True)]


def _trained(trial: Callable[[int, Answer], list[Tensor]], step: Answer) -> list[Tensor]:
    if not callable(step):
        raise NotYet("Pass the function itself, without calling it.")
    run = run_answer(trial, step)
    refuse_faults(run)
    results: list[Any] = run.results
    first, second = results
    if distance(torch.cat(second), torch.cat(first)) > TOLERANCE:
        raise NotYet(
            "It runs, but the ranks end with different weights. Each backward needs a forward of its own "
            "through the wrapper, or its gradients are not averaged."
        )
    return first


class Generator(nn.Linear):
    """A finding calls a model by its class."""


class Critic(nn.Sequential):
    pass


def _play(rank: int, gan_step: Answer) -> list[Tensor]:
    def players() -> list[nn.Module]:
        return [Generator(2, 4), Critic(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))]

    def two_rounds(*arguments: Any) -> None:  # the second shows gradients left over from the first
        for noise, real in zip(torch.randn(2, 8, 2), torch.randn(2, 8, 4), strict=True):
            gan_step(*arguments, noise, real)

    return _moves(rank, players, two_rounds)


def _gan_step_in(order: str) -> Answer:
    def gan_step(generator: Any, critic: Any, for_generator: SGD, for_critic: SGD, *batch: Tensor) -> None:
        noise, real = batch
        turns = [
            (for_generator, lambda: -critic(generator(noise)).mean()),
            (for_critic, lambda: critic(generator.module(noise).detach()).mean() - critic(real).mean()),
        ]
        for optimizer, loss in turns[::-1] if order == "critic first" else turns:
            optimizer.zero_grad()
            loss().backward()
            if order in ("critic first", "generator first"):
                optimizer.step()
        if order == "together":
            for_generator.step()
            for_critic.step()

    return gan_step


@cache
def _moves_in(order: str) -> Tensor:
    return torch.cat(_trained(_play, _gan_step_in(order)))


@exercise("repair-step-order")
def fix_step_order(gan_step: Answer) -> str:
    moves = _trained(_play, gan_step)
    for name, move in zip(("generator", "critic"), moves, strict=True):
        if not move.any():
            raise NotYet(
                f"It runs, but the {name} never learns. Does a gradient reach it, and is it stepped?"
            )
    for order, how in {
        "critic first": "The critic steps, and the generator then plays against its new weights.",
        "together": "Each network learns against the other's old weights.",
        "generator first": "The generator steps, and the critic then scores its new samples.",
    }.items():
        if distance(torch.cat(moves), _moves_in(order)) <= TOLERANCE:
            return f"{how} No step falls between a forward and its backward."
    raise NotYet(
        "It runs, but the networks do not each step once on their own loss. The generator's backward "
        "leaves gradients in the critic too: are they kept out of the critic's step?"
    )


def _read(rank: int, read_in_chunks: Answer) -> list[Tensor]:
    def train(model: nn.Module, optimizer: SGD) -> None:
        read_in_chunks(model, optimizer, torch.randn(3, 8, 4), torch.zeros(8, 5))

    return _moves(rank, lambda: [nn.RNNCell(4, 5)], train)


def _truncated(model: nn.Module, optimizer: SGD, chunks: Tensor, state: Tensor) -> None:
    for chunk in chunks:
        optimizer.zero_grad()
        state = model(chunk, state)
        state.square().mean().backward()
        optimizer.step()
        state = state.detach()


@exercise("repair-carried-state")
def fix_carried_state(read_in_chunks: Answer) -> str:
    error = distance(_trained(_read, read_in_chunks)[0], _trained(_read, _truncated)[0])
    if error > TOLERANCE:
        raise NotYet(
            f"It runs, but what it learns is {percent(error)} away from what it should. Does each chunk "
            "still start from the last one's state, and end with a step on its own gradient?"
        )
    return "The state's values are carried on and its graph is not, so no backward meets a stepped weight."
