"""The error decoder, on torch's real messages. $DDPVIZ_OLD_PYTHON adds those of an old release."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.browser import PHONE, serious_violations
from support.quoted_errors import QUOTED

import ddpviz
from ddpviz.course.widgets import WEB
from ddpviz.course.widgets.decoder import MAX_CHARACTERS
from ddpviz.trace.messages import MESSAGES, cure_for, is_inplace_error
from ddpviz.views.bundle import bundle

pytestmark = [pytest.mark.browser, pytest.mark.course]

BROADCAST, OPTIMIZER, OWN = "buffer-broadcast", "optimizer-step", "user-inplace"
# The true cause, and the one that the message favours. BatchNorm's weight cannot be told from its statistics.
INPLACE = {
    "batch_norm": (BROADCAST, BROADCAST),
    "batch_norm_later": (BROADCAST, BROADCAST),
    "batch_norm_first_of_four": (BROADCAST, BROADCAST),
    "batch_norm_anomaly": (BROADCAST, BROADCAST),
    "batch_norm_weight": (OPTIMIZER, None),
    "batch_norm_weight_later": (OPTIMIZER, BROADCAST),
    "layer_norm_weight_anomaly": (OPTIMIZER, OPTIMIZER),
    "mask": (BROADCAST, BROADCAST),
    "positions": (BROADCAST, BROADCAST),
    "matrix_buffer": (BROADCAST, None),
    "scalar_buffer": (BROADCAST, None),
    "replaced_buffer": (BROADCAST, OWN),
    "activation": (OWN, OWN),
    "activation_vector": (OWN, OWN),
    "own_input": (OWN, OWN),
    "linear_weight": (OPTIMIZER, OPTIMIZER),
    "conv_weight": (OPTIMIZER, None),
    # The shapes of buffers in real reports.
    "fixed_filter": (BROADCAST, None),
    "fixed_filter_anomaly": (BROADCAST, None),
    "rotary": (BROADCAST, None),
    "channel_scale": (BROADCAST, None),
    "noise_map": (BROADCAST, None),
    "relative_positions": (BROADCAST, BROADCAST),
    "stored_activation": (BROADCAST, OWN),
    "assigned_slice": (OWN, OWN),
}
OTHERS = {
    "ready_twice": "ready-twice",
    "ready_twice_checkpoint": "ready-twice",
    "unused": "unfinished-reduction",
    "graph_changed": "graph-changed",
    "second_backward": "second-backward",
    "leaf": "leaf",
    "sync_batch_norm_on_cpu": "sync-batchnorm-on-cpu",
    "graph_changed_to_unused": "graph-changed",
    "unused_output": "unused-output",
    "unused_output_in_dataclass": "unused-output",
    "static_graph_no_sync": "static-graph-no-sync",
    "chunk_view": "view",
    "no_grad_view": "view",
    "hook_view": "hook-view",
    "not_a_number": "not-a-number",
}
OTHERWISE_ON_OLD_TORCH = {"unused_output_in_dataclass", "static_graph_no_sync"}
# Steps that follow the cards' advice.
FOLLOWED = ["unused_output_in_tuple", "chunk_view_cloned", "hook_view_out_of_place"]


def make_errors(python, folder, *options):
    script = Path(__file__).parents[1] / "support/real_errors.py"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment["TORCH_DISTRIBUTED_DEBUG"] = "INFO"  # which names the parameters
    job = subprocess.run(
        [python, script, folder / "store", *options], env=environment, capture_output=True, text=True
    )
    assert job.stdout, job.stderr
    return json.loads(job.stdout)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return make_errors(sys.executable, tmp_path_factory.mktemp("errors"), "bump", "checks")


@pytest.fixture(scope="module")
def reader(chromium):
    """The decoder's logic with no drawing: reader.errors(text) and reader.readings(text)."""
    page = chromium.new_page()
    page.evaluate(f"() => {{ window.decoder = {bundle(WEB / 'paste.js', WEB / 'readings.js').script}; }}")
    page.evaluate("state => Object.assign(window, state)", ddpviz.decode().state)

    class Reader:
        def errors(self, text):
            return page.evaluate("text => decoder.findErrors(text, patterns)", text)

        def readings(self, text, is_new_torch=False):
            read = "([text, isNew]) => decoder.read(decoder.findErrors(text, patterns), fixes, isNew)"
            return page.evaluate(read, [text, is_new_torch])

        def kinds(self, text):
            return [reading["kind"] for reading in self.readings(text)]

    yield Reader()
    page.context.close()


