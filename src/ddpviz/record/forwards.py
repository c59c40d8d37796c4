"""Follows which module is running. Records each forward, and the batch that its first normalisation layer sees."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals import ddp, graph, modes
from ddpviz.internals.tensors import finite, is_capturing, is_readable, sample, tensors_in, unwatched
from ddpviz.record import loaders, new_nodes, saved_tensors
from ddpviz.record.checksums import length_of
from ddpviz.record.names import Model
from ddpviz.record.state import RunningModule, State
from ddpviz.trace.events import Forward, Normalised, Values

MAX_SAMPLES = 32
_SAMPLE_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, *_SAMPLE_NORMS)


class ForwardHooks:
    def __init__(self, state: State, mode: torch.overrides.TorchFunctionMode) -> None:
        self.state, self._mode = state, mode

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(register_module_forward_pre_hook(self.enter))
        cleanup.enter_context(register_module_forward_hook(self.leave, always_call=True))
        cleanup.callback(_unwind, self.state, 1)

    def enter(self, module: nn.Module, args: Any) -> None:
        if modes.is_tracing():
            return
        state = self.state
        if threading.get_ident() != state.thread:
            if torch.is_grad_enabled() and graph.running_node() is None:
                state.stream.cannot_see("threads")
            return
        outer, layer = state.modules[-1], state.names.layers.get(module)
        running = RunningModule(module, outer.model, outer.call, layer.path or None if layer else None)
        if modes.may_take_fast_path(module):
            running.cleanup = ExitStack()
            running.cleanup.enter_context(modes.hidden_from_fast_path(self._mode))
        state.modules.append(running)
        if layer:
            layer.has_run = True
        if isinstance(module, torch.jit.ScriptModule):
            state.stream.cannot_see("torchscript")
        # A forward inside backward is a checkpoint's recomputation, not a call by the user.
        if graph.running_node() is not None:
            return
        if isinstance(modes.uncompiled(module), DistributedDataParallel):
            with unwatched():
                loaders.note_made_from_batch(state, args)
                state.flows.batch_sizes.update(map(length_of, tensors_in(args)))
            return
        enters_wrapped_model = layer and layer.model.wrapped and layer.model is not running.model
        if enters_wrapped_model or (running.model is None and _has_tensors(module)):
            if ddp.is_sharded(module):
                state.stream.cannot_see("fsdp")
            with unwatched():
                layer = state.names.name_model(module)
            running.model, running.path = layer.model, layer.path or None
            layer.model.calls += 1
            record(state, module, layer.model, "bypass" if layer.model.wrapped else "plain")
        if (model := running.model) and model.awaits_normalisation and isinstance(module, _NORMS):
            model.awaits_normalisation = False
            with unwatched():
                running.normalised = _describe_batch(
                    module, args[0] if args else None, model, running.path or ""
                )

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if modes.is_tracing() or threading.get_ident() != self.state.thread:
            return
        state = self.state
        for depth in reversed(range(len(state.modules))):
            if state.modules[depth].module is module:
                if event := state.modules[depth].normalised:
                    with unwatched():
                        event.running = event.running + _running_mean(module)
                    state.stream.add(event, state.stream.line())
                return _unwind(state, depth)


@contextmanager
def inside(state: State, running: RunningModule) -> Iterator[None]:
    """Count what runs in this block as part of the given forward."""
    depth = len(state.modules)
    state.modules.append(running)
    try:
        yield
    finally:
        _unwind(state, depth)


def _unwind(state: State, depth: int) -> None:
    while len(state.modules) > depth:
        if cleanup := state.modules.pop().cleanup:
            cleanup.close()


def record(state: State, module: nn.Module, model: Model, through: Any, no_sync: bool = False) -> None:
    def is_layer(owner: object) -> bool:
        layer = state.names.layers.get(owner) if isinstance(owner, nn.Module) else None
        return layer is not None and layer.model is model

    # With `model.module.encode(x)`, the line that bypasses the wrapper is the caller of `encode`.
    where = state.stream.here(is_inside=is_layer if through == "bypass" else None)
    model.awaits_normalisation = True
    if is_capturing():
        state.stream.cannot_see("cuda-graph")
    if grad_enabled := torch.is_grad_enabled():
        model.last_forward = where
        model.last_route = "no_sync" if no_sync else "ddp" if through == "ddp" else "bypass"
    if model.calls > 1:
        new_nodes.read_deferred(state)
    saved_tensors.report_dropped(state)
    event = Forward(model.label, model.calls, through, module.training, grad_enabled, no_sync)
    event.broadcast_due = model.broadcast_due if through == "ddp" else None
    event.in_group = dist.is_initialized() if through == "plain" else None
    state.stream.add(event, where)
    state.stream.flush()


def _has_tensors(module: nn.Module) -> bool:
    return next(chain(module.parameters(), module.buffers()), None) is not None


def _describe_batch(layer: nn.Module, batch: Any, model: Model, path: str) -> Normalised | None:
    """Returns None for an input that has no samples or no channels."""
    if not (is_readable(batch) and batch.is_floating_point() and batch.ndim > 1 and batch.numel()):
        return None
    channel: Tensor = batch.detach().select(-1 if isinstance(layer, nn.LayerNorm) else 1, 0)
    means = channel.reshape(len(batch), -1).float().mean(1).tolist()
    mean, *samples = finite([sum(means) / len(means), *means[:MAX_SAMPLES]])
    over, kind = _normalises_over(layer), type(layer).__name__
    return Normalised(
        model.label, model.calls, path, over, kind, len(batch), samples, mean, _running_mean(layer)
    )


def _running_mean(layer: nn.Module) -> Values:
    statistic = getattr(layer, "running_mean", None)
    return [] if statistic is None else sample(statistic)[:1]


def _normalises_over(layer: Any) -> Literal["rank", "ranks", "sample", "running"]:
    if not layer.training and getattr(layer, "running_mean", None) is not None:
        return "running"
    if isinstance(layer, _SAMPLE_NORMS):
        return "sample"
    is_shared = isinstance(layer, nn.SyncBatchNorm) and layer.training and dist.is_initialized()
    return "ranks" if is_shared and dist.get_world_size(layer.process_group) > 1 else "rank"
