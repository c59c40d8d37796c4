"""Lessons 7 to 11 and 17, where the answer is an edited copy of the lesson's whole training loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.comparison.trial import Store, Trial, UpdateRecorder, Updates
from ddpviz.comparison.verdict import Reference, difference, spread
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.look_alikes import refuse_faults
from ddpviz.course.exercises.repeated_calls import require_function
from ddpviz.course.exercises.steps import events_of, run_answer
from ddpviz.internals.patching import patched
from ddpviz.launch.scratch import temporary_folder
from ddpviz.trace.events import Unrecorded
from ddpviz.trace.phrases import percent

Train = Callable[[int], Any]


@exercise("fix-the-loop")
def fix_the_loop(train: Train, *, original: Train, world_size: int = 2) -> str:
    """`original` must be a loop whose gradients are right from PyTorch 2.12, as with BatchNorm in training."""
    require_function(train)
    with temporary_folder() as folder:
        options: dict[str, Any] = {"world_size": world_size, "folder": folder}
        run = run_answer(_updates_of, train, None, store := Store(folder, steps=1), **options)
        refuse_faults(run)
        if events_of(run, Unrecorded):
            raise NotYet(f"It runs, but that may only keep autograd from noticing the write. {run.limits[0]}")
        if not run.results[0]:
            raise NotYet("It runs, but it never calls `optimizer.step()`.")
        if spread(run.results):
            raise NotYet(
                "It runs, but the ranks step with different gradients, and diverge. The last call of the "
                "wrapper before each backward must record gradients, and be outside `no_sync()`.",
                run,
            )
        try:
            answer = Trial(run.results, store)
            right = run_answer(
                _updates_of, original, answer, None, buffer_sync="preserve", record=False, **options
            )
        except NotYet as reason:
            raise NotYet(
                f"The original loop has been changed, and cannot be compared with. {reason}"
            ) from None
    _require_same(run.results[0], right.results[0])
    return f"It runs on {world_size} ranks. They all step with the gradient that the original loop asks for."


def _updates_of(rank: int, train: Train, follows: Trial | None, store: Store | None) -> Updates:
    models: dict[str, nn.Module] = {}

    def wrap(construct: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(wrapper, *args, **kwargs)
        models[f"(model {len(models) + 1})." if models else ""] = wrapper.module

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank)
    recorder = UpdateRecorder(lambda: models, follows, store)
    with patched(DistributedDataParallel, "__init__", wrap), recorder.installed():
        train(rank)
    return recorder.updates


def _require_same(ours: Updates, right: Updates) -> None:
    places = {place for place, _ in right}
    if {key for key in ours if key[0] in places} != right.keys():
        raise NotYet("It runs, but it trains other parameters than the original, or takes other steps.")
    if ours.keys() != right.keys():
        # Stepping an optimizer that the original forgot is no mistake, and changes every later gradient.
        right = {key: update for key, update in right.items() if key[1] == 0}
    found = difference([{key: ours[key] for key in right}], Reference(Trial([right])))
    if found.in_gradients:
        raise NotYet(
            f"It runs, but it changes training: the gradient is {percent(found.distance)} away from the "
            "original's. Keep the layers, the data and the loss. Joining batches, or eval mode, changes what "
            "a BatchNorm computes."
        )
    if found:
        raise NotYet(f"It runs, but it changes training: {found.others[0]}.")
