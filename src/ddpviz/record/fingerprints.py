"""Fingerprints the trained parameters after each step and after other writes, so that ranks can be compared."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from ddpviz.internals.tensors import fingerprint, finite, in_full_precision, is_readable
from ddpviz.record.state import ParameterSet, State
from ddpviz.trace.events import TensorId, Where
from ddpviz.trace.weights import History, Parameter, Reading

MAX_LINES = 4  # of the writes to one parameter between two steps


def note_write(state: State, tensor: TensorId, where: Where | None) -> None:
    if tensor.role == "parameter":
        lines = state.written.setdefault(tensor, [])
        if where and where not in lines and len(lines) < MAX_LINES:
            lines.append(where)


def before_step(state: State, optimizer: Optimizer, tensors: list[Tensor]) -> None:
    parameters, is_new = _parameter_set(state, type(optimizer).__name__, tensors)
    if is_new or _may_have_changed(state, parameters):
        _record(state, parameters, "writes")


def after_step(state: State, optimizer: Optimizer, tensors: list[Tensor], where: Where | None) -> None:
    rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    _record(state, _parameter_set(state, type(optimizer).__name__, tensors)[0], "step", where, rates)


def after_updates_by_hand(state: State) -> None:
    """A write to a wrapped parameter that has a gradient and no optimizer counts as a step."""
    if not state.written:
        return
    stepped = {
        name for known in state.parameter_sets.values() if known.history.optimizer for name in known.ids
    }
    for reducer in list(state.reducers.values()):
        names = (TensorId(name, "parameter", reducer.model.label) for name in reducer.parameters)
        own = {name: reducer.parameters[name.name] for name in names if name not in stepped}
        written = [name for name in own if name in state.written]
        if written and reducer.has_had_gradients:
            where = next(iter(state.written[written[0]]), None)
            _record(state, _parameter_set(state, "", list(own.values()))[0], "step", where)


def finish(state: State) -> None:
    after_updates_by_hand(state)
    for parameters in sorted(state.parameter_sets.values(), key=lambda known: not known.history.optimizer):
        if _may_have_changed(state, parameters):
            _record(state, parameters, "writes")


def _may_have_changed(state: State, parameters: ParameterSet) -> bool:
    return parameters.joins != state.stream.joins or not parameters.ids.isdisjoint(state.written)


def _parameter_set(state: State, optimizer: str, tensors: list[Tensor]) -> tuple[ParameterSet, bool]:
    """Returns the set of these tensors, and whether it is new."""
    key = bool(optimizer), *map(id, tensors)
    if (known := state.parameter_sets.get(key)) and all(tensor() is not None for tensor in known.tensors):
        return known, False
    history = History(state.histories, optimizer, _describe(state, tensors))
    state.histories += 1
    state.stream.send(history)
    # Forget the sets that have been freed. A meta-learner makes new parameters at every step.
    state.parameter_sets = {
        k: known for k, known in state.parameter_sets.items() if known.tensors[0]() is not None
    }
    ids = {parameter.id for parameter in history.parameters}
    state.parameter_sets[key] = ParameterSet(history, list(map(weakref.ref, tensors)), ids, state.bytes_sent)
    return state.parameter_sets[key], True


def _describe(state: State, tensors: list[Tensor]) -> list[Parameter]:
    wrapped: dict[int, tuple[TensorId, Any, Any]] = {}
    for wrapper, reducer in state.reducers.items():
        for path, tensor in wrapper.module.named_parameters():
            place = "ignored" if path in wrapper.parameters_to_ignore else "wrapped"
            wrapped[id(tensor)] = TensorId(path, "parameter", reducer.model.label), place, reducer.group[1]
    is_mixed = any(id(tensor) in wrapped for tensor in tensors)
    described = []
    for tensor in tensors:
        member, is_beside = state.names.member_of(tensor), is_mixed or id(tensor) in state.beside_wrapped
        outside: Any = (
            "wrapped" if member and member.model.awaits_averaging else "beside" if is_beside else "apart"
        )
        name, place, group = wrapped.get(id(tensor)) or (state.names.parameter_id(tensor), outside, None)
        described.append(Parameter(name, tensor.numel() * tensor.element_size(), place, group))
    return described


def _record(
    state: State,
    parameters: ParameterSet,
    after: Literal["step", "writes"],
    where: Where | None = None,
    rates: Sequence[float] = (),
) -> None:
    history = parameters.history
    if parameters.joins != state.stream.joins:
        parameters.joins, parameters.steps = state.stream.joins, 0
    parameters.steps += after == "step"
    # A model whose wrapper has been freed may differ between the ranks from then on.
    unwrapped = state.averaged_models - {reducer.model.label for reducer in state.reducers.values()}
    reading = Reading(history.number, parameters.steps, after, [], [], where, state.stream.next_index - 1)
    with in_full_precision():
        for at, (parameter, reference) in enumerate(zip(history.parameters, parameters.tensors, strict=True)):
            tensor: Any = None if parameter.id.module in unwrapped else reference()
            projection, norm = finite(fingerprint(tensor).tolist()) if is_readable(tensor) else (None, None)
            reading.projections.append(projection)
            reading.norms.append(norm)
            if state.written and (lines := state.written.pop(parameter.id, None)) and after == "writes":
                reading.writes[at] = lines
    reading.joins, reading.backwards, reading.rates = parameters.joins, state.averaged_backwards, list(rates)
    reading.sent, parameters.bytes_sent = state.bytes_sent - parameters.bytes_sent, state.bytes_sent
    state.stream.send(reading)
