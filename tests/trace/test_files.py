"""Every writer replaces only an empty file, or one of its own kind."""

import errno
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import ddpviz
from ddpviz.comparison import saved
from ddpviz.comparison.reference import Baseline
from ddpviz.comparison.trial import Store, Trial
from ddpviz.comparison.verdict import Reference
from ddpviz.trace import files

HERE = Path(__file__).parent
POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and devices")
RUN = ddpviz.load(HERE / "format-1.json")
WRITERS = {
    "trace": RUN.save,
    "page": RUN.save_html,
    "gradients": partial(
        saved.save,
        Baseline(Reference(Trial([{}], Store("", 0))), lambda: None, False, 0, 2, 3, "bump", "2.4"),
    ),
}
# How release 0.1.0 began a page.
RELEASED_PAGE = """<!doctype html>
<html lang="en">
<head>
<title>Pictures of a run</title>
</head>
<body>
<main>
<h1>Pictures of a run</h1>
<div class="ddpviz" data-view="0123456789ab"><pre>"""


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


def test_an_empty_file_and_an_earlier_one_are_replaced(write, tmp_path):
    file = tmp_path / "mon résumé"
    file.touch()
    write(file)
    written = file.read_bytes()
    file.write_bytes(written[:-10])
    write(file)
    assert file.read_bytes() == written and list(tmp_path.iterdir()) == [file]


def test_any_other_file_is_left_as_it_was(write, tmp_path):
    torch.save({"weight": torch.ones(2), "note": "ddpviz_gradients"}, tmp_path / "model.pt")
    (tmp_path / "log.json").write_text('{"note": {"format": "ddpviz-trace"}}')
    (tmp_path / "blog.html").write_text(f"<!doctype html><body><p>Mine</p>{RUN.picture().html()}", "utf-8")
    for name, other in WRITERS.items():
        if other != write:
            other(tmp_path / name)
    for file in list(tmp_path.iterdir()):
        before = file.read_bytes()
        with pytest.raises(FileExistsError, match=f"would overwrite .*{file.name}"):
            write(file)
        assert file.read_bytes() == before


def test_the_files_of_earlier_releases_are_ours(tmp_path):
    (tmp_path / "page").write_text(RELEASED_PAGE, newline="\r\n")
    (tmp_path / "trace").write_text((HERE / "format-1.json").read_text("utf-8"), "utf-16")
    assert files.is_kind(tmp_path / "page", files.PAGE) and files.is_kind(tmp_path / "trace", files.TRACE)
    assert all(files.is_kind(file, files.TRACE) for file in HERE.glob("format-*.json"))


@POSIX
def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "huge.pt").open("wb") as file:
        file.truncate(2**40)  # it takes no room on the disk
    with pytest.raises(ValueError, match="would overwrite"):
        saved.check_can_save(tmp_path / "huge.pt")


@POSIX
def test_a_link_is_followed_and_permissions_are_kept(write, tmp_path):
    link, target = tmp_path / "latest", tmp_path / "target"
    link.symlink_to(target)
    write(link)
    target.chmod(0o600)
    write(link)
    assert link.is_symlink() and target.stat().st_size and target.stat().st_mode & 0o777 == 0o600
    target.write_text("mine")
    with pytest.raises(FileExistsError):
        write(link)


def test_a_tilde_is_the_home_folder(write, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    write("~/saved")
    assert (tmp_path / "saved").stat().st_size


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_device_is_named(write):
    with pytest.raises(OSError, match="Cannot write /dev/full: No space left") as raised:
        write("/dev/full")
    assert raised.value.errno == errno.ENOSPC and Path("/dev/full").is_char_device()


@POSIX
def test_a_write_that_fails_midway_keeps_the_earlier_file(tmp_path):
    RUN.save(file := tmp_path / "run.json")
    before = file.read_bytes()
    code = "import ddpviz, resource as r, sys; run = ddpviz.load(sys.argv[1]); str(run)\n"
    code += "r.setrlimit(r.RLIMIT_FSIZE, (100, 100)); run.save(sys.argv[1])"
    done = subprocess.run([sys.executable, "-B", "-c", code, file], capture_output=True, text=True)
    assert f"Cannot write {file}: File too large" in done.stderr
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]


@POSIX
def test_standard_output_is_written_to(capfd):
    print("before", flush=True)
    RUN.save("/dev/stdout")
    assert capfd.readouterr().out.startswith('before\n{"format":"ddpviz-trace"')
