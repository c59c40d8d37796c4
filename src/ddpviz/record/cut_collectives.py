"""Finds the collectives that a loss is computed from, and whose backward sends nothing to the other ranks."""

import math
from collections import Counter, defaultdict
from types import CodeType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ddpviz.internals import graph
from ddpviz.internals.tensors import sample, storage_of, unwatched
from ddpviz.record.checksums import checksum
from ddpviz.record.flows import Flows, Operation, Source
from ddpviz.trace.events import CutCollective, Values, Where

MAX_SEARCHES = 8  # of a graph, for the Function that holds one line
_EXCHANGES = ("all_gather", "all_to_all", "reduce_scatter")
_JOINS = ("cat", "concat", "concatenate", "stack", "vstack", "hstack", "setitem", "copy_", "index_copy")
_COPIES = ("clone", "contiguous", "to", "float", "type_as", "reshape", "flatten", "view", "getitem", "narrow")


class CutCollectives:
    def __init__(self, flows: Flows) -> None:
        self._flows = flows
        self.reported: set[Where | None] = set()
        self.communicating: set[type] = set()  # the classes of the nodes whose backward has made a collective
        # The collectives made inside each forward since the last backward, with the size of each that is a sum.
        self._inside: dict[CodeType, dict[Where | None, tuple[CutCollective, int | None]]] = defaultdict(dict)
        self._searches: Counter[Where | None] = Counter()

    def after_collective(
        self, event: CutCollective, reduce_op: str, sent: Tensor, written: list[Tensor], in_training: bool
    ) -> None:
        is_sum = event.op == "all_reduce" and reduce_op in ("SUM", "AVG")
        if event.where in self.reported or not (is_sum or event.op.startswith(_EXCHANGES)):
            return
        if not (sent.is_floating_point() or sent.is_complex()):
            return
        forwards = graph.running_functions()
        for code in forwards if self._searches[event.where] < MAX_SEARCHES else ():
            self._inside[code][event.where] = event, sent.numel() if is_sum else None
        if is_sum:
            if sent.requires_grad and not forwards and (node := graph.maker(sent)) is not None:
                event.keeps = "own-term"
                self._flows.watch(node, _Sum(self, event, type(node), averages=reduce_op == "AVG"))
        elif sent.requires_grad or in_training:
            source = _Gathered(self, event, sample(sent), sent.requires_grad)
            for tensor in written:
                self._flows.tag(tensor, source)

    def before_backward(self, roots: Any) -> None:
        """A function mode does not see a custom Function, so its node is looked for in the graph."""
        if not self._inside:
            return
        inside, self._inside = self._inside, defaultdict(dict)
        self._searches.update({where for calls in inside.values() for where in calls})
        for node in graph.walk_from(roots):
            if (code := graph.forward_of(node)) and _takes_an_activation(node):
                for cut, summed in inside[code].values():
                    self._flows.watch(node, _InFunction(self, cut, type(node), summed))


class _Cut(Source):
    def __init__(self, cuts: CutCollectives, cut: CutCollective, node_class: type | None = None) -> None:
        super().__init__(cut.where)
        self._cuts, self._cut, self._node_class = cuts, cut, node_class

    def event(self) -> CutCollective | None:
        if self.where in self._cuts.reported or (
            self._node_class and self._node_class in self._cuts.communicating
        ):
            return None
        self._cuts.reported.add(self.where)
        return self._cut


class _InFunction(_Cut):
    def __init__(
        self, cuts: CutCollectives, cut: CutCollective, node_class: type, summed: int | None
    ) -> None:
        super().__init__(
            cuts,
            replace(cut, keeps="function", function=node_class.__name__.removesuffix("Backward")),
            node_class,
        )
        self._summed, self._is_statistic = summed, False

    def arrive(self, gradients: tuple[Tensor | None, ...]) -> None:
        """A sum of another size than any result is a statistic, such as a count for a moving average."""
        with unwatched():
            sizes = {gradient.numel() for gradient in gradients if gradient is not None}
        self._is_statistic = self._summed is not None and self._summed not in sizes

    def event(self) -> CutCollective | None:
        return None if self._is_statistic else super().event()


class _Sum(_Cut):
    """A tensor with a graph, all-reduced in place."""

    def __init__(self, cuts: CutCollectives, cut: CutCollective, node_class: type, averages: bool) -> None:
        super().__init__(cuts, cut, node_class)
        self._averages, self._is_the_loss = averages, False

    def arrive(self, gradients: tuple[Tensor | None, ...]) -> None:
        with unwatched():
            if self._averages:
                self._cut.gradient = checksum(gradients)
            if len(gradients) == 1 and (gradient := gradients[0]) is not None and gradient.numel() == 1:
                # Summing the finished loss, to print it, changes no gradient. A GradScaler's scale is a power of 2.
                (value,) = sample(gradient) or [None]
                self._is_the_loss = value is not None and value >= 1 and math.frexp(value)[0] == 0.5

    def event(self) -> CutCollective | None:
        return None if self._is_the_loss else super().event()


class _Gathered(_Cut):
    """The results of a gather. If what it sent had no graph, they count only once a graph is put among them."""

    def __init__(self, cuts: CutCollectives, cut: CutCollective, sent: Values, had_graph: bool) -> None:
        super().__init__(cuts, cut)
        self._sent, self._had_graph = sent, had_graph

    def passes(self, tensor: Tensor, operation: Operation) -> bool:
        name, result = operation.name, operation.result
        if name in ("detach", "data") or not (result.is_floating_point() or result.is_complex()):
            return False
        # What is computed under no_grad, such as a target, is meant to have no gradient.
        is_meant_to_learn = self._had_graph and torch.is_grad_enabled()
        return is_meant_to_learn or name in _JOINS or name in _COPIES or _is_view(result, tensor)

    def enters(self, tensor: Tensor, operation: Operation) -> bool:
        is_target = tensor is operation.result
        if tensor.requires_grad and not is_target:  # a Function has given it a graph, or the user will
            return False
        own = (each for each in operation.tensors if each.requires_grad and each is not tensor)
        if operation.name in _JOINS and any(sample(each) == self._sent for each in own):
            self._cut.keeps = "own-part"
            return True
        return self._had_graph and not is_target


def _takes_an_activation(node: graph.Node) -> bool:
    """If only its own weights need a gradient, as in a first SyncBatchNorm, there is nothing to send back."""
    return any(parent is not None and graph.leaf_of(parent) is None for parent, _ in node.next_functions)


def _is_view(result: Tensor, tensor: Tensor) -> bool:
    return result is not tensor and storage_of(result) is storage_of(tensor)
