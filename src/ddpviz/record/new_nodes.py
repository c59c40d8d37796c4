"""Finds the autograd nodes that each operation makes, and reads what they have saved.

Reading a node costs several times as much as a small operation, and in a healthy step it finds nothing. So
after the first steps it is deferred. An operation can save only its arguments and its result, and its nodes
are read when something is about to write to one of those.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ddpviz.internals import graph, modes
from ddpviz.internals.tensors import storage_key, unwatched
from ddpviz.record import saved_tensors
from ddpviz.record.state import ORIGIN, Origin, SavedTensor, State

# The pictures need every save. So the first steps, and all steps with few operations, are read at once.
FULL_STEPS = 3
MANY_OPERATIONS = 50
# A deferred node keeps its graph alive, even after the user has dropped that graph.
MAX_DEFERRED_BYTES = 32_000_000
MAX_DEFERRED_OPERATIONS = 20_000
_SIMPLE = (int, float, bool, str, type(None))


def after_operation(state: State, op: str, result: Any, first_node: int, args: Any = None) -> None:
    """Read the nodes numbered from `first_node` on. If `args` is given, that may be deferred."""
    if graph.under_functorch():
        return state.stream.cannot_see("functorch")
    origin, can_read = state.origin(op), not graph.under_saved_tensor_hooks()
    if state.stream.step != state.counted_step:
        state.may_defer = state.stream.step >= FULL_STEPS and state.operations > MANY_OPERATIONS
        state.counted_step, state.operations = state.stream.step, 0
    state.operations += 1
    may_defer = state.may_defer and can_read and args is not None and state.backward is None
    if may_defer and _defer(state, args, result, first_node, origin):
        if state.deferred_bytes > MAX_DEFERRED_BYTES or len(state.deferred) > MAX_DEFERRED_OPERATIONS:
            read_deferred(state)
    else:
        _read(state, graph.new_nodes(result, first_node), origin, can_read)


def _read(state: State, nodes: list[graph.Node], origin: Origin, can_read: bool = True) -> None:
    for node in nodes:
        # Each thread numbers its own nodes, and a GPU's backward has its own thread. So an old node
        # can have the number of a new one.
        is_new = node.next_functions and node.metadata.setdefault(ORIGIN, origin) is origin
        tensors = graph.saved_tensors(node) if is_new and can_read else None
        if tensors and (saves := saved_tensors.record(state, tensors, node.name(), origin)):
            saved_tensors.attach(state, node, saves)


def _defer(state: State, args: Any, result: Any, first_node: int, origin: Origin) -> bool:
    """Returns False for an operation that takes anything but plain tensors and constants."""
    node: graph.Node = result.grad_fn if type(result) is Tensor else None
    if node is None:
        return False
    # An in-place ReLU writes to what a BatchNorm has returned, and that must not cost a reading of its node.
    may_save_result = graph.number(node) != first_node or not graph.saves_only_arguments(node.__class__)
    try:
        for value in (result, *args) if may_save_result else args:
            kind = type(value)
            if kind is Tensor or kind is nn.Parameter:
                storage = value.untyped_storage()
                if not storage.resizable():  # NumPy may share it, and can write to it without a torch call
                    return False
                state.deferred_by_storage[storage_key(storage)].append(first_node)
            elif kind not in _SIMPLE and not (kind is tuple and all(type(item) is int for item in value)):
                return False
        state.deferred_bytes += result.nbytes
    except (RuntimeError, NotImplementedError):  # a sparse tensor
        return False
    state.deferred[first_node], node.metadata[ORIGIN] = (node, origin), origin
    return True


def read_deferred_at(state: State, storage: UntypedStorage) -> None:
    """Read the deferred operations that may have saved this storage."""
    for first_node in state.deferred_by_storage.pop(storage_key(storage), ()) if state.deferred else ():
        if operation := state.deferred.pop(first_node, None):
            _read_operation(state, first_node, *operation)


def read_deferred(state: State, freed_roots: Any = None) -> None:
    """Read all deferred operations, except those that a backward from `freed_roots` has just freed."""
    if not state.deferred:
        return
    deferred, state.deferred, state.deferred_bytes = state.deferred, {}, 0
    state.deferred_by_storage.clear()
    with unwatched():
        freed = graph.walk_from(freed_roots)
        for first_node, (node, origin) in deferred.items():
            if node not in freed:
                _read_operation(state, first_node, node, origin)


def _read_operation(state: State, first_node: int, last: graph.Node, origin: Origin) -> None:
    _read(state, graph.by_age(graph.walk([last], range(first_node, graph.number(last) + 1))), origin)


def before_in_place(state: State, op: str, func: Any, args: Any, kwargs: Any) -> Callable[[], None] | None:
    """Record the saves that the node of this in-place call will hide. Call the result after the call."""
    if not torch.is_grad_enabled() or graph.under_functorch() or graph.under_saved_tensor_hooks():
        return None
    if (hidden := graph.hidden_saves(func, args, kwargs)) is None:
        return None
    target, origin = args[0], state.origin(op)

    def record(tensors: list[Tensor]) -> list[SavedTensor]:
        return saved_tensors.record(state, [(tensor, True) for tensor in tensors], hidden.node, origin)

    def attach() -> None:
        saves.extend(record([target] if hidden.result else []))
        if saves and (node := graph.maker(target)):
            saved_tensors.attach(state, node, saves)

    saves = record(hidden.arguments)
    return attach


def note_custom(state: State, save_for_backward: Callable[..., None], ctx: Any, *tensors: Any) -> None:
    """Wraps `ctx.save_for_backward`, because a function mode does not see a custom Function."""
    save_for_backward(ctx, *tensors)
    if (
        tensors
        and not modes.is_tracing()
        and graph.is_custom(ctx)
        and (graph.running_node() is None or state.modules[-1].model is not None)
        and not (graph.under_functorch() or graph.under_saved_tensor_hooks())
    ):
        name = type(ctx).__name__.removesuffix("Backward")
        name = {"CompiledFunction": "compiled code", "CheckpointFunction": "checkpoint"}.get(name, name)
        state.custom_nodes.append((weakref.ref(ctx), state.origin(name)))


def read_custom(state: State) -> None:
    """Call this before any write. A custom Function saves its tensors only once its forward has returned."""
    noted, state.custom_nodes = state.custom_nodes, []
    for reference, origin in noted:
        if (node := reference()) is None:
            continue
        if graph.is_still_saving(node):
            state.custom_nodes.append((reference, origin))
        elif graph.is_in_a_graph(node):
            node.metadata[ORIGIN] = origin
            _read(state, [node], origin)
