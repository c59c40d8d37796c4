"""`ddpviz lab`, `doctor` and `snippet`, and an unsupported torch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ddpviz import RankError, explain, run
from ddpviz.cli import doctor, lab, main

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The commands that `lab` would have become."""
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lab, "missing_packages", list)
    monkeypatch.setattr(os, "execve", lambda program, command, environment: commands.append(command))
    return commands


def test_lab_never_overwrites_an_edit_and_restores_what_was_deleted(started, tmp_path, capsys):
    folder = tmp_path / "new" / "lessons"
    main(["lab", str(folder)])
    (folder / "01_two_forwards.py").write_text("my notes")
    (folder / lab.FIRST_PAGE).unlink()
    main(["lab", str(folder)])
    assert (folder / "01_two_forwards.py").read_text() == "my notes"
    assert (folder / lab.FIRST_PAGE).read_bytes() == (ROOT / "notebooks" / lab.FIRST_PAGE).read_bytes()
    assert re.search("differ from the originals: .*01_two_forwards.py", capsys.readouterr().out)


def test_lab_opens_the_source_by_name_and_passes_options_on(started, tmp_path):
    main(["lab", str(ROOT / "notebooks"), "--port", "9000", "--no-browser"])
    assert f"--ServerApp.root_dir={ROOT / 'notebooks'}" in started[0]
    assert started[0][-3:] == ["--port", "9000", "--no-browser"]
    assert list(tmp_path.iterdir()) == [] and not (ROOT / "notebooks" / "jupytext.toml").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ip", "0.0.0.0"], "loopback only"),
        (["file"], "is a file"),
        (["file/below"], "Cannot put the lessons"),
        (["--no-browser", "course"], "before the options"),
    ],
)
def test_a_wrong_call_of_lab(started, capsys, words, message):
    Path("file").touch()
    assert main(["lab", *words]) == 2
    assert message in capsys.readouterr().err and not started


def test_copied_lessons_are_paired_as_those_of_a_checkout():
    read = pytest.importorskip("tomllib").loads
    ours = read((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["jupytext"]
    assert read((lab.JUPYTER / "jupytext.toml").read_text()) == ours


@pytest.mark.course
def test_doctor_passes_here(capsys):
    status, out = main(["doctor"]), capsys.readouterr().out
    assert status == 0, out
    for words in ("agreed on a gradient", "two forwards and one backward", "1.running_", "Widgets", "Kernel"):
        assert words in out


@pytest.mark.course
def test_doctor_says_how_to_mend_each_fault(capsys, monkeypatch, tmp_path):
    settings = tmp_path / "labconfig" / "page_config.json"
    settings.parent.mkdir()
    settings.write_text('{"disabledExtensions": {"anywidget": true}}')
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(tmp_path))
    monkeypatch.setitem(lab.COURSE_PACKAGES, "not_installed", "not-installed")
    monkeypatch.setenv("DDPVIZ_START_METHOD", "teleport")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    for words in ("labextension enable anywidget", "pip install not-installed", "must be fork or spawn"):
        assert words in out


def test_on_an_old_torch_explain_points_to_the_snippet_which_needs_no_torch(tmp_path):
    stand_in = tmp_path / "old" / "torch"
    stand_in.mkdir(parents=True)
    (stand_in / "__init__.py").write_text("__version__ = '1.13.1'")
    (stand_in / "distributed.py").touch()
    (tmp_path / "train.py").write_text("import torch")

    def ddpviz(*words):
        environment = os.environ | {"PYTHONPATH": str(stand_in.parent)}
        command = [sys.executable, "-m", "ddpviz", *words]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")

    refused = ddpviz("explain", "--json", "train.py")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "this is 1.13.1" in refused.stderr and "ddpviz snippet" in refused.stderr
    assert "Traceback" not in refused.stderr
    (stand_in / "__init__.py").write_text("raise SystemExit(9)")
    assert ddpviz("snippet").stdout == (ROOT / "src" / "ddpviz" / "cli" / "snippet.txt").read_text(
        encoding="utf-8"
    )


@pytest.mark.slow
def test_a_torch_that_cannot_start_gloo_is_named_with_its_cure(monkeypatch):
    # Asked for a transport that its build lacks, any torch fails as the Windows builds of 2.8 to 2.10 do.
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "absent")
    cure = r"(?s)unsupported gloo device.*pip install torch==2\.7\.1"
    with pytest.raises(RuntimeError, match=cure):
        run(print, device="cpu")
    (line,) = doctor._guarded("Ranks", doctor._ranks)
    assert line.status == "FAIL" and re.search(cure, line.text)
    script = Path(ROOT, "tests", "scripts", "further", "robot_actions.py")
    with pytest.raises(RankError, match=cure):
        explain(script)
