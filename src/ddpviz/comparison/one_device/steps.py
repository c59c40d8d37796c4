"""Inside a trial: tapes what each stage of a step computes, and keeps one device on the ranks' weights."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpviz.comparison.apply import HALVES
from ddpviz.comparison.layers import BATCH_NORMS
from ddpviz.comparison.nested_tensors import tensors
from ddpviz.comparison.one_device.joining import Glimpse
from ddpviz.comparison.one_device.tape import Replay, Tape, users_stack
from ddpviz.comparison.sketches import GRADIENT_WIDTH, Sketches
from ddpviz.comparison.trial import Key
from ddpviz.comparison.wrappers import make_gpu_repeatable
from ddpviz.internals.modes import uncompiled
from ddpviz.internals.patching import patched
from ddpviz.internals.tensors import is_readable, tensors_in, unwatched
from ddpviz.launch.rank.observer import Observer
from ddpviz.record.step_limit import StepLimit, parameters_of

MORE_BACKWARDS = "one device accumulates the batches of all ranks"
_MOST_TENSORS = 8  # of one call's inputs, and of its outputs


class Layer(NamedTuple):
    """A module's name in both runs, which may wrap it differently."""

    kind: str
    number: int  # among those of its kind, in the order of their first calls
    has_parameters: bool


