"""`ddpviz.which_batch`: the measurements, as a scene for each way, skew and batch size."""

import inspect
from functools import cache
from itertools import product

from msgspec.structs import replace

from ddpviz.api.run import run
from ddpviz.course.widgets import WEB
from ddpviz.course.widgets.which_batch import measure
from ddpviz.course.widgets.which_batch.measure import SIZES, SKEWS, Measured, Results
from ddpviz.trace import Trace
from ddpviz.trace.events import Where
from ddpviz.views.batch import Batches, Distance, Drawing, Line, Point, Ring, Strip, as_text
from ddpviz.views.scenes import Narration, Scene
from ddpviz.views.view import View

# Each way's name, and what its layer does.
WAYS = {
    "one-device": (
        "One device",
        "On one device, BatchNorm takes one mean over the whole batch of each forward.",
    ),
    "ddp": ("DDP", "Under DDP, each rank's BatchNorm sees only that rank's samples."),
    "broadcast-off": (
        "Broadcast off",
        "With the buffer broadcast off, each rank's BatchNorm still sees only its own samples.",
    ),
    "sync-batch-norm": (
        "SyncBatchNorm",
        "SyncBatchNorm takes one mean over the samples of both ranks, as one device does.",
    ),
    "concatenation": (
        "Concatenation",
        "With one forward for both inputs, BatchNorm mixes the two inputs on each rank.",
    ),
    "group-norm": (
        "GroupNorm",
        "GroupNorm normalises each sample by itself, so it has no batch and no running mean.",
    ),
}


def which_batch(way: str = "ddp", skew: float = 2, batch_size: int = 8) -> View:
    """What a normalisation layer averages over, and what that does to the gradients and the running mean.

    It measures every choice on two CPU ranks, which takes some seconds, and then needs no kernel.
    The arguments are what it opens on. `way` is "one-device", "ddp", "broadcast-off", "sync-batch-norm",
    "concatenation" or "group-norm". `skew`, the distance between the ranks' data in standard deviations, is
    0, 0.5, 1, 2 or 4. `batch_size`, for one rank, is 2, 4, 8, 16 or 32.
    """
    for name, value, choices in (
        ("way", way, WAYS),
        ("skew", skew, SKEWS),
        ("batch_size", batch_size, SIZES),
    ):
        if value not in tuple(choices):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    trace, ranks = measured()
    scenes = {key: _scene(trace, ranks, *key) for key in product(WAYS, SKEWS, SIZES)}
    state = {
        "setup": f"Measured on {trace.setup.partition('. ')[0]}. SyncBatchNorm's GPU kernels are emulated.",
        "ways": {key: name for key, (name, _) in WAYS.items()},
        "skews": SKEWS,
        "sizes": SIZES,
        "choice": {"way": way, "skew": SKEWS.index(skew), "size": SIZES.index(batch_size)},
        "scenes": {key: [[scenes[key, each, size] for size in SIZES] for each in SKEWS] for key in WAYS},
    }
    shown = scenes[way, skew, batch_size]
    heading = (
        f"Which batch? {WAYS[way][0]}, skew {skew:g}, {batch_size} samples on each rank.\n{state['setup']}"
    )
    return View(
        WEB / "which_batch.js",
        state,
        f"{heading}\n\n{shown.text}\n\n{shown.summary}",
        "Which batch?",
    )


@cache
def measured() -> tuple[Trace, list[Results]]:
    """What ran, and each rank's results."""
    finished = run(measure.measure, world_size=measure.WORLD_SIZE, device="cpu", record=False)
    ways = {"one-device": measure.one_device, **measure.WITH_DDP}
    bodies = {WAYS[name][0]: "".join(inspect.getsourcelines(way)[0][1:-1]) for name, way in ways.items()}
    return replace(finished.trace, sources=bodies), finished.results


