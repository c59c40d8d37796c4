"""What each picture draws for real runs, and which one a run opens on."""

import re
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support.shown_runs import MORE_RUNS, RUNS, net, shown
from torch.nn.parallel import DistributedDataParallel

import ddpviz
from ddpviz.trace import Diagnosis
from ddpviz.trace import events as ev
from ddpviz.views.pictures import PICTURES, build_pictures
from ddpviz.views.scenes import place_of


def built(run, name=None):
    return build_pictures(run.trace, run.diagnosis, name)


def scene(run_name, name):
    (picture,) = (each for each in built(shown(run_name)).pictures if each.name == name)
    return picture.scenes[0]


def at_fault(found):
    """The sentence and the source line that a scene opens on."""
    step = found.frames[found.target]
    return step.sentence, step.excerpt.lines[step.line - step.excerpt.first].strip()


@pytest.mark.parametrize(
    ("name", "opens"),
    [
        ("bump", "timeline"),
        ("healthy", "timeline"),
        ("not recorded", "timeline"),
        ("activation", "graph"),
        ("stepped", "graph"),
        ("checkpoint", "timeline"),
        ("teacher", "wrapper"),
        ("bypass", "wrapper"),
        ("unused", "reducer"),
        ("ready twice", "reducer"),
        ("static graph", "reducer"),
        ("hang", "collectives"),
        ("left early", "collectives"),
    ],
)
def test_a_run_opens_on_the_picture_that_fits(name, opens):
    run = shown(name)
    assert run.picture().state["opens"] == opens
    assert str(run) == run.text() == run.picture(opens).text


def test_a_hang_opens_on_the_collectives_whatever_was_found():
    run = shown("hang")
    unknown = replace(run.findings[0], cause="a-new-cause")
    for findings in ([], [unknown], shown("bump").findings):
        assert build_pictures(run.trace, Diagnosis(findings, [], True)).opens == "collectives"


@pytest.mark.parametrize("name", RUNS | MORE_RUNS)
def test_every_picture_is_drawn_or_says_why_not(name):
    run = shown(name)
    for picture in built(run).pictures[1:]:
        assert bool(picture.absent) != bool(picture.scenes)
        for each in picture.scenes:
            assert 0 <= each.target < len(each.frames)
            assert all(re.fullmatch(r"[A-Z`].*[.”]", step.sentence) for step in each.frames)
        text = run.picture(picture.name).text
        assert picture.question in text and re.fullmatch(r"[ -~\n]*", text.replace("é", ""))


def test_an_unknown_picture_is_refused_with_the_names():
    with pytest.raises(ValueError, match=r"no picture 'lanes'.*'collectives'"):
        shown("bump").picture("lanes")


def test_a_trace_of_format_1_says_what_it_cannot_give():
    run = ddpviz.load(Path(__file__).parents[1] / "trace" / "format-1.json")
    absent = {each.name: each.absent for each in built(run).pictures}
    assert "earlier ddpviz" in absent["graph"] and "earlier ddpviz" in absent["reducer"]
    assert not (absent["timeline"] or absent["wrapper"] or absent["collectives"])
    assert all(run.picture(name).page() for name in PICTURES)


@pytest.mark.parametrize(
    ("name", "tone", "words"),
    [
        ("caught", "bad", "which your code caught"),
        ("collectives", "info", "nothing was checked"),
        ("healthy", "good", "without error"),
    ],
)
def test_only_a_checked_and_healthy_run_is_headed_in_green(name, tone, words):
    report = built(shown(name)).run
    assert report.tone == tone and words in report.headline


def test_a_run_that_recorded_nothing_is_not_headed_in_green():
    report = built(ddpviz.run(lambda rank: None, world_size=1)).run
    assert (report.tone, report.headline) == ("info", "Ran, but nothing was checked")


def test_the_flag_carries_over_from_the_call_before():
    first, second, backward, _ = scene("no_sync", "wrapper").drawing.rows
    assert (first.manner, first.flag, second.flag) == ("no_sync", False, True)
    assert [row.boxes[0].title for row in (first, second)] == ["broadcast", "skipped"]
    assert (second.rail, backward.rail, backward.boxes[1].title) == ("start", "end", "all-reduce")
    recorded = [each for each in shown("no_sync").trace.ranks[0].events if isinstance(each, ev.Forward)]
    assert [first.flag, second.flag] == [each.broadcast_due for each in recorded[1:3]]


