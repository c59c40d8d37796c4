"""Reads the iterator of a DataLoader, and names the methods of it that ddpviz wraps."""

from typing import Any

RESTART = "_reset"  # with persistent workers, one iterator serves every pass
NEXT_INDICES = "_next_index"  # it runs in the rank itself, also where workers load the examples


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def sampler_of(iterator: Any) -> Any:
    """The batch sampler, or the sampler of a loader that makes no batches."""
    return iterator._index_sampler
