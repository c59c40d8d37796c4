"""What `which_batch` measures on real ranks."""

import re

import pytest

import ddpviz
from ddpviz.course.widgets.which_batch.measure import SIZES, SKEWS
from ddpviz.course.widgets.which_batch.widget import measured


def worst(way, skew, size):
    return max(measured()[1][0][way, skew, size].distances.values())


def test_the_rings_follow_the_means_that_each_layer_used():
    scenes = ddpviz.which_batch().state["scenes"]
    spans = {"one-device": (2, 1), "sync-batch-norm": (2, 1), "concatenation": (1, 2)}
    for way, by_skew in scenes.items():
        for scene in (scene for by_size in by_skew for scene in by_size):
            (batches,) = scene["drawing"]["iterations"]
            for ring in batches["rings"]:
                (top, bottom), (left, right) = ring["rows"], ring["columns"]
                assert (bottom - top + 1, right - left + 1) == spans.get(way, (1, 1))
                inside = [
                    value
                    for strip in batches["strips"]
                    if top <= strip["row"] <= bottom and left <= strip["column"] <= right
                    for value in strip["samples"]
                ]
                mean = None if way == "group-norm" else pytest.approx(sum(inside) / len(inside), abs=0.01)
                assert ring["mean"] == mean


def test_only_sync_batch_norm_and_group_norm_give_one_devices_gradients():
    for skew in SKEWS:
        for size in SIZES:
            assert max(worst(way, skew, size) for way in ("sync-batch-norm", "group-norm")) < 1e-9
            assert min(worst(way, skew, size) for way in ("ddp", "concatenation")) > 0.01
            assert worst("broadcast-off", skew, size) == pytest.approx(worst("ddp", skew, size))


def test_skew_and_small_batches_move_the_gradients_further():
    assert worst("ddp", 0, 32) < min(worst("ddp", 0, 2), worst("ddp", 4, 32))


@pytest.mark.parametrize(
    ("way", "words"),
    [("ddp", "keeps only rank 0's"), ("broadcast-off", "drift apart"), ("sync-batch-norm", "equal")],
)
def test_the_text_says_what_becomes_of_the_running_mean(way, words):
    text = ddpviz.which_batch(way).text
    assert words in text and "emulated" in text


def test_each_way_shows_its_own_code_with_no_helper():
    scenes = ddpviz.which_batch().state["scenes"]
    code = {way: "\n".join(each[0][0]["frames"][0]["excerpt"]["lines"]) for way, each in scenes.items()}
    assert len(set(code.values())) == len(code)
    assert "DDP(net, broadcast_buffers=False)" in code["broadcast-off"]
    for text in code.values():
        bare_calls = set(re.findall(r"(?<![.\w])(\w+)\(", re.sub("#.*", "", text)))
        assert "model = " in text and bare_calls <= {"DDP", "model"}


def test_a_choice_that_was_not_measured_is_refused():
    with pytest.raises(ValueError, match="batch_size must be one of 2, 4, 8, 16, 32, not 7"):
        ddpviz.which_batch(batch_size=7)
