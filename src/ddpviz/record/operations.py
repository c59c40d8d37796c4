"""Sees each torch call, to record the writes that it makes and the tensors that it saves.

This is a function mode, because the two other ways to watch both hide the error. Saved-tensor hooks switch
the version check off, and a dispatch mode stops foreach optimizers from bumping version counters.
"""

import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from ddpviz.internals import ddp, graph, modes
from ddpviz.internals.patching import patched
from ddpviz.internals.tensors import storage_of, tensors_in, unwatched
from ddpviz.record import backward, fingerprints, loaders, new_nodes, optimizers, writes
from ddpviz.record.checksums import checksum
from ddpviz.record.draws import DRAWS
from ddpviz.record.state import State
from ddpviz.trace.events import (
    DATA_ASSIGNMENT,
    INDEX_ASSIGNMENT,
    NUMPY_WRITE,
    Refused,
    Resized,
    Write,
    Writer,
)
from ddpviz.trace.messages import says

_BACKWARDS = {Tensor.backward: "backward", torch.autograd.backward: "backward", torch.autograd.grad: "grad"}
_OPERATORS = {
    **{"__iadd__": "+=", "__isub__": "-=", "__imul__": "*=", "__itruediv__": "/=", "__idiv__": "/="},
    **{"__ifloordiv__": "//=", "__imod__": "%=", "__ipow__": "**=", "__iand__": "&=", "__ior__": "|="},
    **{"__ixor__": "^=", "__ilshift__": "<<=", "__irshift__": ">>="},
    **{"__setitem__": INDEX_ASSIGNMENT, "__set__": DATA_ASSIGNMENT},
}
_NORMS = ("batch_norm", "instance_norm", "native_batch_norm", "batch_norm_gather_stats_with_counts")
_TO_NUMPY = ("numpy", "__array__")
_COMPUTED_ATTRIBUTES = ("data", "T", "mT")
_FROM_PYTHON = ("tensor", "as_tensor")
_STARTS_FLOW = {*DRAWS, *_FROM_PYTHON}


