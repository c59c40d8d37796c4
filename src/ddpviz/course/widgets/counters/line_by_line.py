"""Runs a short function in this process, and reads its tensors' counters after each line."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from ddpviz.course.widgets.counters.states import AfterLine, Kept, Variable
from ddpviz.internals import graph
from ddpviz.internals.tensors import sample, share_counter, storage_of, version
from ddpviz.trace.events import Values
from ddpviz.trace.messages import is_inplace_error

MAX_LINES = 200


@dataclass
class _Saved:
    op: str
    name: str
    line: int
    tensor: Tensor
    version: int
    values: Values
    read: bool
    used: bool = False


def step_through(function: Callable[[], object]) -> list[AfterLine]:
    """Torch's in-place error ends the list; any other exception is the caller's to see."""
    stepper = _Stepper(function)
    earlier = sys.gettrace()
    sys.settrace(stepper.on_call)
    try:
        function()
    except RuntimeError as error:
        if not is_inplace_error(str(error)):
            raise
        stepper.states[-1].error = str(error)
    finally:
        sys.settrace(earlier)
    return stepper.states


class _Stepper:
    def __init__(self, function: Callable[[], object]) -> None:
        self._code = function.__code__
        self._line: int | None = None
        self._seen: set[graph.Node] = set()
        self._saved: list[_Saved] = []
        self._memories: list[object] = []
        self._counters: list[Tensor] = []
        self.states: list[AfterLine] = []

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if frame.f_code is self._code else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        line = frame.f_lineno - self._code.co_firstlineno + 1
        if self._line is not None and event in ("line", "return"):
            self._look(self._line, frame.f_locals)
        # After an exception, Python revisits `with` lines on its way out: stay on the one that raised.
        if event == "exception" and self._line is not None and is_inplace_error(str(argument[1])):
            self._look(line, frame.f_locals, failed=True)
            self._line = None
            frame.f_trace_lines = False
        elif event == "line":
            self._line = line
        return self._on_line

    def _look(self, line: int, names: dict[str, Any], failed: bool = False) -> None:
        if len(self.states) >= MAX_LINES:
            raise ValueError(
                f"The counter view follows at most {MAX_LINES} executed lines. Shorten the function."
            )
        tensors = {name: value for name, value in names.items() if storage_of(value) is not None}
        for node in graph.nodes_behind(tensors):
            if node not in self._seen:
                self._seen.add(node)
                self._note_saves(node, line, tensors)
        variables = [self._variable(name, tensor) for name, tensor in tensors.items()]
        kept = [
            Kept(
                each.op,
                each.name,
                each.line,
                each.version,
                version(each.tensor),
                each.values,
                sample(each.tensor),
                each.read,
                each.used,
            )
            for each in self._saved
        ]
        state = AfterLine(line, variables, kept)
        # Leaving a `with` block visits its first line again, and changes nothing.
        previous = self.states[-1] if self.states else None
        if failed or not (
            previous and line < previous.line and (variables, kept) == (previous.variables, previous.kept)
        ):
            self.states.append(state)

    def _note_saves(self, node: graph.Node, line: int, tensors: dict[str, Tensor]) -> None:
        op = node.name().split("Backward")[0].removeprefix("Native").lower()
        saves = []
        for tensor, read in () if graph.under_saved_tensor_hooks() else graph.saved_tensors(node):
            if tensor.numel() and storage_of(tensor) is not None:
                name = next((name for name, each in tensors.items() if share_counter(each, tensor)), "")
                saves.append(_Saved(op, name, line, tensor.detach(), version(tensor), sample(tensor), read))
        self._saved += saves

        def mark_used(*gradients: Any) -> None:
            for each in saves:
                each.used = True

        if saves:
            node.register_hook(mark_used)

    def _variable(self, name: str, tensor: Tensor) -> Variable:
        memory = _position(self._memories, storage_of(tensor), lambda a, b: a is b)
        counter = _position(self._counters, tensor, share_counter)
        gradient = sample(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None
        return Variable(name, sample(tensor), tensor.numel(), version(tensor), memory, counter, gradient)


def _position(known: list[Any], item: Any, same: Callable[[Any, Any], bool]) -> int:
    """Numbers things in the order they appear, so that rows keep their places."""
    for position, other in enumerate(known):
        if same(other, item):
            return position
    known.append(item)
    return len(known) - 1
