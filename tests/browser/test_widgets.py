"""The fix explorer and the playground, on a bare page, in JupyterLab and in the book."""

import re
import threading

import pytest
from support.browser import PATIENCE, PHONE, is_dark, serious_violations

import ddpviz

pytestmark = [pytest.mark.browser, pytest.mark.course]

# Small, so that every fix takes a moment. A file named "slow" holds the ranks up, for Cancel to find them.
OWN_CASE = """
import os, time, torch, ddpviz
from torch import nn

def batch(rank, step):
    while os.path.exists("slow"):
        time.sleep(0.05)
    return torch.randn(2, 8, 4)

case = ddpviz.Case(
    model=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
    batch=batch,
    loss=lambda net, batch: (net(batch[0]) - net(batch[1])).square().mean(),
)
"""
LIVE = ".jupyter-widgets .ddpviz"  # a saved copy follows it, unseen
RUNS = {"timeout": PATIENCE * 1000}


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


def chip(view, fix, verdict=None):
    group = view.get_by_role("group", name=verdict, exact=True) if verdict else view
    return group.locator(f'button[data-fix="{fix}"]')


def pick(view, group, option):
    view.get_by_role("group", name=group, exact=True).get_by_role("radio", name=option, exact=True).check()


def check_looks(page, view):
    """Light and dark, wide and on a phone. Returns with the phone's size."""
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        assert is_dark(view) == (scheme == "dark")
        assert serious_violations(page) == []
        page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.search(r"undefined|\[object|\bnull\b|\bfalse\b", view.locator(".content").inner_text())


def test_the_explorer_with_no_kernel(page, show):
    names = {}
    exec(OWN_CASE, names)
    explorer = ddpviz.explorer(names["case"], device="cpu")
    explorer.results_for(explorer.choice | {"b": "bypass-wrapper"}, lambda *_: None, threading.Event())
    view = show(explorer.view())
    a, b = view.locator(".pane").all()
    expect(b.locator("ins")).to_contain_text("broadcast_buffers=False")
    expect(view.locator(".other-name")).to_contain_text("From PyTorch 2.13")
    expect(a.locator(".finding").first).to_contain_text("Wrap with broadcast_buffers=False")
    a.get_by_role("button", name="Next step").click()
    step = a.locator(".count").inner_text()

    chip(view, "bypass-wrapper", "Wrong").press("Enter")
    expect(chip(view, "bypass-wrapper")).to_be_focused()
    expect(b.locator(".meaning")).to_contain_text("different weights")
    expect(b.locator("ins")).to_contain_text("model.module")
    expect(b.locator(".picture")).to_have_attribute("data-picture", "wrapper")
    expect(b.locator(".finding").first).to_be_visible()
    expect(a.locator(".count")).to_have_text(step)
    view.get_by_text("Every measurement").press("Enter")
    expect(view.locator(".measurements tr")).to_have_count(1 + view.locator(".chip").count())
    assert a.locator(".timeline").bounding_box()["y"] == b.locator(".timeline").bounding_box()["y"]
    check_looks(page, view)
    assert a.bounding_box()["x"] == b.bounding_box()["x"]

    view.get_by_label("Fix B").select_option("backward-each")
    expect(b.locator(".meaning")).to_contain_text("does not split")
    expect(b.locator(".timeline, .absent")).to_have_count(0)
    view.get_by_role("radio", name="up to 2.11").press("ArrowRight")
    expect(view.locator(".overview")).to_contain_text("not run when this copy was saved")


def drive_playground(view):
    told = view.get_by_role("status")
    expect(view.locator(".code")).to_contain_text("b = model(right)")
    expect(view.locator(".timeline")).to_have_count(0)
    view.get_by_role("button", name="are averaged").press("Enter")
    expect(told).to_contain_text("Not quite It raises the in-place error", **RUNS)
    expect(view.locator(".source .current")).to_contain_text("b = model(right)")

    view.get_by_role("radio", name="plain").first.press("ArrowRight")
    pick(view, "Second call", "no_sync")
    expect(view.locator(".code").get_by_text("with model.no_sync():")).to_have_count(2)
    expect(view.locator(".timeline")).to_have_count(0)
    view.get_by_role("button", name="not averaged").click()
    expect(told).to_contain_text("Right It runs, but", **RUNS)
    expect(view.locator(".outcome")).to_contain_text("Ran, with wrong gradients")
    expect(view.locator(".score")).to_contain_text("1 of 2")

    expect(view.locator(".other-name")).to_be_hidden()
    pick(view, "Buffer broadcast", "off")
    for release in ("from 2.12", "up to 2.11"):
        pick(view, "PyTorch", release)
        expect(view.locator(".code")).to_contain_text("DDP(net, broadcast_buffers=False)")
        expect(view.locator(".other-name")).to_contain_text("forward_sync_buffers")
    pick(view, "Buffer broadcast", "on")
    view.get_by_role("button", name="Just show me").click()
    expect(view.locator(".timeline")).to_be_visible(**RUNS)


def test_the_playground_with_no_kernel(page, show):
    playground = ddpviz.playground()
    both = playground.choice | {"first": "no_sync", "second": "no_sync"}
    playground.results_for(both, lambda *_: None, threading.Event())
    view = show(playground.view())
    drive_playground(view)
    check_looks(page, view)


