"""The collectives picture: each rank's calls, paired as the backend pairs them, up to the first mismatch."""

from collections import deque

from msgspec import Struct

from ddpviz.diagnose.collectives import describe_call, stray_round
from ddpviz.trace import Finding, pairing
from ddpviz.trace.events import Waiting, Where
from ddpviz.trace.pairing import Round
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import capitalised, named_ranks, nonzero_counts
from ddpviz.views.scenes import MARKS, Absent, Narration, Scene, Tone, aligned

HEALTHY_COLUMNS = 6
BEFORE_FAULT = 3
AFTER_FAULT = 3

_PURPOSES = {"wrap": "the model", "buffers": "buffers", "buckets": "bucket order", "gradients": "gradients"}


class Cell(Struct, omit_defaults=True):
    """One rank's call in a round. An empty `op` means that the rank never came."""

    op: str
    detail: str
    tone: str
    place: str = ""
    code: str = ""
    waits: bool = False
    kind: int = 0  # equal for the calls of a round that match


class Column(Struct):
    at: int
    title: str
    tone: Tone
    cells: list[Cell | None]  # None for a rank outside the group


class Drawing(Struct):
    ranks: list[int]
    columns: list[Column]


def collective_scenes(trace: ParsedTrace, finding: Finding | None) -> list[Scene]:
    rounds = _in_order(trace)
    if not rounds:
        raise Absent("No rank was seen to make a collective call.")
    stray = stray_round(trace)
    strays = (at for at, each in enumerate(rounds) if stray and _place(each.first) == _place(stray.first))
    unmet = (at for at, each in enumerate(rounds) if trace.outcome != "ok" and _is_stuck(trace, each))
    fault = next(strays, next(unmet, None))
    if fault is not None:
        # Later calls matter too if a stray call happened to match another, or if an absent rank waits elsewhere.
        waits_elsewhere = any(rank.waiting for rank in trace.ranks if rank.rank in rounds[fault].absent)
        after = AFTER_FAULT if rounds[fault].is_met or waits_elsewhere else 0
        shown = range(max(0, fault - BEFORE_FAULT), min(len(rounds), fault + 1 + after))
    else:
        shown = range(len(rounds))
        shown = shown[:HEALTHY_COLUMNS] if trace.outcome == "ok" else shown[-HEALTHY_COLUMNS:]
    story = Narration(trace)
    blamed = finding.focus.rank if finding and finding.focus else None
    columns = [
        _column(trace, story, rounds[at], at + 1, blamed, at == fault and stray is not None) for at in shown
    ]
    if fault is not None and fault < shown[-1]:
        at = fault - shown.start
        text = f"It began at call {fault + 1}. {story.frames[at].sentence}"
        story.add("the cause", text, story.places[at], "bad")
    notes = nonzero_counts({"earlier call": shown.start, "later call": len(rounds) - shown.stop})
    if any(rounds[at].first.purpose == "gradients" for at in shown):
        notes.append("each bucket's own all-reduce (one box stands for a whole backward)")
    drawing = Drawing([rank.rank for rank in trace.ranks], columns)
    target = None if fault is None else len(story.frames) - 1
    return [story.scene("", drawing, _as_text(drawing), notes, target)]


def _place(call: Waiting) -> tuple[str, int]:
    return call.channel, call.number


def _waits_in(rank: ParsedRank, call: Waiting) -> bool:
    waiting = pairing.stuck_in(rank)
    return waiting is not None and (_place(waiting), waiting.op) == (_place(call), call.op)


def _waiting(trace: ParsedTrace, found: Round) -> list[int]:
    present = (rank for rank in trace.ranks if rank.rank in found.calls)
    return [rank.rank for rank in present if _waits_in(rank, found.calls[rank.rank])]


def _is_stuck(trace: ParsedTrace, found: Round) -> bool:
    return bool(_waiting(trace, found)) and not pairing.is_joining(found)


def _in_order(trace: ParsedTrace) -> list[Round]:
    """Merges the rounds of all groups into one list that keeps each rank's own order, where that is possible."""
    rounds = pairing.rounds(trace.ranks)
    round_of = {(rank, _place(call)): each for each in rounds for rank, call in each.calls.items()}
    queues: dict[int, deque[Round]] = {}
    for rank in trace.ranks:
        own = (round_of.get((rank.rank, _place(call))) for call in pairing.calls_of(rank))
        queues[rank.rank] = deque(filter(None, own))
        if rank.waiting and not rank.waiting.channel:
            queues[rank.rank].append(Round({rank.rank: rank.waiting}, []))
    ordered: dict[Round, None] = {}
    while heads := [queue[0] for queue in queues.values() if queue]:
        ordered[max(heads, key=lambda each: heads.count(each) == len(each.calls))] = None
        for queue in queues.values():
            while queue and queue[0] in ordered:
                queue.popleft()
    return list(ordered)


def _column(
    trace: ParsedTrace, story: Narration, found: Round, number: int, blamed: int | None, is_stray: bool
) -> Column:
    lead = blamed if blamed is not None and blamed in found.calls else min(found.calls)
    kinds: dict[object, list[int]] = {}
    for rank, call in sorted(found.calls.items(), key=lambda pair: (pair[0] != lead, pair[0])):
        sizes = [str(call.shapes.get(name)) for name in found.unequal_shapes[:1]]
        line = call.where if is_stray and found.is_met else None
        kinds.setdefault((pairing.identity(call), *sizes, line), []).append(rank)
    groups = [sorted(ranks) for ranks in kinds.values()]
    text, tone = _sentence(trace, found, groups, is_stray)
    at = story.add(f"call {number}", text, found.calls[lead].where, tone)
    cells: list[Cell | None] = []
    for each in trace.ranks:
        if each.rank in found.calls:
            kind = next(kind for kind, ranks in enumerate(groups) if each.rank in ranks)
            cells.append(_cell(trace, each, found, kind, tone))
        elif each.rank in found.absent:
            shade = "warn" if tone == "bad" else "idle"
            cells.append(Cell("", _elsewhere(each), shade, _line(_last_seen(each)), kind=-1))
        else:
            cells.append(None)
    return Column(at, f"call {number}", tone, cells)


