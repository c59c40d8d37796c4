"""Names a line of code and a tensor, in a way that is the same on every rank."""

import re
from pathlib import PureWindowsPath
from typing import Literal

from msgspec import Struct

# The first few elements of a tensor. JSON has no NaN or infinity, so those become None.
Values = list[float | None]

_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-|^<cell")


class StackFrame(Struct, frozen=True):
    file: str
    line: int
    function: str


class Where(Struct, frozen=True, eq=False, omit_defaults=True):
    """The innermost line of the user's own code. Two are equal if their lines are, whatever their stacks."""

    file: str
    line: int
    stack: tuple[StackFrame, ...] = ()  # the user's frames, outermost first; left out for a save

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Where) and self.line == other.line and self.file == other.file

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.file, self.line))

    @property
    def title(self) -> str:
        """The file's name, or "cell" for the temporary file in which a kernel keeps a cell."""
        return "cell" if _CELL.search(self.file) else PureWindowsPath(self.file).name.strip("<>")

    def __str__(self) -> str:
        return f"line {self.line}" if self.title == "cell" else f"{self.title}:{self.line}"


class TensorId(Struct, frozen=True, omit_defaults=True):
    """A tensor together with its views. Equal on all ranks that run the same code."""

    name: str  # as named_parameters or named_buffers gives it; for an activation, what made it
    role: Literal["parameter", "buffer", "activation", "input"]
    module: str | None = None  # which model: its class name, or for a second of that class its variable
    serial: int = 0  # tells apart activations and inputs of one name

    @property
    def is_lasting(self) -> bool:
        """Whether it belongs to a model, and so outlives a training step."""
        return self.role in ("parameter", "buffer")
