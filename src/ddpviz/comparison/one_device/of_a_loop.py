"""Inside a rank of `compare`: a case's first step on one device, for the column "From one device"."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from ddpviz.comparison.blame import Refused, users_code
from ddpviz.comparison.loop_trial import LoopTrial
from ddpviz.comparison.nested_tensors import map_tensors, tensors
from ddpviz.comparison.one_device.in_process import Conditions, Plan, install
from ddpviz.comparison.one_device.stages import Lineup
from ddpviz.comparison.one_device.tape import Replay, Tape
from ddpviz.comparison.training_loop import Gather
from ddpviz.comparison.trial import Updates
from ddpviz.comparison.wrappers import Observed
from ddpviz.record.step_limit import StepLimit

_MOST_LAYOUTS = 16
# Without BatchNorm, joining the examples changes no output, and joining time steps or channels does.
_PROBE = Conditions(skips_batch_norm=True)


def first_step_on_one_device(loop: LoopTrial, gather: Gather, folder: str) -> Updates | None:
    """None if the ranks' batches cannot be joined. Every rank computes the same."""
    loop = replace(loop, first_step_only=True)
    batch = next(loop.loop.seeded_batches(loop.data, loop.device))
    by_rank = gather([tensor.detach().cpu() for tensor in tensors(batch)])
    if len(by_rank) == 1:
        return loop.run().updates
    if len({len(parts) for parts in by_rank}) > 1:
        return None

    def joined(dims: list[int | None]) -> LoopTrial:
        columns = zip(dims, zip(*by_rank, strict=True), strict=True)
        whole = (parts[0] if dim is None else torch.cat(parts, dim) for dim, parts in columns)
        return replace(loop, batch=map_tensors(lambda tensor: next(whole).to(loop.device), batch))

    def taped(dims: list[int | None] | None, conditions: Conditions, ranks: list[Tape]) -> Tape | None:
        tape = None
        with suppress(Refused, StepLimit), users_code(), ExitStack() as cleanup:
            trial = replace(loop) if dims is None else joined(dims)
            started = Tape(folder, Observed(updates=trial.updates))
            install(started, Replay(ranks, False) if ranks else None, conditions, Plan(), cleanup)
            trial.run()
            tape = started
        return tape if all(gather(bool(tape and tape.steps))) else None

    def dims_of_the_examples(ranks: list[Tape]) -> list[int | None] | None:
        if loop.loop.is_known:
            return [0] * len(by_rank[0])
        likely = None
        for dims in islice(_layouts(ranks[0], by_rank[0]), _MOST_LAYOUTS):
            if (one := taped(dims, _PROBE, ranks)) and (lineup := Lineup(ranks, one)).keys:
                step = lineup.step
                if step.has_grown and step.outputs and not step.outputs.differs:
                    return dims
                # A layer of its own may mix the examples. After a draw, that cannot be told from a wrong join.
                if step.has_grown and step.examples and not step.examples.differs and not one.of_kind("draw"):
                    likely = likely or dims
        return likely

    if not all(ranks := gather(taped(None, _PROBE, []))):
        return None
    chosen = dims_of_the_examples(ranks)
    # The probe's weights after a step are not those of a net that has its BatchNorm.
    draws = [replace(rank, entries=rank.of_kind("draw")) for rank in ranks]
    one = None if chosen is None else taped(chosen, Conditions(), draws)
    return one.observed.updates if one else None


def _layouts(rank: Tape, parts: list[Tensor]) -> Iterator[list[int | None]]:
    """For each tensor of a batch, a dimension as long as the first or the second of the net's input."""
    shapes = list(dict.fromkeys(part.shape for part in parts))
    first: Any = next((glimpse.shape for entry in rank.of_kind("in") for glimpse in entry.read()), ())
    for size in dict.fromkeys(first[:2]):
        choices: list[list[int | None]] = [
            [*(dim for dim, length in enumerate(shape) if length == size), None] for shape in shapes
        ]
        for dims in product(*choices):
            yield [dims[shapes.index(part.shape)] for part in parts]
