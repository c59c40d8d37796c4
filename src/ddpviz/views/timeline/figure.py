"""The timeline as a figure for a slide."""

import io
import textwrap
from typing import Any

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise ImportError("Plotting a run needs matplotlib: pip install matplotlib") from error

from ddpviz.trace import Diagnosis, Trace
from ddpviz.trace.phrases import nonzero_counts, printable
from ddpviz.views.scenes import Scene
from ddpviz.views.timeline.build import build_timeline
from ddpviz.views.timeline.model import Bar, Cell, Lanes, frames_that_fit

MAX_FRAMES = 10
MAX_RANKS = 4

_INK, _MUTED, _RULE, _EDIT = "#1a2130", "#566072", "#d7dce4", "#7a2fb5"
_TONES = {
    "info": ("#1d58c9", "#e8f0fe"),
    "good": ("#0d6e4f", "#dcf4ea"),
    "bad": ("#b91f2e", "#fde9ea"),
    "warn": ("#855000", "#fff1cf"),
    "idle": (_MUTED, "#f4f6f9"),
}
_FATES = {
    "intact": ("good", "✓"),
    "harmless": ("good", "✓"),
    "broken": ("bad", "✕"),
    "wrong": ("warn", "!"),
    "open": ("idle", ""),
}
_LEGEND = (
    "v3: version counter     ▲ counter bumped     ◆ value changed     "
    "bar: saved for backward     arrows: sent between ranks"
)
_HITS = {"broken": "X", "wrong": "^", "harmless": "o"}


