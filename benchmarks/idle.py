"""What a lesson that has been run, and then left open, costs in memory."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from common import ROOT, Result, Unavailable

from ddpviz.launch.caller.processes import IDLE_SECONDS

# Two of the core, and the three whose cells load more than torch: torchvision, an optimizer, and matplotlib.
LESSONS = ("01_two_forwards", "06_choosing_a_fix", "07_case_resnet", "11_case_cyclegan", "16_which_batch")
TARGET = 1.1


def _held_by(kernel: Any) -> int:
    """Resident memory, which unlike the proportional size does not depend on what else is running."""
    return sum(process.memory_info().rss for process in (kernel.process, *kernel.processes()))


def _run_lesson(kernel: Any, name: str) -> None:
    import jupytext

    for cell in jupytext.read(ROOT / "notebooks" / f"{name}.py").cells:
        if cell.cell_type == "code":
            kernel.run(cell.source)


def idle() -> Iterator[Result]:
    from support.kernel import Kernel

    if os.name == "nt":
        raise Unavailable("its kernels talk through Unix sockets")
    with ExitStack() as stack:
        bare, *kernels = (
            stack.enter_context(Kernel({"JPY_SESSION_NAME": name}, as_in_lab=name in LESSONS))
            for name in ("bare", *LESSONS)
        )
        bare.run("import torch")
        in_use = []
        for name, kernel in zip(LESSONS, kernels, strict=True):
            _run_lesson(kernel, name)
            in_use.append(_held_by(kernel))
        time.sleep(IDLE_SECONDS + 5)
        baseline = _held_by(bare)
        for name, kernel, before in zip(LESSONS, kernels, in_use, strict=True):
            size = _held_by(kernel)
            measured = f"{size / 1e6:.0f} MB, from {before / 1e6:.0f} MB; bare kernel {baseline / 1e6:.0f} MB"
            yield Result(
                f"Lesson {int(name[:2])}, left idle",
                f"{measured}: {size / baseline:.2f}×",
                f"at most {TARGET}×",
                size <= TARGET * baseline,
            )
