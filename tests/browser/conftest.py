import os
from itertools import count
from pathlib import Path

import pytest
from support.browser import DESKTOP, PATIENCE, Lab, Watched, find_chromium, require, unavailable


# Not for the session: Playwright keeps an event loop running, which would trip up later tests.
@pytest.fixture(scope="module")
def chromium():
    require("playwright")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 250)
    with sync_playwright() as playwright:
        # Where there is no GPU, Chromium would imitate one.
        browser = playwright.chromium.launch(
            executable_path=find_chromium(playwright), args=["--disable-gpu"]
        )
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """A fresh page. A request from it to another host fails the test; `page.watched` has its errors."""
    page = chromium.new_page(viewport=DESKTOP)
    page.set_default_timeout(PATIENCE * 1000)
    page.watched = Watched(page)
    yield page
    page.context.close()
    assert page.watched.outside == []


@pytest.fixture
def show(page, tmp_path):
    """show(view) opens a View's own page from file://, and returns the view's element."""
    numbers = count()

    def show(view):
        path = tmp_path / f"view{next(numbers)}.html"
        path.write_text(view.page(), encoding="utf-8")
        page.goto(path.as_uri())
        assert page.watched.errors == []
        return page.locator(".ddpviz")

    yield show
    assert page.watched.errors == []


@pytest.fixture(scope="session")
def lab_server(tmp_path_factory):
    require("jupyterlab", "jupytext", "anywidget")
    server = Lab(tmp_path_factory.mktemp("lab"))
    yield server
    server.stop()


@pytest.fixture
def lab(page, lab_server):
    """A JupyterLab that holds the lessons: `lab.open(page, name)` gives a Notebook."""
    yield lab_server
    page.goto("about:blank")
    lab_server.end_kernels()


@pytest.fixture(scope="session")
def site():
    """The built book's folder."""
    folder = Path(os.environ.get("DDPVIZ_SITE") or Path(__file__).parents[2] / "book/_build/html").resolve()
    if not (folder / "index.html").is_file():
        unavailable(f"no built book in {folder}: run `make book`, or set DDPVIZ_SITE")
    return folder


@pytest.fixture
def visit(page, site):
    """visit("notebooks/01_two_forwards.html") opens a page of the book from file://."""

    def visit(path):
        page.goto((site / path).as_uri())
        return page

    yield visit
    assert page.watched.errors == []
