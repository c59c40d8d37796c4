"""What a comparison needs of a case, and the way from a loop's text to a running rank."""

import hashlib
import linecache
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
import torch.distributed as dist

from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison import layers
from ddpviz.comparison.apply import seed
from ddpviz.comparison.nested_tensors import map_tensors
from ddpviz.launch.rank import devices

Gather = Callable[[Any], list[Any]]  # this rank's value -> every rank's

MAX_STEPS = 10_000
MAX_BATCH_SIZE = 256


@dataclass(frozen=True)
class Impossible:
    """Stands where an edit would, for a fix that this step rules out."""

    reason: str


Edits = dict[str, Callable[[str], str] | Impossible]  # each takes the text of a loop, and gives the new text


@dataclass(frozen=True)
class Data:
    steps: int
    batch_size: int | None = None  # None: the case's own
    skew: float = 0.0  # rank r's inputs are scaled by 1 + skew * r and shifted by skew * r

    def __post_init__(self) -> None:
        _require_count("steps", self.steps, MAX_STEPS)
        if self.batch_size is not None:
            _require_count("batch_size", self.batch_size, MAX_BATCH_SIZE)
        if not isinstance(self.skew, int | float) or not isfinite(self.skew) or not 0 <= self.skew <= 100:
            raise ValueError(f"skew must be a number from 0 to 100, not {self.skew!r}.")


def _require_count(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}.")


class TrainingLoop(ABC):
    """A training loop as text, with the names and the data that it runs on."""

    name: str
    world_size: int = 2
    is_known: bool = False  # True for the five, which have a recommended fix

    @property
    @abstractmethod
    def loop_source(self) -> str:
        """Defines `train(batches, device)`."""

    @abstractmethod
    def names(self) -> dict[str, Any]:
        """The loop's globals."""

    @abstractmethod
    def batches(self, data: Data) -> Iterable[Any]:
        """This rank's."""

    @abstractmethod
    def edits(self, data: Data, device: torch.device, gather: Gather) -> Edits:
        """Each fix for this loop. Called in every rank, with the same answer in all."""

    @abstractmethod
    def check(self, data: Data) -> None:
        """Raise if this case cannot run on such data."""

    def drawn_once(self, data: Data) -> "TrainingLoop":
        """This loop, with the same model and the same batches for every fix. Called in every rank."""
        return self

    def load(self, code: str, **overrides: Any) -> Callable[..., Any]:
        """The function `train` that `code` defines. Tracebacks and timelines show its lines."""
        file = f"<{self.name}>"
        linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
        names = {**vars(layers), **self.names(), **overrides, "__name__": file}
        exec(compile(code, file, "exec"), names)
        return names["train"]

    def seeded_batches(self, data: Data, device: torch.device) -> Iterator[Any]:
        """Whatever a fix drew in one step, the next starts from the same seed."""
        seed(1 + dist.get_rank())
        for step, batch in enumerate(self.batches(data), 1):
            yield map_tensors(lambda tensor: tensor.to(device), batch)
            seed(1 + dist.get_rank() + step * dist.get_world_size())

    def start(self, code: str, data: Data, **options: Any) -> Run:
        """Run and record the loop. Each rank returns a fingerprint of each model's weights."""
        if options.get("world_size") is None:
            options["world_size"] = self.world_size
        self.check(data)
        return run_unchecked(_train, self, code, data, **options)


def returned_names(code: str) -> list[str]:
    return re.findall(r"^    return \[(.*)\]$", code, re.M)[-1].split(", ")  # type: ignore[no-any-return]


def _train(rank: int, loop: TrainingLoop, code: str, data: Data) -> dict[str, str]:
    device = devices.device()
    train = loop.load(code)
    seed(0)
    models = train(loop.seeded_batches(data, device), device)
    return {name: _fingerprint(model) for name, model in zip(returned_names(code), models, strict=True)}


def _fingerprint(model: torch.nn.Module) -> str:
    weights = torch.cat([weight.detach().flatten().cpu().double() for weight in model.parameters()])
    # Through a buffer that torch fills, since NumPy may not be installed.
    raw = bytearray(weights.numel() * weights.element_size())
    torch.frombuffer(raw, dtype=weights.dtype).copy_(weights)
    return hashlib.sha256(raw).hexdigest()[:12]