def test_both_run_live_in_jupyterlab(page, lab):
    cells = [OWN_CASE, "ddpviz.playground()", "ddpviz.explorer(case, device='cpu')"]
    notebook = lab.open(page, lab.write("widgets.ipynb", *cells))
    notebook.run_all()
    drive_playground(notebook.output_of("ddpviz.playground()").locator(LIVE))

    output = notebook.output_of("ddpviz.explorer(")
    view, cancel = output.locator(LIVE), output.get_by_role("button", name="Cancel")
    chip(view, "concatenate", "Changes training").click()
    expect(view.locator(".pane").last.locator(".source")).to_be_visible(**RUNS)
    expect(view.locator(".pane").last.locator("ins").nth(1)).to_contain_text("torch.cat")

    ranks = output.get_by_label("World size")
    (lab.folder / "slow").touch()
    try:
        expect(ranks.locator("option:checked")).to_have_text("case's own")
        ranks.select_option("1")
        output.get_by_role("button", name="Run again").click()
        expect(output.locator(".widget-hprogress")).to_be_visible()
        cancel.click()
        expect(output).to_contain_text("Cancelled.")
        expect(cancel).to_be_hidden()
        expect(ranks.locator("option:checked")).to_have_text("case's own")

        output.get_by_role("button", name="Run again").click()
        expect(cancel).to_be_visible()
        notebook.command("notebook:interrupt-kernel")
        expect(output).to_contain_text("Cancelled.")
    finally:
        (lab.folder / "slow").unlink()
    expect(view.locator(".ran")).to_contain_text("2 ranks")

    ranks.select_option("1")
    output.get_by_role("button", name="Run again").click()
    expect(view.locator(".ran")).to_contain_text("1 rank,", **RUNS)
    expect(chip(view, "sync-batchnorm", "Fails")).to_be_visible()
    expect(view.get_by_label("Fix B")).to_have_value("concatenate")
    pick(view, "PyTorch", "from 2.12")
    expect(view.locator(".headline")).to_contain_text("needs no fix", **RUNS)
    notebook.use_theme(dark=True)
    assert is_dark(view)
    assert serious_violations(page) == []

    (lab.folder / "slow").touch()
    try:
        chip(view, "group-norm").click()
        expect(view.locator(".absent")).to_contain_text("Recording")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(view.locator(".absent")).to_contain_text("Run the cell again")
        expect(cancel).to_be_hidden()
    finally:
        (lab.folder / "slow").unlink()


def test_progress_shows_in_a_cell(page, lab):
    notebook = lab.open(
        page, lab.write("progress.ipynb", OWN_CASE, "ddpviz.compare(case, fixes=['no-sync'])")
    )
    (lab.folder / "slow").touch()
    try:
        page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells'); }")
        expect(notebook.output_of("ddpviz.compare(").locator("progress")).to_be_visible(**RUNS)
    finally:
        (lab.folder / "slow").unlink()
    expect(notebook.output_of("ddpviz.compare(").locator("table")).to_be_visible(**RUNS)
    expect(page.locator(".jp-OutputArea progress")).to_have_count(0)


@pytest.mark.site
def test_the_book_has_every_case_behaviour_and_fix(site, visit):
    path = "book/every-fix.html"
    page = visit(path)
    view = page.locator(".ddpviz:has(.explorer)")
    for case in ("resnet", "gan", "triplet3d", "early-exit", "cyclegan"):
        pick(view, "Case", case)
        for behaviour, headline in {"up to 2.11": "original fails", "from 2.12": "needs no fix"}.items():
            pick(view, "PyTorch", behaviour)
            expect(view.locator(".headline")).to_contain_text(headline)
            seen = view.evaluate(
                """({ shadowRoot: root }) => [...root.querySelectorAll(".chip")].map((chip) => {
                    chip.click();
                    const text = (part) => root.querySelector(`.pane:last-child ${part}`)?.textContent;
                    return [chip.dataset.fix, text(".meaning .badge"), text(".outcome .badge")];
                })"""
            )
            timelines = {"Fails": "Raised an error", "Wrong": "Ran, with wrong gradients"}
            for fix, verdict, outcome in seen:
                expected = (
                    None if verdict == "Not applicable" else timelines.get(verdict, "Ran without error")
                )
                assert outcome == expected, (case, behaviour, fix)
    assert serious_violations(page) == []
    assert (site / path).stat().st_size < 3e6


def by_the_rules(first, second, mode, sync, buffer_sync):
    """What the lessons say that a step does."""
    if first == second == "no_grad":
        return "other"
    sync_between = sync == "on" and first in ("plain", "module") and second != "module"
    if sync_between and buffer_sync == "bump":
        return "inplace"
    return "together" if "plain" in (first, second) else "apart"


@pytest.mark.site
def test_the_book_has_every_step_of_the_playground(site, visit):
    path = "notebooks/15_playground.html"
    page = visit(path)
    view = page.locator(".ddpviz:has(.playground)")
    drive_playground(view)
    seen = view.evaluate(
        """({ shadowRoot: root }) => {
            let all = [[]];
            for (const group of root.querySelectorAll(".switcher")) {
                all = all.flatMap((step) => [...group.querySelectorAll("input")].map((it) => [...step, it]));
            }
            return all.map((step) => {
                step.forEach((one) => one.click());
                root.querySelector(".caption button").click();
                const answers = [...root.querySelectorAll(".predict > button")];
                return [step.map((one) => one.value), answers.findIndex((each) => each.matches(".good"))];
            });
        }"""
    )
    outcomes = ["together", "apart", "inplace", "other"]
    assert len(seen) == 128
    assert seen == [[step, outcomes.index(by_the_rules(*step))] for step, _ in seen]
    assert serious_violations(page) == []
    assert (site / path).stat().st_size < 3e6
