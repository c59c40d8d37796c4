"""The pieces that slides are made of. Each returns HTML."""

import io
import re
import textwrap
from base64 import b64encode
from collections.abc import Iterable
from html import escape

from lessons import Lesson
from markdown_it import MarkdownIt
from msgspec.structs import replace
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from ddpviz.api.result import Run
from ddpviz.trace import messages
from ddpviz.views.pictures import build_pictures
from ddpviz.views.timeline.build import build_timeline
from ddpviz.views.view import View

MARKDOWN = MarkdownIt("commonmark", {"html": False})
VERSIONS = re.compile(messages.VERSIONS)
MARKS = "▲ counter bumped · ◆ value changed · ● harmless write · bar: saved for backward"
SIGNS = {"good": "✓", "bad": "✕", "warn": "!", "info": "~"}


class Slide:
    """`setup` says what the slide's runs ran on, and whether they were emulated."""

    def __init__(self, title: str, *parts: str, notes: str, setup: str = "", kind: str = "") -> None:
        self.title, self.body, self.notes, self.setup, self.kind = title, "".join(parts), notes, setup, kind


def claim(holds: object, what: str) -> None:
    """A slide's words must agree with its run, or nothing is built."""
    if not holds:
        raise AssertionError(f"A slide says that {what}, and the run disagrees.")


def text(*paragraphs: str) -> str:
    return MARKDOWN.render("\n\n".join(paragraphs))


def inline(words: str) -> str:
    return MARKDOWN.renderInline(words)


def numbered(*items: str) -> str:
    return text("\n".join(f"1. {item}" for item in items))


def point(words: str) -> str:
    return f'<p class="point">{inline(words)}</p>'


def code(*sources: str, mark: str | None = None, language: str = "python") -> str:
    """Lines that hold `mark` stand out."""
    source = "\n\n".join(sources)
    marked = [number for number, line in enumerate(source.split("\n"), 1) if mark and mark in line]
    return highlight(source, get_lexer_by_name(language), HtmlFormatter(hl_lines=marked, cssclass="code"))


def beside(*sources: str, mark: str | None = None) -> str:
    """Code in columns, which have no room for its comments."""
    columns = (code(re.sub(r"  # .*", "", source), mark=mark) for source in sources)
    return f'<div class="beside">{"".join(columns)}</div>'


def listing(source: str, first: int) -> str:
    """The lines from `first` on, in columns, with the numbers that a picture gives them."""
    lines = textwrap.dedent("\n".join(source.splitlines()[first - 1 :]))
    formatter = HtmlFormatter(linenos="inline", linenostart=first, cssclass="code listing")
    return highlight(lines, get_lexer_by_name("python"), formatter)


def error(run: Run) -> str:
    message = escape(run.error.partition(" Hint:")[0])
    return f'<p class="error">RuntimeError: {VERSIONS.sub(lambda found: f"<b>{found[0]}</b>", message)}</p>'


def shape_and_versions(run: Run) -> str:
    shape = re.search(r"\[[\d, ]+\]", run.error)[0]
    return inline("`{}` at {}, expected {}".format(shape, *re.findall(r"version (\d+)", run.error)))


def badge(tone: str, words: str) -> str:
    return f'<span class="badge {tone}"><span aria-hidden="true">{SIGNS[tone]}</span> {escape(words)}</span>'


def outcome(ended: str) -> str:
    return badge("good", "runs") if ended == "ok" else badge("bad", "raises" if ended == "error" else ended)


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Headings and each row's first cell are Markdown. The other cells are HTML."""
    head = "".join(f'<th scope="col">{inline(each)}</th>' for each in headings)
    body = "".join(
        f'<tr><th scope="row">{inline(name)}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
        for name, *cells in rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def cards(*contents: str) -> str:
    return f'<div class="cards">{"".join(f"<div>{each}</div>" for each in contents)}</div>'


def lanes(run: Run, tensor: str | None = None) -> str:
    """The lanes of `run.plot()`. The slide has its own title and footer."""
    track = build_timeline(run.trace, run.diagnosis, tensor, limit=1).tracks[0]
    description = " ".join(frame.sentence for frame in track.frames).replace("`", "")
    legend = f"Following `{track.label}` · {MARKS}"
    figure, image = run.plot(tensor), io.BytesIO()
    box = figure.axes[-1].get_window_extent().transformed(figure.dpi_scale_trans.inverted())
    figure.savefig(image, format="svg", bbox_inches=box.padded(0.05))
    source = f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}"><p class="legend">{inline(legend)}</p>'


def timeline(title: str, run: Run, notes: str) -> Slide:
    # No slide shows the traceback, and it names the builder's folders.
    timeline = replace(build_timeline(run.trace, run.diagnosis, limit=1), traceback="")
    view = View("timeline.js", timeline, run.text())
    return Slide(title, view.html(), notes=notes, setup=run.trace.setup)


def picture(title: str, run: Run, name: str, notes: str, above: str = "") -> Slide:
    """One of the run's pictures alone, from its first step."""
    pictures = build_pictures(run.trace, run.diagnosis, name, from_start=True)
    pictures.pictures = [each for each in pictures.pictures if each.name == name and not each.absent]
    claim(pictures.pictures, f"the run has a picture of its {name}")
    pictures.run = replace(pictures.run, traceback="", tracks=[])
    return Slide(
        title, above, View("pictures.js", pictures, title).html(), notes=notes, setup=run.trace.setup
    )


def ask(title: str, question: View, *above: str, notes: str, result: str = "", setup: str = "") -> Slide:
    """`result` appears with the answer. The notes get the reply to each wrong vote."""
    options = question.state["options"]
    answer = next(place for place, option in enumerate(options) if option["right"])
    replies = [
        f"- **{chr(65 + place)}{' (right)' * option['right']}.** {option['why']}"
        for place, option in enumerate(options)
    ]
    return Slide(
        title,
        *above,
        f'<div data-answer="{answer}">{question.html()}</div>',
        result and f'<p class="result">{result}</p>',
        notes="\n\n".join([notes, "\n".join(replies)]),
        setup=setup,
        kind="asking",
    )


def your_turn(lesson: Lesson, notes: str, early: str) -> Slide:
    return Slide(
        f"Your turn: {lesson.exercise_minutes} minutes",
        text(f"Open `{lesson.path.name}`, and choose **Run → Run All Cells**."),
        numbered(*(f"**{name[0].upper()}{name[1:]}**" for name in lesson.exercises)),
        point(f"Done early? {early}"),
        notes=notes,
        kind="turn",
    )


def pause(minutes: int, words: str, notes: str) -> Slide:
    return Slide(f"Break: {minutes} minutes", text(words), notes=notes, kind="cover")
