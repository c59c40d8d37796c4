"""Explains writes that torch refuses, to a leaf or a special view, and parameters resized after wrapping."""

from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.trace import Finding, Focus
from ddpviz.trace.events import BackwardEnd, Refused, Resized
from ddpviz.trace.fixes import advise
from ddpviz.trace.messages import says
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import named_ranks

# What the tensor was, by the kind of torch's message. The first that fits counts.
_TENSORS = {
    "hook-view": "an output that a full backward hook has made a view",
    "leaf": "a leaf tensor that requires a gradient, or a view of one",
    "view": "a view whose history autograd cannot rewrite, such as one of `chunk`'s results",
}


def refused_write_findings(trace: ParsedTrace) -> list[Finding]:
    failed = trace.failed
    if failed is None or trace.outcome not in ("error", "crash"):
        return []
    return [found for found in (_refused(trace, failed), _resized(trace, failed)) if found]


def _refused(trace: ParsedTrace, failed: ParsedRank) -> Finding | None:
    event = failed.last(Refused)
    if event is None or event.error not in f"{failed.error} {failed.traceback}":
        return None
    kind = next(kind for kind in _TENSORS if says(event.error, kind))
    ranks = [rank.rank for rank in trace.ranks if rank.error == failed.error]
    layer = f" (module {event.layer})" if event.layer else ""
    lines = [
        quoted(trace, f"Torch refused {event.op}{layer}", event.where),
        f"It would do so without DDP too. Seen on {named_ranks(ranks)}.",
    ]
    return finding(
        event.where,
        [event.tensor.name] if event.tensor else [],
        lines,
        cause="user-inplace",
        severity="error",
        module=event.tensor.module if event.tensor else None,
        ranks=ranks,
        summary=f"An in-place write was made to {_TENSORS[kind]}.",
        remedies=advise("out-of-place", *(["write-without-grad"] if event.tensor else [])),
        focus=Focus(failed.rank, event.tensor, end=event.index),
    )


def _resized(trace: ParsedTrace, failed: ParsedRank) -> Finding | None:
    """A new shape fails only in the next backward, where the gradient fits neither its node nor its bucket."""
    last = failed.last(BackwardEnd)
    resized = [
        event
        for event in failed.events_of(Resized)
        if (wrap := failed.wrap_of(event.tensor.module)) and event.index > wrap.index
    ]
    if not (resized and last and last.error and last.error in f"{failed.error} {failed.traceback}"):
        return None
    if says(last.error, "inplace", "ready-twice", "second-backward"):
        return None
    event = resized[0]
    ranks = [rank.rank for rank in trace.ranks if rank.events_of(Resized)]
    lines = [
        quoted(trace, f"Its shape went from {event.before} to {event.after}", event.where),
        "DDP and autograd had already laid out its gradient for the old shape.",
        quoted(trace, "Backward then failed", last.where),
    ]
    return finding(
        event.where,
        [each.tensor.name for each in resized],
        lines,
        cause="hidden-write",
        severity="error",
        module=event.tensor.module,
        ranks=ranks,
        summary=f"{event.tensor.name} of {event.tensor.module} was given another shape after DDP had wrapped it.",
        remedies=advise("resize-first"),
        focus=Focus(failed.rank, event.tensor, end=last.index),
    )
