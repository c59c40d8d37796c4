"""Records optimizer steps. It looks at the parameters before and after, because a fused step makes no torch calls."""

from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddpviz.internals import modes
from ddpviz.internals.patching import patched
from ddpviz.internals.tensors import is_capturing, storage_of, unwatched
from ddpviz.record import fingerprints, new_nodes, reducers, saved_tensors, writes
from ddpviz.record.state import State
from ddpviz.record.step_limit import StepLimit, parameters_of, was_skipped
from ddpviz.trace.events import Step, Unrecorded


class OptimizerHooks:
    def __init__(self, state: State) -> None:
        self.state = state
        # Several can be running, because one optimizer may step another, as ZeRO does for its shard.
        self._before: dict[int, list[writes.BeforeWrite]] = {}

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(register_optimizer_step_pre_hook(modes.untraced(self.before_step)))
        cleanup.enter_context(register_optimizer_step_post_hook(modes.untraced(self.after_step)))
        cleanup.enter_context(patched(Optimizer, "__init__", self.state.steps.construct))

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        state, parameters = self.state, parameters_of(optimizer)
        if is_capturing():
            state.stream.cannot_see("cuda-graph")
        with unwatched():
            new_nodes.read_custom(state)
            saved_tensors.report_dropped(state)
            state.stepping.pop(id(optimizer), None)  # it is still there if its last step raised
            if not state.stepping and state.steps.are_trained(parameters):
                fingerprints.before_step(state, optimizer, parameters)
            self._before[id(optimizer)] = writes.before(state, parameters, compare=False)
            state.stepping[id(optimizer)] = {id(storage_of(parameter)) for parameter in parameters}

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        state, stream = self.state, self.state.stream
        if state.stepping.pop(id(optimizer), None) is None:
            return
        where, name, parameters = stream.here(), type(optimizer).__name__, parameters_of(optimizer)
        with unwatched():
            unsynced = list(reducers.find_unaveraged(state, parameters))
            changes = writes.after(state, self._before.pop(id(optimizer)), "optimizer", f"{name}.step", where)
            models = state.names.models_of(parameters)
        for model in models:
            model.calls = 0
        stream.add(Step(name, [model.label for model in models], changes, unsynced), where)
        if state.stepping or not state.steps.are_trained(parameters) or was_skipped(optimizer):
            return
        fingerprints.after_step(state, optimizer, parameters, where)
        steps = state.steps.count(parameters)
        stream.step = max(stream.step, steps)
        is_over = state.steps.is_over(steps)
        if is_over and state.steps.has_idle_optimizer():
            stream.add(Unrecorded("idle-optimizer"), None)
        stream.flush()
        if is_over:
            raise StepLimit


def count_updates_by_hand(state: State) -> None:
    """In a program with no optimizer, the step limit counts the user's own updates."""
    fingerprints.after_updates_by_hand(state)
    steps = max((parameters.steps for parameters in state.parameter_sets.values()), default=0)
    if state.steps.limit is not None and not state.steps.optimizers and steps >= state.steps.limit:
        raise StepLimit
