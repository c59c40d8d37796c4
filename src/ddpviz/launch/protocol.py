"""The messages that the caller and the processes of a run send each other, over multiprocessing's connections."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ddpviz.trace import BufferSync

MAX_WORLD_SIZE = 8
# Libraries that are slow to import, and are loaded ahead once a run has shown a need for them.
WORTH_PRELOADING = (
    "torchvision",
    # A rank imports these to unpack its work, which takes longer than a small step.
    "ddpviz.comparison.compare",
    "ddpviz.course.cases.reported_cases",
    "ddpviz.course.exercises.steps",
    "ddpviz.course.loops.own_case",
    "ddpviz.course.widgets.playground.combinations",
)
REQUEST_BYTES = 4096  # the most that a request to the fork server takes

# Variables by which a process that a program has started finds the start-up hook, and then the caller.
HOOK_VARIABLE = "DDPVIZ_FOLLOW_HOOK"
ADDRESS_VARIABLE = "DDPVIZ_FOLLOW_ADDRESS"
KEY_VARIABLE = "DDPVIZ_FOLLOW_KEY"
FOLDER_VARIABLE = "DDPVIZ_FOLLOW_FOLDER"
SERIES_VARIABLE = "DDPVIZ_FOLLOW_SERIES"  # set only where the program's files are not kept


class ScriptError(ValueError):
    """A script cannot be explained as it was given. The message says what to do instead."""


@dataclass
class Script:
    path: str
    args: list[str]
    is_module: bool = False  # `path` is then a name for `python -m`


@dataclass
class Command:
    words: list[str]


@dataclass
class Job:
    """The first order to a process. Any later one asks for its stack."""

    work: bytes | Script | Command  # bytes are a packed function
    world_size: int
    buffer_sync: BufferSync | None
    timeout: float
    device: str = "auto"
    record: bool = True
    max_steps: int | None = None
    emulate_gpus: bool = False
    slurm: bool = False
    around: bytes | None = None  # a packed function that gives a context manager for each rank to enter
    sends_prints: bool = False
    rank: int | None = None  # None where the program starts its own ranks, and numbers them
    series: str | None = (
        None  # a folder of the caller's, for several runs. The ranks remove it if it is killed
    )
    keeps_files: bool = True
    starts_own_ranks: bool | None = None  # of a script, if an earlier run has shown it
    # For the first copy of a script where that is not known: each launcher's variable, and its value otherwise.
    alone: dict[str, str | None] | None = None
    # The rest describes the caller at the moment of the run.
    is_forked: bool = False  # where ranks are forks, so may their children be
    scratch: str = ""
    folder: str = ""
    path: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)


@dataclass
class Setup:
    """What a process runs on, sent again whenever more is known. The first one ends its start-up."""

    torch_version: str
    buffer_sync: BufferSync
    emulated: bool
    rank: int | None  # None until it joins a process group
    world_size: int
    backend: str = "gloo"
    device: str = "cpu"
    rank_variable: str | None = None  # RANK, for a process that fails before it joins
    has_left: bool = False  # it has called destroy_process_group
    sync_batch_norm_on_cpu: bool = False
    asked_for_gpu: bool = False
    has_gpu: bool = False  # known once the program has asked, or has failed
    remarks: list[str] = field(default_factory=list)
    # What the first copy of a script has done.
    read_rank: bool = False
    read_world_size: bool = False
    own_ranks: int | None = None  # how many it is starting; 0 where it does not say


@dataclass
class Printed:
    text: str


@dataclass
class Posted:
    """What a function tells its caller while it runs."""

    value: Any


@dataclass
class Stack:
    text: str
    in_collective: bool


class StartsOwnRanks(Exception):
    """A script starts its own ranks, and cannot carry on as it was started."""


@dataclass
class Refusal:
    """The run makes no sense here: the caller raises `error`."""

    error: Exception


@dataclass
class Ending:
    status: Literal["ok", "error", "stopped"]
    result: bytes | None = None
    error: str | None = None
    error_type: str | None = None
    traceback: str | None = None
    failed_at: float | None = None
    imported: list[str] = field(default_factory=list)  # those of WORTH_PRELOADING that it used


_LAUNCHERS = re.compile(
    r"(^|[\s/\\])(torchrun|torch\.distributed\.(run|launch)|accelerate( |-|\.commands\.)launch|fabric run)(\s|$)"
)


def is_launcher(words: Sequence[str]) -> bool:
    """Whether a command line is known to start ranks."""
    return bool(_LAUNCHERS.search(" ".join(words)))


def sigterm_note(job: Job, pid: int) -> Path:
    """Where a rank that the program started writes its stack, if it is sent SIGTERM."""
    return Path(job.scratch, f"sigterm-{pid}")


def receive(connection: Any) -> Iterator[Any]:
    """Each message, until the other side is gone. A kill can cut the last one short."""
    while True:
        try:
            yield connection.recv()
        except (EOFError, OSError):
            return
