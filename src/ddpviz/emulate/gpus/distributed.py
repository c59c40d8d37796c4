"""Uses Gloo where the program asks for NCCL, and drops DDP's `device_ids`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ddpviz.emulate.gpus.visibility import show_to_program
from ddpviz.internals.patching import patched, replaced, wrapped
from ddpviz.internals.tensors import unwatched


def install(patches: ExitStack) -> None:
    on_gloo = partial(_overriding, {"backend": "gloo", "pg_options": None, "device_id": None})
    asked_for = ["gloo"]

    def init_process_group(
        original: Callable[..., None], backend: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        asked_for[0] = "gloo" if str(backend).lower() == "gloo" else "nccl"
        on_gloo(original, backend, *args, **kwargs)

    def get_backend(group: Any = None) -> str:
        backend = distributed_c10d.get_backend(group)
        return dist.Backend(asked_for[0]) if group in (None, dist.group.WORLD) else backend

    replacements: dict[str, Callable[..., Any]] = {
        "init_process_group": init_process_group,
        "new_group": on_gloo,
        "barrier": partial(_overriding, {"device_ids": None}),
        "all_reduce": _with_average,
        "reduce": _with_average,
        "reduce_scatter_tensor": _with_average,
        "all_gather_into_tensor": _into_any_shape,
        "broadcast_object_list": partial(_overriding, {"device": None}),
    }
    for name, around in replacements.items():
        replacement = wrapped(getattr(dist, name), around)
        for module in (dist, distributed_c10d):
            patches.enter_context(replaced(module, name, replacement))
    without_devices = partial(_overriding, {"device_ids": None, "output_device": None})
    patches.enter_context(patched(DistributedDataParallel, "__init__", without_devices))
    for owner, name in ((device_mesh, "init_device_mesh"), (device_mesh.DeviceMesh, "__init__")):
        patches.enter_context(patched(owner, name, partial(_overriding, {"device_type": "cpu"})))
    show_to_program(dist, is_nccl_available=lambda: True, get_backend=get_backend)


def _overriding(values: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = signature(function).bind(*args, **kwargs)
    call.arguments.update(
        {name: value for name, value in values.items() if name in call.signature.parameters}
    )
    return function(*call.args, **call.kwargs)


def _with_average(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Not every release of Gloo has ReduceOp.AVG."""
    if not any(map(_is_average, (*args, *kwargs.values()))):
        return collective(*args, **kwargs)
    call = signature(collective).bind(*args, **kwargs)
    call.arguments["op"] = dist.ReduceOp.SUM
    work = collective(*call.args, **call.kwargs)
    if work is not None:
        work.wait()
    with unwatched():  # and through `.data`, as a collective leaves the version counter alone
        call.args[0].data.div_(max(1, dist.get_world_size(call.arguments.get("group"))))
    return work


def _is_average(value: Any) -> bool:
    return isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType) and value == dist.ReduceOp.AVG


def _into_any_shape(
    gather: Callable[..., Any], output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """NCCL stacks the parts or concatenates them, as the output's shape asks. Gloo only concatenates."""
    with unwatched():
        flat = output_tensor.detach().view(-1), input_tensor.detach().reshape(-1)
    return gather(*flat, *args, **kwargs)
