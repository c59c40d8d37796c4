"""Inside a rank: trains one loop for a few steps, and notes what happened without changing its text."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpviz.comparison.apply import seed
from ddpviz.comparison.blame import Refused, users_code
from ddpviz.comparison.nested_tensors import flat, map_tensors, tensors
from ddpviz.comparison.sketches import Sketches
from ddpviz.comparison.training_loop import Data, TrainingLoop, returned_names
from ddpviz.comparison.trial import Store, Trial, UpdateRecorder, Updates, sketch_buffers
from ddpviz.comparison.without_ddp import average_gradients, take_rank_0s, weigh_by_rank
from ddpviz.internals.steering import on_each_collective
from ddpviz.internals.tensors import tensors_in, unwatched
from ddpviz.record.step_limit import parameters_of


@dataclass
class Traffic:
    """What a rank sends."""

    collectives: int = 0
    bytes: int = 0

    def count(self, args: tuple[Any, ...]) -> None:
        # Where a collective has outputs of its own, they come before its inputs.
        sent = [tensors for arg in args if (tensors := list(tensors_in(arg)))]
        self.collectives += 1
        self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in sent[-1]) if sent else 0


@dataclass
class LoopTrial:
    loop: TrainingLoop
    code: str
    data: Data
    device: torch.device
    wrapper: Callable[..., nn.Module]  # anything but DDP has its gradients averaged at each optimizer step
    follows: Trial | None = None
    store: Store | None = None
    weighs_ranks: bool = False
    shares_buffers: bool = False  # without DDP: each step begins with rank 0's buffers
    first_step_only: bool = False
    batch: Any = None  # the only one, in the place of the loop's own

    updates: Updates = field(default_factory=dict, init=False)
    nets: list[nn.Module] = field(default_factory=list, init=False)
    first_inputs: dict[int, Any] = field(default_factory=dict, init=False)  # by place in `nets`
    last_buffers: dict[int, Sketches] = field(default_factory=dict, init=False)  # as the last step finds them
    seconds: list[float] = field(default_factory=list, init=False)
    steps_begun: int = field(default=0, init=False)
    traffic: Traffic = field(default_factory=Traffic, init=False)  # of the last step
    own_gradients: list[float] = field(default_factory=list, init=False)  # without DDP: checksums, unaveraged

    def run(self) -> "LoopTrial":
        self._began, self._is_paused = 0.0, False
        names = self.loop.names()
        dry_run = {"DryRun": self._outside_the_step(names["DryRun"])} if "DryRun" in names else {}
        train = self.loop.load(self.code, DDP=self._wrap, **dry_run)
        recorder = UpdateRecorder(self._models, self.follows, self.store, self._unseen)
        recorder.updates = self.updates
        seed(0)
        with ExitStack() as self._cleanup:
            if self.wrapper is not DistributedDataParallel:
                self._cleanup.enter_context(register_optimizer_step_pre_hook(self._average))
            self._cleanup.enter_context(recorder.installed())
            train(self._batches(), self.device)
        return self

    def evaluate(self, inputs: dict[int, Any]) -> list[Tensor] | None:
        """Each net's output in eval mode; None for nets that cannot be run so."""
        seed(0)
        try:
            with torch.no_grad(), users_code():
                calls = map_tensors(torch.clone, inputs).items()
                return [
                    flat(tensors(self.nets[net].eval()(*args, **kwargs))) for net, (args, kwargs) in calls
                ]
        except Refused:
            return None

    def _models(self) -> dict[str, nn.Module]:
        if len(self.nets) == 1:
            return {"": self.nets[0]}
        return {
            f"{name}.": net
            for name, net in zip(returned_names(self.loop.loop_source), self.nets, strict=False)
        }

    def _wrap(self, module: nn.Module, **flags: Any) -> nn.Module:
        # A class that a fix defines in the loop's text only holds the case's own nets.
        is_holder = type(module).__module__ == f"<{self.loop.name}>"
        self.nets += module.children() if is_holder else [module]
        if self.weighs_ranks:
            weigh_by_rank(module)
        return self.wrapper(module, **flags)

    def _outside_the_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self._paused():
                return function(*args)

        return call

    @contextmanager
    def _paused(self) -> Iterator[None]:
        start, self._is_paused = time.perf_counter(), True
        yield
        self._began += time.perf_counter() - start
        self._is_paused = False

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        with self._paused(), unwatched():
            yield

    def _batches(self) -> Iterator[Any]:
        for net in self.nets:
            self._cleanup.enter_context(net.register_forward_pre_hook(self._before_forward, with_kwargs=True))
        own = self.loop.seeded_batches(self.data, self.device)
        batches = own if self.batch is None else [map_tensors(torch.clone, self.batch)]
        for batch in islice(batches, 1 if self.first_step_only else None):
            self.steps_begun += 1
            is_last = self.steps_begun == self.data.steps
            if is_last and self.wrapper is DistributedDataParallel:
                self._cleanup.enter_context(on_each_collective(self.traffic.count))
            if self.shares_buffers:
                take_rank_0s(buffer for net in self.nets for buffer in net.buffers())
            self._began = self._now()
            yield batch
            if self.steps_begun > 1 and not is_last:
                self.seconds.append(self._now() - self._began)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _before_forward(self, net: nn.Module, args: Any, kwargs: Any) -> None:
        place = self.nets.index(net)
        if place not in self.first_inputs:
            self.first_inputs[place] = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
        if self.steps_begun == self.data.steps and place not in self.last_buffers and not self._is_paused:
            with self._unseen():
                self.last_buffers[place] = sketch_buffers(dict(net.named_buffers()))

    def _average(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = parameters_of(optimizer)
        if self.follows is None:
            self.own_gradients += [
                float(each.grad.abs().sum()) for each in parameters if each.grad is not None
            ]
        average_gradients(parameters)
