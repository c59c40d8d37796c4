"""Where a program's ranks meet, and so where a process turns out to be a rank.

They meet through a file, whatever the `init_method`. Torch's own store listens on every address, and the
address in a program that was written for a cluster is not this computer's.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from ddpviz.internals.patching import wrapped
from ddpviz.launch.protocol import Job

# Held until the process ends: dropping the last copy of a store deletes its file.
_stores: list[dist.Store] = []


def file_store(folder: str, name: str) -> dist.Store:
    _stores.append(dist.FileStore(os.path.join(folder, name), -1))
    return _stores[-1]


def meet_through_files(job: Job, on_join: Callable[[int, int], None], on_leave: Callable[[], None]) -> None:
    """`on_join` is given the rank and the world size that the program asks for, before it waits for peers."""

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[Any]:
        parts = urlparse(url)
        query = dict(parse_qsl(parts.query))
        rank = _number("RANK", rank if rank != -1 else query.get("rank"), job.rank)
        default_size = None if job.rank is None else job.world_size
        world_size = _number(
            "WORLD_SIZE", world_size if world_size != -1 else query.get("world_size"), default_size
        )
        on_join(rank, world_size)
        # Jobs that a command runs side by side differ in where they would have met.
        place = "" if job.rank is not None else f"{parts.netloc.rpartition(':')[2]} {parts.path}"
        if job.rank is None and parts.scheme == "env":
            place = os.environ.get("MASTER_PORT", "")
        name = hashlib.sha256(f"{place} {world_size}".encode()).hexdigest()[:12]
        yield file_store(job.scratch, f"store-{name}-{_turn(job.scratch, name, rank)}"), rank, world_size

    def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # a program may name its cluster's "ib0"
            os.environ[name] = job.environment[name]
        given = signature(original).bind(*args, **kwargs).arguments
        if given.get("store") is not None and given.get("rank", -1) >= 0:
            on_join(given["rank"], given.get("world_size", 1))
        original(*args, **kwargs)
        on_join(dist.get_rank(), dist.get_world_size())  # MPI does not use a rendezvous

    def destroy_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not dist.is_initialized():
            on_leave()

    distributed_c10d.rendezvous = rendezvous  # type: ignore[assignment]
    for around in (init_process_group, destroy_process_group):
        stand_in = wrapped(getattr(dist, around.__name__), around)
        for module in (dist, distributed_c10d, device_mesh):
            setattr(module, around.__name__, stand_in)


def _number(variable: str, given: int | str | None, assigned: int | None) -> int:
    for value in (given,) if given is not None else (os.environ.get(variable) or None, assigned):
        if value is not None:
            return int(value)
    raise ValueError(
        f"init_process_group needs its `{variable.lower()}` argument, or the environment variable {variable}. "
        "A launcher such as torchrun sets it, and so does `ddpviz explain SCRIPT`."
    )


def _turn(folder: str, meeting: str, rank: int) -> int:
    """How often this rank has come to this meeting before. Each time has a store of its own."""
    for turn in itertools.count():
        with suppress(FileExistsError):
            Path(folder, f"joined-{meeting}-{turn}-{rank}").touch(exist_ok=False)
            return turn
    raise AssertionError
