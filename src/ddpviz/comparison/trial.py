"""Inside a rank: notes what each step of each optimizer is given, and what it does. Every verdict starts here."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddpviz.comparison.sketches import GRADIENT_WIDTH, WEIGHT_WIDTH, Sketches, without_infinities
from ddpviz.internals.steering import never_compiled
from ddpviz.internals.tensors import unwatched
from ddpviz.record.step_limit import was_skipped

MAX_BYTES = 8 * 10**9  # of one rank's gradients in one trial
# They say how an optimizer computes its step, and not what the step is.
_NO_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


@dataclass
class Update:
    """One step of one optimizer, on one rank. What is None was not measured."""

    gradients: Sketches
    epsilon: float  # of the coarsest floating-point type among the gradients
    kind: str | None = None  # the optimizer's class
    settings: list[dict[str, Any]] | None = None  # for each parameter, those of its group
    weights: Sketches | None = None  # before the step
    moves: Sketches | None = None  # by how much the step changed them
    buffers: Sketches | None = None  # of the models that it trains
    is_of_a_model: bool = True  # False for an optimizer of inputs, such as an attack's


# The optimizer, in the order of their first steps, and which of its steps. Both count from 0.
Key = tuple[int, int]
Updates = dict[Key, Update]
Gradient = list[Tensor | None]


class TooLarge(BaseException):
    """There is no room for the gradients. `except Exception` in the program lets it through."""


@dataclass
class Store:
    """Keeps whole gradients, for a later trial to follow."""

    folder: str
    steps: int  # that each optimizer is going to take
    in_memory: int = 0  # up to so many bytes are not written to the folder
    _kept: dict[tuple[int, Key], Gradient] = field(default_factory=dict)
    _expected_bytes: int = 0

    def write(self, rank: int, key: Key, gradient: Gradient) -> None:
        size = sum(each.numel() * each.element_size() for each in gradient if each is not None)
        self._expected_bytes += size * self.steps if key[1] == 0 else 0
        if self._expected_bytes > MAX_BYTES:
            raise TooLarge(f"One rank's gradients would take more than {MAX_BYTES // 10**9} GB, the limit.")
        if 0 < self._expected_bytes <= self.in_memory:
            self._kept[rank, key] = [None if each is None else each.detach().clone() for each in gradient]
            return
        os.makedirs(self.folder, exist_ok=True)
        if shutil.disk_usage(self.folder).free < 8 * size:  # the other ranks write theirs now too
            raise TooLarge(f"There is too little room for the gradients in {self.folder}. TMPDIR moves them.")
        with open(self._file(rank, key), "wb") as file:
            torch.save([None if each is None else each.detach() for each in gradient], file)

    def read(self, rank: int, key: Key) -> Gradient:
        return self._kept.get((rank, key)) or torch.load(
            self._file(rank, key), "cpu", weights_only=True, mmap=True
        )

    def clear(self) -> None:
        self._kept.clear()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _file(self, rank: int, key: Key) -> str:
        return os.path.join(self.folder, f"{rank}-{key[0]}-{key[1]}.pt")


class Trial(NamedTuple):
    """The training of all ranks."""

    ranks: list[Updates]
    store: Store | None = None


def floor(epsilon: float) -> float:
    """The relative difference that adding in another order can make: in float64, float32 and 16 bits."""
    return 1e-9 if epsilon < 1e-10 else 1e-4 if epsilon < 1e-5 else 4 * epsilon


class UpdateRecorder:
    """`models` gives each model by what its parameters' names begin with.

    A step whose gradient is near that of `follows` is taken with the gradient of `follows`, once it has been
    noted. So rounding cannot build up, and each step is measured from the same weights.
    """

    def __init__(
        self,
        models: Callable[[], Mapping[str, nn.Module]],
        follows: Trial | None = None,
        store: Store | None = None,
        unseen: Callable[[], AbstractContextManager[Any]] = unwatched,  # entered round all that it computes
    ) -> None:
        self.updates: Updates = {}
        self._models, self._follows, self._store, self._unseen = models, follows, store, unseen
        self._places: dict[Optimizer, int] = {}
        self._names: dict[Tensor, str] = {}
        self._was_asked_to_step = False
        self._depth = 0  # ZeRO's and SAM's steps call another optimizer's
        self._current: tuple[Update, dict[str, Tensor]] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(never_compiled(self._before_step)),
            register_optimizer_step_post_hook(never_compiled(self._after_step)),
        ):
            yield

    def note_gradients_left(self) -> None:
        """A short reproduction often ends at its backward, with no optimizer."""
        named = {
            prefix + name: parameter
            for prefix, model in self._models().items()
            for name, parameter in model.named_parameters()
        }
        if not self._was_asked_to_step and any(parameter.grad is not None for parameter in named.values()):
            with self._unseen(), torch.no_grad():
                self._keep((0, 0), update_of(named), named, 1.0)

    def has_stepped(self, parameters: Iterable[Tensor]) -> bool:
        return any(parameter in self._names for parameter in parameters)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        self._was_asked_to_step = True
        if self._depth > 1:
            return None
        closure: Callable[[], Any] | None = kwargs.get("closure", next(iter(args[1:]), None))
        if not callable(closure):
            self._note(optimizer)
            return None

        def closure_and_note() -> Any:  # with Lightning or L-BFGS, backward runs only now
            loss = closure()
            if self._current is None:
                self._note(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_and_note}
        return (args[0], closure_and_note, *args[2:]), kwargs

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth or not self._current:
            return
        (update, named), self._current = self._current, None
        assert update.weights
        with self._unseen():
            after, before = Sketches.of(named, WEIGHT_WIDTH), update.weights.rows
            update.moves = after.with_rows((after.rows - before).where(before.isfinite(), 0))
            update.weights = after.with_rows(before.nan_to_num(0, 0, 0))

    def _note(self, optimizer: Optimizer) -> None:
        with self._unseen(), torch.no_grad():
            # GradScaler leaves a fused optimizer to unscale the gradients, and to skip a step that overflowed.
            if was_skipped(optimizer):
                return
            scale = float(getattr(optimizer, "grad_scale", None) or 1)
            settings = {
                parameter: own
                for group, own in ((group, _settings(group)) for group in optimizer.param_groups)
                for parameter in group["params"]
                if parameter.requires_grad or parameter.grad is not None
            }
            place = self._place(optimizer, list(settings))
            trained = {prefix: model for prefix, model in self._models().items() if _holds(model, settings)}
            named = self._named(settings, trained, place)
            buffers = {
                prefix + name: buffer
                for prefix, model in trained.items()
                for name, buffer in model.named_buffers()
            }
            update = update_of(named, scale)
            update.kind, update.settings = type(optimizer).__name__, list(settings.values())
            update.weights = Sketches.of(named, WEIGHT_WIDTH)
            update.is_of_a_model = bool(trained) or any(isinstance(each, nn.Parameter) for each in settings)
            update.buffers = sketch_buffers(buffers)
            self._keep((place, sum(key[0] == place for key in self.updates)), update, named, scale)
            self._current = update, named

    def _keep(self, key: Key, update: Update, named: Mapping[str, Tensor], scale: float) -> None:
        self.updates[key] = update
        parameters = list(named.values())
        if self._follows and self._follows.store and (followed := self._followed().get(key)):
            gap = update.gradients.distance_from(followed.gradients)
            if 0 < gap <= min(100 * floor(followed.epsilon), 0.1):
                positions = update.gradients.counterparts(followed.gradients)
                for at, value in zip(positions, self._follows.store.read(_rank(), key), strict=True):
                    own = None if at is None else parameters[at].grad
                    if own is not None and value is not None and not own.is_sparse:
                        own.copy_(value.to_dense()).mul_(scale)
        if self._store:
            gradient = [parameter.grad for parameter in parameters]
            self._store.write(
                _rank(), key, [each if each is None or scale == 1 else each / scale for each in gradient]
            )

    def _followed(self) -> Updates:
        return self._follows.ranks[_rank()] if self._follows and _rank() < len(self._follows.ranks) else {}

    def _place(self, optimizer: Optimizer, parameters: list[Tensor]) -> int:
        """That of the followed optimizer with the same parameters, as an edit may step them in another order."""
        if optimizer not in self._places:
            taken, shapes = set(self._places.values()), [tuple(each.shape) for each in parameters]
            free = {
                key[0]: each.gradients.shapes for key, each in self._followed().items() if key[0] not in taken
            }
            alike = [place for place, theirs in free.items() if theirs == shapes]
            # An edit may also have added or frozen a few.
            similar = [
                place
                for place, theirs in free.items()
                if 2 * len({*theirs} & {*shapes}) > len({*theirs, *shapes})
            ]
            self._places[optimizer] = [*alike, *similar, max([-1, *taken, *free]) + 1][0]
        return self._places[optimizer]

    def _named(
        self, parameters: Iterable[Tensor], models: Mapping[str, nn.Module], place: int
    ) -> dict[str, Tensor]:
        if any(parameter not in self._names for parameter in parameters):
            known: dict[Tensor, str] = {
                parameter: prefix + name
                for prefix, model in reversed([*models.items()])
                for name, parameter in model.named_parameters()
            }
            for number, parameter in enumerate(parameters, 1):
                name = known.get(parameter, f"parameter {number} of optimizer {place + 1}")
                self._names.setdefault(parameter, name)
        return {self._names[parameter]: parameter for parameter in parameters}


def update_of(parameters: Mapping[str, Tensor], scale: float = 1.0) -> Update:
    """With their gradients alone."""
    gradients = {
        name: tuple(each.shape) if each.grad is None else each.grad for name, each in parameters.items()
    }
    sketches = Sketches.of(gradients, GRADIENT_WIDTH)
    sketches.rows.div_(scale)
    kinds = {parameter.dtype for parameter in parameters.values()}
    return Update(sketches, max((torch.finfo(kind).eps for kind in kinds), default=0.0))


def sketch_buffers(buffers: Mapping[str, Tensor]) -> Sketches:
    return Sketches.of(dict(zip(buffers, without_infinities([*buffers.values()]), strict=True)), WEIGHT_WIDTH)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _holds(model: nn.Module, parameters: Mapping[Tensor, object]) -> bool:
    return any(parameter in parameters for parameter in model.parameters())


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        if isinstance(value, bool | str):
            return value
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            return None

    return {name: plain(value) for name, value in group.items() if name not in _NO_SETTINGS}
