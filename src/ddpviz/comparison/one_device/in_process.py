"""Inside each process of a trial: puts the tape, or its replay, round the program."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ddpviz.comparison.apply import switched_on
from ddpviz.comparison.one_device.alone import run_alone
from ddpviz.comparison.one_device.batch_norm import shared_batch_norm
from ddpviz.comparison.one_device.draws import FACTORIES, UNLIKE, Draws, note_dropout
from ddpviz.comparison.one_device.loaders import Loaders
from ddpviz.comparison.one_device.steps import Steps
from ddpviz.comparison.one_device.tape import Replay, Stack, Tape, is_among, users_stack
from ddpviz.comparison.wrappers import Switches
from ddpviz.internals.modes import active_in_backward, pushed
from ddpviz.internals.patching import patched


@dataclass(frozen=True)
class Conditions:
    """What is changed in both runs."""

    widens: bool = False  # float32 in the place of 16-bit types
    without_dropout: bool = False
    shares_batch_norm: bool = False
    skips_batch_norm: bool = False
    lone: frozenset[Stack] = frozenset()  # where BatchNorm cannot wait for the other ranks


@dataclass(frozen=True)
class Plan:
    """How one device is given the ranks' examples."""

    deals: bool = False
    grows: frozenset[str] = frozenset({UNLIKE})
    merges: bool = False  # rank 0 loads a batch for each rank, and sends them out
    per_example: frozenset[Hashable] = frozenset()  # draws that are made for one example at a time
    rounds_anew: bool = False


@contextmanager
def taped(folder: str, conditions: Conditions, ranks: list[Tape] | None, plan: Plan) -> Iterator[None]:
    """With `ranks`, this process is the one device."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiled code draws other numbers, and hides its layers
    steps = None
    try:
        with ExitStack() as cleanup:
            observed = cleanup.enter_context(switched_on(Switches(widens=conditions.widens), None, None))
            tape = Tape(folder, observed)
            if ranks:
                run_alone(tape, cleanup)
            replay = Replay(ranks, plan.deals, plan.per_example) if ranks else None
            steps = install(tape, replay, conditions, plan, cleanup)
            yield
    finally:
        if steps:
            steps.finish()
            tape.save()


def install(
    tape: Tape, replay: Replay | None, conditions: Conditions, plan: Plan, cleanup: ExitStack
) -> Steps:
    draws, steps = Draws(tape, replay, plan.grows), Steps(tape, replay, plan.rounds_anew)
    for part in (draws, steps, Loaders(tape, replay, plan.merges)):
        part.install(cleanup)

    cleanup.callback(setattr, tape, "is_over", True)  # for the hooks in NumPy, which stay
    # A program may convert its layers to SyncBatchNorm only when it has several ranks.
    if replay and "sync batch norm" in replay.first.met:
        conditions = replace(conditions, shares_batch_norm=True)
    mode = _EachFunction(tape, draws, steps, conditions.without_dropout)
    for context in (
        patched(torch.autocast, "__init__", partial(_disabled, tape)),
        patched(torch.amp.GradScaler, "__init__", partial(_disabled, tape)),
        patched(functional, "batch_norm", partial(_batch_norm, tape, conditions)),
        patched(nn.SyncBatchNorm, "forward", partial(_sync_batch_norm, tape)),
        pushed(mode),
        active_in_backward(mode, lambda: True),  # where a checkpoint runs its block again
    ):
        cleanup.enter_context(context)
    return steps


class _EachFunction(TorchFunctionMode):
    def __init__(self, tape: Tape, draws: Draws, steps: Steps, without_dropout: bool) -> None:
        super().__init__()
        self._tape, self._draws, self._steps, self._without_dropout = tape, draws, steps, without_dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(func, "__name__", ""), [*args], dict(kwargs or {})
        if name in FACTORIES:
            return self._draws.in_torch(name, (), partial(func, *args, **kwargs))
        note_dropout(self._tape, name, args, kwargs, self._without_dropout)
        result = func(*args, **kwargs)
        if args and self._tape.is_live:
            self._steps.after_function(args[0], result)
        return result


def _disabled(tape: Tape, construct: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """In 16 bits, another batch size rounds as differently as a small fault would make it."""
    call = signature(construct).bind(*args, **kwargs)
    if call.arguments.get("enabled", True):
        tape.met.add("autocast")
    call.arguments["enabled"] = False
    construct(*call.args, **call.kwargs)


def _batch_norm(
    tape: Tape, conditions: Conditions, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    given = signature(original).bind(*args, **kwargs).arguments
    if conditions.skips_batch_norm:
        return given["input"].clone()  # type: ignore[no-any-return]
    if given.get("training"):
        tape.met.add("batch norm")
        if conditions.shares_batch_norm and not is_among(users_stack(), conditions.lone):
            with tape.paused():
                return shared_batch_norm(*args, **kwargs)
    return original(*args, **kwargs)


def _sync_batch_norm(
    tape: Tape, original: Callable[..., Tensor], layer: nn.SyncBatchNorm, input: Tensor
) -> Tensor:
    if not layer.training or layer.process_group is not None:
        return original(layer, input)
    tape.met.add("sync batch norm")
    with tape.paused():
        state = layer.running_mean, layer.running_var, layer.weight, layer.bias
        return shared_batch_norm(input, *state, momentum=layer.momentum or 0.0, eps=layer.eps)
