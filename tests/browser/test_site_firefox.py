"""The site in Firefox. Playwright cannot drive a distribution's Firefox, so this uses Mozilla's Marionette."""

import os
import shutil

import pytest
from support.browser import DESKTOP, PATIENCE, require, unavailable
from support.site import CONTENT, PAGES, TOO_WIDE, UNDRAWN, WALK_THE_SLIDES

pytestmark = [pytest.mark.site, pytest.mark.browser, pytest.mark.course]

NARROWEST = {"width": 500, "height": 900}  # Firefox's window goes no narrower
IN_A_VIEW = """selector => [...document.querySelectorAll(".ddpviz")]
    .map(view => view.shadowRoot.querySelector(selector)).find(Boolean) ?? null"""
# Chooses each picture, and steps through it. A handler that throws does not throw from click().
USE_EVERY_VIEW = """() => {
    const errors = [];
    addEventListener("error", event => errors.push(event.message));
    document.querySelectorAll(".predict-first button").forEach(skip => skip.click());
    for (const { shadowRoot: view } of document.querySelectorAll(".ddpviz")) {
        for (const tab of [null, ...view.querySelectorAll("[role=tab]")]) {
            tab?.click();
            view.querySelectorAll(".controls :is(.last, .back), li > button").forEach(button => button.click());
        }
    }
    return errors;
}"""


@pytest.fixture(scope="module")
def firefox(site, tmp_path_factory):
    require("marionette_driver")
    from marionette_driver.marionette import Marionette

    chosen = os.environ.get("DDPVIZ_FIREFOX")
    found = next(filter(None, map(shutil.which, [chosen] if chosen else ["firefox-esr", "firefox"])), None)
    folder = tmp_path_factory.mktemp("firefox")
    browser = Marionette(
        bin=found or unavailable("no Firefox: put it on PATH, or set DDPVIZ_FIREFOX to it"),
        headless=True,
        port=0,
        workspace=str(folder),
        gecko_log=str(folder / "gecko.log"),  # it removes the file that it is given, even os.devnull
        prefs={"network.dns.disabled": True, "ui.prefersReducedMotion": 1},
    )
    try:
        browser.start_session()
        browser.timeout.script = browser.timeout.implicit = PATIENCE
        yield browser
    finally:
        browser.instance.close(clean=True)


@pytest.fixture
def visit(firefox, site):
    def visit(path, query=""):
        firefox.set_window_rect(**DESKTOP)
        firefox.navigate((site / path).as_uri() + query)

    return visit


def call(firefox, function, *arguments):
    return firefox.execute_script(f"return ({function})(...arguments)", arguments, sandbox=None)


@pytest.mark.parametrize("name", PAGES)
def test_page(name, firefox, visit):
    visit(f"{name}.html")
    assert call(firefox, UNDRAWN) == 0
    assert call(firefox, USE_EVERY_VIEW) == []
    firefox.set_window_rect(**NARROWEST)
    assert call(firefox, TOO_WIDE, CONTENT) == []


def test_the_timeline_follows_the_keys(firefox, visit):
    from marionette_driver.keys import Keys

    visit("book/index.html")
    seen = []
    for key in (Keys.HOME, Keys.ARROW_RIGHT, Keys.END):
        call(firefox, IN_A_VIEW, ".scroller").send_keys(key)
        seen.append(call(firefox, IN_A_VIEW, ".sentence").text)
    assert len(set(seen)) == 3


def test_a_result_waits_for_the_prediction(firefox, visit):
    visit("notebooks/01_two_forwards.html")
    result = firefox.find_element("css selector", ".held-back")
    assert not result.is_displayed()
    call(firefox, IN_A_VIEW, ".question li > button").click()
    assert result.is_displayed()


def test_the_decoder_reads_what_is_typed(firefox, visit):
    visit("book/decoder.html")
    call(firefox, IN_A_VIEW, "textarea").send_keys(
        "[torch.FloatTensor [64]] is at version 4; expected version 3"
    )
    assert call(firefox, IN_A_VIEW, ".likely").get_attribute("data-cause") == "buffer-broadcast"


def test_search_works_from_a_file(firefox, visit):
    visit("search.html", "?q=2.12")
    assert "2.12" in firefox.find_element("css selector", "ul.search a[href*='05_newer']").text


def test_every_step_of_every_slide_fits(firefox, visit):
    visit("slides.html")
    # The slides are measured at their own size, which is that of the page and not of the window.
    width, height = call(firefox, "() => [outerWidth - innerWidth, outerHeight - innerHeight]")
    firefox.set_window_rect(width=1280 + width, height=720 + height)
    firefox.refresh()
    slides = len(firefox.find_elements("css selector", ".slide"))
    assert call(firefox, WALK_THE_SLIDES) == {"faults": [], "seen": slides}
