"""What one process of a trial writes down, and how one device plays the ranks' tapes back."""

import io
import os
import pickle
import shutil
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

from torch.utils.data import get_worker_info

from ddpviz.comparison.sketches import Sketches
from ddpviz.comparison.trial import MAX_BYTES, Key, TooLarge
from ddpviz.comparison.wrappers import Observed
from ddpviz.internals.tensors import storage_of, unwatched
from ddpviz.record.user_code import owner_of
from ddpviz.trace.events import Where

Stack = tuple[tuple[str, int], ...]  # files and lines of the user's code, innermost first
_writing = threading.Lock()


class Entry(NamedTuple):
    kind: str
    name: Hashable  # entries of one kind and name make a stream, which each run goes through in order
    stack: Stack
    round: int  # how many optimizer steps came before it
    file: str = ""
    offset: int = 0

    @property
    def where(self) -> Where | None:
        return Where(*self.stack[0]) if self.stack else None

    def read(self) -> Any:
        if not self.file:
            return None
        with open(self.file, "rb") as file:
            file.seek(self.offset)
            return pickle.load(file)


@dataclass
class Tape:
    """The values of its entries are in files, so that memory does not grow with the steps."""

    folder: str
    observed: Observed
    world_size: int = 1
    entries: list[Entry] = field(default_factory=list)
    steps: list[Key] = field(default_factory=list)  # the one that ended each round
    own_gradients: dict[Key, Sketches] = field(default_factory=dict)  # before any averaging
    met: set[str] = field(default_factory=set)  # such as "dropout" and "batch norm"
    is_training: bool = False  # False until it makes a wrapper or an optimizer
    is_over: bool = False
    _paused: list[int] = field(default_factory=list)  # threads, as one may load batches while another trains

    @property
    def is_live(self) -> bool:
        return not (self.is_over or threading.get_ident() in self._paused) and get_worker_info() is None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Round what is not the program's training: ddpviz's own work, and a loader's."""
        self._paused.append(threading.get_ident())
        try:
            yield
        finally:
            self._paused.remove(threading.get_ident())

    def add(self, kind: str, name: Hashable = None, value: object = None) -> None:
        entry = Entry(kind, name, users_stack(), len(self.steps))
        if value is not None:
            with self.paused(), unwatched():
                data = packed(value)
            with _writing, self._open("values", "ab") as file:
                entry = entry._replace(file=str(file.name), offset=file.tell())
                self._check_room(entry.offset, len(data))
                file.write(data)
        self.entries.append(entry)

    def _check_room(self, used: int, wanted: int) -> None:
        if used + wanted > MAX_BYTES:
            raise TooLarge(
                f"One rank's weights, examples and draws pass the limit of {MAX_BYTES // 10**9} GB."
            )
        if shutil.disk_usage(self.folder).free < 8 * wanted + 10**8:  # the other ranks write now too
            raise TooLarge(f"There is too little room in {self.folder}. TMPDIR moves it.")

    def of_kind(self, kind: str, rounds: range | None = None) -> list[Entry]:
        return [each for each in self.entries if each.kind == kind and (not rounds or each.round in rounds)]

    def save(self) -> None:
        with self._open("tape", "wb") as file:
            pickle.dump(self, file)

    def _open(self, suffix: str, mode: str) -> BinaryIO:
        return open(os.path.join(self.folder, f"{os.getpid()}.{suffix}"), mode)  # type: ignore[return-value]


class Replay:
    """Gives one device, at each place in the program, what the ranks had there.

    It gets every rank's value at once. If it `deals`, it gets one rank's at a time, in turn: that suits a
    program which accumulates more batches when it has fewer ranks. The draws that are named in `per_example`
    are made once for each example, so it gets one rank's for a whole batch, and then the next rank's.
    """

    def __init__(self, tapes: Sequence[Tape], deals: bool, per_example: Collection[Hashable] = ()) -> None:
        self.deals, self.first = deals, tapes[0]
        self._backwards = max(1, len(self.first.of_kind("loss")))
        self._lone = lone_stacks(tapes)
        self._streams: dict[Hashable, list[list[Entry]]] = defaultdict(lambda: [[] for _ in tapes])
        self._taken: Counter[Hashable] = Counter()
        in_order = []
        for rank, tape in enumerate(tapes):
            shared = [entry for entry in tape.entries if entry.stack not in self._lone]
            batches = accumulate(int(entry.kind in ("batch", "loss")) for entry in shared)
            in_order += [(batch, rank, entry) for batch, entry in zip(batches, shared, strict=True)]
        for _, rank, entry in sorted(in_order, key=itemgetter(0, 1)):
            if not (deals and entry.kind == "batch" and not entry.file):  # the end of a rank's pass
                self._streams[entry.kind, entry.name, False][0 if entry.name in per_example else rank].append(
                    entry
                )
        for entry in self.first.entries:
            if entry.stack in self._lone:
                self._streams[entry.kind, entry.name, True][0].append(entry)

    def take(self, kind: str, name: Hashable, may_deal: bool = True) -> list[Entry]:
        """Empty where the ranks never came this far."""
        key = kind, name, is_among(users_stack(), self._lone)
        streams = [stream for stream in self._streams[key] if stream]
        number = self._taken[key]
        self._taken[key] += 1
        if self.deals and may_deal and streams:
            for_each_backward = max(1, len(streams[0]) // self._backwards)
            turn, within = divmod(number, for_each_backward)
            batch, rank = divmod(turn, len(streams))
            streams, number = [streams[rank]], batch * for_each_backward + within
        return [stream[number] for stream in streams if number < len(stream)]


def lone_stacks(tapes: Iterable[Tape]) -> frozenset[Stack]:
    """The places that only some ranks come to, such as a validation on rank 0."""
    stacks = [{entry.stack for entry in tape.entries if entry.stack} for tape in tapes]
    return frozenset(set.union(*stacks) - set.intersection(*stacks))


def is_among(stack: Stack, stacks: frozenset[Stack]) -> bool:
    """One device may have more outer frames, as when it calls the function that mp.spawn would have."""
    return bool(stacks) and any(stack[:depth] in stacks for depth in range(1, len(stack) + 1))


def users_stack() -> Stack:
    frames = traceback.walk_stack(sys._getframe(1))
    places = ((frame.f_code.co_filename, line or 0) for frame, line in frames)
    return tuple(place for place in places if owner_of(place[0]) == "user")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row of a dataset's tensor would otherwise take the whole tensor along."""
        storage = storage_of(value)
        if storage is None or storage.nbytes() <= value.numel() * value.element_size():
            return NotImplemented
        return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def packed(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()
