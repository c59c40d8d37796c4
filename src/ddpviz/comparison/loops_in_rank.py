"""Inside a rank: tries one fix after another on a loop, and posts the measurements of each."""

import gc
import os
import pickle
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import count
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpviz.comparison.apply import Widened, rounding_anew
from ddpviz.comparison.blame import CannotCompare, is_ours
from ddpviz.comparison.layers import OF_BATCH_NORM
from ddpviz.comparison.loop_trial import LoopTrial
from ddpviz.comparison.one_device.of_a_loop import first_step_on_one_device
from ddpviz.comparison.rows import Measurements, measure
from ddpviz.comparison.sketches import distance, without_infinities
from ddpviz.comparison.training_loop import Data, Impossible, TrainingLoop
from ddpviz.comparison.trial import Store, TooLarge, Trial, Updates
from ddpviz.comparison.verdict import Reference, beyond_rounding, difference, noise_between, spread
from ddpviz.comparison.without_ddp import WEIGHED, Alone, WithHarmlessSync
from ddpviz.launch.rank import devices
from ddpviz.launch.rank.connection import post

# How long a rank that has raised waits to hear that the others did too. If they do not, the fix has failed
# all the same, and the next one gets new ranks.
PATIENCE = timedelta(seconds=2)
# These run BatchNorm less often, in another order, or on other examples, so they are not meant to keep its
# running statistics.
_CHANGE_BUFFERS = (*OF_BATCH_NORM, "backward-each", "concatenate", "one-call", "repair")
_NOT_JOINED = "The ranks' batches could not be joined, so the distance from one device was not measured."


class OwnFault(Exception):
    """A line of ddpviz raised. That says nothing about a fix, so the comparison ends."""


@dataclass
class Prepared:
    """Posted once the loop has run without DDP. The Measurements of each fix follow, in order."""

    codes: dict[str, str | Impossible]
    notes: list[str]