@pytest.mark.parametrize("python", ["this", "old"])
def test_real_messages_are_read_and_the_true_cause_is_never_left_out(python, reader, real, tmp_path):
    if python == "old":
        real = make_errors(
            os.environ.get("DDPVIZ_OLD_PYTHON") or pytest.skip("no DDPVIZ_OLD_PYTHON"), tmp_path
        )
    for name, (cause, favoured) in INPLACE.items():
        if python == "old" and "Invalid scalar type" in real[name]:  # old Gloo cannot send every type
            continue
        (reading,) = reader.readings(real[name])
        offered = [suspect["id"] for suspect in [reading["likely"], *reading["others"]] if suspect]
        assert (reading["likely"] or {}).get("id") == favoured, name
        assert cause in offered and len(offered) > 1, name
    names = OTHERS.keys() - (OTHERWISE_ON_OLD_TORCH if python == "old" else set())
    assert {name: reader.kinds(real[name]) for name in names} == {name: [OTHERS[name]] for name in names}
    assert reader.errors(real["ready_twice"])[0]["names"] == ["heads.0.bias"]
    assert sorted(reader.errors(real["unused"])[0]["names"]) == ["heads.1.bias", "heads.1.weight"]
    # Each release refuses or warns of one flag.
    assert reader.kinds(real["unknown_flag"] + real["old_flag"]) in (["new-flag"], ["old-flag"])
    assert reader.kinds(real["unrelated"]) == []
    assert [real[name] for name in FOLLOWED] == [""] * len(FOLLOWED)


def test_each_message_in_the_catalogue_has_one_reading(reader):
    assert list(QUOTED) == list(MESSAGES)
    for kind, message in QUOTED.items():
        (reading,) = reader.readings(message)
        assert reading["kind"] == kind and reading["title"] and reading["advice"]
        assert "undefined" not in json.dumps(reading) and None not in reading.get("lessons", [])
    install = cure_for(QUOTED["no-gloo-device"]).splitlines()[-1].strip()
    assert install in reader.readings(QUOTED["no-gloo-device"])[0]["advice"]


def test_nobody_is_told_to_turn_on_a_flag_that_is_on(reader, real):
    assert "find_unused_parameters=True" in reader.readings(real["unused"])[0]["others"][1]["check"]
    (reading,) = reader.readings(real["unused_output"])
    assert "find_unused_parameters=True" not in json.dumps(reading)
    assert "`heads.1.weight`" in dict(reading["facts"])["Parameters"]
    assert reader.kinds(real["unused"] + real["unused_output"]) == ["unfinished-reduction", "unused-output"]


def test_from_2_12_the_broadcast_is_no_suspect(reader, real):
    causes = {name: cause for name, (cause, _) in INPLACE.items()} | {"wrapped_late": "late-wrapping"}
    for name, cause in causes.items():
        message = real[f"{name}/from 2.12"]
        assert is_inplace_error(message) == (cause != BROADCAST), name
        if cause != BROADCAST:
            (reading,) = reader.readings(message, is_new_torch=True)
            offered = [suspect["id"] for suspect in [reading["likely"], *reading["others"]] if suspect]
            assert cause in offered and "broadcast_buffers" not in json.dumps(reading), name


def test_the_checks_tell_the_suspects_apart(real):
    for name, (cause, _) in INPLACE.items():
        stays = [
            is_inplace_error(real[f"{name}/{check}"]) for check in ("broadcast off", "no ddp", "no step")
        ]
        assert stays == [cause != BROADCAST, cause != BROADCAST, cause != OPTIMIZER], name


def test_output_0_of_does_not_say_who_wrote(real):
    causes = {INPLACE[name][0] for name in INPLACE if "which is output 0 of" in real[name]}
    assert causes == {BROADCAST, OPTIMIZER, OWN}
    assert "which is output 0 of" not in real["own_input"]
    assert "CopySlices" in real["assigned_slice"]


