"""Inside a trial: tapes the examples that each DataLoader gives a rank, or gives one device all of them.

They are joined before `collate_fn`, so padding, lists of crops and file names need no care.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ddpviz.comparison.one_device.joining import joined_batches
from ddpviz.comparison.one_device.tape import Replay, Tape, packed, users_stack
from ddpviz.internals.loading import collating_later
from ddpviz.internals.patching import patched, replaced

_MOST_BYTES_FOR_A_STEP = 10**9
LOADS_ALONE = "a loader that only rank 0 uses"


class _Examples(NamedTuple):
    packed: bytes | None
    unpicklable: Any = None


def _pack(examples: Any) -> _Examples:
    """Takes the place of `collate_fn`, in a worker too. As bytes, many small tensors need no shared memory."""
    try:
        return _Examples(packed(examples))
    except (pickle.PicklingError, TypeError, AttributeError):
        return _Examples(None, examples)


class Loaders:
    def __init__(self, tape: Tape, replay: Replay | None, merges: bool) -> None:
        self._tape, self._replay, self._merges = tape, replay, merges
        self._sizes: Counter[Hashable] = Counter()
        self._lengths = {each.name: each.read() for each in replay.first.of_kind("length")} if replay else {}

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(collating_later(_pack, self._next))
        cleanup.enter_context(patched(DataLoader, "__iter__", self._start))
        cleanup.enter_context(patched(DataLoader, "__len__", self._length))

    def _start(self, start: Callable[[Any], Any], loader: DataLoader[Any]) -> Any:
        """One device gets its examples from the tapes, so it is spared the start of workers."""
        needs_workers = not self._replay or self._replay.deals or loader.timeout or loader.worker_init_fn
        with self._tape.paused(), replaced(loader, "num_workers", loader.num_workers if needs_workers else 0):
            return start(loader)

    def _next(self, fetch: Callable[[], _Examples], loader: DataLoader[Any]) -> Any:
        is_live, name = self._tape.is_live, (users_stack()[:1], torch.is_grad_enabled())
        if is_live and self._replay and (entries := self._replay.take("batch", name)):
            if len(entries) == 1 and not self._replay.deals:
                self._tape.met.add(LOADS_ALONE)
                for _ in range(1, self._replay.first.world_size if self._merges and entries[0].file else 1):
                    entries += self._replay.take("batch", name)
                    if not entries[-1].file:
                        break
            if self._replay.deals:
                self._own(fetch)  # which ends the pass, when one device has had the whole dataset
            if not (shares := [pickle.loads(entry.read()) for entry in entries if entry.file]):
                raise StopIteration
            self._tape.met.add("loader")
            self._tape.add("batch")
            if loader.batch_sampler is not None:
                return loader.collate_fn([example for share in shares for example in share])
            batches = [loader.collate_fn(share) for share in shares]
            with suppress(RuntimeError, ValueError):  # batches of unequal shapes, which the stages then show
                return joined_batches(batches)
            return batches[0]
        is_taped = is_live and not self._replay
        try:
            own = self._own(fetch)
        except StopIteration:
            if is_taped:
                self._tape.add("batch", name)
            raise
        if own.packed is None:
            return loader.collate_fn(own.unpicklable)
        if is_taped and self._has_room_for(name, len(own.packed)):
            self._tape.add("batch", name, own.packed)
        with self._tape.paused():
            examples = pickle.loads(own.packed)
        return loader.collate_fn(examples)

    def _has_room_for(self, name: Hashable, size: int) -> bool:
        """A pass that trains nothing, such as a validation, may go through a whole dataset."""
        self._sizes[name, len(self._tape.steps)] += size
        return self._sizes[name, len(self._tape.steps)] <= _MOST_BYTES_FOR_A_STEP

    def _own(self, fetch: Callable[[], _Examples]) -> _Examples:
        with self._tape.paused():  # what a sampler or an augmentation draws is in the examples
            return fetch()

    def _length(self, length: Callable[[Any], int], loader: DataLoader[Any]) -> int:
        """With joined batches, an epoch has as many as it has on a rank."""
        own, name = length(loader), _signature(loader)
        if self._replay:
            return own if self._replay.deals else self._lengths.get(name, own)
        if self._tape.is_live and self._lengths.get(name) != own:
            self._lengths[name] = own
            self._tape.add("length", name, own)
        return own


def _signature(loader: DataLoader[Any]) -> Hashable:
    dataset: Any = loader.dataset
    return type(dataset).__name__, hasattr(dataset, "__len__") and len(dataset), loader.batch_size
