"""Gives models and tensors the names that their author would use."""

import dis
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from types import FrameType
from typing import Any, Literal
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage, nn

from ddpviz.internals import modes
from ddpviz.internals.tensors import own_tensors, storage_of
from ddpviz.record.user_code import calling_libraries, owner_of, user_line
from ddpviz.trace.events import TensorId, Where


@dataclass(eq=False)
class Model:
    label: str
    wrapped: bool = False
    awaits_averaging: bool = False  # it was wrapped for several ranks, and DDP has not averaged for it yet
    calls: int = 0  # forwards since its last optimizer step
    broadcast_due: bool | None = None  # DDP's flag as the latest call of the wrapper began
    awaits_normalisation: bool = False  # the running forward has not reached a normalisation layer yet
    # The last forward with gradients on. The next backward is assumed to belong to it.
    last_forward: Where | None = None
    last_route: Literal["ddp", "no_sync", "bypass"] | None = None


@dataclass
class Layer:
    """A module's place in its model."""

    model: Model
    path: str
    has_run: bool = False

    def child(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path and name else self.path or name


@dataclass
class ModelTensor:
    """A parameter or a buffer. It is looked up each time, so that the recorder does not keep it alive."""

    id: TensorId
    model: Model
    owner: "ref[nn.Module]"
    attribute: str

    def tensor(self) -> Tensor | None:
        return getattr(self.owner(), self.attribute, None)


class Names:
    """A tensor is identified by its storage, so a view or a `.data` alias has the name of its base."""

    prefers_variables = (
        False  # even for the first model of a class. `compare` sets it: its edits name variables
    )

    def __init__(self) -> None:
        self.layers: WeakKeyDictionary[nn.Module, Layer] = WeakKeyDictionary()
        self._members: WeakKeyDictionary[UntypedStorage, dict[int, ModelTensor]] = WeakKeyDictionary()
        self._others: WeakKeyDictionary[UntypedStorage, TensorId] = WeakKeyDictionary()
        self._labels: set[str] = set()
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(2))
        self._serials = count(1)

    def name_model(self, module: nn.Module, wrapped: bool = False) -> Layer:
        """Name a module's layers and tensors, or bring their names up to date."""
        top = self.layers.get(module)
        if top is None or (wrapped and top.path and not top.model.wrapped):
            top = Layer(Model(self._new_label(module, wrapped)), "")
        top.model.wrapped |= wrapped
        for path, inner in module.named_modules():
            known = self.layers.get(inner)
            # A layer of a wrapped model keeps the name that DDP knows it by.
            if known is None or (known.model is not top.model and (wrapped or not known.model.wrapped)):
                self.layers[inner] = Layer(top.model, top.child(path))
            self.name_members(inner)
        return top

    def _new_label(self, module: nn.Module, wrapped: bool) -> str:
        """The class's name. If that is taken, the model's variable, or else the line that wraps or calls it."""
        label = kind = type(modes.uncompiled(module)).__name__
        if label in self._labels or self.prefers_variables:
            # A model with no wrapper may be called first from another line on each rank.
            plain = [] if wrapped else [kind]
            lines = [f"{kind} (line {where.line})"] if (where := user_line()) else []
            numbered = (f"{kind} #{number}" for number in self._numbers[kind])
            labels = chain(_variables_for(module, wrapped), plain, lines, [kind], numbered)
            label = next(label for label in labels if label not in self._labels)
        self._labels.add(label)
        return label

    def name_members(self, module: nn.Module) -> None:
        layer = self.layers.get(module)
        for role, attribute, tensor in own_tensors(module):
            if layer is None or (storage := storage_of(tensor)) is None:
                continue
            members, offset = self._members.setdefault(storage, {}), _byte_offset(tensor)
            known = members.get(offset)
            holder = known.owner() if known else None
            # Tied weights keep their first name, as named_parameters does.
            if known is None or holder is None or self.layers[holder].model is not known.model:
                name = TensorId(layer.child(attribute), role, layer.model.label)
                members[offset] = ModelTensor(name, layer.model, ref(module), attribute)

    def member(self, tensor: Tensor, storage: UntypedStorage) -> ModelTensor | None:
        members = self._members.get(storage)
        if not members:
            return None
        if len(members) == 1:
            return next(iter(members.values()))
        # Several parameters share a storage if a library has flattened them into one.
        offset = _byte_offset(tensor)
        return members[max((start for start in members if start <= offset), default=min(members))]

    def member_of(self, tensor: Tensor) -> ModelTensor | None:
        storage = storage_of(tensor)
        return None if storage is None else self.member(tensor, storage)

    def parameter_id(self, tensor: Tensor) -> TensorId:
        member = self.member_of(tensor)
        return member.id if member else TensorId(f"a parameter of shape {list(tensor.shape)}", "parameter")

    def models_of(self, tensors: list[Tensor]) -> list[Model]:
        return list(dict.fromkeys(member.model for member in map(self.member_of, tensors) if member))

    def known(self, tensor: Tensor, storage: UntypedStorage) -> TensorId | None:
        member = self.member(tensor, storage)
        return member.id if member else self._others.get(storage)

    def name_unowned(self, storage: UntypedStorage, name: str, role: Any, module: str | None) -> TensorId:
        """Name an activation or an input."""
        self._others[storage] = TensorId(name, role, module, next(self._serials))
        return self._others[storage]


def _variables_for(module: nn.Module, is_being_wrapped: bool) -> Iterator[str]:
    """Names that the user's code has for a model, best first."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = [frame for frame in stack if owner_of(frame.f_code.co_filename) == "user"]
    # What a framework returns, as in `result = trainer.train()`, need not be the wrapper.
    if is_being_wrapped and not calling_libraries():
        yield from _assigned_variables(frames)
    # Only globals are searched, because reading a frame's locals would keep their tensors alive.
    for frame in frames[:1]:
        yield from [name for name, other in frame.f_globals.items() if other is module and name[0] != "_"]


def _assigned_variables(frames: list[FrameType]) -> Iterator[str]:
    """The one that gets the result of the running call, also through helpers that return it."""
    for frame in frames:
        code = [each for each in dis.get_instructions(frame.f_code) if each.opname != "EXTENDED_ARG"]
        following = [each for each in code if each.offset > frame.f_lasti]
        if following[0].opname == "JUMP_FORWARD":  # past the `else` of a conditional expression
            following = [each for each in code if each.offset >= following[0].argval]
        match [(each.opname, each.argval) for each in following[:2]]:
            case [("RETURN_VALUE", _), *_]:
                continue
            case [(load, _), ("STORE_ATTR", name)] if load.startswith("LOAD_"):
                yield name
            case [(store, name), _] if store.startswith("STORE_"):
                yield name[0] if isinstance(name, tuple) else name  # Python 3.13 joins a store and a load
        return


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
