"""What the timeline says about real runs."""

import re
from itertools import pairwise

import pytest
from support.shown_runs import RUNS, shown

import ddpviz
from ddpviz.views.timeline.build import build_timeline


def timeline_of(name, tensor=None):
    run = shown(name)
    return build_timeline(run.trace, run.diagnosis, tensor)


def track_of(name, tensor=None):
    return timeline_of(name, tensor).tracks[0]


def columns_of(name, tensor=None):
    return track_of(name, tensor).drawing.columns


def marks(column):
    return [(cell.bumped, cell.changed) for cell in column.cells]


def test_the_counters_lead_to_the_numbers_in_torchs_message():
    track = track_of("bump")
    found, saved = map(int, re.search(r"version (\d+); expected version (\d+)", shown("bump").error).groups())
    assert [frame.label for frame in track.frames] == [
        "wrap",
        "broadcast",
        "forward 1",
        "broadcast",
        "forward 2",
        "backward",
    ]
    assert [column.cells[0].version for column in track.drawing.columns] == [
        saved - 1,
        saved,
        saved,
        found,
        found,
        found,
    ]
    broken = [bar for bar in track.drawing.bars if bar.fate == "broken"]
    assert [(bar.lane, bar.start, bar.hit, bar.end) for bar in broken] == [(0, 2, 3, 5), (1, 2, 3, 5)]
    assert broken[0].verdict == f"{found}, not {saved}"
    assert f"at version {saved}, but it is at version {found}" in track.frames[-1].sentence


def test_it_opens_on_the_tensor_at_fault_before_the_write():
    track = track_of("bump")
    assert track.label == shown("bump").findings[0].tensor
    assert (track.start, track.target, track.target_name) == (0, 3, "the write")
    assert [frame.code for frame in track.frames[2:5]] == ["a = model(left)", *["b = model(right)"] * 2]


def test_a_bump_and_a_change_of_value_are_told_apart():
    columns = columns_of("bump")
    assert marks(columns[1]) == [(True, False), (True, False)]  # a broadcast of equal values
    assert marks(columns[2]) == [(False, True), (False, True)]  # BatchNorm's own update
    assert marks(columns[3]) == [(True, False), (True, True)]  # the sender's value stays
    assert marks(columns_of("preserve")[3]) == [(False, False), (False, True)]


def test_a_sync_carries_rank_zeros_values_to_the_others():
    column = columns_of("bump")[3]
    sender, receiver = column.panels[0].rows
    assert (column.flow, column.source) == ("broadcast", 0)
    assert receiver.before != sender.before == sender.after == receiver.after


def test_a_wrap_shows_a_parameter_and_a_buffer_and_an_all_reduce_a_gradient():
    columns = columns_of("healthy", "1.running_var")
    assert [panel.title for panel in columns[0].panels] == ["`1.running_var`", "parameter `0.weight`"]
    reduction = next(column for column in columns if column.kind == "allreduce")
    first, second = reduction.panels[0].rows
    assert reduction.aside and reduction.panels[0].title.startswith("gradient of")
    assert first.before != second.before and first.after == second.after


def test_a_changed_value_is_wrong_only_where_backward_reads_it():
    wrong, harmless = timeline_of("wrong"), timeline_of("preserve")
    assert (wrong.tone, harmless.tone) == ("warn", "good")
    assert [bar.fate for bar in wrong.tracks[0].drawing.bars if bar.hit is not None] == ["harmless", "wrong"]
    assert "on rank 1 it reads a changed value" in wrong.tracks[0].frames[5].sentence
    assert {bar.fate for bar in harmless.tracks[0].drawing.bars} == {"harmless", "intact"}
    assert "never reads it" in harmless.tracks[0].frames[5].sentence


def test_a_healthy_run_opens_on_a_buffer_with_nowhere_to_jump():
    track = track_of("healthy")
    assert (track.role, track.start, track.target) == ("buffer", 0, None)
    assert {bar.fate for bar in track.drawing.bars} == {"intact"}


def test_only_a_write_moves_a_parameter_even_when_its_transpose_is_saved():
    columns = columns_of("healthy", "0.weight")
    for earlier, column in pairwise(columns):
        assert column.cells[0].bumped == (column.kind == "step")
        assert column.kind == "step" or column.cells[0].value == earlier.cells[0].value


