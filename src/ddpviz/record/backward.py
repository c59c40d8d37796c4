"""Records each backward: its graph, the saved tensors that it stopped at, and what DDP averaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ddpviz.internals import graph, groups
from ddpviz.internals.tensors import unwatched, version
from ddpviz.record import new_nodes, reducers, saved_tensors
from ddpviz.record.state import ORIGIN, RunningBackward, State
from ddpviz.trace.events import Backward, BackwardEnd, Conflict, Graph, GraphNode
from ddpviz.trace.messages import InPlaceError, parse_inplace_error

MAX_GRAPHS_AT_FAULT = 3  # for each line that calls backward
MAX_NODES = 5_000


@contextmanager
def recording(state: State, api: Any, roots: Any, options: dict[str, Any]) -> Iterator[None]:
    """Surrounds a call of `backward` or `autograd.grad`. A nested call counts as part of the outer one."""
    if state.backward:
        yield
        return
    retain, where = options.get("retain_graph"), state.stream.here()
    keeps_graph = bool(options.get("create_graph") if retain is None else retain)
    frees_all = api == "backward" and not keeps_graph and not options.get("inputs")
    saved_tensors.report_dropped(state)
    state.stream.add(Backward(api), where)
    counts = {each.process_group: groups.collectives_so_far(each.process_group) for each in state.reducers}
    backward = state.backward = RunningBackward(where, keeps_graph, counts)
    try:
        with state.stream.waiting_in(None):
            yield
    except Exception as error:
        _end(state, backward, roots, frees_all, str(error))
        raise
    else:
        _end(state, backward, roots, frees_all, None)
    finally:
        state.backward = None


def _end(state: State, backward: RunningBackward, roots: Any, frees_all: bool, error: str | None) -> None:
    with unwatched():
        nodes = [] if error is None else graph.nodes_behind(roots)
        if numbers := parse_inplace_error(error):
            _record_stale(state, backward, numbers, nodes)
        reductions = reducers.end_backward(state, backward, error is not None, graph.leaves(nodes))
        at_fault = (
            bool(error) or backward.met_conflict or any(r.missing or r.repeated or r.cuts for r in reductions)
        )
        records_graph = state.graphs_recorded[backward.where, at_fault] < (
            MAX_GRAPHS_AT_FAULT if at_fault else 1
        )
        new_nodes.read_deferred(state, roots if frees_all and not (records_graph or error) else None)
        if records_graph:
            state.graphs_recorded[backward.where, at_fault] += 1
            nodes = nodes or graph.nodes_behind(roots)
            leaves = graph.leaves(nodes)
            if any(
                id(p) in leaves for reducer in state.reducers.values() for p in reducer.parameters.values()
            ):
                state.beside_wrapped |= leaves
            state.stream.add(_describe_graph(state, nodes), backward.where)
    state.stream.add(BackwardEnd(backward.used, reductions, error), backward.where)
    state.stream.flush()


def _record_stale(
    state: State, backward: RunningBackward, error: InPlaceError, nodes: list[graph.Node]
) -> None:
    """Record the tensor that torch raised for, and then the others that it would have raised for later."""
    raised = [
        saved
        for saved in backward.stale
        if saved.tensor is not None
        and (version(saved.tensor), saved.save.version) == (error.version, error.expected)
    ][:1]
    others = [
        saved for node in reversed(nodes) for saved in saved_tensors.attached_to(node) if saved not in raised
    ]
    for saved in raised + others:
        if saved.tensor is not None and saved.is_stale:
            fate: Any = "raised" if saved in raised else "unreached"
            changed = any(write.changed for write in saved.writes)
            state.stream.add(
                Conflict(saved.save, version(saved.tensor), saved.writes, fate, changed), backward.where
            )


def _describe_graph(state: State, nodes: list[graph.Node]) -> Graph:
    kept = nodes[-MAX_NODES:]
    places = {node: place for place, node in enumerate(kept)}
    described, previous = [], None
    for node in kept:
        parents = dict.fromkeys(places[parent] for parent, _ in node.next_functions if parent in places)
        origin = node.metadata.get(ORIGIN)
        described.append(GraphNode(node.name(), list(parents), *origin or ()))
        described[-1].continues, previous = origin is not None and origin is previous, origin
        if (leaf := graph.leaf_of(node)) is None:
            described[-1].saves = [saved.save.index for saved in saved_tensors.attached_to(node)]
        elif member := state.names.member_of(leaf):
            described[-1].parameter = member.id
    return Graph(described, len(nodes) - len(kept))
