"""Programs that start their own ranks: how they are followed, and how they end."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
import venv
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from support.netns import loopback_only

import ddpviz
from ddpviz.api.explain import Series, run_in_series, run_program
from ddpviz.api.program import describe_program
from ddpviz.cli import main

TRAIN = """\
import os, sys, time
import torch, torch.distributed as dist, torch.multiprocessing as mp
from torch import nn

def train(rank, size=2, forwards=2, steps=2, then=""):
    dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=size)
    print(f"hello from {rank}")
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        sum(model(torch.randn(8, 4)) for _ in range(forwards)).square().mean().backward()
        optimizer.step()
    exec(then)
    dist.destroy_process_group()

def stuck(rank):
    dist.barrier()
    with open(f"stuck{rank}", "w") as file:
        print(os.getpid(), file=file)
    time.sleep(600) if rank else dist.barrier()

if __name__ == "__main__":
"""
AT_FAULT = ("buffer-broadcast", 11)
PROCESSES = """
children = [mp.get_context({!r}).Process(target=train, args=[rank]) for rank in range({}, 2)]
for child in children: child.start()
{}
for child in children: child.join()
"""
NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")


@pytest.fixture
def write(tmp_path, monkeypatch):
    (tmp_path / "mes expériences").mkdir()
    monkeypatch.chdir(tmp_path / "mes expériences")

    def write(main):
        Path("train.py").write_text(TRAIN + textwrap.indent(textwrap.dedent(main), "    "))
        return "train.py"

    return write


def unchecked(*args, **options):
    return run_program(describe_program(*args, buffer_sync="bump", **options))


def fault_of(run):
    return run.findings[0].cause, run.findings[0].line


def assert_gone(pids):
    deadline = time.monotonic() + 30
    for pid in pids:
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"process {pid} was left behind"
            time.sleep(0.05)


def stuck_pids():
    files = [Path(f"stuck{rank}") for rank in range(2)]
    deadline = time.monotonic() + 200
    while not all(file.exists() and file.read_text().endswith("\n") for file in files):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return [int(file.read_text()) for file in files]


@pytest.mark.parametrize(
    "main",
    [
        "mp.spawn(train, nprocs=2)",
        "mp.start_processes(train, nprocs=2, start_method='fork')",
        PROCESSES.format("fork", 0, ""),
        PROCESSES.format("spawn", 1, "train(0)"),
        PROCESSES.format("fork", 1, "train(0)"),
        "with mp.get_context('fork').Pool(2) as pool: pool.map(train, range(2), 1)",
        "started = mp.spawn(train, nprocs=2, join=False)\nwhile not started.join(): pass",
    ],
    ids=["spawn", "fork", "processes", "a spawned process", "the parent is rank 0", "pool", "join later"],
)
def test_a_script_that_starts_its_own_ranks_just_works(write, main):
    run = ddpviz.explain(write(main), buffer_sync="bump")
    assert fault_of(run) == AT_FAULT and [rank.status for rank in run.trace.ranks] == ["error"] * 2
    assert "hello from 1" in run.outputs[1] and "hello from 0" not in run.outputs[1]


def test_the_program_says_how_many_ranks_there_are_and_max_steps_ends_them(write):
    run = unchecked(write("mp.spawn(train, (3, 1, 10**9), nprocs=3)"), world_size=3, max_steps=2)
    assert (run.outcome, [rank.status for rank in run.trace.ranks]) == ("ok", ["stopped"] * 3)


def test_of_several_jobs_the_one_at_fault_is_reported(write):
    run = unchecked(
        write("for forwards in (1, 2):\n    mp.start_processes(train, (2, forwards), 2, start_method='fork')")
    )
    assert fault_of(run) == AT_FAULT and "this is job 2" in run.limits[-1]


def test_what_the_context_yields_comes_back_from_each_rank(write):
    @contextmanager
    def count_steps():
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        steps = []
        with register_optimizer_step_pre_hook(lambda *_: steps.append(torch.distributed.get_rank())):
            yield steps

    for method in ("spawn", "fork"):
        program = describe_program(
            write(f"mp.start_processes(train, (2, 1, 9), 2, start_method={method!r})"), max_steps=2
        )
        with Series(program) as series:
            assert run_in_series(program, series, count_steps, record=False).results == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("main", "outcome", "rank", "words"),
    [
        ("mp.spawn(train, (2, 1, 1, 'modle() if rank else dist.barrier()'), 2)", "error", 1, "'modle'"),
        (
            "mp.spawn(train, (2, 1, 1, 'os.abort() if rank else dist.barrier()'), 2)",
            "crash",
            1,
            "Fatal Python error",
        ),
        (
            "mp.spawn(train, (2, 1, 1, 'os._exit(0) if rank else dist.barrier()'), 2)",
            "hang",
            0,
            "already finished",
        ),
        ("mp.spawn(train, (2, 1, 1, '', 'one too many'), 2)", "error", 0, "TypeError"),
        ("mp.spawn(train, (2, 1), 2); print(scores)", "error", 0, "The ranks had finished"),
    ],
    ids=["typo", "abort", "leaves early", "fails before it joins", "the parent fails"],
)
def test_a_failure_is_blamed_on_its_cause_and_not_on_the_launcher(write, main, outcome, rank, words):
    run = unchecked(write(main), timeout=600)
    assert (run.outcome, run.trace.first_failed) == (outcome, rank)
    assert words in str(ddpviz.RankError(run)) + "".join(map(str, run.findings))


def test_a_hang_names_the_rank_that_stays_away_and_leaves_no_process(write):
    run = unchecked(write("mp.spawn(train, (2, 1, 1, 'stuck(rank)'), 2)"), timeout=3)
    assert (run.outcome, run.trace.first_failed) == (
        "hang",
        1,
    ) and "time.sleep(600)" in run.trace.failed.traceback
    assert_gone(stuck_pids())
    assert "No process joined as rank 1 of 2" in unchecked(write("mp.spawn(train)"), timeout=3).error


def test_a_module_and_a_forked_childs_status(write):
    Path("package").mkdir()
    Path("package/settings.py").write_text("FORWARDS = 2")
    write("""
        from . import settings
        for ending, status in [("sys.exit(3)", 3), ("sys.exit('why')", 1), ("1 / 0", 1), ("sys.exit()", 0)]:
            if not (child := os.fork()):
                exec(ending)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
        train(int(os.environ["RANK"]), forwards=settings.FORWARDS, steps=int(sys.argv[1]))
    """)
    Path("train.py").rename("package/train.py")
    assert fault_of(ddpviz.explain(1, module="package.train", buffer_sync="bump")) == AT_FAULT
    torchruns = [
        "--standalone",
        "--nnodes=1",
        "--nproc_per_node",
        "gpu",
        "--master_port",
        "1234",
        "--rdzv-backend",
        "c10d",
    ]
    assert main(["explain", *torchruns, "--buffer-sync", "bump", "-m", "package.train", "1"]) == 1
    assert "No module named absent" in unchecked(module="absent").error


def test_a_shell_script_with_torchrun_a_sitecustomize_and_ctrl_c(write, tmp_path):
    write("""
        import builtins
        assert builtins.CUSTOMISED
        train(int(os.environ["RANK"]), forwards=1, then="stuck(rank)")
    """)
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.CUSTOMISED = True")
    Path("job.sh").write_text("sleep 600 & echo $! > sleeper\ntorchrun --nproc-per-node 2 train.py\n")
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    command = [
        sys.executable,
        "-m",
        "ddpviz",
        "explain",
        "--json",
        "--html",
        "run.html",
        "--",
        "sh",
        "job.sh",
    ]
    with subprocess.Popen(
        loopback_only(command),
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as explaining:
        pids = stuck_pids()
        explaining.send_signal(signal.SIGINT)
        out, err = explaining.communicate()
    assert (explaining.returncode, json.loads(out)["outcome"]) == (130, "interrupted")
    assert "hello from 1" in err and "Rank 1 was running" in err and "Traceback" not in err
    assert Path("run.html").stat().st_size > 10_000
    assert_gone([*pids, int(Path("sleeper").read_text())])


def test_a_command_ends_when_ddpviz_is_killed(write):
    command = [
        sys.executable,
        "-m",
        "ddpviz",
        "explain",
        "--",
        "sh",
        "-c",
        "setsid sleep 600 & echo $! > stuck0; echo $$ > stuck1; wait",
    ]
    with subprocess.Popen(command) as explaining:
        pids = stuck_pids()
        explaining.kill()
    assert_gone(pids)


def test_the_path_file_keeps_the_hook_where_a_command_replaces_pythonpath(write, tmp_path):
    venv.create(tmp_path / "env")
    packages = Path(
        sysconfig.get_path(
            "purelib", "venv" if sys.version_info >= (3, 11) else "posix_prefix", {"base": tmp_path / "env"}
        )
    )
    package = Path(ddpviz.__file__).parent
    (packages / "all.pth").write_text(f"{package.parent}\n{sysconfig.get_path('purelib')}\n")
    (packages / "follow.pth").write_text((package / "launch/rank/startup/ddpviz-follow.pth").read_text())
    code = "import sys; print('hooked:', 'ddpviz.launch.rank.followed' in sys.modules)"
    with pytest.raises(ValueError, match="hooked: True"):
        unchecked(["env", "PYTHONPATH=.", tmp_path / "env/bin/python", "-c", code])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-launcher"], "There is no command no-such-launcher"),
        (["--", "sh", "-c", "echo no data; exit 3"], "exited with status 3"),
        (["--", "python", "-c", "pass"], "nothing was checked"),
        (["--timeout", "1", "--", "sleep", "600"], "no progress for 1 s"),
        (["python", "train.py"], "-- python train.py"),
        (["--nnodes", "2", "train.py"], "Leave out --nnodes"),
        ([], "Name what to run"),
    ],
)
def test_a_command_that_starts_no_ranks(write, capfd, words, message):
    assert main(["explain", *words]) == 2
    out, err = capfd.readouterr()
    assert out == "" and message in err


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run(
        [sys.executable, "-m", "ddpviz", "snippet"], stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@NO_GPU
@pytest.mark.parametrize(
    ("main_part", "flags"),
    [
        ("torch.ones(1).cuda(); train(int(os.environ['RANK']))", "--emulate-gpus"),
        ("mp.spawn(train, nprocs=torch.cuda.device_count())", "--emulate-gpus"),
        ("assert torch.cuda.is_available(); mp.spawn(train, nprocs=2)", "--emulate-gpus"),
        ("train(int(os.environ['SLURM_PROCID']))", "--slurm"),
        ("torch.cuda.is_available() and train(int(os.environ['SLURM_PROCID']))", "--emulate-gpus --slurm"),
    ],
)
def test_the_command_that_is_offered_instead_finds_the_fault(write, capfd, main_part, flags):
    assert main(["explain", "--buffer-sync", "bump", write(main_part), "a b"]) == 2
    lines = "".join(capfd.readouterr()).splitlines()
    offered = next(line.strip() for line in lines if line.startswith("    ddpviz explain"))
    assert offered == f"ddpviz explain {flags} --buffer-sync bump train.py 'a b'"
    assert main(shlex.split(offered)[1:]) == 1


@pytest.mark.parametrize(
    "start",
    [
        "mp.spawn(train, nprocs=2)",
        "mp.spawn(train, nprocs=int(os.environ.get('WORLD_SIZE', 2)))",
        "os.environ.get('LOCAL_RANK'); time.sleep(4); mp.spawn(train, nprocs=2)",
        PROCESSES.format("fork", 0, ""),
        PROCESSES.format("fork", 1, "train(0)"),
    ],
    ids=["spawn", "reads the world size", "reads its rank", "processes", "the parent is rank 0"],
)
def test_the_lines_before_a_script_starts_its_ranks_run_once(write, start):
    run = unchecked(write(f"os.makedirs('run1'); os.system('echo once >> count')\n{start}"))
    assert (
        fault_of(run) == AT_FAULT and Path("count").read_text().split() == ["once"] and not run.trace.remarks
    )


def test_ranks_that_a_script_starts_get_its_own_variables_and_not_torchruns(write):
    check = "assert [os.getenv(name) for name in ('RANK', 'WORLD_SIZE', 'MASTER_PORT')] == [None, '2', '9']"
    main = f"""
        os.environ["WORLD_SIZE"] = "2"
        os.environ.setdefault("MASTER_PORT", "9")
        mp.spawn(train, (2, 1, 1, {check!r}), 2)
    """
    assert unchecked(write(main)).outcome == "ok"


def test_a_script_that_counts_computers_by_world_size_is_started_again_and_says_so(write):
    run = unchecked(write("mp.spawn(train, (2 * int(os.environ.get('WORLD_SIZE', 1)),), 2)"))
    assert fault_of(run) == AT_FAULT and run.trace.world_size == 2 and "ran more than once" in run.limits[-1]


def test_a_rank_may_wait_for_another_before_it_joins(write):
    main = """
        open(os.environ["RANK"], "w").close()
        while not os.path.exists("1"): time.sleep(0.01)
        train(int(os.environ["RANK"]))
    """
    assert fault_of(unchecked(write(main), timeout=12)) == AT_FAULT
