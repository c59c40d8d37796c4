"""Faults that need kernels of their own."""

from contextlib import ExitStack
from functools import partial

import psutil
import pytest
from support.kernel import Kernel, is_alive, wait_until
from support.netns import loopback_only
from support.notebook_ranks import PRELUDE, assert_recovered, start_stuck

from ddpviz.launch.caller import processes

pytestmark = pytest.mark.course


def kill_in_mid_collective(kernel):
    start_stuck(kernel)
    kernel.process.kill()
    wait_until(lambda: not kernel.processes(), "everything that the kernel started to end")
    assert kernel.temporary_files() == []


def test_eight_kernels_at_once_and_one_of_them_killed():
    with ExitStack() as stack:
        kernels = [stack.enter_context(Kernel()) for _ in range(8)]
        cell = (
            PRELUDE + "print([ddpviz.run(lambda rank: total(rank * {}), device='cpu').results for _ in 'ab'])"
        )
        requests = [kernel.send(cell.replace("{}", str(number))) for number, kernel in enumerate(kernels)]
        for number, (kernel, request) in enumerate(zip(kernels, requests, strict=True)):
            assert kernel.wait(request).printed == f"{[[number + 2.0] * 2] * 2}\n"
        kill_in_mid_collective(kernels[0])
        assert_recovered(kernels[1])


def test_a_host_name_that_does_not_resolve():
    loopback_only(["true"])  # skips before a kernel is made
    with Kernel(wrap=partial(loopback_only, hostname="nowhere.invalid")) as kernel:
        kernel.run(PRELUDE + "import socket; run = ddpviz.run(total, device='cpu')")
        assert kernel.attempt("socket.gethostbyname(socket.gethostname())").error_type == "gaierror"
        assert kernel.value("run.results") == [3.0, 3.0]
        assert "resolve" not in kernel.value("run.outputs[0]")


def test_the_spawn_path_starts_ranks_ahead_and_survives_the_same_faults():
    with Kernel(env={"DDPVIZ_START_METHOD": "spawn"}) as kernel:
        kernel.run(PRELUDE)
        kernel.run("def step(rank):\n    return modle(rank) if rank else barrier()")
        reply = kernel.attempt("ddpviz.run(step, timeout=600)")
        assert reply.error.startswith("Rank 1 failed") and "return modle(rank) if rank" in reply.error

        spares = kernel.processes()
        assert [spare.parent() for spare in spares] == [kernel.process] * 2
        spares[0].kill()
        wait_until(lambda: len(kernel.processes()) == 1, "a spare to die")
        kernel.run("run = failed(lambda rank: os._exit(5) if rank else os.getpid())")
        assert kernel.value("run.outcome, run.results[0]") == ("crash", spares[1].pid)
        assert "code 5" in kernel.value("run.error")

        request = start_stuck(kernel)
        kernel.interrupt()
        assert kernel.wait(request).error_type == "KeyboardInterrupt"
        wait_until(lambda: len(kernel.processes()) <= 2, "the ranks to end")
        assert kernel.temporary_files() == []
        kill_in_mid_collective(kernel)


@pytest.mark.parametrize("as_in_lab", [False, True])
def test_ranks_start_loading_before_the_first_run_and_not_for_a_reader(as_in_lab):
    with Kernel(as_in_lab=as_in_lab) as kernel:
        kernel.run("1 + 1")
        assert kernel.processes() == []
        kernel.run("name = 'ddpviz'" if as_in_lab else "import ddpviz")
        (fork_server,) = kernel.processes()
        kernel.run("import os, ddpviz; run = ddpviz.run(lambda rank: os.getppid(), device='cpu')")
        assert kernel.value("run.results") == [fork_server.pid] * 2
        if as_in_lab:
            assert_only_an_idle_fork_server_ends(kernel, fork_server)


def assert_only_an_idle_fork_server_ends(kernel, fork_server):
    kernel.run(
        """
        import time
        from ddpviz.launch.caller import processes

        processes.IDLE_SECONDS = 0.5
        processes.pool.warm_up()
        run = ddpviz.run(lambda rank: time.sleep(1) or os.getppid(), device="cpu")
        """
    )
    assert kernel.value("run.results") == [fork_server.pid] * 2
    wait_until(lambda: not kernel.processes(), "the idle fork server to end")
    assert kernel.value("ddpviz.run(lambda rank: rank, device='cpu').results") == [0, 1]


def test_idle_spare_ranks_end(monkeypatch):
    monkeypatch.setenv(processes.METHOD_VARIABLE, "spawn")
    monkeypatch.setattr(processes, "IDLE_SECONDS", 0.2)
    before = set(psutil.Process().children())
    processes.ProcessPool().warm_up()
    spares = set(psutil.Process().children()) - before
    assert len(spares) == 2
    wait_until(lambda: not any(map(is_alive, spares)), "the spare ranks to end")
