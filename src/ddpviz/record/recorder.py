"""Installs the recorder's hooks in torch, and removes them again."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals import modes, support
from ddpviz.internals.patching import replaced
from ddpviz.internals.tensors import unwatched
from ddpviz.record import fingerprints, wrappers
from ddpviz.record.checkpoints import CheckpointHooks
from ddpviz.record.collectives import CollectiveHooks
from ddpviz.record.event_stream import Sink
from ddpviz.record.forwards import ForwardHooks
from ddpviz.record.loaders import LoaderHooks
from ddpviz.record.operations import OperationHooks
from ddpviz.record.optimizers import OptimizerHooks
from ddpviz.record.state import State
from ddpviz.trace.events import Message

_active: list["Recorder"] = []


class Recorder:
    """Inside its `with` block, sends what this thread does with torch to `sink`, in batches of messages."""

    def __init__(self, sink: Sink, max_steps: int | None = None, after_imports: bool = False) -> None:
        """Pass `after_imports` if the user's modules may have imported collectives by name already."""
        support.require_supported_torch()
        support.require(support.COMPILER)
        self._state, self._after_imports = State(sink, max_steps), after_imports
        self._cleanup = ExitStack()

    def __enter__(self) -> "Recorder":
        state, mode = self._state, OperationHooks(self._state)
        self._compiled = modes.compiled_frames()
        with ExitStack() as cleanup:
            for hooks in (OptimizerHooks(state), wrappers.WrapperHooks(state), CheckpointHooks(state)):
                hooks.install(cleanup)
            LoaderHooks(state).install(cleanup)
            CollectiveHooks(state).install(cleanup, self._after_imports)
            ForwardHooks(state, mode).install(cleanup)
            mode.install(cleanup)
            _active.append(self)
            cleanup.callback(_active.remove, self)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None = None, *exception: object) -> None:
        if kind in (None, SystemExit) and self in _active:
            with unwatched():
                fingerprints.finish(self._state)
        self._cleanup.close()
        if modes.compiled_frames() > self._compiled:
            self._state.stream.cannot_see("compile")
        self._state.stream.flush()

    def add_wrapper(self, wrapper: DistributedDataParallel) -> None:
        """Record a model that was wrapped before the recorder started."""
        wrappers.add_wrapper(self._state, wrapper)

    @staticmethod
    def active() -> "Recorder | None":
        return _active[-1] if _active else None

    @contextmanager
    def also_sending_to(self, extra: Sink) -> Iterator[None]:
        """Share this recorder with a second sink. Two recorders would record each other's calls."""
        stream, sink = self._state.stream, self._state.stream.sink

        def both(messages: list[Message]) -> None:
            sink(messages)
            extra(messages)

        stream.flush()
        stream.sent_files.clear()
        extra([parameters.history for parameters in self._state.parameter_sets.values()])
        with replaced(stream, "sink", both):
            try:
                yield
            finally:
                stream.flush()


def _stop_in_forked_child() -> None:
    """A DataLoader worker is not the rank, and must not write to the rank's sink."""
    for recorder in reversed(_active.copy()):
        recorder._state.stream.sink = lambda messages: None
        recorder._cleanup.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
