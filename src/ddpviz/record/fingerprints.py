"""Fingerprints parameters after each step and after other writes, so that the ranks can be compared.

At a step it also notes what reached the optimizer: the gradients and the settings. Under a small learning
rate, a difference in those takes many steps to show in the weights.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from ddpviz.internals import tensors as values
from ddpviz.record.state import Fingerprint, ParameterSet, State
from ddpviz.trace.events import TensorId, Where
from ddpviz.trace.weights import FIRST_KEPT, History, Parameter, Reading

MAX_LINES = 4  # of the writes to one parameter between two steps
WHOLE_GRADIENT_STEPS = 3  # after these, a gradient's fingerprint is taken from a sample of its elements
_SETTINGS = (
    "weight_decay",
    "momentum",
    "dampening",
    "nesterov",
    "betas",
    "eps",
    "alpha",
    "amsgrad",
    "maximize",
)
# Their parameters are used although their own forward never runs. The last is MultiheadAttention's `out_proj`.
_NEVER_CALLED = (nn.ParameterList, nn.ParameterDict, nn.modules.linear.NonDynamicallyQuantizableLinear)


def note_write(state: State, tensor: TensorId, where: Where | None) -> None:
    if tensor.role == "parameter":
        state.frozen.pop(tensor, None)
        lines = state.written.setdefault(tensor, [])
        if where and where not in lines and len(lines) < MAX_LINES:
            lines.append(where)


def before_step(state: State, optimizer: Optimizer, tensors: list[Tensor]) -> None:
    parameters, is_new = _parameter_set(state, optimizer, tensors)
    if is_new or _may_have_changed(state, parameters):
        _record(state, parameters, "writes")


def after_step(state: State, optimizer: Optimizer, tensors: list[Tensor], where: Where | None) -> None:
    _record(state, _parameter_set(state, optimizer, tensors)[0], "step", where, optimizer)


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
            _record(state, _parameter_set(state, None, list(own.values()))[0], "step", where)


def finish(state: State) -> None:
    after_updates_by_hand(state)
    for parameters in sorted(state.parameter_sets.values(), key=lambda known: not known.history.optimizer):
        if _may_have_changed(state, parameters):
            _record(state, parameters, "writes")


def _may_have_changed(state: State, parameters: ParameterSet) -> bool:
    return parameters.joins != state.stream.joins or not parameters.ids.isdisjoint(state.written)


def _parameter_set(
    state: State, optimizer: Optimizer | None, tensors: list[Tensor]
) -> tuple[ParameterSet, bool]:
    """Returns the set of these tensors, and whether it is new."""
    key = bool(optimizer), *map(id, tensors)
    if (known := state.parameter_sets.get(key)) and all(tensor() is not None for tensor in known.tensors):
        return known, False
    frozen = list(_frozen_beside(state, tensors))
    tensors = [*tensors, *(tensor for tensor, _ in frozen)]
    history = History(
        state.histories, type(optimizer).__name__ if optimizer else "", _describe(state, tensors)
    )
    groups = (
        at for at, group in enumerate(optimizer.param_groups if optimizer else ()) for _ in group["params"]
    )
    for parameter, group in zip(history.parameters, groups, strict=False):
        parameter.param_group = group
    for parameter, (_, is_used) in zip(reversed(history.parameters), reversed(frozen), strict=False):
        parameter.frozen, parameter.unused = True, not is_used
    state.histories += 1
    state.stream.send(history)
    # Forget the sets that have been freed. A meta-learner makes new parameters at every step.
    state.parameter_sets = {
        k: known for k, known in state.parameter_sets.items() if known.tensors[0]() is not None
    }
    ids = {parameter.id for parameter in history.parameters}
    state.parameter_sets[key] = ParameterSet(history, list(map(weakref.ref, tensors)), ids, state.bytes_sent)
    return state.parameter_sets[key], True


def _frozen_beside(state: State, trained: list[Tensor]) -> Iterator[tuple[Tensor, bool]]:
    """The other, frozen parameters of the wrapped models that these belong to, and whether a forward used each."""
    seen = set(map(id, trained))
    for wrapper, reducer in state.reducers.items():
        if seen.isdisjoint(map(id, reducer.parameters.values())):
            continue
        for name, tensor in wrapper.module.named_parameters():
            if name in reducer.names and name not in reducer.parameters and id(tensor) not in seen:
                seen.add(id(tensor))
                owner = wrapper.module.get_submodule(name.rpartition(".")[0])
                layer = state.names.layers.get(owner)
                yield tensor, isinstance(owner, _NEVER_CALLED) or bool(layer and layer.has_run)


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
    optimizer: Optimizer | None = None,
) -> None:
    history = parameters.history
    if parameters.joins != state.stream.joins:
        parameters.joins, parameters.steps = state.stream.joins, 0
    parameters.steps += after == "step"
    # A model whose wrapper has been freed may differ between the ranks from then on.
    unwrapped = state.averaged_models - {reducer.model.label for reducer in state.reducers.values()}
    reading = Reading(history.number, parameters.steps, after, [], [], where, state.stream.next_index - 1)
    tensors = [
        None if parameter.id.module in unwrapped else reference()
        for parameter, reference in zip(history.parameters, parameters.tensors, strict=True)
    ]
    with values.in_full_precision():
        for at, (parameter, tensor) in enumerate(zip(history.parameters, tensors, strict=True)):
            found = _fingerprint(state, parameter, tensor)
            reading.projections.append(found.projection)
            reading.norms.append(found.norm)
            if found.nans or found.infinities:
                reading.non_finite[at] = found.nans, found.infinities
            if state.written and (lines := state.written.pop(parameter.id, None)) and after == "writes":
                reading.writes[at] = lines
        if optimizer and not values.is_capturing():
            trained = [tensor for tensor, p in zip(tensors, history.parameters, strict=True) if not p.frozen]
            _note_inputs(reading, optimizer, trained)
    reading.joins, reading.backwards, reading.epochs = (
        parameters.joins,
        state.averaged_backwards,
        state.epochs,
    )
    reading.sent, parameters.bytes_sent = state.bytes_sent - parameters.bytes_sent, state.bytes_sent
    state.stream.send(reading)


def _fingerprint(state: State, parameter: Parameter, tensor: Tensor | None) -> Fingerprint:
    if tensor is None or not values.is_readable(tensor):
        return Fingerprint()
    is_frozen = parameter.frozen and not tensor.requires_grad
    if is_frozen and (known := state.frozen.get(parameter.id)) and known[0] == values.version(tensor):
        return known[1]
    found = Fingerprint(*values.fingerprint(tensor).tolist())
    if not math.isfinite(sum(found)):  # type: ignore[arg-type]
        finite, nans, infinities = values.made_finite(tensor)
        projection, norm = values.fingerprint(finite).tolist()
        found = Fingerprint(projection, norm, nans, infinities)
    if is_frozen:
        state.frozen[parameter.id] = values.version(tensor), found
    return found


def _note_inputs(reading: Reading, optimizer: Optimizer, tensors: list[Tensor | None]) -> None:
    """This runs after the step, because a step may compute the gradients with a closure, or average them."""
    groups = optimizer.param_groups
    reading.rates = values.finite([float(group["lr"]) for group in groups if group.get("lr") is not None])
    if reading.steps <= FIRST_KEPT:
        reading.settings = [
            {name: str(group[name]) for name in _SETTINGS if name in group} for group in groups
        ]
    given: dict[int, Any] = {
        at: gradient
        for at, tensor in enumerate(tensors)
        if tensor is not None and tensor.is_leaf and values.is_readable(gradient := tensor.grad)
    }
    if reading.steps <= WHOLE_GRADIENT_STEPS:
        pairs = [values.fingerprint(gradient).tolist() for gradient in given.values()]
    else:
        pairs = values.sampled_fingerprints(list(given.values()))
    reading.gradients, reading.gradient_norms = [None] * len(tensors), [None] * len(tensors)
    for at, pair in zip(given, pairs, strict=True):
        reading.gradients[at], reading.gradient_norms[at] = values.finite(pair)
    reading.finite_gradients = all(given[at].isfinite().all() for at in reading.non_finite if at in given)
