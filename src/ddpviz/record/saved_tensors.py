"""Tracks each tensor that autograd has saved, and checks it at the moment that backward needs it."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from ddpviz.internals import graph
from ddpviz.internals.tensors import differs, sample, snapshot, storage_of, unwatched, version
from ddpviz.record.state import ORIGIN, Origin, RunningBackward, SavedTensor, State, StorageSaves
from ddpviz.trace.events import (
    NUMPY_WRITE,
    OUTSIDE_WRITE,
    Conflict,
    Overwrite,
    Release,
    Save,
    TensorId,
    Where,
)

_HOOK = "ddpviz saves"  # the key of a _NodeHook in a node's metadata


def record(
    state: State, tensors: Iterable[tuple[Tensor, bool]], node: str, origin: Origin
) -> list[SavedTensor]:
    """Record a Save for each tensor. The flag beside a tensor says whether backward reads its value."""
    op, layer, label, call, where = origin
    saves = []
    for tensor, read in tensors:
        storage = storage_of(tensor)
        if storage is None or not tensor.numel():
            continue
        name = state.names.known(tensor, storage) or _new_name(state, tensor, storage, origin)
        save = Save(
            name, version(tensor), op, node, list(tensor.shape), sample(tensor), layer, label, call, read
        )
        # A tensor that has a node would keep its own graph alive, so it is detached. A leaf is kept
        # as it is, as autograd keeps it, so that `leaf.data = ...` changes both.
        saved = SavedTensor(state.stream.add(save, where), tensor if tensor.is_leaf else tensor.detach())
        track(state, saved, storage)
        saves.append(saved)
    return saves


def _new_name(state: State, tensor: Tensor, storage: UntypedStorage, origin: Origin) -> TensorId:
    def inside(layer: str | None) -> str:
        return f" (module {layer})" if layer else ""

    if node := graph.maker(tensor):
        maker = node.metadata.get(ORIGIN)
        op, layer = (maker.op, maker.layer) if maker else (node.name().split("Backward")[0], None)
        return state.names.name_unowned(storage, f"{op} output{inside(layer)}", "activation", origin.module)
    if (module := state.modules[-1].module) is not None:  # it may have just assigned itself a new buffer
        state.names.name_members(module)
    return state.names.known(tensor, storage) or state.names.name_unowned(
        storage, f"tensor saved by {origin.op}{inside(origin.layer)}", "input", origin.module
    )


def track(state: State, saved: SavedTensor, storage: UntypedStorage) -> None:
    """List a save under its storage, where a write will find it."""
    if (saves := state.saves.get(storage)) is None:
        saves = state.saves[storage] = StorageSaves({}, {})
    saved.listed_in = saves.read if saved.save.read else saves.unread
    saved.listed_in[saved.save.index] = weakref.ref(saved)
    if storage.resizable():  # memory that torch shares, with a NumPy array for example, is not
        return
    if storage in state.shared_with_numpy:
        compare_in_backward(state, saved, NUMPY_WRITE, state.shared_with_numpy[storage])
    elif saved.save.tensor.role == "input":  # weights that are mapped from a file are too large to copy
        compare_in_backward(state, saved, OUTSIDE_WRITE, saved.save.where)


def compare_in_backward(state: State, saved: SavedTensor, op: str, where: Where | None) -> None:
    """Keep a copy of a tensor that `op` may write to without any torch call."""
    if saved.tensor is not None and saved.unseen_write is None:
        index = state.stream.next_index
        saved.unseen_write = Overwrite(index, "user", op, where, version(saved.tensor), False, True)
        if saved.original is None:
            saved.original = snapshot(saved.tensor)


def report_dropped(state: State) -> None:
    """Record the saves whose graphs were freed without a backward."""
    if state.dropped_saves:
        dropped, state.dropped_saves = state.dropped_saves, []
        state.stream.add(Release(sorted(dropped)), None)


def attach(state: State, node: graph.Node, saves: list[SavedTensor]) -> None:
    """Make `node` own these saves, and check them before it runs."""
    if hook := node.metadata.get(_HOOK):
        hook.saves += saves
    else:
        hook = node.metadata[_HOOK] = _NodeHook(state, saves)
        node.register_prehook(hook)


def attached_to(node: graph.Node) -> list[SavedTensor]:
    return hook.saves if (hook := node.metadata.get(_HOOK)) else []


class _NodeHook:
    """Runs before a node does. Only the node refers to it, so it is freed with the graph."""

    def __init__(self, state: State, saves: list[SavedTensor]) -> None:
        self.state, self.saves = state, saves

    def __call__(self, incoming: tuple[Any, ...]) -> None:
        if (backward := self.state.backward) is None:
            return
        with unwatched():
            backward.stale = [saved for saved in self.saves if saved.is_stale]
            if backward.stale:  # torch is about to raise
                return
            for saved in self.saves:
                if saved.tensor is not None:
                    backward.used.append(saved.save.index)
                    if saved.writes or saved.unseen_write:
                        _check_value(self.state, backward, saved, incoming)
                if not backward.keeps_graph:
                    _release(saved)

    def __del__(self) -> None:
        self.state.dropped_saves.extend(saved.save.index for saved in self.saves if saved.tensor is not None)


def _check_value(state: State, backward: RunningBackward, saved: SavedTensor, incoming: Any) -> None:
    """The version is the saved one, so torch will not raise. The value may still have changed."""
    assert saved.tensor is not None
    changed, writes = differs(saved.tensor, saved.original), list(saved.writes)
    if changed and saved.unseen_write and not any(write.changed for write in writes):
        writes.append(saved.unseen_write)
    matters = changed and saved.save.read
    if matters or any(write.by == "ddp" for write in writes):
        conflict = Conflict(saved.save, saved.save.version, writes, "used", changed)
        if matters and saved.original is not None:
            node = graph.running_node()
            conflict.gradient_error = graph.gradient_error(node, incoming, saved.tensor, saved.original)
        state.stream.add(conflict, backward.where)
        backward.met_conflict = True


def use_recomputed(state: State, saves: list[SavedTensor]) -> None:
    """Backward takes these from a checkpoint's recomputation, where torch checks no version."""
    with unwatched():
        for saved in saves:
            if saved.tensor is not None and (backward := state.backward):
                backward.used.append(saved.save.index)
                if saved.save.read and any(write.changed for write in saved.writes):
                    conflict = Conflict(saved.save, version(saved.tensor), saved.writes, "used", True)
                    state.stream.add(conflict, backward.where)
                    backward.met_conflict = True
            _release(saved)


def _release(saved: SavedTensor) -> None:
    saved.tensor = saved.original = None
    if saved.listed_in:
        saved.listed_in.pop(saved.save.index, None)
