"""Explains faults in which DDP's reducer got other gradients than it expected."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ddpviz.diagnose.collectives import ended_in_collective
from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.trace import Cause, Finding, Focus, Severity
from ddpviz.trace.events import Cut, Graph, Reduction, TensorId
from ddpviz.trace.fixes import advise
from ddpviz.trace.messages import says
from ddpviz.trace.parsed import BackwardPass, ParsedRank, ParsedTrace
from ddpviz.trace.phrases import at, listed, named_ranks

# What each kind of cut did at its line, and the fixes for it.
_CUTS = {
    "checkpoint": (
        "No input of this reentrant checkpoint needs a gradient, so it made no graph,",
        ["non-reentrant"],
    ),
    "autocast": (
        "Autocast kept, for the later use, the casts of their weights that it made under no_grad",
        ["autocast-without-cache"],
    ),
    "no_grad": ("That use, or the use of its result, was under no_grad,", ["keep-graph", "freeze-unused"]),
    "operation": ("`{op}` took the values and left the graph behind,", ["keep-graph", "freeze-unused"]),
}


@dataclass
class Fault:
    rank: ParsedRank
    cause: Cause
    severity: Severity
    backward: BackwardPass
    reduction: Reduction
    parameters: list[str]
    cut: Cut | None = None


def reducer_findings(trace: ParsedTrace) -> list[Finding]:
    groups: dict[object, list[Fault]] = defaultdict(list)
    for rank in trace.ranks:
        for fault in (*_refused(rank), *_unfinished(trace, rank), *_silent(trace, rank)):
            cut = fault.cut and (fault.cut.by, fault.cut.where)
            groups[fault.cause, fault.reduction.module, cut].append(fault)
    return [_describe(trace, faults) for faults in groups.values()]


def _refused(rank: ParsedRank) -> Iterator[Fault]:
    """The reducer raised during this rank's last backward."""
    if not (rank.backwards and rank.error):
        return
    last = rank.backwards[-1]
    for reduction in last.end.reductions:
        if says(last.end.error, "static-graph-no-sync") and reduction.static_graph and not reduction.armed:
            yield Fault(rank, "static-graph-changed", "error", last, reduction, reduction.arrived)
        elif says(last.end.error, "graph-changed") and reduction.static_graph:
            if parameters := reduction.new or reduction.repeated or reduction.missing:
                yield Fault(rank, "static-graph-changed", "error", last, reduction, parameters)
        elif says(last.end.error, "ready-twice") and (twice := reduction.written_off or reduction.repeated):
            yield Fault(rank, "ready-twice", "error", last, reduction, twice)


def _unfinished(trace: ParsedTrace, rank: ParsedRank) -> Iterator[Fault]:
    """A backward left the reducer waiting, and no later backward made up for it."""
    waiting: dict[str, tuple[BackwardPass, Reduction]] = {}
    for backward, reduction in _without_error(rank):
        waiting.pop(reduction.module, None)
        if reduction.missing:
            waiting[reduction.module] = backward, reduction
    told = f"{rank.error} {rank.traceback}"  # torch's error may be only the cause of the one that ended it
    raised = says(told, "unfinished-reduction", "graph-changed")
    for module, (backward, reduction) in waiting.items():
        cause: Cause = "static-graph-changed" if reduction.static_graph else "unused-parameters"
        later = (step for step in rank.steps if step.index > backward.end.index)
        unsynced = {(found.module, found.reason) for step in later for found in step.unsynced}
        if raised or ended_in_collective(trace):
            severity: Severity = "error"
        elif (module, "incomplete") in unsynced and trace.world_size > 1:
            severity = "wrong"
        else:
            continue
        cuts = [] if reduction.static_graph else reduction.cuts
        for cut in cuts:
            yield Fault(rank, cause, severity, backward, reduction, cut.parameters, cut)
        if unused := [name for name in reduction.missing if not any(name in cut.parameters for cut in cuts)]:
            yield Fault(rank, cause, severity, backward, reduction, unused)


def _silent(trace: ParsedTrace, rank: ParsedRank) -> Iterator[Fault]:
    """The reducer finished and raised nothing, yet some gradients are wrong."""
    for backward, reduction in _without_error(rank):
        # A second gradient is neither averaged nor refused, if it comes after the reducer has finished.
        if reduction.repeated and not reduction.static_graph and trace.world_size > 1:
            yield Fault(rank, "ready-twice", "wrong", backward, reduction, reduction.repeated)
    for backward, reduction in _without_error(rank):
        # DDP does not wait for a gradient that was cut, if it has been told that the parameter is unused.
        for cut in () if reduction.missing else reduction.cuts:
            yield Fault(rank, "unused-parameters", "wrong", backward, reduction, cut.parameters, cut)


