"""Starts a program or a function, on its ranks or on one device, and collects the tapes."""

import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ddpviz.api.explain import Series, run_in_series
from ddpviz.api.program import Program
from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.comparison.blame import CannotCompare, own_fault
from ddpviz.comparison.one_device.in_process import Conditions, Plan, taped
from ddpviz.comparison.one_device.tape import Tape


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    device: str


class Taped(NamedTuple):
    run: Run
    tapes: list[Tape]  # of the processes that trained, by rank


@dataclass
class Runs:
    """For a `function`, `program` holds only the options."""

    program: Program
    series: Series
    announce: Callable[[str], object]
    single: Program | None = None
    function: Function | None = None
    cancel: threading.Event | None = None
    _count: int = field(default=0, init=False)
    _starts_own_ranks: bool | None = field(default=None, init=False)

    def on_ranks(self, title: str, conditions: Conditions) -> Taped:
        self.series.starts_own_ranks = self._starts_own_ranks
        found = self._start(title, self.program, conditions, None, Plan())
        self._starts_own_ranks = self.series.starts_own_ranks
        return found

    def on_one_device(self, title: str, conditions: Conditions, ranks: list[Tape], plan: Plan) -> Taped:
        # With one rank, the older broadcast would raise an error that SyncBatchNorm spares the ranks.
        program = replace(self.single or self.program, world_size=1, buffer_sync="preserve")
        self.series.starts_own_ranks = None if self.single else self._starts_own_ranks
        found = self._start(title, program, conditions, ranks, plan)
        has_begun = any(tape.is_training for tape in found.tapes)
        if not has_begun and program.emulate_gpus and self._starts_own_ranks and not self.single:
            # It may insist on having several GPUs. It still gets only one rank.
            self.series.starts_own_ranks = True
            found = self._start(title, replace(program, world_size=len(ranks)), conditions, ranks, plan)
        return found

    def _start(
        self, title: str, program: Program, conditions: Conditions, ranks: list[Tape] | None, plan: Plan
    ) -> Taped:
        self._count += 1
        self.announce(f"Run {self._count}: {title}")
        os.mkdir(folder := os.path.join(self.series.folder, f"tapes{self._count}"))
        around = partial(taped, folder, conditions, ranks, plan)
        options: dict[str, Any] = {"record": ranks is None, "cancel": self.cancel}
        if self.function:
            options |= {
                name: getattr(program, name) for name in ("world_size", "buffer_sync", "timeout", "max_steps")
            }
            function, args, device = self.function.function, self.function.args, self.function.device
            run = run_unchecked(
                function, *args, device=device, folder=self.series.folder, around=around, **options
            )
        else:
            # A vocabulary that is built from a set of strings would otherwise differ in each new interpreter.
            hashes = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
            run = run_in_series(
                program, self.series, around, environment=hashes, subcommand="one-device", **options
            )
        if self._count == 1 and (changed := self.series.changed_files()):
            raise CannotCompare(
                f"{changed}\nSo nothing more was run. To go on, work in a copy of the folder, with --keep-files."
            )
        tapes: list[Tape] = [pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.tape")]
        for tape in tapes:
            if tape.observed.own_fault:
                raise own_fault(tape.observed.own_fault)
            if tape.observed.too_large:
                raise CannotCompare(
                    f"{tape.observed.too_large} Check a smaller model or batch, or fewer steps."
                )
        trained = [tape for tape in tapes if tape.steps] or [tape for tape in tapes if tape.is_training]
        return Taped(Run(run.trace), sorted(trained, key=lambda tape: tape.observed.rank))
