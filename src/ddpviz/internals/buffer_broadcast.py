"""Finds out how DDP's buffer broadcast treats version counters in this torch, and which flag turns it off."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals.support import UnsupportedTorch
from ddpviz.trace import BufferSync
from ddpviz.trace.fixes import NEW_FLAG, OLD_FLAG

# Taken at import, so that a probe made while recording or emulating still tests torch's own method.
_torchs_sync = getattr(DistributedDataParallel, "_sync_buffers", None)
_flags = [NEW_FLAG if NEW_FLAG in signature(DistributedDataParallel.__init__).parameters else OLD_FLAG]


def installed_buffer_sync() -> BufferSync:
    """Whether the installed torch's buffer broadcast bumps version counters ("bump") or not ("preserve").

    It tries the installed torch's own broadcast, and does not go by its version number.
    """
    return _probe()


@cache
def _probe() -> BufferSync:
    # Torch's own _sync_buffers runs on an empty wrapper whose broadcast is a local write. That needs
    # no process group, so it is safe inside the user's job.
    with torch.inference_mode(False), torch._C.DisableTorchFunction():
        buffer = torch.zeros(1, device="cpu")
        wrapper: Any = object.__new__(DistributedDataParallel)
        vars(wrapper).update(
            modules_buffers=[buffer],
            _join_config=SimpleNamespace(enable=False),
            _assign_modules_buffers=lambda: None,
            _distributed_broadcast_coalesced=lambda *args, **kwargs: buffer.fill_(1),
            broadcast_bucket_size=1,
            _parameters={},
            _buffers={},
            _modules={},
        )
        try:
            _torchs_sync(wrapper)  # type: ignore[misc]
        except (AttributeError, TypeError) as error:
            raise UnsupportedTorch.moved("DistributedDataParallel._sync_buffers") from error
        if buffer.item() != 1:
            raise UnsupportedTorch.moved("DistributedDataParallel._distributed_broadcast_coalesced")
        return "bump" if buffer._version else "preserve"


def buffers_to_broadcast(wrapper: Any) -> tuple[torch.Tensor, ...]:
    """DDP lists the buffers again before each broadcast, because a module may have replaced one."""
    wrapper._assign_modules_buffers()
    return tuple(wrapper.modules_buffers)


def broadcast_flag() -> str:
    """The argument of DDP that stops the broadcast before each forward, on the releases that this run stands for."""
    return _flags[-1]


@contextmanager
def with_flag_of_every_release() -> Iterator[None]:
    """Makes the old name the right one. Torch's warning about it would send the user to a TypeError."""
    _flags.append(OLD_FLAG)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f"`{OLD_FLAG}` is deprecated", FutureWarning)
            yield
    finally:
        _flags.pop()
