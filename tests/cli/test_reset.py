"""`ddpviz reset` and the learner's copy of the lessons, on each kind of install."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ddpviz.cli import lab, lessons, main

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
LESSON = "01_two_forwards.py"
ORIGINAL = (NOTEBOOKS / LESSON).read_bytes()


def git(folder, *words):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True).stdout


@pytest.fixture(params=["wheel", "clone", "ZIP"])
def source(request, tmp_path, monkeypatch):
    """Where that install has its lessons. The learner's folder is `tmp_path / "ddpviz-lessons"` on each."""
    source = tmp_path / ("package" if request.param == "wheel" else "notebooks")
    shutil.copytree(NOTEBOOKS, source, ignore=shutil.ignore_patterns("*.ipynb", ".*", "__pycache__"))
    if request.param == "clone":
        if not shutil.which("git"):
            pytest.skip("needs git")
        shutil.copy(NOTEBOOKS.with_name(".gitignore"), tmp_path)
        for words in (["init"], ["add", "."], ["commit", "-m", "Lessons"]):
            git(tmp_path, *words)
    monkeypatch.setattr(lessons, "_PACKAGED", tmp_path / "package")
    monkeypatch.setattr(lessons, "_CHECKOUT", tmp_path / "notebooks")
    monkeypatch.setattr(lab, "missing_packages", list)
    monkeypatch.setattr(os, "execve", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return source


@pytest.fixture
def folder(source):
    return source.with_name("ddpviz-lessons")


def work_on(folder, text):
    for name in (LESSON, "01_two_forwards.ipynb"):
        (folder / name).write_text(text)


def test_each_reset_keeps_both_files_and_overwrites_no_earlier_copy(source, folder):
    main(["lab"])
    for attempt, name in enumerate(["1", "01_two_forwards.ipynb", LESSON], 1):
        work_on(folder, f"attempt {attempt}")
        assert main(["reset", name]) == 0
        assert (folder / LESSON).read_bytes() == ORIGINAL and not (folder / "01_two_forwards.ipynb").exists()
        os.chdir(folder.parent)  # the first ran in JupyterLab's folder, and the others where `lab` was run
    assert main(["reset", "1"]) == 0  # there is nothing to keep
    assert {file.name: file.read_text() for file in folder.glob("*_old*")} == {
        f"01_two_forwards_old{attempt}{end}": f"attempt {attempt}"
        for attempt in (1, 2, 3)
        for end in (".py", ".ipynb")
    }
    assert (source / LESSON).read_bytes() == ORIGINAL and not list(source.glob("*_old*"))


def test_a_deleted_lesson_and_a_mystery_come_back(folder):
    main(["lab"])
    (folder / LESSON).unlink()
    (folder / "mysteries" / "forecast.py").write_text("mine")
    assert main(["reset", "1"]) == main(["reset", "forecast.py"]) == 0
    assert (folder / LESSON).read_bytes() == ORIGINAL
    assert (folder / "mysteries" / "forecast_old1.py").read_text() == "mine"


def test_newer_lessons_replace_only_those_that_were_not_touched(source, folder, capsys):
    main(["lab"])
    work_on(folder, "mine")
    (folder / "03_what_ddp_does.ipynb").write_text("edited in another editor")
    names = [LESSON, "02_version_counters.py", "03_what_ddp_does.py"]
    for name in names:
        (source / name).write_text("newer")
    if source.with_name(".git").exists():
        git(source, "commit", "-am", "Newer lessons")
        assert not git(source, "status", "--porcelain")  # so a learner's work never stops a pull
    main(["lab"])
    assert [(folder / name).read_bytes() == b"newer" for name in names] == [False, True, False]
    assert f"originals: {LESSON}, 03_what_ddp_does.py\n" in capsys.readouterr().out
    main(["reset", "1"])
    assert (folder / LESSON).read_text() == "newer"


@pytest.mark.parametrize("source", ["clone"], indirect=True)
def test_work_done_in_a_clone_under_the_last_release_comes_along(source, folder):
    work_on(source, "mine")
    (source / "Untitled.ipynb").write_text("my notes")
    (source / "02_version_counters.py").write_text("edited as text")
    (source / "03_what_ddp_does.py").unlink()  # as the old advice said
    main(["lab"])
    assert (folder / "Untitled.ipynb").read_text() == "my notes" and (folder / "03_what_ddp_does.py").exists()
    main(["reset", "1"])
    main(["lab"])
    assert (folder / LESSON).read_bytes() == ORIGINAL and not (folder / "01_two_forwards.ipynb").exists()
    assert (folder / "01_two_forwards_old1.ipynb").read_text() == (source / LESSON).read_text() == "mine"
    git(source, "restore", ".")
    main(["lab"])
    assert (folder / "02_version_counters.py").read_text() == "edited as text"


@pytest.mark.parametrize("source", ["ZIP"], indirect=True)
@pytest.mark.parametrize(
    ("words", "message"),
    [(["99"], "no lesson '99'"), (["1"], "no lessons in"), (["1", "notebooks"], "holds the originals")],
)
def test_a_wrong_call_changes_nothing(source, folder, capsys, words, message):
    assert main(["reset", *words]) == 2 and message in capsys.readouterr().err
    assert not folder.exists() and not list(source.glob("*_old*"))
