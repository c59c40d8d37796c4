"""Explains, from the events, why the ranks' weights were measured to differ."""

from bisect import bisect
from collections import defaultdict
from typing import Any

from ddpviz.diagnose.collectives import stray_round
from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.diagnose.weights import Comparison, Divergence, may_average_by_hand, name_of, rate_text
from ddpviz.trace import Finding, Focus, Severity
from ddpviz.trace.events import Step, TensorId, Unsynced, Where, Wrap, Write
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import listed, named_ranks
from ddpviz.trace.weights import Parameter

# Why gradients were not averaged. Each sentence goes on to quote the forward.
# "incomplete" is not here, because the reducer has a finding of its own for that.
_REASONS = {
    "bypass": "The forward went around the DDP wrapper, so no all-reduce was prepared,",
    "replaced": "These parameters were replaced or converted after wrapping, so DDP has lost them. The forward was",
    "dropped": "Nothing kept the DDP wrapper, so it was deleted before it averaged anything. The forward was",
    "no_sync": "The last forward ran under no_sync(), so no all-reduce was prepared,",
    "second-backward": "A forward prepares one all-reduce, and an earlier backward had used it up. The forward was",
    "in-backward": "The step ran inside backward, before DDP had averaged anything. The forward was",
    "assigned": "DDP averages only what backward() puts in .grad, and none ran after the forward",
    "outside": "DDP averages only the parameters that it was given. The last forward was",
    "frozen-at-wrap": "These parameters were frozen when the model was wrapped, so DDP ignores them. The forward was",
}
_FIXES = {
    "bypass": "through-wrapper",
    "replaced": "wrap-last",
    "dropped": "keep-wrapper",
    "no_sync": "last-outside-no-sync",
    "second-backward": "forward-each",
    "in-backward": "step-after-backward",
    "assigned": "use-backward",
    "outside": "wrap-everything",
    "frozen-at-wrap": "freeze-after-wrap",
}


Unaveraged = list[tuple[int, Step, Unsynced]]  # on each rank, and at each step


def divergence_findings(
    trace: ParsedTrace, comparison: Comparison, reducer_findings: list[Finding], write_findings: list[Finding]
) -> list[Finding]:
    """Where one of the given findings explains a difference, the measurement is added to that finding."""
    if trace.world_size == 1:
        return []
    left, findings = list(comparison.diverged), []  # `left` holds the differences not yet explained

    def take(module: str | None, names: list[str] | None = None) -> list[Divergence]:
        own = [each for each in left if _is_of(each, module, names)]
        left[:] = [each for each in left if not _is_of(each, module, names)]
        return own

    for found in reducer_findings:
        if (diverged := take(found.module)) and found.severity == "wrong":
            found.explanation += f"\n{_measured(diverged)}"
    for found in write_findings:
        if diverged := [each for each in left if each.write == Where(found.file or "", found.line or 0)]:
            left[:] = [each for each in left if each not in diverged]
            found.explanation += f"\nThat write is also not the same on every rank. {_measured(diverged)}"
    for group in _unaveraged(trace):
        module, names = group[0][2].module, [name for _, _, found in group for name in found.parameters]
        take(module, names)
        if described := _describe_unaveraged(trace, comparison, group, names):
            findings.append(described)
    outside = [each for each in left if each.parameter.place != "wrapped"]
    for owner in dict.fromkeys(each.parameter.id.module for each in outside):
        own = [each for each in outside if each.parameter.id.module == owner]
        findings.append(_describe_outside(trace, own))
    is_explained = any(each.severity == "wrong" for each in findings) or len(left) < len(comparison.diverged)
    is_mismatched = bool(left) and stray_round(trace) is not None
    groups: dict[object, list[Divergence]] = defaultdict(list)
    for each in left:
        fix = _fix_for(each)
        # Once some weights differ, clipping all gradients by one norm spreads that to the rest.
        is_consequence = is_explained and fix == "same-update"
        is_consequence |= fix in ("same-steps", "same-update") and is_mismatched
        if each.parameter.place == "wrapped" and not (each.is_after_training or is_consequence):
            groups[each.parameter.id.module, each.write].append(each)
    return findings + [_describe_measured(trace, group) for group in groups.values()]


def _is_of(found: Divergence, module: str | None, names: list[str] | None) -> bool:
    is_wrapped = found.parameter.place == "wrapped"
    if names is None:
        return is_wrapped and found.parameter.id.module == module
    return found.name in names and (not is_wrapped or found.parameter.id.module == module)


