"""Finds checkpointed blocks that computed other values in backward than in the forward."""

from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.trace import Finding, Focus
from ddpviz.trace.events import Recomputed, Step, Sync, TensorId, Where, Write
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import named_ranks


def checkpoint_findings(trace: ParsedTrace) -> list[Finding]:
    groups: dict[Where | None, list[tuple[ParsedRank, Recomputed]]] = {}
    for rank in trace.ranks:
        for event in rank.events_of(Recomputed):
            groups.setdefault(event.where, []).append((rank, event))
    # A block differs whenever a block inside it does, so only the innermost is reported.
    # A line can be on its own stack, as with a list comprehension, and does not hide itself then.
    outer = {
        line
        for where in filter(None, groups)
        for frame in where.stack[:-1]
        if (line := Where(frame.file, frame.line)) != where
    }
    innermost = [where for where in groups if where not in outer] or groups
    return [_describe(trace, groups[where]) for where in innermost]


def _describe(trace: ParsedTrace, group: list[tuple[ParsedRank, Recomputed]]) -> Finding:
    rank, event = max(group, key=lambda pair: pair[1].raised)
    ranks = sorted({rank.rank for rank, _ in group})
    why, tensor, ids = _why(trace, rank, event)
    lines = [
        quoted(trace, "The block was checkpointed", event.where),
        why,
        "Backward ran it again, and torch found other shapes, or another number of saved tensors."
        if event.raised
        else "Backward ran it again, got other values, and took the gradients from those. Nothing raised.",
        f"Seen on {named_ranks(ranks)}.",
    ]
    return finding(
        event.where,
        [tensor.name] if tensor else [],
        lines,
        cause="recomputation-differs",
        severity="error" if event.raised else "wrong",
        module=event.module,
        ranks=ranks,
        summary="A checkpointed block computed other values in backward than in the forward.",
        remedies=advise(*ids, wrap=rank.wrap_of(event.module)),
        focus=Focus(rank.rank, tensor, end=event.index),
    )


def _why(trace: ParsedTrace, rank: ParsedRank, event: Recomputed) -> tuple[str, TensorId | None, list[str]]:
    """Says what changed between the two runs of the block. Also returns the tensor, and the ids of the fixes."""
    span = event.forward - 1, event.index
    latest_first = reversed(rank.between(Write, *span))
    writes = [write for write in latest_first if write.by == "user" and write.change.tensor.is_lasting]
    if writes and writes[0].index >= event.began:
        tensor = writes[0].change.tensor
        why = quoted(trace, f"It changes {tensor.name} each time that it runs,", writes[0].where)
        return why, tensor, ["stateless-checkpoint", "no-checkpoint"]
    for step in rank.between(Step, *span):
        if event.module in step.modules:
            why = quoted(trace, f"{step.optimizer} changed its weights before backward,", step.where)
            return why, None, ["step-later"]
    if not event.keeps_random_state:
        return "It was told not to keep the random state.", None, ["keep-random-state", "no-checkpoint"]
    for write in writes:
        if write.change.tensor.module == event.module:
            why = quoted(trace, f"{write.change.tensor.name} was changed before backward,", write.where)
            return why, write.change.tensor, ["write-later"]
    statistics = {write.change.tensor for write in rank.events_of(Write) if write.by == "batch-norm"}
    for sync in rank.between(Sync, *span):
        for change in sync.changes:
            if change.changed and change.tensor not in statistics:
                why = f"DDP's buffer broadcast changed {change.tensor.name} before backward,"
                return quoted(trace, why, sync.where), change.tensor, ["sync-off"]
    why = "It keeps state, such as a counter or a cache, or something that it reads has changed."
    return why, None, ["stateless-checkpoint", "no-checkpoint"]
