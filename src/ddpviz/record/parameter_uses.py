"""Notes how a forward used each parameter, so that a missing gradient can be told from an unused parameter."""

from collections import defaultdict, deque
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ddpviz.internals import graph
from ddpviz.internals.tensors import tensors_in
from ddpviz.record.event_stream import EventStream
from ddpviz.trace.events import Cut, Where

# These give a tensor's values without its graph.
_DETACHING = {
    *("detach", "data", "item", "tolist", "numpy", "__array__", "__float__", "tensor"),
    *("argmax", "argmin", "argsort", "long", "int", "bool", "multinomial"),
}
# These take only a shape, a dtype or a device from their tensor.
_SHAPE_ONLY = ("new_", "type_as", "view_as", "expand_as", "reshape_as", "requires_grad_")
_ACCIDENTS = ("checkpoint", "autocast")
MAX_DETACHED = 32  # tensors in one forward. Each keeps a graph alive until that forward ends.
MAX_DETACHED_LATER = 4  # between the forward and its backward. Each costs a walk of the graph.
_Reason = tuple[Any, str, Where | None]  # what lost the gradient, the operation, and its line


class ParameterUses:
    """The uses since the last backward. Parameters are known by their ids."""

    def __init__(self, stream: EventStream) -> None:
        self._stream = stream
        self.in_training_forward = False  # a forward through DDP with gradients on is running
        # A reentrant checkpoint has a graph only if one of its inputs needs a gradient.
        self.checkpoint_without_graph: Where | None = None
        self.in_checkpoint_with_graph = False
        self.reset()

    def reset(self) -> None:
        self.awaits_backward = False
        self._with_graph: set[int] = set()
        self._without_graph: dict[int, _Reason] = {}
        self._cast_under_no_grad: dict[int, Where | None] = {}  # autocast keeps such a cast in its cache
        self._detached_nodes: deque[tuple[graph.Node, _Reason]] = deque(maxlen=MAX_DETACHED)
        self._detached_leaves: list[tuple[set[int], _Reason]] = []  # the parameters behind each such node
        self._detached_later = 0

    def after_operation(self, op: str, args: Any, result: Any, made_node: bool) -> None:
        """Call this for each operation from the start of a training forward until its backward."""
        if made_node and not self._cast_under_no_grad:
            for value in args:
                if type(value) is nn.Parameter:
                    self._with_graph.add(id(value))
            return
        for tensor in tensors_in(args, depth=3) if op == "tensor" else args:
            if not (isinstance(tensor, Tensor) and tensor.requires_grad):
                continue
            if isinstance(tensor, nn.Parameter):
                if self.in_training_forward and _is_computed_from_values(op, result):
                    self._note_parameter(op, tensor, result)
            elif not (made_node or self.in_checkpoint_with_graph):
                detaches = op in _DETACHING or (
                    not torch.is_grad_enabled() and _is_computed_from_values(op, result)
                )
                if detaches and (node := graph.maker(tensor)):
                    self._note_detached(
                        node, ("operation" if op in _DETACHING else "no_grad", op, self._stream.here())
                    )

    def _note_detached(self, node: graph.Node, reason: _Reason) -> None:
        if self.in_training_forward:
            self._detached_nodes.append((node, reason))
        elif self._detached_later < MAX_DETACHED_LATER:
            self._detached_later += 1
            self._detached_leaves.append((graph.leaves(graph.walk([node])), reason))

    def _note_parameter(self, op: str, parameter: Tensor, result: Any) -> None:
        key = id(parameter)
        if self.in_checkpoint_with_graph:
            self._with_graph.add(key)
        elif not torch.is_grad_enabled():
            if key not in self._without_graph:
                where = self.checkpoint_without_graph or self._stream.here()
                self._without_graph[key] = (
                    "checkpoint" if self.checkpoint_without_graph else "no_grad",
                    op,
                    where,
                )
                if torch.is_autocast_cache_enabled() and torch.is_autocast_enabled(parameter.device.type):
                    self._cast_under_no_grad[key] = where
        elif op in _DETACHING:
            self._without_graph.setdefault(key, ("operation", op, self._stream.here()))
        elif key in self._cast_under_no_grad and not _leads_to(result, parameter):
            self._without_graph[key] = "autocast", op, self._cast_under_no_grad[key]
        else:
            self._with_graph.add(key)

    def end_forward(self, reaches_everything: bool) -> None:
        if not reaches_everything:
            self._detached_leaves += [
                (graph.leaves(graph.walk([node])), why) for node, why in self._detached_nodes
            ]
            del self._detached_leaves[:-MAX_DETACHED]
        self._detached_nodes.clear()

    def why_no_gradient(self, parameters: dict[str, Tensor]) -> list[Cut]:
        """Group these parameters by why they got no gradient. Those that no operation used are left out."""
        self.end_forward(reaches_everything=False)  # Lightning calls backward inside the forward
        names: dict[_Reason, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            key = id(parameter)
            reason = ("unused-result", "", None) if key in self._with_graph else self._without_graph.get(key)
            if not parameter.requires_grad:
                reason = "frozen", "", None
            elif detached := [pair for pair in reversed(self._detached_leaves) if key in pair[0]]:
                # The detached tensor that is nearest to the parameter has the fewest parameters behind it.
                reason = min(detached, key=lambda pair: len(pair[0]))[1]
            if reason:
                names[reason[0], reason[1] if reason[0] == "operation" else "", reason[2]].append(name)
        return [Cut(own, *reason) for reason, own in names.items()]

    def lost_by_accident(self, parameters: dict[str, Tensor]) -> list[Cut]:
        """The same, for the two causes that nobody intends and that find_unused_parameters=True hides."""
        suspects = {
            n: p for n, p in parameters.items() if self._without_graph.get(id(p), ("",))[0] in _ACCIDENTS
        }
        return [cut for cut in self.why_no_gradient(suspects) if cut.by in _ACCIDENTS] if suspects else []


def _is_computed_from_values(op: str, result: Any) -> bool:
    first = result[0] if isinstance(result, tuple) and result else result
    return isinstance(first, Tensor) and not (op.startswith(_SHAPE_ONLY) or op.endswith("_like"))


def _leads_to(result: Any, parameter: Tensor) -> bool:
    """Whether the few nodes that one operation makes lead to a parameter that it was given."""
    return any(graph.leaf_of(node) is parameter for node in islice(graph.nearest_first(result), 24))
