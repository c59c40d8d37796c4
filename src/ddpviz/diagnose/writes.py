"""Explains faults in which something wrote to a tensor that backward needed."""

from collections import defaultdict
from dataclasses import dataclass, replace

from ddpviz.diagnose.broadcast_fixes import (
    fixes_for_broadcast,
    why_sync_batch_norm_failed,
    with_other_name_once,
)
from ddpviz.diagnose.edited_line import out_of_place
from ddpviz.diagnose.explanations import called_from, finding, quoted
from ddpviz.diagnose.waiting_saves import waiting_conflicts
from ddpviz.trace import Cause, Finding, Fix, Focus, Severity
from ddpviz.trace.events import (
    NUMPY_WRITE,
    OUTSIDE_WRITE,
    Conflict,
    Forward,
    Overwrite,
    Save,
    Sync,
    Where,
    Wrap,
)
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import at, listed, named_ranks, percent


@dataclass
class Overwritten:
    """A conflict, with the write that is to blame for it."""

    rank: ParsedRank
    conflict: Conflict
    write: Overwrite
    severity: Severity
    is_waiting: bool = False  # the save is not in the graph of the backward that raised

    @property
    def raised(self) -> bool:
        return self.conflict.fate == "raised"

    @property
    def place(self) -> object:
        """Each line that writes needs its own fix. One fix covers all of a model's broadcasts."""
        return self.cause, self.conflict.save.tensor.module if self.write.by == "ddp" else self.write.where

    @property
    def is_carried(self) -> bool:
        """Whether an optimizer wrote to a graph that the program kept for its next step."""
        conflict, write = self.conflict, self.write
        is_later = write.by == "optimizer" and conflict.step > conflict.save.step
        return is_later and self.called_between(write.index, conflict.index)

    @property
    def cause(self) -> Cause:
        if self.write.by == "ddp":
            return "buffer-broadcast"
        if self.write.by == "optimizer":
            return "optimizer-step"
        return "user-inplace" if self.write.bumped else "hidden-write"

    @property
    def sync(self) -> Sync | None:
        return next((sync for sync in self.rank.events_of(Sync) if sync.index == self.write.index), None)

    def called_between(self, after: int, before: int) -> bool:
        """Whether the model that made the save was called again between these two events."""
        forwards = self.rank.between(Forward, after, before)
        return any(forward.module == self.conflict.save.module for forward in forwards)


def write_findings(trace: ParsedTrace) -> list[Finding]:
    """A finding for each place that needs a fix. The one that torch raised for comes first."""
    groups: dict[object, list[Overwritten]] = defaultdict(list)
    for rank in sorted(trace.ranks, key=lambda rank: rank.rank != trace.first_failed):
        for overwritten in _overwritten_on(rank):
            groups[overwritten.place].append(overwritten)
    worst = sorted(filter(None, map(_most_serious, groups.values())), key=lambda group: not group[0].raised)
    findings = [_describe(trace, group) for group in worst]
    if findings and worst[0][0].raised:
        findings[0].explanation += _untried_models(worst[0][0], findings)
    return with_other_name_once(findings)


def _overwritten_on(rank: ParsedRank) -> list[Overwritten]:
    found = [each for conflict in rank.events_of(Conflict) for each in _blame(rank, conflict)]
    raised = [each for each in found if each.raised]
    if not raised:  # the other saves would pass for the cause of an error whose own write was missed
        return [each for each in found if each.severity != "error"]
    for conflict in waiting_conflicts(rank, raised[-1].conflict):
        found += [replace(each, is_waiting=True) for each in _blame(rank, conflict)]
    if carried := next((each for each in found if each.severity == "error" and each.is_carried), None):
        # Detaching the graph of the step before cures all that was overwritten in it.
        places = raised[0].place, carried.place
        return [
            each for each in found if each.place in places or each.conflict.save.index > carried.write.index
        ]
    return found


def _blame(rank: ParsedRank, conflict: Conflict) -> list[Overwritten]:
    severity: Severity
    if conflict.fate != "used":
        severity, writes = "error", [write for write in conflict.writes if write.bumped]
    elif conflict.changes_gradient:
        severity, writes = "wrong", [write for write in conflict.writes if write.changed][:1]
    else:
        severity, writes = "note", [write for write in conflict.writes if write.by == "ddp"]
    # Where two kinds of writer have bumped one save, the error stays until both are dealt with.
    by_cause: dict[Cause, Overwritten] = {}
    for overwritten in (Overwritten(rank, conflict, write, severity) for write in writes):
        by_cause.setdefault(overwritten.cause, overwritten)
    return list(by_cause.values())


def _most_serious(group: list[Overwritten]) -> list[Overwritten]:
    if errors := [each for each in group if each.severity == "error"]:
        return sorted(errors, key=lambda each: (not each.raised, each.is_waiting))
    return [each for each in group if each.severity == "wrong"] or group


