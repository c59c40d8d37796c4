"""Makes `open` and the functions of `os` use the overlay. The rest of the standard library is built on them."""

import genericpath
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from operator import attrgetter
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ddpviz.emulate.scratch_files.overlay import Overlay, real
from ddpviz.internals.patching import wrapped

Call = Callable[..., Any]

_READ = ("stat", "lstat", "access", "readlink", "statvfs", "pathconf", "getxattr", "listxattr")
_CHANGE = ("chmod", "chown", "chflags", "utime", "truncate", "setxattr", "removexattr")
_OF_THE_LINK_ITSELF = ("lstat", "readlink", "lchmod", "lchown", "lchflags")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_searched: set[str] = set()  # names of modules
_without_originals: set[str] = set()


def search_modules_ahead() -> None:
    """For the fork server. The same search in each fork would copy most of the pages that it shares."""
    originals = {id(value) for value in vars(real).values() if isinstance(value, BuiltinFunctionType)}
    for name in sys.modules.keys() - _searched:
        _searched.add(name)
        module = sys.modules[name]
        if type(module) is ModuleType and originals.isdisjoint(map(id, vars(module).values())):
            _without_originals.add(name)


def redirect_standard_library(overlay: Overlay) -> None:
    calls = _Calls(overlay)
    arounds: dict[str, Call] = {
        **dict.fromkeys(_READ, calls.read),
        **dict.fromkeys((*_CHANGE, "lchmod", "lchown", "lchflags"), calls.change),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), calls.create),
        **dict.fromkeys(("remove", "unlink", "rmdir"), calls.remove),
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **dict.fromkeys(("chdir", "fchdir"), calls.chdir),
        **{name: getattr(calls, name) for name in ("open", "symlink", "link", "listdir", "scandir")},
        "getcwd": lambda _: overlay.working_folder(),
        "getcwdb": lambda _: os.fsencode(overlay.working_folder()),
    }
    originals = {getattr(os, name): around for name, around in arounds.items() if hasattr(os, name)}
    stand_ins: dict[Any, Any] = {
        original: _StandIn(original, around) for original, around in originals.items()
    }
    stand_ins[io.open] = _StandIn(io.open, calls.open_file)
    if sys.platform == "win32":  # these ask Windows directly
        for name in ("exists", "isdir", "isfile", "islink", "lexists"):
            stand_ins[getattr(os.path, name)] = getattr(genericpath, name, getattr(os.path, name))
        vars(sys.modules["_winapi"]).pop("CopyFile2", None)
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supported |= {stand_ins[original] for original in supported & stand_ins.keys()}
    _replace_everywhere(stand_ins)
    io.FileIO = _redirected_file_io(calls)  # type: ignore[misc, assignment]


class _StandIn:
    """Like a built-in function, and unlike one in Python, it does not become a method in a class's body."""

    __call__: Any = property(attrgetter("_call"))  # which spares each call a frame of Python's

    def __init__(self, original: Call, around: Call) -> None:
        update_wrapper(self, original)
        self._call = partial(around, original)

    def __reduce__(self) -> str:
        return self.__name__  # type: ignore[attr-defined, no-any-return]


