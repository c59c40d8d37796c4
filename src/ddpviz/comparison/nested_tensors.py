"""Tensors inside tuples, lists, dicts and the attributes of other objects."""

import copy
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_SEARCH_DEPTH = 4  # how far inside an object a tensor makes it a container


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value)
    if isinstance(value, Tensor | ModuleType) or callable(value):
        return None
    if is_dataclass(value):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    return getattr(value, "__dict__", None)


def _holds_tensor(value: Any, depth: int = _SEARCH_DEPTH) -> bool:
    parts = (depth and _parts(value)) or {}
    return isinstance(value, Tensor) or any(_holds_tensor(part, depth - 1) for part in parts.values())


def _opened(value: Any, inside: tuple[int, ...]) -> dict[Any, Any] | None:
    """A container's parts. An object that holds no tensor is a leaf, as is one that is met inside itself."""
    is_container = isinstance(value, tuple | list | MutableMapping) or _holds_tensor(value)
    return _parts(value) if is_container and id(value) not in inside else None


def map_leaves(function: Callable[[Any], Any], value: Any, inside: tuple[int, ...] = ()) -> Any:
    parts = _opened(value, inside)
    if parts is None:
        return function(value)
    parts = {key: map_leaves(function, part, (*inside, id(value))) for key, part in parts.items()}
    if isinstance(value, tuple | list):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)([*parts.values()])
    container = copy.copy(value)
    for key, part in parts.items():
        if isinstance(container, MutableMapping):
            container[key] = part
        else:
            object.__setattr__(container, key, part)
    return container


def outline(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """Equal for values that are nested alike, whatever their leaves."""
    parts = _opened(value, inside) or {}
    return [(key, outline(part, (*inside, id(value)))) for key, part in parts.items()]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def refilled(value: Any, new_leaves: Iterable[Any]) -> Any:
    supply = iter(new_leaves)
    return map_leaves(lambda leaf: next(supply), value)


def flat(parts: Iterable[Tensor]) -> Tensor:
    """One float64 vector, which is a copy."""
    real = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
    vectors = [part.detach().to_dense().reshape(-1).double() for part in real]
    return torch.cat(vectors) if vectors else torch.zeros(0, dtype=torch.float64)
