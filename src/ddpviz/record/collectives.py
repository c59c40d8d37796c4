"""Records calls to torch.distributed: collectives, point-to-point calls, new groups and `join()`."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from ddpviz.internals import ddp, graph, groups, modes
from ddpviz.internals.patching import patched, wrapped
from ddpviz.internals.tensors import sample, tensors_in, unwatched
from ddpviz.record import fingerprints, new_nodes, writes
from ddpviz.record.state import State
from ddpviz.record.user_code import owner_of
from ddpviz.trace.events import Collective, CutCollective, Waiting
from ddpviz.trace.pairing import JOIN_BLOCK, RECEIVES, SENDS

_NEW_GROUP = ("new_group", "new_subgroups", "split_group")
# Releases add and rename collectives, but each name starts with one of these. The two numbers are the
# positions of the argument that it writes to and of the argument that it sends.
_FAMILIES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("all_gather", "all_to_all", "reduce_scatter"), (0, 1)),
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "scatter", "recv", "irecv"), (0, 0)),
    "gather": (1, 0),
    **dict.fromkeys(("send", "isend"), (None, 0)),
    **dict.fromkeys(("barrier", "monitored_barrier", *_NEW_GROUP), (None, None)),
}
# Inside `join()`, these modules make collectives of their own, to learn which ranks are still training.
_JOIN_CODE = (Join.__module__, torch.nn.parallel.DistributedDataParallel.__module__)


@cache
def known_calls() -> dict[str, tuple[list[str], tuple[int | None, int | None]]]:
    """The collectives of the installed torch, each with its parameters' names and its entry in _FAMILIES."""
    found = {}
    for op in dist.distributed_c10d.__all__:
        family = next((name for name in _FAMILIES if op == name or op.startswith(f"{name}_")), None)
        if family and op != "reduce_op":
            positions = (None, None) if "object" in op else _FAMILIES[family]
            found[op] = list(signature(getattr(dist.distributed_c10d, op)).parameters), positions
    return found


