"""Writes the sentence for each step of the timeline."""

from collections.abc import Iterable
from dataclasses import dataclass

from ddpviz.trace import events as ev
from ddpviz.trace.messages import is_inplace_error
from ddpviz.trace.parsed import ParsedTrace
from ddpviz.trace.phrases import (
    capitalised,
    ending_of,
    first_sentence,
    named_ranks,
    named_tensor,
    why_unaveraged,
)
from ddpviz.views.scenes import Tone
from ddpviz.views.timeline.lanes import Span, seriousness
from ddpviz.views.timeline.steps import Column, RankStep


@dataclass
class StepContext:
    """One column of the timeline, with all that its sentence and its panels need."""

    trace: ParsedTrace
    tensor: ev.TensorId | None
    columns: list[Column]
    at: int
    lead: int  # the rank whose step the sentence describes
    spans: dict[int, list[Span]]
    several_models: bool
    replaced: bool

    @property
    def column(self) -> Column:
        return self.columns[self.at]

    @property
    def step(self) -> RankStep:
        return self.column[self.lead]

    @property
    def name(self) -> str:
        return named_tensor(self.tensor) if self.tensor else "the tensor"

    def saver(self, span: Span) -> str:
        event = next(iter(self.columns[span.start].values())).event
        return self.forward(event) if isinstance(event, ev.Forward) else f"`{span.save.op}`"

    def forward(self, event: ev.Forward | ev.Sync) -> str:
        return f"forward {event.call}" + (f" of {event.module}" if self.several_models else "")

    def worst(self, spans: Iterable[tuple[int, Span]]) -> tuple[Span | None, list[int]]:
        """Returns the span with the most serious fate, and the ranks that have a span with that fate."""
        ranked = sorted(spans, key=lambda pair: (seriousness(pair[1]), pair[0] == self.lead, pair[1].start))
        if not ranked:
            return None, []
        span = ranked[-1][1]
        return span, sorted({rank for rank, other in ranked if other.fate == span.fate})

    def checked_here(self) -> list[tuple[int, Span]]:
        """Each save that the backward in this column reached, with its rank."""
        spans = ((rank, span) for rank, own in self.spans.items() for span in own)
        return [(rank, span) for rank, span in spans if span.end == self.at and span.fate != "open"]

    def on(self, ranks: list[int]) -> str:
        """Gives " on rank 1", or nothing if these are all the ranks in the column."""
        return "" if len(ranks) == len(self.column) else f" on {named_ranks(ranks)}"


def describe_step(context: StepContext) -> tuple[str, Tone]:
    kind = context.step.kind
    if kind == "gap":
        return "Older events are not kept, so the timeline skips ahead here.", "info"
    if kind == "end":
        return _ending(context.trace), "bad"
    if kind == "backward":
        text, tone = _backward(context)
    else:
        consequence, tone = _consequence(context)
        text = " ".join(filter(None, [_action(context), _effect(context), _saving(context), consequence]))
    if context.step.recomputed:
        text = f"during backward, {text}"
    if len(context.column) < len(context.trace.ranks):
        return f"Only on {named_ranks(sorted(context.column))}: {text}", tone
    return capitalised(text), tone


def _action(context: StepContext) -> str:
    step, alone = context.step, context.trace.world_size == 1
    times = f", {step.count} times" if step.count > 1 else ""
    into = "onto themselves, even with no other rank" if alone else "into every rank, rank 0 included"
    match event := step.event:
        case ev.Wrap() if not event.changes:
            return f"{event.module} is wrapped in DDP. No copy of its tensors was recorded."
        case ev.Wrap():
            roles = sorted({f"{change.tensor.role}s" for change in event.changes}, reverse=True)
            return f"DDP wraps {event.module} and copies rank 0's {' and '.join(roles)} {into}."
        case ev.Sync():
            return f"before {context.forward(event)}, DDP copies rank 0's buffers {into}."
        case ev.Forward():
            return _forward(context, event)
        case ev.Write(by="ddp"):
            return f"DDP copies rank 0's {context.name} {into}."
        case ev.Write():
            writer = {"batch-norm": "BatchNorm", "optimizer": "the optimizer"}.get(event.by, f"`{event.op}`")
            writer = f"your {event.op}" if event.op in ev.ASSIGNMENTS else writer
            return f"{writer} writes to {context.name} in place{times}."
        case ev.AllReduce():
            aside = " Buffers are not averaged." if context.tensor and context.tensor.role == "buffer" else ""
            result = "with one rank, they stay as they are" if alone else "every rank gets the same result"
            return f"during backward, DDP averages the gradients over the ranks: {result}.{aside}"
        case ev.Collective(source=None):
            return f"your code calls `{event.op}`{times}."
        case ev.Collective():
            return f"your code calls `{event.op}`{times}, sending from rank {event.source}."
        case ev.Step():
            own = "".join(
                f" The gradients of {found.module} are still each rank's own: {why_unaveraged(found)}."
                for found in event.unsynced[:1]
            )
            return f"{event.optimizer} updates the parameters in place.{own}"
    return ""


def _forward(context: StepContext, event: ev.Forward) -> str:
    manner = [
        {"ddp": "", "bypass": "through `.module`, past DDP", "plain": "without DDP"}[event.through],
        "" if event.training else "in eval mode",
        "" if event.grad_enabled else "under `no_grad`",
        "under `no_sync`" if event.no_sync else "",
    ]
    text = f"{context.forward(event)} runs {', '.join(filter(None, manner))}".rstrip()
    call = context.step.call
    if call and not call.sync and context.tensor and context.tensor.role == "buffer":
        if call.broadcast_off:
            return f"{text}, with buffer broadcast off."
        if call.previous_context:
            return f"{text}, with no broadcast first: DDP skips it after a forward under `{call.previous_context}`."
    return f"{text}."


