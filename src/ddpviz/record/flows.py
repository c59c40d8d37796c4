"""Follows a tensor that has no graph, such as a batch, to learn whether a loss is computed from it.

The tensor's memory is tagged with its `Source`, and each operation hands the tag on to its result. The first
operation that makes an autograd node gets a hook. If that hook runs, a backward has come through. Only a few
tensors of each kind are followed, so most steps pay nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from ddpviz.internals import graph
from ddpviz.internals.tensors import storage_of, tensors_in
from ddpviz.record.checksums import checksum
from ddpviz.record.event_stream import EventStream
from ddpviz.record.names import Names
from ddpviz.trace.events import InLoss, Where

# These take only a shape, a dtype or a device from all of their tensors, or from all but the first.
_MAKES_ALIKE, _CONVERTS = ("new", "empty"), ("to", "type_as", "view_as", "expand_as", "reshape_as")
_SELECTS = ("getitem", "index_select", "gather", "take", "take_along_dim", "masked_select")


class Operation(NamedTuple):
    name: str
    args: Sequence[Any]
    tensors: list[Tensor]  # among its arguments
    result: Tensor  # the first, if it has several


class Source:
    """Where a followed tensor came from."""

    lifetime = 1  # backward passes after which it is no longer followed

    def __init__(self, where: Where | None) -> None:
        self.where, self.is_reported = where, False
        self.last_backward: int | None = None

    def passes(self, tensor: Tensor, operation: Operation) -> bool:
        """Whether the result of an operation that made no node still stands for this source."""
        return True

    def enters(self, tensor: Tensor, operation: Operation) -> bool:
        """Whether it counts that an operation has taken `tensor` into a graph."""
        return True

    def route(self, tensor: Tensor, operation: Operation) -> int:
        """Differs between ranks that take different parts of equal tensors, as with `batch[rank::2]`."""
        is_copy = operation.name in _SELECTS and storage_of(operation.result) is not storage_of(tensor)
        return hash((tensor.storage_offset(), checksum(operation.result) or 0 if is_copy else 0))

    def arrive(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Called in backward, with the gradients of the node that took the tensor."""

    def event(self) -> InLoss | None:
        """Called after that backward."""
        raise NotImplementedError


class Flows:
    def __init__(self, stream: EventStream, names: Names) -> None:
        self._stream, self._names = stream, names
        self.is_active = False  # whether anything is tagged; it is read at each operation
        self.backwards = 0  # those that have reached a wrapped model
        self.batch_sizes: set[int] = set()  # first dimensions of batches, and of the wrapped models' inputs
        self.loss: int | None = None  # the checksum of what the running backward started from
        self._tags: WeakKeyDictionary[UntypedStorage, dict[Source, int]] = WeakKeyDictionary()
        self._reached: dict[Source, set[int]] = {}  # in this backward, each with its routes

    def tag(self, tensor: Tensor, source: Source, route: int = 0) -> None:
        """Follow a tensor that has just been filled."""
        source.last_backward = source.last_backward or self.backwards + source.lifetime
        if self.follows(source) and (storage := storage_of(tensor)) is not None:
            self._tags[storage], self.is_active = {source: route}, True

    def follows(self, source: Source) -> bool:
        return not source.is_reported and (
            source.last_backward is None or self.backwards < source.last_backward
        )

    def untag(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._tags.pop(storage, None)

    def watch(self, node: graph.Node, source: Source, route: int = 0) -> None:
        """Report the source if a backward comes through this node."""
        node.register_prehook(partial(self._on_gradient, source, route))

    def after_operation(self, name: str, args: Sequence[Any], made: Any, made_node: bool) -> None:
        if not self._tags or name.startswith(_MAKES_ALIKE) or name.endswith("_like"):
            return
        tensors = list(tensors_in(args, depth=2))
        tagged = [
            (tensor, storage, tags)
            for tensor in (tensors[:1] if name in _CONVERTS else tensors)
            if (storage := storage_of(tensor)) is not None and (tags := self._tags.get(storage))
        ]
        for result in tensors_in(made, depth=1) if tagged else ():
            operation, target = Operation(name, args, tensors, result), storage_of(result)
            node = graph.maker(result) if made_node and result.requires_grad else None
            handed_on: dict[Source, int] = {}
            for tensor, storage, tags in tagged:
                for source, route in list(tags.items()):
                    if node is not None:
                        if source.enters(tensor, operation):
                            self.watch(node, source, hash((route, source.route(tensor, operation))))
                    elif not source.passes(tensor, operation):
                        if storage is target:
                            del tags[source]
                    elif storage is not target:  # a view has its base's tags
                        step = source.route(tensor, operation)
                        handed_on[source] = hash((route, step, handed_on.get(source, 0)))
            # What is kept in a parameter or a buffer, such as a queue of keys, is state and no longer a batch.
            if handed_on and target is not None and not self._names.member_of(result):
                self._tags.setdefault(target, {}).update(handed_on)

    def _on_gradient(self, source: Source, route: int, gradients: tuple[Tensor | None, ...]) -> None:
        self._reached.setdefault(source, set()).add(route)
        source.arrive(gradients)

    def end_backward(self, modules: list[str]) -> None:
        """`modules` are the wrapped models that the backward gave gradients. It is empty if the backward failed."""
        reached, self._reached = self._reached, {}
        if not modules:
            return
        self.backwards += 1
        for source, routes in reached.items():
            if not source.is_reported and (event := source.event()):
                event.modules, event.backward = modules, self.backwards
                event.route = checksum(sorted(routes)) or 0
                self._stream.add(event, source.where)
            source.is_reported = True
        if self.is_active:
            for storage, tags in list(self._tags.items()):
                for source in [source for source in tags if not self.follows(source)]:
                    del tags[source]
                if not tags:
                    del self._tags[storage]
            self.is_active = bool(self._tags)
