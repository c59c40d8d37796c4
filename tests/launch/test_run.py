"""`ddpviz.run` from an ordinary process, which every supported torch can test."""

import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from support.kernel import wait_until
from torch import nn
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel

import ddpviz
from ddpviz.api.run import run_unchecked
from ddpviz.launch import pickling
from ddpviz.launch.caller.supervisor import Cancelled
from ddpviz.launch.rank.devices import place
from ddpviz.trace.events import Collective


def two_forwards(rank):
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(ddpviz.device()))
    first, second = (model(torch.randn(8, 4, device=ddpviz.device())) for _ in range(2))
    (first * second).sum().backward()
    return model.module[0].weight.grad.cpu()


def total(rank, factor=1):
    number = torch.tensor(rank * factor, device=ddpviz.device())
    all_reduce(number)
    return number.item()


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_each_rank_gets_its_number_and_the_arguments(world_size):
    run = ddpviz.run(total, 10, world_size=world_size, device="cpu")
    assert run.results == [10 * sum(range(world_size))] * world_size
    assert (run.outcome, run.backend, run.devices) == ("ok", "gloo", ["cpu"] * world_size)
    assert [event.op for event in run.trace.ranks[0].events if isinstance(event, Collective)] == [
        "all_reduce"
    ]


@pytest.mark.parametrize("record", [True, False])
def test_both_buffer_syncs_work_and_an_emulation_is_labelled(record):
    bump, preserve = (
        ddpviz.run(two_forwards, buffer_sync=each, record=record) for each in ("bump", "preserve")
    )
    assert "modified by an inplace operation" in bump.error
    assert [rank.status for rank in bump.trace.ranks] == ["error", "error"]
    assert bump.trace.first_failed == 0
    assert "ddpviz" + os.sep + "record" not in bump.trace.failed.traceback
    assert torch.equal(*preserve.results)
    assert bump.trace.emulated != preserve.trace.emulated
    assert bump.trace.emulated == (ddpviz.installed_buffer_sync() == "preserve")
    assert bump.trace.recorded == bool(bump.trace.ranks[0].events) == record


def test_ranks_are_as_new_processes_would_be(tmp_path, monkeypatch):
    ddpviz.run(total)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATER", "yes")

    def look(rank):
        print("out", end=" ")
        os.write(2, "é\n".encode())
        draws = [torch.rand(1, dtype=torch.float64).item(), random.random()]
        if "numpy" in sys.modules:
            draws.append(sys.modules["numpy"].random.rand())
        return draws, os.getcwd(), os.environ["SET_LATER"], torch.get_num_threads()

    runs = [ddpviz.run(look), ddpviz.run(look)]
    results = runs[0].results + runs[1].results
    draws = [draw for result in results for draw in result[0]]
    assert len(set(draws)) == len(draws)
    threads = int(os.getenv("OMP_NUM_THREADS", "1"))
    assert {result[1:] for result in results} == {(str(tmp_path), "yes", threads)}
    assert runs[0].outputs[1].endswith("out é\n")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the policy.")
def test_ranks_are_scheduled_as_batch_work_and_the_caller_is_not():
    before = os.sched_getscheduler(0)
    assert ddpviz.run(lambda rank: os.sched_getscheduler(0)).results == [os.SCHED_BATCH] * 2
    assert os.sched_getscheduler(0) == before


def test_heavy_libraries_are_loaded_once_and_not_in_each_rank():
    pytest.importorskip("torchvision")
    loaded = ddpviz.run(lambda rank: {"torch._dynamo", "torchvision"} <= set(sys.modules))
    assert loaded.results == [True, True]


def test_a_rank_that_finishes_early_leaves_the_others_to_work():
    def step(rank):
        pair = dist.new_group([1, 2])
        if rank:
            time.sleep(1.5)
            dist.barrier(pair)
        return rank

    assert ddpviz.run(step, world_size=3, device="cpu").results == [0, 1, 2]


def test_collectives_are_progress_without_a_recorder():
    def step(rank):
        for _ in range(30):
            time.sleep(0.1)
            dist.barrier()

    assert ddpviz.run(step, timeout=2, record=False).outcome == "ok"


def test_a_collectives_own_timeout_is_a_hang():
    def step(rank):
        group = dist.new_group(backend="gloo")
        return time.sleep(600) if rank else dist.monitored_barrier(group, timeout=timedelta(seconds=0.2))

    run = run_unchecked(step, timeout=600)
    assert (run.outcome, run.trace.first_failed) == ("hang", 0)
    assert "time.sleep(600)" in run.trace.ranks[1].traceback


