"""tasks.py sets up on any laptop, or says what to do."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """In a folder of its own, with no uv. It makes real environments, and only notes what it would install."""
    for name in ("tasks.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    spec = importlib.util.spec_from_file_location("tasks", tmp_path / "tasks.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.installed, run = [], module.require
    monkeypatch.setattr(
        module, "require", lambda words: module.installed.append(words) if "install" in words else run(words)
    )
    monkeypatch.setattr(module.shutil, "which", lambda name: None)
    return module


@pytest.mark.slow
def test_a_half_built_environment_is_made_again_and_gets_only_what_the_task_needs(tasks):
    tasks.BIN.mkdir(parents=True)
    (tasks.VENV / "pyvenv.cfg").touch()
    for _ in range(2):
        tasks.install(tasks.TASKS["lab"][0], cpu_only=True)
    assert tasks.succeeds(tasks.PYTHON, "-m", "pip", "--version")
    cpu, course = tasks.installed
    assert tasks.CPU_INDEX in cpu and course[-1] == ".[course]"


def test_a_folder_that_is_no_environment_is_left_alone(tasks):
    tasks.VENV.mkdir()
    (tasks.VENV / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="Move it away"):
        tasks.install("course", cpu_only=False)
    assert (tasks.VENV / "notes.txt").read_text() == "mine"


def test_an_old_python_is_told_what_to_do(tasks, monkeypatch):
    monkeypatch.setattr(tasks, "is_new_enough", lambda python: False)
    with pytest.raises(SystemExit, match=r"needs Python 3\.10 or later(.|\n)*conda env create"):
        tasks.install("course", cpu_only=False)


def test_an_intel_mac_is_sent_to_conda(tasks, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(tasks.platform, "machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match=r"Intel Mac(.|\n)*conda env create"):
        tasks.install("course", cpu_only=False)
    assert not tasks.VENV.exists()
