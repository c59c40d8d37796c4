"""The trace file that one rank keeps up to date under `watch`."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from ddpviz.record import sigterm
from ddpviz.trace import Trace, files, storage
from ddpviz.trace.events import Message
from ddpviz.trace.sharing import Redactor

# The file is rewritten from the bounded log once this many messages have been appended to it.
REWRITE_AFTER = 20_000
_HEAD_BYTES = 300  # enough to hold the time at which the trace began


class RankFile:
    """`rank<N>.json` in a folder, or `rank<N>.ddpviz.json` if the job has its own file of the first name."""

    def __init__(self, folder: str) -> None:
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(f"save_to names a folder for the traces, but {folder} is a file.")
        with files.naming(folder):
            os.makedirs(folder, exist_ok=True)
        self._folder = folder
        self._redactor = Redactor(sys.argv[1:])
        self._path = ""
        self._size = 0  # after the last write
        self._head = b""
        self._appended = 0

    @property
    def needs_rewrite(self) -> bool:
        return self._appended > REWRITE_AFTER or not self._is_as_written()

    def rewrite(self, trace: Trace) -> None:
        """Replace the file with `trace`, which holds one rank."""
        if not self._is_as_written():
            self._withdraw()
            self._path = self._free_path(trace.ranks[0].rank)
        storage.save(self._redactor.trace(trace), self._path)
        self._size, self._appended = os.path.getsize(self._path), 0
        with open(self._path, "rb") as file:
            self._head = file.read(_HEAD_BYTES)
        sigterm.note_in(Path(self._path))

    def append(self, messages: list[Message], sources: Mapping[str, str]) -> None:
        storage.append(self._redactor.messages(messages, sources), self._path)
        self._size = os.path.getsize(self._path)
        self._appended += len(messages)

    def close(self) -> None:
        sigterm.stop_noting()

    def _is_as_written(self) -> bool:
        """False before the first write, and once the job has removed the file or written to it."""
        try:
            return os.path.getsize(self._path) == self._size
        except OSError:
            return False

    def _withdraw(self) -> None:
        """If the job has appended its own lines to the trace, leave it a file with only those lines."""
        if files.is_kind(self._path, files.TRACE) and os.path.getsize(self._path) > self._size:
            with open(self._path, "r+b") as file:  # in place, as the job may hold it open
                if file.read(_HEAD_BYTES) == self._head:
                    file.seek(self._size)
                    jobs_own = file.read()
                    file.seek(0)
                    file.write(jobs_own)
                    file.truncate()

    def _free_path(self, rank: int) -> str:
        usual, other = (os.path.join(self._folder, f"rank{rank}{end}") for end in (".json", ".ddpviz.json"))
        for path in (other,) if os.path.lexists(other) else (usual, other):
            if not os.path.lexists(path) or (path != self._path and _can_replace(path)):
                return path
        raise FileExistsError(f"Saving would overwrite {other}, which is not a trace that ddpviz wrote.")


def _can_replace(path: str) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path):
        return files.is_kind(path, files.TRACE)
    # An empty file may be a log that the job has opened, and has not written to yet.
    return os.path.realpath(path) not in (file.path for file in psutil.Process().open_files())
