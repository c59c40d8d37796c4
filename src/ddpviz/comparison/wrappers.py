"""Inside a rank: applies a fix to each DDP wrapper, and notes how the program calls it."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.comparison import layers
from ddpviz.comparison.sketches import WEIGHT_WIDTH, Sketches, stored_values
from ddpviz.comparison.trial import Updates, sketch_buffers
from ddpviz.comparison.without_ddp import average_gradients, weigh_by_rank
from ddpviz.internals import steering
from ddpviz.internals.buffer_broadcast import broadcast_flag
from ddpviz.internals.modes import uncompiled
from ddpviz.internals.patching import patched, replaced
from ddpviz.internals.tensors import tensors_in, unwatched
from ddpviz.record.names import Names
from ddpviz.record.user_code import calling_libraries, owner_of
from ddpviz.trace.events import StackFrame
from ddpviz.trace.frameworks import framework_of

_MOST_CHECKSUMS = 200
_LAYER_FIXES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "sync-batchnorm": partial(layers.replace_batch_norm, make=nn.SyncBatchNorm.convert_sync_batchnorm),
    "group-norm": layers.with_group_norm,
    "instance-norm": layers.with_instance_norm,
}


Route = Literal["no_sync", "module"]
# By the wrapper's place in the order of wrapping, and the number of its call. Both count from 0.
Routes = dict[tuple[int, int], Route]


@dataclass(frozen=True)
class Switches:
    """What is changed in one run of a program."""

    fix: str = "original"
    wrappers: frozenset[int] = frozenset()  # those whose broadcast "sync-off" stops
    routes: dict[int, Routes] = field(default_factory=dict)  # for "no-sync", by rank
    protects_saves: bool = False  # backward gets copies, so that nothing can be overwritten
    skips_broadcast: bool = False
    averages_by_hand: bool = False  # for a program whose use of DDP's reducer is itself at fault
    weighs_ranks: bool = False
    widens: bool = False  # float32 in the place of autocast and of 16-bit types
    rounds_anew: bool = False


class WrapperCall(NamedTuple):
    number: int
    with_grad: bool
    stack: tuple[StackFrame, ...]  # the user's frames, outermost first
    names: tuple[str | None, ...]  # what each of those frames calls the wrapper


@dataclass
class Wrapper:
    stack: tuple[StackFrame, ...]  # where it was made
    class_names: list[str]  # what the user's file calls DDP's class
    flag: str  # the argument that stops the broadcast
    buffers: int
    batch_norms: int
    variable: str | None = None
    has_flat_batch_norm: bool = False  # one whose inputs have a single value for each example and channel
    # The calls that come before each backward that reaches it.
    rounds: list[list[WrapperCall]] = field(default_factory=list)
    last_buffers: Sketches | None = None  # as its last round began, unless that was its first

    @property
    def overlapping_rounds(self) -> list[list[WrapperCall]]:
        """Those in which it is called while an earlier call's graph waits for backward."""
        return [calls for calls in self.rounds if any(call.with_grad for call in calls[:-1])]


@dataclass
class Observed:
    """What one rank of a program sends back."""

    rank: int = 0
    updates: Updates = field(default_factory=dict)
    wrappers: list[Wrapper] = field(default_factory=list)
    idle_optimizers: list[str] = field(default_factory=list)
    seed: int | None = None  # torch's, at the first call of a wrapper
    # For the first calls: a checksum of the inputs, the line, and how many optimizer steps came before.
    inputs: list[tuple[float, str, int]] = field(default_factory=list)
    own_gradients: list[float] = field(default_factory=list)  # checksums, taken before any averaging
    precision: set[str] = field(default_factory=set)  # the types of the parameters and of autocast, in words
    uses_16_bits: bool = False
    skipped_checkpoints: bool = False
    too_large: str | None = None
    own_fault: str | None = None  # the traceback, if a line of ddpviz raised

    @property
    def exposed_wrappers(self) -> list[int]:
        """Those whose broadcast comes while a graph waits for backward. If there is none, all."""
        wrappers = enumerate(self.wrappers)
        exposed = [place for place, wrapper in wrappers if wrapper.buffers and wrapper.overlapping_rounds]
        return exposed or list(range(len(self.wrappers)))

    @property
    def routes(self) -> Routes:
        """no_sync before the last call that records gradients, and `.module` after it."""
        routes: Routes = {}
        for place, wrapper in enumerate(self.wrappers):
            for calls in wrapper.overlapping_rounds:
                last = max(call.number for call in calls if call.with_grad)
                for call in calls:
                    if call.number > last or (call.with_grad and call.number < last):
                        routes[place, call.number] = "module" if call.number > last else "no_sync"
        return routes


