"""A saved trace or page holds what its pictures show. Each test plants values, and searches the files' bytes."""

import json
import os
import re
import sys
from pathlib import Path

import msgspec
import pytest
import torch

import ddpviz
from ddpviz.api.explain import run_program
from ddpviz.api.program import describe_program
from ddpviz.trace import events as ev
from ddpviz.trace.sharing import shareable
from ddpviz.trace.short_paths import ShortPaths

TRAIN = """\
import contextlib, sys, torch, ddpviz
from torch import nn
API_KEY = "planted-at-the-top"
sys.path.insert(0, sys.argv[1])
from model import Net


def train(token):
    print("planted-output", token)
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    batches = [4321 + 8 * rank + torch.randn(6, 3) for _ in range(2)]
    model = nn.parallel.DistributedDataParallel(Net())

    def forward(batch):
        return model(batch)

    first = forward(batches[0])
    second = forward(batches[1])
    (first + second).sum().backward()



NEARBY = "planted-four-lines-below"
with ddpviz.watch(sys.argv[3]):
    train("planted-in-a-call")
"""
MODEL = """\
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        self.key = "planted-in-a-module"
        super().__init__(nn.BatchNorm1d(3), nn.Linear(3, 1))


    def forward(self, batch):
        return super().forward(batch)



# The end of the file.
"""
PRELUDE = "import argparse, os, subprocess, sys, torch\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working folder. The model is outside it."""
    root = tmp_path_factory.mktemp("planted-user")
    for name, text in {"mes expériences/train.py": TRAIN, "library/model.py": MODEL}.items():
        (root / name).parent.mkdir()
        (root / name).write_text(text, encoding="utf-8")
    before = os.getcwd()
    os.chdir(root / "mes expériences")
    yield Path.cwd()
    os.chdir(before)


@pytest.fixture(scope="module")
def run(project):
    arguments = project.parent / "library", "--token=planted-argument", "traces"
    run = ddpviz.explain(project / "train.py", *arguments, buffer_sync="bump")
    run.save("run.json")
    run.save_html("run.html")
    return run


def leaks(file):
    text = Path(file).read_text(encoding="utf-8")
    folders = [sys.prefix, sys.base_prefix, str(Path(ddpviz.__file__).parent)]
    return set(re.findall(r"planted[\w-]*", text)) | {folder for folder in folders if folder in text}


def events(run, kind):
    return [each for rank in run.trace.ranks for each in rank.events if isinstance(each, kind)]


def saved_files(run, folder, **options):
    run.save(folder / "run.json", **options)
    run.save_html(folder / "run.html", **options)
    return folder / "run.json", folder / "run.html"


@pytest.mark.parametrize("name", ["run.json", "run.html", "traces/rank0.json"])
def test_no_planted_value_is_saved(run, name):
    # The traceback passes through this call, and the page shows the whole error.
    assert leaks(name) == {"planted-in-a-call"}
    assert not re.search(r"\b43[123]\d\.\d", Path(name).read_text(encoding="utf-8"))


def test_the_run_itself_still_holds_everything(run, project):
    assert "planted-output" in run.outputs[0] and "planted-output" in run.picture().html()
    assert run.findings[0].file == str(project / "train.py")
    assert run.trace.sources[run.findings[0].file] == TRAIN
    assert min(events(run, ev.Normalised)[0].samples) > 4000


@pytest.mark.parametrize("name", ["run.json", "traces"])
def test_a_saved_run_gives_the_same_findings_and_excerpts(run, name):
    loaded = ddpviz.load(name)
    assert list(map(str, loaded.findings)) == list(map(str, run.findings))
    assert "second = forward(batches[1])" in loaded.findings[0].explanation
    assert set(loaded.trace.sources) == {"train.py", ".../model.py"}

    def excerpts(run):
        return set(re.findall(r'"excerpt": (\{.*?\]\})', json.dumps(run.picture().state)))

    assert excerpts(loaded) == excerpts(run) != set()


def test_a_saved_run_gives_the_same_pictures(run):
    def drawn(run):
        state = run.picture().state
        tracks = [track for track in state["run"]["tracks"] if track["role"] != "input"]
        return tracks, [each for each in state["pictures"] if each["name"] != "batch"]

    assert drawn(ddpviz.load("run.json")) == drawn(run)


def test_every_saved_line_is_in_a_picture(run):
    loaded = ddpviz.load("run.json")
    shown = json.dumps(loaded.picture().state)
    lines = {line.strip() for text in loaded.trace.sources.values() for line in text.split("\n")} - {"…"}
    assert len(lines) > 8 and not [line for line in lines if json.dumps(line)[1:-1] not in shown]


def test_the_batch_picture_keeps_its_shape_and_says_that_it_is_standardised(run):
    loaded = ddpviz.load("run.json")
    raw, saved = (
        torch.tensor([[*each.samples, each.mean] for each in events(one, ev.Normalised)])
        for one in (run, loaded)
    )
    expected = (raw - raw[:, :-1].mean()) / raw[:, :-1].std(correction=0)
    torch.testing.assert_close(saved, expected, atol=0.006, rtol=0)
    assert "standardised mean" in loaded.picture("batch").text
    assert "standardised" not in run.picture("batch").text
    assert "do not compare the ranks" in " ".join(ddpviz.load("traces").picture("batch").text.split())