def test_each_suspect_has_its_own_check_and_link(show, real):
    assert "[512, 1, 3, 3]] is at version 4; expected version 3" in real["fixed_filter"]
    view = show(ddpviz.decode(real["fixed_filter"], lessons_at=""))
    shown = {
        suspect.get_attribute("data-cause"): (
            suspect.locator(".check code").first.inner_text(),
            re.sub(r"\?.*#", "#", suspect.get_by_role("link").first.get_attribute("href")),
        )
        for suspect in view.locator("[data-cause]").all()
    }
    assert list(shown.items()) == [
        (BROADCAST, ("broadcast_buffers=False", "04_why_batchnorm.html#other-layers")),
        (OPTIMIZER, ("optimizer.step()", "12_look_alikes.html#a-generator-and-its-critic")),
        (OWN, ("+=", "12_look_alikes.html#a-residual-block")),
    ]


def test_the_arithmetic_matches_the_runs(reader, real):
    def why(name):
        return reader.readings(real[name])[0]["likely"]["why"]

    assert "at most twice when it was saved, and was broadcast once more" in why("batch_norm")
    assert "at most 52 times" in why("batch_norm_later")  # there were 51
    assert "broadcast 3 times more" in why("batch_norm_first_of_four")
    assert "broadcast once when it was saved" in why("positions")
    assert "nn.Linear(6, 2)" in why("linear_weight")


def prefixed(prefix):
    return lambda text: textwrap.indent(text, prefix)


def cut(width):
    """As a terminal wraps: anywhere."""
    return lambda text: "\n".join(
        line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width)
    )


def wrapped(text, width=47):
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def coloured(escape):
    return lambda text: text.replace(" ", f"{escape}[0m {escape}[1;31m")


MESSES = {
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "colour": coloured("\x1b"),
    "colour spelled out": coloured("\\x1b"),
    "colour with no escape": coloured(""),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "one line of json": lambda text: json.dumps({"message": text}),
    "wrapped at words": wrapped,
    **{f"cut at {width}": cut(width) for width in (13, 40, 61, 80, 97)},
    "a box": lambda text: "\n".join(f"│ {line:50} │" for line in wrapped(text).splitlines()),
    **{
        f"wrapped behind {prefix!r}": lambda text, prefix=prefix: prefixed(prefix)(wrapped(text))
        for prefix in (
            *("> ", "E   ", "[rank3]: ", "[default1]:[rank5]: ", " 2: ", "[1,0]<stderr>:", "node07: "),
            *("(RayTrainWorker pid=41, ip=10.0.0.2) ", "2025-03-01T10:00:00.123Z ", "trainer-1  | "),
            "2025-03-01 10:00:00,123 - ERROR - ",
        )
    },
    "prefixed, then cut": lambda text: cut(53)(prefixed("[rank1]: ")(text)),
    "among progress bars": lambda text: f" 10%|█  | 1/10\r 20%|██ | 2/10{text}Epoch 3: loss 0.25\n",
}


@pytest.mark.parametrize("mess", MESSES)
def test_a_messy_paste_reads_like_a_clean_one(mess, reader, real):
    for name in ("batch_norm_anomaly", "batch_norm_later", "mask", "linear_weight", "ready_twice", "unused"):
        clean, messy = reader.errors(real[name]), reader.errors(MESSES[mess](real[name]))
        assert [error | {"ranks": []} for error in messy] == clean != [], name


def test_interleaved_ranks_are_taken_apart_and_repeats_fold(reader, real):
    names = {0: "batch_norm", 1: "activation", 10: "batch_norm"}
    ranks = [
        prefixed(f"[rank{rank}]: ")(wrapped(real[name].splitlines()[-1])) for rank, name in names.items()
    ]
    lines = sorted(pair for rank in ranks for pair in enumerate(rank.splitlines()))
    errors = reader.errors("\n".join(line for _, line in lines))
    assert sorted((error["shape"], error["ranks"]) for error in errors) == [([4], [0, 10]), ([8, 3], [1])]


def test_a_rank_is_named_only_where_the_paste_does(reader, real):
    spawned = f"-- Process 1 terminated with the following error:\n{real['batch_norm']}"
    assert reader.errors(spawned)[0]["ranks"] == [1]
    assert reader.errors(f"[rank2]: loading\n{real['batch_norm']}")[0]["ranks"] == []


def test_echoes_come_after_the_error_that_caused_them(reader, real):
    echo = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:40312"
    summary = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"
    paste = "\n".join([echo, real["batch_norm"], real["unused"], summary])
    assert reader.kinds(paste) == ["inplace", "unfinished-reduction", "lost-peer", "launcher"]


