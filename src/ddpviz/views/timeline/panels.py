"""The values shown under the lanes: one tensor on each rank, before and after a step."""

from collections.abc import Callable
from dataclasses import dataclass

from ddpviz.trace import events as ev
from ddpviz.trace.phrases import named_tensor
from ddpviz.views.timeline.lanes import Observed, Span, seriousness
from ddpviz.views.timeline.model import Flow, Panel, RankValues
from ddpviz.views.timeline.sentences import StepContext
from ddpviz.views.timeline.steps import changes_of

SHOWN = 3
_MOVED = ("before", "after")


@dataclass
class _Pair:
    before: ev.Values
    after: ev.Values
    versions: tuple[int, int] | None = None
    changed: bool | None = None


def formatter(groups: list[ev.Values], most_digits: int) -> Callable[[float | None], str]:
    """Returns a function that writes a number, with the fewest digits that tell the groups apart."""
    distinct = set(map(tuple, groups))
    numbers = [float(value) for group in distinct for value in group if value is not None]
    whole, largest = all(map(float.is_integer, numbers)), max(map(abs, numbers), default=0)

    def written(value: float | None, digits: int) -> str:
        if value is None:
            return "n/a"  # NaN or infinite
        if abs(value) < 1e5 and (whole or value == 0 or largest >= 10 ** (1 - most_digits)):
            places = 0 if whole or abs(value) >= 1000 else digits
            return f"{round(value, places) + 0.0:.{places}f}"  # adding zero turns -0.00 into 0.00
        text = f"{value:.{min(digits - 1, most_digits - 2)}e}"
        return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")

    def tells_apart(digits: int) -> bool:
        return len({tuple(written(value, digits) for value in group) for group in distinct}) == len(distinct)

    fewest = 2 if largest >= 0.1 else 3 if largest >= 0.01 else 4
    digits = next(filter(tells_apart, range(fewest, most_digits)), most_digits)
    return lambda value: written(value, digits)


def flow_of(event: ev.Event) -> tuple[Flow | None, int | None]:
    match event:
        case ev.Wrap(changes=[_, *_]) | ev.Sync() | ev.Write(by="ddp"):
            return "broadcast", 0
        case ev.Collective(source=int(source)):
            return "broadcast", source
        case ev.Collective() | ev.AllReduce():
            return "exchange", None
    return None, None


def panels(context: StepContext, observed: dict[int, Observed]) -> list[Panel]:
    column, event = context.column, context.step.event
    if context.step.kind in ("gap", "end"):
        return []
    own = {rank: _pair(step.changes) for rank, step in column.items() if step.changes}
    found = [_panel(context.name, _MOVED, own, event)]
    if isinstance(event, ev.Wrap | ev.Sync):
        # Show a parameter and a buffer travelling, whichever of them the timeline follows.
        roles = {"parameter", "buffer"} - {context.tensor.role if context.tensor and own else ""}
        found += [_sample(context, role) for role in sorted(roles)]
    elif isinstance(event, ev.AllReduce | ev.Collective) and not own:
        tensor = getattr(event, "tensor", None)
        title = f"gradient of {named_tensor(tensor)}" if tensor else "the tensor sent"
        sent = {rank: step.event for rank, step in column.items()}
        pairs = {
            rank: _Pair(each.before, each.after, None, each.before != each.after)
            for rank, each in sent.items()
            if isinstance(each, ev.AllReduce | ev.Collective)
        }
        found.append(_panel(title, _MOVED, pairs, event))
    elif context.step.kind == "backward":
        # The worst span of each rank comes last, and so it is the one that stays.
        checked = sorted(context.checked_here(), key=lambda pair: (seriousness(pair[1]), pair[1].start))
        pairs = {rank: _checked(span) for rank, span in checked}
        found.append(_panel(context.name, ("as saved", "as backward finds it"), pairs))
    if not any(found):
        found = [
            _panel(context.name, ("", "now"), {rank: _Pair([], observed[rank].values) for rank in column})
        ]
    return [panel for panel in found if panel]


def _pair(changes: list[ev.Change]) -> _Pair:
    first, last = changes[0], changes[-1]
    unsure = any(change.changed is None for change in changes)
    changed = True if any(change.value_differs for change in changes) else None if unsure else False
    return _Pair(first.before, last.after, (first.version_before, last.version_after), changed)


def _checked(span: Span) -> _Pair:
    before, after = span.save.values, span.save.values
    if span.writes:  # the writes show the whole tensor, where the save may be of a view
        before, after = span.writes[0][1].before, span.writes[-1][1].after
    changed = before != after or bool(span.conflict and span.conflict.changed)
    return _Pair(
        before, after if span.writes or not changed else [], (span.save.version, span.found), changed
    )


def _sample(context: StepContext, role: str) -> Panel | None:
    """Shows the first tensor in this role whose value changed on some rank, or else simply the first."""
    changes = [
        (rank, change)
        for rank, step in context.column.items()
        for change in changes_of(step.event)
        if change.tensor.role == role
    ]
    if not changes:
        return None
    tensor = max((change for _, change in changes), key=lambda change: change.value_differs).tensor
    pairs = {rank: _pair([change]) for rank, change in changes if change.tensor == tensor}
    return _panel(f"{role} {named_tensor(tensor)}", _MOVED, pairs, context.step.event)


def _panel(
    title: str, headings: tuple[str, str], pairs: dict[int, _Pair], event: ev.Event | None = None
) -> Panel | None:
    lists = [values for pair in pairs.values() for values in (pair.before, pair.after)]
    if not any(lists):
        return None
    moved = [
        at
        for pair in pairs.values()
        for at, (before, after) in enumerate(zip(pair.before, pair.after, strict=False))
        if before != after
    ]
    skip = max(0, min(moved, default=0) - SHOWN + 1)  # far enough along to show a change
    write = formatter([values[skip : skip + SHOWN] for values in lists], 5)

    def written(values: ev.Values) -> str:
        numbers = " ".join(map(write, values[skip : skip + SHOWN]))
        return f"{'… ' if skip and values else ''}{numbers}{' …' if len(values) > skip + SHOWN else ''}"

    rows = [
        RankValues(rank, written(pair.before), written(pair.after), pair.versions, pair.changed)
        for rank, pair in sorted(pairs.items())
    ]
    return Panel(title, headings, rows, *(flow_of(event) if event else ()))
