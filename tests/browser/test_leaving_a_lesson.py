"""Which kernels `ddpviz lab` stops, and what a lesson shows when it is opened again."""

import json
import time

import pytest
from support.browser import PATIENCE, Lab, Notebook, require
from support.kernel import wait_until

pytestmark = [pytest.mark.browser, pytest.mark.course]

CULL_SECONDS = 3
RUNS = {"timeout": PATIENCE * 1000}
WAIT = """
import os, time

def wait():
    while os.path.exists("slow"):
        time.sleep(0.05)
"""
CASE = """
import torch, ddpviz
from torch import nn

case = ddpviz.Case(
    model=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
    batch=lambda rank, step: wait() or torch.randn(2, 8, 4),
    loss=lambda net, batch: (net(batch[0]) - net(batch[1])).square().mean(),
)
"""


@pytest.fixture
def hasty_lab(page, tmp_path):
    require("jupyterlab", "jupytext", "anywidget")
    options = [
        f"--MappingKernelManager.cull_idle_timeout={CULL_SECONDS}",
        "--MappingKernelManager.cull_interval=1",
    ]
    lab = Lab(tmp_path, *options)
    yield lab
    page.goto("about:blank")
    lab.stop()


def kernels(lab):
    """Their ids, by the notebook's name."""
    return {
        each["path"].split(".")[0]: each["kernel"]["id"] for each in json.loads(lab.call("GET", "sessions"))
    }


def open_tab(page, path):
    page.evaluate(
        """async (path) => {
            const panel = await jupyterapp.commands.execute("docmanager:open", { path });
            await Promise.all([panel.context.ready, panel.sessionContext.ready]);
            await panel.sessionContext.session.kernel.info;
        }""",
        path,
    )
    page.wait_for_function("path => jupyterapp.shell.currentWidget?.context?.path === path", arg=path)
    return Notebook(page)


def close_tab(notebook):
    notebook.save()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.dispose()")


def test_only_an_abandoned_kernel_stops_and_its_widgets_keep_their_last_result(page, hasty_lab):
    from playwright.sync_api import expect

    lab, slow = hasty_lab, hasty_lab.folder / "slow"
    lab.open(page, lab.write("open.ipynb", "1"))
    cells = [WAIT + CASE, "ddpviz.playground()", "ddpviz.explorer(case, device='cpu')"]
    lesson = open_tab(page, lab.write("lesson.ipynb", *cells))
    lesson.run_all()
    output = lesson.output_of("explorer(")
    live, cancel = output.locator(".jupyter-widgets .ddpviz"), output.get_by_role("button", name="Cancel")
    live.locator('[data-fix="concatenate"]').click()
    expect(live.locator(".pane").last.locator(".source")).to_be_visible(**RUNS)
    expect(output.locator(".ddpviz:visible")).to_have_count(1)

    slow.touch()
    live.locator('[data-fix="group-norm"]').click()
    expect(live.locator(".absent")).to_contain_text("Recording")
    cancel.click()
    expect(live.locator(".absent")).to_contain_text("Cancelled.", timeout=20_000)  # before a rank's timeout

    running = open_tab(page, lab.write("running.ipynb", WAIT + "print('waiting', flush=True)\nwait()"))
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells'); }")
    expect(page.get_by_text("waiting", exact=True)).to_be_visible()
    page.evaluate(  # After a subshell's work, Jupyter takes the kernel for idle.
        """async () => {
            const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
            if (kernel.supportsSubshells) await kernel.requestCreateSubshell({}).done;
        }"""
    )
    close_tab(running)
    open_tab(page, "lesson.ipynb")
    live.get_by_role("button", name="Try again").click()
    expect(cancel).to_be_visible()
    close_tab(lesson)
    close_tab(open_tab(page, lab.write("closed.ipynb", "1")))
    wait_until(lambda: "closed" not in kernels(lab), "the kernel of a closed tab to stop")

    in_use = kernels(lab)
    assert set(in_use) == {"open", "running", "lesson"}
    slow.unlink()
    wait_until(lambda: set(kernels(lab)) == {"open"}, "the kernels to stop once their work is done")

    open_tab(page, "lesson.py")  # as a lesson is opened: through the text file that it is paired with
    output = lesson.output_of("explorer(")
    expect(output.get_by_label("Fix B")).to_have_value("concatenate")
    expect(output.locator(".pane").last.locator(".source")).to_be_visible()
    output.locator('[data-fix="no-sync"]').click()
    expect(output.locator(".absent")).to_contain_text("Run the cell")
    expect(lesson.output_of("playground").locator(".playground")).to_be_visible()
    assert "model not found" not in page.locator("#jp-main-dock-panel").inner_text()

    # As in a reload, a tab that has long been idle is away for a moment.
    page.goto("about:blank")
    time.sleep(1.2)
    assert kernels(lab)["open"] == in_use["open"]