def _untried_models(raised: Overwritten, findings: list[Finding]) -> str:
    """Names the models that may meet the broadcast in the part of the step that did not run."""
    rank = raised.rank
    tried = {each.module for each in findings if each.cause == "buffer-broadcast"}
    tried |= {module for step in rank.steps for module in step.modules}
    untried = [
        wrap.module
        for wrap in rank.events_of(Wrap)
        if wrap.syncs_buffers and wrap.module not in tried
        if any(change.tensor.role == "buffer" for change in wrap.changes)
    ]
    if raised.cause != "buffer-broadcast" or not untried:
        return ""
    return (
        f"\nThe rest of the step did not run. DDP also broadcasts the buffers of {listed(untried, 6)}: "
        "any model that is called again before its backward needs a fix too. For a program, "
        "`ddpviz compare` runs past the error to find them."
    )


def _describe(trace: ParsedTrace, group: list[Overwritten]) -> Finding:
    met = group[0]  # the one that backward came to first
    tensor = met.conflict.save.tensor
    same_tensor = [each for each in group if each.rank is met.rank and each.conflict.save.tensor == tensor]
    first = min(same_tensor, key=lambda each: (each.write.index, each.conflict.save.index))
    save, write = first.conflict.save, first.write
    tensors = list(dict.fromkeys(each.conflict.save.tensor.name for each in group))
    ranks = sorted({each.rank.rank for each in group})
    others = f" The same happened to {listed(tensors[1:], 2)}." if tensors[1:] else ""
    effect = f"bumping its version to {write.version}" if write.bumped else "with no change in its version"
    victim = f"{tensor.name} of {tensor.module}" if tensor.is_lasting else f"the {tensor.name}"
    wrap = first.rank.wrap_of(tensor.module)
    overwritten = f"Overwritten by {_writer(write, wrap.group[0] if wrap and wrap.group else 0)}, {effect}"
    forward = first.rank.forward_before(save.index, save.module, save.call)
    lines = [
        quoted(trace, f"Saved at version {save.version} by {_saver(save)}", save.where),
        *_calling_lines(trace, forward, save, write),
        f"{overwritten}." if write.op == OUTSIDE_WRITE else quoted(trace, f"{overwritten},", write.where),
        called_from(trace, write.where, forward.where) if forward and forward.where == write.where else "",
        _sharing(first),
        _later_writes(first),
        _other_layers(first, group),
        _consequence(met, first),
        why_sync_batch_norm_failed(wrap, save) if write.by == "ddp" and write.call is not None else "",
        _other_releases(group),
        f"Seen on {named_ranks(ranks)}.{others}{_which_model(first.rank, tensor.module)}",
    ]
    return finding(
        write.where,
        tensors,
        lines,
        cause=met.cause,
        severity=met.severity,
        module=tensor.module,
        ranks=ranks,
        summary=f"{_culprit(write)} overwrote {victim} between its save and backward.",
        remedies=_fixes(trace, first, group),
        focus=Focus(
            first.rank.rank, tensor, save.index, write.index, None if met.is_waiting else met.conflict.index
        ),
    )


def _which_model(rank: ParsedRank, module: str | None) -> str:
    wraps = {wrap.module: wrap.where for wrap in rank.events_of(Wrap)}
    where = wraps.pop(module or "", None)
    if where is None or not wraps:
        return ""
    # Where one helper wraps several models, the line that calls it tells them apart.
    shared = {(frame.file, frame.line) for other in wraps.values() if other for frame in other.stack}
    own = [Where(frame.file, frame.line) for frame in where.stack if (frame.file, frame.line) not in shared]
    return f" {module} is the model wrapped at {own[-1] if own else where}."


def _sharing(overwritten: Overwritten) -> str:
    saver, sync = overwritten.conflict.save.module, overwritten.sync
    if sync and saver not in (None, sync.module):
        return f"The save was in {saver} and the broadcast is {sync.module}'s: they share this buffer."
    return ""


def _later_writes(first: Overwritten) -> str:
    """A new tensor takes an activation's later writes with it. A buffer or a parameter stays where it is."""
    write, conflict = first.write, first.conflict
    if write.by != "user" or not conflict.save.tensor.is_lasting:
        return ""
    lines = dict.fromkeys(
        each.where for each in conflict.writes if each.by == "user" and each.where != write.where
    )
    return f"It is written again at {listed(lines)}." if lines else ""


def _other_layers(first: Overwritten, group: list[Overwritten]) -> str:
    """Layers such as `ReLU(inplace=True)` all write at the one line of the user's that calls their model."""
    layers = dict.fromkeys(each.write.layer for each in group if each.write.by == "user")
    others = [layer for layer in layers if layer and layer != first.write.layer]
    return (
        f"The same happens in {'modules' if others[1:] else 'module'} {listed(others, 8)}." if others else ""
    )


def _saver(save: Save) -> str:
    layer = f" (module {save.layer})" if save.layer else ""
    return f"{save.op}{layer}" + (f" in forward {save.call}" if save.call else "")