def test_a_last_forward_under_no_grad_prepares_no_all_reduce():
    found = scene("teacher", "wrapper")
    assert not any(row.rail for row in found.drawing.rows)
    sentence, line = at_fault(found)
    assert (
        "diverge" in sentence
        and "forward 1 ran under `no_sync`, and forward 2 ran under `no_grad`" in sentence
    )
    assert line == "optimizer.step()"


def test_the_second_broadcast_overwrites_what_the_first_forward_saved():
    first, second, backward = scene("bump", "wrapper").drawing.rows
    assert (first.boxes[1].saved.version, first.boxes[1].saved.hit) == (3, second.boxes[0].at)
    assert (second.boxes[0].hit, second.boxes[0].version, backward.boxes[0].check) == (
        "broken",
        4,
        "4, not 3",
    )


def test_backward_walks_through_the_second_forward_into_the_first():
    found = scene("bump", "graph")
    first, second = (node for node in found.drawing.nodes if node.saved)
    assert [(node.title, node.check) for node in (first, second)] == [
        ("batch_norm", "4, not 3"),
        ("batch_norm", "4 = 4"),
    ]
    assert first.at < found.drawing.write.at < second.at < second.reached < first.reached == found.target
    assert found.drawing.nodes[first.parents[0]].reached is None
    assert "is at version 4; expected version 3" in shown("bump").error


def test_the_graph_tells_every_write_that_leads_to_the_version_in_the_error():
    def spare_forwards(rank):
        model = DistributedDataParallel(net())
        outputs = [model(batch) for batch in torch.randn(7, 8, 4)]
        (outputs[0] + outputs[1]).sum().backward()

    run = ddpviz.run(spare_forwards, buffer_sync="bump", device="cpu")
    (found,) = (each.scenes[0] for each in built(run).pictures if each.name == "graph")
    assert "is at version 9; expected version 4" in run.error
    told = re.findall(r"goes from (\d) to (\d)", " ".join(frame.sentence for frame in found.frames))
    assert told == [("4", "5"), ("5", "6"), ("6", "7"), ("7", "9")]
    later = [each.text.split(",")[0] for each in found.drawing.write.later]
    assert later == ["again before forward 4", "again before forward 5", "and 2 more writes"]


@pytest.mark.parametrize(
    ("name", "writer", "check"),
    [
        ("activation", "add_", "1, not 0"),
        ("stepped", "optimizer step", "2, not 1"),
        ("wrong", "broadcast", "wrong value"),
    ],
)
def test_the_graph_names_the_write(name, writer, check):
    drawing = scene(name, "graph").drawing
    assert drawing.write.title == writer
    assert [node.check for node in drawing.nodes if node.tone in ("bad", "warn")] == [check]


def test_a_graph_that_reaches_back_past_a_step_keeps_the_two_forwards_apart():
    drawing = scene("carried state", "graph").drawing
    assert [outline.title for outline in drawing.outlines] == ["step 1, forward 1", "step 2, forward 1"]
    assert [node.title for node in drawing.nodes] == ["linear", "linear", "sum"]


def test_the_timeline_puts_a_checkpoints_recomputation_before_backwards_check():
    track = built(shown("checkpoint")).run.tracks[0]
    assert [frame.label for frame in track.frames] == ["exp", "add_", "backward"]
    assert track.frames[track.target].sentence.startswith("During backward, `add_` writes")
    assert [bar.verdict for bar in track.drawing.bars] == ["1, not 0"]


def test_a_write_in_another_cell_is_placed_there():
    here, there = ev.Where("<cell 2>", 6), ev.Where("<cell 1>", 6)
    assert (place_of(here, here), place_of(there, here)) == ("line 6", "line 6 of another cell")


