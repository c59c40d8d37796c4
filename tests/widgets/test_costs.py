from contextlib import nullcontext

import pytest

import ddpviz

pytestmark = pytest.mark.course


def test_the_figures_draw_the_runs_and_tell_the_ranks_apart_without_colour():
    costs = ddpviz.training_costs(steps=4)
    accuracy, statistics = costs.plot_accuracy(), costs.plot_statistics()
    for axes, ranks in zip(accuracy.axes, costs.checks.values(), strict=True):
        assert [list(line.get_ydata()) for line in axes.lines] == [
            [100 * check.accuracy for check in rank] for rank in ranks
        ]
        assert [line.get_linestyle() for line in axes.lines] == ["-", "--"]
    assert [len(axes.lines) for axes in statistics.axes] == [2, 2, 2, 2, 0] * 2
    for shown in (repr(costs), accuracy._repr_html_(), statistics.description):
        assert "CPU kernels that ddpviz supplies" in shown


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    from ddpviz.course.widgets.training_costs.digits import load

    ours = [
        (*(16 * image).tolist(), int(label)) for part in load(0) for image, label in zip(*part, strict=True)
    ]
    theirs = [(*image, label) for image, label in zip(*load_digits(return_X_y=True), strict=True)]
    assert sorted(ours) == sorted(theirs)


def test_it_shows_its_progress(monkeypatch):
    from ddpviz.course.widgets.training_costs import costs

    seen = []
    monkeypatch.setattr(costs, "progress_in_cell", lambda: nullcontext(lambda *call: seen.append(call[:2])))
    ddpviz.training_costs(steps=1)
    assert seen == [(done, 10) for done in range(11)]
