"""The workshop's slides, opened from a lone file as at a lectern, and the guide that goes with them."""

import re
import shutil
from html import unescape
from itertools import groupby, pairwise

import pytest
from support.browser import serious_violations
from support.site import ROOT, WALK_THE_SLIDES

pytestmark = [pytest.mark.site, pytest.mark.browser, pytest.mark.course]

GUIDE = (ROOT / "book/workshop/guide.md").read_text("utf-8")
# Start, minutes, part, the instructor's minutes, the room's, slides.
PLAN = [
    [cell.strip() for cell in row.split("|")] for row in re.findall(r"^\| (\d:\d\d \|.*)\|$", GUIDE, re.M)
]
PARTS = [row for row in PLAN if row[2] != "End"]


@pytest.fixture
def deck(site, page, tmp_path):
    alone = shutil.copy(site / "slides.html", tmp_path / "my talk.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(reduced_motion="reduce")
    page.goto(alone.as_uri())
    yield page
    assert page.watched.errors == []
    assert {url.partition("#")[0] for url in requests if not url.startswith("data:")} == {alone.as_uri()}


def current(deck):
    return int(deck.locator(".slide.current").get_attribute("id"))


def go_to_first(deck, selector):
    number = deck.locator(".slide").filter(has=deck.locator(selector)).first.get_attribute("id")
    deck.evaluate("number => { location.hash = number; }", number)
    deck.wait_for_selector(f'.current[id="{number}"]')
    return int(number), deck.locator(f'[id="{number}"]')


def press(deck, *keys):
    for key in keys:
        deck.keyboard.press(key)


def test_every_step_of_every_slide_fits_and_is_large(deck):
    assert deck.evaluate(WALK_THE_SLIDES) == {"faults": [], "seen": deck.locator(".slide").count()}
    # Other screens get the same layout, scaled.
    for width, height in [(1920, 1080), (1024, 768)]:
        deck.set_viewport_size({"width": width, "height": height})
        deck.wait_for_function(
            "document.querySelector('.current').getBoundingClientRect().width === innerWidth"
        )
        box = deck.locator(".slide.current").bounding_box()
        assert (box["x"], 2 * box["y"] + box["height"]) == pytest.approx((0, height), abs=1)


def test_one_key_takes_one_step_wherever_the_focus_is(deck):
    number, slide = go_to_first(deck, ".player")
    step = slide.locator(".scrubber input")
    start, last = int(step.input_value()), int(step.get_attribute("max"))
    press(deck, "PageDown")
    slide.locator(".scroller").focus()
    press(deck, "ArrowRight", "ArrowRight", "ArrowLeft")
    assert (current(deck), int(step.input_value())) == (number, start + 2)
    press(deck, "End")
    assert (current(deck), int(step.input_value())) == (number, last)
    press(deck, "ArrowRight")
    assert current(deck) == number + 1
    press(deck, "PageUp", "Shift+ArrowLeft")
    assert (current(deck), int(step.input_value())) == (number - 1, last)


def test_a_question_is_revealed_before_the_slide_turns(deck):
    number, slide = go_to_first(deck, ".question")
    press(deck, "PageDown")
    assert current(deck) == number and slide.locator("li.good .why").is_visible()
    press(deck, "PageUp")
    assert current(deck) == number and slide.locator("li.good").count() == 0
    slide.locator("li > button").first.click()
    press(deck, "Space")
    deck.reload()
    assert current(deck) == number + 1


def test_a_question_is_shown_with_the_code_that_it_names(deck):
    lessons = "".join(path.read_text("utf-8") for path in ROOT.glob("notebooks/*.py"))
    defined = set(re.findall(r"^(?:def|class) (\w+)", lessons, re.M)) - {"broadcast_buffers"}  # DDP's too
    lines = set(re.findall(r"^ +(.*?)(?:  #.*)?$", lessons, re.M))
    for slide in deck.locator(".slide.asking").all():
        shown = "".join(slide.locator(".body > :not([data-answer])").all_text_contents())
        for code in slide.locator(":is(.prompt, .wording) code").all_text_contents():
            own_names = defined.intersection(re.findall(r"(?<![.\w])\w+", code))
            # With no listing beside it, a line is a question in itself.
            needed = [code] if code in lines and slide.locator(".code").count() else own_names
            assert all(each in shown for each in needed), (slide.get_attribute("id"), code)


def test_notes_blanking_and_contents(deck):
    written = [text for text in deck.locator("aside.notes").all_text_contents() if text.strip()]
    assert len(written) == deck.locator(".slide").count()
    notes = deck.locator(".slide.current > .notes")
    assert not notes.is_visible()
    press(deck, "n")
    assert notes.is_visible()
    press(deck, "b")
    assert not deck.locator(".slide.current").is_visible()
    press(deck, "PageDown")
    assert deck.locator(".slide.current").is_visible() and current(deck) == 1
    with deck.expect_popup() as opened:
        press(deck, "s")
    opened.value.wait_for_selector(".notes")
    press(opened.value, "PageDown")
    assert current(deck) == 2
    assert opened.value.locator(".notes").text_content() == notes.text_content()
    press(deck, "?")
    deck.get_by_role("button", name="Lesson 6").click()
    assert deck.locator(".slide.current").get_attribute("data-part") == "Lesson 6"


def test_it_prints_a_page_for_each_slide_and_keeps_its_place(deck):
    _, slide = go_to_first(deck, ".player")
    step = slide.locator(".scrubber input").input_value()
    slide.locator(".sentence").evaluate(
        "sentence => addEventListener('beforeprint', () => { window.printed = sentence.textContent; })"
    )
    pdf = deck.pdf(prefer_css_page_size=True)
    assert deck.evaluate("printed").startswith("Before forward 2")
    assert len(re.findall(rb"/Type\s*/Page\b", pdf)) == deck.locator(".slide").count()
    assert slide.locator(".scrubber input").input_value() == step


def test_no_slide_has_a_serious_violation(deck):
    deck.evaluate("document.documentElement.className = ''")  # every slide at once
    assert serious_violations(deck, "html") == []


def test_the_slides_show_each_picture(deck):
    shown = deck.locator("[data-picture]").evaluate_all("all => all.map(each => each.dataset.picture)")
    assert set(shown) == {"graph", "wrapper", "reducer", "collectives"}
    assert deck.locator('[data-part="Which batch?"] .ddpviz .ring').count() > 0


def test_each_run_says_what_it_ran_on(site):
    slides = (site / "slides.html").read_text("utf-8").split('<section class="slide')[1:]
    shown = [slide for slide in slides if re.search(r'<img |<p class="error">|"tracks":', slide)]
    setups = [unescape(re.search(r'<span class="setup">(.*?)<', slide)[1]) for slide in shown]
    assert setups and all(re.search(r"\((emulated|torch's own)\)", setup) for setup in setups)


def test_the_guide_gives_the_slides_of_each_part(site):
    parts = re.findall(r'<section [^>]*data-part="(.*?)"', (site / "slides.html").read_text("utf-8"))
    found = []
    for part, numbered in groupby(enumerate(parts, 1), lambda each: each[1]):
        first, *rest = (number for number, _ in numbered)
        found.append((part, f"{first}–{rest[-1]}" if rest else str(first)))
    assert [(row[2], row[5]) for row in PARTS] == found


def test_the_plans_add_up_and_agree_with_the_lessons():
    def clock(row):
        hours, minutes = row[0].split(":")
        return 60 * int(hours) + int(minutes)

    assert [clock(row) for row in PLAN if row[2] == "End"] == [90, 265]
    assert all(clock(row) + int(row[1] or 0) == clock(after) for row, after in pairwise(PLAN))
    for _, minutes, part, yours, theirs, _ in PARTS:
        assert not yours or int(yours) + int(theirs or 0) == int(minutes), part
        if part.startswith("Lesson"):
            (lesson,) = ROOT.glob(f"notebooks/{int(part.split()[1]):02}_*.py")
            assert f"{yours} minutes of reading, {theirs} of exercises" in lesson.read_text("utf-8"), part


def test_each_misconception_points_at_a_real_cell():
    pointers = re.findall(r"\(\.\./\.\./(notebooks/\w+\.py)\), `(\w+)`", GUIDE)
    assert pointers
    for path, name in pointers:
        assert re.search(rf"^ *(?:{name} = |def {name}\()", (ROOT / path).read_text("utf-8"), re.M), (
            path,
            name,
        )
