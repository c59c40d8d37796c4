"""Reads process groups."""

import secrets
from typing import Any

import torch.distributed as dist


def describe(group: Any) -> tuple[str, tuple[int, ...] | None]:
    """Returns a name that is the same on all of the group's ranks, and those ranks (None for all ranks)."""
    if not isinstance(group, dist.ProcessGroup) or group is dist.group.WORLD:
        return "world", None
    ranks = tuple(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))
    is_subset = 0 < len(ranks) < dist.get_world_size()
    return f"group {group.group_name} of {list(ranks)}", ranks if is_subset else None


def collectives_so_far(group: Any) -> int | None:
    """The backends' own count, which includes collectives made in C++. None if one of them keeps no count.

    The group's count would not do: with "cpu:gloo,cuda:nccl" it counts only those of NCCL.
    """
    try:
        backends = {group._get_backend(device) for device in group._device_types}
        return sum(backend._get_sequence_number_for_group() for backend in backends or [group])
    except RuntimeError:
        return None


def backend_name() -> str:
    """For example "gloo", or "cpu:gloo,cuda:nccl". After a bare `init_process_group()`, torch's is "undefined"."""
    config = dist.get_backend_config()
    names = {pair.rpartition(":")[2] for pair in config.split(",")}
    return names.pop() if len(names) == 1 else config


def collectives_started() -> int:
    """How many collectives this rank has started, over all of its groups."""
    try:
        return sum(collectives_so_far(group) or 0 for group in list(dist.distributed_c10d._world.pg_map))
    except (AttributeError, RuntimeError):  # a group is being made or destroyed
        return 0


def job_name() -> str:
    """A random name that all ranks of this job share. It comes from the store, so it needs no collective."""
    try:
        store = dist.distributed_c10d._get_default_store()
        return store.compare_set("ddpviz/job", "", secrets.token_hex(8)).decode()
    except RuntimeError:  # the rank that held the store has gone
        return ""


def is_outside(group: Any) -> bool:
    """A rank may call a collective of a group that it is not in. Nothing is sent then."""
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def global_rank(group: Any, rank: int) -> int:
    return dist.get_global_rank(group, rank) if isinstance(group, dist.ProcessGroup) else rank
