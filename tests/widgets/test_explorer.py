import threading
import time

import pytest
import torch
from torch import nn

import ddpviz
from ddpviz.course.widgets.explorer.first_steps import record_series
from ddpviz.course.widgets.on_demand import Live
from ddpviz.trace.fixes import COMPARED
from ddpviz.views.timeline.build import build_timeline

pytestmark = pytest.mark.course


@pytest.fixture(scope="module")
def explorer():
    def loss(net, batch):
        return (net(batch[0]) - net(batch[1])).square().mean()

    case = ddpviz.Case(
        model=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
        batch=lambda rank, step: torch.randn(2, 8, 4),
        loss=loss,
    )
    return ddpviz.explorer(case, fixes=("backward-each", "bypass-wrapper"), device="cpu")


def test_it_runs_only_what_it_opens_on(explorer):
    results = explorer.view().state["results"]
    assert list(results) == ["your case/bump", "your case/bump/original", "your case/bump/bypass-wrapper"]
    rows = {row["fix"]: row for row in results["your case/bump"]["rows"]}
    assert list(rows) == list(COMPARED)
    assert (rows["backward-each"]["verdict"], rows["backward-each"]["diff"]) == ("not-applicable", [])
    assert "different weights" in rows["bypass-wrapper"]["meaning"]
    catches = [rows[fix]["catch"] for fix in ("sync-off", "no-sync", "no-running-stats")]
    assert catches == ["buffers differ", "", "eval changes"]
    ran = [line[1:] for line in rows["no-sync"]["diff"] if line[0] != "-"]
    assert ran == explorer.tables["your case/bump"]["no-sync"].code.splitlines()
    bypassed = results["your case/bump/bypass-wrapper"]
    assert (bypassed["opens"], bypassed["run"]["tone"]) == ("wrapper", "warn")


def test_a_cancelled_or_failed_rerun_leaves_what_was_shown(explorer):
    live = Live(explorer)
    before = live.view.results
    thread = live.perform(lambda *rest: explorer.rerun({"world_size": 3}, *rest))
    while not live.view.running and thread.is_alive():
        time.sleep(0.01)
    live.stop.click()
    thread.join()
    assert (live.status.value, live.view.results, live.bar.layout.display) == ("Cancelled.", before, "none")

    live.perform(lambda *rest: explorer.rerun({"world_size": 99}, *rest)).join()
    assert "world_size must be" in live.status.value
    assert explorer.tables["your case/bump"].ran_on.startswith("2 ranks")


def test_the_menus_always_show_the_options_of_the_table(explorer):
    box = explorer.widget()
    (menu, button), (_, cancel, status, _) = (row.children for row in box.children[0].children)
    assert menu.label == "case's own"
    menu.value = 3
    button.click()
    cancel.click()
    for thread in threading.enumerate():
        if thread.name == "ddpviz widget":
            thread.join()
    assert (menu.label, status.value) == ("case's own", "Cancelled.")


def test_colab_gets_anywidgets_metadata(explorer, monkeypatch):
    monkeypatch.setattr("anywidget.AnyWidget._repr_mimebundle_", lambda self: ({}, {"colab": 1}))
    data, metadata = explorer._repr_mimebundle_()
    assert (metadata, "text/html" in data) == ({"colab": 1}, True)


def test_a_choice_made_during_a_rerun_waits_for_it(explorer):
    live, release, seen = Live(explorer), threading.Event(), []

    def task(choice, progress, cancel):
        progress(0, 1, "busy")
        release.wait()
        seen.append(cancel.is_set())
        return {}

    live.perform(task)
    while not live.view.running:
        time.sleep(0.01)
    thread = live.answer(explorer.choice | {"a": "original"})
    release.set()
    thread.join()
    assert seen == [False] and "your case/bump/original" in live.view.results


def test_a_series_records_what_separate_runs_do():
    case, fixes = ddpviz.case("gan"), ["original", "allow-mutation", "bypass-wrapper", "no-sync"]
    runs = record_series(case, [case.code(fix) for fix in fixes], buffer_sync="bump", device="cpu")
    for fix, run in zip(fixes, runs, strict=True):
        alone = case.run("bump", fix=fix, steps=1, device="cpu")
        ours, theirs = (build_timeline(each.trace, each.diagnosis, limit=1) for each in (run, alone))
        for part in ("headline", "setup", "error", "tracks", "findings", "outputs"):
            assert getattr(ours, part) == getattr(theirs, part), (fix, part)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ddpviz.explorer("vae"), "no case 'vae'"),
        (lambda: ddpviz.explorer(["gan", "vae"]), "no case 'vae'"),
        (lambda: ddpviz.explorer([]), "a list of names"),
        (lambda: ddpviz.explorer(nn.Linear(1, 1)), "or a ddpviz.Case"),
        (lambda: ddpviz.explorer("gan", None), "buffer_sync must be"),
        (lambda: ddpviz.explorer(fixes="no-sync"), "two fixes"),
        (lambda: ddpviz.explorer(fixes=("original", "pray")), "no fix 'pray'"),
        (lambda: ddpviz.playground("nosync"), "first must be one of"),
        (lambda: ddpviz.training_costs(steps=0), "steps must be"),
        (lambda: ddpviz.training_costs(seed="a"), "seed must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
