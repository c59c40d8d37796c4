"""Shortens absolute paths, which name the user, the computer's layout and the user's projects."""

import os
import re
from itertools import count
from pathlib import Path

PYTHON = "<python>"  # stands for the folder of the standard library

_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\|~[\\/]|\.\.[\\/])"
_CELL = re.compile(r"ipykernel_\d+/(\d+)\.py$")
_PACKAGES = re.compile(r".*/((?:site|dist)-packages/.*)")
_LIBRARY = re.compile(r".*/(?:lib(?:64)?/python3\.\d+t?|Lib)/(.*)")
# A path between quotes may hold spaces. One that follows a word, a colon or a slash is part of a URL.
_PATH = re.compile(
    rf"""(?P<quote>['"])(?P<quoted>{_ROOT}[^\n]*?)(?P=quote)"""
    rf"""|(?:file://|(?<![\w.:/\\~>)\]])|(?<=:)(?!//))(?P<bare>{_ROOT}[^\s'"/\\,;()]+[/\\][^\s'",;:()\]]*)"""
)


class ShortPaths:
    """A path under the working folder becomes relative. Any other loses its folders."""

    def __init__(self) -> None:
        home, working = os.path.expanduser("~"), os.path.abspath("")
        # Relative to / or to /home, a path would still name the user.
        is_too_high = Path(working) in (*Path(home).parents, Path(working).parent)
        self._working = "" if is_too_high else working
        folders = {self._working: ".", home: "~"}
        self._folders = [
            (re.compile(rf"(?<![\w.]){re.escape(folder)}(?![\w.-])"), short)
            for folder, short in folders.items()
            if len(Path(folder).parts) > 1
        ]
        self._sources: dict[str, str] = {}

    def of_source(self, file: str) -> str:
        """The short name of a source file. Different files get different names."""
        if file not in self._sources:
            short = self._short(file)
            folder, _, name = short.rpartition("/")
            others = (f"{folder or '.'}/{number}/{name}" for number in count(2))
            while short in self._sources.values():
                short = next(others)
            self._sources[file] = short
        return self._sources[file]

    def in_source(self, line: str) -> str:
        """A line of code, with `.` for the working folder and `~` for the home folder."""
        for folder, short in self._folders:
            line = folder.sub(short, line)
        return line

    def in_text(self, text: str) -> str:
        """An error, a traceback or printed output, with each path shortened."""

        def shorten(match: re.Match[str]) -> str:
            path, quote = match["quoted"] or match["bare"], match["quote"] or ""
            return f"{quote}{self._sources.get(path) or self._short(path)}{quote}"

        # Outside quotes, only a known folder can be found whole if its name has a space.
        for folder, short in self._folders:
            text = folder.sub(short, text) if r"\ " in folder.pattern else text
        return self.in_source(_PATH.sub(shorten, text))

    def _short(self, file: str) -> str:
        if not re.match(_ROOT, file):
            return file
        path, working = (re.sub(r"[\\/]+", "/", each) for each in (file, self._working))
        if cell := _CELL.search(path):
            return f"<cell {cell[1]}>"
        if installed := _PACKAGES.match(path):
            return installed[1]
        if library := _LIBRARY.match(path):
            return f"{PYTHON}/{library[1]}"
        if working and f"{path}/".startswith(f"{working}/"):
            return path[len(working) + 1 :] or "."
        if path.count("/") < 2 and path.startswith("/") and "." not in path:  # "/" in a message, or /tmp
            return file
        is_home = re.fullmatch(r"(\w:)?/(home|Users)/[^/]+/?", path) or self.in_source(file) == "~"
        return "~" if is_home else f".../{path.rstrip('/').rpartition('/')[2]}"
