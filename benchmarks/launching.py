"""How long a learner waits for ranks, and what they cost in memory."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from common import (
    ROOT,
    Result,
    Unavailable,
    lesson_source,
    lesson_step,
    lesson_under_torchrun,
    netns,
    read_for_a_while,
    starting_by,
    timed,
    torchrun,
)

import ddpviz
from ddpviz.launch.caller.environment import inherited
from ddpviz.launch.rank.main import wait_for_turns


def _run_lesson() -> None:
    assert ddpviz.run(lesson_step(), buffer_sync="bump").findings[0].cause == "buffer-broadcast"


def _live_rank(rank: int, orders: Connection) -> None:
    os.environ.update(inherited())
    wait_for_turns()  # as a rank does
    import torch.distributed as dist

    from ddpviz.emulate.buffer_broadcast import behaving_as

    while path := orders.recv():
        dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
        with behaving_as("bump"), suppress(RuntimeError):
            lesson_step()(rank)
        dist.destroy_process_group()
        orders.send("done")


@contextmanager
def _live_ranks() -> Iterator[Any]:
    """The floor: a function that runs the step, unrecorded, in a new group of two waiting processes."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    ranks = [
        context.Process(target=_live_rank, args=(rank, pipes[rank][1]), daemon=True) for rank in range(2)
    ]

    def step(folder: str) -> None:
        path = os.path.join(folder, str(time.monotonic_ns()))
        for ours, _ in pipes:
            ours.send(path)
        for ours, _ in pipes:
            assert ours.poll(120) and ours.recv() == "done"

    with tempfile.TemporaryDirectory() as folder:
        for rank in ranks:
            rank.start()
        try:
            yield partial(step, folder)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def _after_a_pause(work: Any) -> float:
    time.sleep(0.2)
    return timed(work)


def rerun() -> Iterator[Result]:
    baseline = lesson_under_torchrun()
    with starting_by("fork"), _live_ranks() as on_live_ranks:
        pairs = [(_after_a_pause(_run_lesson), _after_a_pause(on_live_ranks)) for _ in range(22)][2:]
    ours, floor = map(median, zip(*pairs, strict=True))
    faster, slower = baseline / ours, ours / floor
    yield Result(
        "Rerun", f"{ours:.3f} s; torchrun {baseline:.1f} s: {faster:.0f}× faster", "30× faster", faster >= 30
    )
    yield Result("Rerun against the floor", f"floor {floor:.3f} s: {slower:.1f}×", "4×", slower <= 4)


def spawn() -> Iterator[Result]:
    baseline, times = lesson_under_torchrun(), []
    with starting_by("spawn"):
        _run_lesson()
        for _ in range(5):
            read_for_a_while()
            times.append(timed(_run_lesson))
    ours = median(times)
    measured = f"{ours:.3f} s; torchrun {baseline:.1f} s: {baseline / ours:.0f}× faster"
    yield Result("Rerun, spawned ahead", measured, "10× faster", baseline / ours >= 10)


def first() -> Iterator[Result]:
    from support.kernel import Kernel

    baseline, times = lesson_under_torchrun(), []
    for _ in range(3):
        with Kernel(as_in_lab=True) as kernel:
            kernel.run("pass")
            times.append(
                timed(partial(kernel.run, lesson_source() + "run = ddpviz.run(with_ddp, buffer_sync='bump')"))
            )
    ours = median(times)
    measured = f"{ours:.1f} s; torchrun {baseline:.1f} s: {ours / baseline:.2f}×"
    yield Result("First run in a new kernel", measured, "0.5×", ours <= 0.5 * baseline)


def compare() -> Iterator[Result]:
    gan = ddpviz.case("gan")
    call = 'train(make_batches(3, 4, 0.0), torch.device("cpu"))'
    baseline = torchrun("\n".join([gan.model_source, gan.data_source, gan.loop_source]), call)
    for method, launches in (("fork", 0.4), ("spawn", 0.4)):
        times = []
        with starting_by(method):
            _run_lesson()
            for _ in range(3):
                read_for_a_while()
                times.append(timed(lambda: ddpviz.compare(gan, buffer_sync="bump")))
        ours = median(times)
        measured = f"{ours:.1f} s; torchrun {baseline:.1f} s: {ours / baseline:.2f}×"
        yield Result(f"Every fix on gan, by {method}", measured, f"{launches}×", ours < launches * baseline)


def command() -> Iterator[Result]:
    """A healthy script that ends as it always does, under torchrun with and without `explain`."""
    if not netns.available():
        raise Unavailable("torchrun listens on every address, and there is no network namespace to put it in")
    script = ROOT / "tests" / "scripts" / "programs" / "launched_siamese.py"
    with tempfile.TemporaryDirectory() as folder:
        healthy = Path(folder, "train.py")
        source = script.read_text(encoding="utf-8").replace("b = embed(right)", "b = right.mean()")
        healthy.write_text(source, encoding="utf-8")
        bare = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            healthy,
            "--local-rank=0",
        ]
        explained = [sys.executable, "-m", "ddpviz", "explain", "--buffer-sync=bump", "--", *bare]

        def seconds(words: list[Any]) -> float:
            return timed(lambda: subprocess.run(netns.loopback_only(words), check=True, capture_output=True))

        ours, baseline = map(
            median, zip(*[(seconds(explained), seconds(bare)) for _ in range(3)], strict=True)
        )
    measured = f"{ours:.1f} s; bare {baseline:.1f} s: {ours / baseline:.2f}×"
    yield Result("explain -- torchrun", measured, "at most 1.3×", ours <= 1.3 * baseline)


def memory() -> Iterator[Result]:
    step, caller = lesson_step(), os.getpid()

    def step_and_weigh(rank: int) -> int:
        import torch.distributed as dist

        with suppress(RuntimeError):
            step(rank)
        dist.barrier()
        size = sum(child.memory_full_info().pss for child in psutil.Process(caller).children(recursive=True))
        dist.barrier()
        return size

    for method in ("fork", "spawn"):
        with starting_by(method):
            size = max(ddpviz.run(step_and_weigh, buffer_sync="bump").results)
        yield Result(
            f"Memory beyond the kernel, by {method}", f"{size / 1e6:.0f} MB", "under 1 GB", size < 1e9
        )
