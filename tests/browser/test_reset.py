"""The opening page's advice on starting a lesson afresh, followed in a real JupyterLab."""

import pytest

pytestmark = [pytest.mark.browser, pytest.mark.course, pytest.mark.slow]

LESSON = "03_what_ddp_does"
MINE = "# My own notes"


def test_a_learner_starts_afresh_and_can_open_the_old_copy(lab, page):
    notebook = lab.open(page, f"{LESSON}.py")
    original = notebook.cells()[0]["source"]
    page.evaluate(
        "text => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(text)", MINE
    )
    notebook.save()
    page.get_by_role("menuitem", name="File", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Close and Shut Down").click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    page.locator(".jp-NotebookPanel").wait_for(state="detached")

    def open_again(name):
        page.locator(".jp-DirListing-item").get_by_text(name, exact=True).dblclick()
        page.wait_for_function(
            "name => { const at = jupyterapp.shell.currentWidget?.context; return at?.path === name && at.isReady; }",
            arg=name,
        )
        return notebook.cells()[0]["source"]

    assert "`!ddpviz reset 1`" in open_again("00_start_here.py")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.ready")
    cell = {"cell_type": "code", "source": "!ddpviz reset 3"}
    page.evaluate("cell => { jupyterapp.shell.currentWidget.model.sharedModel.insertCell(0, cell); }", cell)
    page.evaluate("() => { jupyterapp.shell.currentWidget.content.activeCellIndex = 0; }")
    notebook.command("notebook:run-cell")
    assert f"{LESSON}_old1.py and {LESSON}_old1.ipynb" in str(notebook.cells()[0]["outputs"])

    notebook.command("filebrowser:refresh")
    assert open_again(f"{LESSON}.py") == original
    assert open_again(f"{LESSON}_old1.py") == MINE
