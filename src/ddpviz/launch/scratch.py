"""A run's scratch folder. Its processes are killed at the end, so what they would have removed is kept here."""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ddpviz.emulate.imports import after_import
from ddpviz.internals.patching import wrapped

_SEMAPHORE = "semaphore-"


def use_scratch(scratch: str, series: str | None) -> None:
    """For the rest of this process. With `series`, the program's own files go there too."""

    def choose_folder(original: Callable[..., Any], prefix: Any, suffix: Any, folder: Any) -> Any:
        is_wanted = bool(series) and not isinstance(prefix or suffix, bytes)
        if folder is None and (is_wanted or str(prefix).startswith("torchelastic_")):
            folder = scratch
        return original(prefix, suffix, folder)

    def note_semaphore(original: Callable[..., None], name: str, kind: str) -> None:
        if kind == "semaphore":
            Path(scratch, _SEMAPHORE + name.lstrip("/")).touch()
        original(name, kind)

    def watch(tracker: Any) -> None:
        tracker.register = wrapped(tracker.register, note_semaphore)

    multiprocessing.current_process()._config["tempdir"] = scratch  # type: ignore[attr-defined]
    tempfile._sanitize_params = wrapped(tempfile._sanitize_params, choose_folder)  # type: ignore[attr-defined]
    after_import({"multiprocessing.resource_tracker": watch})
    if series:
        from ddpviz.emulate.scratch_files import redirect_writes

        redirect_writes(scratch, series)


def remove_scratch(*folders: str | None) -> None:
    for folder in filter(None, folders):
        for note in Path(folder).glob(f"{_SEMAPHORE}*"):
            from _multiprocessing import sem_unlink  # type: ignore[import-not-found]

            with suppress(OSError):
                sem_unlink("/" + note.name.removeprefix(_SEMAPHORE))
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[str]:
    """Give it to a run as `series`, so that the ranks remove it if the caller is killed."""
    os.mkdir(folder := new_folder_name(), 0o700)
    try:
        yield folder
    finally:
        remove_scratch(folder)


def new_folder_name() -> str:
    """The path of a socket file in it must fit 104 bytes."""
    temporary = tempfile.gettempdir()
    if len(os.fsencode(temporary)) > 60 and os.name == "posix" and os.access("/tmp", os.W_OK):
        temporary = "/tmp"
    return os.path.join(temporary, f"ddpviz-{os.urandom(6).hex()}")
