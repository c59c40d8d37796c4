"""Reads DistributedDataParallel's state, and names the methods that ddpviz wraps."""

from typing import Any

from torch import nn
from torch.utils.data import dataloader

SYNC_BUFFERS = "_sync_buffers"
RUN_MODULE = "_run_ddp_forward"
CHECK_SYNC_BATCH_NORM = "_passing_sync_batchnorm_handle"  # every constructor calls it once, as its last check
LOADER_ITERATOR: Any = dataloader._BaseDataLoaderIter  # what `iter(DataLoader(...))` returns


def syncs_buffers(ddp: Any) -> bool:
    return bool(getattr(ddp, "forward_sync_buffers", None) or vars(ddp).get("broadcast_buffers"))


def may_rebuild_buckets(ddp: Any) -> bool:
    """Once, after its first backward, DDP broadcasts the order in which gradients arrived."""
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)


def buckets(ddp: Any) -> list[list[str]]:
    """The names of the parameters in each of the reducer's buckets."""
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    try:
        found = ddp.reducer._get_zeros_like_grad_buckets()
    except (AttributeError, RuntimeError):  # no reducer, or a sparse bucket
        return []
    return [[names[id(each)] for each in bucket.parameters() if id(each) in names] for bucket in found]


def has_rebuilt_buckets(ddp: Any) -> bool:
    return bool(getattr(ddp, "_has_rebuilt_buckets", False))


def comm_hooks(ddp: Any) -> list[str]:
    hooks = [hook for hook, _ in getattr(ddp, "_comm_hooks", ())]
    return [f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}" for hook in hooks]


def join_group(join: Any) -> Any:
    """The process group of a `join()` block, or None if it was made with `enable=False`."""
    return join._process_group if join._enable else None


def joinables(join: Any) -> list[Any]:
    return join._joinables


def is_batch_norm(module: nn.Module | None) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ in ("FullyShardedDataParallel", "FSDPModule") for kind in type(module).__mro__)
