"""Follows activation checkpoints, and compares each recomputation in backward with its forward.

Torch checks no version there, and does not check that the recomputation gives the same values.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError, CheckpointFunction

from ddpviz.internals import ddp, graph, modes
from ddpviz.internals.patching import patched, replaced, wrapped
from ddpviz.internals.tensors import fingerprint, in_full_precision, is_readable, tensors_in, unwatched
from ddpviz.record import forwards, saved_tensors
from ddpviz.record.state import RunningModule, SavedTensor, State
from ddpviz.trace.events import Recomputed, Where

# Kernels may add up in another order from one call to the next.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.int64: 1e-4, torch.int32: 1e-4}
_LOW_PRECISION_TOLERANCE = 2e-2
# Integers are compared only for these operations. Other kernels also save memory that they never filled.
_USES_INTEGERS = {
    *(
        "getitem",
        "setitem",
        "index_select",
        "index_add",
        "index_put",
        "index_copy",
        "index_fill",
        "embedding",
    ),
    *("gather", "take", "take_along_dim", "scatter", "scatter_add", "cross_entropy", "nll_loss"),
    *("mul", "rmul", "div", "truediv", "rdiv", "pow"),
}


@dataclass(eq=False)
class CheckpointCall:
    where: Where | None
    part_of: RunningModule
    keeps_random_state: bool
    forward_end: int  # the index of the first event after its forward
    # Of the tensors that its forward saved. A reentrant one saves nothing then, so of those that it returned.
    fingerprints: list[Tensor | None] = field(default_factory=list)
    recomputed: list[list[SavedTensor]] = field(default_factory=list)
    recomputation_start: int = 0  # the index of the first event of its recomputation
    differs: bool = False

    def compare(self, position: int, tensor: Tensor) -> None:
        first = self.fingerprints[position] if position < len(self.fingerprints) else None
        if first is None or (again := _fingerprint(tensor)) is None:
            return
        with unwatched():
            (projection, norm), (projection_now, norm_now) = first.tolist(), again.tolist()
            tolerance = _TOLERANCES.get(tensor.dtype, _LOW_PRECISION_TOLERANCE)
        distance = max(abs(projection - projection_now), abs(norm - norm_now)) / (max(norm, norm_now) or 1)
        self.differs |= distance > tolerance


class CheckpointHooks:
    def __init__(self, state: State) -> None:
        self.state, self.stream = state, state.stream
        self._calls: weakref.WeakKeyDictionary[Any, CheckpointCall] = weakref.WeakKeyDictionary()

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(patched(CheckpointFunction, "forward", self.reentrant))
        cleanup.enter_context(patched(graph.CHECKPOINT_HOOKS, "__init__", self.non_reentrant))
        cleanup.enter_context(patched(graph.RECOMPUTATION_HOOKS, "__init__", self.recomputation))
        cleanup.enter_context(patched(saved_tensors_hooks, "__enter__", self.enter_hooks))

    def enter_hooks(self, enter: Callable[[Any], Any], hooks: Any) -> Any:
        if not (isinstance(hooks, (graph.CHECKPOINT_HOOKS, graph.RECOMPUTATION_HOOKS)) or modes.is_tracing()):
            self.stream.cannot_see("saved-tensor-hooks")
        return enter(hooks)

    def reentrant(self, forward: Callable[..., Any], ctx: Any, function: Any, keeps: bool, *args: Any) -> Any:
        if modes.is_tracing():
            return forward(ctx, function, keeps, *args)
        call = self._begin(keeps)
        if not any(isinstance(value, Tensor) and value.requires_grad for value in args):
            with replaced(self.state.uses, "checkpoint_without_graph", call.where):
                return forward(ctx, function, keeps, *args)
        with replaced(self.state.uses, "in_checkpoint_with_graph", True):
            outputs = forward(ctx, function, keeps, *args)
        call.fingerprints, call.forward_end = (
            list(map(_fingerprint, tensors_in(outputs))),
            self.stream.next_index,
        )
        ctx.run_function = wrapped(ctx.run_function, partial(self._run_again, call))
        return outputs

    def _run_again(self, call: CheckpointCall, function: Callable[..., Any], /, *args: Any) -> Any:
        with self._recomputing(call):
            outputs = function(*args)
            for position, output in enumerate(tensors_in(outputs)):
                call.compare(position, output)
        return outputs

    def non_reentrant(self, construct: Callable[..., None], hooks: Any, frame: Any, *args: Any) -> None:
        construct(hooks, frame, *args)
        if modes.is_tracing():
            return
        call = self._calls[frame] = self._begin(graph.keeps_random_state(frame))

        def pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> tuple[int, Any]:
            is_compared = self._is_read(tensor) and _holds_values(tensor, self.state.op)
            call.fingerprints.append(_fingerprint(tensor) if is_compared else None)
            call.forward_end = self.stream.next_index
            return len(call.fingerprints) - 1, pack(tensor)

        def unpack(unpack: Callable[[Any], Tensor], packed: tuple[int, Any]) -> Tensor:
            position, holder = packed
            try:
                tensor = unpack(holder)
            except CheckpointError:
                self._record_difference(call, raised=True)
                raise
            if position < len(call.recomputed):
                saved_tensors.use_recomputed(self.state, call.recomputed[position])
            return tensor

        def recompute(recompute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._recomputing(call):
                return recompute(*args, **kwargs)

        hooks.pack_hook = wrapped(hooks.pack_hook, pack)
        hooks.unpack_hook = wrapped(hooks.unpack_hook, unpack)
        frame.recompute_fn = wrapped(frame.recompute_fn, recompute)

    def recomputation(self, construct: Callable[..., None], hooks: Any, frame: Any, *args: Any) -> None:
        construct(hooks, frame, *args)
        if (call := self._calls.get(frame())) is None:
            return
        state, call.recomputed = self.state, []

        def pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
            call.compare(len(call.recomputed), tensor)
            with unwatched():  # the operation is still running, so its node has no name yet
                saves = saved_tensors.record(
                    state, [(tensor, self._is_read(tensor))], "", state.origin(state.op)
                )
            for saved in saves:
                saved.save.checkpointed = True
            call.recomputed.append(saves)
            return pack(tensor)

        hooks.pack_hook = wrapped(hooks.pack_hook, pack)

    def _begin(self, keeps_random_state: bool) -> CheckpointCall:
        running = self.state.modules[-1]
        part_of = RunningModule(
            None, running.model, running.call or running.model.calls if running.model else None
        )
        return CheckpointCall(self.stream.here(), part_of, keeps_random_state, self.stream.next_index)

    @contextmanager
    def _recomputing(self, call: CheckpointCall) -> Iterator[None]:
        call.recomputation_start, call.differs = self.stream.next_index, False
        try:  # on a GPU, this runs in one of backward's own threads
            with (
                forwards.inside(self.state, call.part_of),
                replaced(self.state, "thread", threading.get_ident()),
            ):
                yield
        finally:  # torch ends a recomputation early by raising
            if call.differs:
                self._record_difference(call, raised=False)

    def _record_difference(self, call: CheckpointCall, raised: bool) -> None:
        label = call.part_of.model.label if call.part_of.model else None
        event = Recomputed(label, raised, call.forward_end, call.recomputation_start, call.keeps_random_state)
        self.stream.add(event, call.where)

    def _is_read(self, tensor: Tensor) -> bool:
        """BatchNorm in training saves its running statistics and updates them again, but never reads them."""
        layer = self.state.modules[-1].module
        if layer is None or not (ddp.is_batch_norm(layer) and layer.training):
            return True
        with unwatched():
            return not any(tensor.data_ptr() == buffer.data_ptr() for buffer in layer.buffers())


def _holds_values(tensor: Tensor, op: str) -> bool:
    with unwatched():
        is_number = tensor.is_floating_point() or tensor.is_complex()
        return is_number or tensor.dtype == torch.bool or op.removesuffix("_") in _USES_INTEGERS


def _fingerprint(tensor: Tensor) -> Tensor | None:
    with in_full_precision():
        return fingerprint(tensor) if is_readable(tensor) else None
