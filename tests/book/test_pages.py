"""The book's hand-written lists keep up with what they list."""

import re
from pathlib import Path

from ddpviz.course.widgets import WEB
from ddpviz.course.widgets.decoder import decode

ROOT = Path(__file__).parents[2]
CORE = ["01_two_forwards", "02_version_counters", "06_choosing_a_fix"]


def read(path):
    return (ROOT / path).read_text("utf-8")


def test_every_page_is_in_the_contents():
    listed = re.findall(r"(?:root|- file): (\S+)", read("book/_toc.yml"))
    pages = [*ROOT.glob("notebooks/*.py"), *ROOT.glob("book/*.md"), *ROOT.glob("book/[!_]*/*.md")]
    assert sorted(listed) == sorted(path.relative_to(ROOT).with_suffix("").as_posix() for path in pages)


def test_the_contents_and_the_opening_page_agree_on_the_order_and_the_core():
    lessons = sorted(path.stem for path in ROOT.glob("notebooks/[0-9]*.py"))[1:]
    contents = re.findall(r"- file: notebooks/(\d\w+)(?:\n +title: (.*))?", read("book/_toc.yml"))[1:]
    whole_course = read("notebooks/00_start_here.py").partition("## The whole course")[2]
    opening = re.findall(r"\| (★ )?\[[^]]+\]\((\w+)\.py\)", whole_course)
    assert [name for name, _ in contents] == [name for _, name in opening] == lessons
    assert (
        [name for name, title in contents if "★" in title] == [name for star, name in opening if star] == CORE
    )


def test_the_decoder_links_to_passages_that_the_lessons_have():
    def letters(text):
        return re.sub(r"[\W_]", "", text).lower()

    passages = re.findall(r'(\w+): \["(\w+)", "(.*?)", "(.*?)"\]', (WEB / "passages.js").read_text("utf-8"))
    for _, lesson, heading, words in passages:
        section = re.search(rf"^# ##+ {heading}\n(.*?)^# ##", read(f"notebooks/{lesson}.py"), re.M | re.S)
        assert section and letters(words) in letters(section[1]), (lesson, heading, words)
    used = "".join((WEB / name).read_text("utf-8") for name in ("readings.js", "suspects.js"))
    assert set(re.findall(r"PASSAGES\.(\w+)", used)) == {name for name, *_ in passages}


def test_the_decoder_quotes_only_advice_that_the_catalogue_has():
    quoted = re.findall(r'fixes\["(.*?)"\]', (WEB / "readings.js").read_text("utf-8"))
    assert quoted and set(quoted) <= set(decode().state["fixes"])


def test_the_contributing_page_names_real_files_and_every_floor():
    page, package = read("book/contributing.md"), ROOT / "src/ddpviz"
    paths = re.findall(r"`((?:\w+/)+\w+\.\w+|(?:\w+/){2,})`", page)
    assert paths and [
        path for path in paths if not ((ROOT / path).exists() or (package / path).exists())
    ] == [
        "book/index.html"  # of the built site
    ]
    assert all(f"`{floor.parent.name}/`" in page for floor in package.glob("*/__init__.py"))