class SlideFigure(Figure):
    """Shows itself in a notebook. Pyplot does not know of it, so it is never shown a second time."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot(trace: Trace, diagnosis: Diagnosis, tensor: str | None = None) -> Figure:
    timeline = build_timeline(trace, diagnosis, tensor, limit=1)
    if not timeline.tracks:
        raise ValueError(f"There is nothing to plot. {timeline.notes[0]}")
    track = timeline.tracks[0]
    shown = frames_that_fit(track, MAX_FRAMES)
    figure = SlideFigure(figsize=(12.8, 7.2), dpi=100, facecolor="white")
    page = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    title = textwrap.shorten(f"{timeline.headline}: following {track.label}", 72)
    _write(page, 0.04, 0.935, title, 21, _TONES[timeline.tone][0], ha="left", weight="bold")
    key = track.frames[shown[-1] if track.target is None else track.target]
    sentence = textwrap.fill(key.sentence.replace("`", ""), 100, max_lines=3)
    _write(page, 0.04, 0.885, sentence, 15, ha="left", va="top", linespacing=1.35)
    lanes = _choose_lanes(track.drawing.bars, len(timeline.ranks))
    left_out = {"other step": len(track.frames) - len(shown), "other rank": len(timeline.ranks) - len(lanes)}
    hidden = " and ".join(nonzero_counts(left_out))
    _write(page, 0.04, 0.07, _LEGEND, 12, _MUTED, ha="left")
    footer = timeline.setup + (f" Not drawn: {hidden}." if hidden else "")
    _write(page, 0.04, 0.033, footer, 11, _MUTED, ha="left")
    axes = figure.add_axes((0.04, 0.1, 0.92, 0.64))
    _Painter(axes, track, {lane: timeline.ranks[lane] for lane in lanes}, shown).draw()
    return figure


def _choose_lanes(bars: list[Bar], lanes: int) -> list[int]:
    """A slide has room for few lanes. It shows the first, one where the fault happened, and then the next."""
    overwritten = [bar.lane for bar in bars if bar.fate in ("broken", "wrong")]
    return sorted(list(dict.fromkeys([0, *overwritten[:1], *range(lanes)]))[:MAX_RANKS])


def _write(axes: Axes, x: float, y: float, text: str, size: float, color: str = _INK, **style: Any) -> None:
    style = {"ha": "center", "va": "center", "zorder": 4, **style}
    axes.text(x, y, printable(text), fontsize=size, color=color, parse_math=False, **style)


class _Painter:
    """Draws the lanes. x counts frames, and y counts rows of text downwards: a counter, a value, the bars."""

    def __init__(self, axes: Axes, track: Scene, ranks: dict[int, int], shown: range) -> None:
        self.axes, self.track, self.ranks, self.shown = axes, track, ranks, shown
        self.lanes: Lanes = track.drawing
        bars = (bar for bar in self.lanes.bars if bar.lane in ranks)
        self.bars = [bar for bar in bars if bar.start < shown.stop and bar.end >= shown.start]
        pitch = 2.3 + 0.85 * max((bar.row + 1 for bar in self.bars), default=0)
        self.tops = {lane: place * pitch for place, lane in enumerate(ranks)}
        self.bottom = pitch * len(ranks) - 0.7
        height = max(self.bottom + 2.6, 11.5)
        self.size = min(17, 190 / height)
        self.heading_size = min(self.size, 15, 128 / (len(shown) + 1))
        axes.set(xlim=(shown.start - 0.5 - 0.11 * len(shown), shown.stop - 0.48), ylim=(height - 2.5, -2.5))
        axes.set_axis_off()

    def draw(self) -> None:
        left, right = self.shown.start - 0.5, self.shown.stop - 0.5
        for lane, rank in self.ranks.items():
            y = self.tops[lane]
            self.axes.plot([left, right], [y, y], color=_RULE, linewidth=2, zorder=1)
            _write(self.axes, self.axes.get_xlim()[0], y, f"rank {rank}", self.size, ha="left", weight="bold")
        for at in self.shown:
            self._column(at)
        for bar in self.bars:
            self._bar(bar)

    def _column(self, at: int) -> None:
        frame, column = self.track.frames[at], self.lanes.columns[at]
        strong, soft = _TONES[frame.tone]
        if at == self.track.target:
            box = Rectangle((at - 0.49, -2.4), 0.98, self.bottom + 2.4, facecolor=f"{soft}80", zorder=0)
            self.axes.add_patch(box).set(edgecolor=strong, linewidth=1.5)
        color = strong if frame.tone in ("bad", "warn") else _INK
        _write(self.axes, at, -1.8, _clip(frame.label, 11), self.heading_size, color, weight="bold")
        _write(self.axes, at, -1.1, _clip(column.detail, 14), self.heading_size * 0.8, _MUTED)
        lanes = [lane for lane in self.ranks if column.cells[lane]]
        for lane in lanes:
            if cell := column.cells[lane]:
                self._cell(at, self.tops[lane], cell, "bad" if frame.tone == "bad" else "info")
        if column.flow and lanes:
            color = strong if frame.tone == "bad" else _TONES["info"][0]
            ends = [self.tops[lanes[0]], self.tops[lanes[-1]]]
            self.axes.plot(
                [at + 0.44] * 2, ends, ":" if column.aside else "-", color=color, linewidth=2, zorder=3
            )
            for lane in lanes:
                sends = self.ranks[lane] == column.source and len(lanes) > 1
                y = self.tops[lane]
                arrow = {"arrowstyle": "-" if sends else "-|>", "color": color, "lw": 2, "shrinkA": 0}
                self.axes.annotate("", (at + 0.26, y), (at + 0.44, y), arrowprops=arrow)

    def _cell(self, at: int, y: float, cell: Cell, tone: str) -> None:
        strong, soft = _TONES[tone]
        size = min(self.size, self.heading_size * 1.1)
        box = {"boxstyle": "round,pad=0.3,rounding_size=0.6", "facecolor": "white", "edgecolor": _RULE}
        if cell.note:
            note = textwrap.fill(cell.note, 11)
            _write(self.axes, at, y, note, size * 0.8, strong, bbox=box | {"facecolor": soft})
        elif cell.version is not None:
            text = f"{'▲' if cell.bumped else ''}v{cell.version}"
            box |= {"facecolor": strong, "edgecolor": strong} if cell.bumped else {}
            _write(self.axes, at, y, text, size, "white" if cell.bumped else _INK, bbox=box)
        mark, color = ("◆ ", _EDIT) if cell.changed else ("", _MUTED)
        _write(self.axes, at, y + 0.95, f"{mark}{cell.value}", size * 0.85, color)

    def _bar(self, bar: Bar) -> None:
        tone, sign = _FATES[bar.fate]
        y = self.tops[bar.lane] + 1.8 + 0.85 * bar.row
        left, right = max(bar.start, self.shown.start) - 0.4, min(bar.end, self.shown.stop - 1) + 0.4
        split = right
        if bar.fate in ("broken", "wrong"):
            split = min(right, max(left, bar.end - 0.5 if bar.hit is None else bar.hit))
        gap = 0.12 if bar.fate == "broken" else 0
        first = "idle" if bar.fate == "open" else "good"
        for start, stop, piece in [(left, split - gap, first), (split + gap, right, tone)]:
            if start < stop:
                strong, soft = _TONES[piece]
                box = Rectangle(
                    (start, y - 0.33), stop - start, 0.66, facecolor=soft, edgecolor=strong, zorder=2
                )
                box.set(linestyle="--" if piece in ("bad", "idle") else "-", hatch="//" * (piece == "warn"))
                self.axes.add_patch(box)
        size, (strong, soft) = min(self.size * 0.8, self.heading_size), _TONES[tone]
        label = f"v{bar.version}" + (" saved" if bar.end > bar.start else "")
        _write(self.axes, left + 0.04, y, label, size, _TONES[first][0], ha="left")
        if bar.hit in self.shown and bar.fate in _HITS:
            self.axes.plot([bar.hit or 0], [y], _HITS[bar.fate], color=strong, markersize=size, zorder=3)
        if bar.end in self.shown:
            backing = {"facecolor": soft, "edgecolor": "none", "pad": 0.5}
            weight = "bold" if sign else "normal"
            verdict = f"{sign} {bar.verdict}"
            _write(self.axes, right - 0.04, y, verdict, size, strong, ha="right", weight=weight, bbox=backing)


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
