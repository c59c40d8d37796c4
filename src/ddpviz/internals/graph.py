"""Reads the autograd graph: its nodes, and the tensors that each has saved."""

import inspect
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from ddpviz.internals.tensors import rewound, storage_of, tensors_in

Node = Any  # torch generates a class for each operation
# The saved-tensor hooks of a non-reentrant checkpoint, in its forward and in its recomputation.
CHECKPOINT_HOOKS: Any = checkpoint._checkpoint_hook
RECOMPUTATION_HOOKS: Any = checkpoint._recomputation_hook
_ARGUMENT_SLOTS = {
    f"_saved_{name}"
    for name in ("self", "other", "input", "weight", "bias", "mat1", "mat2", "running_mean", "running_var")
}


def next_node_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def number(node: Node) -> int:
    return node._sequence_nr()


def running_node() -> Node:
    return torch._C._current_autograd_node()


def maker(tensor: Tensor) -> Node | None:
    """The node that made a tensor or, for a view, its base."""
    try:
        return (tensor if tensor._base is None else tensor._base).grad_fn
    except RuntimeError:
        return None


def nodes_behind(outputs: Any) -> list[Node]:
    """The nodes that `outputs` depend on, oldest first."""
    return by_age(walk_from(outputs))


def new_nodes(outputs: Any, first: int) -> list[Node]:
    """The same, for those that this thread may have made since it made node number `first`."""
    makers = _makers(outputs)  # asking a view for its node can make one, so this comes first
    return by_age(walk(makers, range(first, next_node_number())))


def by_age(nodes: Set[Node]) -> list[Node]:
    return list(nodes) if len(nodes) == 1 else sorted(nodes, key=number)


def walk_from(outputs: Any) -> Set[Node]:
    """All the nodes that `outputs` depend on, not sorted."""
    return walk(_makers(outputs))


def nearest_first(outputs: Any) -> Iterator[Node]:
    """The nodes that `outputs` depend on, nearest first. A node may come several times."""
    todo = deque(_makers(outputs))
    while todo:
        if (node := todo.popleft()) is not None:
            yield node
            todo += [parent for parent, _ in node.next_functions]


def _makers(outputs: Any) -> list[Node]:
    nodes = []
    for tensor in (outputs,) if isinstance(outputs, Tensor) else tensors_in(outputs):
        try:
            nodes.append(tensor.grad_fn)
        except RuntimeError:  # a view that torch refuses to differentiate; it will say so itself
            continue
    return nodes


def walk(todo: list[Node], numbers: range | None = None) -> Set[Node]:
    # Parameters' nodes all have one number, so a set would order them differently in each run.
    found: dict[Node, None] = {}
    while todo:
        node = todo.pop()
        if node is not None and node not in found and (numbers is None or number(node) in numbers):
            found[node] = None
            todo += [parent for parent, _ in node.next_functions]
    return found.keys()


def leaf_of(node: Node) -> Tensor | None:
    """The tensor into whose `.grad` a node adds, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def leaves(nodes: Iterable[Node]) -> set[int]:
    """The id of each leaf tensor, such as a parameter, that these nodes give a gradient."""
    return {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}


def accumulator(parameter: Tensor) -> Node:
    """The node that adds into `.grad`. DDP's reducer has its hook on the same node."""
    with torch.inference_mode(False), torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(parameter).node


def is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def running_functions() -> list[CodeType]:
    """Inside a custom Function's forward, the code of each forward on the stack. Otherwise nothing."""
    if torch._C._is_fwd_grad_enabled() or torch.is_grad_enabled():  # `no_grad` turns off only the second
        return []
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [code for code in codes if code.co_name == "forward"]


def forward_of(node: Node) -> CodeType | None:
    """The code of the forward of the custom Function that made a node."""
    return getattr(inspect.unwrap(node._forward_cls.forward), "__code__", None) if is_custom(node) else None


def is_in_a_graph(node: Node) -> bool:
    """A custom Function's `ctx` can outlive its node, or never have had one."""
    try:
        return bool(node.next_functions)
    except RuntimeError:  # older releases have freed the node under it
        return False


def is_still_saving(node: Node) -> bool:
    """Whether a custom Function has asked to save tensors, and torch has not done it yet."""
    try:
        return node.to_save is not None or not node.saved_tensors
    except RuntimeError:  # already overwritten or freed
        return False


