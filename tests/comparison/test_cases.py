import re

import pytest

import ddpviz
from ddpviz.course.cases.reported_cases import NAMES
from ddpviz.trace.events import Forward
from ddpviz.trace.fixes import COMPARED

course = pytest.mark.course

# Shape, version and expected version, as each report gives them.
REPORTED = {
    "resnet": (2048, 4, 3),
    "gan": (256, 3, 2),
    "triplet3d": (1024, 5, 4),
    "early-exit": (128, 4, 3),
    "cyclegan": (512, 9, 8),
}


def numbers(run):
    found = re.search(r"\[(\d+)\]\] is at version (\d+); expected version (\d+)", run.error or "")
    return found and tuple(map(int, found.groups()))


def line_of(run, finding):
    return run.trace.sources[finding.file].split("\n")[finding.line - 1].strip()


@pytest.mark.parametrize(
    ("name", "layer", "line"),
    [
        ("resnet", "layer4.2.bn3.", "second = model(images)"),
        ("gan", "6.", "on_fake = discriminator(fake.detach())"),
        ("triplet3d", "blocks.4.4.", "positive = model(positives)"),
        ("early-exit", "exit2.0.1.", "final = model(images, exit=3)"),
        ("cyclegan", "layer4.downsample.1.", "mr_code = encoder(mr)"),
    ],
)
def test_each_raises_its_reports_message(name, layer, line):
    case = ddpviz.case(name)
    run = case.run("bump", device="cpu")
    assert numbers(run) == REPORTED[name]
    assert run.trace.world_size == (3 if name == "early-exit" else 2)
    finding = run.findings[0]
    assert (finding.cause, finding.severity) == ("buffer-broadcast", "error")
    assert finding.tensor.startswith(layer)
    assert run.trace.sources[finding.file] == case.loop_source
    assert line_of(run, finding) == line


@pytest.mark.parametrize("name", NAMES)
def test_each_runs_under_preserve(name):
    run = ddpviz.case(name).run("preserve", record=False)
    assert run.outcome == "ok"
    assert all(weights == run.results[0] for weights in run.results)


@course
@pytest.mark.parametrize("name", NAMES)
def test_the_repair_trains_every_model_alike_on_all_ranks(name):
    case = ddpviz.case(name)
    early = case.run("bump", fix="repair", steps=1)
    late = case.run("bump", fix="repair", steps=4, skew=0.5, record=False)
    assert early.findings == []
    assert all(weights == late.results[0] for weights in late.results)
    assert all(late.results[0][model] != weights for model, weights in early.results[0].items())
    assert "nan" not in late.outputs[0]


@pytest.mark.parametrize(
    ("name", "options", "fails"),
    [
        ("resnet", {"data_parallel": True}, False),
        ("gan", {"no_ddp": True}, False),
        ("gan", {"no_batchnorm": True}, False),
        ("gan", {"single_call": True}, False),
        ("gan", {"fix": "sync-batchnorm"}, False),
        ("gan", {"fix": "sync-batchnorm", "world_size": 1}, True),
        ("triplet3d", {"data_parallel": True}, False),
        ("triplet3d", {"four_calls": True}, True),
        ("cyclegan", {"no_ddp": True}, False),
        ("cyclegan", {"fix": "sync-off"}, False),
    ],
)
def test_side_observations(name, options, fails):
    run = ddpviz.case(name).run("bump", device="cpu", record=False, steps=1, **options)
    assert (run.outcome, numbers(run)) == (("error", REPORTED[name]) if fails else ("ok", None))


@pytest.mark.parametrize(
    ("name", "blamed"), [("early-exit", "model(images, exit=2)"), ("cyclegan", "to_ct(encoder(ct))")]
)
def test_anomaly_mode_blames_the_reader(name, blamed):
    run = ddpviz.case(name).run("bump", device="cpu", record=False, anomaly_mode=True)
    output = run.outputs[run.trace.first_failed]
    assert numbers(run) == REPORTED[name]
    assert "BatchNormBackward" in output
    assert blamed in output


@pytest.mark.parametrize(("buffer_sync", "fix"), [("preserve", "original"), ("bump", "sync-off")])
def test_early_exits_second_error(buffer_sync, fix):
    run = ddpviz.case("early-exit").run(buffer_sync, fix=fix, find_unused_parameters=True)
    assert "mark a variable ready only once" in run.error
    assert run.findings[0].cause == "ready-twice"
    assert re.search(r"with name (exit2\.\S+)", run.error)[1] in run.findings[0].tensors


def test_early_exits_third_error_needs_a_graph_that_changes():
    case = ddpviz.case("early-exit")
    assert case.run("preserve", static_graph=True, record=False).outcome == "ok"
    run = case.run("preserve", static_graph=True, changing_graph=True, steps=3)
    assert "Your training graph has changed" in run.error
    assert run.findings[0].cause == "static-graph-changed"
    assert run.findings[0].tensor.startswith("exit2.")


