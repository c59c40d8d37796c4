"""How `ddpviz explain` runs a script and reports on it. What it finds is the diagnosis's to test."""

import json
import os
import textwrap

import pytest
import torch

import ddpviz
from ddpviz.cli import main

HEAD = """\
import os, sys, torch
import torch.distributed as dist
from torch import nn
"""
TRAINING = f"""{HEAD}
dist.init_process_group("gloo")
print("chatter from the script")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(int(sys.argv[2])):
    outputs = [model(torch.randn(8, 4)) for _ in range(int(sys.argv[1]))]  # données
    sum(outputs).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        path = tmp_path / "mes expériences" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def explain(capfd):
    def call(*words):
        status = main(["explain", *map(str, words)])
        return status, *capfd.readouterr()

    return call


def body(text):
    return HEAD + textwrap.dedent(text)


def test_a_finding_is_printed_with_status_1(script, explain):
    status, out, err = explain("--buffer-sync", "bump", script(TRAINING), 2, 1)
    assert status == 1
    assert out.startswith("2 ranks, Gloo on CPU") and "[error] buffer-broadcast" in out
    assert "chatter" not in out and "[rank 1] chatter from the script\n" in err
    assert "chatter" not in explain("--quiet", script(TRAINING), 1, 1)[2]


def test_a_healthy_script_says_how_much_was_seen(script, explain):
    status, out, _ = explain("--nproc-per-node", 3, script(TRAINING), 1, 25)
    assert (status, out[:7]) == (0, "3 ranks")
    assert "Nothing was found. The script ran to its end, after 25 optimizer steps, with Sequential" in out


def test_max_steps_ends_an_endless_training(script, explain):
    run = ddpviz.explain(script(TRAINING), 1, 10**9, max_steps=3)
    assert (run.outcome, [rank.status for rank in run.trace.ranks]) == ("ok", ["stopped"] * 2)
    status, out, _ = explain("--max-steps", 3, "--buffer-sync", "preserve", script(TRAINING), 2, 10**9)
    assert status == 0 and "[note]" in out and "stopped at --max-steps, after 3 optimizer steps" in out


@pytest.mark.parametrize(
    "saved",
    [
        TRAINING.encode(),
        TRAINING.replace("\n", "\r\n").encode("utf-8-sig"),
        TRAINING.replace("import os, sys, torch\n", "# coding: latin-1\nimport sys, torch;").encode(
            "latin-1"
        ),
    ],
    ids=["plain", "BOM and CRLF", "latin-1"],
)
def test_json_is_all_that_is_printed_however_the_script_was_saved(script, explain, saved):
    path = script(saved)
    status, out, _ = explain("--json", "--buffer-sync", "bump", path, 2, 1)
    report = json.loads(out)
    assert (status, report["outcome"]) == (1, "error") and "inplace operation" in report["error"]
    (finding,) = report["findings"]
    assert (finding["cause"], finding["file"], finding["line"]) == ("buffer-broadcast", str(path), 10)
    assert "# données" in finding["explanation"]


@pytest.mark.parametrize("option", [[], ["--with-output"]])
def test_html_is_written_with_the_output_only_if_asked(script, explain, tmp_path, option):
    path = script(TRAINING.replace('"chatter from the script"', '"chatter".upper()'))
    status, _, _ = explain("--html", tmp_path / "t.html", *option, "--buffer-sync", "bump", path, 2, 1)
    page = (tmp_path / "t.html").read_text(encoding="utf-8")
    assert status == 1 and "running_mean" in page and ("CHATTER" in page) == bool(option)


def test_html_replaces_no_checkpoint_made_before_the_run_or_during_it(script, explain, tmp_path):
    file = tmp_path / "model.pt"
    path = script(f"{TRAINING}open(sys.argv[3], 'w').write('weights')")
    status, out, err = explain("--html", file, "--nproc-per-node", 1, path, 1, 1, file)
    assert status == 2 and "Nothing was found" in out and f"would overwrite {file}" in err
    status, out, err = explain("--html", file, path, 1, 1, file)
    assert (status, out) == (2, "") and f"would overwrite {file}" in err
    assert file.read_text() == "weights"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_names_the_page_and_the_report_is_still_printed(script, explain):
    status, out, err = explain("--html", "/dev/full", "--buffer-sync", "bump", script(TRAINING), 2, 1)
    assert status == 2 and "[error] buffer-broadcast" in out and "Cannot write /dev/full: No space" in err


def test_a_script_runs_as_under_torchrun(script, explain, tmp_path):
    script("VALUE = 42", "secrets.py")
    path = script(
        body("""
        import atexit, json, secrets, threading, time
        dist.init_process_group("gloo", init_method="tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ),
                                rank=int(os.environ["RANK"]), world_size=2)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        import psutil
        hosts = {each.laddr.ip for each in psutil.Process().net_connections()}
        never_closed = open(f"{sys.argv[1]}/{os.environ['LOCAL_RANK']}.txt", "w")
        main = sys.modules["__main__"]
        print([__name__, sys.argv[2:], secrets.VALUE, main.__file__, hosts], file=never_closed)
        threading.Timer(0.2, never_closed.write, ["thread, "]).start()
        atexit.register(never_closed.write, "exit handler")
        sys.exit(0)
        """)
    )
    status, out, _ = explain(path, tmp_path, "--json", "--n", "a b", "--", "-h")
    assert status == 2 and "Nothing was checked" in out  # it has no model
    seen = ["__main__", ["--json", "--n", "a b", "--", "-h"], 42, str(path), {"127.0.0.1"}]
    assert (tmp_path / "1.txt").read_text() == f"{seen}\nthread, exit handler"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_dataloader_workers(script, context):
    path = script(
        body("""
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return torch.tensor(index).square_()

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            loader = torch.utils.data.DataLoader(
                Squares(), num_workers=1, persistent_workers=True, multiprocessing_context=sys.argv[1]
            )
            print("total", int(sum(loader)))
        """)
    )
    assert "total 14" in ddpviz.explain(path, context, world_size=1).outputs[0]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("print(modle)", "NameError"),
        ("sys.exit('no such data set')", "no such data set"),
        ("import argparse; argparse.ArgumentParser().parse_args(['--epochs'])", "unrecognized arguments"),
        ("raise ValueError('\\x1b]0;title\\x07')", "\\x1b]0;title\\x07"),
    ],
)
def test_a_failure_that_nothing_explains_has_status_2(script, explain, fault, words):
    status, out, err = explain("--json", script(HEAD + fault))
    assert (status, json.loads(out)["outcome"], json.loads(out)["findings"]) == (2, "error", [])
    assert words in err and "\x1b" not in err


NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1\ndef broken(:\n", "syntax error on line 2"),
        ('{"cells": [], "nbformat": 4}', "is a notebook"),
        ("print(1)".encode("utf-16"), "UTF-16"),
        (b"\x80\x02\x00\x01", "binary"),
        (b"x = '\xe9'", "syntax error"),
        ("\n", "is empty"),
        pytest.param(HEAD + "nn.Linear(1, 1).cuda()", "needs CUDA", marks=NO_GPU),
        pytest.param(HEAD + "torch.cuda.set_device(0)", "needs CUDA", marks=NO_GPU),
        pytest.param(HEAD + "dist.init_process_group('nccl'); dist.barrier()", "needs CUDA", marks=NO_GPU),
        (HEAD + "dist.init_process_group('gloo', world_size=4)", "--nproc-per-node 4"),
    ],
    ids=lambda value: str(value).splitlines()[-1][-40:],
)
def test_a_script_that_cannot_be_explained_is_refused(script, explain, text, words):
    status, out, err = explain("--quiet", "--nproc-per-node", 1, script(text))
    assert (status, out) == (2, "")
    assert words in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "There is no file missing.py"),
        (["."], "is a folder"),
        (["--nproc-per-node", "99", "train.py"], "--nproc-per-node must be"),
        (["--timeout", "0", "train.py"], "--timeout must be"),
        (["--max-steps", "0", "train.py"], "--max-steps must be"),
        (["--html", "train.py", "train.py"], "would overwrite"),
        (["--with-output", "train.py"], "Name the page with --html"),
        (["--html", "nowhere/t.html", "train.py"], "Cannot write"),
    ],
)
def test_a_wrong_call(script, explain, monkeypatch, words, message):
    monkeypatch.chdir(script(TRAINING).parent)
    status, out, err = explain(*words)
    assert (status, out) == (2, "") and message in err
