import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.netns import loopback_only
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz

JOB = Path(__file__).with_name("job.py")


def launch(command):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        loopback_only(command), env=environment, capture_output=True, text=True, timeout=200
    )


def torchrun(*args):
    return launch([sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", JOB, *args])


@pytest.mark.slow
def test_under_torchrun_the_explanation_follows_torchs_own_error(tmp_path):
    job = torchrun("early-step", tmp_path / "traces")
    assert job.returncode != 0
    assert "RuntimeError: one of the variables needed" in job.stderr
    assert "[error] optimizer-step: SGD.step() overwrote 1.weight" in job.stderr
    run = ddpviz.load(*sorted((tmp_path / "traces").iterdir()))
    assert (run.outcome, run.findings[0].cause, len(run.trace.ranks)) == ("error", "optimizer-step", 2)


@pytest.mark.slow
def test_an_abort_under_torchrun_is_explained_from_the_saved_traces(tmp_path):
    assert torchrun("resize", tmp_path).returncode != 0
    (finding,) = ddpviz.load(tmp_path).findings
    assert (finding.cause, finding.tensor) == ("collective-mismatch", "1.num_batches_tracked")


@pytest.mark.slow
def test_a_hang_in_spawned_workers_is_explained_from_the_saved_traces(tmp_path):
    job = launch([sys.executable, JOB, "validation", tmp_path / "traces", "spawn"])
    assert "To see where the others were" in job.stderr
    run = ddpviz.load(tmp_path / "traces")
    (finding,) = run.findings
    assert (run.outcome, finding.cause) == ("hang", "collective-mismatch")
    assert JOB.read_text().split("\n")[finding.line - 1].strip() == "model(torch.randn(4, 3))"
    assert "Rank 1 waited in barrier" in finding.explanation


def test_a_silent_fault_is_reported_on_leaving_for_a_model_wrapped_earlier():
    def job(rank):
        model = DDP(nn.Linear(2, 2))
        with ddpviz.watch() as watched:
            model.module(torch.ones(2)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [finding.cause for finding in watched.run.findings]

    run = ddpviz.run(job, record=False, device="cpu")
    assert run.results == [["unsynced-gradients"]] * 2
    assert "ddpviz, on rank 1:\n[wrong] unsynced-gradients" in run.outputs[1]


def test_it_adds_no_collectives_and_no_output_to_a_healthy_job(tmp_path):
    def job(rank, watching):
        with ddpviz.watch(tmp_path) if watching else contextlib.nullcontext():
            model = DDP(nn.BatchNorm1d(2))
            for _ in range(3):
                model(torch.randn(3, 2)).sum().backward()
        return dist.group.WORLD._get_sequence_number_for_group()

    watched, alone = (ddpviz.run(job, watching, record=False, device="cpu") for watching in (True, False))
    assert (watched.results, watched.outputs) == (alone.results, ["", ""])
    assert ddpviz.load(tmp_path).outcome == "ok"


def test_a_script_that_watches_itself_can_still_be_run_and_explained():
    def job(rank):
        with ddpviz.watch() as watched:
            y = torch.ones(2, requires_grad=True).exp()
            y.data.zero_()
            y.sum().backward()
        return [finding.cause for finding in watched.run.findings]

    run = ddpviz.run(job, device="cpu")
    assert run.results[0] == [finding.cause for finding in run.findings] == ["hidden-write"]


def test_it_works_with_no_process_group_and_leaves_other_errors_alone(tmp_path):
    with pytest.raises(KeyError) as raised, ddpviz.watch(tmp_path):
        raise KeyError("typo")
    assert not hasattr(raised.value, "__notes__")
    assert ddpviz.load(tmp_path / "rank0.json").error == "'typo'"


def train_a_little():
    model = DDP(nn.Linear(2, 2))
    for _ in range(3):
        model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize("when", ["before", "opened before", "meanwhile", "appended", "at the end"])
def test_the_jobs_own_rank_file_is_left_alone_and_the_trace_goes_beside_it(tmp_path, when):
    own = tmp_path / "rank0.json"

    def job(rank):
        with contextlib.ExitStack() as stack:
            if when == "before":
                own.write_text('{"loss": 1}')
            log = stack.enter_context(own.open("a")) if when == "opened before" else None
            with ddpviz.watch(tmp_path):
                train_a_little()
                if when == "meanwhile":
                    own.write_text('{"loss": 1}')
                if when == "appended":
                    with own.open("a") as file:
                        file.write('{"loss": 1}')
                train_a_little()
                if when == "at the end":
                    own.write_text('{"loss": 1}')
                if log:
                    log.write('{"loss": 1}')

    assert ddpviz.run(job, world_size=1, record=False, device="cpu").outputs == [""]
    assert own.read_text() == '{"loss": 1}'
    assert ddpviz.load(tmp_path).outcome == "ok" and (tmp_path / "rank0.ddpviz.json").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
@pytest.mark.parametrize(
    ("trouble", "words"),
    [("file", "is a file"), ("below", "Not a directory"), ("full", "rank0.json: File too large")],
)
def test_a_file_that_cannot_be_written_never_ends_the_training(tmp_path, trouble, words):
    (tmp_path / "file").write_text("mine")

    def job(rank):
        import resource

        if trouble == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with ddpviz.watch(tmp_path / trouble.replace("below", "file/below")) as watched:
            train_a_little()
        return watched.run.outcome

    run = ddpviz.run(job, world_size=1, record=False, device="cpu")
    assert run.results == ["ok"] and run.outputs[0].count("stopped saving") == 1 and words in run.outputs[0]
    assert (tmp_path / "file").read_text() == "mine"
