"""The life of a process that the caller starts: a rank, or what starts the ranks.

Torch is imported late, so that a broken one can be reported.
"""

import atexit
import builtins
import faulthandler
import gc
import io
import linecache
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from ddpviz.internals.support import UnsupportedTorch, require_supported_torch
from ddpviz.launch.protocol import WORTH_PRELOADING, Command, Ending, Job, Refusal, Script
from ddpviz.launch.rank.command import run_command
from ddpviz.launch.rank.connection import Connection
from ddpviz.launch.rank.preload import preload
from ddpviz.launch.rank.tracebacks import failure, format_error
from ddpviz.launch.scratch import use_scratch


def main(libraries: list[str] | None) -> NoReturn:
    """`libraries` is None where nothing is to be loaded: in a fork of the fork server, and for a command."""
    connection = Connection.on_standard_streams()
    faulthandler.enable()
    if libraries is not None:
        preload(libraries)
    gc.enable()
    job = connection.wait_for_job()
    error = None
    try:
        report = _perform(job, connection)
    except UnsupportedTorch as unsupported:
        report = Refusal(unsupported)
    except BaseException as raised:
        error, report = raised, failure(raised)
    if not connection.is_ours:  # the user's code forked, and the child came back here
        _exit_as_python_would(error)
    if isinstance(report, Ending):
        report.imported = [name for name in WORTH_PRELOADING if name in sys.modules]
        if report.status == "ok":
            _tidy()
        else:  # an exit handler that waits for a peer must not hide the error
            tidying = threading.Thread(target=_tidy, daemon=True)
            tidying.start()
            tidying.join(1)
    connection.report(report)
    # The caller ends this process. Python's own shutdown can abort in Gloo's teardown.
    connection.wait_to_be_ended()


def _perform(job: Job, connection: Connection) -> Ending | Refusal:
    _take_callers_place(job)
    if isinstance(job.work, Command):
        return run_command(job.work)
    require_supported_torch()
    wait_for_turns()
    from ddpviz.launch.rank.function import call_function
    from ddpviz.launch.rank.script import run_script

    if isinstance(job.work, Script):
        return run_script(job.work, job, connection)
    return call_function(job.work, job, connection)


def wait_for_turns() -> None:
    """Threads that start after this keep their share of the CPU, but do not cut in when they wake.

    Gloo's socket thread spins on a lock. Where cores are few, it cuts in on the thread that holds it.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _exit_as_python_would(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else format_error(error).rstrip() if error else None
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
    _tidy()
    os._exit(code if isinstance(code, int) else int(code is not None))


def _take_callers_place(job: Job) -> None:
    os.environ.clear()
    os.environ.update(job.environment)
    os.chdir(job.folder)
    sys.path[:] = job.path
    linecache.cache.update(job.cells)
    os.makedirs(job.scratch, mode=0o700, exist_ok=True)
    use_scratch(job.scratch, None if job.keeps_files or isinstance(job.work, Command) else job.series)
    builtins.input = _no_input


def _no_input(prompt: object = "") -> NoReturn:
    raise EOFError("A rank has no keyboard, so input() cannot be answered. Pass the value as an argument.")


def _tidy() -> None:
    """The part of Python's shutdown that the user's code relies on."""
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError):
                each.flush()