def _calling_lines(trace: ParsedTrace, forward: Forward | None, save: Save, write: Overwrite) -> list[str]:
    """Says which call made the save, because a save inside a module has the same line in every forward."""
    if forward is None:
        return []
    return [
        quoted(trace, "That forward was called", forward.where) if forward.where != save.where else "",
        called_from(trace, forward.where, write.where) if forward.where == write.where else "",
    ]


def _culprit(write: Overwrite) -> str:
    if write.by == "ddp":
        return "DDP's buffer broadcast" if write.call is not None else "DDP's constructor"
    if write.by == "batch-norm":
        return "BatchNorm's update of its statistics"
    if write.by == "optimizer":
        return f"{write.op}()"
    return f"An in-place {write.op}" if write.bumped else f"A write that autograd cannot see ({write.op})"


def _writer(write: Overwrite, source: int) -> str:
    if write.by == "ddp" and write.call is not None:
        return f"DDP's copy of rank {source}'s buffers before forward {write.call}"
    if write.op == NUMPY_WRITE:
        return "a NumPy array that shares its memory (the line shown made the array)"
    if write.op == OUTSIDE_WRITE:
        return "a NumPy array or the like that shares its memory (its line cannot be seen)"
    layer = f" (module {write.layer})" if write.layer else ""
    return (write.op if write.by == "user" else _culprit(write)) + layer


def _consequence(met: Overwritten, first: Overwritten) -> str:
    conflict = met.conflict
    backward = f"Backward{at(conflict.where)}"
    if conflict.fate == "unreached":
        return (
            "The run stopped at another error, before any backward came to this save. One that needs it will "
            f"fail too: it will find version {conflict.version} and expect {conflict.save.version}."
        ) + (" If none needs it, it takes no fix." if met.is_waiting else "")
    if met.severity == "error":
        later = f" in the later save by forward {conflict.save.call}" if conflict.save.call else ""
        which = later if conflict.save.call != first.conflict.save.call else ""
        numbers = f"it found version {conflict.version} and expected {conflict.save.version}"
        return f"{backward} stopped{which}: {numbers}."
    if met.severity == "note":
        if not conflict.save.read:
            return f"{backward} never reads this value, so the write did no harm."
        if not conflict.changed:
            return f"{backward} found the value unchanged, so the write did no harm."
        return f"{backward} found another value, which made no difference to the gradient."
    if conflict.save.checkpointed:
        return f"{backward} was given the new value: inside a checkpoint torch checks no version, so nothing raised."
    if conflict.gradient_error is None:
        return f"{backward} was given the new value, and nothing raised."
    damage = f"{conflict.save.op}'s own gradient was off by {percent(conflict.gradient_error)}"
    return f"{backward} used the new value, and nothing raised: {damage}."


def _other_releases(group: list[Overwritten]) -> str:
    met = group[0]
    if met.write.by != "ddp" or met.write.call is None:
        return ""
    if met.severity != "error":
        return "On torch up to 2.11 the broadcast bumps the version, and this backward fails."
    if any(each.conflict.changed and each.conflict.save.read for each in group):
        return "From torch 2.12 this runs, but backward reads rank 0's value: upgrading hides the fault."
    return "From torch 2.12 this runs, as the broadcast leaves versions alone."


def _fixes(trace: ParsedTrace, overwritten: Overwritten, group: list[Overwritten]) -> list[Fix]:
    conflict, save, write = overwritten.conflict, overwritten.conflict.save, overwritten.write
    attribute = save.tensor.name.rpartition(".")[2]
    match overwritten.cause:
        case "optimizer-step":
            return advise("fresh-graph") if overwritten.is_carried else advise("step-later", "forward-again")
        case "hidden-write" | "user-inplace" if write.by == "batch-norm":
            return advise("train-forwards-first")
        case "hidden-write" | "user-inplace" if save.tensor.role == "parameter":
            if write.op.startswith("embedding"):
                return advise("renorm-after-step", "clone-weight")
            # The write cannot be moved after backward if the layer makes it in every forward.
            in_forward = write.layer == save.layer and overwritten.called_between(save.index, write.index)
            return advise("clone-before-use" if in_forward else "write-later", buffer=attribute)
        case "hidden-write" if write.op == OUTSIDE_WRITE:
            return advise("own-memory", "write-later")
        case "hidden-write":
            return advise("write-a-copy", "write-later")
        case "user-inplace" if save.tensor.role == "buffer":
            return advise("clone-buffers", "write-later", buffer=attribute)
        case "user-inplace":
            conflicts = [each.conflict for each in group if each.rank is overwritten.rank]
            return out_of_place(trace, overwritten.rank, write, conflicts)
    if write.call is None:
        return advise("wrap-first")
    return fixes_for_broadcast(trace, overwritten.rank, conflict, overwritten.sync, overwritten.is_waiting)
