"""A program that the user names: a script, a module or a command, and how it is to be started."""

import codecs
import json
import os
import shlex
import shutil
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ddpviz.api.options import OptionError, check_options, is_count
from ddpviz.launch.protocol import Command, Script, ScriptError, is_launcher
from ddpviz.trace import BufferSync
from ddpviz.trace.storage import StrPath

MAX_SCRIPT_BYTES = 10_000_000


@dataclass(frozen=True)
class Program:
    """Made by `describe_program`, which checks it."""

    work: Script | Command
    world_size: int = 2
    buffer_sync: BufferSync | None = None
    timeout: float = 60
    max_steps: int | None = None
    emulate_gpus: bool = False
    slurm: bool = False
    keep_files: bool = False

    @property
    def writes_its_files(self) -> bool:
        """A run that is cut short would leave checkpoints of a model that has hardly been trained."""
        return self.keep_files or self.max_steps is None

    def command_line(self, subcommand: str = "explain") -> str:
        """What to type in a terminal to start this program in this way."""
        words = ["ddpviz", subcommand]
        for field, flag in FLAGS.items():
            value = getattr(self, field)
            if value != getattr(Program, field):
                words += (
                    [flag] if value is True else [flag, f"{value:g}" if field == "timeout" else str(value)]
                )
        if isinstance(self.work, Command):
            return shlex.join([*words, "--", *self.work.words])
        return shlex.join([*words, *["-m"] * self.work.is_module, self.work.path, *self.work.args])


FLAGS = {
    "emulate_gpus": "--emulate-gpus",
    "slurm": "--slurm",
    "world_size": "--nproc-per-node",
    "buffer_sync": "--buffer-sync",
    "timeout": "--timeout",
    "max_steps": "--max-steps",
    "keep_files": "--keep-files",
}


def describe_program(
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
) -> Program:
    """Takes what `ddpviz.explain` takes. What cannot be run raises a ValueError that says why."""
    check_options(world_size, buffer_sync, timeout)
    if max_steps is not None and not is_count(max_steps):
        raise OptionError("max_steps", f"must be a whole number from 1 up, or None, not {max_steps!r}.")
    if callable(path):
        raise TypeError("explain takes the path of a script. For a function, use ddpviz.run.")
    if isinstance(path, list | tuple) and command is None:
        path, command = None, path
    work: Script | Command
    if module is not None and command is None:
        # With no path, the first argument lands in its place.
        work = Script(module, [str(arg) for arg in (args if path is None else (path, *args))], is_module=True)
        if is_launcher([module]):
            work = Command([sys.executable, "-m", module, *work.args])
    elif command is not None and module is None and path is None:
        work = _command(command, args)
    elif isinstance(path, str | os.PathLike) and command is None:
        work = Script(os.path.expanduser(path), [str(arg) for arg in args])
        _check_is_no_command(work)
        _check_script(Path(work.path))
    else:
        raise TypeError("Name one program: the path of a script, or module=, or command=.")
    switches = bool(emulate_gpus), bool(slurm), bool(keep_files)
    return Program(work, int(world_size), buffer_sync, float(timeout), max_steps, *switches)


def _command(command: Sequence[object], args: Sequence[object]) -> Command:
    if isinstance(command, str):
        raise TypeError(f"A command is a list of words, such as {shlex.split(command)!r}.")
    if not command:
        raise ScriptError("The command is empty.")
    return Command([str(word) for word in (*command, *args)])


def _check_is_no_command(script: Script) -> None:
    words = [script.path, *script.args]
    if script.path.endswith((".sh", ".bash", ".sbatch", ".slurm")) and os.path.isfile(script.path):
        words.insert(0, "bash")
    elif os.path.exists(script.path) or not (
        shutil.which(script.path) or script.path in ("python", "torchrun")
    ):
        return
    raise ScriptError(
        f"{script.path} is not a Python script. Put two dashes before a command: -- {shlex.join(words)}\n"
        f"From Python, pass its words as a list."
    )


def _check_script(path: Path) -> None:
    if path.is_dir():
        raise ScriptError(f"{path} is a folder. Name the training script in it.")
    if not path.is_file():
        raise ScriptError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            source = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise ScriptError(f"Cannot read {path}: {error.strerror}.") from None
    if path.suffix == ".ipynb" or _is_notebook(source):
        raise ScriptError(
            f"{path} is a notebook, and `explain` needs a script. Inside a notebook, pass the training "
            f'function to ddpviz.run. Or make a script of it: jupyter nbconvert --to script "{path}"'
        )
    if len(source) > MAX_SCRIPT_BYTES:
        raise ScriptError(f"{path} is larger than {MAX_SCRIPT_BYTES // 10**6} MB, the limit for a script.")
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ScriptError(f"{path} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    if b"\0" in source:
        raise ScriptError(f"{path} is not a Python script: it holds binary data.")
    if not source.removeprefix(codecs.BOM_UTF8).strip():
        raise ScriptError(f"{path} is empty.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks will give them
            compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = f"\n    {error.text.strip()}" if error.text else ""
        raise ScriptError(f"{path} has a syntax error on line {error.lineno}: {error.msg}{line}") from None


def _is_notebook(source: bytes) -> bool:
    """A notebook's JSON can be valid Python, and would run as a script that does nothing."""
    try:
        document = json.loads(source)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and "cells" in document