def _unaveraged(trace: ParsedTrace) -> list[Unaveraged]:
    groups: dict[tuple[str, str], Unaveraged] = defaultdict(list)
    for rank in trace.ranks:
        for step in rank.steps or _updates_by_hand(rank):
            for found in step.unsynced:
                if found.reason in _REASONS:
                    groups[found.module, found.reason].append((rank.rank, step, found))
    return list(groups.values())


def _updates_by_hand(rank: ParsedRank) -> list[Step]:
    """Where there is no optimizer, the first write to weights with unaveraged gradients counts as a step."""
    reductions = {
        module: rank.reductions(module) for module in {each.module for _, each in rank.reductions()}
    }
    for write in rank.events_of(Write):
        tensor = write.change.tensor
        own = reductions.get(tensor.module or "", []) if tensor.role == "parameter" else []
        earlier = bisect(own, write.index, key=lambda pair: pair[0].end.index)
        if earlier and not (last := own[earlier - 1][1]).armed:
            calls = (call for call in rank.calls_to(last.module) if call.forward.index < write.index)
            contexts = [call.context for call in calls if call.forward.grad_enabled]
            reason: Any = "no_sync" if contexts[-1:] == ["no_sync"] else "bypass"
            found = Unsynced(last.module, last.arrived or [tensor.name], reason, last.forward)
            return [Step("Your own update", [], [], [found], index=write.index, where=write.where)]
    return []


def _describe_unaveraged(
    trace: ParsedTrace, comparison: Comparison, group: Unaveraged, names: list[str]
) -> Finding | None:
    rank, step, found = group[0]
    ranks = sorted({rank for rank, _, _ in group})

    def is_among(parameters: list[Parameter]) -> bool:
        return any(
            name_of(each) in names and (each.place != "wrapped" or each.id.module == found.module)
            for each in parameters
        )

    severity: Severity = "wrong"
    by_hand = any(may_average_by_hand(each) for each in trace.ranks)
    if diverged := [each for each in comparison.diverged if _is_of(each, found.module, names)]:
        result = f"Nothing raised. {_measured(diverged)}"
    elif by_hand or is_among(comparison.averaged_later + comparison.in_join + comparison.put_back):
        return None
    elif is_among(comparison.equal):
        severity = "note"
        result = "The weights stayed equal, as when all ranks get the same batches. With others they would diverge."
    else:
        result = f"Nothing raises. Seen on {named_ranks(ranks)}; the ranks' weights were not compared."
    is_partial = found.reason in ("frozen-at-wrap", "outside", "replaced")
    subject = listed(found.parameters) if is_partial else found.module
    lines = [
        quoted(trace, _REASONS[found.reason], found.forward),
        quoted(trace, f"{step.optimizer} then stepped on each rank's own gradients", step.where),
        result,
    ]
    return finding(
        found.forward or step.where,
        found.parameters if is_partial else [],
        lines,
        cause="unsynced-gradients",
        severity=severity,
        module=found.module,
        ranks=ranks,
        summary=f"The gradients of {subject} were not averaged over the ranks, and a step used them.",
        remedies=advise(_FIXES[found.reason]),
        focus=Focus(rank, TensorId(found.parameters[0], "parameter", found.module), end=step.index),
    )


def _describe_outside(trace: ParsedTrace, group: list[Divergence]) -> Finding:
    first, names = group[0], [each.name for each in group]
    rank = trace.rank(first.ranks[-1])
    assert rank
    history = next(each for each in rank.weights if each.number == first.reading.history)
    step = next((each for each in history.readings if each.after == "step"), first.reading)
    calls = reversed(rank.calls_to(first.parameter.id.module))
    used_at = next((call.forward.where for call in calls if call.forward.index < step.index), None)
    why = "They are in no DDP wrapper, and DDP averages only what it was given."
    lines = [
        quoted(trace, f"{why} They were used", used_at) if used_at else why,
        quoted(trace, f"{first.optimizer} stepped them on each rank's own gradients", step.where),
        f"Nothing raised. {_measured(group)}",
    ]
    return finding(
        step.where,
        names,
        lines,
        cause="unsynced-gradients",
        severity="wrong",
        module=first.parameter.id.module,
        ranks=list(first.readings),
        summary=f"The gradients of {listed(names)} were never averaged over the ranks, and a step used them.",
        remedies=advise("wrap-everything"),
        focus=Focus(rank.rank, first.parameter.id, end=step.index),
    )


