"""Measures what a write does to parameters, buffers and saved tensors, by looking before and after it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

from torch import Size, Tensor, UntypedStorage

from ddpviz.internals.tensors import differs, layout, sample, snapshot, storage_of, version
from ddpviz.record import new_nodes, saved_tensors
from ddpviz.record.state import SavedTensor, State
from ddpviz.trace.events import DATA_ASSIGNMENT, Change, Overwrite, TensorId, Values, Where, Writer

# Without this limit, a graph that is kept and never used would cost more time at every step.
MAX_WRITES_FOLLOWED = 32
# A larger tensor that nothing has saved is compared by its first values alone.
MAX_ELEMENTS_COMPARED = 65_536
# BatchNorm's own update does no harm to its earlier saves, so it is recorded for the latest few alone.
MAX_UNREAD_SHOWN = 3


@dataclass
class BeforeWrite:
    """A tensor just before a write."""

    id: TensorId
    tensor: Tensor
    version: int
    values: Values
    shape: Size
    copy: Tensor | None
    saves: list[tuple[SavedTensor, int, Tensor | None]]  # each with its version and a copy of its value

    @property
    def was_written(self) -> bool:
        return version(self.tensor) != self.version or sample(self.tensor) != self.values


def before(
    state: State, targets: Iterable[Tensor], compare: bool = True, can_bump: bool = True
) -> list[BeforeWrite]:
    """Note the version and the value of each target that is saved, or is a parameter or a buffer."""
    found: dict[TensorId, BeforeWrite] = {}
    for target in targets:
        if (storage := storage_of(target)) is None:
            continue
        member, saves = state.names.member(target, storage), _saves_in(state, storage, can_bump)
        if member and saves:  # parameters that are flattened into one storage still have a counter each
            saves = [
                s for s in saves if s.tensor is not None and state.names.known(s.tensor, storage) == member.id
            ]
        # The target may be a slice, or `.data` with a counter of its own. Report on the tensor behind it.
        subject = member.tensor() if member else None
        if subject is not target and storage_of(subject) is not storage:
            subject = saves[0].tensor if saves else None
        if subject is None or (name := member.id if member else saves[0].save.tensor) in found:
            continue
        copy = snapshot(subject) if compare and subject.numel() <= MAX_ELEMENTS_COMPARED else None
        # One copy serves all the saves that see the same elements.
        copies: dict[object, Tensor | None] = {} if copy is None else {layout(subject): copy}
        noted = []
        for saved in saves:
            if (tensor := saved.tensor) is not None:
                if (key := layout(tensor)) not in copies:
                    copies[key] = snapshot(tensor)
                noted.append((saved, version(tensor), copies[key]))
        found[name] = BeforeWrite(
            name, subject, version(subject), sample(subject), subject.shape, copy, noted
        )
    return list(found.values())


def after(
    state: State,
    targets: list[BeforeWrite],
    by: Writer,
    op: str,
    where: Where | None,
    call: int | None = None,
    layer: str | None = None,
) -> list[Change]:
    """Return what the write did. The caller's next event must be the one that carries these changes."""
    changes, index = [], state.stream.next_index
    for old in targets:
        values = sample(old.tensor)
        changed = values != old.values or (None if old.copy is None else differs(old.tensor, old.copy))
        change = Change(old.id, old.version, version(old.tensor), changed, old.values, values)
        compared: dict[int, bool] = {}
        for saved, old_version, old_value in old.saves:
            if saved.tensor is None:
                continue
            now = version(saved.tensor)
            if id(old_value) not in compared or op == DATA_ASSIGNMENT:
                compared[id(old_value)] = differs(saved.tensor, old_value)
            bumped, moved = now != old_version, compared[id(old_value)]
            if not (bumped or moved or by == "ddp"):
                continue
            change.spoils.append(saved.save.index)
            change.changed = moved or change.changed
            if moved and saved.original is None and not saved.is_stale:
                saved.original = old_value
            if bumped or by == "ddp" or saved.save.read:
                saved.writes.append(Overwrite(index, by, op, where, now, bumped, moved, call, layer))
            if op == DATA_ASSIGNMENT and (storage := storage_of(saved.tensor)) is not None:
                saved_tensors.track(state, saved, storage)  # `tensor.data = ...` gave it another storage
        changes.append(change)
    return changes


def expect_unseen(state: State, tensor: Tensor, op: str, where: Where | None) -> None:
    """`op` may write to this memory later, without a torch call. Compare its saves when backward comes."""
    if (storage := storage_of(tensor)) is not None:
        for saved in _saves_in(state, storage):
            saved_tensors.compare_in_backward(state, saved, op, where)


def _saves_in(state: State, storage: UntypedStorage, can_bump: bool = True) -> list[SavedTensor]:
    new_nodes.read_deferred_at(state, storage)
    saves = state.saves.get(storage)
    if saves is None or not (saves.read or saves.unread):
        return []
    unread = islice(reversed(saves.unread.items()), None if can_bump else MAX_UNREAD_SHOWN)
    live = []
    for index, reference in sorted([*saves.read.items(), *unread], key=itemgetter(0)):
        saved = reference()
        if saved and saved.tensor is not None and len(saved.writes) < MAX_WRITES_FOLLOWED:
            live.append(saved)
        else:
            saves.read.pop(index, None)
            saves.unread.pop(index, None)
    return live