def _cell(trace: ParsedTrace, rank: ParsedRank, found: Round, kind: int, tone: Tone) -> Cell:
    call = found.calls[rank.rank]
    detail = _PURPOSES.get(call.purpose, "your call")
    if call.peer is not None and call.purpose == "user":
        detail = describe_call(call).removeprefix(call.op).strip()
    for name in found.unequal_shapes[:1]:
        detail = f"{name} {call.shapes.get(name, 'is missing')}".removeprefix("the tensor ")
    op = "all-reduce" if call.purpose == "gradients" else call.op
    cell = Cell(op, detail, "plain" if call.purpose == "user" else "info", _line(call.where), kind=kind)
    if tone in ("bad", "warn"):
        cell.tone = tone if kind == 0 else "warn"
        cell.code, cell.waits = trace.code(call.where), _waits_in(rank, call)
    return cell


def _line(where: Where | None) -> str:
    return f"line {where.line}" if where else ""


def _last_seen(rank: ParsedRank) -> Where | None:
    if pairing.has_finished(rank) or rank.waiting:
        return rank.waiting.where if rank.waiting else None
    return rank.last_seen_at


def _elsewhere(rank: ParsedRank) -> str:
    """Why a rank never came to a round."""
    if pairing.has_finished(rank):
        return "has finished"
    if waiting := pairing.stuck_in(rank):
        return f"waits in {waiting.op}"
    return {"error": "has raised", "crash": "has crashed"}.get(rank.status, "is still in your code")


def _starts(ranks: list[int], call: Waiting, with_line: bool = True) -> str:
    what = describe_call(call)
    if call.purpose == "user":
        what = f"your {what.replace(call.op, f'`{call.op}`', 1)}"
    place = f" on line {call.where.line}" if call.where and with_line else ""
    return f"{named_ranks(ranks)} start{'s' * (len(ranks) == 1)} {what}{place}"


def _sentence(trace: ParsedTrace, found: Round, groups: list[list[int]], is_stray: bool) -> tuple[str, Tone]:
    first, waiting = found.calls[groups[0][0]], _waiting(trace, found)
    is_sent = first.op in (*pairing.SENDS, *pairing.RECEIVES)
    if pairing.is_joining(found) and not is_stray:
        joined = [rank for rank, call in sorted(found.calls.items()) if call.purpose == "join"]
        return f"From here on, `join()` answers DDP's collectives for {named_ranks(joined)}.", "info"
    if found.unequal_shapes:
        name = found.unequal_shapes[0]
        sizes = [
            f"{found.calls[ranks[0]].shapes.get(name, 'missing')} on {named_ranks(ranks)}" for ranks in groups
        ]
        told = capitalised(_starts(sorted(found.calls), first))
        text = f"{told}, but the shape of {name} is {', and '.join(sizes[:3])}."
        return text, "bad" if is_stray or waiting else "info"
    if len(groups) > 1:
        told = capitalised(", but ".join(_starts(ranks, found.calls[ranks[0]]) for ranks in groups[:2]))
        if found.has_unlike_calls:
            return f"{told}. The backend pairs calls by their order alone, and these do not match.", "bad"
        return f"{told}. The backend pairs them by their order, so one rank is now a call ahead.", "warn"
    if found.absent:
        doing = {_elsewhere(rank) for rank in trace.ranks if rank.rank in found.absent}
        who = "it" if len(found.absent) == 1 else "each"
        states = f"{who} {doing.pop()}" if len(doing) == 1 else "the lanes show where they are"
        comes = "never comes" if len(found.absent) == 1 else "never come"
        told = capitalised(_starts(groups[0], first))
        text = f"{told}. {capitalised(named_ranks(found.absent))} {comes}: {states}."
        return text, "bad" if is_stray or waiting else "info"
    if is_sent:
        told = ", and ".join(_starts([rank], call, False) for rank, call in sorted(found.calls.items()))
    else:
        told = _starts(groups[0], first, False)
    if waiting:
        return f"{capitalised(told)}, but it never ends on {named_ranks(waiting)}.", "bad"
    hidden = " It is hidden in the call to your model." if first.purpose in ("buffers", "buckets") else ""
    return f"{capitalised(told)}.{hidden}" + (" The calls match." if len(found.calls) > 1 else ""), "good"


def _as_text(drawing: Drawing) -> list[str]:
    table = []
    for column in drawing.columns:
        alike: dict[str, list[int]] = {}
        for rank, cell in zip(drawing.ranks, column.cells, strict=True):
            if cell:
                what = f"{cell.op} ({cell.detail})" if cell.op else f"never comes: {cell.detail}"
                told = ", ".join(filter(None, [what, cell.place, "waits" if cell.waits else ""]))
                alike.setdefault(told, []).append(rank)
        title = f"{MARKS.get(column.tone, ' ')} {column.title}"
        for at, (what, ranks) in enumerate(alike.items()):
            table.append(["" if at else title, named_ranks(ranks), what])
    return aligned(table)
