"""What the timeline draws, and the same as text. lanes.js and figure.py draw it too."""

from typing import Literal

from msgspec import Struct

from ddpviz.views.report import Report
from ddpviz.views.scenes import MARKS, Scene, aligned, wrapped

MAX_TEXT_FRAMES = 16

Flow = Literal["broadcast", "exchange"]  # from one rank to the rest, or among all
# intact: nothing wrote to it. harmless: a write did no harm. broken: its counter moved.
# wrong: backward used a changed value. open: no backward has used it.
Fate = Literal["intact", "harmless", "broken", "wrong", "open"]


class Cell(Struct, omit_defaults=True):
    """The tensor on one rank, after one step."""

    version: int | None = None
    value: str = ""  # one element of it
    bumped: bool = False
    changed: bool = False
    note: str = ""  # how the rank ended, which is shown in place of the fields above


class RankValues(Struct, omit_defaults=True):
    rank: int
    before: str
    after: str
    versions: tuple[int, int] | None = None
    changed: bool | None = None


class Panel(Struct, omit_defaults=True):
    """The first values of one tensor on each rank."""

    title: str
    headings: tuple[str, str]
    rows: list[RankValues]
    flow: Flow | None = None
    source: int | None = None


class LaneColumn(Struct, omit_defaults=True):
    """What the lanes show for one frame."""

    kind: str
    detail: str
    cells: list[Cell | None]  # None for a rank that did not take this step
    panels: list[Panel]
    flow: Flow | None = None
    source: int | None = None  # the rank that a broadcast comes from
    aside: bool = False  # something travels between the ranks, but it is not this tensor


class Bar(Struct, omit_defaults=True):
    """A saved tensor, from the frame that saved it to the frame that used it."""

    lane: int
    row: int
    start: int
    end: int
    version: int
    fate: Fate
    verdict: str
    hit: int | None = None  # the frame of the write that decided its fate


class Lanes(Struct):
    """The drawing of a timeline's scene. Such a scene follows one tensor, and is called a track."""

    columns: list[LaneColumn]  # one for each frame
    bars: list[Bar]
    element: int  # which element of the tensor the cells show


class Timeline(Report):
    tracks: list[Scene]  # the one to open on comes first
    folded: int  # the number of tensors that have no track
    notes: list[str]


def frames_that_fit(track: Scene, room: int) -> range:
    """Text and figures cannot step. They show the iteration that the track opens on, cut round its target."""
    lanes: Lanes = track.drawing
    target = track.start if track.target is None else track.target
    last = max([target, *(bar.end for bar in lanes.bars if bar.hit == target)])
    ends = (at + 1 for at, column in enumerate(lanes.columns) if at >= last and column.kind == "step")
    stop = next(ends, len(track.frames))
    first = min(max(track.start, stop - room), max(track.start, target - 2))
    return range(first, min(stop, first + room))


def timeline_as_text(timeline: Timeline) -> str:
    if not timeline.tracks:
        return "\n\n".join(map(wrapped, timeline.notes))
    track = timeline.tracks[0]
    lanes: Lanes = track.drawing
    shown = frames_that_fit(track, MAX_TEXT_FRAMES)
    lines = [f"Timeline of {track.label}"]
    if track.role:
        lines[0] += (
            f" ({track.role}). v3 is its version counter, then comes element {lanes.element} of its value."
        )
        lines.append("^ counter bumped   * value changed")
    table = [["", "", *(f"rank {rank}" for rank in timeline.ranks)]]
    for at in shown:
        frame, cells = track.frames[at], lanes.columns[at].cells
        table.append([f"{MARKS.get(frame.tone, ' ')} {at + 1:2}", frame.label, *map(_cell_as_text, cells)])
    heading, *rows = aligned(table)
    lines += ["", heading]
    for at, row in zip(shown, rows, strict=True):
        frame = track.frames[at]
        lines.append(row)
        if frame.excerpt and frame.code:
            file = "line " if frame.excerpt.title == "cell" else f"{frame.excerpt.title}:"
            lines.append(f"        {file}{frame.line}:  {frame.code}")
        lines.append(wrapped(frame.sentence, " " * 8))
    hidden = len(track.frames) - len(shown)
    if left_out := [f"{hidden} steps outside this stretch", *track.notes] if hidden else track.notes:
        lines.append(wrapped(f"Not shown: {'; '.join(left_out)}."))
    return "\n".join(lines)


def _cell_as_text(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    counter = "" if cell.version is None else f"v{cell.version}{'^' if cell.bumped else ' '}"
    return cell.note or f"{counter} {cell.value}{'*' if cell.changed else ' '}"
