"""Numbers events, and hands them to the sink in batches."""

import linecache
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ddpviz.internals import groups
from ddpviz.record.user_code import user_line, user_stack
from ddpviz.trace.events import Called, Event, Message, Resumed, Source, Unrecorded, Waiting, Where
from ddpviz.trace.messages import is_peers_fault

Sink = Callable[[list[Message]], None]
E = TypeVar("E", bound=Event)

MAX_SOURCE_CHARACTERS = 1_000_000
MAX_BATCH = 2_000


class EventStream:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.step = 0
        self.next_index = 0
        self.joins = (
            0  # `join()` blocks that have ended. Inside one, the ranks make different numbers of calls.
        )
        self._calls: Counter[str] = Counter()
        self.waiting: Waiting | None = None
        self._batch: list[Any] = []
        self.sent_files: set[str] = set()
        self._unseen_features: set[str] = set()

    def here(self, is_inside: Callable[[object], bool] | None = None) -> Where | None:
        """The user's line, with the stack that led to it."""
        where = user_stack(is_inside)
        for place in (where.stack or (where,)) if where else ():
            if place.file not in self.sent_files:
                self._send_source(place.file)
        return where

    def line(self) -> Where | None:
        """The user's line without the stack, which is much quicker to find."""
        where = user_line()
        if where and where.file not in self.sent_files:
            self._send_source(where.file)
        return where

    def _send_source(self, file: str) -> None:
        self.sent_files.add(file)
        text = "".join(linecache.getlines(file))
        if len(text) <= MAX_SOURCE_CHARACTERS:
            self._batch.append(Source(file, text))

    def send(self, message: Message) -> None:
        self._batch.append(message)

    def start_call(self, call: Waiting, channel: str, members: tuple[int, ...] | None) -> Waiting:
        """Number a call that needs other ranks. Their calls with the same channel and number must match it."""
        channel = f"{channel} after {self.joins} joins" if self.joins else channel
        call.channel, call.number, call.members, call.step = channel, self._calls[channel], members, self.step
        self._calls[channel] += 1
        self._batch.append(Called(call))
        return call

    def start_collective(self, call: Waiting, group: Any) -> Waiting:
        return self.start_call(call, *groups.describe(group))

    @property
    def is_joined(self) -> bool:
        """Whether this rank has run out of batches inside `join()`, and only answers the others' collectives."""
        return self.waiting is not None and self.waiting.op == "join"

    def add(self, event: E, where: Where | None) -> E:
        event.index, event.step, event.where = self.next_index, self.step, where
        self.next_index += 1
        self._batch.append(event)
        if len(self._batch) >= MAX_BATCH:
            self.flush()
        return event

    def cannot_see(self, feature: Any) -> None:
        if feature not in self._unseen_features:
            self._unseen_features.add(feature)
            self.add(Unrecorded(feature), self.here())

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self.sink(batch)

    def announce(self, waiting: Waiting | None) -> None:
        """Send at once which call this rank waits in, because it may hang or abort before the next batch."""
        if waiting is not self.waiting:
            self.waiting = waiting
            if waiting and not waiting.channel:
                waiting.step = self.step
            self._batch.append(waiting or Resumed())
            self.flush()

    @contextmanager
    def waiting_in(self, waiting: Waiting | None) -> Iterator[None]:
        """Announce a call while it runs. If it fails because of another rank, it stays announced."""
        outer = self.waiting
        self.announce(waiting)
        try:
            yield
        except Exception as error:
            if not is_peers_fault(str(error)):
                self.announce(outer)
            raise
        self.announce(outer)