def test_timeouts(reader):
    # As users report them: NCCL needs GPUs.
    nccl = "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=22, OpType=BROADCAST,"
    assert reader.errors(nccl) == [{"kind": "timeout", "operation": "BROADCAST", "ranks": [2]}]
    assert reader.kinds("Timed out waiting 1800000ms for recv operation to complete") == ["timeout"]


def test_it_claims_no_more_than_a_partial_message_shows(reader, real):
    line = real["batch_norm_later"].splitlines()[-1]
    oldest_wording = line.partition(": [")[0]
    for part in (oldest_wording, line.partition(" expected")[0], line[line.index("is at") :]):
        (reading,) = reader.readings(part)
        assert reading["likely"] is None and "Missing" in dict(reading["facts"])
    (cut_in_a_number,) = reader.readings(line.partition("3 instead")[0])
    assert "cut short" in dict(cut_in_a_number["facts"])["Versions"]
    assert reader.readings(line.replace("54", "5"))[0]["likely"] is None
    assert reader.errors(f"{oldest_wording}\n{line}") == reader.errors(line)
    on_gpu = "[torch.cuda.FloatTensor [2048]] is at version 4; expected version 3 instead"
    assert reader.readings(on_gpu)[0]["likely"]["id"] == BROADCAST


def test_anomaly_mode_is_credited_only_to_its_own_error(reader, real):
    first, second = reader.errors(real["batch_norm_anomaly"] + real["activation"])
    assert "BatchNorm" in first["saver"] and "saver" not in second


@pytest.mark.parametrize(
    "text",
    ["Dear all,\nmy loss is NaN.", "relu(inplace=True)", "is at version 3", "thread error", "\x00\x1b["],
)
def test_other_text_is_not_read_as_an_error(reader, text):
    assert reader.errors(text) == []


def test_the_largest_pastes_are_read(reader, real):
    room = MAX_CHARACTERS - len(real["batch_norm"]) - 1
    for filler in ("step 1: loss 0.5\n", "[", "> ", "torch.", real["batch_norm"]):
        paste = f"{filler * (room // len(filler))}\n{real['batch_norm']}"
        assert [error["shape"] for error in reader.errors(paste)] == [[4]]


def test_the_box(page, show, real):
    view = show(ddpviz.decode(examples={"Twice": real["ready_twice"]}, lessons_at="lessons/"))
    box, cards, status = (
        view.get_by_label("Paste your error"),
        view.locator(".card"),
        view.get_by_role("status"),
    )
    box.focus()
    page.keyboard.insert_text(prefixed("[rank1]: ")(real["batch_norm"]))
    assert view.locator(".likely").get_attribute("data-cause") == BROADCAST
    assert "Saved at 3, found at 4" in cards.inner_text()
    assert cards.get_by_role("link").first.get_attribute("href").startswith("lessons/01_two_forwards.html")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")  # PyTorch 2.12 or later
    assert view.locator(f".likely, [data-cause={BROADCAST}]").count() == 0 and cards.count() == 1
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert cards.get_attribute("data-kind") == "ready-twice"
    box.fill("<img src=x onerror=alert(1)>")
    assert "no error here" in status.inner_text() and view.locator("img, .card").count() == 0
    box.fill(
        "\n".join(f"[torch.FloatTensor [{n}]] is at version 3; expected version 2 instead" for n in range(20))
    )
    assert cards.count() == 8 and "20 different" in status.inner_text()
    view.get_by_role("button", name="Clear").click()
    assert cards.count() == 0 and status.inner_text() == ""


def test_bad_input_is_refused_clearly(show):
    view = show(ddpviz.decode("kept"))
    view.locator("textarea").evaluate(
        """(box, size) => {
            const clipboardData = new DataTransfer();
            clipboardData.setData("text", "x".repeat(size));
            box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
        }""",
        MAX_CHARACTERS + 1,
    )
    assert "reads up to 2,000,000" in view.get_by_role("status").inner_text()
    assert view.locator("textarea").input_value() == "kept"
    with pytest.raises(ValueError, match="reads up to 2,000,000"):
        ddpviz.decode("x" * (MAX_CHARACTERS + 1))
    with pytest.raises(TypeError, match="not NoneType"):
        ddpviz.decode(None)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_accessible_and_fits_a_phone(page, show, real, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size(PHONE)
    paste = real["batch_norm_anomaly"] + real["unused"] + "Connection closed by peer </script>"
    assert show(ddpviz.decode(RuntimeError(paste))).locator(".card").count() == 3
    assert serious_violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
