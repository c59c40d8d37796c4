"""Runs a script or a module as `python` would, in a process that has loaded torch already."""

import builtins
import os
import pkgutil
import runpy
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from ddpviz.launch.protocol import Ending, Job, Script, StartsOwnRanks
from ddpviz.launch.rank import exits
from ddpviz.launch.rank.connection import Connection
from ddpviz.launch.rank.fast_spawn import fork_ahead
from ddpviz.launch.rank.first_copy import lightning_wants_other_ranks, notice_own_ranks
from ddpviz.launch.rank.preload import reseed
from ddpviz.launch.rank.program_process import ProgramProcess


def run_script(script: Script, job: Job, connection: Connection) -> Ending:
    path = Path(script.path)
    if script.is_module:
        _put_first(Path.cwd(), script.path.partition(".")[0])
    else:
        _put_first(path.resolve().parent, path.stem)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = [script.path, *script.args]
    exits.notice_exits_of_forks()
    may_start_ranks = job.rank is None or job.alone is not None
    if may_start_ranks and job.is_forked and (code := fork_ahead(job.world_size)):
        _be_spawned(code, main, job)
    reseed()
    process = ProgramProcess(job, connection)
    if job.rank is not None:
        notice_own_ranks(script.path, process.start_own_ranks)
    error = None
    try:
        process.begin(is_followed=False)
        try:
            _execute(script, main)
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
        threading._shutdown()  # type: ignore[attr-defined]  # as Python would: wait for its threads and pools
    except BaseException as raised:
        error = raised
    if connection.is_ours:
        if job.rank is not None and lightning_wants_other_ranks(error):
            process.refuse(StartsOwnRanks())
        return process.observer.end(error)
    process.end(error)  # the script forked, and this is the child
    raise error or SystemExit


def _be_spawned(code: str, main: ModuleType, job: Job) -> NoReturn:
    connection = Connection.dial(job.environment)
    reseed()
    process = ProgramProcess(connection.wait_for_job(), connection)
    try:
        process.begin(is_followed=True)
        exec(code, vars(main))
    except BaseException as error:
        process.end(error)
        raise
    raise SystemExit


def _execute(script: Script, main: ModuleType) -> None:
    if script.is_module:
        runpy._run_module_as_main(script.path)  # type: ignore[attr-defined]  # what `python -m` calls
        return
    path = os.path.abspath(script.path)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _put_first(folder: Path, own_name: str) -> None:
    """A sibling may share its name with a module that only the launcher has loaded, such as `secrets`."""
    sys.path.insert(0, str(folder))
    siblings = {module.name for module in pkgutil.iter_modules(sys.path[:1])}
    siblings -= {own_name, "__main__", "ddpviz", "torch"}
    for name in [name for name in sys.modules if name.partition(".")[0] in siblings]:
        del sys.modules[name]
