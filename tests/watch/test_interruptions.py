"""A healthy job that is interrupted says so, and files of different jobs are not taken for one run."""

import json
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpviz
from ddpviz.api.run import run_unchecked


def job(rank, folder, steps=2, end_with=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())
    with ddpviz.watch(save_to=folder):
        for step in range(steps):
            model(torch.randn(4, 4)).sum().backward()
            optimizer.step()
            if end_with and (rank, step) == (0, 3):  # at any moment of a later step
                threading.Timer(
                    0.03, lambda: [os.kill(each, end_with) for each in reversed(processes)]
                ).start()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_healthy_job_that_is_interrupted_is_no_hang_and_no_crash(number, tmp_path):
    for attempt in range(5):
        ended = run_unchecked(job, tmp_path / str(attempt), 10**9, number, record=False, device="cpu")
        run = ddpviz.load(tmp_path / str(attempt))
        assert (run.outcome, run.findings) == ("interrupted", [])
        assert not any(os.path.dirname(__file__) in file.read_text() for file in tmp_path.glob("*/*.json"))
        assert number == signal.SIGINT or "SIGTERM" in ended.error  # it still ends as it would have


def test_files_of_two_jobs_are_refused_and_the_stale_ones_are_named(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for folder in (old, new):
        ddpviz.run(job, folder, record=False, device="cpu")
    assert ddpviz.load(new).outcome == "ok"
    with pytest.raises(ddpviz.TraceError, match=r"another job wrote \S*old.rank0\.json\. Remove"):
        ddpviz.load(old / "rank0.json", new / "rank1.json")
    ddpviz.run(job, old, world_size=1, record=False, device="cpu")
    with pytest.raises(ddpviz.TraceError, match=r"another job wrote \S*old.rank1\.json\. Remove"):
        ddpviz.load(old)


def test_a_rank_twice_or_endless_nesting_is_a_trace_error(tmp_path):
    ddpviz.run(job, tmp_path, world_size=1, record=False, device="cpu")
    file = tmp_path / "rank0.json"
    document = json.loads(file.read_text())
    document["trace"]["ranks"] *= 2
    for text in (json.dumps(document), '{"x":' + "[" * 100_000 + "]" * 100_000 + "}"):
        file.write_text(text)
        with pytest.raises(ddpviz.TraceError, match="damaged"):
            ddpviz.load(file)


def test_a_source_line_cannot_steer_the_terminal(tmp_path):
    source = tmp_path / "escapes.py"
    source.write_text(
        "torch.ones(1, requires_grad=True).exp().add_(1).backward()  # \x1b]0;title\x07\x1b[2J\n"
    )
    with pytest.raises(RuntimeError) as raised, ddpviz.watch():
        exec(compile(source.read_text(), str(source), "exec"), {"torch": torch})
    report = "".join([str(raised.value), *getattr(raised.value, "__notes__", [])])
    assert "escapes.py:1" in report and "\x1b" not in report and "\x07" not in report
