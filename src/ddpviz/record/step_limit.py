"""Ends a long training once every optimizer has taken the number of steps that was asked for."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpviz.internals.patching import patched
from ddpviz.internals.tensors import is_capturing, unwatched

# An optimizer may be stepped seldom, or never. The others wait for it until one has this many more steps.
EXTRA_STEPS = 20


class StepLimit(BaseException):
    """Raised out of `optimizer.step()` to end a long training. `except Exception` lets it through."""


class StepCounts:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Counted by a parameter's id, because a loop may make a new optimizer for each step.
        self._steps: Counter[int] = Counter()

    def construct(
        self, init: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        init(optimizer, *args, **kwargs)
        self.optimizers.add(optimizer)

    def are_trained(self, tensors: list[Tensor]) -> bool:
        """False for the inputs that a second optimizer updates, as in an adversarial attack."""
        if tensors and isinstance(tensors[0], nn.Parameter):
            return True
        everything = (tensors, *map(parameters_of, self.optimizers))
        own, *others = (any(isinstance(tensor, nn.Parameter) for tensor in each) for each in everything)
        return bool(tensors) and (own or not any(others))

    def count(self, parameters: list[Tensor]) -> int:
        """Count a step of these parameters, and return how many they have taken."""
        steps = 1 + self._steps[id(parameters[0])]
        for parameter in parameters:
            self._steps[id(parameter)] = steps
        return steps

    def is_over(self, steps: int) -> bool:
        if self.limit is None or steps < self.limit:
            return False
        return steps >= self.limit + EXTRA_STEPS or not self.has_idle_optimizer()

    def has_idle_optimizer(self) -> bool:
        trained = filter(self.are_trained, map(parameters_of, self.optimizers))
        return any(self._steps[id(parameters[0])] < (self.limit or 0) for parameters in trained)


@contextmanager
def step_limit(limit: int | None) -> Iterator[None]:
    """For a run that is not recorded: raise StepLimit at the step where the recorder would."""
    counts = StepCounts(limit)

    def after_step(optimizer: Optimizer, *_: object) -> None:
        parameters = parameters_of(optimizer)
        is_counted = counts.are_trained(parameters) and not was_skipped(optimizer)
        if is_counted and counts.is_over(counts.count(parameters)):
            raise StepLimit

    with patched(Optimizer, "__init__", counts.construct), register_optimizer_step_post_hook(after_step):
        yield


def was_skipped(optimizer: Optimizer) -> bool:
    """For a hook of `step`. After an overflow, GradScaler still calls a fused optimizer, which then does nothing."""
    found_inf = getattr(optimizer, "found_inf", None)
    with unwatched():
        return found_inf is not None and not is_capturing() and bool(found_inf)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
