"""One fix's measurements, and the verdict that follows from them."""

import difflib
import inspect
import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ddpviz.api.result import Run
from ddpviz.comparison import layers
from ddpviz.comparison.trial import Trial, Updates
from ddpviz.comparison.verdict import TOLERANCE, Change, Reference, averaged, difference, spread
from ddpviz.trace.fixes import COMPARED

Verdict = Literal["not-applicable", "fails", "wrong", "changes-training", "exact"]


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """Distances are relative. Each is None where the fix did not run."""

    error: str | None = None  # what it raised, or how it hung
    gradient_error: float | None = None  # from the same computation without DDP, averaged over ranks
    distance: float | None = None  # from the original's gradient
    one_device_distance: float | None = None  # from the original's on one device with the whole batch
    weight_spread: float | None = None  # between ranks, in the parameter that differs most
    buffer_spread: float | None = None  # between ranks, as the last step's first forward finds them
    eval_distance: float | None = None  # of rank 0's eval output from the original's
    collectives: int | None = None  # in one step
    bytes: int | None = None
    step_seconds: float | None = None
    tolerance: float = TOLERANCE  # for gradients; wider where they were not computed in float64
    diverges_on_purpose: bool = False  # only where the reference does too, as in local SGD
    lost: list[str] = field(default_factory=list)  # parameters that no longer get any gradient
    changed: list[Change] = field(default_factory=list)  # the others whose gradient differs, furthest first
    differences: list[str] = field(default_factory=list)  # in the optimizers, their updates and the buffers

    @property
    def runs(self) -> bool:
        return self.gradient_error is not None

    @property
    def weights_agree(self) -> bool | None:
        return _within(self.weight_spread)

    @property
    def buffers_agree(self) -> bool | None:
        return _within(self.buffer_spread)

    @property
    def is_right(self) -> bool:
        stays_together = self.weights_agree or self.diverges_on_purpose
        return bool(_within(self.gradient_error, self.tolerance) and stays_together)

    @property
    def is_same(self) -> bool:
        return bool(_within(self.distance, self.tolerance)) and not (
            self.lost or self.changed or self.differences
        )


def measure(
    ranks: Sequence[Updates],
    reference: Reference,
    keeps_buffers: bool,
    own_reference: Callable[[], Trial | None],
) -> Measurements:
    """`own_reference` gives what the same code computes with nothing overwritten, if that may be another thing."""
    found, apart = difference(ranks, reference, keeps_buffers), spread(ranks)
    is_meant = bool(apart) and apart.keys() <= reference.apart
    error = found
    if found.in_gradients:
        own = own_reference() or (Trial(list(ranks)) if is_meant else averaged(ranks))
        error = difference(ranks, Reference(own, reference.noise))
    rounding = [each.distance for each in (found, error) if not each.in_gradients]
    return Measurements(
        gradient_error=error.distance,
        distance=found.distance,
        weight_spread=max(apart.values(), default=0.0),
        tolerance=max([reference.tolerance, *rounding]),
        diverges_on_purpose=is_meant,
        lost=found.lost,
        changed=found.changed,
        differences=found.others,
    )


def _within(distance: float | None, tolerance: float = TOLERANCE) -> bool | None:
    return None if distance is None else distance <= tolerance


@dataclass(frozen=True, kw_only=True, repr=False)
class Row(Measurements):
    fix: str
    reason: str | None = None  # why it is not applicable
    code: str | None = None  # the loop that ran
    original_code: str = ""
    start: Callable[..., Run] | None = field(default=None, compare=False)

    @property
    def verdict(self) -> Verdict:
        if self.reason is not None:
            return "not-applicable"
        if not self.runs:
            return "fails"
        if not self.is_right:
            return "wrong"
        return "exact" if self.is_same else "changes-training"

    @property
    def title(self) -> str:
        return COMPARED.get(self.fix, "The recommended fix")

    @property
    def diff(self) -> str:
        """The whole loop, each line starting with "+", "-" or a space. Empty where nothing ran."""
        if self.code is None:
            return ""
        old, new = self.original_code.splitlines(), self.code.splitlines()
        changes = list(difflib.unified_diff(old, new, n=len(old) + len(new), lineterm=""))[3:]
        return "\n".join(changes or [f" {line}" for line in old])

    @property
    def helpers(self) -> str:
        """The source of the functions with which `code` changes the model, to copy along with it."""
        known: dict[str, Any] = {
            name: value
            for name, value in vars(layers).items()
            if getattr(value, "__module__", None) == layers.__name__
        }
        sources = [self.code or ""]
        for source in sources:
            sources += [
                inspect.getsource(known.pop(name)) for name in re.findall(r"\w+", source) if name in known
            ]
        return "\n\n".join(reversed(sources[1:]))

    def run(self, steps: int = 2, record: bool = True, cancel: threading.Event | None = None) -> Run:
        """Run `code` again, recorded and in ordinary precision. A failure is returned, not raised."""
        if self.code is None or self.start is None:
            raise ValueError(f"{self.fix} does not apply, so there is nothing to run. {self.reason}")
        return self.start(self.code, steps, record, cancel)

    def __repr__(self) -> str:
        return f"<Row {self.fix}: {self.verdict}>"


def known_id(fix: str, known: Collection[str]) -> str:
    if not isinstance(fix, str) or fix not in known:
        raise ValueError(f"There is no fix {fix!r}. Choose from: {', '.join(known)}.")
    return fix


def wanted_ids(
    fixes: Iterable[str] | None, usual: Collection[str], others: Collection[str] = ()
) -> list[str]:
    wanted = usual if fixes is None else [fixes] if isinstance(fixes, str) else fixes
    ids = list(dict.fromkeys(known_id(fix, [*usual, *others]) for fix in wanted))
    if not ids:
        raise ValueError("fixes is empty. Name at least one, or leave it out to compare them all.")
    return ids