@pytest.mark.course
def test_resnet_50_folds_to_the_path_that_matters():
    run = ddpviz.case("resnet").run(buffer_sync="bump")
    nodes = built(run).pictures[1].scenes[0].drawing.nodes
    assert len(nodes) <= 6
    assert sum(int(node.title.split()[0]) if node.folded else 1 for node in nodes) > 170
    assert [node.detail for node in nodes if node.tone == "bad"] == ["layer4.2.bn3"]
    assert len(run.picture().page().encode()) < 3e6


@pytest.mark.parametrize(
    ("name", "parameter", "ticks"),
    [
        ("unused", "spare", ["missing"]),
        ("ready twice", "early.", ["unused", "again"]),
        ("static graph", "early.", ["unused", "again"]),
    ],
)
def test_the_checklist_marks_the_parameter_at_fault(name, parameter, ticks):
    found = scene(name, "reducer")
    (entry,) = (each for bucket in found.drawing.buckets for each in bucket.entries if each.fault)
    assert entry.name.startswith(parameter) and entry.name in shown(name).findings[0].tensors
    assert [tick.kind for tick in entry.ticks if tick.until is None] == ticks
    assert f"`{entry.name}`" in at_fault(found)[0]
    assert all(bucket.leaves is None for bucket in found.drawing.buckets)


def test_full_buckets_leave_one_by_one_as_the_real_all_reduces_do():
    buckets = scene("buckets", "reducer").drawing.buckets
    assert [{entry.name[0] for entry in bucket.entries} for bucket in buckets] == [{"2"}, {"1"}, {"0"}]
    assert [bucket.leaves for bucket in buckets] == [1, 2, 3]
    made = [each for each in shown("buckets").trace.ranks[0].events if isinstance(each, ev.AllReduce)]
    assert made[-1].collectives == len(buckets)


def test_the_lanes_end_at_the_first_pair_that_does_not_match():
    found = scene("hang", "collectives")
    *matched, last = found.drawing.columns
    assert {column.tone for column in matched} == {"good"}
    assert [(cell.op, cell.kind) for cell in last.cells] == [("broadcast", 0), ("barrier", 1)]
    assert at_fault(found)[1] == "model(torch.randn(8, 4))"


def test_the_lanes_show_the_rank_that_never_comes():
    last = scene("left early", "collectives").drawing.columns[-1]
    assert [cell.op or cell.detail for cell in last.cells] == [
        "broadcast",
        "broadcast",
        "has finished",
        "broadcast",
    ]


def test_the_lanes_show_both_sides_of_a_deadlock():
    _, *stuck = scene("both send", "collectives").drawing.columns
    assert [[cell.waits for cell in column.cells] for column in stuck] == [[True, False], [False, True]]


def test_the_wrapper_says_that_ranks_diverge_only_where_a_finding_does():
    (picture,) = (
        each
        for each in build_pictures(shown("teacher").trace, Diagnosis([], [], True)).pictures
        if each.name == "wrapper"
    )
    assert not any("diverge" in step.sentence or step.tone == "warn" for step in picture.scenes[0].frames)


def test_each_rank_normalises_its_own_batch_and_loses_its_running_mean():
    drawing = scene("no_sync", "batch").drawing
    batches = drawing.iterations[0]
    assert len(batches.rings) == 4
    for ring, strip in zip(batches.rings, batches.strips, strict=True):
        assert len(strip.samples) == 8 and ring.mean == pytest.approx(sum(strip.samples) / 8, abs=1e-5)
    leader, follower = (line.points for line in drawing.lines)
    assert leader[1].value == pytest.approx(0.1 * batches.rings[0].mean, abs=1e-5)
    ((own, overwritten),) = (pair for pair in zip(leader, follower, strict=True) if pair[1].overwritten)
    assert overwritten.value == own.value and not own.overwritten


def test_runs_side_by_side_in_any_picture():
    view = ddpviz.side_by_side({"fixed": shown("no_sync"), "trap": shown("teacher")}, picture="wrapper")
    assert [side["pictures"]["opens"] for side in view.state] == ["wrapper", "wrapper"]
    with pytest.raises(ValueError, match="Only the timeline"):
        ddpviz.side_by_side({"a": shown("bump")}, "1.running_mean", picture="graph")
