"""Other commands see only the real files. These few would fail, or do harm, on what exists only in the overlay."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from ddpviz.emulate.scratch_files.overlay import Overlay
from ddpviz.internals.patching import wrapped

_COPY = re.compile(r"""(\s*cp\s[^;|&<>]*\s)(['"]?)([^\s;|&<>'"*?$]+)\2\s*""")


def redirect_commands(overlay: Overlay) -> None:
    def destination(path: str) -> str:
        """Many programs copy their source into a new run folder. Without it, `cp` would make a file of that name."""
        folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
        return overlay.for_writing(path, keep=False) if overlay.is_new_folder(folder) else path

    def located(command: Any) -> Any:
        if isinstance(command, str):
            found = _COPY.fullmatch(command)
            return (
                found[1] + shlex.quote(path)
                if found and (path := destination(found[3])) != found[3]
                else command
            )
        if not isinstance(command, list | tuple) or len(command) < 2:
            return command
        name, *words = map(os.fsdecode, command)
        if name == "cp":
            words[-1] = destination(words[-1])
        elif name in (sys.executable, "python", "python3") and words[0].endswith(".py"):
            words[0] = overlay.for_reading(words[0])
        return [name, *words]

    def start(original: Callable[..., None], process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        if folder := kwargs.get("cwd"):
            kwargs["cwd"] = overlay.for_entering(os.fsdecode(folder))
        original(process, args if folder else located(args), *rest, **kwargs)

    subprocess.Popen.__init__ = wrapped(subprocess.Popen.__init__, start)  # type: ignore[method-assign]
    os.system = wrapped(os.system, lambda original, command: original(located(command)))
