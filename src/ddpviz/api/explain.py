"""`ddpviz.explain`: an unmodified training program on local ranks."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ddpviz.api import notebook
from ddpviz.api.hints import add_hint, has_wrapper, note_arguments
from ddpviz.api.own_files import Snapshot
from ddpviz.api.program import Program, describe_program
from ddpviz.api.result import Run
from ddpviz.api.run import interrupt_of, with_results
from ddpviz.emulate.scratch_files.caches import USED_CACHES
from ddpviz.launch import pickling
from ddpviz.launch.caller.output import Echo
from ddpviz.launch.caller.supervisor import execute
from ddpviz.launch.protocol import Job
from ddpviz.launch.scratch import new_folder_name, remove_scratch
from ddpviz.trace import BufferSync
from ddpviz.trace.phrases import listed
from ddpviz.trace.storage import StrPath

FILES_NOT_KEPT = "The files that the program wrote were not kept. --keep-files lets it write them."


def explain(
    path: StrPath | Sequence[object] | None = None,
    *args: object,
    module: str | None = None,
    command: Sequence[object] | None = None,
    world_size: int = 2,
    buffer_sync: BufferSync | None = None,
    timeout: float = 60,
    max_steps: int | None = None,
    emulate_gpus: bool = False,
    slurm: bool = False,
    keep_files: bool = False,
) -> Run:
    """Run a training program, record its ranks, and diagnose them.

    It is the `ddpviz explain` command as a function.

    The script at `path`, or the `module`, is started on `world_size` ranks as torchrun would start it,
    with the command-line arguments `args`. A `command`, or a list in `path`'s place, starts its own ranks.
    `emulate_gpus` shows the program `world_size` GPUs and runs it on the CPU. `slurm` gives each rank the
    variables that srun would. `max_steps` ends it after that many optimizer steps. Such a run leaves
    your files as they were, unless you pass `keep_files`.

    A failure that a finding explains is returned; any other raises RankError. A program that cannot be run
    this way raises ScriptError, a ValueError.
    """
    program = describe_program(
        path,
        *args,
        module=module,
        command=command,
        world_size=world_size,
        buffer_sync=buffer_sync,
        timeout=timeout,
        max_steps=max_steps,
        emulate_gpus=emulate_gpus,
        slurm=slurm,
        keep_files=keep_files,
    )
    with notebook.brief_errors():
        return run_program(program, echo=notebook.echo_in_cell()).checked()


class Series:
    """One or more runs of a program, with a temporary folder that they share."""

    def __init__(self, program: Program) -> None:
        self.folder = new_folder_name()
        self.starts_own_ranks: bool | None = None
        self._before = None if program.writes_its_files else Snapshot(os.getcwd())

    def __enter__(self) -> "Series":
        os.mkdir(self.folder, 0o700)
        return self

    def __exit__(self, *_: object) -> None:
        remove_scratch(self.folder)

    def changed_files(self) -> str | None:
        """A sentence that names the user's files that changed, although they were not to."""
        used = Path(self.folder, USED_CACHES)
        caches = os.fsdecode(used.read_bytes()).splitlines() if used.exists() else []
        if changed := self._before and self._before.changed([*caches, os.path.realpath(self.folder)]):
            return (
                f"{listed(changed, 5)} changed while the program ran. ddpviz cannot hold back what another "
                "command writes, such as a shell's cp, nor what some native libraries write."
            )
        return None

    def remark_on_files(self) -> list[str]:
        if changed := self.changed_files():
            return [f"{changed} The program's other files were not kept."]
        return [FILES_NOT_KEPT] if self._before else []


def run_program(program: Program, echo: Echo | None = None) -> Run:
    """As `explain`, but every failure of a rank is returned."""
    with Series(program) as series:
        try:
            run = run_in_series(program, series, echo=echo)
        except KeyboardInterrupt as interrupt:
            if hasattr(interrupt, "run"):
                interrupt.run.trace.remarks += series.remark_on_files()
            raise
        run.trace.remarks += series.remark_on_files()
        return Run(run.trace, run.results)


def run_in_series(
    program: Program,
    series: Series,
    around: Callable[[], AbstractContextManager[Any]] | None = None,
    *,
    record: bool = True,
    cancel: threading.Event | None = None,
    environment: Mapping[str, str] | None = None,
    echo: Echo | None = None,
    subcommand: str = "explain",
) -> Run:
    """Setting `cancel` raises Cancelled.

    Each rank enters `around()` before the user's code, after the emulations and before the recorder, and
    leaves it when it ends in any way but a kill. What it yielded is sent back, as `run.results[rank]`.
    `environment` is added to the program's variables. `subcommand` is for a hint at what to run instead.
    """
    packed, classes = pickling.pack(around, ()) if around else (None, [])
    job = Job(
        program.work,
        program.world_size,
        program.buffer_sync,
        program.timeout,
        record=record,
        max_steps=program.max_steps,
        emulate_gpus=program.emulate_gpus,
        slurm=program.slurm,
        around=packed,
        series=series.folder,
        keeps_files=program.writes_its_files,
        starts_own_ranks=series.starts_own_ranks,
        environment=dict(environment or {}),
    )
    jobs = execute(job, cancel, echo)
    series.starts_own_ranks = jobs[-1].started_own_ranks
    runs = [with_results(finished, classes) for finished in jobs]
    number = 0
    if len(runs) > 1:
        number = max(range(len(runs)), key=lambda number: _interest(Run(runs[number].trace), number))
        runs[number].trace.remarks.append(
            f"The program ran {len(runs)} jobs, each with a process group of its own. Each was checked, "
            f"and this is job {number + 1}."
        )
    if jobs[-1].was_interrupted:
        note_arguments(runs[number].trace, program)
        raise interrupt_of(runs[number])
    add_hint(jobs[number], program, subcommand)
    return runs[number]


def _interest(run: Run, number: int) -> tuple[bool, bool, int]:
    """The first job with a fault, or else the last one with DDP."""
    has_fault = run.outcome != "ok" or any(finding.severity != "note" for finding in run.findings)
    return has_fault, has_fault or has_wrapper(run.trace), -number if has_fault else number
