"""The five reports: their code, their switches and their fixes."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ddpviz.comparison.rows import known_id
from ddpviz.comparison.training_loop import Data, Edits, Gather, Impossible, TrainingLoop
from ddpviz.course.cases import common, loop_edits
from ddpviz.course.loops.common_edits import common_edits
from ddpviz.course.loops.source_edits import (
    Edit,
    chain,
    rewrite,
    substitute,
    with_body_under,
    with_flag,
    with_nets_through,
    with_wrapper,
)
from ddpviz.trace import BufferSync

if TYPE_CHECKING:
    from ddpviz.api.result import Run

_ONE_DEVICE = "nn.DataParallel({}, device_ids=[device])  # on the CPU this only calls the module"
_SWITCHES: dict[str, Edit] = {
    "find_unused_parameters": with_flag("find_unused_parameters", True),
    "static_graph": with_flag("static_graph", True),
    "no_batchnorm": with_nets_through("without_batch_norm"),
    "anomaly_mode": with_body_under("torch.autograd.set_detect_anomaly(True)"),
    "no_ddp": with_wrapper("{}"),
    "data_parallel": with_wrapper(_ONE_DEVICE),
}
_WITHOUT_DDP = {"no_ddp", "data_parallel"}


@dataclass(frozen=True, repr=False)
class ReportedCase(TrainingLoop):
    """One of the five cases. `ddpviz.case(name)` returns it."""

    name: str
    title: str
    batch_size: int
    own_edits: Edits
    repair: str  # the recommended fix, in words; `fix="repair"` applies it
    repair_fix: str
    own_switches: Mapping[str, Edit] = field(default_factory=dict)
    # For a switch and a fix that change the same lines: the fix's edit of the switched loop.
    combined: Mapping[tuple[str, str], Edit] = field(default_factory=dict)
    repair_only: tuple[str, ...] = ()  # where set, the wrappers whose broadcast the fix turns off
    slow_builder: str = ""  # a function whose net is quicker to copy than to build again
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the loop's globals
    world_size: int = 2
    is_known = True

    def __repr__(self) -> str:
        return f"<case {self.name!r}: {self.title}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return case, (self.name,)

    @property
    def switches(self) -> list[str]:
        return [*self.own_switches, *_SWITCHES]

    @property
    def model_source(self) -> str:
        """The top of the case's file, so its line numbers are those of a run."""
        return self._sections()[0]

    @property
    def data_source(self) -> str:
        return self._sections()[1]

    @property
    def loop_source(self) -> str:
        return re.sub(r"  # noqa.*", "", self._sections()[2])

    def code(self, fix: str = "original", **switches: bool) -> str:
        """The loop with a fix and switches applied, exactly as `run` executes it, on a CPU or a GPU."""
        for name, value in switches.items():
            if name not in self.switches:
                raise TypeError(f"{self.name} has no switch {name!r}. It has: {', '.join(self.switches)}.")
            if not isinstance(value, bool):
                raise TypeError(f"The switch {name} is True or False, not {value!r}.")
        chosen = {name for name, value in switches.items() if value}
        if chosen >= _WITHOUT_DDP:
            raise ValueError("Choose one of no_ddp and data_parallel.")
        edits = self._edits()
        fix = known_id(fix, edits)
        edit = edits[fix]
        if isinstance(edit, Impossible):
            raise ValueError(f"{fix} does not apply to {self.name}. {edit.reason}")
        if "no_batchnorm" in chosen and fix in ("group-norm", "instance-norm"):
            raise ValueError(
                f"These options do not go together: no_batchnorm leaves {fix} nothing to replace."
            )
        loop = self.loop_source
        for name in chosen & set(self.own_switches):
            loop = self.own_switches[name](loop)
            edit = self.combined.get((name, self.repair_fix if fix == "repair" else fix), edit)
        loop = edit(loop)
        if chosen & _WITHOUT_DDP and re.search(r"\.module\(|\.no_sync\(", loop):
            raise ValueError(f"The fix {fix} needs DDP.")
        return chain(*(edit for name, edit in _SWITCHES.items() if name in chosen))(loop)

    def run(
        self,
        buffer_sync: BufferSync | None = None,
        *,
        fix: str = "original",
        steps: int = 2,
        world_size: int | None = None,
        batch_size: int | None = None,
        skew: float = 0.0,
        device: str = "auto",
        timeout: float = 60,
        record: bool = True,
        **switches: bool,
    ) -> "Run":
        """Train on real ranks. Each returns a fingerprint of each model's weights."""
        code = self.code(fix, **switches)
        if world_size is None and any(switches.get(name) for name in _WITHOUT_DDP):
            world_size = 1
        return self.start(
            code,
            Data(steps, batch_size, skew),
            buffer_sync=buffer_sync,
            world_size=world_size,
            device=device,
            timeout=timeout,
            record=record,
        ).checked()

    def names(self) -> dict[str, Any]:
        return {**vars(common), **vars(import_module(f"ddpviz.course.cases.{self._stem}")), **self.overrides}

    def drawn_once(self, data: Data) -> "ReportedCase":
        if not self.slow_builder:
            return self
        build = cache(self.names()[self.slow_builder])
        return replace(self, overrides={self.slow_builder: lambda device: copy.deepcopy(build(device))})

    def batches(self, data: Data) -> Iterable[Any]:
        make_batches = self.names()["make_batches"]
        return make_batches(data.steps, data.batch_size or self.batch_size, data.skew * dist.get_rank())

    def check(self, data: Data) -> None:
        pass

    def edits(self, data: Data, device: torch.device, gather: Gather) -> Edits:
        return self._edits()

    def _edits(self) -> Edits:
        edits: Edits = {**common_edits(), **self.own_edits}
        edits["repair"] = edits[self.repair_fix]
        if self.repair_only:
            edits["repair"] = chain(with_flag("broadcast_buffers", False, self.repair_only), _step_encoder)
        return edits

    @property
    def _stem(self) -> str:
        return self.name.replace("-", "_")

    def _sections(self) -> list[str]:
        text = (Path(__file__).parent / f"{self._stem}.py").read_text(encoding="utf-8")
        return re.split(r"\n\n(?=def (?:make_batches|train)\()", text)


