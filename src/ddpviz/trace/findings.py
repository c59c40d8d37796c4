"""What a diagnosis says about a run."""

from typing import Literal

from msgspec import Struct, field

from ddpviz.trace.events import StackFrame, TensorId

Cause = Literal[
    "buffer-broadcast",
    "optimizer-step",
    "user-inplace",
    "hidden-write",
    "ready-twice",
    "unused-parameters",
    "static-graph-changed",
    "collective-mismatch",
    "unsynced-gradients",
    "ranks-diverge",
    "non-finite-weights",
    "recomputation-differs",
    "same-batches",
    "same-order",
    "same-draws",
    "gather-cuts-gradient",
    "per-rank-batch-norm",
    "forward-mixes-samples",
    "loss-not-a-mean",
    "reduction-differs",
]
Severity = Literal["error", "wrong", "note"]
# These concern what the ranks train on. They stay, whatever is done about an overwritten tensor.
BEYOND_COMPARE: tuple[Cause, ...] = ("same-batches", "same-order", "same-draws", "gather-cuts-gradient")


class Fix(Struct, frozen=True):
    id: str
    advice: str = ""  # what to do
    cost: str = ""  # what else changes


class Focus(Struct, frozen=True):
    """Where the pictures should open. `save`, `write` and `end` are indexes of this rank's events."""

    rank: int
    tensor: TensorId | None = None
    save: int | None = None
    write: int | None = None
    end: int | None = None  # where the fault came to light


class Finding(Struct, kw_only=True):
    """One fault that a run showed. `print(finding)` gives the explanation and the fixes."""

    cause: Cause
    """One of the [causes](causes.md)."""
    severity: Severity
    """`"error"`, `"wrong"` or `"note"`."""
    module: str | None
    """Which model it concerns."""
    tensor: str | None
    """The tensor at fault."""
    tensors: list[str] = []
    """All the tensors that this finding folds together, `tensor` first."""
    ranks: list[int]
    """The ranks on which it happened."""
    file: str | None
    """The file of your own code at fault."""
    line: int | None
    """The line at fault in that file."""
    stack: list[StackFrame] = []
    """Your frames at that line, outermost first. Each has a `file`, a `line` and a `function`."""
    summary: str
    """One sentence."""
    explanation: str
    """A few lines of plain text. Those that are indented are source code."""
    remedies: list[Fix] = []
    """The fixes on offer. Each has an `id`, `advice` and a `cost`."""
    focus: Focus | None = None
    """The events on which a picture opens."""

    def __str__(self) -> str:
        remedies = [f"  - {fix.advice} {fix.cost}".rstrip() for fix in self.remedies]
        heading = f"[{self.severity}] {self.cause}: {self.summary}"
        return "\n".join([heading, self.explanation, *(["What to do:", *remedies] if remedies else [])])

    def __repr__(self) -> str:
        return f"<Finding {self.severity} {self.cause}: tensor {self.tensor!r}, line {self.line}>"


class Checked(Struct):
    """What a run covered. A clean report says nothing about anything else."""

    models: list[str] = []  # those whose DDP wrapper took part in a forward
    steps: int = 0  # of the optimizer that took the most
    ranks: list[int] = []
    optimizers: list[tuple[str, int]] = []  # each with its steps
    backwards: bool = False  # whether any backward ran
    compared: int = 0  # parameters that were compared between the ranks, and were equal throughout


class Diagnosis(Struct):
    findings: list[Finding]  # most serious first
    limits: list[str]  # what could not be seen or told, in sentences
    is_result: bool  # False for a failure that should fail the caller too, such as a typo
    checked: Checked = field(default_factory=Checked)

    @property
    def saw_ddp(self) -> bool:
        """Whether a DDP wrapper took part in a forward."""
        return bool(self.checked.models)
