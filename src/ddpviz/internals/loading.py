"""The private names that `one-device` needs to step into a DataLoader, and into each random draw."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, dataloader

from ddpviz.internals.patching import patched
from ddpviz.internals.tensors import unwatched

# Torch's other random functions call these, as randn_like does, and dropout on the CPU.
_DRAWS = """bernoulli_.float bernoulli_.Tensor uniform_ normal_ random_ random_.from random_.to exponential_
    cauchy_ geometric_ log_normal_ multinomial poisson binomial normal.Tensor_Tensor normal.Tensor_float
    normal.float_Tensor _standard_gamma _sample_dirichlet"""


@contextmanager
def collating_later(
    in_its_place: Callable[[Any], Any],
    next_batch: Callable[[Callable[[], Any], DataLoader[Any]], Any],
) -> Iterator[None]:
    """Each loader calls `in_its_place` for its `collate_fn`, and gives `next_batch(fetch, loader)` as its batch."""
    loaders: weakref.WeakKeyDictionary[Any, DataLoader[Any]] = weakref.WeakKeyDictionary()

    def construct(original: Callable[..., None], iterator: Any, loader: DataLoader[Any]) -> None:
        original(iterator, loader)
        loaders[iterator], iterator._collate_fn = loader, in_its_place

    def advance(original: Callable[..., Any], iterator: Any) -> Any:
        if iterator not in loaders:
            return original(iterator)
        return next_batch(partial(original, iterator), loaders[iterator])

    with (
        patched(dataloader._BaseDataLoaderIter, "__init__", construct),
        patched(dataloader._BaseDataLoaderIter, "__next__", advance),
    ):
        yield


@contextmanager
def around_each_draw(
    callback: Callable[[str, tuple[Any, ...], Callable[[], Tensor]], Tensor],
) -> Iterator[None]:
    """`callback(name, args, draw)` gives the program's random numbers, also inside dropout and attention.

    A dispatch mode would see every other operation too, and changes how some of them are computed.
    """

    key = torch._C.DispatchKey.BackendSelect  # every call passes it

    def kernel(name: str, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with unwatched():
            return callback(name, args, partial(op.redispatch, keys.remove(key), *args, **kwargs))

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, _, overload in (each.partition(".") for each in _DRAWS.split()):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, partial(kernel, name, op), key.name, with_keyset=True)
        yield
