"""The file system as a program sees it: what it has written, laid over the user's real files.

All processes of a run share two trees in its scratch folder, which both mirror the real paths. `written` holds
the files. `moved` has a note for each path that was removed or renamed, with the real path that shows there now.
"""

import errno
import io
import mmap
import os
import shutil
import stat
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from os.path import dirname, join, normcase
from types import SimpleNamespace
from typing import NamedTuple

from ddpviz.emulate.scratch_files.caches import USED_CACHES, cache_by_name, cache_folders, is_inside

LARGEST_COPY = 2 * 10**9  # bytes of a real file that the program changes in place

# Taken before anything is redirected.
real = SimpleNamespace(**vars(os), open_file=io.open)

_NOTE = ".ddpviz-note"
_MOST_LINKS = 40
_MOST_LISTED = 5_000
_READS_FOR_A_LISTING = 32  # a shuffled data set may read only a few files of each folder


class Place(NamedTuple):
    path: str  # absolute, with links followed
    source: str | None  # the real path that shows here; None if it was removed
    is_written: bool = False  # it is in `written`: a file of the program's, or a folder on the way to one
    is_plain: bool = True  # the system would take the program's own spelling of it to the same place
    is_direct: bool = False  # it is no file of the user's, so writes go straight to it


class Overlay:
    def __init__(self, scratch: str, series: str) -> None:
        self._written, self._moved = (join(os.path.realpath(scratch), name) for name in ("written", "moved"))
        self._series, self._start = series, self.working_folder()
        own = [*(scratch, series), *map(os.path.realpath, (scratch, series))]
        self._direct = {normcase(path): True for path in (*own, "/dev", "/proc", "/sys")} | {
            "/dev/shm": False
        }
        self._used_caches: set[str] = set()
        with open(join(scratch, "began"), "ab") as file:
            self._began = os.fstat(file.fileno()).st_mtime_ns
        # Any process that changes something writes new bytes here, so that the others forget `_folders`.
        with open(join(scratch, "changes"), "a+b") as file:
            file.write(bytes(8))
            file.flush()
            self._changes = mmap.mmap(file.fileno(), 8)
        self._folders: tuple[bytes, dict[str, Place]] = b"", {}
        self._reads: Counter[str] = Counter()  # by folder
        self._without_links: dict[str, bytes] = {}  # by folder: the `_changes` at which it had none

    def is_untouched(self, path: str) -> bool:
        """A quick answer for the files of a data set. False may only mean that `find` has to be asked."""
        (changes, folders), head = self._folders, path.rpartition("/")[0]
        folder = folders.get(head) if head else None
        if not folder or folder.is_written or not folder.is_plain or changes != self._changes[:]:
            return False
        if self._without_links.get(folder.path) == changes:
            return True
        self._reads[folder.path] += 1
        status = None if self._reads[folder.path] % _READS_FOR_A_LISTING else _status(folder.path)
        if status and _is_without_links(folder.path, status.st_mtime_ns):
            self._without_links[folder.path] = changes
            return True
        try:
            real.readlink(path)
        except OSError:
            return True
        return False  # a link may lead to a file that the program has written

    def for_reading(self, path: str, follow: bool = True) -> str:
        place = self.find(path, follow)
        return path if place.is_plain and not place.is_written else self._location(place)

    def for_writing(self, path: str, keep: bool = True, follow: bool = True) -> str:
        """With `keep`, a real file is copied first. Otherwise the caller is about to replace all of it."""
        place = self.find(path, follow)
        if self._is_direct(place):
            return place.path
        copy = _mirror(self._written, place.path)
        if place.is_written:
            return copy
        status = _status(place.source)
        if status and not any(kind(status.st_mode) for kind in (stat.S_ISREG, stat.S_ISDIR, stat.S_ISLNK)):
            return self._location(place)  # a pipe or a device
        self._prepare_folder_of(place)
        if place.source and status and (keep or stat.S_ISDIR(status.st_mode)):
            _copy(place.source, status, copy, dirname(self._written))
            self.changed()
        return copy

    def for_creating(self, path: str) -> str:
        if _status(self.for_reading(path, follow=False)):
            raise _error(errno.EEXIST, path)
        return self.for_writing(path, follow=False)

    def for_entering(self, path: str) -> str:
        """The real folder where there is one, so that native code and other commands can read in it."""
        place = self.find(path)
        if place.source == place.path and _status(place.path):
            return place.path
        return self.for_writing(path)

    def is_new_folder(self, path: str) -> bool:
        place = self.find(path)
        return place.is_written and os.path.isdir(path) and not _status(place.source)

    def working_folder(self) -> str:
        return self._unmirrored(real.getcwd())

    def names_in(self, path: str) -> list[str]:
        folder = self.find(path)
        names = real.listdir(self._location(folder))
        if not folder.is_written:
            return names  # type: ignore[no-any-return]
        moved = [name for name in _names(_mirror(self._moved, folder.path)) if name != _NOTE]
        gone = {normcase(name) for name in moved if not _status(self._location(self._child(folder, name)))}
        spelling = {normcase(name): name for name in (*_names(folder.source), *moved, *names)}
        return [name for key, name in spelling.items() if key not in gone]

    def remove(self, path: str, is_folder: bool) -> None:
        place, remove = self.find(path, follow=False), real.rmdir if is_folder else real.unlink
        if not self._is_direct(place):
            if stat.S_ISDIR(real.lstat(self._location(place)).st_mode) != is_folder:
                raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
            if is_folder and self.names_in(path):
                raise _error(errno.ENOTEMPTY, path)
            self._hide(place)
        if place.is_written or self._is_direct(place):
            remove(self._location(place))
        self.changed()

    def rename(self, old_path: str, new_path: str, replaces: bool) -> None:
        """A real file or folder is not copied: the note at its new place leads to it."""
        old, new = self.find(old_path, follow=False), self.find(new_path, follow=False)
        is_folder = stat.S_ISDIR(real.lstat(self._location(old)).st_mode)
        if old.path == new.path:
            return
        if is_inside(new.path, old.path):
            raise _error(errno.EINVAL, old_path)
        if taken := _status(self._location(new)):
            if not replaces:
                raise _error(errno.EEXIST, new_path)
            if stat.S_ISDIR(taken.st_mode) != is_folder:
                raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, new_path)
            if is_folder and self.names_in(new_path):
                raise _error(errno.ENOTEMPTY, new_path)
        source = old.source if _status(old.source) and not self._is_direct(old) else None
        if source and self._is_direct(new):
            raise _error(errno.EXDEV, old_path)  # as between two disks, so shutil.move copies it
        target = self.for_writing(new_path, keep=False, follow=False)
        if old.is_written or not source:
            real.replace(self._location(old), target)
        elif _status(target):
            (real.rmdir if is_folder else real.unlink)(target)
        if not self._is_direct(new):
            old_notes, new_notes = (_mirror(self._moved, place.path) for place in (old, new))
            shutil.rmtree(new_notes, ignore_errors=True)
            if _status(old_notes):
                _make_folders(dirname(new_notes))
                real.rename(old_notes, new_notes)
                self._note(old, None)
            self._note(new, source)
        if not self._is_direct(old):
            self._hide(old)
        self.changed()

    def changed(self) -> None:
        self._changes[:] = os.urandom(8)

    def find(self, path: str, follow: bool = True) -> Place:
        changes, known = self._changes[:], self._folders
        if changes != known[0]:
            known = self._folders = changes, {}
        if os.name == "nt":  # which resolves `..` and the drive before it looks at the disk
            path = os.path.abspath(path).removeprefix("\\\\?\\")
            if path.startswith("\\\\.\\"):
                return Place(path, path, is_direct=True)
        own = self._unmirrored(path)
        place = self._find(own, follow, known[1], 0)
        return place if own is path and os.name != "nt" else place._replace(is_plain=False)

    def _find(self, path: str, follow: bool, folders: dict[str, Place], links: int) -> Place:
        head, name = os.path.split(path)
        if not path:
            entered = real.getcwd()
            own = self._unmirrored(entered)
            return self._find(own, True, folders, links)._replace(is_plain=own is entered)
        if head == path:
            root = path if os.name == "nt" else os.sep
            return Place(root, root, bool(_status(_mirror(self._written, root))))
        folder = folders.get(head) or folders.setdefault(head, self._find(head, True, folders, links))
        if name in ("", "."):
            return folder
        if name == "..":
            above = self._find(dirname(folder.path), True, folders, links)
            return above._replace(is_plain=folder.is_plain and not folder.is_written)
        place = self._child(folder, name)
        # The links in /proc and /dev lead to open files, which may have no path.
        if not follow or place.path.startswith("/proc/") or place.path in ("/dev/stdout", "/dev/stderr"):
            return place
        try:
            link = real.readlink(self._location(place))
        except (OSError, ValueError):
            return place
        if links > _MOST_LINKS:
            raise _error(errno.ELOOP, path)
        link = self._unmirrored(link.removeprefix("\\\\?\\"))
        target = self._find(join(folder.path, link), True, folders, links + 1)
        return target._replace(is_plain=target.is_plain and place.is_plain and not place.is_written)

    def _child(self, folder: Place, name: str) -> Place:
        path = join(folder.path, name)
        source = path if folder.source == folder.path else folder.source and join(folder.source, name)
        is_written = False
        if folder.is_written:
            is_written = bool(_status(_mirror(self._written, path)))
            with suppress(OSError), real.open_file(join(_mirror(self._moved, path), _NOTE), "rb") as note:
                source = os.fsdecode(note.read()) or None
        is_direct = self._direct.get(normcase(path), folder.is_direct)
        return Place(path, source, is_written, folder.is_plain and source == path, is_direct)

    def _location(self, place: Place) -> str:
        return _mirror(self._written, place.path) if place.is_written or not place.source else place.source

    def _unmirrored(self, path: str) -> str:
        """A program learns of `written` from the name of an open file."""
        if not path.startswith(self._written):
            return path
        path = path.removeprefix(self._written)
        if os.name == "nt" and path:
            drive, _, rest = path[1:].partition("\\")
            return (drive.replace("%", "\\") if drive.startswith("%") else f"{drive}:") + "\\" + rest
        return path or os.sep

    def _is_direct(self, place: Place) -> bool:
        if place.is_direct or place.is_written or place.source != place.path:
            return place.is_direct
        cache = cache_by_name(place.path)
        # A variable may name a whole disk, checkpoints and all. What was there before this run is left alone.
        if not cache and not ((status := _status(place.path)) and status.st_ctime_ns < self._began):
            named = (self.find(os.path.expanduser(folder)).path for folder in cache_folders())
            cache = next((each for each in named if is_inside(place.path, each)), None)
        if not cache or is_inside(self._start, cache):
            return False
        if cache not in self._used_caches:
            self._used_caches.add(cache)
            _make_folders(dirname(cache))  # the program may have made it in `written` only
            with real.open_file(join(self._series, USED_CACHES), "ab") as file:
                file.write(os.fsencode(cache) + b"\n")
        return True

    def _prepare_folder_of(self, place: Place) -> None:
        folder = self.find(dirname(place.path))
        if not stat.S_ISDIR(real.stat(self._location(folder)).st_mode):
            raise _error(errno.ENOTDIR, place.path)
        if not folder.is_written:
            _make_folders(_mirror(self._written, folder.path))
            self.changed()

    def _hide(self, place: Place) -> None:
        if _status(place.source):
            self._note(place, None)

    def _note(self, place: Place, source: str | None) -> None:
        self._prepare_folder_of(place)
        folder = _mirror(self._moved, place.path)
        _make_folders(folder)
        with real.open_file(join(folder, _NOTE), "wb") as note:
            note.write(os.fsencode(source or ""))


