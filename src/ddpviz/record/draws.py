"""Follows the first few random draws of each line into the loss. It reads their results, and draws nothing itself."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from ddpviz.internals.tensors import is_readable
from ddpviz.record.checksums import checksum
from ddpviz.record.event_stream import EventStream
from ddpviz.record.flows import Flows, Operation, Source
from ddpviz.trace.events import Noise, Where

# Dropout is left out, and so is `randperm`: one order of different examples does no harm.
DRAWS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "bernoulli"),
    *("multinomial", "poisson", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
}
FOLLOWED_BACKWARDS = 3
FOLLOWED_DRAWS = 4  # of one line, before one backward
_MASKS = ("mul", "rmul", "imul", "mul_", "masked_fill", "masked_fill_", "where")


class Draws:
    def __init__(self, stream: EventStream, flows: Flows) -> None:
        self._stream, self._flows = stream, flows
        self._counts: dict[Where | None, dict[int, int]] = defaultdict(dict)  # by line, then by backward

    def after_draw(self, op: str, result: Any, has_generator: bool) -> None:
        line, backward = self._stream.line(), self._flows.backwards
        counts = self._counts[line]
        drawn = counts.get(backward, 0)
        if drawn >= FOLLOWED_DRAWS or (not drawn and len(counts) >= FOLLOWED_BACKWARDS):
            return
        if is_readable(result) and result.numel() > 1 and result.grad_fn is None:
            counts[backward] = drawn + 1
            noise = Noise(
                op, list(result.shape), checksum(result), has_generator, list(self._counts).index(line)
            )
            self._flows.tag(result, _Noise(self._stream.here(), noise, self._flows))


class _Noise(Source):
    def __init__(self, where: Where | None, noise: Noise, flows: Flows) -> None:
        super().__init__(where)
        self._noise, self._flows = noise, flows

    def enters(self, tensor: Tensor, operation: Operation) -> bool:
        """A mask on an activation is dropout, or stochastic depth, written by hand."""
        if (
            operation.name not in _MASKS
            or tensor.is_complex()
            or not (tensor.numel() and is_readable(tensor))
        ):
            return True
        values = tensor.detach()
        return not ((values == 0) | (values == values.max())).all()

    def route(self, tensor: Tensor, operation: Operation) -> int:
        """With `torch.randn(...) + rank`, a toy step makes each rank's own examples."""
        numbers = [value for value in operation.args if type(value) in (int, float)]
        is_offset = operation.name.strip("_").lstrip("ir") in ("add", "sub", "mul")
        return hash((super().route(tensor, operation), checksum(numbers) or 0 if is_offset else 0))

    def event(self) -> Noise | None:
        """Noise for a weight, or a random projection, does not have a row for each example."""
        self._noise.loss = self._flows.loss
        return self._noise if self._noise.shape[0] in self._flows.batch_sizes else None