def test_saving_a_loaded_run_changes_nothing(run, tmp_path):
    ddpviz.load("run.json").save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == Path("run.json").read_bytes()


def test_one_option_adds_the_output_and_nothing_else(run, tmp_path):
    for file in saved_files(run, tmp_path, with_output=True):
        assert leaks(file) == {"planted-in-a-call", "planted-output"}


@pytest.mark.parametrize(
    ("code", "kept"),
    [
        ("argparse.ArgumentParser().parse_args()", "sys.exit(2)"),
        ("print(sys.argv, flush=True); os.abort()", "SIGABRT"),
        (
            "subprocess.run([sys.executable, '-c', 'exit(3)', *sys.argv[1:]], check=True)",
            "'--key', '<argument>'",
        ),
        ("open(os.path.join(os.path.dirname(__file__), 'data', 'a b.csv'))", ".../a b.csv"),
        ("os.environ['SLURM_PROCID']", "ddpviz explain --slurm --nproc-per-node 1 PROGRAM"),
    ],
    ids=["argparse", "crash", "error with arguments", "error with a path", "hint"],
)
def test_a_failure_is_saved_without_arguments_or_paths(project, tmp_path, code, kept):
    script = project.parent / "fails.py"
    script.write_text(PRELUDE + code)
    failed = run_program(describe_program(script, "--key", "planted-one", "--pw=planted-two", world_size=1))
    assert "planted" in f"{failed.trace.failed} {failed.limits}"
    for file in saved_files(failed, tmp_path):
        assert not leaks(file) and kept in file.read_text(encoding="utf-8").replace("\\u003c", "<")


def test_what_watch_appends_is_as_clean_as_what_it_saves(project, tmp_path):
    script = project / "killed.py"
    script.write_text(TRAIN.replace("(first + second).sum().backward()", "__import__('os')._exit(1)"))
    run_program(
        describe_program(script, project.parent / "library", "planted-argument", tmp_path, world_size=1)
    )
    text = (tmp_path / "rank0.json").read_text(encoding="utf-8")
    assert (
        text.count("\n") > 2
        and not leaks(tmp_path / "rank0.json")
        and not re.search(r"\b43[123]\d\.\d", text)
    )
    loaded = ddpviz.load(tmp_path)
    assert loaded.trace.code(events(loaded, ev.Sync)[-1].where) == "return model(batch)"


def test_an_argument_that_is_a_word_of_torchs_error_does_not_hide_the_cause(run):
    trace = shareable(msgspec.structs.replace(run.trace, arguments=["--mode", "inplace", "version"]))
    assert trace.error == run.error


def test_an_old_trace_is_cleaned_when_it_is_saved_again(tmp_path):
    old = ddpviz.load(Path(__file__).with_name("format-1.json"))
    old.save(tmp_path / "new.json")
    new = ddpviz.load(tmp_path / "new.json")
    assert list(map(str, new.findings)) == list(map(str, old.findings))
    assert [["import torch" in text for text in each.trace.sources.values()] for each in (old, new)] == [
        [True],
        [False],
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="the home folder is a POSIX one")
@pytest.mark.parametrize(
    ("text", "short"),
    [
        ('File "{cwd}/a b/train.py", line 3', 'File "a b/train.py", line 3'),
        ('File "/home/ada/env/lib/python3.11/site-packages/torch/x.py"', 'File "site-packages/torch/x.py"'),
        ('File "/opt/ada/lib/python3.11/argparse.py"', 'File "<python>/argparse.py"'),
        ('File "/tmp/ipykernel_12/345.py"', 'File "<cell 345>"'),
        (r'File "C:\Users\Ada L\train.py"', 'File ".../train.py"'),
        (r"No such file: 'C:\\Users\\ada\\x.pt'", "No such file: '.../x.pt'"),
        ("cannot read /data/ada/x.pt: gone, in /home/ada", "cannot read .../x.pt: gone, in ~"),
        ("root=/data/ada/x and path:/data/ada/y", "root=.../x and path:.../y"),
        ("at [/build/gloo/pair.cc:534] file:///data/ada/store", "at [.../pair.cc:534] .../store"),
        ("'../../ada/x.pt' and ~/secret/y.pt", "'.../x.pt' and .../y.pt"),
        ("see https://pytorch.org/docs/stable, send/recv, a / b, '/'", None),
    ],
)
def test_paths_in_text(monkeypatch, tmp_path, text, short):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.chdir(tmp_path)
    assert ShortPaths().in_text(text.format(cwd=Path.cwd())) == (short or text)


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX paths")
def test_files_of_one_name_stay_apart_and_the_root_is_no_working_folder(monkeypatch):
    monkeypatch.chdir("/")
    paths = ShortPaths()
    files = ["/home/ada/a/model.py", "/home/ada/b/model.py", "/home/ada/a/model.py"]
    assert list(map(paths.of_source, files)) == [".../model.py", ".../2/model.py", ".../model.py"]
