"""Libraries that open files from C++ or Rust. Each is given the path where the file really is."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ddpviz.emulate.scratch_files.arguments import Argument, change_arguments, given
from ddpviz.emulate.scratch_files.overlay import Overlay

_READERS = (
    Argument("torch:load", 0, "f"),
    Argument("torch:jit.load", 0, "f"),
    Argument("torch:_C.PyTorchFileReader.__init__", 1, "name"),
    Argument("safetensors:safe_open", 0, "filename"),
    Argument("tokenizers:Tokenizer.from_file", 0, "path"),
    Argument("torchvision.io.image:read_file", 0, "path"),
    Argument("torchvision.io.image:decode_image", 0, "input"),
    Argument("cv2:imread", 0, "filename"),
    Argument("pyarrow:memory_map", 0, "path"),
    Argument("pyarrow.parquet:read_table", 0, "source"),
)
_WRITERS = (
    Argument("torch:_C.PyTorchFileWriter.__init__", 1, "name"),  # under torch.save and torch.export.save
    Argument("torch:_C.ScriptModule.save", 1, "filename"),
    Argument("torch:_C.ScriptFunction.save", 1, "filename"),
    Argument("torch:profiler.profile.export_chrome_trace", 1, "path"),
    Argument("safetensors:serialize_file", 1, "filename"),
    Argument("tokenizers:Tokenizer.save", 1, "path"),
    Argument("tokenizers:models.Model.save", 1, "folder"),
    Argument("torchvision.io.image:write_file", 0, "filename"),
    Argument("cv2:imwrite", 0, "filename"),
    Argument("pyarrow.parquet:ParquetWriter.__init__", 1, "where"),
)
# Their next argument is a mode, as for `open`.
_BY_MODE = (Argument("h5py:File.__init__", 1, "name"), Argument("soundfile:SoundFile.__init__", 1, "file"))


def redirect_libraries(overlay: Overlay) -> None:
    def read(path: str, *_: Any) -> str:
        return overlay.for_reading(path)

    def write(path: str, *_: Any) -> str:
        return overlay.for_writing(path, keep=False)

    def by_mode(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        mode = given(args, kwargs, 2, "mode") or "r"
        return overlay.for_reading(path) if mode == "r" else overlay.for_writing(path, keep=mode != "w")

    # TensorBoard's own switch for writing from Python, and not through TensorFlow where that is installed.
    sys.modules["tensorboard.compat.notf"] = ModuleType("tensorboard.compat.notf")
    changes: dict[Argument, Callable[..., str]] = {
        **dict.fromkeys(_READERS, read),
        **dict.fromkeys(_WRITERS, write),
        **dict.fromkeys(_BY_MODE, by_mode),
        Argument("sqlite3:connect", 0, "database"): partial(_sqlite, overlay),
        Argument("sqlite3:dbapi2.connect", 0, "database"): partial(_sqlite, overlay),
        Argument("lmdb:open", 0, "path"): partial(_lmdb, overlay),
    }
    change_arguments((argument, partial(_if_path, change)) for argument, change in changes.items())


def _if_path(change: Callable[..., str], value: Any, *call: Any) -> Any:
    """Most of these functions also take an open file, and some a URL."""
    if not isinstance(value, str | os.PathLike) or "://" in (path := os.fsdecode(value)).removeprefix(
        "file://"
    ):
        return value
    return value if not path or (location := change(path, *call)) is path else location


def _sqlite(overlay: Overlay, database: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if not database.startswith("file:"):
        if database == ":memory:":
            return database
        for log in filter(os.path.exists, (f"{database}-wal", f"{database}-journal")):
            overlay.for_writing(log)  # a job that was killed leaves its last rows there
        return overlay.for_writing(database)
    address = urlsplit(database)
    if address.path in ("", ":memory:") or "mode=memory" in address.query:
        return database
    locate = overlay.for_reading if "mode=ro" in address.query else overlay.for_writing
    return f"file:{quote(locate(unquote(address.path)))}?{address.query}"


def _lmdb(overlay: Overlay, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    is_folder = kwargs.get("subdir", True)
    data = os.path.join(path, "data.mdb") if is_folder else path
    if kwargs.get("readonly"):
        location = overlay.for_reading(data)
        if location is data:  # nothing in this run can write to it, and a lock is itself a file
            kwargs["lock"] = False
    else:
        if is_folder:
            os.makedirs(path, exist_ok=True)
        location = overlay.for_writing(data)
    return os.path.dirname(location) if is_folder else location
