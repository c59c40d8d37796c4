"""Counts each DataLoader's batches and passes, and follows a few of its batches into the loss."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sized
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ddpviz.internals import ddp, loaders
from ddpviz.internals.patching import patched, replaced
from ddpviz.internals.tensors import tensors_in, unwatched
from ddpviz.record.checksums import checksum, length_of, parts_of
from ddpviz.record.flows import Operation, Source
from ddpviz.record.state import State
from ddpviz.trace.events import Batch, Fetched, Where

# The first batches of a loader are followed, and after those the first batch of a few more passes.
FOLLOWED_BATCHES = 8
FOLLOWED_PASSES = 8
FOLLOWED_LOADERS = 16  # of one line, which may make a new loader at every step
_REDUCTIONS = ("sum", "mean", "std", "var", "std_mean", "var_mean", "min", "max", "amin", "amax", "bincount")


@dataclass
class _Loader:
    number: int
    passes: int = 0
    followed: int = 0  # batches
    ran_out: bool = False  # in its latest pass
    is_followed: bool = True
    stored: int | None = None


@dataclass
class _Pass:
    loader: _Loader | None = None  # None for one that began before the recording
    # The checksum and the number of the indices of its first batches, which workers load ahead.
    indices: deque[tuple[int | None, int]] = field(default_factory=deque)
    asked: int = 0  # times that its sampler was asked for indices
    where: Where | None = None
    number: int = 0  # among the passes on that line; 0 until its first batch is asked for
    batches: int = 0
    first_step: int = 0
    first_backward: int = 0


class LoaderHooks:
    def __init__(self, state: State) -> None:
        self.state, self._numbers = state, count()
        self._loaders: WeakKeyDictionary[Any, _Loader] = WeakKeyDictionary()
        self._passes: WeakKeyDictionary[Any, _Pass] = WeakKeyDictionary()  # by iterator
        self._passes_at: Counter[Where | None] = Counter()
        self._loaders_at: Counter[Where | None] = Counter()

    def install(self, cleanup: ExitStack) -> None:
        methods: dict[str, Callable[..., Any]] = {
            "__init__": self.begin,
            loaders.RESTART: self.begin,
            loaders.NEXT_INDICES: self.next_indices,
            "__next__": self.next_batch,
        }
        for name, around in methods.items():
            cleanup.enter_context(patched(ddp.LOADER_ITERATOR, name, around))

    def begin(
        self, begin: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        with suppress(TypeError):  # a subclass that cannot be hashed
            self._passes[iterator] = _Pass(self._loaders.setdefault(loader, _Loader(next(self._numbers))))
        begin(iterator, loader, *args, **kwargs)

    def next_indices(self, next_indices: Callable[[Any], Any], iterator: Any) -> Any:
        indices = next_indices(iterator)
        if (current := self._passes.get(iterator)) and current.asked < FOLLOWED_BATCHES:
            current.asked += 1
            with unwatched():
                current.indices.append((checksum(indices), length_of(indices)))
        return indices

    def next_batch(self, next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        state = self.state
        current = self._passes.get(iterator) or self._passes.setdefault(iterator, _Pass())
        is_seen = threading.get_ident() == state.thread and not state.in_loader
        if not current.number:
            self._start(current, iterator, is_seen)
        try:
            with replaced(state, "in_loader", True) if is_seen else ExitStack():
                batch = next_batch(iterator)
        except StopIteration:
            # A pass without any step, as in validation, is no epoch.
            state.epochs += state.stream.step > current.first_step
            self._passes.pop(iterator, None)
            if is_seen and current.loader:
                current.loader.ran_out, state.batch_without_tensors = True, None
                self._record_count(current, iterator, ended=True)
            raise
        current.batches += 1
        if is_seen and current.loader:
            if torch.is_grad_enabled():
                self._record_count(current, iterator, ended=False)
            with unwatched():
                self._follow(current, current.loader, iterator, batch)
        return batch

    def _start(self, current: _Pass, iterator: Any, is_seen: bool) -> None:
        state = self.state
        current.where = state.stream.here() if is_seen else None
        self._passes_at[current.where] += 1
        current.number = self._passes_at[current.where]
        current.first_step, current.first_backward = state.stream.step, state.flows.backwards
        if loader := current.loader:
            loader.passes += 1
            if loader.passes == 1:
                self._loaders_at[current.where] += 1
                loader.is_followed = is_seen and self._loaders_at[current.where] <= FOLLOWED_LOADERS

    def _record_count(self, current: _Pass, iterator: Any, ended: bool) -> None:
        backwards = self.state.flows.backwards - current.first_backward
        is_iterable = isinstance(loaders.dataset_of(iterator), IterableDataset)
        event = Fetched(current.number, current.batches, backwards, ended, is_iterable)
        self.state.stream.add(event, current.where)

    def _follow(self, current: _Pass, loader: _Loader, iterator: Any, batch: Any) -> None:
        state, is_first = self.state, current.batches == 1
        indices, asked_for = current.indices.popleft() if current.indices else (None, 0)
        state.batch_without_tensors, restarts, loader.ran_out = None, loader.ran_out, False
        is_due = loader.followed < FOLLOWED_BATCHES or (is_first and loader.passes <= FOLLOWED_PASSES)
        if not (loader.is_followed and is_due):
            return
        dataset = loaders.dataset_of(iterator)
        tensors = [part for part in parts_of(batch) if isinstance(part, Tensor)]
        event = Batch(loader.number, checksum(batch), is_first=is_first, restarts=restarts)
        if not isinstance(dataset, IterableDataset):
            if is_first:
                loader.stored = _stored_examples(dataset)
            # A `collate_fn` that keeps only this rank's share leaves fewer rows than it was given.
            has_all = any(length_of(part) == asked_for for part in tensors) and asked_for > 0
            event.indices, event.stored = indices or 0, loader.stored if has_all else None
            if sampler := _distributed_sampler(loaders.sampler_of(iterator)):
                event.has_sampler = True
                event.epoch = checksum(sampler.get("epoch")) if sampler.get("shuffle") is True else None
        loader.followed += 1
        source = _Batch(current.where, event)
        for position, tensor in enumerate(tensors):
            state.flows.tag(tensor, source, position)
        state.batch_without_tensors = None if tensors else source
        state.flows.batch_sizes.update(map(length_of, tensors))


def note_made_from_batch(state: State, value: Any) -> None:
    """A batch of texts or arrays has no tensor to follow. The tensors that the loop then makes stand for it."""
    if (source := state.batch_without_tensors) and state.flows.follows(source):
        for tensor in tensors_in(value):
            state.flows.tag(tensor, source, checksum(tensor) or 0)


class _Batch(Source):
    lifetime = 3  # a framework may fetch a batch before it trains on the one before

    def __init__(self, where: Where | None, batch: Batch) -> None:
        super().__init__(where)
        self._batch = batch

    def passes(self, tensor: Tensor, operation: Operation) -> bool:
        """A statistic over the examples, such as a mean to normalise with, is no example."""
        return operation.name not in _REDUCTIONS or length_of(operation.result) == length_of(tensor)

    def event(self) -> Batch:
        return self._batch


def _stored_examples(dataset: Any) -> int | None:
    """The checksum of a dataset that holds its examples, or their file names. Augmentation does not change it."""
    try:
        size = len(dataset) if isinstance(dataset, Sized) else None
    except Exception:  # a loader with its own sampler never asks
        return None
    # One that holds more than its length may pick this rank's share in `__getitem__`.
    holds_examples = any(length_of(part) == size for part in parts_of(dataset))
    return checksum(dataset) if holds_examples else None


def _distributed_sampler(sampler: Any, depth: int = 3) -> dict[str, Any] | None:
    """The attributes of a DistributedSampler, or of one that is built like it, also inside other samplers."""
    attributes = getattr(sampler, "__dict__", {})
    if hasattr(type(sampler), "set_epoch") and {"epoch", "num_replicas"} <= attributes.keys():
        return attributes
    inner = (_distributed_sampler(each, depth - 1) for each in attributes.values() if depth)
    return next(filter(None, inner), None)
