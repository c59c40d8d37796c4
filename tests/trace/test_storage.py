import json
from pathlib import Path

import pytest

import ddpviz

SCRIPT = Path(__file__).parents[1] / "scripts" / "reported" / "sensor_pairs.py"


@pytest.fixture(scope="module")
def run():
    return ddpviz.explain(SCRIPT, buffer_sync="preserve", max_steps=1)


@pytest.fixture
def saved(run, tmp_path):
    path = tmp_path / "mon résumé.json"
    run.save(path)
    return path


def test_a_saved_run_loads_with_its_findings(run, saved):
    assert list(map(str, ddpviz.load(saved).findings)) == list(map(str, run.findings)) != []
    assert json.loads(saved.read_bytes())["version"] == 4


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_trace_of_each_format_opens_whole(version):
    file = Path(__file__).with_name(f"format-{version}.json")
    run, stored = ddpviz.load(file), json.loads(file.read_bytes())
    assert (stored["version"], stored["trace"]["sources"]) == (version, run.trace.sources)
    (finding,) = run.findings
    assert (finding.cause, finding.severity, finding.tensor, finding.line) == (
        "buffer-broadcast",
        "wrong",
        "spread",
        28,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editor_may_have_saved_it_again(saved, encoding):
    trace = ddpviz.load(saved).trace
    saved.write_text(json.dumps(json.loads(saved.read_bytes()), indent=2), encoding, newline="\r\n")
    assert ddpviz.load(saved).trace == trace


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1, 2]", "not a ddpviz trace"),
        (lambda text: '{"cells": []}', "not a ddpviz trace"),
        (lambda text: text.replace('"version":4,', '"version":5,', 1), "newer ddpviz"),
        (lambda text: text.replace('"kind":"sync"', '"kind":"sink"'), "damaged.*sink"),
        (lambda text: text.replace('"world_size":2', '"world_size":1'), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(saved, damage, message):
    saved.write_text(damage(saved.read_text("utf-8")), "utf-8")
    with pytest.raises(ddpviz.TraceError, match=message):
        ddpviz.load(saved)


def test_missing_and_repeated_files_are_refused(saved, tmp_path):
    with pytest.raises(ddpviz.TraceError, match="no file"):
        ddpviz.load(tmp_path / "absent.json")
    with pytest.raises(ddpviz.TraceError, match="same rank twice"):
        ddpviz.load(saved, saved)


def test_saving_to_a_missing_folder_says_so(run, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        run.save(tmp_path / "absent" / "run.json")