def _effect(context: StepContext) -> str:
    """What the step did to the counter and to the value, which move independently."""
    step = context.step
    if not step.changes:
        replaced = f"With no in-place write seen, {context.name} has changed: a new tensor was probably assigned to it."
        return replaced if context.replaced else ""
    before, after = step.changes[0].version_before, step.changes[-1].version_after
    changed = sorted(rank for rank, other in context.column.items() if other.changed)
    where = context.on(changed) if changed else ""
    if step.kind in ("forward", "save"):
        counter = f"and its version goes to {after}" if step.bumped else "without moving its version counter"
        return f"BatchNorm updates {context.name} {counter}."
    subject = "Its version" if step.kind == "write" else f"The version of {context.name}"
    compared = all(change.changed is not None for change in step.changes)
    if step.bumped:
        same = ", although its value is the same" if compared else ""
        value = ", and its value changes" if changed else same
        if where:
            value = f" on every rank, although its value changes only{where}"
        return f"{subject} goes from {before} to {after}{value}."
    if changed:
        return f"{subject} stays at {after}, yet its value changes{where}."
    if step.kind == "step" and compared:
        return f"It leaves {context.name} as it was."
    return f"{subject} stays at {after}" + (", and its value is the same." if compared else ".")


def _saving(context: StepContext) -> str:
    step = context.step
    if not step.saves:
        return ""
    save = step.saves[0]
    if step.changes or context.replaced:
        return f"Autograd saves it for backward at version {save.version}."
    return f"`{save.op}` saves {context.name} for backward at version {save.version}."


def _consequence(context: StepContext) -> tuple[str, Tone]:
    """What a write means for the copies that backward is waiting to use."""
    event = context.step.event
    if isinstance(event, ev.Step) and event.unsynced:
        return "", "warn"
    span, ranks = context.worst(
        (rank, span)
        for rank, spans in context.spans.items()
        for span in spans
        if any(at == context.at for at, _ in span.writes) and span.start < context.at
    )
    if span is None:
        return "", "info"
    saver, decisive = context.saver(span), span.hit == context.at
    if span.fate == "broken":
        if decisive:
            return f"But {saver} saved version {span.save.version}, and backward still needs it.", "bad"
        return "", "info"
    if span.fate == "wrong":
        text = f"Backward will read the new value{context.on(ranks)}, not the one that {saver} saved."
        return (text, "warn") if decisive else ("", "info")
    if span.fate == "open":
        return f"No backward uses what {saver} saved." if context.step.bumped else "", "info"
    if context.step.bumped or (context.step.kind == "forward" and not decisive):
        return "", "info"
    return f"So what {saver} saved will still pass autograd's check.", "good" if decisive else "info"


def _backward(context: StepContext) -> tuple[str, Tone]:
    span, ranks = context.worst(context.checked_here())
    end = next((step.end for step in context.column.values() if step.end and step.end.error), None)
    if span and span.fate == "broken":
        return _refusal(context, span, ranks), "bad"
    if end and is_inplace_error(end.error):
        return "backward raises the in-place error, over some other saved tensor.", "bad"
    if end:
        return f"backward raises: “{first_sentence(end.error)}”", "bad"
    if span is None:
        finished = context.step.end is not None or context.at < len(context.columns) - 2
        return f"backward {'computes the gradients' if finished else 'starts'}.{_waits_for(context)}", "info"
    check = f"backward finds {context.name} at version {span.save.version}, as saved"
    conflict = span.conflict
    if conflict and span.fate == "wrong":
        if span.found != span.save.version:
            check = f"backward does not check the version of {context.name} here"
        error = conflict.gradient_error
        size = f"{error:.0%}" if error and error >= 0.01 else "slightly"
        result = f"the gradient of `{span.save.op}` is {size} off" if error else "the gradient may be wrong"
        reads = f"But{context.on(ranks)} it reads a changed value"
        return f"{check}, so nothing raises. {reads}: {result}.", "warn"
    if span.found != span.save.version:
        text = f"backward goes ahead: its check of {context.name}'s counter was switched off or got round."
        return text, "good"
    changed = conflict.changed if conflict else any(change.value_differs for _, change in span.writes)
    if changed and not span.save.read:
        return f"{check}. Its value has changed, but this backward never reads it: no harm is done.", "good"
    return f"{check}, and computes the gradients.{_waits_for(context)}", "good"


def _refusal(context: StepContext, span: Span, ranks: list[int]) -> str:
    text = (
        f"backward needs {context.name} as {context.saver(span)} saved it, at version {span.save.version}, "
        f"but it is at version {span.found}{context.on(ranks)}."
    )
    if span.conflict and span.conflict.fate == "unreached":
        return f"{text} Autograd would raise here, had it not stopped earlier."
    missed = "" if span.writes else " The recorder did not see the write."
    return f"{text} Autograd raises the error.{missed}"


def _waits_for(context: StepContext) -> str:
    reductions = context.step.end.reductions if context.step.end else []
    missing = [name for each in reductions if each.armed and not each.complete for name in each.missing]
    if not missing:
        return ""
    more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    return f" DDP is left waiting for the gradient of `{missing[0]}`{more}."


def _ending(trace: ParsedTrace) -> str:
    groups: dict[str, list[int]] = {}
    for rank in trace.ranks:
        groups.setdefault(ending_of(rank)[1], []).append(rank.rank)
    opening = "The run hangs. " if trace.outcome == "hang" else ""
    return opening + " ".join(f"{capitalised(named_ranks(ranks))} {fate}." for fate, ranks in groups.items())
