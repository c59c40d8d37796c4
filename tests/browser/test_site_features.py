"""The landing page, the menu, search, the cheat sheet and the downloads, in the built book."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.browser import PHONE

import ddpviz

pytestmark = [pytest.mark.site, pytest.mark.browser, pytest.mark.course]

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
LANDING = "book/index.html"


def test_the_first_two_screens_hold_the_cause_the_fixes_and_a_timeline(page, site):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto((site / "index.html").as_uri())
    page.wait_for_url(f"**/{LANDING}")

    def bottom(locator):
        box = locator.bounding_box()
        return box["y"] + box["height"]

    cause, fixes, timeline = page.locator(".cause"), page.locator(".fix"), page.locator(".ddpviz").first
    assert len(re.findall(r"\.(?:\s|$)", cause.inner_text())) == 3
    assert bottom(fixes.first) <= 800
    assert fixes.locator("button.copybtn").count() == fixes.count() == 2
    assert bottom(timeline.locator(".chart")) <= 1600
    timeline.get_by_role("button", name="Go to the write").click()
    assert "b = model(right)" in timeline.locator(".source").inner_text()
    assert "saved version 3" in timeline.locator(".sentence").inner_text()


def test_a_fix_is_copied_as_it_stands(page, visit):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit(LANDING).locator(".fix button.copybtn").first.click()
    assert (
        page.evaluate("navigator.clipboard.readText()").strip() == "model = DDP(net, broadcast_buffers=False)"
    )


def test_the_landing_page_has_the_packaged_snippet(visit):
    snippet = Path(ddpviz.__file__).parent.joinpath("cli", "snippet.txt").read_text("utf-8")
    shown = visit(LANDING).locator("#find-the-buffer-on-an-old-release pre")
    assert shown.text_content().strip() == snippet.strip()


def test_a_result_waits_for_the_prediction(page, visit):
    visit("notebooks/01_two_forwards.html")
    error = page.locator(".cell_output", has_text="modified by an inplace operation").first
    assert not error.is_visible()
    assert error.locator("xpath=preceding-sibling::*").first.is_visible()  # the code that is asked about
    waiting = page.locator(".predict-first").count()
    page.locator(".question li > button").first.click()
    assert error.is_visible() and page.locator(".predict-first").count() == waiting - 1
    page.reload()
    page.get_by_role("button", name="Show it without answering").first.click()
    assert error.is_visible()
    page.reload()
    page.emulate_media(media="print")
    assert error.is_visible()


def test_lesson_1_gives_the_flag_of_each_release(visit):
    text = visit("notebooks/01_two_forwards.html").locator("article").first.text_content()
    assert all(words in text for words in ("broadcast_buffers=False", "forward_sync_buffers=False", "2.12"))


def test_the_printed_command_installs_the_download_with_its_lessons(page, visit, tmp_path):
    section = visit("book/install.html").locator("#from-this-site")
    command = section.locator("pre").text_content().splitlines()[0]
    with page.expect_download() as download:
        section.get_by_role("link", name="Download ddpviz").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    arguments = [word.strip('"') for word in command.split()[1:]]
    apart = ["--quiet", "--no-deps", "--no-index", "--target", "installed"]
    subprocess.run([sys.executable, *arguments, *apart], cwd=tmp_path, check=True)
    for lesson in [*NOTEBOOKS.glob("*.py"), *NOTEBOOKS.glob("mysteries/*.py")]:
        assert (tmp_path / "installed/ddpviz/lessons" / lesson.relative_to(NOTEBOOKS)).is_file()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    subprocess.run([sys.executable, "-m", "ddpviz", "snippet"], env=environment, check=True, cwd=tmp_path)


def test_the_archive_holds_every_lesson(site):
    names = zipfile.ZipFile(site / "downloads/ddpviz-lessons.zip").namelist()
    assert sorted(Path(name).stem for name in names) == sorted(path.stem for path in NOTEBOOKS.glob("*.py"))


def test_the_menu_opens_on_a_phone_and_marks_the_core(page, visit):
    page.set_viewport_size(PHONE)
    visit(LANDING).locator(".bd-header-article .primary-toggle").click()
    core = page.locator(".bd-docs-nav a", has_text=re.compile("★$"))
    assert [text.split(".")[0] for text in core.all_inner_texts()] == ["1", "2", "6"]
    core.first.click()
    page.wait_for_url("**/01_two_forwards.html")


@pytest.mark.parametrize(("paper", "scheme"), [("A4", "light"), ("Letter", "dark")])
def test_the_cheat_sheet_prints_on_one_page_in_dark_ink(page, visit, paper, scheme):
    page.emulate_media(color_scheme=scheme)
    pdf = visit("book/reference/cheat-sheet.html").pdf(format=paper)
    assert len(re.findall(rb"/Type\s*/Page\b", pdf)) == 1
    page.emulate_media(media="print")
    inks = page.locator(".panel :is(p, pre, span, strong)").evaluate_all(
        "all => all.map(each => getComputedStyle(each).color)"
    )
    assert max(sum(map(int, re.findall(r"\d+", ink)[:3])) / 3 for ink in inks) < 128


@pytest.mark.parametrize("handout", ["paper", "quiz"])
def test_a_handout_prints_on_one_page_and_its_answers_on_another(page, visit, handout):
    def pages():
        return [len(re.findall(rb"/Type\s*/Page\b", page.pdf(format=paper))) for paper in ("A4", "Letter")]

    visit(f"book/workshop/{handout}.html")
    assert pages() == [1, 1]
    page.locator("article summary").click()
    assert pages() == [2, 2]


def test_the_printed_quiz_has_room_for_each_written_answer(page, visit):
    page.set_viewport_size({"width": 710, "height": 1000})  # A4 within its margins
    page.emulate_media(media="print")
    step, writers = (room.bounding_box() for room in visit("book/workshop/quiz.html").locator(".room").all())
    line = 96 / 25.4 * 7  # ruled paper has 7 mm
    assert step["height"] >= 6 * line and step["width"] >= 600 and writers["height"] >= line


def test_each_lesson_is_there_as_a_notebook(site):
    import jupytext
    import nbformat

    for lesson in NOTEBOOKS.glob("*.py"):
        notebook = nbformat.read(site / f"notebooks/{lesson.stem}.ipynb", 4)
        nbformat.validate(notebook)
        assert f'href="{lesson.stem}.ipynb" download' in (site / f"notebooks/{lesson.stem}.html").read_text(
            "utf-8"
        )
        assert notebook.metadata.kernelspec.name == "python3"
        code = [cell.source for cell in jupytext.read(lesson).cells if cell.cell_type == "code"]
        assert [cell.source for cell in notebook.cells if cell.cell_type == "code"][-len(code) :] == code
        prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
        for target in re.findall(r"\]\((\w+\.\w+)[)#]", prose):
            assert (site / "notebooks" / target).is_file()


def test_a_download_runs_in_an_empty_folder_and_brings_its_scripts(site, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    notebook = nbformat.read(site / "notebooks/14_your_own_script.ipynb", 4)
    # As far as its first run. The lessons' own tests run the rest.
    del notebook.cells[
        next(at for at, cell in enumerate(notebook.cells) if "= ddpviz.explain(" in cell.source) + 1 :
    ]
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    for script in NOTEBOOKS.glob("mysteries/*.py"):
        assert (tmp_path / "mysteries" / script.name).read_text("utf-8") == script.read_text("utf-8")


def test_a_wordy_table_stacks_on_a_phone_with_its_headings(page, visit):
    visit("book/reference/causes.html")
    cells = page.locator("article table tbody tr").first.locator("td")

    def left_edges():
        return {cell.bounding_box()["x"] for cell in cells.all()}

    assert len(left_edges()) == cells.count() >= 3
    page.set_viewport_size(PHONE)
    assert len(left_edges()) == 1
    assert "What happened" in cells.nth(1).evaluate("cell => getComputedStyle(cell, '::before').content")
