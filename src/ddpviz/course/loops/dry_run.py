"""Reaches the calls inside a learner's `loss`, whose source may be any shape or missing.

A dry run calls `loss` once, leaving no mark, to see what it passes to the net. Replaying it with
chosen outputs lets a fix make those calls in another order, or all at once.
"""

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ddpviz.comparison.blame import Refused
from ddpviz.comparison.layers import clone_buffers
from ddpviz.comparison.nested_tensors import leaves, map_tensors, refilled, tensors

Loss = Callable[[Any, Any], Tensor]
Answer = Callable[..., Any]  # (number of the call, *its arguments) -> its output


class Numbered:
    """Passes for `model`, but hands each call to `answer` with its number, counted from 1."""

    def __init__(self, model: nn.Module, answer: Answer) -> None:
        self.__model, self.__answer, self.__calls = model, answer, 0
        self.asked_for: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.__calls += 1
        return self.__answer(self.__calls, *args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        self.asked_for.add(name)
        return getattr(self.__model, name)


class RandomAndModes:
    """Where the random generators stand, and which layers are in train mode."""

    def __init__(self, model: nn.Module) -> None:
        self.modes = {layer: layer.training for layer in model.modules()}
        self._states: list[tuple[Callable[[Any], None], Any]] = [
            (torch.set_rng_state, torch.get_rng_state()),
            (random.setstate, random.getstate()),
        ]
        if torch.cuda.is_initialized():
            self._states.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
        if numpy := sys.modules.get("numpy"):
            self._states.append((numpy.random.set_state, numpy.random.get_state()))

    def restore(self) -> None:
        for set_state, state in self._states:
            set_state(state)
        for layer, training in self.modes.items():
            layer.training = training


@dataclass
class Call:
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs
    output: Any
    with_grad: bool
    before: RandomAndModes
    after: RandomAndModes


class DryRun:
    def __init__(self, model: Any, loss: Loss, batch: Any) -> None:
        self.model, self._loss, self.batch = model, loss, batch
        self.calls: list[Call] = []
        self.start = RandomAndModes(model)
        buffers = [
            (layer, name, buffer)
            for layer in model.modules()
            for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
        ]
        clone_buffers(model)
        net = Numbered(model, self._note)
        try:
            loss(net, map_tensors(torch.clone, batch))
        finally:
            self.start.restore()
            for layer, name, buffer in buffers:
                setattr(layer, name, buffer)
        self.needs_wrapper = bool(net.asked_for & {"module", "no_sync"})
        # Only where needed: a decorated forward, as in transformers, may refuse its own defaults.
        if len({(len(args), *kwargs) for args, kwargs in (call.inputs for call in self.calls)}) > 1:
            for call in self.calls:
                call.inputs = self._normalised(*call.inputs)

    def _note(self, call: int, /, *args: Any, **kwargs: Any) -> Any:
        inputs = map_tensors(torch.clone, (args, dict(sorted(kwargs.items()))))
        before = RandomAndModes(self.model)
        output = self.model.module(*args, **kwargs)
        kept = map_tensors(lambda tensor: tensor.detach().clone(), output)
        with_grad = any(tensor.requires_grad for tensor in tensors(output))
        self.calls.append(Call(inputs, kept, with_grad, before, RandomAndModes(self.model)))
        return output

    def _normalised(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same for `net(x)` and `net(input=x)`."""
        try:
            bound = signature(self.model.module.forward).bind(*args, **kwargs)
        except (TypeError, ValueError):
            return args, kwargs
        bound.apply_defaults()
        return bound.args, dict(sorted(bound.kwargs.items()))

    @property
    def last_call(self) -> int:
        """The last one that backward can reach."""
        return max((number for number, call in enumerate(self.calls, 1) if call.with_grad), default=0)

    def replay(self, answer: Answer) -> Tensor:
        """The loss again, with the random numbers that it drew before, and outputs from `answer`."""

        def in_step(call: int, /, *args: Any, **kwargs: Any) -> Any:
            if call > len(self.calls):
                raise Refused("how often it calls the net depends on the net's outputs")
            output = answer(call, *args, **kwargs)
            self.calls[call - 1].after.restore()
            return output

        self.start.restore()
        return self._loss(Numbered(self.model, in_step), map_tensors(torch.clone, self.batch))

    def constant(self, call: int, /, *args: Any, **kwargs: Any) -> Any:
        """A call's output in the dry run, with a zero gradient, which a gradient penalty may ask for."""
        zero = sum(0 * tensor.sum() for tensor in tensors((args, kwargs)) if tensor.requires_grad)
        return map_tensors(
            lambda tensor: tensor + zero if tensor.is_floating_point() else tensor.clone(),
            self.calls[call - 1].output,
        )


def terms(dry_run: DryRun) -> Iterator[Tensor]:
    """Makes one forward at a time, and yields the part of the loss that depends on it."""
    for turn in range(1, len(dry_run.calls) + 1):

        def answer(call: int, /, *args: Any, turn_: int = turn, **kwargs: Any) -> Any:
            is_live = call == turn_
            return dry_run.model(*args, **kwargs) if is_live else dry_run.constant(call, *args, **kwargs)

        # What needs no call, such as a penalty on the weights, must be counted only once.
        rest = 0 if turn == dry_run.last_call else dry_run.replay(dry_run.constant)
        term = dry_run.replay(answer) - rest
        if dry_run.calls[turn - 1].with_grad and term.requires_grad:
            yield term


def joined(dry_run: DryRun, join: Callable[[list[Tensor]], Tensor], share: bool = False) -> Any:
    """The args and kwargs of one call for all. With `share`, a tensor that all calls have is passed once."""
    calls = dry_run.calls
    calls[0].before.restore()

    def merge(parts: Any) -> Any:
        first = parts[0]
        if not isinstance(first, Tensor) or first.ndim == 0:
            return first
        return first if share and all(torch.equal(first, part) for part in parts) else join(list(parts))

    columns = zip(*(leaves(call.inputs) for call in calls), strict=True)
    return refilled(calls[0].inputs, map(merge, columns))


def split(dry_run: DryRun, output: Any) -> list[Any]:
    """Each call's share of the joined call's output, cut where the dry run's shapes say."""
    calls = dry_run.calls

    def cut(whole: Any, parts: Any) -> Any:
        if not isinstance(whole, Tensor):
            return parts  # such as the size of the batch
        if any(not isinstance(part, Tensor) or part.ndim != whole.ndim for part in parts):
            raise Refused("its calls return values of different shapes")
        for dim in range(whole.ndim):
            if whole.shape[dim] != parts[0].shape[dim]:
                return [piece.clone() for piece in whole.split([part.shape[dim] for part in parts], dim)]
        return [whole] * len(calls)

    if len({len(leaves(each)) for each in (output, *(call.output for call in calls))}) > 1:
        raise Refused("its calls return different numbers of values")
    columns = zip(*(leaves(call.output) for call in calls), strict=True)
    pieces = [cut(whole, parts) for whole, parts in zip(leaves(output), columns, strict=True)]
    shares = [refilled(output, row) for row in zip(*pieces, strict=True)]
    return [
        share if call.with_grad else map_tensors(Tensor.detach, share)
        for call, share in zip(calls, shares, strict=True)
    ]
