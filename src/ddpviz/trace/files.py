"""Writes ddpviz's files. It replaces only an empty file, or one of the same kind that ddpviz wrote."""

import json
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

StrPath = str | os.PathLike[str]
Contents = bytes | Callable[[BinaryIO], object]  # a function writes what is too large to hold in memory

_HEAD_BYTES = 4096


class Kind(NamedTuple):
    """A kind of file, and how every release of ddpviz has begun it."""

    name: str
    beginning: str


TRACE = Kind("trace", r'\s*\{\s*"format"\s*:\s*"ddpviz-trace"')
PAGE = Kind("page", r'<!doctype html>.*?<body>\s*<main>\s*<h1>[^<]*</h1>\s*<div class="ddpviz" data-view="')
# torch.save writes a ZIP archive whose first entry is a pickle. This is the first key of its dictionary.
GRADIENTS = Kind("file of gradients", r"PK\x03\x04.*?data\.pkl.*?\}q\x00\(X\x10\x00{3}ddpviz_gradients")


def is_kind(path: StrPath, kind: Kind) -> bool:
    """Whether `path` is a file of this kind. Only its first bytes are read."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(re.match(kind.beginning, head.decode(json.detect_encoding(head), "replace"), re.S))


def check_can_write(path: StrPath, kind: Kind) -> None:
    """Raise the OSError that `write` would raise, as far as that can be known before a run."""
    target = os.path.expanduser(path)
    with naming(path):
        if _is_stream(target):
            return
        folder = os.path.dirname(os.path.realpath(target))
        if os.path.isdir(target) or target.endswith(("/", os.sep)):
            raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file in it.")
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"Cannot write {path}: there is no folder {folder}.")
        if os.path.exists(target):
            is_empty = os.path.isfile(target) and not os.path.getsize(target)
            if not (is_empty or is_kind(target, kind)):
                raise FileExistsError(
                    f"Saving would overwrite {path}, which is not a {kind.name} that ddpviz wrote. "
                    "Choose another name."
                )
            if not os.access(target, os.W_OK):
                raise PermissionError(f"Cannot write {path}: it is read-only.")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"Cannot write {path}: the folder {folder} is read-only.")


def write(path: StrPath, data: Contents, kind: Kind) -> None:
    """Write `data` to `path`, or raise an OSError that names the file and leave it as it was.

    A symbolic link is followed. A pipe or a device, such as /dev/stdout, is written to and never replaced.
    """
    check_can_write(path, kind)
    target = os.path.expanduser(path)
    with naming(path):
        if _is_stream(target):
            with open(target, "ab") as stream:
                _put(data, stream)
        else:
            write_atomically(os.path.realpath(target), data)


def write_atomically(path: StrPath, data: Contents) -> None:
    """Replace `path` in one step, with no check of what it holds. It keeps its permissions."""
    draft = os.path.join(os.path.dirname(path), f".ddpviz-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            with suppress(OSError):  # the file is new, or its disk has no permissions
                os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
            _put(data, file)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.remove(draft)


@contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Put `path` into the system's errors. The one for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        named = type(error)(f"Cannot write {path}: {error.strerror}.")
        named.errno = error.errno
        raise named from None


def _put(data: Contents, file: BinaryIO) -> object:
    return data(file) if callable(data) else file.write(data)


def _is_stream(path: str) -> bool:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    # A shell may have pointed /dev/stdout at an ordinary file, which it still holds open.
    is_descriptor = path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or stat.S_ISCHR(found.st_mode) or stat.S_ISFIFO(found.st_mode)