def _scene(trace: Trace, results: list[Results], way: str, skew: float, size: int) -> Scene:
    device = results[0]["one-device", skew, size]
    ranks = [device] if way == "one-device" else [each[way, skew, size] for each in results]
    story, (name, meaning), calls = Narration(trace), WAYS[way], ranks[0].steps[0]
    set_up, first, last = (Where(name, line) for line in (1, calls[0].line, calls[-1].line))
    apart = (
        f"Rank 1's data lies {skew:g} to the right of rank 0's"
        if skew
        else "Both ranks draw from the same data"
    )
    apart = f"The batch has two halves, {skew:g} apart" if way == "one-device" else apart
    story.add(
        "the samples",
        f"Each dot is a sample. {apart}, and the second input lies to the right of the first.",
        set_up,
    )
    story.add("the means", meaning, first)
    worst = max(ranks[0].distances.values())
    if way == "one-device":
        verdict = "Its gradients are the ones that the other ways are measured against."
    else:
        same = "those of the same model on one device" if way == "group-norm" else "one device's"
        verdict = (
            f"The gradients are up to {round(worst, 2):.0%} away from {same}."
            if worst > 1e-9
            else f"The gradients equal {same}."
        )
    story.add("the gradients", verdict, last, "warn" if worst > 1e-9 else "good")
    lines = _running_means(story, ranks, first)
    if lines and way == "one-device":
        lines[0].rank = None
    elif lines:
        lines.append(Line(None, _points(device, 3, 1)))
    batches = _batches(ranks, size, alone=way == "group-norm")
    spread = [
        value
        for forward in results[0]["one-device", max(SKEWS), max(SIZES)].steps[0]
        for value in forward.samples
    ]
    distances = [Distance(weight, round(each, 2)) for weight, each in ranks[0].distances.items()]
    rows = ["half 1", "half 2"] if way == "one-device" else []
    drawing = Drawing([0, 1], [batches], lines, (min(spread), max(spread)), rows, distances, distances_at=2)
    summary = f"{meaning} {verdict}{_fate_of_running_means(lines)}"
    return replace(story.scene("", drawing, as_text(drawing), [], None), summary=summary)


def _fate_of_running_means(lines: list[Line]) -> str:
    own = [line.points for line in lines if line.rank is not None]
    if any(point.overwritten for points in own for point in points):
        return " The broadcast keeps only rank 0's running mean."
    return " The ranks' running means drift apart." if len({points[-1].value for points in own}) > 1 else ""


def _batches(ranks: list[Measured], size: int, alone: bool) -> Batches:
    """The first step. A ring goes round the strips whose layer was measured to subtract the same mean."""
    samples = [[value for forward in each.steps[0] for value in forward.samples] for each in ranks]
    means = [[forward.mean for forward in each.steps[0] for _ in forward.samples] for each in ranks]
    strips, sharing = [], dict[object, list[Strip]]()
    for row, column in product(range(2), repeat=2):
        rank, start = (row, column * size) if len(ranks) > 1 else (0, (2 * column + row) * size)
        strips.append(
            Strip(row, column, 0, [round(value, 2) for value in samples[rank][start : start + size]])
        )
        sharing.setdefault((row, column) if alone else round(means[rank][start], 6), []).append(strips[-1])
    rings = [
        Ring(
            (first.row, last.row),
            (first.column, last.column),
            1,
            mean if isinstance(mean, float) else None,
            "mean",
        )
        for mean, (first, *_, last) in ((mean, 2 * members) for mean, members in sharing.items())
    ]
    return Batches(0, ["first input", "second input"], strips, rings)


def _points(measured: Measured, start: int, stride: int) -> list[Point]:
    """`start` is the frame that shows the first training step."""
    points: list[Point] = []
    forwards = [(at, forward) for at, step in enumerate(measured.steps, start) for forward in step]
    for made, (at, forward) in enumerate(forwards):
        before, after = (round(value, 3) for value in forward.running)
        if not points or before != points[-1].value:
            points.append(Point(at, made * stride, before, bool(points)))
        points.append(Point(at, (made + 1) * stride, after))
    return points


def _running_means(story: Narration, ranks: list[Measured], where: Where) -> list[Line]:
    if not ranks[0].steps[0][0].running:
        return []
    start, stride = len(story.frames), 2 // len(ranks[0].steps[0])
    lines = [Line(rank, _points(each, start, stride)) for rank, each in enumerate(ranks)]
    for step in range(measure.STEPS):
        ends = [each.steps[step][-1].running[1] for each in ranks]
        is_overwritten = any(point.overwritten and point.at == start + step for point in lines[-1].points)
        text = (
            "the buffer broadcast overwrites rank 1's running mean with rank 0's. Then "
            if is_overwritten
            else ""
        )
        if len(set(ends)) == 1:
            text += f"the running mean moves to {ends[0]:.2f}{' on both ranks' * (len(ends) > 1)}."
        else:
            text += f"each rank's running mean follows its own samples, to {ends[0]:.2f} and {ends[1]:.2f}."
        story.add(f"training step {step + 1}", f"In training step {step + 1}, {text}", where)
    return lines
