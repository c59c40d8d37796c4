"""`ddpviz.run`: a function on fresh ranks."""

import inspect
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ddpviz.api import notebook
from ddpviz.api.failure import describe_interrupt
from ddpviz.api.options import check_options
from ddpviz.api.result import Run
from ddpviz.launch import pickling
from ddpviz.launch.caller.output import Echo
from ddpviz.launch.caller.supervisor import execute
from ddpviz.launch.caller.traces import Finished
from ddpviz.launch.protocol import Job
from ddpviz.trace import BufferSync


def run(
    function: Callable[..., Any],
    *args: Any,
    world_size: int = 2,
    buffer_sync: BufferSync | None = None,
    device: str = "auto",
    timeout: float = 60,
    record: bool = True,
) -> Run:
    """Call `function(rank, *args)` in `world_size` new processes that share a process group.

    `buffer_sync` is "bump" (as up to torch 2.11), "preserve" (as from 2.12) or None (as installed).
    `device` is "auto", "cpu" or "cuda". `timeout` is the seconds that may pass with no progress on any
    rank. A failure that a finding explains is returned; any other raises RankError.
    With `record=False` there is no timeline and no diagnosis. In a notebook, the cell shows what the
    ranks print. An interrupt ends the ranks, and says where each one stood.
    """
    with notebook.brief_errors():
        return run_unchecked(
            function,
            *args,
            world_size=world_size,
            buffer_sync=buffer_sync,
            device=device,
            timeout=timeout,
            record=record,
            echo=notebook.echo_in_cell(),
        ).checked()


def run_unchecked(
    function: Callable[..., Any],
    *args: Any,
    world_size: int = 2,
    buffer_sync: BufferSync | None = None,
    device: str = "auto",
    timeout: float = 60,
    record: bool = True,
    cancel: threading.Event | None = None,
    folder: str | None = None,
    on_post: Callable[[Any], object] | None = None,
    echo: Echo | None = None,
    around: Callable[[], AbstractContextManager[Any]] | None = None,
    max_steps: int | None = None,
) -> Run:
    """As `run`, but every failure of a rank is returned. Setting `cancel` raises Cancelled.

    `folder` is a temporary one of the caller's, which the ranks remove if the caller is killed.
    `on_post` is given what rank 0 passes to `post`, in this thread. Each rank enters `around()` before the
    function. A function that is cut short by `max_steps` leaves the files alone, as a program does.
    """
    check_options(world_size, buffer_sync, timeout)
    if str(device) not in ("auto", "cpu", "cuda"):
        raise ValueError(f'device must be "auto", "cpu" or "cuda", not {device!r}.')
    _check_call(function, args)
    work, classes = pickling.pack(function, args)
    job = Job(work, int(world_size), buffer_sync, float(timeout), str(device), bool(record), series=folder)
    job.around, job.max_steps, job.keeps_files = (
        around and pickling.pack(around, ())[0],
        max_steps,
        not max_steps,
    )
    (finished,) = execute(job, cancel, echo, on_post)
    run = with_results(finished, classes)
    if finished.was_interrupted:
        raise interrupt_of(run)
    return run


def interrupt_of(run: Run) -> KeyboardInterrupt:
    """Its `run` holds what was recorded until then."""
    interrupt = KeyboardInterrupt(describe_interrupt(run.trace))
    vars(interrupt)["run"] = run
    return interrupt


def with_results(finished: Finished, classes: list[type]) -> Run:
    """The run, with what each rank sent back."""
    trace, packed = finished.trace, finished.results
    results: list[Any] = [None] * len(packed)
    for rank, data in zip(trace.ranks, packed, strict=True):
        try:
            results[rank.rank] = None if data is None else pickling.unpack_result(data, classes)
        except Exception as error:
            rank.status, rank.error_type, rank.failed_at = "error", type(error).__name__, time.time()
            rank.error = (
                f"The function's result cannot be rebuilt outside its rank: {error}\n"
                "Return plain data, such as numbers, tensors or a state_dict."
            )
            if trace.outcome == "ok":
                trace.outcome, trace.first_failed = "error", rank.rank
    return Run(trace, results)


def _check_call(function: Any, args: Sequence[Any]) -> None:
    if not callable(function):
        raise TypeError(f"Pass the function itself, as in ddpviz.run(step); this is {function!r:.80}.")
    name = getattr(function, "__name__", "the function")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"Calling {name} would not run its body. Use a plain function: no yield, no async.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(0, *args)
    except TypeError as error:
        call = f"{name}(rank, *args)" if args else f"{name}(rank)"
        raise TypeError(f"Each rank calls {call}, which does not fit its parameters: {error}.") from None
    except ValueError:  # a built-in with no signature
        pass