@lru_cache(maxsize=100_000)
def _is_without_links(folder: str, modified_at: int) -> bool:
    """One listing costs less than a question about each file. It holds until the real folder changes."""
    with suppress(OSError), real.scandir(folder) as entries:
        links = [entry.is_symlink() for entry in islice(entries, _MOST_LISTED)]
        return len(links) < _MOST_LISTED and not any(links)
    return False


def _mirror(tree: str, path: str) -> str:
    if os.name != "nt":
        return tree + path
    drive, rest = os.path.splitdrive(path)
    return join(tree, drive.removesuffix(":").replace("\\", "%")) + rest


def _status(path: str | None) -> os.stat_result | None:
    try:
        return real.lstat(path) if path else None
    except OSError:
        return None


def _names(folder: str | None) -> list[str]:
    try:
        return real.listdir(folder) if folder else []
    except OSError:
        return []


def _make_folders(path: str) -> None:
    if not _status(path):
        _make_folders(dirname(path))
        with suppress(FileExistsError):
            real.mkdir(path)


def _copy(source: str, status: os.stat_result, copy: str, scratch: str) -> None:
    """Several ranks may append to one log. The first whole copy counts."""
    if status.st_size > LARGEST_COPY:
        problem = (
            f"To leave this file as it is, ddpviz would have to copy it, and its limit is {LARGEST_COPY / 10**9:g}"
            " GB. Open it read-only, or let the program change it, with --keep-files"
        )
        raise OSError(errno.EFBIG, problem, source)
    with suppress(FileExistsError):
        if stat.S_ISDIR(status.st_mode):
            real.mkdir(copy)
        elif stat.S_ISLNK(status.st_mode):
            real.symlink(real.readlink(source), copy)
        else:
            draft = join(scratch, os.urandom(8).hex())
            with real.open_file(source, "rb") as original, real.open_file(draft, "wb") as file:
                shutil.copyfileobj(original, file)
            real.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            real.chmod(draft, stat.S_IMODE(status.st_mode))
            real.link(draft, copy)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
