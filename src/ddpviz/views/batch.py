"""The batch picture: which samples share a mean in a normalisation layer, and how its running mean moves."""

from itertools import groupby
from statistics import fmean

from msgspec import Struct

from ddpviz.trace import Finding
from ddpviz.trace import events as ev
from ddpviz.trace.parsed import ParsedTrace
from ddpviz.trace.phrases import counted, named_ranks
from ddpviz.views.scenes import OLD_TRACE, Absent, Narration, Scene, aligned, blamed_first

MAX_RANKS = 8
MAX_FORWARDS = 3  # side by side
MAX_STEPS = 24
_STANDARDISED = {
    "": "",
    "together": " The samples and their means are standardised, as this run was saved.",
    "by rank": " Each rank has standardised its own samples and their means, so do not compare the ranks' rows.",
}


class Strip(Struct):
    """One rank's samples in one forward, as channel 0 shows them."""

    row: int
    column: int
    at: int
    samples: list[float]


class Ring(Struct):
    """A ring round the strips that share a mean. `rows` and `columns` each give the first and the last."""

    rows: tuple[int, int]
    columns: tuple[int, int]
    at: int
    mean: float | None  # None where each sample is normalised alone
    label: str


class Batches(Struct):
    """The forwards of one iteration."""

    at: int
    columns: list[str]
    strips: list[Strip]
    rings: list[Ring]


class Point(Struct, array_like=True):
    at: int
    forwards: int  # the number of forwards before it
    value: float
    overwritten: bool = False


class Line(Struct):
    rank: int | None  # None for one device
    points: list[Point]


class Distance(Struct):
    parameter: str
    distance: float


class Drawing(Struct, omit_defaults=True):
    ranks: list[int]
    iterations: list[Batches]
    lines: list[Line]  # running_mean[0]
    scale: tuple[float, float]  # of the samples
    rows: list[str] = []  # in place of the ranks' names
    distances: list[Distance] = []  # of each gradient from one device's
    distances_at: int = 0


Seen = ev.Normalised | ev.Sync


def batch_scenes(trace: ParsedTrace, finding: Finding | None) -> list[Scene]:
    modules = [event.module for event in trace.events_of(ev.Normalised)]
    if modules:
        return [BatchScene(trace, module).scene() for module in blamed_first(modules, finding)]
    saves = trace.events_of(ev.Save)
    is_old = not any(rank.calls for rank in trace.ranks) and any("_norm" in save.op for save in saves)
    raise Absent(OLD_TRACE if is_old else "No normalisation layer, such as BatchNorm, was seen to run.")