def measure_all(rank: int, loop: TrainingLoop, data: Data, fixes: Sequence[str], folder: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    try:
        with ExitStack() as modes:
            fixes_of_loop = _Fixes(loop.drawn_once(data), data, folder)
            post(fixes_of_loop.prepare(modes))
            for fix in fixes:
                post((fix, fixes_of_loop.measure(fix)))
                gc.collect()
    except TooLarge as error:
        raise CannotCompare(f"{error} Compare fewer steps.") from None
    except Exception as error:
        if is_ours(error):
            raise OwnFault(f"{type(error).__name__}: {error}") from error
        raise


class _Fixes:
    def __init__(self, loop: TrainingLoop, data: Data, folder: str) -> None:
        self._alone = LoopTrial(loop, loop.loop_source, data, devices.device(), Alone)
        self._stores = (
            Store(os.path.join(folder, f"{dist.get_rank()}-{number}"), data.steps, in_memory=10**9 // 2)
            for number in count()
        )
        self._folder, self._is_original_right = folder, False
        # A group of its own still works after a fix has left the default group in disorder.
        self._group: Any = dist.new_group(backend="gloo")

    def prepare(self, modes: ExitStack) -> Prepared:
        alone = self._alone
        try:
            first = replace(alone, store=next(self._stores)).run()
        except Exception as error:
            if not re.search("double|float64", str(error), re.I):
                raise
            modes.enter_context(Widened((torch.float32,), torch.float64))
            first = replace(alone, store=next(self._stores)).run()
        trial = self._joined(first)
        gradients = [update.gradients.rows for update in first.updates.values()]
        if not all(rows.isfinite().all() for rows in gradients):
            raise CannotCompare(
                "Even without DDP its gradient is NaN or infinite, so there is nothing to compare."
            )
        if not any(rows.any() for rows in gradients):
            raise CannotCompare("Its gradient is zero at every step, so every fix would look the same.")
        with rounding_anew():
            repeat = self._joined(replace(alone, follows=trial).run()).ranks
        if change := beyond_rounding(repeat, trial):
            raise CannotCompare(
                "The step does not repeat itself: two runs with the same model, batches and seeds gave "
                f"{change.parameter} different gradients. Its loss or its net keeps state outside the model, or "
                "draws from a generator of its own, such as numpy.random.default_rng(). Move that into "
                "batch(rank, step)."
            )
        self._reference = Reference(trial, noise_between(repeat, trial))
        self._inputs, self._outputs = first.first_inputs, first.evaluate(first.first_inputs)
        own = self._gather(first.own_gradients)
        self._weighs_ranks = len(own) > 1 and all(theirs == own[0] for theirs in own)
        edits = alone.loop.edits(alone.data, alone.device, self._gather)
        self._codes = {
            fix: edit if isinstance(edit, Impossible) else edit(alone.code) for fix, edit in edits.items()
        }
        self._one_device = first_step_on_one_device(alone, self._gather, self._folder)
        notes = {_NOT_JOINED: self._one_device is None, WEIGHED: self._weighs_ranks}
        return Prepared(self._codes, [note for note, holds in notes.items() if holds])

    def measure(self, fix: str) -> Measurements:
        code = self._codes[fix]
        if isinstance(code, Impossible):
            return Measurements()
        tried = replace(
            self._alone,
            code=code,
            wrapper=nn.parallel.DistributedDataParallel,
            follows=self._reference.trial,
            store=next(self._stores),
            weighs_ranks=self._weighs_ranks,
        )
        if error := self._error_of(tried):
            return Measurements(error=error)
        trial = self._joined(tried)

        def own_reference() -> Trial:
            own = replace(tried, wrapper=WithHarmlessSync, follows=trial, store=None)
            own.first_step_only = bool(spread(trial.ranks))  # ranks that have diverged cannot be followed
            return self._joined(own.run())

        reference, keeps_buffers = self._reference_for(trial), fix not in _CHANGE_BUFFERS
        found = measure(trial.ranks, reference, keeps_buffers, own_reference)
        outputs = tried.evaluate(self._inputs)
        if fix == "original" and found.is_right:
            # It is the yardstick itself, even where DDP's broadcast changes what its forwards compute.
            self._reference, self._outputs = replace(self._reference, trial=trial), outputs
            self._is_original_right = True
            found = replace(found, distance=0.0, lost=[], changed=[], differences=[])
        elif tried.store:
            tried.store.clear()
        buffers, seconds = zip(*self._gather((tried.last_buffers, median(tried.seconds))), strict=True)
        return replace(
            found,
            buffer_spread=max(
                (
                    theirs[net].distance_from(own)
                    for theirs in buffers
                    for net, own in buffers[0].items()
                    if net in theirs
                ),
                default=0.0,
            ),
            one_device_distance=_first_distance(trial.ranks, self._one_device),
            eval_distance=_output_distance(outputs, self._outputs),
            collectives=tried.traffic.collectives,
            bytes=tried.traffic.bytes,
            step_seconds=max(seconds),
        )

    def _reference_for(self, trial: Trial) -> Reference:
        """A faulty original does not settle whether the buffers are broadcast between its steps. Either is exact."""
        first_steps = [{key: update for key, update in rank.items() if key[1] == 0} for rank in trial.ranks]
        if (
            self._is_original_right
            or difference(first_steps, self._reference).changed
            or not difference(trial.ranks, self._reference).changed
        ):
            return self._reference
        shared = self._joined(replace(self._alone, shares_buffers=True, follows=trial).run())
        return replace(self._reference, trial=shared)

    def _error_of(self, tried: LoopTrial) -> str | None:
        """Only ranks that all stopped alike have no collective left half done. Any other failure ends the run."""
        try:
            tried.run()
        except Exception as error:
            if is_ours(error):
                raise
            message = f"{type(error).__name__}: {error}"
            ending = re.sub(r"rank \d+", "", message), tried.steps_begun
            with suppress(RuntimeError):
                dist.barrier(self._group, async_op=True).wait(PATIENCE)  # type: ignore[union-attr]
                if set(self._gather(ending)) == {ending}:
                    return message
            raise
        dist.barrier(self._group)
        if any(self._gather(None)):
            dist.barrier(self._group)  # another rank raised and is ending the run: wait for that
        return None

    def _joined(self, tried: LoopTrial) -> Trial:
        return Trial(self._gather(tried.updates), tried.store)

    def _gather(self, value: Any) -> list[Any]:
        """As all_gather_object, which needs NumPy."""
        data = bytearray(pickle.dumps(value))
        sizes = [torch.zeros(1, dtype=torch.long) for _ in range(dist.get_world_size())]
        dist.all_gather(sizes, torch.tensor([len(data)]), self._group)
        longest = max(map(int, sizes))
        parts = [data.ljust(longest), *(bytearray(longest) for _ in sizes)]
        own, *others = (torch.frombuffer(part, dtype=torch.uint8) for part in parts)
        dist.all_gather(others, own, self._group)
        return [value if at == dist.get_rank() else pickle.loads(part) for at, part in enumerate(parts[1:])]


def _first_distance(ranks: Sequence[Updates], reference: Updates | None) -> float | None:
    if reference is None:
        return None
    firsts = [(rank[key], right) for rank in ranks for key, right in reference.items() if key in rank]
    return max(update.gradients.distance_from(right.gradients) for update, right in firsts)


def _output_distance(outputs: list[Tensor] | None, right: list[Tensor] | None) -> float | None:
    if not (outputs and right):
        return None
    return max(map(distance, without_infinities(outputs), without_infinities(right)))