def test_one_rank_and_no_ddp():
    assert "even with no other rank" in track_of("one rank").frames[3].sentence
    assert [column.kind for column in columns_of("no ddp")] == ["forward", "forward", "backward"]


def test_batchnorms_own_update_is_not_offered_as_the_write():
    assert track_of("no ddp").target is None
    assert columns_of("preserve")[track_of("preserve").target].kind == "sync"


def test_an_activation_is_followed_from_its_save():
    track = track_of("activation")
    assert [frame.label for frame in track.frames[:2]] == ["exp", "add_"]
    assert [column.cells[0].value for column in track.drawing.columns[:2]] == ["2.72", "3.72"]
    assert (track.role, track.frames[track.target].code) == ("activation", "y += 1")


def test_other_models_are_folded_away_and_named():
    track = track_of("two models")
    assert track.label.startswith("Sequential: ")
    assert [column.kind for column in track.drawing.columns].count("forward") == 2
    assert any("calls of Linear" in note for note in track.notes)
    assert track_of("two models", "Linear: weight").label == "Linear: weight"


def test_the_users_own_collectives_show_their_values():
    reduction, broadcast = columns_of("collectives")
    assert [(row.before, row.after) for row in reduction.panels[0].rows] == [
        ("1 1 1", "3 3 3"),
        ("2 2 2", "3 3 3"),
    ]
    assert (broadcast.source, broadcast.panels[0].rows[0].after) == (1, "11 11 11")


def test_a_step_of_one_rank_gets_a_column_of_its_own():
    track = track_of("uneven")
    ((at, alone),) = [(at, column) for at, column in enumerate(track.drawing.columns) if None in column.cells]
    assert alone.cells[0] is None and alone.detail == ".module"
    assert track.frames[at].sentence.startswith("Only on rank 1")


def test_a_hang_says_where_each_rank_waits():
    track = track_of("hang")
    assert [cell.note for cell in track.drawing.columns[track.target].cells] == [
        "waits in broadcast",
        "waits in barrier",
    ]


def test_a_reducer_error_follows_the_parameter_that_it_waits_for():
    track = track_of("unused")
    assert track.label == "spare"
    assert "waiting for the gradient of `spare`" in " ".join(frame.sentence for frame in track.frames)
    assert "Expected to have finished reduction" in track.frames[track.target].sentence


def test_a_fault_among_dropped_events_is_still_shown():
    track = track_of("long")
    assert shown("long").trace.ranks[0].dropped
    assert "mul_(2)" in track.frames[track.target].code
    assert "wrong" in {bar.fate for bar in track.drawing.bars}
    assert "gap" in {column.kind for column in track.drawing.columns}
    assert any("no longer kept" in note for note in track.notes)


def test_an_unrecorded_run_says_so():
    timeline = timeline_of("not recorded")
    assert timeline.tracks == [] and "record=False" in timeline.notes[0]
    assert "modified by an inplace operation" in timeline.error


def test_an_unknown_tensor_gets_suggestions():
    with pytest.raises(ValueError, match=r"no tensor named 'running_var'\. Try '1\.running_var'"):
        timeline_of("bump", "running_var")


@pytest.mark.parametrize("name", RUNS)
def test_every_track_is_whole(name):
    timeline = timeline_of(name)
    assert timeline.setup == shown(name).trace.setup
    for track in timeline.tracks:
        steps = range(len(track.frames))
        assert track.start in steps and track.target in [None, *steps]
        for frame, column in zip(track.frames, track.drawing.columns, strict=True):
            assert frame.sentence and len(column.cells) == len(timeline.ranks)
        assert all(
            0 <= bar.start <= (bar.hit or bar.start) <= bar.end < len(steps) for bar in track.drawing.bars
        )


def test_resnet_50_reads_like_one_layer():
    run = ddpviz.case("resnet").run(buffer_sync="bump")
    view = run.timeline()
    assert len(view.page().encode()) < 1_000_000
    assert len(view.state["tracks"][0]["frames"]) == len(track_of("bump").frames)
    assert "Folded away" in view.state["notes"][0]
    assert run.timeline("layer2.0.bn1.running_var").state["tracks"][0]["label"] == "layer2.0.bn1.running_var"
