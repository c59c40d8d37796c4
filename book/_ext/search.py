"""Sphinx extension: a search by section, which shows the sentence that it found and works from file://.

Sphinx's own knows only which pages hold a word, and fetches each page for its summary, which file:// forbids.
"""

import json
import re
from pathlib import Path

from bs4 import BeautifulSoup

from ddpviz.trace.messages import MESSAGES

# _static/views.js looks for a result's passage in the same elements.
PASSAGES = "tr, p, dt, li, pre"
# Answers to exercises, the text behind a view, what a phone hides, and the same words on every page.
LEFT_OUT = "script, style, thead, details:not(.hide), .ddpviz, .headerlink, .on-screen, .toctree-wrapper"
SENTENCE_END = re.compile(r"(?<=[.?!])(?<![\d.]\.)\s+")


def plain(element):
    return " ".join(element.get_text().split())


def sentences(passage):
    if passage.name == "pre":
        return [line.strip() for line in passage.get_text().splitlines() if line.strip()]
    if passage.name == "tr":
        return [" · ".join(filter(None, map(plain, passage.find_all(["th", "td"]))))]
    text = plain(passage)
    return [] if text.startswith("Next: ") else SENTENCE_END.split(text)


def sections(page, html):
    """Each section of a built page, without the sections inside it."""
    article = BeautifulSoup(html[html.index("<article") : html.rindex("</article>")], "html.parser")
    for element in article.select(LEFT_OUT):
        element.extract()
    found = {
        section["id"]: {
            "page": page,
            "title": plain(article.h1),
            "anchor": section["id"],
            "heading": plain(section.find(re.compile(r"^h\d$"))),
            "prose": [],
            "code": [],
        }
        for section in article.find_all("section")
    }
    for passage in article.select(PASSAGES):
        is_whole = passage.name == "tr" or not (passage.find_parent("tr") or passage.select_one(PASSAGES))
        if is_whole and (section := passage.find_parent("section")):
            found[section["id"]]["code" if passage.name == "pre" else "prose"] += sentences(passage)
    return found.values()


def write_index(app, exception):
    if exception is not None or app.builder.format != "html":
        return
    pages = {page: Path(app.outdir, f"{page}.html").read_text("utf-8") for page in sorted(app.env.found_docs)}
    index = {"messages": MESSAGES, "sections": [each for page in pages.items() for each in sections(*page)]}
    Path(app.outdir, "search-sections.js").write_text(f"const SEARCH = {json.dumps(index)};", "utf-8")


def setup(app):
    app.config.templates_path = [*app.config.templates_path, str(Path(__file__).parent / "templates")]
    app.connect("build-finished", write_index, priority=950)  # after the builder's paths have been taken out
    return {"parallel_read_safe": True, "parallel_write_safe": True}
