"""What every page of the built book must hold to."""

import re
import sys
import tempfile
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from support.browser import DESKTOP, PATIENCE, PHONE, require
from support.site import CONTENT, PAGES, ROOT, TOO_WIDE, UNDRAWN

pytestmark = [pytest.mark.site, pytest.mark.browser, pytest.mark.course]

RAW_MARKUP = re.compile(r"^(\| |:::|\{\.)")
# Links in the widgets too, and all that the page loads.
ADDRESSES = """() => [document, ...[...document.querySelectorAll(".ddpviz")].map(host => host.shadowRoot)]
    .flatMap(root => [...root.querySelectorAll("a[href], link[href], [src]")])
    .map(element => [element.localName, element.href || element.src])"""

# The theme does this a moment after the window changes.
TAB_STOPS_ADDED = """() => [...document.querySelectorAll("article pre, .pst-scrollable-table-container")]
    .every(each => each.scrollWidth <= each.clientWidth || each.tabIndex === 0)"""
UNFOLD = "all => all.forEach(each => { each.open = true; })"
# Contrast is slow to check, so each combination of ink, size and backgrounds is checked once for the site.
# Only the faults leave the browser: a long page's full report takes longer to send than to make.
AXE = """async ([selector, known, rules]) => {
    const seen = new Set(known), fresh = [];
    const look = (element, behind) => {
        if (!element.checkVisibility({ visibilityProperty: true })) return;
        const { color, fontSize, fontWeight, backgroundColor, opacity } = getComputedStyle(element);
        if (backgroundColor !== "rgba(0, 0, 0, 0)" || opacity !== "1") behind += backgroundColor + opacity;
        const key = [document.documentElement.dataset.theme, color, fontSize, fontWeight, behind].join();
        const hasText = [...element.childNodes].some(node => node.nodeType === 3 && /\\w\\w/.test(node.data));
        if (hasText && !seen.has(key)) seen.add(key), fresh.push(element);
        for (const child of (element.shadowRoot ?? element).children) look(child, behind);
    };
    look(document.querySelector(selector), "");
    const run = async (context, options) =>
        (await axe.run(context, { preload: false, resultTypes: ["violations"], ...options })).violations;
    const violations = await run(selector, rules);
    if (fresh.length) violations.push(...await run(fresh, { runOnly: ["color-contrast"] }));
    const faults = violations.filter(each => ["serious", "critical"].includes(each.impact))
        .flatMap(each => each.nodes.map(node => `${each.id}: ${node.target} ${node.failureSummary}`));
    return [faults, [...seen]];
}"""
ALL_RULES = {"rules": {"color-contrast": {"enabled": False}}}
RULES_OF_WIDTH = {"runOnly": ["scrollable-region-focusable"]}


@pytest.fixture(scope="module")
def axe():
    """axe(page, rules) gives the serious faults in a page's content, those of contrast included."""
    require("axe_playwright_python")
    from axe_playwright_python.sync_playwright import Axe

    source, checked = Axe().axe_script, []

    def axe(page, rules):
        if not page.evaluate("'axe' in window"):
            page.add_script_tag(content=source)
        faults, checked[:] = page.evaluate(AXE, [CONTENT, checked, rules])
        return faults

    return axe


@cache
def anchors(path):
    return set(re.findall(r'\sid="([^"]+)"', path.read_text("utf-8")))


def is_broken(site, tag, address):
    parts = urlsplit(address)
    if parts.scheme != "file":
        return parts.scheme != "data" and tag != "a"
    path = Path(url2pathname(parts.path))
    if not (path.is_file() and path.is_relative_to(site)):
        return True
    return bool(parts.fragment) and parts.fragment not in anchors(path)


@pytest.fixture(scope="module")
def tab(chromium):
    """One tab for all the pages, as a new one would load the theme afresh."""
    page = chromium.new_page(reduced_motion="reduce")
    page.set_default_timeout(PATIENCE * 1000)
    page.trouble = []
    page.route(re.compile("^https?:"), lambda route: route.abort())
    page.on("requestfailed", lambda request: page.trouble.append(f"failed to load {request.url}"))
    page.on("pageerror", lambda error: page.trouble.append(str(error)))
    yield page
    page.context.close()


@pytest.mark.parametrize("name", PAGES)
def test_page(name, site, tab, axe):
    tab.goto("about:blank")
    tab.trouble.clear()
    tab.set_viewport_size(DESKTOP)
    tab.emulate_media(color_scheme="light")
    tab.goto((site / f"{name}.html").as_uri())
    assert tab.evaluate(UNDRAWN) == 0
    faults = {
        "page": tab.trouble,
        "link": [each for each in tab.evaluate(ADDRESSES) if is_broken(site, *each)],
    }
    faults["stderr"] = tab.locator(".output.stderr, .output.traceback").all_inner_texts()
    faults["answer on show"] = tab.locator(".cell_input", has_text="ddpviz.question(").all_inner_texts()
    faults["raw markup"] = tab.locator(f"{CONTENT} p", has_text=RAW_MARKUP).all_inner_texts()
    faults["reply to a starter"] = tab.locator(".cell_output", has_text="Not yet.").all_text_contents()
    if name.startswith("notebooks/"):  # every question holds something back
        asked = (ROOT / f"{name}.py").read_text("utf-8").count("ddpviz.question(")
        assert tab.locator(".predict-first").count() == asked
    tab.locator(".predict-first button").evaluate_all("all => all.forEach(each => each.click())")
    faults["still held back"] = tab.locator(".held-back").all_text_contents()
    tab.locator(f"{CONTENT} details").evaluate_all(UNFOLD)
    tab.wait_for_function(TAB_STOPS_ADDED)
    faults["light"] = axe(tab, ALL_RULES)
    tab.set_viewport_size(PHONE)
    tab.emulate_media(color_scheme="dark")
    tab.wait_for_selector("html[data-theme=dark]")
    tab.wait_for_function(TAB_STOPS_ADDED)
    faults["too wide"] = tab.evaluate(TOO_WIDE, CONTENT)
    faults["dark, on a phone"] = axe(tab, RULES_OF_WIDTH)
    lines = [f"{kind}: {fault}" for kind, found in faults.items() for fault in found[:5]]
    assert not lines, "\n".join(lines)


def test_the_contents_list_every_page_that_was_built(site):
    built = {path.relative_to(site).with_suffix("").as_posix() for path in site.glob("[!_]*/**/*.html")}
    assert built == set(PAGES)


def test_no_page_is_heavy_or_repeats_the_code_of_a_view(site):
    for name in PAGES:
        text = (site / f"{name}.html").read_text("utf-8")
        drawn = re.findall(r'\.mountStatic\("(\w+)"\)', text)
        assert len(text.encode()) < 3_000_000 and len(drawn) == len(set(drawn)), name


def test_no_file_names_a_path_of_this_machine(site):
    folders = {ROOT, Path(sys.prefix), Path(sys.base_prefix, "lib"), Path.home(), Path(tempfile.gettempdir())}
    paths = "|".join(re.escape(f"{folder.as_posix()}/") for folder in folders)
    pattern = re.compile(rf"(?<![\w.])(?:{paths}|/\S{{1,80}}/site-packages/).{{0,60}}")
    files = [path for path in site.rglob("*") if path.suffix in (".html", ".ipynb")]
    found = {path.name: match[0] for path in files if (match := pattern.search(path.read_text("utf-8")))}
    assert files
    assert found == {}
