"""Fingerprints of the parameters that a rank trains, by which the ranks are compared afterwards."""

from typing import Literal

from msgspec import Struct

from ddpviz.trace.places import TensorId, Values, Where

MAX_NUMBERS = 400_000  # for one set of parameters; past it, only every second reading is kept, and so on
FIRST_KEPT = 20


class Parameter(Struct, omit_defaults=True):
    id: TensorId
    bytes: int
    # "beside": outside DDP, but in one optimizer or one backward with a wrapped model. "apart": neither.
    place: Literal["wrapped", "beside", "apart", "ignored"]
    group: tuple[int, ...] | None = None  # the ranks that DDP averages it over, where those are not all
    param_group: int = 0  # its place in the optimizer's `param_groups`
    frozen: bool = False  # it is not in this optimizer. It was frozen when its model was wrapped
    unused: bool = False  # it is frozen, and its layer had not run by the first step


class Reading(Struct, tag_field="kind", tag="reading", omit_defaults=True):
    """The fingerprints of one history's parameters at one moment."""

    history: int
    steps: int  # finished since the latest `join()` block
    # Just after that step, or after the writes that came between it and the next.
    after: Literal["step", "writes"]
    # For each parameter, a projection on a fixed random direction, and roughly its norm. Two projections
    # differ by about as much as the parameters do.
    projections: Values
    norms: Values
    where: Where | None = None  # of the step
    index: int = 0  # of the latest event at that moment
    joins: int = 0  # `join()` blocks that had ended
    backwards: int = 0  # backward passes that DDP had averaged
    rates: Values = []  # the optimizer's learning rates
    sent: int = 0  # bytes in the user's own collectives since the reading before
    writes: dict[int, list[Where]] = {}  # by a parameter's position: the lines that wrote to it
    # By a parameter's position: its numbers of NaNs and of infinities. Its fingerprint has constants in their place.
    non_finite: dict[int, tuple[int, int]] = {}
    # At a step, the fingerprint of each gradient. None where there is none, or where it is not finite.
    gradients: Values = []
    gradient_norms: Values = []
    finite_gradients: bool = True  # of the parameters in `non_finite`
    settings: list[
        dict[str, str]
    ] = []  # of each parameter group, such as weight_decay; in the first steps only
    epochs: int = 0  # times that a DataLoader had reached its end, with steps since its start

    @property
    def moment(self) -> tuple[int, int, bool]:
        """A key that sorts readings by time, and is equal for the matching readings of all ranks."""
        return self.joins, self.steps, self.after == "writes"


class History(Struct, tag_field="kind", tag="history", omit_defaults=True):
    """Parameters that are updated together, and their readings."""

    number: int
    optimizer: str  # empty where the user's own code updates them
    parameters: list[Parameter]
    readings: list[Reading] = []
    steps: int = 0  # the number of steps, including those whose readings were not kept
    stride: int = 1  # between the steps that are kept, apart from the first few and the last

    def add(self, reading: Reading) -> None:
        self.steps += reading.after == "step"
        readings = self.readings
        if reading.after == "step" and readings and not self._keeps(readings[-1]):
            last = readings[-1].moment[:2]
            while readings and readings[-1].moment[:2] == last:
                readings.pop()
        readings.append(reading)
        if len(readings) > 10 * FIRST_KEPT and len(readings) * (4 * len(self.parameters) + 40) > MAX_NUMBERS:
            self.stride *= 2
            kept = {each.moment[:2] for each in readings if self._keeps(each)} | {reading.moment[:2]}
            self.readings = [each for each in readings if each.moment[:2] in kept]

    def _keeps(self, reading: Reading) -> bool:
        # The first times that local SGD averages the weights are always kept, whatever the stride.
        if reading.after == "writes" and reading.sent:
            averagings = (each for each in self.readings if each.after == "writes" and each.sent)
            if any(each is reading for each, _ in zip(averagings, range(FIRST_KEPT), strict=False)):
                return True
        return reading.steps % self.stride == 0 or (reading.steps <= FIRST_KEPT and not reading.joins)
