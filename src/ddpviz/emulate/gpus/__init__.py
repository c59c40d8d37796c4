"""Lets a program that was written for GPUs run on the CPU. It sees GPUs, and torch itself sees none."""

from collections.abc import Callable
from contextlib import ExitStack

from ddpviz.emulate.gpus import cuda_module, distributed, mixed_precision, tensors
from ddpviz.emulate.gpus.visibility import hide_gpus
from ddpviz.internals import support


def emulate_gpus(count: int, remark: Callable[[str], None]) -> ExitStack:
    """The emulation lasts until the result is closed. `remark` gets a sentence for each thing that it leaves out."""
    support.require(support.GPU_EMULATION)
    patches = ExitStack()
    hide_gpus()
    cuda_module.install(patches, count, remark)
    for part in (tensors, distributed, mixed_precision):
        part.install(patches)
    return patches
