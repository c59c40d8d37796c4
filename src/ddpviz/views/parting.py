"""Where do they part? The ranks and one device, side by side at each stage of a step."""

from typing import NamedTuple

from msgspec import Struct

from ddpviz.trace import Diagnosis, Finding, Trace
from ddpviz.trace.events import Where
from ddpviz.trace.parsed import parse
from ddpviz.trace.phrases import counted, listed, relative_distance
from ddpviz.views.report import Report, build_report, report_as_text
from ddpviz.views.scenes import MARKS, Narration, Scene, Tone, aligned, wrapped
from ddpviz.views.view import View

QUESTION = "Where do they part?"
_TITLES = ("examples", "outputs", "loss", "gradients", "after the average")


class Gap(Struct):
    distance: float
    differs: bool


class Arrow(Struct):
    """A gradient beside one device's."""

    length: float
    angle: float


class Stages(Struct):
    """What was measured in one step."""

    step: int
    gaps: list[Gap | None]  # for each stage; None where it could not be compared
    places: list[Where | None]
    parted: int | None  # the stage of the cause
    cause: str
    is_fault: bool  # False for BatchNorm
    rows: list[int]  # of the model's input, on each rank
    whole: int  # and on one device
    losses: list[float]  # each rank's, and then one device's
    own: list[Arrow]
    received: Arrow
    effect: str  # the direction and the length, in words


class Answer(NamedTuple):
    tone: Tone
    headline: str
    reason: str
    failure: str
    findings: list[Finding]
    notes: list[str]


class Column(Struct):
    title: str
    gap: str
    tone: str


class Drawing(Struct):
    columns: list[Column]
    rows: list[int]
    whole: int
    losses: list[str]
    own: list[Arrow]
    received: Arrow


class Parting(Struct):
    report: Report
    reason: str
    notes: list[str]
    question: str
    scenes: list[Scene]
    from_start: bool


def picture(trace: Trace, answer: Answer, stages: Stages | None, from_start: bool) -> View:
    report = build_report(parse(trace), Diagnosis(answer.findings, [], True))
    report.tone, report.headline, report.outputs = answer.tone, answer.headline, []
    report.error, report.traceback, report.ranks = answer.failure, "", []
    scenes = [_scene(trace, stages)] if stages else []
    drawn = [f"{QUESTION} ({scene.label})\n\n{scene.text}" for scene in scenes]
    text = report_as_text(report, wrapped(answer.reason), *drawn)
    text = "\n\n".join([text, *map(wrapped, answer.notes)])
    state = Parting(report, answer.reason, answer.notes, QUESTION, scenes, from_start)
    return View("parting.js", state, text, "The same as one device?")


def _scene(trace: Trace, stages: Stages) -> Scene:
    story, columns = Narration(trace), []
    for at, (title, gap) in enumerate(zip(_TITLES, stages.gaps, strict=True)):
        tone: Tone = "good" if gap and not gap.differs else "info"
        if at == stages.parted:
            tone = "bad" if stages.is_fault else "warn"
        elif stages.parted is not None and at == len(_TITLES) - 1:
            tone = "warn"
        away = (
            "not compared"
            if gap is None
            else f"{relative_distance(gap.distance)} off"
            if gap.differs
            else "same"
        )
        columns.append(Column(title, away, "idle" if tone == "info" else tone))
        cause = f" {stages.cause}" * (at == stages.parted)
        story.add(title, _sentence(stages, at, gap) + cause, stages.places[at], tone)
    losses = [f"{loss:.5g}" for loss in stages.losses]
    drawing = Drawing(columns, stages.rows, stages.whole, losses, stages.own, stages.received)
    scene = story.scene(f"optimizer step {stages.step}", drawing, _as_text(drawing), [], stages.parted)
    if stages.parted is not None:
        scene.target_name = "where they part"
    return scene


def _sentence(stages: Stages, at: int, gap: Gap | None) -> str:
    if gap is None:
        return f"The {_TITLES[at]} of the two runs could not be matched."
    verdict = f"{relative_distance(gap.distance)} from one device's" if gap.differs else "one device's"
    if stages.parted is None and gap.differs:
        verdict += ", which is made up for later"
    if at == 0:
        shares = f"The ranks' inputs have {listed(stages.rows, 7)} rows, and one device's has {stages.whole}."
        return f"{shares} Together, their values are {verdict}."
    if at == 1:
        return f"With the same weights, the ranks' outputs are {verdict}."
    if at == 2:
        *losses, right = (f"{loss:.5g}" for loss in stages.losses)
        return f"The ranks' losses are {listed(losses, 7)}. Their mean is {verdict}, {right}."
    if at == 3:
        return f"Each rank's backward computes a gradient of its own. Their mean is {verdict}."
    return f"The optimizer gets a gradient that is {verdict}" + (
        f": {stages.effect}" if stages.effect else "."
    )


def _as_text(drawing: Drawing) -> list[str]:
    rows = [" + ".join(map(str, drawing.rows)), str(drawing.whole)] if drawing.rows else ["", ""]
    lengths = " ".join(f"{arrow.length:.2f}" for arrow in drawing.own)
    ranks = [rows[0], rows[0], "  ".join(drawing.losses[:-1]), lengths, f"{drawing.received.length:.2f}"]
    one = [rows[1], rows[1], "".join(drawing.losses[-1:]), "1.00" * bool(lengths), "1.00"]
    gaps = [f"{MARKS.get(each.tone, '')} {each.gap}".strip() for each in drawing.columns]
    size = max(len(drawing.rows), len(drawing.losses) - 1, len(drawing.own))
    table = [
        ["", *_TITLES],
        [counted(size, "rank") if size else "ranks", *ranks],
        ["", *gaps],
        ["one device", *one],
    ]
    return [*aligned(table), "The first two columns count rows. The last two give a gradient's length."]
