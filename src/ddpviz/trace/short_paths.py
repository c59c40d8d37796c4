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
        folders = {folder: short for folder, short in folders.items() if len(Path(folder).parts) > 1}
        self._folders = [(_pattern(folder, r"\w."), short) for folder, short in folders.items()]
        # Outside quotes, a path with a space can be found whole only if it is one of these.
        self._spaced = [
            (_pattern(folder, r"\w.'\""), short) for folder, short in folders.items() if " " in folder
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

        for folder, short in self._spaced:
            text = folder.sub(short, text)
        return self.in_source(_PATH.sub(shorten, text))

    def _short(self, file: str) -> str:
        if not re.match(_ROOT, file):
            return file
        path, working = (re.sub(r"[\\/]+", "/", each) for each in (file, self._working))
        if cell := _CELL.search(path):
            return f"<cell {cell[1]}>"
        if installed := _PACKAGES.match(path):
            return installed[1]
        if working and f"{path}/".startswith(f"{working}/"):
            return path[len(working) + 1 :] or "."
        if library := _LIBRARY.match(path):
            return f"{PYTHON}/{library[1]}"
        if path.count("/") < 2 and path.startswith("/") and "." not in path:  # "/" in a message, or /tmp
            return file
        is_home = re.fullmatch(r"(\w:)?/(home|Users)/[^/]+/?", path) or self.in_source(file) == "~"
        return "~" if is_home else f".../{path.rstrip('/').rpartition('/')[2]}"


def _pattern(folder: str, not_after: str) -> re.Pattern[str]:
    """Matches `folder` with any separators, as code on Windows may double them or turn them round."""
    path = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", folder)))
    return re.compile(rf"(?<![{not_after}]){path}(?![\w.-])")
