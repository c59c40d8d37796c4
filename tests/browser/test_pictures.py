"""The pictures, driven on a bare page and in JupyterLab."""

import re

import pytest
from support.browser import DESKTOP, PHONE, is_dark, serious_violations
from support.shown_runs import MARKUP, MORE_RUNS, RUNS, shown

import ddpviz

pytestmark = [pytest.mark.browser, pytest.mark.course]

# For each tab: every step's sentence, how far the page spills sideways, and all the text that was shown.
_EVERY_STEP = """({ shadowRoot: root }) => [...root.querySelectorAll(".tab")].slice(1).map((tab) => {
    tab.click();
    const slider = root.querySelector("input");
    return Array.from({ length: slider?.max ?? 0 }, (_, at) => {
        slider.value = at + 1;
        slider.dispatchEvent(new Event("input"));
        const spill = document.documentElement.scrollWidth - innerWidth;
        return [root.querySelector(".sentence").textContent, spill, root.querySelector(".chart").innerText];
    });
})"""


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


def test_a_saved_page_opens_at_the_fault(page, tmp_path):
    for name, words in [("bump", "But forward 1 saved version 3"), ("hang", "do not match")]:
        shown(name).save_html(tmp_path / f"{name}.html")
        page.goto((tmp_path / f"{name}.html").as_uri())
        expect(page.locator(".sentence")).to_contain_text(words)


def test_the_other_pictures_are_a_click_or_a_key_away(page, show):
    view = show(shown("bump").picture())
    view.get_by_role("tab", name="Graph").click()
    expect(view.locator(".graph .box.bad .checked")).to_have_text("4, not 3")
    page.keyboard.press("ArrowRight")
    expect(view.get_by_role("tab", selected=True)).to_have_text("Wrapper")
    expect(view.locator(".wrapper .box.bad").first).to_contain_text("overwrites what forward 1 saved")
    page.keyboard.press("ArrowRight")
    expect(view.get_by_role("tabpanel")).to_contain_text("No backward was seen to bring a gradient")


def test_from_the_start_nothing_later_is_given_away(page, show):
    view = show(shown("no_sync").picture("wrapper", from_start=True))
    flag, skipped = view.get_by_text("flag off", exact=True), view.get_by_text("skipped", exact=True)
    expect(flag).to_be_hidden()
    view.locator(".sentence").click()
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    expect(flag).to_be_visible()
    expect(skipped).to_be_hidden()
    page.keyboard.press("ArrowRight")
    expect(skipped).to_be_visible()
    expect(view.locator(".source .current")).to_contain_text("b = model(right)")


def test_next_leads_on_from_where_a_picture_opens(page, show):
    view = show(shown("no_sync").picture("wrapper"))
    expect(view.locator(".count")).to_contain_text("Before step 1")
    expect(view.locator(".box.later, .box.now")).to_have_count(0)
    view.get_by_role("button", name="Next step").click()
    expect(view.locator(".count")).to_contain_text("Step 1 of")

    view = show(shown("bump").picture("graph"))
    expect(view.locator(".sentence")).to_contain_text("and raises")
    view.get_by_role("button", name="From the start").click()
    expect(view.locator(".count")).to_contain_text("Step 1 of")
    view.get_by_role("button", name="Go to the fault").click()
    expect(view.get_by_role("button", name="Next step")).to_be_disabled()


def test_a_graph_that_is_hidden_or_left_logs_no_error(page, show):
    logged = []
    page.on("console", lambda message: logged.append(message.text))
    view = show(shown("bump").picture("graph"))
    two_frames = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
    for display in ("none", "block"):
        view.evaluate("(view, display) => { view.style.display = display; }", display)
        page.evaluate(two_frames)
    assert view.locator(".wires .line").first.evaluate("line => line.getTotalLength()") > 5
    view.get_by_role("tab", name="Wrapper").click()
    page.evaluate(two_frames)
    assert logged == []


def test_every_step_of_every_picture_is_drawn_on_a_phone(page, show):
    page.set_viewport_size(PHONE)
    for name in RUNS | MORE_RUNS:
        pictures = shown(name).picture()
        seen = show(pictures).evaluate(_EVERY_STEP)
        for picture, steps in zip(pictures.state["pictures"][1:], seen, strict=True):
            frames = [frame for scene in picture["scenes"][:1] for frame in scene["frames"]]
            assert [step[:2] for step in steps] == [[each["sentence"].replace("`", ""), 0] for each in frames]
            assert not re.search(r"undefined|\[object|NaN|\bnull\b|\bfalse\b", str(steps)), name


@pytest.mark.parametrize(("scheme", "size"), [("light", DESKTOP), ("dark", PHONE)])
def test_the_pictures_are_accessible(page, show, scheme, size):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
    pairs = [("bump", "graph"), ("teacher", "wrapper"), ("ready twice", "reducer"), ("hang", "collectives")]
    for each in [*(shown(run).picture(name) for run, name in pairs), ddpviz.which_batch()]:
        view = show(each)
        view.get_by_text("This picture as text").click()
        assert is_dark(view) == (scheme == "dark")
        assert serious_violations(page) == []


def test_users_text_stays_text_in_the_graph(page, show):
    view = show(shown("odd text").picture("graph"))
    expect(view.locator(".tensor code")).to_contain_text(MARKUP[:30])
    expect(page.locator("img, b")).to_have_count(0)


def test_which_batch_follows_its_controls(show):
    view = show(ddpviz.which_batch())
    expect(view.locator(".ring")).to_have_count(4)
    expect(view.locator(".overwrite")).to_have_count(4)
    view.get_by_role("slider", name="Samples on each rank").press("End")
    expect(view.locator(".strip .dot")).to_have_count(4 * 32)
    before = view.locator(".gauges").inner_text()
    view.get_by_role("slider", name="Skew").press("Home")
    assert view.locator(".gauges").inner_text() != before
    view.get_by_role("radio", name="SyncBatchNorm").check()
    expect(view.locator(".ring")).to_have_count(2)
    expect(view.locator(".gauges strong")).to_have_text(["0%"] * 5)


def test_in_jupyterlab_letters_stay_in_a_widget_and_widgets_outlive_their_kernel(page, lab):
    shown("ready twice").save(lab.folder / "exits.json")
    cells = [
        "import ddpviz; ddpviz.load('exits.json')",
        "ddpviz.question('What happens?', {'It runs': 'No.', 'It raises': 'Yes.'}, answer='It raises')",
    ]
    notebook = lab.open(page, lab.write("reopened.ipynb", *cells))
    notebook.run_all()
    view = notebook.output_of("exits.json").locator(".ddpviz")
    for part in (view.get_by_role("button", name="Previous step"), view.locator(".sentence")):
        part.click()
        page.keyboard.type("xabmdd")  # which elsewhere cut, add, convert and delete cells
    assert [(cell["cell_type"], cell["source"]) for cell in notebook.cells()] == [
        ("code", each) for each in cells
    ]
    notebook.save()
    page.goto("about:blank")
    lab.end_kernels()

    notebook = lab.open(page, "reopened.ipynb")
    view = notebook.output_of("exits.json").locator(".ddpviz")
    expect(view.locator(".sentence")).to_contain_text("ticked twice")
    view.get_by_role("tab", name="Wrapper").click()
    expect(view.locator(".wrapper")).to_be_visible()
    expect(notebook.output_of("question").get_by_role("button", name="It raises")).to_be_visible()
