"""Chooses, among the fixes for DDP's buffer broadcast, those that are safe in the step that was recorded."""

from msgspec.structs import replace

from ddpviz.trace import Finding, Fix
from ddpviz.trace.events import BackwardEnd, Conflict, Forward, Graph, Release, Returned, Save, Sync, Wrap
from ddpviz.trace.fixes import OLD_FLAG, advise, other_name_for
from ddpviz.trace.frameworks import framework_of
from ddpviz.trace.parsed import ParsedRank, ParsedTrace

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def fixes_for_broadcast(
    trace: ParsedTrace, rank: ParsedRank, conflict: Conflict, sync: Sync | None, is_waiting: bool
) -> list[Fix]:
    """`is_waiting`: the save's own backward had not begun, so it is not known which forwards that covers."""
    save = conflict.save
    module = sync.module if sync else save.tensor.module
    wrap = rank.wrap_of(module)
    if (
        wrap and trace.buffer_sync == "bump"
    ):  # no release that bumps has the new flag, whichever one recorded it
        wrap = replace(wrap, sync_flag=OLD_FLAG)

    def offer(*ids: str) -> list[Fix]:
        return advise(
            *ids,
            wrap=wrap,
            buffer=save.tensor.name.rpartition(".")[2],
            unequal=_buffers_left_unequal(trace, wrap, save),
        )

    is_shared = sync is not None and save.module not in (None, module)  # by two wrappers
    if is_shared or (wrap and framework_of(wrap.made_through).calls_wrapper):
        return offer("sync-off")
    span = save.index, conflict.index
    later = [each for each in rank.between(Forward, *span) if (each.module, each.through) == (module, "ddp")]
    recording = [
        forward for forward in later if forward.grad_enabled and not _was_dropped(rank, forward, span)
    ]
    has_backward_between = any(
        reduction.module == module for end in rank.between(BackwardEnd, *span) for reduction in end.reductions
    )
    ids = ["sync-off"]
    if later and not recording:
        # no_sync() around the only forward that records gradients would leave none to start the averaging.
        return offer(*ids, "module-without-grad", *_clone(conflict, wrap))
    if is_waiting:
        (apart,) = offer("backward-each")
        condition = "Needed if each forward has a backward of its own, as DDP would average only one: "
        return [*offer(*ids, *_clone(conflict, wrap)), replace(apart, advice=condition + apart.advice)]
    if recording and not has_backward_between and not _reaches(rank, conflict, recording[-1]):
        # A later backward of that forward's own would find DDP's one all-reduce used up.
        condition = f"Only if forward {recording[-1].call} gets no backward of its own: "
        return offer("backward-each") + [
            replace(each, advice=condition + each.advice) for each in offer(*ids)
        ]
    unreached = [set(each.unreached) for each in rank.between(Returned, *span) if each.module == module]
    if wrap and wrap.find_unused_parameters and any(not unreached[-1] <= earlier for earlier in unreached):
        # Only the last forward decides what is unused, so any other fix would lead to "ready twice".
        return offer("one-forward")
    ends_in_dropped_graph = any(each.grad_enabled for each in later[-1:]) and later[-1:] != recording[-1:]
    if recording and not (has_backward_between or ends_in_dropped_graph or (wrap and wrap.static_graph)):
        ids.append("no-sync")
    ids += _clone(conflict, wrap) or ([] if has_backward_between else ["one-call"])
    return offer(*ids)


def _clone(conflict: Conflict, wrap: Wrap | None) -> list[str]:
    """Cloning the buffer is offered only in a layer whose forward the user wrote."""
    save = conflict.save
    is_library = save.op.endswith("_norm") or (wrap is not None and save.tensor.name in wrap.library_buffers)
    return [] if is_library else ["clone-buffers"]


def _buffers_left_unequal(trace: ParsedTrace, wrap: Wrap | None, save: Save) -> list[str]:
    """The old flag also skips the copy at wrapping, on which a random constant or a checkpoint may depend."""
    if wrap is None or (wrap.sync_flag != OLD_FLAG and framework_of(wrap.made_through).takes_any_flag):
        return []
    wraps = (each for each in trace.events_of(Wrap) if each.module == wrap.module)
    copied = (change.tensor for each in wraps for change in each.changes if change.changed)
    unread = () if save.read and save.tensor.name.endswith(_STATISTICS) else _STATISTICS
    return list(
        dict.fromkeys(
            each.name for each in copied if each.role == "buffer" and not each.name.endswith(unread)
        )
    )


def _was_dropped(rank: ParsedRank, forward: Forward, span: tuple[int, int]) -> bool:
    """Whether the forward's graph was freed without a backward, as when its output is detached."""
    key = forward.module, forward.call
    saves = {save.index for save in rank.between(Save, *span) if (save.module, save.call) == key}
    released = {index for release in rank.between(Release, *span) for index in release.saves}
    return bool(saves) and saves <= released


def _reaches(rank: ParsedRank, conflict: Conflict, forward: Forward) -> bool:
    """Whether the backward at fault goes through this forward. True where that was not recorded."""
    graph = next((graph for graph in rank.events_of(Graph) if graph.index > conflict.index), None)
    if graph is None or graph.where != conflict.where:
        return True
    return any((node.module, node.call) == (forward.module, forward.call) for node in graph.nodes)


def why_sync_batch_norm_failed(wrap: Wrap | None, save: Save) -> str:
    """SyncBatchNorm is known as a cure, so whoever has it and still meets the overwrite is told why."""
    if wrap is None or not wrap.sync_batch_norms:
        return ""
    layer, _, buffer = save.tensor.name.rpartition(".")
    if layer not in wrap.sync_batch_norms:
        if buffer in _STATISTICS:
            return f"SyncBatchNorm did not help, because module {layer} is not one of the model's SyncBatchNorm layers."
        return f"SyncBatchNorm did not help, because it only stops the saving of its own statistics, not of {buffer}."
    when = "in eval mode" if save.read else "with only one rank in its process group"
    return (
        f"SyncBatchNorm did not help, because {when} it runs as plain BatchNorm, which saves its statistics."
    )


def with_other_name_once(findings: list[Finding]) -> list[Finding]:
    """Only the first finding that offers the flag says what other releases call it."""
    offering = [finding for finding in findings if any(fix.id == "sync-off" for fix in finding.remedies)]
    for finding in offering[1:]:
        finding.remedies = [
            replace(fix, advice=fix.advice.removesuffix(other_name_for(fix.advice)).rstrip())
            for fix in finding.remedies
        ]
    return findings
