"""Takes code, questions and results from the lessons, so that the room sees what the laptops see."""

import ast
import io
import linecache
import re
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import jupytext

import ddpviz
from ddpviz.views.view import View

NOTEBOOKS = Path(__file__).resolve().parents[3] / "notebooks"
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


class Lesson:
    def __init__(self, number: int) -> None:
        (self.path,) = NOTEBOOKS.glob(f"{number:02}_*.py")
        self.number = number
        cells = jupytext.read(self.path).cells
        prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        self.exercises = re.findall(
            r"^### Exercise \d+: (.*)\n\n(?!This one is not part of the core hour)", prose, re.M
        )
        self.exercise_minutes = int(self._one(re.findall(r"(\d+) of exercises", prose), "objectives box"))
        self._cells = [
            (cell.source, ast.parse(cell.source).body)
            for cell in cells
            if cell.cell_type == "code"
            and "exercise" not in cell.metadata.get("tags", [])
            and not cell.source.startswith("!")
        ]
        self._names: dict[str, Any] = {"__name__": "__main__"}

    def run(self, *wanted: str) -> "Lesson":
        """Run the definitions, and the cells that assign these names. The rest would only cost time."""
        for place, (source, statements) in enumerate(self._cells):
            if not _assigned(statements) & set(wanted):
                statements = [each for each in statements if isinstance(each, DEFINITIONS)]
            elif isinstance(statements[-1], ast.Expr):
                statements = statements[:-1]  # it only displays
            name = f"<lesson {self.number}, cell {place}>"
            linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
            with redirect_stdout(io.StringIO()):
                exec(compile(ast.Module(statements, []), name, "exec"), self._names)
        return self

    def __getitem__(self, name: str) -> Any:
        return self._one([self._names[name]] if name in self._names else [], f"variable `{name}`")

    def source(self, name: str) -> str:
        found = [
            ast.get_source_segment(source, each)
            for source, statements in self._cells
            for each in statements
            if getattr(each, "name", None) == name
        ]
        return self._one(found, f"definition of `{name}`")

    def body(self, name: str) -> str:
        return textwrap.dedent(self.source(name).partition("\n")[2])

    def method(self, owner: str, name: str) -> str:
        source = self.source(owner)
        found = [each for each in ast.parse(source).body[0].body if getattr(each, "name", None) == name]
        method = ast.get_source_segment(source, self._one(found, f"`{owner}.{name}`"), padded=True)
        return textwrap.dedent(method).replace("\n", f"  # of {owner}\n", 1)

    def question(self, before: str) -> View:
        """The last question before the cell that assigns this name. Its wording is free to change."""
        asked = []
        for source, statements in self._cells:
            if before in _assigned(statements):
                return eval(self._one(asked, f"question before `{before}`"), {"ddpviz": ddpviz})
            if source.startswith("ddpviz.question("):
                asked = [source]
        return self._one([], f"variable `{before}`")

    def _one(self, found: list[Any], what: str) -> Any:
        if len(found) != 1:
            raise LookupError(f"The slides need one {what} in {self.path.name}, and found {len(found)}.")
        return found[0]


def _assigned(statements: list[ast.stmt]) -> set[str]:
    return {
        target.id
        for statement in statements
        if not isinstance(statement, DEFINITIONS)
        for each in ast.walk(statement)
        if isinstance(each, ast.Assign)
        for target in each.targets
        if isinstance(target, ast.Name)
    }