class Steps:
    """With `rounds_anew`, the last bit of each layer's output is changed, to show what rounding can do."""

    def __init__(self, tape: Tape, replay: Replay | None, rounds_anew: bool) -> None:
        self._tape, self._replay, self._rounds_anew = tape, replay, rounds_anew
        self._layers: weakref.WeakKeyDictionary[nn.Module, Layer] = weakref.WeakKeyDictionary()
        self._kinds: Counter[str] = Counter()
        self._own: dict[Tensor, Tensor | None] = {}  # sketches, added up since each parameter's last step
        self._wrapped: list[Tensor] = []
        self._is_in_backward = False
        self._weights = {each.name: each for each in replay.first.of_kind("weight")} if replay else {}

    def install(self, cleanup: ExitStack) -> None:
        enter = cleanup.enter_context
        enter(register_module_forward_pre_hook(self._before_call))
        enter(register_module_forward_hook(self._after_call))
        enter(register_optimizer_step_post_hook(self._after_step))
        enter(patched(torch.autograd, "backward", self._backward))
        enter(patched(Optimizer, "__init__", self._make_optimizer))
        enter(patched(DistributedDataParallel, "__init__", self._wrap))
        enter(patched(DistributedDataParallel, "register_comm_hook", self._register_hook))
        for module in (nn.utils, clip_grad):
            enter(patched(module, "clip_grad_norm_", self._clip))

    def finish(self) -> None:
        """A short reproduction often ends at its backward, with no optimizer."""
        if self._tape.observed.updates and not self._tape.steps:
            with self._unseen():
                self._end_round((0, 0), self._wrapped)

    def after_function(self, source: Any, result: Any) -> None:
        """Notes each function that makes one value of many examples. A loss ends in one."""
        result = result[0] if isinstance(result, tuple) and result else result
        if type(source) is not Tensor or type(result) is not Tensor or self._is_in_backward:
            return
        if source.is_nested or result.is_nested or not source.dim() or not torch.is_grad_enabled():
            return
        has_lost_rows = source.shape[:1] != result.shape[:1] or source.shape[1:] == result.shape
        if has_lost_rows and result.numel() * len(source) <= source.numel():
            is_term = source.requires_grad and not result.dim() and result.is_floating_point()
            if is_term and is_readable(result):
                self._tape.add("term", users_stack()[:1], float(result.detach()))
            elif self._replay and source.is_floating_point():
                self._tape.add("mix")

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        with self._tape.paused(), unwatched(), torch.no_grad():
            yield

    def _layer(self, module: nn.Module) -> Layer | None:
        is_wrapper = isinstance(module, DistributedDataParallel | nn.DataParallel)
        is_wrapper = is_wrapper or uncompiled(module) is not module
        if is_wrapper or self._is_in_backward or not (self._tape.is_live and torch.is_grad_enabled()):
            return None
        if module not in self._layers:
            if torch.cuda.is_initialized():
                make_gpu_repeatable()
            kind = "BatchNorm" if isinstance(module, BATCH_NORMS) else type(module).__name__
            self._kinds[kind] += 1
            self._layers[module] = Layer(kind, self._kinds[kind], any(True for _ in module.parameters()))
        return self._layers[module]

    def _before_call(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        Observer.note_progress()
        if layer := self._layer(module):
            self._tape.add("in", layer, self._glimpses(inputs))

    def _after_call(self, module: nn.Module, inputs: object, output: Any) -> Any:
        if layer := self._layer(module):
            self._tape.add("out", layer, self._glimpses(output))
        is_leaf = next(module.children(), None) is None
        if self._rounds_anew and is_leaf and type(output) is Tensor and output.is_floating_point():
            return output * (1 + torch.finfo(output.dtype).eps)
        return None

    def _glimpses(self, value: Any) -> list[Glimpse]:
        with self._unseen():
            found = [each for each in tensors(value) if each.dim() and is_readable(each)][:_MOST_TENSORS]
            self._tape.observed.uses_16_bits |= any(each.dtype in HALVES for each in found)
            return [Glimpse.of(each) for each in found]

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # a reentrant checkpoint's, or the same call come back through a mode
            return backward(*args, **kwargs)
        with self._unseen():
            roots = list(tensors_in(args[:1] or kwargs.get("tensors")))
            loss = sum(float(root.detach().sum().real) for root in roots)
        self._tape.add("loss", value=loss)
        self._is_in_backward = True
        try:
            backward(*args, **kwargs)
        finally:
            self._is_in_backward = False

    def _make_optimizer(
        self, make: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        make(optimizer, *args, **kwargs)
        self._watch(parameters_of(optimizer))

    def _wrap(self, wrap: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        wrap(wrapper, *args, **kwargs)
        self._wrapped += wrapper.module.parameters()
        self._watch(wrapper.module.parameters())

    def _watch(self, parameters: Iterable[Tensor]) -> None:
        self._tape.is_training = True
        if dist.is_initialized():
            self._tape.observed.rank, self._tape.world_size = dist.get_rank(), dist.get_world_size()
        with self._unseen():
            for parameter in parameters:
                if (
                    parameter not in self._own
                    and parameter.requires_grad
                    and not nn.parameter.is_lazy(parameter)
                ):
                    self._own[parameter] = None
                    parameter.register_hook(partial(self._on_gradient, parameter))

    def _on_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """It has not been added to `.grad` yet, so no other rank has had a part in it."""
        Observer.note_progress()
        if self._is_in_backward and gradient is not None:
            with self._unseen():
                row, before = Sketches.of({"": gradient}, GRADIENT_WIDTH).rows[0], self._own[parameter]
                self._own[parameter] = row if before is None else before + row

    def _register_hook(self, register: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._tape.add("hook")
        register(*args, **kwargs)

    def _clip(self, clip: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        with self._tape.paused():
            norm = clip(*args, **kwargs)
        self._tape.add("clip", value=float(norm))
        return norm

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        updates = self._tape.observed.updates
        if len(updates) == len(self._tape.steps):
            return
        key = next(reversed(updates))
        parameters = [
            each for each in parameters_of(optimizer) if each.requires_grad or each.grad is not None
        ]
        if updates[key].gradients.shapes != [tuple(each.shape) for each in parameters]:
            return  # ZeRO's step calls that of another optimizer, which has a share of the parameters
        with self._unseen():
            # A learning rate that grows with the ranks must not make the next step differ.
            for number, parameter in enumerate(parameters if updates[key].is_of_a_model else ()):
                if not self._replay and not self._tape.observed.rank:
                    self._tape.add("weight", (key, number), parameter.detach().cpu())
                elif (entry := self._weights.get((key, number))) and (
                    new := entry.read()
                ).shape == parameter.shape:
                    parameter.data.copy_(new)
            self._end_round(key, parameters)
        if self._replay and not self._replay.deals and len(self._tape.steps) == 1:
            ours, theirs = (len(tape.of_kind("loss", range(1))) for tape in (self._tape, self._replay.first))
            if ours == theirs * self._replay.first.world_size > 0:
                self._tape.met.add(MORE_BACKWARDS)
                raise StepLimit

    def _end_round(self, key: Key, parameters: list[Tensor]) -> None:
        gradients = self._tape.observed.updates[key].gradients
        rows = [self._own.get(parameter) for parameter in parameters]
        if len(rows) == len(gradients.rows) and any(row is not None for row in rows):
            zeros = torch.zeros_like(gradients.rows[0])
            own = torch.stack([zeros if row is None else row for row in rows])
            self._tape.own_gradients[key] = gradients.with_rows(own)
        self._own.update(dict.fromkeys(self._own.keys() & set(parameters)))
        self._tape.steps.append(key)
