"""Records what DistributedDataParallel does: its construction, its buffer broadcasts and its forwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals import ddp, groups, modes
from ddpviz.internals.buffer_broadcast import broadcast_flag
from ddpviz.internals.patching import patched, replaced
from ddpviz.internals.tensors import storage_of, unwatched
from ddpviz.record import forwards, new_nodes, reducers, saved_tensors, writes
from ddpviz.record.state import ReducerState, RunningModule, State
from ddpviz.record.user_code import calling_libraries, is_users
from ddpviz.trace.events import Buckets, Change, Returned, Sync, Waiting, Where, Wrap
from ddpviz.trace.fixes import NEW_FLAG, OLD_FLAG

_ARGUMENTS = list(signature(DistributedDataParallel).parameters)


class WrapperHooks:
    def __init__(self, state: State) -> None:
        self.state, self.stream = state, state.stream
        # Under torch.compile, a `with` statement in the hooks would get the recorder's own code compiled.
        self._enter, self._leave = modes.untraced(_enter), modes.untraced(_leave)
        self._returned = modes.untraced(self._record_return)

    def install(self, cleanup: ExitStack) -> None:
        methods: dict[str, Callable[..., Any]] = {
            "__init__": self.construct,
            "forward": modes.untraced_around(self.forward),
            ddp.SYNC_BUFFERS: modes.untraced(self.broadcast_buffers),
            ddp.RUN_MODULE: modes.untraced_around(self.run_module),
        }
        for name, around in methods.items():
            cleanup.enter_context(patched(DistributedDataParallel, name, around))
        cleanup.enter_context(patched(dist.Reducer, "prepare_for_backward", modes.untraced(self.arm)))
        cleanup.callback(reducers.remove_hooks, self.state)

    def construct(self, construct: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        state, given = self.state, dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        if not isinstance(module := given.get("module"), nn.Module):
            return construct(wrapper, *args, **kwargs)
        where = self.stream.here()
        with unwatched():
            model = state.names.name_model(module, wrapped=True).model
            tensors = dict([*module.named_parameters(), *module.named_buffers()])
            before = writes.before(state, tensors.values())
            waiting = Waiting("broadcast", "wrap", where, model.label, _shapes(tensors))
        if dist.is_initialized():
            mesh = given.get("device_mesh")
            self.stream.start_collective(waiting, mesh.get_group(0) if mesh else given.get("process_group"))
        with self.stream.waiting_in(waiting):
            construct(wrapper, *args, **kwargs)
            with unwatched():
                reducers.follow(state, wrapper, model, saw_wrap=True)
                written = [old for old in before if old.was_written]  # DDP's flags decide which it copies
                changes = writes.after(state, written, "ddp", "DistributedDataParallel", where)
            model.calls = 0
            _record_wrap(state, wrapper, changes, where, given)

    def forward(self, forward: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._enter(self._calling, wrapper)
        try:
            output = forward(wrapper, *args, **kwargs)
        except BaseException as error:
            self._leave(call, error)
            raise
        self._leave(call, None)
        self._returned(wrapper, output)
        return output

    @contextmanager
    def _calling(self, wrapper: Any) -> Iterator[None]:
        reducer = add_wrapper(self.state, wrapper)
        model, waiting = reducer.model, None
        model.calls += 1
        model.broadcast_due = wrapper.require_forward_param_sync
        if torch.is_grad_enabled() and reducer.has_reduced and ddp.may_rebuild_buckets(wrapper):
            waiting = Waiting("broadcast", "buckets", self.stream.here(), model.label)
            self.stream.start_collective(waiting, wrapper.process_group)
        with self.stream.waiting_in(waiting):
            yield

    def _record_return(self, wrapper: Any, output: Any) -> None:
        if torch.is_grad_enabled() and (reducer := self.state.reducers.get(wrapper)):
            with unwatched():
                unreached = reducers.unreached(reducer, output)
                self.state.uses.end_forward(reaches_everything=not unreached)
            self.stream.add(Returned(reducer.model.label, reducer.model.calls, unreached), self.stream.here())

    def arm(self, prepare: Callable[..., None], torchs_reducer: Any, outputs: list[Tensor]) -> None:
        """DDP tells its reducer to expect gradients at the end of a forward. Lightning does so itself."""
        prepare(torchs_reducer, outputs)
        for wrapper, reducer in self.state.reducers.items():
            if getattr(wrapper, "reducer", None) is torchs_reducer:
                is_searched = wrapper.find_unused_parameters and not wrapper.static_graph
                with unwatched():
                    reducer.unreached = reducers.unreached(reducer, outputs) if is_searched else []
                reducer.armed, reducer.ready = True, set()

    def run_module(self, run: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = self._enter(self._running, wrapper)
        try:
            return run(wrapper, *args, **kwargs)
        finally:
            self._leave(running, None)

    @contextmanager
    def _running(self, wrapper: Any) -> Iterator[None]:
        state, is_training = self.state, torch.is_grad_enabled()
        reducer = state.reducers.get(wrapper) or add_wrapper(state, wrapper)
        self.stream.announce(None)
        if reducer.buckets_are_rebuilt != (are_rebuilt := ddp.has_rebuilt_buckets(wrapper)):
            reducer.buckets_are_rebuilt = are_rebuilt
            with unwatched():
                self.stream.add(Buckets(reducer.model.label, ddp.buckets(wrapper)), self.stream.here())
        state.uses.awaits_backward |= is_training
        forwards.record(state, wrapper.module, reducer.model, "ddp", not wrapper.require_backward_grad_sync)
        running = RunningModule(wrapper.module, reducer.model)
        with forwards.inside(state, running), replaced(state.uses, "in_training_forward", is_training):
            yield

    def broadcast_buffers(self, broadcast: Callable[..., None], wrapper: Any) -> None:
        state, stream, ignored = self.state, self.stream, wrapper.parameters_to_ignore
        model = (state.reducers.get(wrapper) or add_wrapper(state, wrapper)).model
        where, group = stream.here(), wrapper.process_group
        buffers = {name: buffer for name, buffer in wrapper.module.named_buffers() if name not in ignored}
        with unwatched():
            new_nodes.read_custom(state)
            saved_tensors.report_dropped(state)
            before = writes.before(state, buffers.values())
            waiting = Waiting("broadcast", "buffers", where, model.label, _shapes(buffers))
            waiting.evaluates = not (wrapper.module.training and torch.is_grad_enabled())
            size = sum(buffer.numel() * buffer.element_size() for buffer in buffers.values())
        count = groups.collectives_so_far(group) or 0
        with stream.waiting_in(
            stream.waiting if stream.is_joined else stream.start_collective(waiting, group)
        ):
            broadcast(wrapper)
            count = (groups.collectives_so_far(group) or 0) - count
            with unwatched():
                changes = writes.after(state, before, "ddp", "buffer broadcast", where, model.calls)
            stream.add(Sync(model.label, model.calls, changes, count, size, waiting.shapes), where)


def add_wrapper(state: State, wrapper: DistributedDataParallel) -> ReducerState:
    """Start to follow a wrapper whose construction was not recorded, or update what is known about one."""
    is_new = wrapper not in state.reducers
    with unwatched():
        reducer = reducers.follow(state, wrapper, state.names.name_model(wrapper.module, wrapped=True).model)
    if is_new:
        _record_wrap(state, wrapper, [], None, {})
    return reducer


def _record_wrap(
    state: State, wrapper: Any, changes: list[Change], where: Where | None, arguments: dict[str, Any]
) -> None:
    reducer, finds_unused = state.reducers[wrapper], bool(wrapper.find_unused_parameters)
    event = Wrap(
        reducer.model.label, ddp.syncs_buffers(wrapper), finds_unused, bool(wrapper.static_graph), changes
    )
    given = [flag for flag in (NEW_FLAG, OLD_FLAG) if arguments.get(flag) is not None]
    event.sync_flag = given[0] if given and not event.syncs_buffers else broadcast_flag()
    event.group = reducer.group[1]
    event.made_through = calling_libraries() if where else []
    event.library_buffers = [
        f"{path}.{name}".lstrip(".")
        for path, layer in wrapper.module.named_modules()
        for name, _ in layer.named_buffers(recurse=False)
        if not is_users(layer)
    ]
    layers = wrapper.module.named_modules()
    event.sync_batch_norms = [path for path, layer in layers if isinstance(layer, nn.SyncBatchNorm)]
    state.stream.add(event, where)


def _enter(make: Callable[[Any], AbstractContextManager[None]], wrapper: Any) -> AbstractContextManager[None]:
    context = nullcontext() if modes.is_tracing() else make(wrapper)
    context.__enter__()
    return context


def _leave(context: AbstractContextManager[None], error: BaseException | None) -> None:
    context.__exit__(*((type(error), error, error.__traceback__) if error else (None, None, None)))


def _shapes(tensors: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items() if storage_of(tensor) is not None}
