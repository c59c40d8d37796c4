"""Follows each DDP reducer: which gradients it expects, which arrive, and whether it averages them.

The reducer is written in C++ and cannot be asked. So this puts hooks on the autograd nodes that the reducer
hooks, and reads the process group's own count of collectives.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals import ddp, graph, groups
from ddpviz.internals.tensors import is_capturing, sample, storage_of, unwatched
from ddpviz.record.names import Model
from ddpviz.record.state import ReducerState, RunningBackward, State
from ddpviz.trace.events import AllReduce, Reduction, TensorId, Unsynced, Waiting, Where


def follow(
    state: State, wrapper: DistributedDataParallel, model: Model, saw_wrap: bool = False
) -> ReducerState:
    """Start to follow a wrapper. For a known one, add the parameters that have become trainable."""
    if is_new := wrapper not in state.reducers:
        state.reducers[wrapper] = ReducerState(model, saw_wrap, groups.describe(wrapper.process_group))
        state.reducers[wrapper].names = {name for name, _ in wrapper.module.named_parameters()}
        model.awaits_averaging = saw_wrap and wrapper.process_group.size() > 1
    reducer = state.reducers[wrapper]
    for name, parameter in wrapper.module.named_parameters():
        if (
            parameter.requires_grad
            and name not in reducer.parameters
            and name not in wrapper.parameters_to_ignore
        ):
            node = graph.accumulator(parameter)
            hook = node.register_prehook(partial(_on_gradient, state, weakref.ref(reducer), name))
            reducer.parameters[name], reducer.hooks[name] = parameter, (node, hook)
            if reducer.saw_wrap and not is_new:
                reducer.frozen_at_wrap.add(name)
    return reducer


def remove_hooks(state: State) -> None:
    for reducer in state.reducers.values():
        for _, hook in reducer.hooks.values():
            hook.remove()
    state.reducers.clear()


def unreached(reducer: ReducerState, outputs: Any) -> list[str]:
    """The parameters that these outputs do not depend on."""
    reached = graph.leaves(graph.walk_from(outputs))
    return [name for name, parameter in reducer.parameters.items() if id(parameter) not in reached]


def _on_gradient(state: State, reference: "weakref.ref[ReducerState]", name: str, incoming: Any) -> None:
    if (reducer := reference()) is None or state.backward is None:
        return
    if not reducer.arrived:
        with unwatched():
            parts = [part for part in (incoming[0], reducer.parameters[name].grad) if part is not None]
            samples = zip(*map(sample, parts), strict=False)
            reducer.local_gradient = [None if None in values else sum(values) for values in samples]
        if reducer.armed:
            waiting = Waiting("all_reduce", "gradients", state.backward.where, reducer.model.label)
            state.stream.announce(state.stream.start_call(waiting, *reducer.group))
    reducer.arrived.append(name)
    reducer.has_had_gradients = True
    if reducer.armed and name in reducer.ready:
        reducer.repeated.append(name)
    reducer.ready.add(name)


def end_backward(state: State, backward: RunningBackward, failed: bool, reached: set[int]) -> list[Reduction]:
    """Say how this backward went for each reducer. `reached` has the leaves of a backward that failed."""
    counts = [(groups.collectives_so_far(group), old) for group, old in backward.collectives_before.items()]
    made = sum(new - old for new, old in counts if new is not None and old is not None)
    if not any(map(ddp.comm_hooks, state.reducers)):  # a communication hook's collectives count as DDP's
        made -= backward.user_collectives
    may_have_reduced = not failed and (made > 0 or any(new is None for new, _ in counts))
    results = {
        reducer: _conclude(state, wrapper, reducer, may_have_reduced, reached)
        for wrapper, reducer in list(state.reducers.items())
        if reducer.arrived
    }
    state.flows.end_backward([] if failed else [reducer.model.label for reducer in results])
    reduced = [reducer for reducer, result in results.items() if result.complete]
    size = 0
    for reducer in reduced:
        state.averaged_models.add(reducer.model.label)
        for name in reducer.parameters.keys() - reducer.frozen_at_wrap:
            state.unaveraged.pop(id(parameter := reducer.parameters[name]), None)
            size += parameter.numel() * parameter.element_size()
    state.averaged_backwards += bool(reduced)
    if reduced and made > 0:
        first, labels = reduced[0], [reducer.model.label for reducer in reduced]
        shown = TensorId(first.arrived[0], "parameter", first.model.label)
        averaged = [] if (gradient := first.parameters[shown.name].grad) is None else sample(gradient)
        state.stream.add(AllReduce(labels, made, size, shown, first.local_gradient, averaged), backward.where)
    for reducer in state.reducers.values():
        reducer.arrived, reducer.repeated = [], []
    if results and not any(reducer.armed for reducer in state.reducers.values()):
        state.uses.reset()
    return list(results.values())


def _conclude(
    state: State, wrapper: Any, reducer: ReducerState, may_have_reduced: bool, reached: set[int]
) -> Reduction:
    def in_order(names: set[str]) -> list[str]:
        """In the model's order, but the latest arrival comes first, because torch's error names that one."""
        return sorted(
            (name for name in parameters if name in names), key=lambda name: name != reducer.arrived[-1]
        )

    model, parameters = reducer.model, reducer.parameters
    static, finds_unused = wrapper.static_graph, wrapper.find_unused_parameters
    # A failed backward stops early, so add the parameters that it would have reached.
    used = reducer.ready | {name for name, parameter in parameters.items() if id(parameter) in reached}
    result = Reduction(model.label, reducer.armed, False, model.last_forward, finds_unused, static)
    result.arrived, result.repeated = reducer.arrived, in_order(set(reducer.repeated))
    result.comm_hook = "".join(ddp.comm_hooks(wrapper)[:1])
    reason: str = "second-backward" if model.last_route == "ddp" else model.last_route or "bypass"
    if reducer.armed:
        reason, expected = "incomplete", parameters.keys() - reducer.frozen_at_wrap
        if static:
            if reducer.first_ready is None:
                reducer.first_ready = set(used)
            result.new = in_order(used - reducer.first_ready)
            expected &= reducer.first_ready
        elif finds_unused:
            expected -= set(reducer.unreached)
            result.written_off = in_order(used & set(reducer.unreached))
        result.missing = in_order(expected - used)
        if result.missing:
            result.cuts = state.uses.why_no_gradient({name: parameters[name] for name in result.missing})
        elif len(used) < len(parameters):
            result.cuts = state.uses.lost_by_accident({n: p for n, p in parameters.items() if n not in used})
    # If no forward was seen, recording began between the forward and this backward.
    result.complete = may_have_reduced and (reducer.armed or model.last_route is None) and not result.missing
    state.reduced_by_hand = 0
    for name in reducer.arrived:
        why = "frozen-at-wrap" if name in reducer.frozen_at_wrap else reason
        state.unaveraged[id(parameters[name])] = why, model.last_forward
    if result.complete:
        reducer.armed, reducer.has_reduced, model.awaits_averaging = False, True, False
    return result


def find_unaveraged(state: State, stepped: list[Tensor]) -> Iterator[Unsynced]:
    """At an optimizer step, find the gradients that DDP has not averaged, grouped by the reason."""
    others = {id(parameter): parameter for parameter in stepped}
    owner = None
    found: dict[tuple[str, Any, Any], dict[str, Tensor]] = defaultdict(dict)
    # The newest wrapper comes first, because a model that was wrapped again no longer uses its old one.
    for wrapper, reducer in reversed(list(state.reducers.items())):
        model = reducer.model
        for name, parameter in reducer.parameters.items():
            if others.pop(id(parameter), None) is None:
                continue
            why = state.unaveraged.pop(id(parameter), None) or _why_none_arrived(reducer, name)
            if state.backward and reducer.armed:
                why = "in-backward", model.last_forward
            if wrapper.process_group.size() > 1:
                owner = model
                if why:
                    found[model.label, why[0], why[1]][name] = parameter
        for name, parameter in wrapper.module.named_parameters() if others else ():
            if name in wrapper.parameters_to_ignore:
                others.pop(id(parameter), None)
    # Any other parameter of a wrapped model was replaced after wrapping, or its wrapper has been freed.
    has_peers = {
        reducer.model: wrapper.process_group.size() > 1 for wrapper, reducer in state.reducers.items()
    }
    for parameter in list(others.values()):
        member = state.names.member_of(parameter)
        if (
            member
            and member.tensor() is parameter
            and has_peers.get(model := member.model, model.awaits_averaging)
        ):
            reason = "replaced" if model in has_peers else "dropped"
            found[model.label, reason, model.last_forward][member.id.name] = others.pop(id(parameter))
    # Ranks that gather each other's tensors may hold different shards of a layer on purpose.
    if owner and not state.user_gathers:
        for parameter in others.values():
            if isinstance(parameter, nn.Parameter):
                name, member = state.names.parameter_id(parameter).name, state.names.member_of(parameter)
                name = f"{member.model.label}.{name}" if member and not member.model.wrapped else name
                found[owner.label, "outside", owner.last_forward][name] = parameter
    for (module, why_not, forward), parameters in found.items():
        moving = {name: tensor for name, tensor in parameters.items() if _has_gradient(tensor)}
        if state.reduced_by_hand < sum(tensor.numel() for tensor in moving.values()):
            yield Unsynced(module, list(moving), why_not, forward)


def _why_none_arrived(reducer: ReducerState, name: str) -> tuple[str, Where | None] | None:
    model, parameter = reducer.model, reducer.parameters[name]
    # Another dtype or device gives a parameter a new autograd node, on which DDP has no hook.
    is_unheard = name not in reducer.ready and parameter.requires_grad
    if is_unheard and graph.accumulator(parameter) is not reducer.hooks[name][0]:
        return "replaced", model.last_forward
    # A gradient that no backward delivered was assigned by the user.
    return ("assigned", model.last_forward) if model.awaits_averaging and model.last_route else None


def _has_gradient(parameter: Tensor) -> bool:
    if (gradient := parameter.grad) is None or storage_of(parameter) is None:
        return False
    return gradient.is_sparse or (not is_capturing() and bool(gradient.any()))
