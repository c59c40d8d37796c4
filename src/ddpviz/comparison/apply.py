"""Inside a rank: switches a change on round an unmodified program, and starts it from the same seeds each time."""

import multiprocessing
import os
import random
import re
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ddpviz.comparison.blame import is_ours
from ddpviz.comparison.nested_tensors import map_leaves
from ddpviz.comparison.trial import Store, TooLarge, Trial, UpdateRecorder
from ddpviz.comparison.wrappers import Observed, Switches, Wrappers
from ddpviz.internals.patching import patched
from ddpviz.internals.steering import never_compiled, on_joining_a_group, without_checkpointing
from ddpviz.internals.tensors import tensors_in, unwatched
from ddpviz.record.step_limit import parameters_of
from ddpviz.record.user_code import user_line

HALVES = (torch.float16, torch.bfloat16)
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


@contextmanager
def switched_on(switches: Switches, follows: Trial | None, store: Store | None) -> Iterator[Observed]:
    observed = Observed()
    # Ranks that seed nothing must still draw different numbers, and the rank may not be known yet.
    process = (
        [os.environ.get(name, "0") for name in ("RANK", "LOCAL_RANK")],
        multiprocessing.current_process().name,
    )
    first_seed = zlib.crc32(repr(process).encode())
    seed(first_seed)
    if hasattr(os, "register_at_fork"):  # `random` would seed each fork from the system
        forks = [0]
        os.register_at_fork(
            before=lambda: forks.append(len(forks)),
            after_in_child=lambda: random.seed(first_seed + forks[-1]),
        )
    optimizers: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()

    def joined(rank: int) -> None:
        observed.rank = rank
        if torch.initial_seed() == first_seed:  # forks of one process would otherwise draw alike
            torch.default_generator.manual_seed(first_seed + 1 + rank)

    def make_optimizer(make: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        optimizers[optimizer] = f"the {type(optimizer).__name__} that is made at {user_line()}"

    def autocast(
        make: Callable[..., None],
        context: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if enabled and dtype != torch.float32:
            observed.precision.add(f"autocast to {dtype or torch.get_autocast_dtype(device_type)}")
        make(context, device_type, dtype, enabled and not switches.widens, *args, **kwargs)

    def note_checkpoint() -> None:
        observed.skipped_checkpoints = True

    @never_compiled
    def copied(tensor: Tensor) -> Tensor:
        with unwatched():
            observed.uses_16_bits |= tensor.dtype in HALVES
            return _with_same_strides(tensor.detach())

    wrappers = Wrappers(switches, observed)
    recorder = UpdateRecorder(wrappers.models, follows, store)
    observed.updates = recorder.updates
    with ExitStack() as stack:
        stack.enter_context(on_joining_a_group(joined))
        stack.enter_context(patched(Optimizer, "__init__", make_optimizer))
        stack.enter_context(patched(torch.autocast, "__init__", autocast))
        wrappers.install(stack)
        stack.enter_context(recorder.installed())
        if switches.protects_saves:
            stack.enter_context(without_checkpointing(note_checkpoint))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(copied, lambda tensor: tensor))
        if switches.widens:
            stack.enter_context(Widened(HALVES, torch.float32))
        if switches.rounds_anew:
            stack.enter_context(rounding_anew())
        try:
            try:
                yield observed
            finally:
                recorder.note_gradients_left()
        except TooLarge as error:
            observed.too_large = str(error)
            raise
        except Exception as error:
            if is_ours(error):
                observed.own_fault = "".join(traceback.format_exception(error))
            raise
        finally:
            if observed.skipped_checkpoints:  # whose second forward updates running statistics again
                for update in recorder.updates.values():
                    update.buffers = None
            for optimizer, name in optimizers.items():
                trained = [each for each in parameters_of(optimizer) if isinstance(each, nn.Parameter)]
                if trained and not recorder.has_stepped(trained):
                    observed.idle_optimizers.append(name)


def seed(value: int) -> None:
    # torch.manual_seed also queues a call for each kind of accelerator, with a costly stack trace.
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
    random.seed(value)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(value)


def rounding_anew() -> AbstractContextManager[None]:
    """Changes the last bit of the gradient that each backward starts from.

    The true gradient stays, and every sum is rounded differently. So a repeat shows how much of a parameter's
    gradient is rounding, even where the kernels give the same bits each time.
    """

    def backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for root in tensors_in(args[:1] or kwargs.get("tensors")):
            if root.requires_grad:
                root.register_hook(lambda gradient: gradient * (1 + torch.finfo(gradient.dtype).eps))
        original(*args, **kwargs)

    return patched(torch.autograd, "backward", backward)


class Widened(TorchFunctionMode):
    """Computes in `wide` what the code asks for, or holds, in one of the `narrow` types."""

    def __init__(self, narrow: tuple[torch.dtype, ...], wide: torch.dtype) -> None:
        super().__init__()
        self._narrow, self._wide = narrow, wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if _CASTS.get(name) in self._narrow:
            return args[0].to(self._wide)
        kept = 1 if re.fullmatch(r"__(setitem|get|set)__|.*[^_]_", name) else 0  # a write, or a query
        return func(
            *args[:kept], *map_leaves(self._widen, args[kept:]), **map_leaves(self._widen, kwargs or {})
        )

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in self._narrow:
            return value.to(self._wide)
        return self._wide if isinstance(value, torch.dtype) and value in self._narrow else value


def _with_same_strides(tensor: Tensor) -> Tensor:
    """A copy. Some kernels need the strides that they saved, as attention does for its padded mask."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_contiguous() or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span > 16 * tensor.numel():  # a thin slice of a large tensor
        return tensor.clone()
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
