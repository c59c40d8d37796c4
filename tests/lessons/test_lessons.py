"""Each lesson runs in a fresh kernel. Its claims then run in that kernel, and its solutions last.

claims/<lesson>.py asserts every outcome that the lesson's prose states, and tries wrong answers.
"""

import ast
import re
from pathlib import Path

import pytest
from support.lessons import execute, exercises, keep_for_book, reply, solutions

HERE = Path(__file__).parent
NOTEBOOKS = HERE.parents[1] / "notebooks"
PAGES = sorted(NOTEBOOKS.glob("[0-9]*.py"))
LESSONS = [page for page in PAGES if not page.name.startswith(("00", "15"))]
CORE = ("01_two_forwards", "02_version_counters", "06_choosing_a_fix")

pytestmark = pytest.mark.course


def read(path):
    import jupytext

    return jupytext.read(path)


@pytest.mark.lesson
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "path",
    [pytest.param(page, id=page.stem, marks=() if page.stem in CORE else pytest.mark.slow) for page in PAGES],
)
def test_lesson_runs_and_is_true(path, monkeypatch, pytestconfig):
    from nbformat.v4 import new_code_cell

    if for_book := pytestconfig.getoption("for_book"):
        monkeypatch.setenv("DDPVIZ_BOOK_BUILD", "1")
    notebook = read(path)
    own_cells, solved = list(notebook.cells), solutions(notebook)
    starters = [cell for cell, _ in exercises(notebook)]
    claims = [] if path.name.startswith("00") else [HERE / "claim_tools.py", HERE / "claims" / path.name]
    notebook.cells += [*(new_code_cell(file.read_text()) for file in claims), *solved]

    execute(notebook, NOTEBOOKS, monkeypatch)

    noise = [
        each.text for cell in own_cells for each in cell.get("outputs", []) if each.get("name") == "stderr"
    ]
    assert noise == []
    for cell in starters:
        assert reply(cell).startswith("Not yet."), cell.source
        assert "Checking it raised" not in reply(cell)
    for cell in solved:
        assert reply(cell).startswith("Correct."), (cell.source, reply(cell))
    if for_book:
        notebook.cells = own_cells
        keep_for_book(notebook, path)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_lesson_follows_the_pattern(path):
    notebook = read(path)
    assert "<b>Objectives</b>" in notebook.cells[0].source
    assert "## Key points" in notebook.cells[-1].source
    questions = [cell for cell in notebook.cells if "ddpviz.question(" in cell.source]
    assert questions
    for cell in questions:  # its source gives the answer away
        assert cell.source.startswith("ddpviz.question(")
        assert cell.metadata["jupyter"]["source_hidden"] and "remove-input" in cell.metadata["tags"]
    assert len(list(exercises(notebook))) >= 2
    for cell, after in exercises(notebook):
        assert ast.unparse(ast.parse(cell.source).body[-1]).startswith("ddpviz.check(")
        assert "<summary>Hint</summary>" in after


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_a_lesson_uses_plain_code_and_the_course_words(path):
    cells = read(path).cells
    prose, code = (
        " ".join(cell.source for cell in cells if cell.cell_type == kind) for kind in ("markdown", "code")
    )
    assert not re.search(r"inspect\.signature|\*\*sync_off|\bexec\(", code)
    assert not re.search(r"\brais\w+ (a tensor's|the|its) (version|counter)", prose)
    if not path.name.startswith("01"):
        assert not re.search(r"""`['"](bump|preserve)['"]`""", prose)
    if 'device="cpu"' in code:
        assert "CPU" in prose


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_to_lessons_and_saving_changes_nothing(path):
    import jupytext

    text = path.read_text()
    for target in re.findall(r"\]\((?!https://)([^)#\s]+\.(?:py|md|ipynb|html))", text):
        assert (NOTEBOOKS / target).is_file()
    notebook = read(path)
    config = jupytext.config.load_jupytext_config(str(path))
    assert jupytext.writes(notebook, "py:percent", config=config) == text
