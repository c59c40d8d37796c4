"""A run's pictures together, and the choice of the one that it opens on."""

from collections.abc import Callable

from msgspec import Struct

from ddpviz.trace import Diagnosis, Finding, Trace
from ddpviz.trace.parsed import ParsedTrace, parse
from ddpviz.views.batch import batch_scenes
from ddpviz.views.collectives import collective_scenes
from ddpviz.views.graph.scene import graph_scenes
from ddpviz.views.reducer import reducer_scenes
from ddpviz.views.report import report_as_text
from ddpviz.views.scenes import Absent, Scene, scene_as_text, wrapped
from ddpviz.views.timeline.build import build_timeline
from ddpviz.views.timeline.model import Timeline, timeline_as_text
from ddpviz.views.view import View
from ddpviz.views.wrapper import wrapper_scenes

Draw = Callable[[ParsedTrace, Finding | None], list[Scene]]
PICTURES: dict[str, tuple[str, Draw | None]] = {
    "timeline": ("Who wrote to this tensor?", None),
    "graph": ("Why does backward care?", graph_scenes),
    "wrapper": ("What does a call to the DDP wrapper do?", wrapper_scenes),
    "reducer": ("Which gradients is DDP waiting for?", reducer_scenes),
    "collectives": ("Do the ranks make the same calls?", collective_scenes),
    "batch": ("Which batch does the layer see?", batch_scenes),
}
_FOR_CAUSE = {
    "optimizer-step": "graph",
    "user-inplace": "graph",
    "hidden-write": "graph",
    "unsynced-gradients": "wrapper",
    "ready-twice": "reducer",
    "unused-parameters": "reducer",
    "static-graph-changed": "reducer",
    "collective-mismatch": "collectives",
}


class Picture(Struct):
    name: str
    title: str
    question: str
    scenes: list[Scene]
    absent: str = ""  # why this run cannot give it


class Pictures(Struct):
    run: Timeline  # with the outcome and the findings
    pictures: list[Picture]
    fits: str
    opens: str
    from_start: bool


def picture(trace: Trace, diagnosis: Diagnosis, name: str | None = None, from_start: bool = False) -> View:
    pictures = build_pictures(trace, diagnosis, name, from_start)
    return View("pictures.js", pictures, _as_text(pictures), "Pictures of a run")


def timeline(trace: Trace, diagnosis: Diagnosis, tensor: str | None = None) -> View:
    """To put timelines in another view, pass what `build_timeline` returns to timeline.js's `drawTimeline`."""
    built = build_timeline(trace, diagnosis, tensor)
    return View("timeline.js", built, report_as_text(built, timeline_as_text(built)), "Timeline of a run")


def build_pictures(
    trace: Trace, diagnosis: Diagnosis, name: str | None = None, from_start: bool = False
) -> Pictures:
    """To put a run's pictures in another view, pass this to pictures.js's `drawPictures`."""
    if name is not None and name not in list(PICTURES):
        raise ValueError(f"There is no picture {name!r}. Choose from {', '.join(map(repr, PICTURES))}.")
    trace = parse(trace)
    finding = diagnosis.findings[0] if diagnosis.findings else None
    pictures = [_build(each, trace, finding) for each in PICTURES]
    fits = _fitting(trace, finding, pictures)
    return Pictures(build_timeline(trace, diagnosis), pictures, fits, name or fits, bool(from_start))


def _build(name: str, trace: ParsedTrace, finding: Finding | None) -> Picture:
    question, draw = PICTURES[name]
    result = Picture(name, name.capitalize(), question, [])
    try:
        if draw and not (trace.recorded and trace.ranks):
            raise Absent("This run was not recorded (`record=False`).")
        result.scenes = draw(trace, finding) if draw else []
    except Absent as reason:
        result.absent = str(reason)
    return result


def _fitting(trace: ParsedTrace, finding: Finding | None, pictures: list[Picture]) -> str:
    """Chooses the picture for the finding's cause if it shows that cause, and otherwise the timeline."""
    scenes = {each.name: each.scenes[0] for each in pictures if each.scenes}
    best = _FOR_CAUSE.get(finding.cause, "") if finding and finding.severity != "note" else ""
    best = best if best in scenes and scenes[best].shows_cause else "timeline"
    is_waiting = any(rank.waiting for rank in trace.ranks)
    is_stuck = trace.outcome == "hang" or (trace.outcome == "interrupted" and is_waiting)
    return "collectives" if is_stuck and best != "reducer" and "collectives" in scenes else best


def _as_text(state: Pictures) -> str:
    shown = next(each for each in state.pictures if each.name == state.opens)
    if shown.name == "timeline":
        text = timeline_as_text(state.run)
    elif shown.absent:
        text = wrapped(f"{shown.question} {shown.absent}")
    else:
        text = scene_as_text(shown.scenes[0], shown.question)
    others = ", ".join(f'"{each.name}"' for each in state.pictures if each is not shown and not each.absent)
    hint = wrapped(f"run.picture(name) also draws {others}.") if others else ""
    return report_as_text(state.run, text, hint)