class BatchScene:
    def __init__(self, trace: ParsedTrace, module: str) -> None:
        self.story, self.module = Narration(trace), module
        ranks = trace.ranks[:MAX_RANKS]
        seen = [
            (row, each) for row, rank in enumerate(ranks) for each in rank.events if isinstance(each, Seen)
        ]
        seen = [(row, each) for row, each in seen if each.module == module]
        self.layer = next((each for _, each in seen if isinstance(each, ev.Normalised)), None)
        # The same forward on each rank, or the broadcast before it.
        self.moments: dict[tuple[int, int, bool], dict[int, Seen]] = {}
        for row, each in seen:
            if self.layer and (isinstance(each, ev.Sync) or each.layer == self.layer.layer):
                self.moments.setdefault((each.step, each.call, not isinstance(each, ev.Sync)), {})[row] = each
        self.drawing = Drawing([rank.rank for rank in ranks], [], [], (0, 1))
        self.points: dict[int, list[Point]] = {}
        self.forwards = 0

    def scene(self) -> Scene:
        if self.layer is None:
            raise Absent(f"No normalisation layer was seen to run on the first {MAX_RANKS} ranks.")
        keys = sorted(self.moments)
        for _, iteration in groupby(keys[:MAX_STEPS], lambda key: key[0]):
            batches = None
            for key in iteration:
                moment = self.moments[key]
                if forwards := {row: each for row, each in moment.items() if isinstance(each, ev.Normalised)}:
                    if batches is None or len(batches.columns) == MAX_FORWARDS:
                        self.drawing.iterations.append(batches := Batches(len(self.story.frames), [], [], []))
                    self._forward(forwards, batches)
                else:
                    self._broadcast({row: each for row, each in moment.items() if isinstance(each, ev.Sync)})
        drawing = self.drawing
        if not drawing.iterations:
            raise Absent("No forward came to a normalisation layer in the steps that are kept.")
        drawing.lines = [Line(drawing.ranks[row], points) for row, points in sorted(self.points.items())]
        values = [value for each in drawing.iterations for strip in each.strips for value in strip.samples]
        values += [ring.mean for each in drawing.iterations for ring in each.rings if ring.mean is not None]
        drawing.scale = min(values, default=0), max(values, default=1)
        notes = [
            "the other channels and layers",
            "the gradients' distance from one device's, which `ddpviz.compare` measures",
        ]
        if len(keys) > MAX_STEPS:
            notes.append(counted(len(keys) - MAX_STEPS, "later step"))
        if len(self.story.trace.ranks) > MAX_RANKS:
            notes.append(f"the ranks after the first {MAX_RANKS}")
        label = f"{self.module}: {self.layer.layer}" if self.layer.layer else self.module
        return self.story.scene(label, drawing, as_text(drawing), notes, None)

    def _forward(self, seen: dict[int, ev.Normalised], batches: Batches) -> None:
        at, column, first = len(self.story.frames), len(batches.columns), next(iter(seen.values()))
        batches.columns.append(f"forward {first.call}")
        self.forwards += 1
        for row, each in seen.items():
            batches.strips.append(
                Strip(row, column, at, [value for value in each.samples if value is not None])
            )
            known = [value for value in each.running if value is not None]
            if len(known) == 2:
                points = self.points.setdefault(row, [Point(at, self.forwards - 1, known[0])])
                points.append(Point(at, self.forwards, known[1]))
        kind, place = first.layer_type, (column, column)
        standardised = self.story.trace.standardised
        prefix = "standardised " if standardised else ""
        if first.over == "ranks":
            sizes = [each.size for each in seen.values()]
            means = [each.mean for each in seen.values() if each.mean is not None]
            if len(means) == self.story.trace.world_size:
                shared = fmean([mean * size for mean, size in zip(means, sizes, strict=True)]) / fmean(sizes)
                batches.rings.append(Ring((min(seen), max(seen)), place, at, shared, f"{prefix}mean"))
            text = f"{kind} takes one mean and one variance over the samples of all its ranks together."
        else:
            for row, each in seen.items():
                # A standardised event has the running mean, on the samples' scale, as its `mean`.
                running = each.mean if standardised else next(iter(each.running), None)
                mean = {"rank": each.mean, "running": running}.get(each.over)
                if mean is not None or each.over == "sample":
                    label = "running mean" if each.over == "running" else "mean"
                    batches.rings.append(Ring((row, row), place, at, mean, prefix + label))
            text = {
                "rank": f"{kind} takes a mean and a variance over each rank's own {counted(first.size, 'sample')}.",
                "sample": f"{kind} normalises each sample by itself, so the rest of the batch makes no difference.",
                "running": f"{kind} is in eval mode. It uses its running mean, and not the mean of these samples.",
            }[first.over]
        if first.over in ("rank", "ranks") and first.running:
            text += " It moves `running_mean` towards that mean."
        text += _STANDARDISED[standardised]
        self.story.add(f"forward {first.call}", f"In forward {first.call}, {text}", first.where)

    def _broadcast(self, seen: dict[int, ev.Sync]) -> None:
        assert self.layer
        name, at, changed = f"{self.layer.layer}.running_mean".lstrip("."), len(self.story.frames), []
        for row, each in seen.items():
            change = next((change for change in each.changes if change.tensor.name == name), None)
            if change and change.after and change.after[0] is not None and row in self.points:
                is_new = change.before[:1] != change.after[:1]
                self.points[row].append(Point(at, self.forwards, change.after[0], is_new))
                if is_new:
                    changed.append(self.drawing.ranks[row])
        if changed:
            first = next(iter(seen.values()))
            text = f"Before forward {first.call}, DDP's buffer broadcast overwrites `{name}` on {named_ranks(changed)}"
            self.story.add("broadcast", f"{text} with rank 0's. What was learned there is lost.", first.where)


def as_text(drawing: Drawing) -> list[str]:
    batches, table = drawing.iterations[-1], [["normalised together", "", "channel 0"]]
    for ring in batches.rings:
        rows = slice(ring.rows[0], ring.rows[1] + 1)
        who = " and ".join(drawing.rows[rows]) or named_ranks(drawing.ranks[rows])
        columns = " and ".join(batches.columns[ring.columns[0] : ring.columns[1] + 1])
        table.append(
            [who, columns, "each sample alone" if ring.mean is None else f"{ring.label} {ring.mean:.2f}"]
        )
    lines = aligned(table)
    if drawing.lines:
        lines += ["", "running_mean[0] after each forward; * overwritten by the buffer broadcast"]
        for line in drawing.lines:
            values = [f"{point.value:.2f}{'*' * point.overwritten}" for point in line.points]
            shown = " ".join(values if len(values) <= 12 else ["...", *values[-12:]])
            lines.append(f"{'one device' if line.rank is None else f'rank {line.rank}':10}  {shown}")
    if drawing.distances:
        lines += ["", "distance of each gradient from one device's"]
        lines += aligned([[each.parameter, f"{each.distance:.0%}"] for each in drawing.distances])
    return lines
