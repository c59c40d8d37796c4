"""The playground's step: two calls of one model, in every way that they can be made."""

import linecache
import threading
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.nested_tensors import flat
from ddpviz.trace.messages import is_inplace_error

Outcome = Literal["together", "apart", "inplace", "other"]

_CALLS = {
    "plain": ["{} = model({})"],
    "no_sync": ["with model.no_sync():", "    {} = model({})"],
    "no_grad": ["with torch.no_grad():", "    {} = model({})"],
    "module": ["{} = model.module({})"],
}
OPTIONS = {
    "first": tuple(_CALLS),
    "second": tuple(_CALLS),
    "mode": ("train", "eval"),
    "sync": ("on", "off"),
    "buffer_sync": ("bump", "preserve"),
}
COMBINATIONS = [dict(zip(OPTIONS, values, strict=True)) for values in product(*OPTIONS.values())]
_FILE = "<step>"


@dataclass(frozen=True)
class Played:
    code: str
    run: Run

    @property
    def gradient_gap(self) -> float | None:
        """How far rank 1's gradient is from rank 0's, relative to that."""
        if self.run.outcome != "ok":
            return None
        gradients: list[Any] = self.run.results
        first, second = gradients
        return float((first - second).norm() / first.norm())

    @property
    def outcome(self) -> Outcome:
        if self.run.outcome != "ok":
            return "inplace" if is_inplace_error(self.run.error) else "other"
        return "apart" if self.gradient_gap else "together"


def code_for(choice: dict[str, str]) -> str:
    for name, options in OPTIONS.items():
        if choice[name] not in options:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {choice[name]!r}.")
    flag = ", broadcast_buffers=False" if choice["sync"] == "off" else ""
    lines = [
        f"model = DDP(net{flag})",
        f"model.{choice['mode']}()",
        *(line.format("a", "left") for line in _CALLS[choice["first"]]),
        *(line.format("b", "right") for line in _CALLS[choice["second"]]),
        "(a - b).square().mean().backward()",
        "optimizer.step()",
    ]
    return "".join(f"{line}\n" for line in lines)


def play(choice: dict[str, str], cancel: threading.Event | None = None) -> Played:
    """Run one combination on two real ranks."""
    code = code_for(choice)
    run = run_unchecked(
        _step,
        code,
        buffer_sync=choice["buffer_sync"],  # type: ignore[arg-type]
        device="cpu",
        cancel=cancel,
    )
    if run.outcome in ("hang", "crash"):
        run.checked()
    return Played(code, run)


def _step(rank: int, code: str) -> torch.Tensor:
    torch.default_generator.manual_seed(rank)
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    left, right = torch.randn(2, 8, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    names = {"net": net, "left": left, "right": right, "optimizer": optimizer}
    linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
    exec(compile(code, _FILE, "exec"), {"torch": torch, "DDP": DistributedDataParallel, **names})
    return flat(weight.grad for weight in net.parameters() if weight.grad is not None)
