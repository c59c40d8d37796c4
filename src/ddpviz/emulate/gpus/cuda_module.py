"""What the program finds in `torch.cuda` and `torch.accelerator`: devices, streams, events and statistics."""

import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.cuda.nvtx
import torch.cuda.profiler

from ddpviz.emulate.gpus.placement import Current, gpu_named, gpu_of
from ddpviz.emulate.gpus.visibility import show_to_program
from ddpviz.internals import devices
from ddpviz.internals.patching import patched

NAME = "Emulated GPU (ddpviz)"
CAPABILITY = (8, 0)

_DO_NOTHING = """
    empty_cache init ipc_collect set_stream set_sync_debug_mode set_per_process_memory_fraction synchronize
    reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
"""
_ZERO = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached
    memory_usage device_memory_used utilization temperature power_draw clock_rate get_sync_debug_mode
"""
_TRUE = "is_available is_initialized is_bf16_supported is_tf32_supported can_device_access_peer"


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def install(patches: ExitStack, count: int, remark: Callable[[str], None]) -> None:
    def device_count() -> int:
        return max(count, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))  # torchrun may have started more ranks

    memory = psutil.virtual_memory().total
    stream = Stream()
    answers: dict[str, Any] = {
        **dict.fromkeys([*_DO_NOTHING.split(), *devices.MEMORY_TOOLS], _always(None)),
        **dict.fromkeys(_ZERO.split(), _always(0)),
        **dict.fromkeys(_TRUE.split(), _always(True)),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(
            ("current_device", "current_device_index", "current_device_idx"), lambda: Current.gpu
        ),
        **dict.fromkeys(("current_stream", "default_stream"), _always(stream)),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), _always((memory, memory))),
        **dict.fromkeys(("memory_summary", "list_gpu_processes"), _always(f"{NAME}: no memory is counted.")),
        **dict.fromkeys(("stream", "StreamContext"), lambda stream: nullcontext()),
        **dict.fromkeys(("device", "device_index"), UsingDevice),
        "device_of": lambda tensor: UsingDevice(gpu_of(tensor)),
        "device_count": device_count,
        "current_accelerator": _always(torch.device("cuda")),
        "is_current_stream_capturing": _always(False),
        "get_device_name": _always(NAME),
        "get_device_capability": _always(CAPABILITY),
        "get_device_properties": _always(
            SimpleNamespace(
                name=NAME,
                major=CAPABILITY[0],
                minor=CAPABILITY[1],
                total_memory=memory,
                multi_processor_count=1,
                uuid="emulated",
            )
        ),
        "memory_stats": lambda *args, **kwargs: defaultdict(int),
        "memory_snapshot": lambda *args, **kwargs: [],
        "Stream": Stream,
        "Event": Event,
        # The CPU's generator draws the GPUs' numbers too.
        "default_generators": (torch.default_generator,) * device_count(),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state() for _ in range(device_count())],
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": lambda states: _set_rng_state(next(iter(states), None)),
    }
    modules = [torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams]
    if accelerator := getattr(torch, "accelerator", None):
        modules += filter(
            None, (accelerator, getattr(accelerator, "memory", None), getattr(accelerator, "random", None))
        )
    for module in modules:
        show_to_program(module, **answers)
    nothing, no_block = _always(None), lambda *args, **kwargs: _Block()
    show_to_program(torch.cuda.nvtx, range=no_block, **dict.fromkeys(_NVTX, nothing))
    show_to_program(torch.cuda.profiler, profile=no_block, start=nothing, stop=nothing)
    show_to_program(torch.cuda.nccl, version=_always((2, 0, 0)))
    show_to_program(torch.backends.cuda, is_built=_always(True))
    show_to_program(torch.backends.mps, is_available=_always(False))  # or a Mac's GPU would be preferred
    show_to_program(torch.version, cuda=torch.version.cuda or "12.0")

    def compile_nothing(compile: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        remark("torch.compile would have made GPU kernels, so the code that it was given ran uncompiled.")
        devices.disable_compiler()
        return compile(model, backend="eager")

    patches.enter_context(patched(torch, "compile", compile_nothing))
    patches.enter_context(patched(torch.random, "fork_rng", _fork_cpu_generator))
    devices.keep_cuda_uninitialised(patches)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")


_NVTX = ("mark", "range_push", "range_pop", "range_start", "range_end")


def _fork_cpu_generator(fork_rng: Callable[..., Any], devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    return fork_rng([], *args, **kwargs)


def _set_rng_state(state: Any, device: Any = None) -> None:
    if state is not None and state.shape == torch.get_rng_state().shape:  # a real GPU's has another form
        torch.set_rng_state(state)


def set_device(device: Any) -> None:
    if (gpu := gpu_named(device)) is not None:
        Current.gpu = gpu


class UsingDevice:
    def __init__(self, device: Any) -> None:
        self.idx = gpu_named(device)

    def __enter__(self) -> None:
        self._before = Current.gpu
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        Current.gpu = self._before


class _Block(ContextDecorator, nullcontext):
    pass


class Event:
    """On the CPU, all work is done by the time that its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._recorded_at - self._recorded_at)

    query = _always(True)
    wait = synchronize = _always(None)


class Stream(nullcontext):
    cuda_stream = stream_id = priority = 0

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)
        self.device = torch.device("cuda", gpu_named(device) or Current.gpu)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query = _always(True)
    wait_event = wait_stream = synchronize = _always(None)