@dataclass
class _State:
    place: int
    noted: Wrapper
    calls: int = 0
    waiting: list[WrapperCall] = field(default_factory=list)  # calls since its last backward
    route: Route | None = None  # of the forward that is running
    was_syncing: bool = True
    is_due_to_average: bool = False


class Wrappers:
    def __init__(self, switches: Switches, observed: Observed) -> None:
        self._switches, self._observed = switches, observed
        self.states: dict[DistributedDataParallel, _State] = {}

    def install(self, cleanup: ExitStack) -> None:
        methods: dict[str, Callable[..., Any]] = {
            "__init__": self._construct,
            steering.BEFORE_FORWARD: steering.never_compiled(self._before_forward),
            steering.AFTER_FORWARD: steering.never_compiled(self._after_forward),
        }
        for name, around in methods.items():
            cleanup.enter_context(patched(DistributedDataParallel, name, around))
        cleanup.enter_context(replaced(Names, "prefers_variables", True))

    def models(self) -> dict[str, nn.Module]:
        """Of several models, each is named by its variable, or else by the line that wrapped it."""
        if len(self.states) == 1:
            return {"": next(iter(self.states)).module}
        variables = [state.noted.variable for state in self.states.values()]
        models = {}
        for wrapper, state in self.states.items():
            name = state.noted.variable
            if name is None or variables.count(name) > 1:
                line = f" of line {state.noted.stack[-1].line}" if state.noted.stack else ""
                name = f"(model {state.place + 1}{line})"
            models[f"{name}."] = wrapper.module
        return models

    def _construct(
        self, construct: Callable[..., None], wrapper: Any, module: Any, *args: Any, **flags: Any
    ) -> None:
        if not isinstance(module, nn.Module):
            return construct(wrapper, module, *args, **flags)
        fix, place, frames = self._switches.fix, len(self.states), _users_frames()
        norms = [layer for layer in module.modules() if isinstance(layer, layers.BATCH_NORMS)]
        noted = Wrapper(
            stack=_stack(frames),
            class_names=_names_of(frames[-1], lambda value: value is type(wrapper)) if frames else [],
            flag=broadcast_flag()
            if framework_of(calling_libraries()).takes_any_flag
            else "broadcast_buffers",
            buffers=len(list(module.buffers())),
            batch_norms=len(norms),
        )
        if fix == "sync-off" and place in self._switches.wrappers:
            flags.pop("forward_sync_buffers", None)  # torch would ignore the older name beside it
            flags[noted.flag] = False
        construct(wrapper, _LAYER_FIXES[fix](module) if fix in _LAYER_FIXES else module, *args, **flags)
        state = self.states[wrapper] = _State(place, noted)
        self._observed.wrappers.append(noted)
        self._observed.precision |= {f"{each.dtype} parameters" for each in module.parameters()}
        with unwatched():
            if self._switches.weighs_ranks:
                weigh_by_rank(module)
            if self._switches.protects_saves:
                for layer in norms:
                    layer.register_forward_pre_hook(partial(_note_flat_input, noted))
            for parameter in module.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, wrapper, state))

    def _before_forward(self, before: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        state, switches, observed = self.states.get(wrapper), self._switches, self._observed
        if state is None:  # a copy of a wrapper
            return before(wrapper, *args, **kwargs)
        frames = _users_frames()
        names = tuple(next(iter(_names_of(frame, partial(_holds, wrapper))), None) for frame in frames)
        stack = _stack(frames)
        state.waiting.append(WrapperCall(state.calls, torch.is_grad_enabled(), stack, names))
        if not state.calls:
            state.noted.variable = next(filter(None, names), None)
            if getattr(wrapper, "device_type", None) == "cuda":
                make_gpu_repeatable()
        state.route = switches.routes.get(observed.rank, {}).get((state.place, state.calls))
        if switches.fix == "bypass-wrapper" or switches.averages_by_hand:
            state.route = "module"
        state.calls += 1
        if switches.skips_broadcast:
            wrapper.require_forward_param_sync = False
        if state.route:  # also for `.module`, since Lightning arms the reducer itself by this flag
            state.was_syncing, wrapper.require_backward_grad_sync = wrapper.require_backward_grad_sync, False
        inputs = (args, kwargs) if state.route == "module" else before(wrapper, *args, **kwargs)
        with unwatched():
            if observed.seed is None:
                observed.seed = torch.initial_seed()
            if len(observed.inputs) < _MOST_CHECKSUMS:
                line = f" at {os.path.basename(stack[-1].file)}:{stack[-1].line}" if stack else ""
                observed.inputs.append((_checksum(tensors_in((args, kwargs))), line, len(observed.updates)))
            if len(state.waiting) == 1 and state.noted.rounds:  # before any training they always agree
                state.noted.last_buffers = sketch_buffers(dict(wrapper.module.named_buffers()))
        return inputs

    def _after_forward(self, after: Callable[..., Any], wrapper: Any, output: Any) -> Any:
        state = self.states.get(wrapper)
        if state is None or state.route != "module":
            output = after(wrapper, output)
        if state and state.route:
            wrapper.require_backward_grad_sync = state.was_syncing
        if self._switches.fix == "clone-buffers":
            layers.clone_buffers(wrapper.module)
        return output

    def _on_gradient(self, wrapper: Any, state: _State, parameter: Tensor) -> None:
        """Runs before DDP's own hook, so the gradient is still this rank's."""
        if state.waiting:
            state.noted.rounds.append(state.waiting)
            state.waiting = []
        with unwatched():
            if len(self._observed.own_gradients) < _MOST_CHECKSUMS and parameter.grad is not None:
                self._observed.own_gradients.append(_checksum([parameter.grad]))
        if self._switches.averages_by_hand and not state.is_due_to_average:
            state.is_due_to_average = True
            steering.after_this_backward(partial(_average, wrapper, state))


def _average(wrapper: Any, state: _State) -> None:
    state.is_due_to_average = False
    with unwatched():
        average_gradients(wrapper.module.parameters(), wrapper.process_group)


def make_gpu_repeatable() -> None:
    """TF32, and kernels that add in a varying order, would only widen the tolerance."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    torch.use_deterministic_algorithms(True, warn_only=True)


@steering.never_compiled
def _note_flat_input(noted: Wrapper, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    noted.has_flat_batch_norm |= bool(inputs) and inputs[0].shape[2:].numel() == 1


def _checksum(tensors: Iterable[Tensor]) -> float:
    """Of a few thousand evenly spaced values of each."""
    values = (stored_values(tensor).reshape(-1) for tensor in tensors if not tensor.is_nested)
    samples = {str(at): each[:: 1 + len(each) // 4096] for at, each in enumerate(values)}
    rows = Sketches.of(samples, WEIGHT_WIDTH).rows.nan_to_num(0, 0, 0)
    return float(rows.abs().cumsum(1).sum())


def _users_frames() -> list[FrameType]:
    """Outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return [frame for frame in reversed(frames) if owner_of(frame.f_code.co_filename) == "user"]


def _stack(frames: list[FrameType]) -> tuple[StackFrame, ...]:
    return tuple(
        StackFrame(os.path.abspath(frame.f_code.co_filename), frame.f_lineno, frame.f_code.co_name)
        for frame in frames
    )


def _holds(wrapper: Any, value: Any) -> bool:
    is_built = issubclass(type(value), nn.Module) and bool(steering.children(value))
    return is_built and uncompiled(value) is wrapper


def _names_of(frame: FrameType, is_wanted: Callable[[Any], bool]) -> list[str]:
    local = frame.f_locals
    own = {f"self.{name}": value for name, value in _attributes(local.get("self")).items()}
    names = {**local, **own, **{name: value for name, value in frame.f_globals.items() if name not in local}}
    return [name for name, value in names.items() if is_wanted(value)]


def _attributes(value: Any) -> dict[str, Any]:
    """Without running any code of the value's: a lazy module would import itself."""
    if issubclass(type(value), nn.Module):
        return steering.children(value)
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