def test_a_killed_rank_takes_its_workers_with_it(tmp_path):
    def step(rank):
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        (tmp_path / "worker").write_text(str(psutil.Process().children()[0].pid))
        os._exit(1)

    assert run_unchecked(step, world_size=1).outcome == "crash"
    worker = int((tmp_path / "worker").read_text())
    wait_until(
        lambda: not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie", "its end"
    )


def test_a_run_in_a_background_thread_can_be_cancelled_while_another_goes_on(tmp_path):
    def step(rank):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        background = pool.submit(run_unchecked, step, timeout=600, cancel=cancel)
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2, "the ranks to start")
            assert ddpviz.run(total).results == [1, 1]
        finally:
            cancel.set()
        assert isinstance(background.exception(), Cancelled)
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


def test_a_result_that_needs_a_process_group_is_that_ranks_error():
    with pytest.raises(ddpviz.RankError, match="cannot be rebuilt outside its rank"):
        ddpviz.run(lambda rank: DistributedDataParallel(nn.Linear(1, 1)), device="cpu")


def test_the_apply_of_a_function_is_sent_by_name():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    def step(rank, twice):
        return float(twice(torch.ones(()))), twice == Twice.apply

    assert ddpviz.run(step, Twice.apply, world_size=1, device="cpu").results == [(2, True)]


def test_what_is_sent_has_a_size_limit(monkeypatch):
    monkeypatch.setattr(pickling, "MAX_BYTES", 10**6)
    with pytest.raises(TypeError, match=r"Argument 1 .* larger than 0.001 GB"):
        ddpviz.run(total, bytes(2 * 10**6))
    with pytest.raises(TypeError, match=r"result .* larger than"):
        pickling.pack_result(bytes(2 * 10**6), [])


@pytest.mark.parametrize(
    "option",
    [
        *({"world_size": size} for size in (0, -1, 9, 2.0, "2", True, None)),
        *({"timeout": seconds} for seconds in (0, -1, "60", None, float("nan"))),
        {"buffer_sync": "old"},
        {"device": "tpu"},
    ],
    ids=str,
)
def test_a_nonsensical_option_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        ddpviz.run(total, **option)


@pytest.mark.parametrize(
    ("function", "words"),
    [(None, "Pass the function itself"), (lambda: 0, "does not fit"), (lambda rank: (yield), "no yield")],
)
def test_a_function_that_cannot_be_a_step_is_refused(function, words):
    with pytest.raises(TypeError, match=words):
        ddpviz.run(function)


@pytest.mark.parametrize(
    ("wanted", "gpus", "nccl", "backend", "devices"),
    [
        ("auto", 0, True, "gloo", ["cpu"] * 3),
        ("cpu", 4, True, "gloo", ["cpu"] * 3),
        ("auto", 3, True, "nccl", ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda", 8, False, "gloo", ["cuda:0", "cuda:1", "cuda:2"]),
        ("auto", 2, True, "gloo", ["cuda:0", "cuda:1", "cuda:0"]),
    ],
)
def test_the_choice_of_backend_and_devices(wanted, gpus, nccl, backend, devices):
    assert place(wanted, 3, gpus, nccl) == (backend, devices)


def test_auto_chooses_the_cpu_on_windows():
    assert place("auto", 2, 2, False, "win32") == ("gloo", ["cpu", "cpu"])


@pytest.mark.gpu
def test_a_model_that_stays_on_the_cpu_makes_a_cpu_run():
    def step(rank):
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()

    assert "Gloo on CPU" in ddpviz.run(step).trace.setup


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_asking_for_cuda_without_it():
    with pytest.raises(ValueError, match="torch finds none"):
        ddpviz.run(total, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True], ids=["a GPU each", "shared GPUs"])
def test_the_error_and_the_gradients_on_gpus(shared):
    world_size = min(torch.cuda.device_count(), 7) + 1 if shared else min(torch.cuda.device_count(), 2)
    torch.ones(1, device="cuda")  # a CUDA context in the caller must not matter
    healthy = ddpviz.run(two_forwards, world_size=world_size, buffer_sync="preserve")
    assert healthy.backend == ("nccl" if world_size <= torch.cuda.device_count() else "gloo")
    assert all(device.startswith("cuda:") for device in healthy.devices)
    assert torch.equal(healthy.results[0], healthy.results[-1])
    failing = ddpviz.run(two_forwards, world_size=world_size, buffer_sync="bump")
    assert failing.findings[0].cause == "buffer-broadcast"