class CollectiveHooks:
    def __init__(self, state: State) -> None:
        self.state, self.stream, self._busy = state, state.stream, threading.Lock()
        self._started: weakref.WeakKeyDictionary[dist.Work, Waiting] = weakref.WeakKeyDictionary()

    def install(self, cleanup: ExitStack, after_imports: bool) -> None:
        originals = {op: getattr(dist.distributed_c10d, op) for op in known_calls()}
        replacements = {id(each): wrapped(each, partial(self.call, op)) for op, each in originals.items()}
        # The user's modules may have done `from torch.distributed import all_reduce` already.
        users = _user_namespaces() if after_imports else ()
        for namespace in (vars(dist), vars(dist.distributed_c10d), *users):
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]
                    cleanup.callback(namespace.__setitem__, name, value)
        cleanup.enter_context(patched(dist.Work, "wait", self.wait))
        cleanup.enter_context(patched(Join, "__enter__", self.enter_join))
        cleanup.enter_context(patched(Join, "__exit__", self.join))
        # A module may keep one of the replacements. From then on, it only calls the original.
        cleanup.callback(self._busy.acquire, blocking=False)

    def wait(self, wait: Callable[..., Any], work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        """An asynchronous collective returns at once, so this is where it can hang."""
        waiting = self._started.pop(work, None) if self._is_recorded_thread() else None
        with self.stream.waiting_in(waiting) if waiting else nullcontext():
            return wait(work, *args, **kwargs)

    def enter_join(self, enter: Callable[[Any], Any], join: Any) -> Any:
        """Nothing is sent here, but from here on each forward makes one more collective."""
        if (group := ddp.join_group(join)) is not None:
            name, members = groups.describe(group)
            self.stream.start_call(
                Waiting(JOIN_BLOCK, "join", self.stream.here()), f"joins in {name}", members
            )
        return enter(join)

    def join(self, leave: Callable[..., Any], join: Any, kind: Any, *error: Any) -> Any:
        """A rank that has run out of batches stays here, and answers the others' collectives."""
        if kind or (group := ddp.join_group(join)) is None:
            return leave(join, kind, *error)
        covers = [
            r.model.label for wrapper, r in self.state.reducers.items() if wrapper in ddp.joinables(join)
        ]
        waiting = self.stream.start_collective(
            Waiting("join", "join", self.stream.here(), covers=covers), group
        )
        with self.stream.waiting_in(waiting):
            result = leave(join, kind, *error)
        self.stream.joins += 1
        return result

    def call(self, op: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Some collectives are built from others: only the outermost is the user's.
        if modes.is_tracing() or not self._is_recorded_thread() or not self._busy.acquire(blocking=False):
            return function(*args, **kwargs)
        try:
            names, positions = known_calls()[op]
            given = dict(zip(names, args, strict=False)) | kwargs
            if not dist.is_initialized() or groups.is_outside(given.get("group")) or self.stream.is_joined:
                return function(*args, **kwargs)
            if sys._getframe(2).f_globals.get("__name__") in _JOIN_CODE:
                return function(*args, **kwargs)
            written, sent = ([] if at is None else list(tensors_in(given.get(names[at]))) for at in positions)
            return self._record(op, given, written, sent, partial(function, *args, **kwargs))
        finally:
            self._busy.release()

    def _is_recorded_thread(self) -> bool:
        """On a GPU, backward has threads of its own."""
        return threading.get_ident() == self.state.thread or graph.running_node() is not None

    def _record(self, op: str, given: dict[str, Any], written: list[Any], sent: list[Any], call: Any) -> Any:
        state, where = self.state, self.stream.here()
        is_async = given.get("async_op") or op in ("isend", "irecv")
        with unwatched():
            new_nodes.read_custom(state)
            size = sum(tensor.numel() * tensor.element_size() for tensor in sent)
            event = Collective(op, size, _peer(given, "src"))
            event.before = sample(sent[0]) if sent else []
            event.shape = list(sent[0].shape) if sent else None
            is_gather = op.startswith(("all_gather", "all_to_all")) and bool(sent)
            before = [] if is_async else writes.before(state, written)
            for tensor in written if is_async else ():
                writes.expect_unseen(state, tensor, op, where)
            for member in filter(None, map(state.names.member_of, written)):
                fingerprints.note_write(state, member.id, where)
            state.bytes_sent += size
            if op == "all_reduce" and sent:
                state.reduced_by_hand += sent[0].numel()
            state.user_gathers |= is_gather
        shapes = {} if event.shape is None else {"the tensor": event.shape}
        waiting = self._start(
            Waiting(op, "user", where, shapes=shapes, reduce_op=_reduce_op(op, given)), given
        )
        with self.stream.waiting_in(waiting):
            result = call()
            if state.backward:
                state.backward.user_collectives += 1
                state.cuts.communicating.add(type(graph.running_node()))
            with unwatched():
                for tensor in written:
                    state.flows.untag(tensor)
                if sent:
                    cut = CutCollective(op, "nothing", waiting.members, where=where)
                    state.cuts.after_collective(
                        cut, waiting.reduce_op, sent[0], written, state.uses.awaits_backward
                    )
                event.after = sample(written[0]) if written and not is_async else []
                event.changes = writes.after(state, before, "user", op, where)
            self.stream.add(event, where)
        if isinstance(result, dist.Work):
            self._started[result] = waiting
        return result

    def _start(self, call: Waiting, given: dict[str, Any]) -> Waiting:
        """Number the call among those that it must be paired with on the other ranks."""
        source, destination, rank = _peer(given, "src"), _peer(given, "dst"), dist.get_rank()
        call.peer = destination if source is None else source
        if call.op.startswith(_NEW_GROUP):
            if isinstance(ranks := given.get("ranks"), list | tuple | range):
                call.shapes = {"the list of ranks": sorted(ranks)}
            is_local = given.get("use_local_synchronization")
            return call if is_local else self.stream.start_call(call, "new groups", None)
        if call.op not in (*SENDS, *RECEIVES):
            return self.stream.start_collective(call, given.get("group"))
        if call.peer is None:  # it receives from whichever rank sends
            return call
        ends = (rank, call.peer) if call.op in SENDS else (call.peer, rank)
        (group, _), call.tag = groups.describe(given.get("group")), given.get("tag", 0)
        return self.stream.start_call(call, f"{group}, from {ends[0]} to {ends[1]}, tag {call.tag}", ends)


def _reduce_op(op: str, given: dict[str, Any]) -> str:
    if "op" not in known_calls()[op][0]:
        return ""
    chosen = given.get("op", dist.ReduceOp.SUM)
    return str(getattr(getattr(chosen, "op", chosen), "name", ""))  # a ReduceOp instance holds the member


def _peer(given: dict[str, Any], name: str) -> int | None:
    rank, in_group = given.get(name), given.get(f"group_{name}")
    if isinstance(in_group, int):
        return groups.global_rank(given.get("group"), in_group)
    return rank if isinstance(rank, int) else None


def _user_namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        if isinstance(file := namespace.get("__file__"), str) and _may_be_users(file):
            yield namespace
    # A spawned worker's main script runs in globals that belong to no module.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if owner_of(frame.f_code.co_filename) == "user":
            yield frame.f_globals


def _may_be_users(file: str) -> bool:
    # A process has thousands of modules, and resolving a path is slow, so the cheap test comes first.
    return not file.startswith((sys.prefix, sys.base_prefix)) and owner_of(file) == "user"
