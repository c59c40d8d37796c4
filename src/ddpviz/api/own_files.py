"""Notices a change to the user's files that went past the scratch folder, as that of a shell's `cp` does."""

import heapq
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import psutil

from ddpviz.emulate.scratch_files.caches import cache_by_name, is_inside

# These keep the check quick beside a large data set.
MOST_IN_A_FOLDER = 1_000
SAMPLE_OF_A_LARGER_ONE = 100
MOST_IN_ALL = 20_000

_Stamp = tuple[int, int]  # the time of the last change, and the size


class Snapshot:
    """The files under a folder. Folders with few siblings come first, so a data set cannot crowd out the rest."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._files: dict[str, _Stamp | None] = {}
        self._whole: set[str] = set()  # folders of which every name is known
        self._folders: set[str] = set()
        # The others. Their own stamp shows when a name has come or gone.
        self._crowded: dict[str, _Stamp | None] = {}
        self._taken_at = time.time_ns()
        waiting, left = [(1, top)], MOST_IN_ALL
        while waiting and left > 0:
            rarity, folder = heapq.heappop(waiting)
            entries = _entries(folder, MOST_IN_A_FOLDER)
            left -= 1 + len(entries)
            if len(entries) < MOST_IN_A_FOLDER:
                self._whole.add(folder)
            else:
                self._crowded[folder] = _stamp(folder)
                entries = entries[:SAMPLE_OF_A_LARGER_ONE]
            paths = [entry.path for entry in _watched(entries)]
            below = {entry.path for entry in entries if _is_folder(entry)}.intersection(paths)
            self._folders |= below
            self._files |= {path: _stamp(path) for path in paths if path not in below}
            for path in below:
                heapq.heappush(waiting, (rarity * (1 + len(below)), path))

    def changed(self, ignored_folders: list[str]) -> list[str]:
        """Call it when the program's processes are gone. The paths are relative."""
        found = [path for path, stamp in self._files.items() if _stamp(path) != stamp]
        for folder in (folder for folder, stamp in self._crowded.items() if _stamp(folder) != stamp):
            for entry in _watched(_entries(folder, None)):
                if self._is_new(entry.path):
                    found += filter(self._is_new, _files_of(entry))
        for folder in self._whole:
            for entry in _watched(_entries(folder, None)):
                if entry.path not in self._files and entry.path not in self._folders:
                    found += _files_of(entry)
        found = [
            path
            for path in found
            if not any(is_inside(os.path.realpath(path), each) for each in ignored_folders)
        ]
        found = [path for path in found if not _is_notebook(path)]
        others = _open_for_writing() if found else set()
        return sorted(
            os.path.relpath(path, self._top) for path in {*found} if os.path.realpath(path) not in others
        )

    def _is_new(self, path: str) -> bool:
        """`cp -p` and `mv` keep a file's time of modification, but not that of its status."""
        with suppress(OSError):
            status = os.stat(path)
            return (status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns) >= self._taken_at
        return False


def _files_of(entry: os.DirEntry[str]) -> list[str]:
    return list(Snapshot(entry.path)._files) if _is_folder(entry) else [entry.path]


def _entries(folder: str, most: int | None) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, most))
    return []


def _watched(entries: list[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    """Git, editors and Jupyter write to hidden files at any time."""
    for entry in entries:
        if not (entry.name.startswith(".") or entry.name == "__pycache__" or cache_by_name(entry.path)):
            yield entry


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _is_notebook(path: str) -> bool:
    """Jupytext saves a notebook as a script or as Markdown too."""
    stem, suffix = os.path.splitext(path)
    return suffix == ".ipynb" or (suffix in (".py", ".md") and os.path.exists(f"{stem}.ipynb"))


def _open_for_writing() -> set[str]:
    """What a living process writes, such as our own output through `>` or `tee`, is not the program's doing."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            found |= {file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return found
