"""Makes random file operations, and prints what each gave. Arguments: a folder, and a scratch folder or none."""

import glob
import io
import json
import os
import random
import shutil
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

SEEDS, OPERATIONS = 100, 30
NAMES = ["a", "b", "é c"]
HAS_LINKS = os.name != "nt"


def fill(folder):
    for seed in range(SEEDS):
        top = Path(folder, str(seed))
        (top / "a" / "a").mkdir(parents=True)
        for name in ("b", "a/b", "a/a/a", "a/a/é c"):
            (top / name).write_text(f"old {name}", encoding="utf-8")
        if HAS_LINKS:
            (top / "é c").symlink_to("a/a")
            (top / "a" / "é c").symlink_to("b")


def checksum(path):
    return f"{zlib.crc32(Path(path).read_bytes()):x}"


def tree(folder):
    """Each path below the folder, with a checksum or its link."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            content = os.readlink(path) if path.is_symlink() else path.is_file() and checksum(path)
            found[path.relative_to(folder).as_posix()] = content
    return dict(sorted(found.items()))


def write(path, mode):
    with open(path, mode) as file:
        return file.write("new")


def through_descriptor(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, b"low")
    os.close(descriptor)


def from_inside(path, other):
    before = os.getcwd()
    os.chdir(path)
    try:
        return write(os.path.basename(other), "a"), os.path.relpath(os.getcwd(), before), sorted(os.listdir())
    finally:
        os.chdir(before)


def replace_by_draft(path):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
        draft.write("draft")
    try:
        os.replace(draft.name, path)
    finally:
        Path(draft.name).unlink(missing_ok=True)


def archive(path):
    with tempfile.NamedTemporaryFile(dir=".", suffix=".tar") as file, tarfile.open(fileobj=file, mode="w"):
        pass
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT):
        return None


KINDS = {
    **{f"open {mode}": lambda path, _, mode=mode: write(path, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: checksum(path),
    "descriptor": lambda path, _: through_descriptor(path),
    "FileIO": lambda path, _: io.FileIO(path, "w").close(),
    "touch": lambda path, _: Path(path).touch(),
    "truncate": lambda path, _: os.truncate(path, 2),
    "mkdir": lambda path, _: Path(path).mkdir(),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda path, other: os.rename(path, other),
    "replace": lambda path, other: Path(path).replace(other) and None,
    "copy": lambda path, other: shutil.copy2(path, other) and None,
    "draft": lambda path, _: replace_by_draft(path),
    "archive": lambda path, _: archive(path),
    "kind": lambda path, _: (os.path.isdir(path), Path(path).is_file(), os.path.lexists(path)),
    "glob": lambda path, _: (len(glob.glob(f"{path}/*")), sorted(each.name for each in Path(path).glob("*"))),
    "chdir": from_inside,
}
if HAS_LINKS:
    KINDS["symlink"] = lambda path, other: os.symlink(os.path.basename(other), path)
else:  # Windows has rules of its own for a folder that replaces something
    KINDS["replace"] = lambda path, other: os.path.isdir(path) or os.replace(path, other)


def operate(seed):
    chance = random.Random(seed)

    def any_path():
        path = os.path.join(*chance.choices(NAMES, k=chance.choice([1, 1, 2, 2, 3])))
        return os.path.abspath(path) if chance.random() < 0.2 else path

    for _ in range(OPERATIONS):
        kind, paths = chance.choice(list(KINDS)), (any_path(), any_path())
        try:
            result = KINDS[kind](*paths)
        except OSError as error:  # systems differ in how they name the other faults
            result = "exists" if isinstance(error, FileExistsError) and kind != "rename" else "refused"
        yield kind, [os.path.relpath(path) for path in paths], result
    yield "tree", tree(".")


if __name__ == "__main__":
    if sys.argv[2:]:
        from ddpviz.emulate.scratch_files import redirect_writes

        redirect_writes(sys.argv[2], sys.argv[2])
    for seed in range(SEEDS):
        os.chdir(os.path.join(sys.argv[1], str(seed)))
        for step in operate(seed):
            print(json.dumps([seed, *step]))
