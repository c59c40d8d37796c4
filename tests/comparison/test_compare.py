import threading

import pytest

import ddpviz
from ddpviz.comparison.rows import Row
from ddpviz.trace.fixes import COMPARED


def verdicts(table):
    return {row.fix: row.verdict for row in table.rows}


@pytest.fixture(scope="module")
def gan():
    return ddpviz.compare(ddpviz.case("gan"), "bump", device="cpu")


def test_every_remedy_on_gan(gan):
    exact = "sync-off no-sync module-after-first one-call backward-each clone-buffers allow-mutation"
    expected = dict.fromkeys(COMPARED, "fails") | {"bypass-wrapper": "wrong"}
    expected |= dict.fromkeys([*exact.split(), "no-running-stats"], "exact")
    expected |= dict.fromkeys(
        ["concatenate", "sync-batchnorm", "group-norm", "instance-norm"], "changes-training"
    )
    assert verdicts(gan) == expected
    assert all("inplace operation" in row.error for row in gan if row.verdict == "fails")


def test_side_effects_have_columns_of_their_own(gan):
    assert not gan["sync-off"].buffers_agree
    assert gan["no-sync"].buffers_agree
    assert not gan["bypass-wrapper"].weights_agree
    assert gan["clone-buffers"].eval_distance < 1e-9
    assert gan["no-running-stats"].eval_distance > 0.01


def test_only_sync_batchnorm_gives_what_one_device_would(gan):
    assert gan["sync-batchnorm"].one_device_distance < 1e-9
    assert gan["sync-off"].one_device_distance > 0.1
    assert "nn.SyncBatchNorm.convert_sync_batchnorm" in gan["sync-batchnorm"].code


def test_traffic_is_counted(gan):
    from ddpviz.course.cases.gan import Discriminator, Generator

    judge, maker = (8 * sum(p.numel() for p in net().parameters()) for net in (Discriminator, Generator))
    logging = 2 * 8
    assert (gan["bypass-wrapper"].collectives, gan["bypass-wrapper"].bytes) == (1, logging)
    assert gan["sync-off"].bytes == 2 * judge + maker + logging
    assert gan["backward-each"].bytes - gan["clone-buffers"].bytes == judge
    assert gan["sync-off"].collectives < gan["no-sync"].collectives < gan["sync-batchnorm"].collectives
    assert gan["sync-off"].step_seconds > 0


def test_a_row_holds_the_code_that_ran(gan):
    row = gan["no-sync"]
    assert "+        with discriminator.no_sync():" in row.diff.split("\n")
    assert [line[1:] for line in row.diff.split("\n") if line[0] != "-"] == row.code.splitlines()
    assert "broadcast_buffers=False" in gan["sync-off"].diff
    assert "def replace_batch_norm" in gan["group-norm"].helpers
    run = row.run(steps=1)
    assert (run.outcome, run.trace.buffer_sync) == ("ok", "bump")
    assert run.trace.sources["<gan>"] == row.code
    assert gan["clone-output"].run().outcome == "error"


def test_both_forms_label_what_is_not_real(gan):
    for form in (str(gan), gan._repr_html_()):
        assert "Compared in 3 steps, in float64." in form
        assert ("emulated" in form) == (ddpviz.installed_buffer_sync() != "bump")
    assert str(gan).startswith("The original fails")


def test_an_original_that_needs_no_fix_is_said_so_first():
    seen = []
    table = ddpviz.compare(
        ddpviz.case("gan"),
        "preserve",
        fixes=["bypass-wrapper"],
        world_size=1,
        progress=lambda *a: seen.append(a),
    )
    assert str(table).startswith("The original needs no fix")
    assert verdicts(table) == {"bypass-wrapper": "exact"}  # one rank has nobody to diverge from
    assert seen == [(1, 2, "original"), (2, 2, "bypass-wrapper")]


@pytest.mark.course
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet", {"concatenate": "exact"}),  # both inputs are equal
        ("triplet3d", {"no-sync": "exact", "one-call": "exact", "backward-each": "not-applicable"}),
        (
            "early-exit",
            {
                "backward-each": "fails",
                "one-call": "exact",
                "concatenate": "changes-training",
                "sync-batchnorm": "changes-training",
            },
        ),
        (
            "cyclegan",
            {"no-sync": "exact", "one-call": "exact", "concatenate": "fails", "bypass-wrapper": "wrong"},
        ),
    ],
)
def test_the_other_cases(name, expected):
    table = ddpviz.compare(ddpviz.case(name), "bump", fixes=expected)
    assert verdicts(table) == expected
    assert all(row.one_device_distance < 1e-9 for row in table if row.fix == "sync-batchnorm")


@pytest.mark.course
def test_the_copied_resnet_fails_with_its_reports_numbers():
    table = ddpviz.compare(ddpviz.case("resnet"), "bump", fixes=["original"])
    assert "[2048]] is at version 4; expected version 3" in table["original"].error


def test_cancelling_stops_it_midway():
    cancel = threading.Event()
    with pytest.raises(ddpviz.Cancelled):
        ddpviz.compare(ddpviz.case("gan"), "bump", cancel=cancel, progress=lambda *a: cancel.set())


@pytest.mark.parametrize(
    ("numbers", "verdict"),
    [
        ({"reason": "No."}, "not-applicable"),
        ({"error": "Boom"}, "fails"),
        ({"gradient_error": 2e-9, "weight_spread": 0, "distance": 0}, "wrong"),
        ({"gradient_error": 0, "weight_spread": 2e-9, "distance": 0}, "wrong"),
        ({"gradient_error": float("nan"), "weight_spread": 0, "distance": 0}, "wrong"),
        ({"gradient_error": 0, "weight_spread": 0, "distance": 2e-9}, "changes-training"),
        ({"gradient_error": 5e-10, "weight_spread": 0, "distance": 5e-10, "buffer_spread": 1}, "exact"),
    ],
)
def test_the_verdict_follows_from_the_numbers(numbers, verdict):
    assert Row(fix="sync-off", **numbers).verdict == verdict


def test_an_error_stays_text_in_html(gan):
    from dataclasses import replace

    row = Row(fix="original", error="<script>alert(1)</script>")
    html = replace(gan, rows=[row], original=row)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"case": "gan"}, "compare takes"),
        ({"fixes": ["sync-of"]}, "no fix 'sync-of'"),
        ({"fixes": []}, "empty"),
        ({"steps": 2}, "at least 3"),
        ({"world_size": 0}, "world_size"),
        ({"buffer_sync": "old"}, "buffer_sync"),
        ({"progress": True}, "progress"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ddpviz.compare(**{"case": ddpviz.case("gan")} | options)


@pytest.mark.gpu
def test_on_gpus_sync_batchnorm_is_torchs_own():
    row = ddpviz.compare(ddpviz.case("gan"), "bump", fixes=["sync-batchnorm"], device="cuda").rows[0]
    assert "nn.SyncBatchNorm.convert_sync_batchnorm" in row.code
    assert row.one_device_distance < 1e-9
    assert row.verdict == "changes-training"
