"""Inside a trial: tapes each rank's random draws, or gives one device all of them."""

import random
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ddpviz.comparison.one_device.joining import blocks, example_dim
from ddpviz.comparison.one_device.tape import Replay, Tape
from ddpviz.emulate.imports import after_import
from ddpviz.internals.loading import around_each_draw
from ddpviz.internals.patching import patched, wrapped
from ddpviz.internals.tensors import is_readable, tensors_in, unwatched
from ddpviz.record.user_code import owner_of

# One device may ask for as many numbers as a rank did. Those may be for one rank's examples, or for the whole
# step. Such draws come in kinds, and a trial says which kinds grow to hold every rank's numbers.
UNLIKE, ALIKE, UNLIKE_IN_SETUP = ("unlike draws", "alike draws", "unlike draws in the setup")

FACTORIES = (
    "rand",
    "randn",
    "randint",
    "randperm",
)  # a function mode sees them, and can give a larger tensor
_OF_PYTHON = "random randint randrange uniform gauss choice choices sample"
_OF_NUMPY = "rand randn randint integers random random_sample choice normal standard_normal uniform beta"
_WITH_DROPOUT = {"scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru"}
_WITH_DROPOUT |= {"rnn_tanh", "rnn_relu"}


class Draws:
    def __init__(self, tape: Tape, replay: Replay | None, grows: frozenset[str]) -> None:
        self._tape, self._replay, self._grows = tape, replay, grows

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(around_each_draw(self.in_torch))
        for name in _OF_PYTHON.split():
            cleanup.enter_context(patched(random, name, partial(self._outside_torch, name)))
        after_import({"numpy.random": self._install_in_numpy})

    def in_torch(self, name: str, args: tuple[Any, ...], draw: Callable[[], Tensor]) -> Tensor:
        if not self._tape.is_live:
            return draw()
        with self._tape.paused():  # randn, for one, calls normal_
            result = draw()
        with self._tape.paused(), unwatched():
            parts = self._exchange(name, result, args) if is_readable(result) else None
            return result if parts is None else self._replayed(name, args, result, parts)

    def _replayed(self, name: str, args: tuple[Any, ...], result: Tensor, parts: list[Tensor]) -> Tensor:
        if name == "randperm" and sum(map(len, parts)) == len(
            result
        ):  # each rank's examples among themselves
            starts = accumulate(map(len, parts), initial=0)
            parts = [part + start for part, start in zip(parts, starts, strict=False)]
        is_shaped_by_input = any(tensor.shape == result.shape for tensor in tensors_in(args))
        return self._joined(result, parts, may_grow=not is_shaped_by_input)

    def _exchange(self, function: str, own: Any, args: tuple[Any, ...] = ()) -> list[Any] | None:
        """On a rank it tapes the draw. On one device it returns the ranks', if there are any to join."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        outside = (frame for frame in frames if owner_of(frame.f_code.co_filename) != "internal")
        place = next(((frame.f_code.co_filename, frame.f_lineno) for frame in outside), None)
        is_for_weights = any(isinstance(each, nn.Parameter) for each in args[:1]) and function.endswith("_")
        is_for_weights = is_for_weights or any(
            frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)
            for frame in frames
        )
        name = function, place, torch.is_grad_enabled()
        if not self._replay:
            is_needed = not (is_for_weights and self._tape.observed.rank)
            self._tape.add(
                "draw", name, (own.detach().cpu() if isinstance(own, Tensor) else own,) * is_needed
            )
            return None
        is_for_a_step = self._tape.is_training and not is_for_weights
        entries = self._replay.take("draw", name, may_deal=is_for_a_step)
        if is_for_a_step:
            self._tape.add("draw", name)
        parts = [part for entry in entries[: 1 if is_for_weights else None] for part in entry.read()]
        return parts or None

    def _joined(self, own: Tensor, parts: Sequence[Tensor], may_grow: bool) -> Tensor:
        """It writes into `own`, which an in-place draw must return."""
        shapes = [tuple(part.shape) for part in parts]
        if (dim := example_dim(tuple(own.shape), shapes)) is not None:
            for block, part in zip(blocks(own.data, shapes, dim), parts, strict=True):
                block.copy_(part)
            return own
        are_alike = all(torch.equal(part, parts[0]) for part in parts[1:])
        is_training, is_same_size = self._tape.is_training, set(shapes) == {tuple(own.shape)}
        if may_grow and is_same_size and own.dim() and len(parts) > 1 and (is_training or not are_alike):
            kind = (ALIKE if are_alike else UNLIKE) if is_training else UNLIKE_IN_SETUP
            self._tape.met.add(kind)
            if kind in self._grows:
                return torch.cat([*parts]).to(own.device).requires_grad_(own.requires_grad and own.is_leaf)
        if is_training and not (are_alike and is_same_size):
            self._tape.add("unjoined")
        if shapes[0] == tuple(own.shape):
            own.data.copy_(parts[0])
        return own

    def _outside_torch(self, function: str, draw: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        own = draw(*args, **kwargs)
        # Libraries draw names of files and ports in this way too.
        if not (self._tape.is_live and owner_of(sys._getframe(2).f_code.co_filename) == "user"):
            return own
        with self._tape.paused(), unwatched():
            try:
                as_tensor = torch.tensor(own, dtype=torch.float64)
            except (TypeError, ValueError, RuntimeError):  # such as a choice among words
                self._tape.add("unjoined")
                return own
            if (parts := self._exchange(function, as_tensor)) is None:
                return own
            joined = self._joined(as_tensor, parts, may_grow=True)
        return _like(own, joined)

    def _install_in_numpy(self, module: ModuleType) -> None:
        def replayed(owner: object) -> dict[str, Any]:
            names = (name for name in _OF_NUMPY.split() if hasattr(owner, name))
            return {name: wrapped(getattr(owner, name), partial(self._outside_torch, name)) for name in names}

        def default_rng(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return generator(make(*args, **kwargs).bit_generator)

        generator = type("Generator", (module.Generator,), replayed(module.Generator))
        vars(module).update(replayed(module), default_rng=wrapped(module.default_rng, default_rng))


def _like(own: Any, values: Tensor) -> Any:
    """The same kind of thing as the draw was: an array, a number, or a list of either."""
    if isinstance(own, Tensor):
        return values.to(own)
    if isinstance(own, list | tuple):
        return type(own)(_like(own[at % len(own)], each) for at, each in enumerate(values))
    return values.numpy().astype(own.dtype) if getattr(own, "ndim", 0) else type(own)(values.item())


def note_dropout(tape: Tape, name: str, args: list[Any], kwargs: dict[str, Any], is_off: bool) -> None:
    """Notes whether this call of one of torch's functions has dropout, and can set its rate to zero."""
    if "dropout" in name or name in _WITH_DROPOUT:
        rates: list[tuple[Any, Any]] = [(kwargs, key) for key in ("p", "dropout_p") if key in kwargs]
        rates += [(args, at) for at, value in enumerate(args) if isinstance(value, float)]
        for holder, key in rates[:1]:
            if holder[key] and kwargs.get("training", True):
                tape.met.add("dropout")
                holder[key] = 0.0 if is_off else holder[key]