class OperationHooks(TorchFunctionMode):
    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(
            patched(FunctionCtx, "save_for_backward", partial(new_nodes.note_custom, self.state))
        )
        cleanup.enter_context(modes.pushed(self))
        cleanup.enter_context(modes.active_in_backward(self, lambda: self.state.backward is not None))
        cleanup.enter_context(patched(warnings, "_showwarnmsg", _warn_at_users_line))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if modes.is_tracing():
            return func(*args, **kwargs)
        op, name, may_write = _describe(getattr(func, "__name__", ""))
        if op == "__get__":
            op = name = getattr(getattr(func, "__self__", None), "__name__", "")
            if op not in _COMPUTED_ATTRIBUTES:
                return func(*args, **kwargs)
        state = self.state
        if state.custom_nodes:
            with unwatched():
                new_nodes.read_custom(state)
        if op in ("backward", "grad") and func in _BACKWARDS:
            return self._backward(func, args, kwargs)

        before, attach_saves = (
            self._before(op, name, func, args, kwargs) if may_write or kwargs else ((), None)
        )
        first_node, state.op = graph.next_node_number(), name
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if says(str(error), "leaf", "view"):
                target = next((old.id for old in before if old.id.role == "parameter"), None)
                event = Refused(_OPERATORS.get(op, op), str(error), state.modules[-1].path, target)
                state.stream.add(event, state.stream.here())
            raise
        if before:
            self._record_writes(op, before)
        made_node = graph.next_node_number() != first_node
        if made_node or state.uses.awaits_backward:
            arguments = (*args, *kwargs.values()) if kwargs else args
            with unwatched():
                if made_node:
                    made = args[0] if op == "__setitem__" else result
                    new_nodes.after_operation(
                        state, name, made, first_node, None if attach_saves else arguments
                    )
                    if attach_saves:
                        attach_saves()
                if state.uses.awaits_backward and state.backward is None:
                    state.uses.after_operation(op, arguments, result, made_node)
        if (state.flows.is_active or op in _STARTS_FLOW) and not state.in_loader:
            with unwatched():
                self._follow(name, args, kwargs, args[0] if op == "__setitem__" else result, made_node)
        return result

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], made: Any, made_node: bool) -> None:
        state = self.state
        if graph.under_functorch():
            return
        state.flows.after_operation(name, (*args, *kwargs.values()) if kwargs else args, made, made_node)
        if name in DRAWS:
            if state.reducers and state.backward is None and not isinstance(made, torch.nn.Parameter):
                state.draws.after_draw(name, made, kwargs.get("generator") is not None)
        elif name in _FROM_PYTHON and not made_node:
            loaders.note_made_from_batch(state, made)

    def _before(
        self, op: str, name: str, func: Any, args: Any, kwargs: Any
    ) -> tuple[list[writes.BeforeWrite], Any]:
        """Returns the state of what the call may write to, and a function to call once its node exists."""
        state = self.state
        with unwatched():
            if op in _TO_NUMPY and (storage := storage_of(args[0])) is not None:
                state.shared_with_numpy.setdefault(storage, where := state.stream.here())
                writes.expect_unseen(state, args[0], NUMPY_WRITE, where)
            if (targets := _targets(op, func, args, kwargs)) is None:
                return [], None
            written = list(tensors_in(targets))
            for storages in state.stepping.values():  # an optimizer's own writes are recorded as one step
                written = [tensor for tensor in written if id(storage_of(tensor)) not in storages]
            is_in_place = op != "__set__" and written and args and written[0] is args[0]
            attach_saves = new_nodes.before_in_place(state, name, func, args, kwargs) if is_in_place else None
            return writes.before(
                state, written, compare=op not in _NORMS, can_bump=op not in _NORMS
            ), attach_saves

    def _backward(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        state, first_node = self.state, graph.next_node_number()
        if state.backward is None:
            with unwatched():
                optimizers.count_updates_by_hand(state)
                state.cuts.before_backward(args[0])
                state.flows.loss = checksum(args[0]) if state.flows.is_active else None
        with backward.recording(state, _BACKWARDS[func], args[0], kwargs):
            gradients = func(*args, **kwargs)
        # For a gradient penalty, backward saves tensors of its own. On a GPU it does so in another
        # thread, whose nodes have their own numbers and cannot be told from old ones.
        if kwargs.get("create_graph") and graph.next_node_number() != first_node:
            with unwatched():
                new_nodes.after_operation(state, "autograd.grad", gradients, first_node)
        return gradients

    def _record_writes(self, op: str, targets: Sequence[writes.BeforeWrite]) -> None:
        state, stream, running = self.state, self.state.stream, self.state.modules[-1]
        by: Writer = "batch-norm" if op in _NORMS or ddp.is_batch_norm(running.module) else "user"
        op, where = _OPERATORS.get(op, op), stream.here() if by == "user" else stream.line()
        with unwatched():
            for old in targets:
                (change,) = writes.after(state, [old], by, op, where, layer=running.path)
                fingerprints.note_write(state, old.id, where)
                if change.bumped or change.changed or change.spoils:
                    stream.add(Write(by, op, change), where)
                if old.tensor.shape != old.shape and old.id.role == "parameter":
                    stream.add(Resized(old.id, list(old.shape), list(old.tensor.shape)), where)


@cache
def _describe(function_name: str) -> tuple[str, str, bool]:
    """Returns the name without its overload, the name as a user would say it, and whether the call may write."""
    op = function_name.partition(".")[0]
    return op, op.removeprefix("__").removesuffix("__"), _is_in_place(op) or op in _NORMS or op in _TO_NUMPY


def _is_in_place(op: str) -> bool:
    return op in _OPERATORS or (op.endswith("_") and not op.endswith("__"))


def _targets(op: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that a call may write to, or None. Whether it did write is measured afterwards."""
    if op == "__set__":
        return args[0] if func.__self__.__name__ == "data" else None
    if _is_in_place(op) or kwargs.get("inplace"):
        return None if op == "requires_grad_" else args[:1] or list(kwargs.values())[:1]
    if op in _NORMS:  # they write their running statistics, although their schema does not say so
        if kwargs.get("training") is False:
            return None
        return [tensor for tensor in tensors_in([args[1:], kwargs]) if not tensor.requires_grad]
    if op in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return args[1]
    return kwargs.get("out")


def _warn_at_users_line(show: Callable[[Any], None], warning: Any) -> None:
    """Python blames the recorder for torch's warnings, because it calls torch. Blame the original caller."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    place = warning.filename, warning.lineno
    at = next(
        (at for at, frame in enumerate(frames) if (frame.f_code.co_filename, frame.f_lineno) == place), None
    )
    if at is None or not _is_ours(frames[at]):
        return show(warning)
    frames[at].f_globals.pop(
        "__warningregistry__", None
    )  # or the same from another line would count as a repeat
    while at < len(frames) - 1 and _is_ours(frames[at]):
        at += 1
        if frames[at].f_code.co_name == "handle_torch_function":
            at += (
                2  # also skip the Python function that came here through it, which the mode has called again
            )
    caller = frames[min(at, len(frames) - 1)]
    file, module = caller.f_code.co_filename, caller.f_globals.get("__name__")
    registry = caller.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning.message, warning.category, file, caller.f_lineno, module, registry)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(
        ("ddpviz.record", "ddpviz.internals", "ddpviz.emulate")
    )
