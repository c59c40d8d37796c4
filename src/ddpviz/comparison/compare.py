"""`ddpviz.compare`: checks what it is given, and passes it to the comparison of a case or of a program."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast, get_args, overload

from ddpviz.api.notebook import brief_errors
from ddpviz.api.program import describe_program
from ddpviz.comparison.edits import prove_edit
from ddpviz.comparison.loops import compare_case
from ddpviz.comparison.program_results import ProgramTable, Proof
from ddpviz.comparison.programs import DEFAULT_STEPS, SWITCHABLE, compare_fixes
from ddpviz.comparison.progress import Progress, progress_in_cell
from ddpviz.comparison.rows import wanted_ids
from ddpviz.comparison.table import Table
from ddpviz.comparison.training_loop import Data, TrainingLoop
from ddpviz.trace import BufferSync
from ddpviz.trace.files import StrPath
from ddpviz.trace.fixes import COMPARED

_Program = StrPath | Sequence[object]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _taking_a_programs_arguments(function: _Function) -> _Function:
    """A program's arguments follow it, as for `explain`, though the second place is `buffer_sync`'s."""

    @wraps(function)
    def compare(*given: Any, **options: Any) -> Any:
        if "path" in options and not given:
            given = (options.pop("path"),)
        is_behaviour = len(given) == 2 and "buffer_sync" not in options and given[1] in get_args(BufferSync)
        if len(given) > 1 and not isinstance(given[0], TrainingLoop) and not is_behaviour:
            given = (given[0], options.pop("buffer_sync", None), *given[1:])
        with brief_errors():
            return function(*given, **options)

    return cast(_Function, compare)


@overload
def compare(case: TrainingLoop, buffer_sync: BufferSync | None = None, **options: Any) -> Table: ...
@overload
def compare(case: _Program | None = None, *args: object, against: StrPath, **options: Any) -> Proof: ...
@overload
def compare(
    case: _Program | None = None, *args: object, against: None = None, **options: Any
) -> ProgramTable: ...
@_taking_a_programs_arguments  # type: ignore[misc]
def compare(
    case: TrainingLoop | _Program | None = None,
    buffer_sync: BufferSync | None = None,
    *args: object,
    fixes: Iterable[str] | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    skew: float = 0.0,
    steps: int | None = None,
    device: str = "auto",
    timeout: float = 30,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
    module: str | None = None,
    command: Sequence[object] | None = None,
    max_steps: int | None = None,
    emulate_gpus: bool = False,
    slurm: bool = False,
    keep_files: bool = False,
    save: StrPath | None = None,
    against: StrPath | None = None,
) -> Table | Proof:
    """Apply each fix, run it on real ranks for three `steps`, or as many as you give, and measure what it does.

    It returns a table whose `rows` each have a `fix`, a `verdict` and the measurements. `fixes` names the
    ids to try; by default, all. A fix that makes no progress for `timeout` seconds has hung.

    `case` is one of the five from `ddpviz.case`, or your own `ddpviz.Case`. It runs in float64, on its own
    number of ranks unless you give `world_size`. `device` is as for `ddpviz.run`. `batch_size` and `skew`
    change the data of the five.

    Or it is a program, named as for `ddpviz.explain`: `compare("train.py", "--lr", "0.1")`, a list for a
    command, or `module=`. `max_steps` is then another name for `steps`, and the table also has
    `recommended`. `save` names a file for how the program would train if nothing were overwritten.
    After an edit, `against` names that file, and the result has one `verdict`. The program's own files stay
    as they were, unless you pass `keep_files`.

    `progress(done, total, fix)` is called as each fix ends, possibly from another thread. Without it, a cell
    shows a progress bar. Setting the event `cancel` raises `ddpviz.Cancelled`.
    """
    if progress is not None and not callable(progress):
        raise TypeError("progress must be a function, called as progress(done, total, fix).")
    steps = steps if max_steps is None else max_steps
    if isinstance(case, TrainingLoop):
        given = {"module": module, "command": command, "emulate_gpus": emulate_gpus, "slurm": slurm}
        _refuse(
            given | {"save": save, "against": against, "keep_files": keep_files, "arguments": args},
            "a program",
        )
        wanted = wanted_ids(fixes, COMPARED, ["repair"] if case.is_known else [])
        data = Data(DEFAULT_STEPS if steps is None else steps, batch_size, skew)
        world_size = case.world_size if world_size is None else world_size
        options = {"world_size": world_size, "buffer_sync": buffer_sync, "device": device, "timeout": timeout}
        if progress:
            return compare_case(case, wanted, data, options, progress, cancel)
        with progress_in_cell() as bar:

            def show(done: int, total: int, fix: str) -> None:
                bar(done, total, f"Measured {done} of {total}: {fix}")

            bar(0, 1, "Running the original")
            return compare_case(case, wanted, data, options, show, cancel)

    is_word = isinstance(case, str) and case.replace("-", "_").isidentifier() and not os.path.exists(case)
    is_path_or_command = isinstance(case, str | os.PathLike | list | tuple) and not is_word
    if not is_path_or_command and module is None and command is None:
        raise TypeError(
            f'compare takes ddpviz.case("gan"), a ddpviz.Case(...) or the path of a script, not {case!r:.80}.'
        )
    _refuse({"batch_size": batch_size, "skew": skew, "device": device != "auto"}, "a case")
    if against is not None and (save is not None or fixes is not None):
        raise ValueError("against gives one verdict on the program as it is. Leave out save and fixes.")
    program = describe_program(
        case,
        *args,
        module=module,
        command=command,
        world_size=2 if world_size is None else world_size,
        buffer_sync=buffer_sync,
        timeout=timeout,
        max_steps=steps,
        emulate_gpus=emulate_gpus,
        slurm=slurm,
        keep_files=keep_files,
    )
    wanted_fixes = None if fixes is None else wanted_ids(fixes, SWITCHABLE)
    with progress_in_cell() as bar:
        ended = [0, 1]

        def note(done: int, total: int, fix: str) -> None:
            ended[:] = done, total

        def announce(run: str) -> None:
            if progress is None:
                bar(ended[0], ended[1], run)

        if against is not None:
            return prove_edit(program, against, announce, cancel)
        table = compare_fixes(program, wanted_fixes, save, progress or note, announce, cancel)
    if table.save_error:
        warnings.warn(table.save_error, RuntimeWarning, stacklevel=3)  # an exception would lose the table
    return table


def _refuse(options: dict[str, object], kind: str) -> None:
    if given := [name for name, value in options.items() if value]:
        raise ValueError(f"Leave out {' and '.join(given)}, which only {kind} takes.")