def _step_encoder(loop: str) -> str:
    step = "        g_optimizer.step()\n"
    return loop if "e_optimizer.step()" in loop else loop.replace(step, f"        e_optimizer.step()\n{step}")


_REPORTS = [
    ReportedCase(
        "resnet",
        "ResNet-50, called twice on the same input",
        batch_size=3,
        own_edits=loop_edits.RESNET,
        repair="Run backward before the second forward, or delete that call if nothing needs its output.",
        repair_fix="backward-each",
        own_switches={"single_call": substitute("        second = model(images)\n", "")},
        slow_builder="make_resnet",
    ),
    ReportedCase(
        "gan",
        "a DCGAN whose discriminator sees a real and then a fake batch",
        batch_size=2,
        own_edits=loop_edits.GAN,
        repair="Run backward after each of the discriminator's two forwards. The gradients add up.",
        repair_fix="backward-each",
        own_switches={"single_call": rewrite("on_fake =", "d_loss =", "d_loss = bce(on_real, 1)")},
        combined={("single_call", "backward-each"): chain()},  # its one forward has its backward already
    ),
    ReportedCase(
        "triplet3d",
        "a 3D embedding net with a triplet loss",
        batch_size=4,
        own_edits=loop_edits.TRIPLET3D,
        repair="Embed the anchors and the positives under no_sync(), so that only the first forward broadcasts.",
        repair_fix="no-sync",
        own_switches={
            "four_calls": chain(
                substitute("make_embedder(device)", "moved(Embedder(), device)"),
                substitute("        loss = F", "        other = model(negatives.flip(0))\n        loss = F"),
                substitute("positive, negative)", "positive, (negative + other) / 2)"),
            )
        },
        combined={("four_calls", fix): edit for fix, edit in loop_edits.TRIPLET3D_FOUR_CALLS.items()},
    ),
    ReportedCase(
        "early-exit",
        "an inception classifier, called once for each of its three exits",
        batch_size=4,
        own_edits=loop_edits.EARLY_EXIT,
        repair="Return all three exits from one forward, which also computes the trunk only once.",
        repair_fix="one-call",
        own_switches={
            "changing_graph": chain(
                substitute("    for images", "    warming_up = True\n    for images"),
                substitute(
                    "        loss = loss + 0.15",
                    "        if not warming_up:  # the second exit joins after the first step\n"
                    "            loss = loss + 0.15",
                ),
                substitute(
                    "        optimizer.step()\n", "        optimizer.step()\n        warming_up = False\n"
                ),
            )
        },
        combined={("changing_graph", "backward-each"): loop_edits.EARLY_EXIT_CHANGING_BACKWARD_EACH},
        world_size=3,
    ),
    ReportedCase(
        "cyclegan",
        "CT-to-MR translation with seven DDP modules and a shared encoder",
        batch_size=2,
        own_edits=loop_edits.CYCLEGAN,
        repair=(
            "Turn the buffer broadcast off in three wrappers: encoder, to_ct and to_mr, which have BatchNorm "
            "and run several times before one backward. Each discriminator has a backward after every "
            "forward, and the regressors have no buffers. Also step the encoder's optimizer, which the "
            "loop forgets."
        ),
        repair_fix="sync-off",
        own_switches={"step_encoder": _step_encoder},
        repair_only=("encoder", "to_ct", "to_mr"),
    ),
]
NAMES = tuple(report.name for report in _REPORTS)


def case(name: str) -> ReportedCase:
    """One of the five reports: "resnet", "gan", "triplet3d", "early-exit" or "cyclegan"."""
    if name not in NAMES:
        raise ValueError(f"There is no case {name!r}. Choose from: {', '.join(NAMES)}.")
    if name == "resnet" and find_spec("torchvision") is None:
        raise ModuleNotFoundError("The resnet case needs torchvision: pip install torchvision")
    return _REPORTS[NAMES.index(name)]
