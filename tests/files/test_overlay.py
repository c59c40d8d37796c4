"""The scratch folder, without torch: a program cannot tell it from the real files, which stay as they were."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from files import file_operations
from files.file_operations import fill, tree

from ddpviz.api import own_files
from ddpviz.api.own_files import Snapshot


@pytest.fixture
def redirected(tmp_path, monkeypatch):
    """Runs code in a new process, in the folder `project`. All such processes share one scratch folder."""
    for name in ("project", "scratch", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)

    def run(code):
        start = "import os, sys, ddpviz.emulate.scratch_files as s; s.redirect_writes(*sys.argv[1:] * 2)\n"
        words = [sys.executable, "-c", start + textwrap.dedent(code), tmp_path / "scratch"]
        ended = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.split()

    return run


def test_random_operations_give_what_they_give_on_real_files(tmp_path):
    def results(name, *scratch):
        words = [sys.executable, file_operations.__file__, tmp_path / name, *scratch]
        return subprocess.check_output(words, text=True, stdin=subprocess.DEVNULL).splitlines()

    for name in ("real", "spared"):
        fill(tmp_path / name)
    (tmp_path / "scratch").mkdir()
    before = tree(tmp_path / "spared")
    for expected, seen in zip(results("real"), results("spared", tmp_path / "scratch"), strict=True):
        assert seen == expected
    assert tree(tmp_path / "spared") == before != tree(tmp_path / "real")


def test_a_hard_link_does_not_lead_back_to_the_real_file(redirected):
    Path("best.pt").write_text("kept")
    assert redirected(
        "os.link('best.pt', 'a'); open('a', 'w').write('new'); print(open('best.pt').read())"
    ) == ["new"]
    assert os.listdir() == ["best.pt"] and Path("best.pt").read_text() == "kept"


def test_a_module_that_the_program_writes_can_be_imported_and_leaves_no_bytecode(redirected, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("old.py").write_text("VALUE = 1")
    code = "import old; open('new.py', 'w').write('VALUE = 2'); import new; print(old.VALUE, new.VALUE)"
    assert redirected(code) == ["1", "2"] and os.listdir() == ["old.py"]


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_a_folder_is_listed_once_if_it_is_read_often_and_a_new_link_is_still_followed(redirected):
    for name in ("often/a", "seldom/a", "models--x/a"):
        os.mkdir(os.path.dirname(name))
        Path(name).write_text("real")
    time.sleep(0.05)  # the clock of a file system moves in steps
    printed = redirected("""
        from ddpviz.emulate.scratch_files.overlay import real
        real.scandir = lambda folder, scan=real.scandir: print(os.path.basename(folder)) or scan(folder)
        for step in range(3):
            for name in 100 * ["often/a", "models--x/a"] + 3 * ["seldom/a"]:
                open(name).close()
            os.mkdir(f"step{step}")
        open("last.pt", "w").write("new")
        os.symlink("../last.pt", "models--x/link")  # in a cache, so the link is real
        print(*{open("models--x/link").read() for _ in range(100)})
    """)
    assert printed == ["often", "models--x", "models--x", "new"]


def test_sqlite_sees_its_own_rows(redirected):
    import sqlite3

    with sqlite3.connect("study.db") as database:
        database.execute("create table trials (loss)")
    database.close()
    before = tree(".")
    count = (
        "print(len(list(sqlite3.connect('file:study.db?mode=ro', uri=True).execute('select * from trials'))))"
    )
    insert = "with sqlite3.connect('study.db') as db: db.execute('insert into trials values (1)')"
    assert redirected(f"import sqlite3\n{count}\n{insert}\n{count}") == ["0", "1"] and tree(".") == before


def test_caches_are_written_and_nothing_beside_them(redirected, tmp_path):
    kept = [
        "home/.cache/torch/hub/a",
        "home/.cache/huggingface/hub/b",
        "project/hf/models--x--y/c",
        "project/hub/d",
    ]
    others = ["home/.cache/my_project/checkpoint", "project/hf/e", "project/f"]
    redirected(f"""
        os.environ["TORCH_HOME"] = os.environ["TRITON_CACHE_DIR"] = "."
        for name in {kept + others}:
            os.makedirs(os.path.dirname(f"../{{name}}"), exist_ok=True)
            open(f"../{{name}}", "w").close()
    """)
    assert [name for name in kept + others if (tmp_path / name).exists()] == kept


def test_a_checkpoint_under_a_caches_variable_is_left_alone(redirected):
    os.makedirs("../disk/runs")
    Path("../disk/runs/last.pt").write_text("kept")
    time.sleep(0.05)  # the clock of a file system moves in steps
    redirected("os.environ['HF_DATASETS_CACHE'] = '../disk'; open('../disk/runs/last.pt', 'w').write('new')")
    assert Path("../disk/runs/last.pt").read_text() == "kept"


@pytest.mark.skipif(os.name == "nt", reason="needs cp")
def test_a_copy_into_a_new_folder_and_a_script_that_was_just_written(redirected):
    Path("train.py").write_text("print('ran')")
    os.mkdir("runs")
    printed = redirected("""
        import subprocess
        os.mkdir("runs/a")
        assert os.system("cp *.py runs/a") == 0
        subprocess.check_call(["cp", "train.py", "runs/a/copy.py"])
        print(*sorted(os.listdir("runs/a")), flush=True)
        subprocess.check_call([sys.executable, "runs/a/copy.py"])
    """)
    assert printed == ["copy.py", "train.py", "ran"] and os.listdir("runs") == []


def test_a_large_file_is_renamed_without_a_copy_and_a_change_to_it_is_refused(redirected):
    with open("data.bin", "wb") as file:
        file.truncate(2 * 10**9 + 1)
    printed = redirected("""
        os.rename("data.bin", "old.bin")
        try:
            open("old.bin", "r+b")
        except OSError as error:
            print(os.path.getsize("old.bin"), error)
    """)
    assert printed[0] == "2000000001" and "--keep-files:" in printed and os.listdir() == ["data.bin"]
    os.remove("data.bin")


def test_in_a_crowded_folder_new_files_and_subfolders_are_named_and_an_autosave_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(own_files, "MOST_IN_A_FOLDER", 3)
    for number in range(9):
        (tmp_path / str(number)).touch()
    before = Snapshot(str(tmp_path))
    time.sleep(0.05)  # the clock of a file system moves in steps
    (tmp_path / "notes.ipynb").touch()
    assert before.changed([]) == []
    (tmp_path / "best.pt").touch()
    assert before.changed([]) == ["best.pt"]
    (tmp_path / "run/weights").mkdir(parents=True)
    (tmp_path / "run/weights/last.pt").touch()
    if os.name != "nt":
        os.utime(tmp_path / "run/weights/last.pt", (0, 0))  # as `cp -p` leaves it
    assert before.changed([]) == ["best.pt", os.path.join("run", "weights", "last.pt")]


def test_a_changed_file_is_found_beside_a_data_set_of_which_few_are_looked_at(tmp_path, monkeypatch):
    monkeypatch.setattr(own_files, "MOST_IN_A_FOLDER", 30)
    monkeypatch.setattr(own_files, "MOST_IN_ALL", 100)
    names = [f"data/{label}/{number}" for label in range(25) for number in range(40)]
    for name in (*names, "runs/a/b/best.pt", "runs/old.pt", "notes.py", "notes.ipynb", "out.log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    stamps, stamp = [], own_files._stamp
    monkeypatch.setattr(own_files, "_stamp", lambda path: stamps.append(path) or stamp(path))
    before = Snapshot(str(tmp_path))
    assert before.changed([]) == [] and len(stamps) < 300
    for name in ("runs/a/b/best.pt", "runs/new/c.pt", "notes.py", "notes.ipynb", ".git/index", "cache/d"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("changed")
    (tmp_path / "runs/old.pt").unlink()
    (tmp_path / "empty").mkdir()
    with open(tmp_path / "out.log", "w") as output:
        print("our own", file=output, flush=True)
        changed = before.changed([str(tmp_path / "cache")])
    assert [Path(path).as_posix() for path in changed] == ["runs/a/b/best.pt", "runs/new/c.pt", "runs/old.pt"]