def _replace_everywhere(stand_ins: dict[Any, Any]) -> None:
    """Modules that were imported earlier hold the originals under names of their own."""
    by_id = {id(original): stand_in for original, stand_in in stand_ins.items()}
    modules = map(sys.modules.get, sys.modules.keys() - _without_originals)
    for names in [vars(module) for module in modules if type(module) is ModuleType]:
        if not by_id.keys().isdisjoint(map(id, names.values())):
            names.update({name: by_id[id(value)] for name, value in names.items() if id(value) in by_id})
    for module, owner in (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber")):  # Python 3.10 and 3.13
        kind = getattr(sys.modules.get(module), owner, None)
        for name in dir(kind):
            if stand_in := by_id.get(id(getattr(kind, name))):
                setattr(kind, name, stand_in)
    for method in vars(tempfile._TemporaryFileCloser).values():  # type: ignore[attr-defined]
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(by_id.get(id(value), value) for value in defaults)
    if numpy := sys.modules.get("numpy.lib._datasource"):
        numpy._file_openers._file_openers[None] = io.open


class _Calls:
    """Each method stands round the function that it is given first, and takes that function's arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._opened: dict[int, str] = {}  # by descriptor, for `dir_fd=`, as shutil.rmtree uses it

    def open_file(self, call: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in ("r", "rb") and type(file) is str and self._overlay.is_untouched(file):
            return call(file, mode, *args, **kwargs)
        path = self._path(file)
        if path is None or kwargs.get("opener") or args[5:]:  # an opener calls os.open
            return call(file, mode, *args, **kwargs)
        locate: Call = self._overlay.for_reading
        if "x" in mode:
            locate = self._overlay.for_creating
        elif "w" in mode or "a" in mode or "+" in mode:
            locate = partial(self._overlay.for_writing, keep="w" not in mode)
        return _at(locate, path, call, file, mode, *args, **kwargs)

    def open(self, call: Call, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if (own := self._path(path, kwargs)) is None:
            return call(path, flags, *args, **kwargs)
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        locate: Call = partial(self._overlay.for_reading, follow=follow)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            locate = self._overlay.for_creating
        elif flags & _WRITING_FLAGS:
            keep = not (flags & os.O_TRUNC and flags & os.O_CREAT)
            locate = partial(self._overlay.for_writing, keep=keep, follow=follow)
        descriptor = _at(locate, own, call, own, flags, *args, **kwargs)
        self._opened[descriptor] = self._overlay.find(own).path
        return descriptor

    def read(self, call: Call, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._locate_and_call(self._overlay.for_reading, call, path, args, kwargs)

    def change(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._locate_and_call(self._overlay.for_writing, call, path, args, kwargs)

    def create(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        self._locate_and_call(lambda path, follow: self._overlay.for_creating(path), call, path, args, kwargs)
        self._overlay.changed()

    def symlink(self, call: Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        self.create(
            wrapped(call, lambda call, path: call(src, path, *args, **kwargs)), self._path(dst, kwargs)
        )

    def link(self, call: Call, src: Any, dst: Any, **kwargs: Any) -> None:
        """A second name for the real file would let the program write to it."""
        old, new = self._path(src, kwargs, "src_dir_fd") or src, self._path(dst, kwargs, "dst_dir_fd") or dst
        call(self._overlay.for_writing(old), self._overlay.for_creating(new), **kwargs)

    def remove(self, call: Call, path: Any, **kwargs: Any) -> None:
        if (own := self._path(path, kwargs)) is None:
            return call(path, **kwargs)  # type: ignore[no-any-return]
        _at(str, own, partial(self._overlay.remove, is_folder=call is real.rmdir), own)

    def rename(self, call: Call, src: Any, dst: Any, **kwargs: Any) -> None:
        old, new = self._path(src, kwargs, "src_dir_fd"), self._path(dst, kwargs, "dst_dir_fd")
        if old is None or new is None:
            return call(src, dst, **kwargs)  # type: ignore[no-any-return]
        _at(str, old, self._overlay.rename, old, new, replaces=call is real.replace or os.name != "nt")

    def chdir(self, call: Call, path: Any) -> None:
        if own := self._folder(path):
            _at(self._overlay.for_entering, own, real.chdir, own)
        else:
            call(path)
        self._overlay.changed()

    def listdir(self, call: Call, path: Any = None) -> Any:
        if (own := self._folder(path)) is None:
            return call(path)
        names = _at(str, own, self._overlay.names_in, own)
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def scandir(self, call: Call, path: Any = None) -> Any:
        own = self._folder(path)
        if own is None or self._overlay.for_reading(own) is own:
            return call(path)
        shown = "" if isinstance(path, int) else os.fspath("." if path is None else path)
        return _Entries(_Entry(name, shown, own) for name in self.listdir(real.listdir, path))

    def _locate_and_call(self, locate: Call, call: Call, path: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (own := self._path(path, kwargs)) is None:
            return call(path, *args, **kwargs)
        follow = call.__name__ not in _OF_THE_LINK_ITSELF and kwargs.get("follow_symlinks", True)
        given = os.fsencode(own) if isinstance(path, bytes) else own
        return _at(partial(locate, follow=follow), own, call, given, *args, **kwargs)

    def _path(self, given: Any, kwargs: dict[str, Any] | None = None, key: str = "dir_fd") -> str | None:
        """None for a descriptor, and for what the original will refuse. It takes `key` out of `kwargs`."""
        if type(given) is not str:
            given = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else None
        if given and kwargs and kwargs.get(key) in self._opened:
            return os.path.join(self._opened[kwargs.pop(key)], given)
        return given or None

    def _folder(self, given: Any) -> str | None:
        return (
            self._opened.get(given) if isinstance(given, int) else self._path("." if given is None else given)
        )


def _at(locate: Callable[[str], str], path: str, call: Call, given: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls with the path where it really is. An error names it as the program did."""
    try:
        location = locate(path)
        return call(given if location is path else location, *args, **kwargs)
    except OSError as error:
        error.filename = error.filename and path
        raise


class _Entry:
    """Stands for os.DirEntry, of which Python cannot make one."""

    def __init__(self, name: Any, shown_folder: Any, folder: str) -> None:
        self.name, self.path = name, os.path.join(shown_folder, name)
        self._path = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._path)

    def is_junction(self) -> bool:
        return False


class _Entries:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


def _redirected_file_io(calls: _Calls) -> type:
    original = io.FileIO

    class LikeTheOriginal(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original) if cls is FileIO else super().__instancecheck__(value)

    class FileIO(original, metaclass=LikeTheOriginal):  # type: ignore[misc, valid-type]
        def __init__(self, file: Any, *args: Any, **kwargs: Any) -> None:
            calls.open_file(super().__init__, file, *args, **kwargs)

    return FileIO