def _without_error(rank: ParsedRank) -> list[tuple[BackwardPass, Reduction]]:
    return [(backward, reduction) for backward, reduction in rank.reductions() if not backward.end.error]


def _describe(trace: ParsedTrace, faults: list[Fault]) -> Finding:
    fault = min(faults, key=lambda fault: fault.severity != "error")
    rank, reduction, ranks = fault.rank, fault.reduction, sorted({fault.rank.rank for fault in faults})
    names = f"{listed(fault.parameters)} of {reduction.module}"
    end = fault.backward.end
    backward = f"Backward{at(end.where)}"
    where, place = reduction.forward, "The last forward was"
    if fault.cause == "static-graph-changed" and not reduction.armed:
        summary = f"The first backward of {reduction.module} ran under no_sync(), which a static graph does not allow."
        why = "With static_graph=True, DDP learns which gradients to expect by averaging them in the first backward."
        ids = ["no-static-graph"]
    elif fault.cut and fault.cut.by in _CUTS:
        summary = f"The forward used {names}, but the gradient was cut."
        where, (place, ids) = fault.cut.where, _CUTS[fault.cut.by]
        place = place.format(op=fault.cut.op)
        why = "A parameter whose gradient was cut is not unused: " + (
            "find_unused_parameters=True would hide the error, and leave it untrained."
            if reduction.missing
            else "DDP was told not to wait for it, so nothing raises, and it is never trained."
        )
    elif fault.cause == "static-graph-changed":
        if reduction.new:
            change = "got a gradient, but got none in the first step"
        elif reduction.repeated:
            change = "got more gradients than in the first step"
        else:
            change = "got no gradient, but got one in the first step"
        summary = f"{names} {change}."
        why = "With static_graph=True, DDP learns in the first step which gradients to expect, for good."
        ids = ["dynamic-graph"]
    elif fault.cause == "unused-parameters":
        summary = f"{names} got no gradient, so DDP never finished averaging."
        why = f"{backward} ended while DDP was still waiting. " + (
            "The next forward, or a rank that waits for this one, is where it shows."
            if fault.severity == "error"
            else "The optimizer then stepped on this rank's own gradients. One more forward would raise."
        )
        if fault.cut and fault.cut.by == "frozen":
            why = f"requires_grad was turned off after wrapping, and DDP still expects those gradients. {why}"
        elif fault.cut:
            why = f"The loss does not depend on what the forward computed from these parameters. {why}"
        ids = _fixes_for_unused(trace, fault)
    elif reduction.written_off:
        summary = f"{names} got a gradient, although DDP had been told to expect none."
        why = (
            "With find_unused_parameters=True, only the last forward decides what is unused, and DDP marks "
            f"those ready at once. {backward} then reached them another way, and marked them again."
        )
        forwards = (call.forward for call in fault.backward.calls if call.through_ddp)
        several = sum(each.grad_enabled for each in forwards if each.module == reduction.module) > 1
        ids = ["one-forward", "backward-each"] if several else ["inside-forward"]
        ids = ["non-reentrant"] if _has_reentrant_checkpoint(rank) else ids
    else:
        summary = f"{names} got a gradient twice for one forward."
        why = f"DDP counts each parameter once, and backward{at(end.where)} reached these again."
        why += " Nothing raised, and the second part was never averaged." if fault.severity == "wrong" else ""
        ids = ["non-reentrant" if _has_reentrant_checkpoint(rank) else "one-backward"]
    tensor = TensorId(fault.parameters[0], "parameter", reduction.module)
    return finding(
        where,
        [name for each in (fault, *faults) for name in each.parameters],
        [quoted(trace, place, where), why, f"Seen on {named_ranks(ranks)}."],
        cause=fault.cause,
        severity=fault.severity,
        module=reduction.module,
        ranks=ranks,
        summary=summary,
        remedies=advise(*ids, wrap=rank.wrap_of(reduction.module)),
        focus=Focus(rank.rank, tensor, end=end.index),
    )


def _fixes_for_unused(trace: ParsedTrace, fault: Fault) -> list[str]:
    if fault.reduction.find_unused_parameters:
        return ["one-backward"]
    reductions = (each for rank in trace.ranks for _, each in rank.reductions(fault.reduction.module))
    delivered = {name for reduction in reductions for name in reduction.arrived}
    if not delivered.isdisjoint(fault.parameters):  # freezing them would stop a layer that does learn
        return ["find-unused"]
    if fault.cut and fault.cut.by == "frozen":
        return ["freeze-unused", "find-unused"]
    return ["use-output", "freeze-unused"] if fault.cut else ["find-unused", "freeze-unused"]


def _has_reentrant_checkpoint(rank: ParsedRank) -> bool:
    graphs = rank.events_of(Graph)
    return any(node.name == "CheckpointFunctionBackward" for graph in graphs for node in graph.nodes)
