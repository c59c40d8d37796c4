"""Joins the ranks' batches of a learner's own step, in which the examples may lie along any dimension."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from math import isclose
from typing import Any

import torch
from torch import Tensor

from ddpviz.comparison.blame import Refused, users_code
from ddpviz.comparison.nested_tensors import flat, map_tensors, tensors
from ddpviz.course.loops.dry_run import DryRun, Loss

_MOST_TRIES = 16


def join_batches(model: Any, loss: Loss, batch: Any, by_rank: list[list[Tensor]]) -> Any:
    """`batch` with the examples of all ranks, whose tensors `by_rank` holds. None if no way is found."""

    def tried(parts: list[Tensor]) -> DryRun:
        supply = iter(parts)
        filled = map_tensors(lambda tensor: next(supply), batch)
        with users_code():
            return DryRun(model, loss, filled)

    if len(by_rank) == 1:
        return batch
    if len({len(parts) for parts in by_rank}) > 1:
        return None
    found = None
    with suppress(Refused):
        apart = [tried(parts) for parts in by_rank]
        for dims in islice(_layouts(apart[0], by_rank[0]), _MOST_TRIES):
            with suppress(Refused):
                with users_code():
                    parts = [
                        column[0] if dim is None else torch.cat(column, dim)
                        for dim, column in zip(dims, zip(*by_rank, strict=True), strict=True)
                    ]
                whole = tried(parts)
                if _every_call_grew(apart[0], whole):
                    found = whole.batch if found is None else found
                    if _keeps_examples_apart(apart, whole):
                        return whole.batch
    return found


def _layouts(dry_run: DryRun, parts: list[Tensor]) -> Iterator[list[int | None]]:
    """For each tensor, a dimension as long as the first or the second of the net's input."""
    shapes = list(dict.fromkeys(part.shape for part in parts))
    inputs = [tensor for call in dry_run.calls[:1] for tensor in tensors(call.inputs) if tensor.ndim]
    for size in dict.fromkeys(inputs[0].shape[:2] if inputs else ()):
        choices: list[list[int | None]] = [
            [*(dim for dim, length in enumerate(shape) if length == size), None] for shape in shapes
        ]
        for dims in product(*choices):
            yield [dims[shapes.index(part.shape)] for part in parts]


def _every_call_grew(part: DryRun, whole: DryRun) -> bool:
    def sizes(dry_run: DryRun) -> list[int]:
        values = [value for call in dry_run.calls for value in (call.inputs, call.output)]
        return [sum(tensor.numel() for tensor in tensors(value) if tensor.ndim) for value in values]

    old, new = sizes(part), sizes(whole)
    return len(old) == len(new) and all(now > was for was, now in zip(old, new, strict=True) if was)


def _keeps_examples_apart(parts: list[DryRun], whole: DryRun) -> bool:
    """In eval mode, joining examples changes no output, and joining time steps or channels does."""

    def energy(dry_run: DryRun) -> float:
        args, kwargs = dry_run.calls[0].inputs
        try:
            with torch.no_grad(), users_code():
                return float(flat(tensors(dry_run.model.module.eval()(*args, **kwargs))).square().sum())
        finally:
            dry_run.start.restore()

    return isclose(sum(map(energy, parts)), energy(whole), rel_tol=1e-9)