def _fix_for(found: Divergence) -> str:
    """The id of the fix for what the ranks did differently at that moment."""
    readings = found.readings.values()
    if found.write or not found.optimizer or found.parameter.frozen:
        return "same-writes"
    if len({(each.steps, each.backwards) for each in readings}) > 1:
        return "same-steps"
    has_unlike_setting = found.unlike_input is not None and found.unlike_input.name != "gradient"
    has_unlike_rates = len({tuple(each.rates) for each in readings}) > 1
    return (
        "same-settings" if has_unlike_setting or (has_unlike_rates and not found.is_hidden) else "same-update"
    )


def _describe_measured(trace: ParsedTrace, group: list[Divergence]) -> Finding:
    first, fix = group[0], _fix_for(group[0])
    reading, module = first.reading, first.parameter.id.module
    stepper = first.optimizer or "your own update"
    where = first.write or next((each.where for each in first.readings.values() if each.where), None)
    if first.parameter.frozen and not first.write:
        where = next((wrap.where for wrap in trace.events_of(Wrap) if wrap.module == module), None)
        lines = [quoted(trace, "It is frozen, and no write to it was recorded since it was wrapped", where)]
    elif fix == "same-writes":
        lines = [quoted(trace, "It was written outside any optimizer, and not with the same values,", where)]
        if any(write.where == where and write.op.startswith("embedding") for write in trace.events_of(Write)):
            lines.append(
                "An Embedding with max_norm rescales the rows that it looks up, and each rank looks up others."
            )
            fix = "renorm-after-step"
    elif where:
        lines = [
            quoted(trace, f"{stepper} stepped" if first.is_hidden else f"It was changed by {stepper}", where)
        ]
    else:
        lines = ["It was changed after wrapping, by a write that was not recorded."]
        fix = "same-writes"
    if fix == "same-steps":
        counts = listed(
            f"{each.steps} steps for {each.backwards} backward passes on rank {rank}"
            for rank, each in first.readings.items()
        )
        lines.append(f"The ranks did not step for the same batches: by then there were {counts}.")
    elif (unlike := first.unlike_input) and unlike.name == "gradient" and fix == "same-update":
        lines.append(
            "The ranks gave it different gradients, so some code changed `.grad` or DDP did not average it."
        )
    elif unlike and unlike.values:
        told = listed(f"{value} on rank {rank}" for rank, value in unlike.values.items())
        lines.append(f"The {unlike.name} was {told}.")
    elif fix == "same-settings":
        rates = {rank: listed(map(rate_text, each.rates)) for rank, each in first.readings.items()}
        told = listed(f"{own} on rank {rank}" for rank, own in rates.items())
        lines.append(f"The learning rate was {told}.")
    elif fix == "same-update":
        lines.append(
            "The learning rates were equal, so the gradients or the optimizer's state or settings were not."
        )
    summary = f"{first.name} of {module} differs between the ranks, so they no longer train the same model."
    if first.is_hidden:
        summary = (
            f"The ranks give {first.name} of {module} different updates, so they do not train the same model."
        )
    return finding(
        where,
        [each.name for each in group],
        [_measured(group), *lines, "DDP keeps the ranks equal only by giving each the same update."],
        cause="ranks-diverge",
        severity="wrong",
        module=module,
        ranks=first.ranks,
        summary=summary,
        remedies=advise(fix),
        focus=Focus(first.ranks[-1], first.parameter.id, end=reading.index),
    )


def _measured(group: list[Divergence]) -> str:
    first = group[0]
    steps = max(each.steps for each in first.readings.values())
    if first.is_hidden and first.unlike_input:
        return (
            f"Measured: the {first.unlike_input.name} of {first.name} first differed between "
            f"{named_ranks(first.ranks)} at step {steps}. The steps were too small for its weights to show that yet."
        )
    if not steps:
        when = "before the first step"
    elif first.last_equal is not None and first.last_equal < steps - 1:
        when = f"between steps {first.last_equal} and {steps}"
    else:
        when = f"after step {steps}"
    others = f" In all, {len(group)} parameters differ." if group[1:] else ""
    return f"Measured: {first.name} first differed between {named_ranks(first.ranks)} {when}.{others}"
