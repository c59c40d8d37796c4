"""`ddpviz.one_device`: checks what it is given, and starts the search for a verdict."""

import shlex
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ddpviz.api import notebook
from ddpviz.api.explain import Series
from ddpviz.api.options import OptionError
from ddpviz.api.program import Program, describe_program
from ddpviz.comparison.one_device.result import OneDevice
from ddpviz.comparison.one_device.runs import Function, Runs
from ddpviz.comparison.one_device.search import check
from ddpviz.comparison.programs import DEFAULT_STEPS
from ddpviz.comparison.progress import progress_in_cell
from ddpviz.launch.protocol import ScriptError
from ddpviz.trace import BufferSync
from ddpviz.trace.files import StrPath


def one_device(
    path: Callable[..., Any] | StrPath | Sequence[object] | None = None,
    *args: Any,
    module: str | None = None,
    command: Sequence[object] | None = None,
    single: str | Sequence[object] | None = None,
    world_size: int = 2,
    buffer_sync: BufferSync | None = None,
    timeout: float = 60,
    max_steps: int = DEFAULT_STEPS,
    emulate_gpus: bool = False,
    slurm: bool = False,
    keep_files: bool = False,
    device: str = "auto",
    cancel: threading.Event | None = None,
) -> OneDevice:
    """Find out whether the ranks get the gradient that one device would get from all their examples.

    It is the `ddpviz one-device` command as a function. Name a program as for `ddpviz.explain`, or pass a
    rank's function and its `args`, as for `ddpviz.run`. Only a function takes `device`.

    It runs on `world_size` ranks for `max_steps` optimizer steps, and then on one. `single` is the command
    for that second run, where a program's own flags set its sizes.
    """
    options: dict[str, Any] = {"world_size": world_size, "buffer_sync": buffer_sync, "timeout": timeout}
    options["max_steps"], function = max_steps, None
    if callable(path):
        given = {"module": module, "command": command, "single": single, "emulate_gpus": emulate_gpus}
        if extra := [
            name for name, value in (given | {"slurm": slurm, "keep_files": keep_files}).items() if value
        ]:
            raise ValueError(f"Leave out {' and '.join(extra)}, which only a program takes.")
        program, function = describe_program(command=["unused"], **options), Function(path, args, device)
    elif device != "auto":
        raise ValueError("Leave out device, which only a function takes.")
    else:
        options |= {"emulate_gpus": emulate_gpus, "slurm": slurm, "keep_files": keep_files}
        program = describe_program(path, *args, module=module, command=command, **options)
    with notebook.brief_errors(), progress_in_cell() as bar:
        return check_program(program, single, lambda run: bar(0, 1, run), function, cancel)


def check_program(
    program: Program,
    single: str | Sequence[object] | None,
    announce: Callable[[str], object],
    function: Function | None = None,
    cancel: threading.Event | None = None,
) -> OneDevice:
    if program.world_size < 2:
        raise OptionError("world_size", "must be 2 or more, as the ranks are compared with one device.")
    program = replace(program, max_steps=program.max_steps or DEFAULT_STEPS)
    alone = None if single is None else replace(program, work=_single(single).work)
    with Series(program) as series:
        return check(Runs(program, series, announce, alone, function, cancel))


def _single(command: str | Sequence[object]) -> Program:
    try:
        words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    except ValueError as error:
        raise ScriptError(f"The command for one device cannot be read: {error}.") from None
    return describe_program(*words) if words and words[0].endswith(".py") else describe_program(command=words)
