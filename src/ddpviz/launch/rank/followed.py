"""Runs as each Python process of a program starts, and waits for `import torch`.

Many such processes never import torch, so this imports little.
"""

import faulthandler
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType

from ddpviz.emulate.imports import Load, around_import
from ddpviz.launch.protocol import FOLDER_VARIABLE, SERIES_VARIABLE, Refusal
from ddpviz.launch.rank import exits
from ddpviz.launch.scratch import use_scratch


def follow() -> None:
    use_scratch(os.environ[FOLDER_VARIABLE], os.environ.get(SERIES_VARIABLE))
    around_import({"torch": partial(_import_torch, dict(os.environ))})
    exits.notice_exit_of_python()
    exits.notice_exits_of_forks()


def _import_torch(variables: dict[str, str], load: Load, torch: ModuleType) -> None:
    from ddpviz.internals.support import UnsupportedTorch, require_supported_torch
    from ddpviz.launch.rank.connection import Connection

    # Before the import, so that the caller does not take those seconds for a hang.
    connection = Connection.dial(variables)
    job = connection.wait_for_job()
    with suppress(AttributeError, OSError, RuntimeError):  # it has no standard error
        faulthandler.enable()
    with _without_collections():
        load(torch)
        try:
            require_supported_torch()
        except UnsupportedTorch as error:
            connection.report(Refusal(error))
            connection.wait_to_be_ended()
        from ddpviz.launch.rank.program_process import ProgramProcess

        ProgramProcess(job, connection).begin(is_followed=True)


@contextmanager
def _without_collections() -> Iterator[None]:
    """They find nothing during these imports, and take a fifth of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this pair moves everything to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