def test_a_backward_for_each_exit_leaves_parameters_unused():
    run = ddpviz.case("early-exit").run("bump", fix="backward-each")
    assert "finished reduction" in run.error
    assert run.findings[0].cause == "unused-parameters"


@course
@pytest.mark.parametrize("wrapper", ["encoder", "to_ct", "to_mr"])
def test_cyclegan_needs_each_wrapper_that_its_repair_changes(wrapper):
    from dataclasses import replace

    from ddpviz.comparison.training_loop import Data

    case = ddpviz.case("cyclegan")
    fewer = replace(case, repair_only=tuple(set(case.repair_only) - {wrapper})).code("repair")
    assert numbers(case.start(fewer, Data(1), buffer_sync="bump", record=False))


def test_cyclegan_as_reported_never_trains_its_encoder():
    case = ddpviz.case("cyclegan")
    early, late = (case.run("preserve", steps=steps, record=False).results[0] for steps in (1, 2))
    assert [model for model in early if early[model] == late[model]] == ["encoder"]
    assert len(early) == 7


@pytest.mark.parametrize("name", NAMES)
def test_every_fix_and_switch_changes_the_code(name):
    case = ddpviz.case(name)
    finds_unused = "find_unused_parameters=True" in case.loop_source
    already_so = {"original", "find-unused", "find_unused_parameters"} if finds_unused else {"original"}
    variants = {switch: case.code(**{switch: True}) for switch in case.switches}
    variants |= {fix: case.code(fix) for fix in COMPARED if (name, fix) != ("triplet3d", "backward-each")}
    for variant, code in variants.items():
        compile(code, variant, "exec")
        assert (code == case.loop_source) == (variant in already_so), variant


@pytest.mark.parametrize(
    ("name", "switch", "holds", "refused"),
    [
        (
            "resnet",
            "single_call",
            lambda code: "second" not in code,
            "one-call backward-each concatenate repair",
        ),
        ("gan", "single_call", lambda code: "on_fake" not in code, "one-call concatenate"),
        ("triplet3d", "four_calls", lambda code: "negatives.flip(0)" in code, "backward-each"),
        ("early-exit", "changing_graph", lambda code: re.search("if .*warming_up:", code), ""),
        ("cyclegan", "step_encoder", lambda code: "e_optimizer.step()" in code, ""),
    ],
    ids=NAMES,
)
def test_no_fix_erases_a_switch(name, switch, holds, refused):
    case = ddpviz.case(name)
    assert list(case.own_switches) == [switch] and not holds(case.code())
    for fix in [*COMPARED, "repair"]:
        if fix in refused.split():
            with pytest.raises(ValueError, match=r"do not go together|does not apply"):
                case.code(fix, **{switch: True})
        else:
            assert holds(case.code(fix, **{switch: True})), fix


def test_a_switch_and_a_fix_of_the_same_lines_both_hold():
    assert "on_fake" not in ddpviz.case("gan").code("backward-each", single_call=True)
    options = {"fix": "backward-each", "find_unused_parameters": True, "changing_graph": True}
    events = ddpviz.case("early-exit").run("bump", world_size=1, **options).trace.ranks[0].events
    assert [event.step for event in events if isinstance(event, Forward)] == [0, 0, 1, 1, 1]
    four = ddpviz.case("triplet3d").run("bump", fix="one-call", four_calls=True, steps=1, record=False)
    assert four.outcome == "ok"


def test_no_sync_groups_forwards_by_model_and_by_backward():
    gan, cyclegan = (ddpviz.case(name).code("no-sync") for name in ("gan", "cyclegan"))
    assert gan.count("no_sync") == 1
    assert "with discriminator.no_sync():\n            on_real = discriminator(real)\n        on_fake" in gan
    assert "with encoder.no_sync(), to_ct.no_sync():\n            cycled_ct" in cyclegan
    assert "with encoder.no_sync():\n            same_ct = to_ct(encoder(ct))\n        same_mr" in cyclegan


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dcgan", {}, "Choose from: resnet, gan"),
        ("gan", {"fix": "pray"}, "no fix 'pray'"),
        ("gan", {"no_bn": True}, "no switch 'no_bn'"),
        ("gan", {"no_ddp": "yes"}, "True or False"),
        ("gan", {"no_ddp": True, "fix": "no-sync"}, "needs DDP"),
        ("gan", {"single_call": True, "fix": "concatenate"}, "do not go together"),
        ("gan", {"no_batchnorm": True, "fix": "group-norm"}, "do not go together"),
        ("gan", {"steps": 0}, "steps must be"),
        ("gan", {"batch_size": 2.5}, "batch_size must be"),
        ("gan", {"skew": float("nan")}, "skew must be"),
        ("triplet3d", {"fix": "backward-each"}, "needs all three embeddings"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ddpviz.case(name).run(**options)