def saved_tensors(node: Node) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor that a node has saved, and whether its backward can read the value.

    This unpacks them, so never call it on a node made under saved-tensor hooks.
    """
    kind: Any = type(node)
    for slot in ("saved_tensors",) if is_custom(node) else _slots(kind):
        try:
            value = getattr(node, slot)
        except RuntimeError:  # already overwritten or freed
            continue
        is_statistic = slot in ("_saved_running_mean", "_saved_running_var")
        read = not (is_statistic and getattr(node, "_saved_training", False))
        for tensor in tensors_in(value):
            yield tensor, read


@cache
def saves_only_arguments(kind: type) -> bool:
    """Whether it is known that nodes of this class do not save their operation's result."""
    return set(_slots(kind)) <= _ARGUMENT_SLOTS


@cache
def _slots(kind: type) -> list[str]:
    slots = [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
    # A norm layer also saves the statistics of its batch, which no other code can write to.
    by_products = ("_saved_result1", "_saved_result2") if "Norm" in kind.__name__ else ()
    return [slot for slot in slots if slot not in by_products]


def under_saved_tensor_hooks() -> bool:
    autograd: Any = torch._C._autograd
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(False) is not None
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    try:  # older releases can only be asked indirectly: they refuse to disable hooks that are in use
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        autograd._saved_tensors_hooks_enable()
    return False


def keeps_random_state(frame: Any) -> bool:
    """A non-reentrant checkpoint keeps its `preserve_rng_state` argument only in a closure."""
    function = frame.recompute_fn
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return "preserve_rng_state" not in cells or bool(cells["preserve_rng_state"].cell_contents)


def under_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


class HiddenSaves(NamedTuple):
    node: str
    arguments: list[Tensor]  # saved before the write
    result: bool  # whether the target is saved after it


def hidden_saves(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> HiddenSaves | None:
    """For a call that is about to write to `args[0]`, find the saves that its node will not show.

    On a view, torch hides the node inside a CopySlices. And in `y *= y`, the operation overwrites what it
    has just saved. So the call is tried first on meta tensors. Returns None if nothing will be hidden.
    """
    target, *others = tensors_in((*args, *kwargs.values()))
    is_view = target._base is not None
    hidden = [tensor for tensor in others if is_view or storage_of(tensor) is storage_of(target)]
    if not (is_view or hidden) or storage_of(target) is None:
        return None
    if not any(tensor.requires_grad for tensor in (target, *others)):
        return None
    originals: dict[torch.UntypedStorage | None, Tensor] = {}

    def on_meta(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(on_meta, value))
        if not isinstance(value, Tensor):
            return value
        empty = torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)
        copy = empty.clone()  # a leaf could not be written to
        originals[copy.untyped_storage()] = value
        return copy

    try:
        written = on_meta(target)
        func(written, *on_meta(args[1:]), **{name: on_meta(value) for name, value in kwargs.items()})
        node = written.grad_fn
        saved = [tensor.untyped_storage() for tensor, _ in saved_tensors(node)]
    except Exception:  # it needs real values, or the real call is about to raise as well
        return None
    if node is None:
        return None
    own = written.untyped_storage()
    arguments = [originals.get(storage) for storage in saved if storage is not own]
    saved_arguments = [tensor for tensor in hidden if any(tensor is each for each in arguments)]
    return HiddenSaves(node.name(), saved_arguments, is_view and own in saved)


def gradient_error(node: Node, incoming: tuple[Any, ...], tensor: Tensor, original: Tensor) -> float | None:
    """The relative error in a built-in node's result, against its result with the saved value of `tensor`.

    Calling a node directly runs no hooks and frees nothing, so the real backward is not affected.
    """
    if is_custom(node):  # the user's code, which may not be safe to run twice
        return None

    def result() -> list[Tensor]:
        return [gradient.to_dense().clone() for gradient in tensors_in(node(*incoming))]

    try:
        with torch.no_grad():
            actual = result()
            with rewound(tensor, original):
                right = result()
            error = max(map(_relative_distance, actual, right), default=0.0)
    except RuntimeError:
        return None
    return error


def _relative_distance(actual: Tensor, right: Tensor) -> float:
    if not torch.equal(actual.isfinite(), right.isfinite()):
        return 1.0
    wide = torch.complex128 if right.is_complex() else torch.float64
    actual, right = (each.to(wide).nan_to_num(0, 0, 0) for each in (actual, right))
    distance, size = torch.linalg.vector_norm(actual - right).item(), torch.linalg.vector_norm(right).item()
    return distance / size if size else float(distance > 0)
