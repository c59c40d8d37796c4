"""Wraps a function for a while, and puts it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


def wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    """A replacement for `original` that calls `around(original, *args, **kwargs)`."""

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return replacement


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    with replaced(owner, name, wrapped(getattr(owner, name), around)):
        yield
