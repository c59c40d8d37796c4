"""The scene, which all six pictures are made of: a drawing, and the frames that step through it."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from ddpviz.trace import Finding, Trace
from ddpviz.trace.events import Harm, Where
from ddpviz.trace.parsed import ParsedRank, ParsedTrace

MAX_SCENES = 4
EXCERPT_LINES = 7
EXCERPT_WIDTH = 200
WIDTH = 100  # of the text form
MARKS = {"bad": "X", "warn": "!"}  # how the text form shows a tone
OLD_TRACE = (
    "This trace was saved by an earlier ddpviz, which did not record what this picture needs. Run it again."
)
OVERVIEW = "This is the whole picture. Next goes through it from the start, one step at a time."

Tone = Literal["good", "bad", "warn", "info"]


class Absent(Exception):
    """This run cannot give the picture. The message tells the reader why."""


class Excerpt(Struct, frozen=True):
    """A few lines of the user's source, from line number `first`."""

    title: str
    first: int
    lines: list[str]


class Frame(Struct, omit_defaults=True):
    """One stop of the player: a sentence, and the line of the user's code that it is about."""

    label: str
    sentence: str  # `backticks` mark code
    tone: Tone
    excerpt: Excerpt | None = None
    line: int | None = None

    @property
    def code(self) -> str:
        excerpt = self.excerpt
        return excerpt.lines[self.line - excerpt.first].strip() if excerpt and self.line else ""


class Saved(Struct, omit_defaults=True):
    """The tag that a drawing puts on a tensor that autograd has saved."""

    version: int
    hit: int | None = None  # the frame of the write that overwrote it
    fate: Harm | None = None


class Scene(Struct, omit_defaults=True):
    """What a picture shows of one tensor, model or backward."""

    label: str
    drawing: Any  # each picture has its own type, whose parts name the frame at which they appear
    frames: list[Frame]
    start: int  # the frame that "play" starts from
    target: int | None  # the frame that matters most
    target_name: str
    notes: list[str]  # what is left out
    text: str = ""  # the drawing in plain text; the timeline's is made only when it is printed
    role: str = ""  # of the tensor that a timeline follows
    shows_cause: bool = False
    summary: str = ""  # with no fault to open on, it opens on the whole drawing and this sentence


@dataclass
class Narration:
    """Collects a scene's frames."""

    trace: Trace
    frames: list[Frame] = field(default_factory=list)
    places: list[Where | None] = field(default_factory=list)

    def add(self, label: str, sentence: str, where: Where | None, tone: Tone = "info") -> int:
        """Returns the new frame's number."""
        self.frames.append(Frame(label, sentence, tone))
        self.places.append(where)
        return len(self.frames) - 1

    def scene(self, label: str, drawing: Any, text: list[str], notes: list[str], fault: int | None) -> Scene:
        """The scene opens on the frame `fault`. With no fault it opens on an overview, before the first frame."""
        scene = Scene(label, drawing, self.with_excerpts(), 0, fault, "the fault", notes, "\n".join(text))
        if fault is None:
            scene.target, scene.target_name, scene.summary = len(self.frames) - 1, "the end", OVERVIEW
        scene.shows_cause = fault is not None
        return scene

    def with_excerpts(self) -> list[Frame]:
        """Gives each frame its source. Frames share an excerpt where they can, so that only the marker moves."""
        by_line: dict[Where, Excerpt] = {}
        for at, (frame, place) in enumerate(zip(self.frames, self.places, strict=True)):
            if place is None or not self.trace.code(place):
                continue
            if place not in by_line:
                coming = [other.line for other in self.places[at:] if other and other.file == place.file]
                excerpt = _excerpt(self.trace.sources[place.file], place, coming)
                for offset in range(len(excerpt.lines)):
                    by_line[Where(place.file, excerpt.first + offset)] = excerpt
            frame.excerpt, frame.line = by_line[place], place.line
        return self.frames


def _excerpt(source: str, place: Where, coming: list[int]) -> Excerpt:
    """Cuts out the lines round `place`, so that they hold as many of the `coming` lines as fit."""
    lines = source.rstrip().split("\n")
    height, low, high = EXCERPT_LINES, place.line, place.line
    for line in coming:
        if max(high, line) - min(low, line) < height:
            low, high = min(low, line), max(high, line)
    first = max(1, min(low - (height - (high - low + 1)) // 2, len(lines) - height + 1))
    text = "\n".join(
        line.rstrip().expandtabs(4)[:EXCERPT_WIDTH] for line in lines[first - 1 : first - 1 + height]
    )
    return Excerpt(place.title, first, textwrap.dedent(text).split("\n"))


def place_of(where: Where | None, beside: Where | None) -> str:
    """Names a line. It names the file too, unless that is the file of `beside`."""
    if where is None:
        return ""
    if beside is None or where.file == beside.file:
        return f"line {where.line}"
    return f"line {where.line} of {'another cell' if where.title == 'cell' else where.title}"


def rank_at_fault(trace: ParsedTrace, finding: Finding | None) -> ParsedRank:
    return (
        trace.rank(finding.focus.rank if finding and finding.focus else trace.first_failed) or trace.ranks[0]
    )


def blamed_first(modules: list[str], finding: Finding | None) -> list[str]:
    """Chooses the models that get a scene. The one that the finding names comes first."""
    blamed = finding.module if finding else None
    return sorted(dict.fromkeys(modules), key=lambda module: module != blamed)[:MAX_SCENES]


def scene_as_text(scene: Scene, question: str) -> str:
    heading = f"{question} ({scene.label})" if scene.label else question
    sentences = [
        wrapped(frame.sentence, f"{MARKS.get(frame.tone, ' ')} {number:2}  ")
        for number, frame in enumerate(scene.frames, 1)
    ]
    left_out = wrapped(f"Not shown: {'; '.join(scene.notes)}.") if scene.notes else ""
    return "\n\n".join(filter(None, [heading, scene.text, "\n".join(sentences), left_out]))


def wrapped(text: str, lead: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
