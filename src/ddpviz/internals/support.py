"""Lists every private name of torch that ddpviz uses, and checks that the installed torch has them."""

import dis
import inspect
from functools import cache
from pkgutil import resolve_name

OLDEST = (2, 4)

# Each table maps a module or a class to the names that ddpviz uses in it.
ALWAYS = {
    "torch": "_disable_dynamo",
    "torch:Tensor": "_base _version",
    "torch:UntypedStorage": "_cdata",
    "torch._C": """DisableTorchFunction _DisableAutocast _TorchDispatchModeKey _are_functorch_transforms_active
        _current_autograd_node _dispatch_has_kernel_for_dispatch_key _get_dispatch_mode _is_tracing _is_fwd_grad_enabled
        _dispatch_get_all_op_names _len_torch_dispatch_stack DispatchKey TensorBase""",
    "torch._C:_autograd": """_saved_tensors_hooks_disable _saved_tensors_hooks_enable
        _saved_tensors_hooks_is_enabled _unsafe_set_version_counter""",
    "torch._C:_functions.MulBackward0": "_raw_saved_self _saved_self _sequence_nr",
    "torch._C:_functions.NativeBatchNormBackward0": """_saved_result1 _saved_result2 _saved_running_mean
        _saved_running_var _saved_training""",
    "torch._C:_nn": "_parse_to",
    "torch.autograd": "_engine_run_backward _get_sequence_nr",
    "torch.autograd.function:InplaceFunction._backward_cls": "_forward_cls",
    "torch.autograd:Variable": "_execution_engine",
    "torch.distributed:ProcessGroup": "_device_types _get_backend _get_sequence_number_for_group",
    "torch.distributed:Reducer": "_get_zeros_like_grad_buckets prepare_for_backward",
    "torch.distributed.algorithms.join:Join": "_enable _joinables _process_group",
    "torch.distributed.distributed_c10d": "_get_default_store _update_default_pg _world",
    "torch.library": "_scoped_library",
    "torch.nn:Module": "_buffers _modules _parameters",
    "torch.nn.modules.batchnorm": "_NormBase",
    "torch.nn.parallel:DistributedDataParallel": """_assign_modules_buffers _comm_hooks _join_config
        _distributed_broadcast_coalesced _has_rebuilt_buckets _passing_sync_batchnorm_handle _post_forward
        _pre_forward _run_ddp_forward _sync_buffers""",
    "torch.overrides": """_get_current_function_mode _get_current_function_mode_stack _pop_mode
        _pop_mode_temporarily _push_mode""",
    "torch.utils.checkpoint": "_checkpoint_hook _recomputation_hook",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
    "torch.utils.data.dataloader:_BaseDataLoaderIter": "_collate_fn _dataset _index_sampler _next_index _reset",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._device": "DeviceContext _device_constructors",
}
# Importing the compiler takes seconds, so these are checked only when a recorder starts.
COMPILER = {
    "torch._dynamo": "config",
    "torch._dynamo.eval_frame": "skip_code",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    "torch._dynamo.utils": "counters",
}
GPU_EMULATION = {
    "torch:TypedStorage": "_untyped_storage",
    "torch:ops.aten": """_scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_flash_attention_for_cpu_backward""",
    "torch._C": "DispatchKey",
    "torch.cuda": "_lazy_init",
    "torch.library:Library": "_destroy",
}
# Only some releases or builds have these. ddpviz works without them.
OPTIONAL = {
    "torch._C": "_cuda_clearCublasWorkspaces",
    "torch._C:_autograd": "_top_saved_tensors_default_hooks",
    "torch.cuda.memory": "_dump_snapshot _record_memory_history _set_allocator_settings",
    "torch.distributed.nn.jit.instantiator": "_TEMP_DIR",
}


class UnsupportedTorch(RuntimeError):
    """The installed torch is too old for ddpviz, or has moved something that it relies on."""

    @classmethod
    def moved(cls, name: str) -> "UnsupportedTorch":
        import torch

        return cls._with_alternative(
            f"ddpviz relies on {name}, which torch {torch.__version__} has moved or changed, "
            "so it would not record this run faithfully. Upgrade ddpviz, or use an earlier torch."
        )

    @classmethod
    def _with_alternative(cls, problem: str) -> "UnsupportedTorch":
        return cls(
            f"{problem}\nOn any torch, `ddpviz snippet` prints about twenty lines to paste into "
            "your script, which name the overwritten buffer without ddpviz."
        )


@cache
def require_supported_torch() -> None:
    import torch

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST:
        raise UnsupportedTorch._with_alternative(
            f"ddpviz needs torch 2.4 or later; this is {torch.__version__}."
        )
    import torch.distributed

    if not torch.distributed.is_available():
        raise UnsupportedTorch("This build of torch has no torch.distributed, so it cannot run DDP.")
    require(ALWAYS)


def require(table: dict[str, str]) -> None:
    for path, names in table.items():
        try:
            owner = resolve_name(path)
        except (ImportError, AttributeError):
            raise UnsupportedTorch.moved(path.replace(":", ".")) from None
        for name in names.split():
            if not (hasattr(owner, name) or _is_set_on_instances(owner, name)):
                raise UnsupportedTorch.moved(f"{path.replace(':', '.')}.{name}")


def _is_set_on_instances(owner: object, name: str) -> bool:
    """Making an instance could need a process group, so look for an assignment in the class's methods."""
    methods = [value for base in getattr(owner, "__mro__", ()) for value in vars(base).values()]
    for code in (inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method)):
        if name in code.co_consts:  # nn.Module calls `__setattr__` with the name
            return True
        if name in code.co_names and any(
            step.opname == "STORE_ATTR" and step.argval == name for step in dis.get_instructions(code)
        ):
            return True
    return False
