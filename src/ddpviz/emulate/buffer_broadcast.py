"""The buffer broadcast of the other releases: one that bumps version counters, or one that preserves them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals.buffer_broadcast import (
    buffers_to_broadcast,
    installed_buffer_sync,
    with_flag_of_every_release,
)
from ddpviz.internals.ddp import SYNC_BUFFERS
from ddpviz.internals.patching import patched
from ddpviz.internals.steering import never_compiled
from ddpviz.internals.tensors import set_versions, version
from ddpviz.trace import BufferSync


@contextmanager
def behaving_as(buffer_sync: BufferSync | None) -> Iterator[None]:
    """Make every DDP module's broadcast bump or preserve. Enter this before starting a recorder."""
    with ExitStack() as cleanup:
        if buffer_sync:  # each behaviour stands for several releases, and some of them lack the new flag
            cleanup.enter_context(with_flag_of_every_release())
        if buffer_sync not in (None, installed_buffer_sync()):
            # torch.compile leaves DDP's own code alone, but would trace this and drop the change of counter.
            emulation = never_compiled(_bump if buffer_sync == "bump" else _preserve)
            cleanup.enter_context(patched(DistributedDataParallel, SYNC_BUFFERS, emulation))
        yield


def _bump(broadcast: Callable[..., None], ddp: Any) -> None:
    broadcast(ddp)
    for buffer in ddp.modules_buffers:
        torch.autograd.graph.increment_version(buffer)


def _preserve(broadcast: Callable[..., None], ddp: Any) -> None:
    buffers = buffers_to_broadcast(ddp)
    versions = tuple(map(version, buffers))
    broadcast(ddp)
    set_versions(buffers, versions)
