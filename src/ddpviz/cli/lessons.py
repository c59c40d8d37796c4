"""The learner's copy of the lessons. Learners work in a copy, so the originals are always there to go back to."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path

from ddpviz.cli.terminal import CommandError
from ddpviz.trace.files import write_atomically

FIRST_PAGE = "00_start_here.py"
FOLDER_NAME = "ddpviz-lessons"
# The checksum of each file as it was copied. It tells a learner's edit from a newer original.
_CHECKSUMS = ".ddpviz-originals.json"

_PACKAGE = Path(__file__).resolve().parents[1]
_PAIRING = Path(__file__).with_name("jupyter") / "jupytext.toml"
_PACKAGED = _PACKAGE / "lessons"
_CHECKOUT = _PACKAGE.parents[1] / "notebooks"


def source_folder() -> Path:
    for folder in (_PACKAGED, _CHECKOUT):
        if any(folder.glob("*.py")):
            return folder
    raise CommandError("This installation of ddpviz has no lessons in it. Install it again.")


def learners_folder(named: Path | None) -> Path:
    """The folder that was named, or the copy that the command is run in, or else the usual one."""
    source, here = source_folder(), Path.cwd()
    if named is None and (here / _CHECKSUMS).is_file():
        return here
    usual = (source.parent if source == _CHECKOUT else here) / FOLDER_NAME
    return (named or usual).expanduser().resolve()


def copy_lessons(folder: Path) -> tuple[list[str], list[str]]:
    """Copy what is missing, and update what the learner has not touched.

    Returns the names that were written, and those that were left although they differ from the originals.
    """
    if folder.exists() and not folder.is_dir():
        raise CommandError(f"{folder} is a file. Name a folder for the lessons.")
    source, originals, checksums = source_folder(), _originals(), _read_checksums(folder)
    # The last release opened a checkout's notebooks/ itself, so a learner's edits and outputs may be there.
    takes_outputs = not folder.exists()
    files = {"jupytext.toml": _PAIRING} | _files_in(source)
    written, left = [], []
    for name in sorted(files.keys() | originals.keys()):
        target, original = folder / name, originals.get(name)
        if not os.path.lexists(target) and (takes_outputs or target.suffix != ".ipynb"):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, files[name].read_bytes() if name in files else originals[name])
            if name in files:  # Jupytext takes the newer file of a pair
                found = files[name].stat()
                os.utime(target, (found.st_atime, found.st_mtime))
            written.append(name)
        if original is None:
            continue
        contents = target.read_bytes() if target.is_file() else b""
        if contents != original:
            if _checksum(contents) != checksums.get(name) or target.with_suffix(".ipynb").exists():
                left.append(name)
                continue
            write_atomically(target, original)
            written.append(name)
        checksums[name] = _checksum(original)
    if checksums != _read_checksums(folder):
        write_atomically(folder / _CHECKSUMS, json.dumps(checksums, indent=0).encode())
    return written, left


def reset_lesson(lesson: str, folder: Path) -> tuple[str, list[str]]:
    """Put the original of a lesson in `folder`. Returns its name, and the new names of the learner's files."""
    if folder == source_folder():
        raise CommandError(f"{folder} holds the originals. Run `ddpviz lab`, which opens a copy of them.")
    originals = _originals()
    name = _find(lesson, list(originals))
    if not any(os.path.lexists(folder / each) for each in (_CHECKSUMS, *originals)):
        raise CommandError(f"There are no lessons in {folder}. Name their folder: ddpviz reset {lesson} DIR")
    script = folder / name
    pair = [file for file in (script, script.with_suffix(".ipynb")) if os.path.lexists(file)]
    if pair == [script] and script.is_file() and script.read_bytes() == originals[name]:
        return name, []
    stems = (f"{script.stem}_old{number}" for number in count(1))
    stem = next(stem for stem in stems if not any(script.parent.glob(f"{stem}.*")))
    kept = [file.rename(file.with_stem(stem)) for file in pair]
    script.parent.mkdir(exist_ok=True)
    write_atomically(script, originals[name])
    return name, [file.relative_to(folder).as_posix() for file in kept]


def _find(lesson: str, names: list[str]) -> str:
    scripts = [name for name in names if name.endswith(".py")]
    wanted = Path(lesson).stem.zfill(2)
    for name in scripts:
        if wanted in (Path(name).stem, name.partition("_")[0]):
            return name
    raise CommandError(f"There is no lesson {lesson!r}. Give its number, or one of: {', '.join(scripts)}")


def _originals() -> dict[str, bytes]:
    """The lessons as they were released. In a clone, that is the last commit, as notebooks/ may hold edits."""
    source = source_folder()
    if source == _CHECKOUT and (source.parent / ".git").exists() and shutil.which("git"):
        command = ["git", "-c", "core.autocrlf=false", "archive", "--format=zip", f"HEAD:{source.name}"]
        done = subprocess.run(command, cwd=source.parent, capture_output=True)
        if done.returncode == 0:
            archive = zipfile.ZipFile(io.BytesIO(done.stdout))
            return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
    return {name: file.read_bytes() for name, file in _files_in(source).items() if file.suffix != ".ipynb"}


def _files_in(folder: Path) -> dict[str, Path]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        name.as_posix(): folder / name
        for name in names
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }


def _read_checksums(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):  # without them, every file counts as edited
        return dict(json.loads((folder / _CHECKSUMS).read_bytes()))
    return {}


def _checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
