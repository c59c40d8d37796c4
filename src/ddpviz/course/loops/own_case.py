"""The learner's own model, batches and loss, in a loop that the fixes can edit."""

import copy
from collections.abc import Callable, Iterable, Iterator
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.comparison.apply import seed
from ddpviz.comparison.blame import CannotCompare
from ddpviz.comparison.nested_tensors import flat, map_tensors
from ddpviz.comparison.training_loop import Data, Edits, Gather, Impossible, TrainingLoop
from ddpviz.comparison.without_ddp import Alone, Unwrapped
from ddpviz.course.loops.applicability import Applicability, find_applicability
from ddpviz.course.loops.common_edits import common_edits
from ddpviz.course.loops.dry_run import DryRun, Loss, Numbered, joined, split, terms
from ddpviz.course.loops.source_edits import Edit, chain, define, rewrite, substitute
from ddpviz.internals.buffer_broadcast import broadcast_flag
from ddpviz.internals.patching import patched
from ddpviz.trace import BufferSync

if TYPE_CHECKING:
    from ddpviz.api.result import Run

_LOOP = """\
def train(batches, device):
    model = DDP(make_model().to(device))
    optimizer = make_optimizer(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return [model]
"""
_WHOLE_STEP = """
    class WholeStep(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, batch):
            return loss({net}, batch)
"""
_BATCH_SEED = 1_000_000  # not a step's own seed, or noise that the loss draws would repeat the batch
_DRY_RUN = "dry_run = DryRun(model, loss, batch)  # a dry run, to see the calls that loss makes"


def _sgd(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=1e-3)


class Case(TrainingLoop):
    """Your own training step.

    `model()` builds the net, `batch(rank, step)` makes one rank's batch, and `loss(net, batch)` returns
    one number, calling `net` as often as it likes. `optimizer(parameters)` is plain SGD unless given.
    """

    def __init__(
        self,
        model: Callable[[], nn.Module],
        batch: Callable[[int, int], Any],
        loss: Loss,
        optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer] = _sgd,
    ) -> None:
        if isinstance(model, nn.Module):
            raise TypeError(
                f"model must build a new net for each fix. Pass the class, {type(model).__name__}, "
                "or a function such as lambda: copy.deepcopy(net), and not the net itself."
            )
        _require_call("model", model)
        _require_call("batch", batch, "rank", "step")
        _require_call("loss", loss, "net", "batch")
        _require_call("optimizer", optimizer, "parameters")
        self.model, self.batch, self.loss, self.optimizer = model, batch, loss, optimizer
        self.name = "your case"

    def __repr__(self) -> str:
        return f"<Case of {getattr(self.model, '__name__', 'a model')}>"

    @property
    def loop_source(self) -> str:
        return _LOOP

    def run(self, buffer_sync: BufferSync | None = None, *, steps: int = 2, **options: Any) -> "Run":
        """Train the step as it is. The options are those of `ddpviz.run`."""
        return self.start(_LOOP, Data(steps), buffer_sync=buffer_sync, **options).checked()

    def check(self, data: Data) -> None:
        if data.batch_size is not None or data.skew:
            raise ValueError("batch_size and skew are for the five cases. In your own, `batch` sets both.")

    def names(self) -> dict[str, Any]:
        helpers = (Numbered, DryRun, Unwrapped, joined, map_tensors, split, terms)
        return {helper.__name__: helper for helper in helpers} | {
            "torch": torch,
            "nn": nn,
            "DDP": DistributedDataParallel,
            "make_model": self._make_model,
            "make_optimizer": self.optimizer,
            "loss": self._checked_loss,
        }

    def batches(self, data: Data) -> Iterator[Any]:
        for step in range(data.steps):
            batch = self.batch(dist.get_rank(), step)
            if batch is None:
                raise CannotCompare("batch(rank, step) returned None. Is a `return` missing?")
            yield map_tensors(_widened, batch)

    def drawn_once(self, data: Data) -> "Case":
        seed(_BATCH_SEED + dist.get_rank())
        batches = list(self.batches(data))
        return Case(self._same_model(), lambda rank, step: batches[step], self.loss, self.optimizer)

    def _same_model(self) -> Callable[[], nn.Module]:
        """`model` itself if it builds an equal, new net each time: a copy would not rebind a net's closures."""
        nets = []
        for _ in range(2):
            seed(0)
            nets.append(self._make_model())
        first, second = ([*net.parameters(), *net.buffers()] for net in nets)
        places = {tensor.data_ptr() for tensor in first if tensor.numel()}
        is_new = not any(tensor.data_ptr() in places for tensor in second)
        if is_new and torch.equal(flat(first).nan_to_num(), flat(second).nan_to_num()):
            return self.model
        net = nets[0]
        net.zero_grad()
        try:
            copy.deepcopy(net)
        except Exception as error:
            raise CannotCompare(
                "model() does not build an equal, new net each time, and its net cannot be copied "
                f"({error}). Build the whole net inside model(), from torch's own random numbers."
            ) from None
        for parameter in net.parameters():
            if parameter.requires_grad:
                parameter.register_hook(_refuse_gradient)
        return lambda: copy.deepcopy(net)

    def _make_model(self) -> nn.Module:
        net = self.model()
        if not isinstance(net, nn.Module):
            raise CannotCompare(f"model() must return an nn.Module, not {type(net).__name__}.")
        if isinstance(net, DistributedDataParallel):
            raise CannotCompare("model() must return the plain net. Each fix wraps it in DDP in its own way.")
        if not any(parameter.requires_grad for parameter in net.parameters()):
            raise CannotCompare("The model has no parameter that requires a gradient.")
        return net.double() if torch.get_default_dtype() == torch.float64 else net

    def _checked_loss(self, net: Any, batch: Any) -> Tensor:
        roots: list[Any] = []

        def backward(original: Callable[..., None], root: Any, *args: Any, **kwargs: Any) -> None:
            roots.append(root)
            original(root, *args, **kwargs)

        try:
            with patched(torch.autograd, "backward", backward):
                value = self.loss(net, batch)
        except AttributeError as error:
            if not isinstance(net, Alone) or error.obj is not net:
                raise
            raise CannotCompare(
                f"Inside loss, net is the DDP wrapper. Reach the model's own `{error.name}` through net.module."
            ) from None
        # A backward of another value, as an attack makes for its input, is the step's own business.
        if roots and (any(root is value for root in roots) or not getattr(value, "requires_grad", False)):
            raise CannotCompare(
                "loss(net, batch) calls backward(). Take that call out and return the loss: each fix decides "
                "when backward runs."
            )
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise CannotCompare(f"loss(net, batch) must return a tensor holding one number, not {got}.")
        return value

    def edits(self, data: Data, device: torch.device, gather: Gather) -> Edits:
        seed(0)
        model = Unwrapped(self._make_model().to(device))
        ours = [
            find_applicability(model, self._checked_loss, batch)
            for batch in self.seeded_batches(data, device)
        ]
        steps: list[Applicability] = [step for rank in gather(ours) for step in rank]
        if not any(step.calls for step in steps):
            raise CannotCompare("loss(net, batch) never calls net.")
        obstacles = {fix: reason for step in reversed(steps) for fix, reason in step.obstacles.items()}
        if all(step.calls < 2 for step in steps):
            obstacles |= dict.fromkeys(["no-sync-second", "no-grad-second"], "There is no second forward.")
        edits: Edits = {**common_edits(broadcast_flag()), **_call_edits(steps)}
        return edits | {fix: Impossible(reason) for fix, reason in obstacles.items()}


def _refuse_gradient(gradient: Tensor) -> None:
    raise CannotCompare(
        "model() returns a net that already exists, so each fix trains a copy of it, but loss uses the "
        "original too. Inside loss, reach the model only through net and net.module."
    )


def _widened(tensor: Tensor) -> Tensor:
    """A copy, so that a loss that writes to its batch cannot affect the next fix's."""
    wide = tensor.is_floating_point() and torch.get_default_dtype() == torch.float64
    return (
        tensor.detach()
        .to(torch.float64 if wide else tensor.dtype, copy=True)
        .requires_grad_(tensor.requires_grad)
    )


def _require_call(name: str, function: Any, *parameters: str) -> None:
    call = f"{name}({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{name} must be a function, called as {call}, not {type(function).__name__}.")
    try:
        signature(function).bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{name} is called as {call}, which does not fit its parameters: {error}.") from None
    except ValueError:  # a built-in with no signature
        pass


def _step(*lines: str) -> Edit:
    return rewrite("loss(", "loss(", "\n".join(lines))


def _routed(*body: str, first: tuple[str, ...] = ()) -> Edit:
    return _step(
        *first,
        "def net(call, /, *args, **kwargs):",
        *(f"    {line}" for line in body),
        "loss(Numbered(model, net), batch).backward()",
    )


def _call_edits(steps: list[Applicability]) -> Edits:
    """The fixes that change how `loss` calls the net."""
    lasts = {step.last_call for step in steps}
    last, dry_run_line = (str(*lasts), ()) if len(lasts) == 1 else ("dry_run.last_call", (_DRY_RUN,))
    plain, bypass = "return model(*args, **kwargs)", "return model.module(*args, **kwargs)"
    unwrapped = "Unwrapped({})" if any(step.needs_wrapper for step in steps) else "{}"
    dim, share = next((step.layout for step in steps if step.layout), (0, False))
    sharing = ", share=True" if share else ""

    def under(context: str) -> tuple[str, ...]:
        return f"    with {context}:", f"        {plain}", plain

    # Through the wrapper, a later forward under no_grad would broadcast, or inside no_sync stop the averaging.
    has_later = any(step.calls > step.last_call for step in steps)
    later = (f"if call > {last}:  # it records no gradients", f"    {bypass}") if has_later else ()
    return {
        "no-sync": _routed(*later, f"if call < {last}:", *under("model.no_sync()"), first=dry_run_line),
        "no-sync-second": _routed("if call == 2:", *under("model.no_sync()")),
        "no-grad-second": _routed("if call == 2:", *under("torch.no_grad()")),
        "module-after-first": _routed("if call > 1:", f"    {bypass}", plain),
        "module-first": _routed(f"if call < {last}:", f"    {bypass}", plain, first=dry_run_line),
        "clone-output": _routed("return map_tensors(torch.clone, model(*args, **kwargs))"),
        "bypass-wrapper": substitute("loss(model,", f"loss({unwrapped.format('model.module')},"),
        "one-call": chain(
            _step("model(batch).backward()"),
            substitute("make_model()", "WholeStep(make_model())"),
            define(_WHOLE_STEP.format(net=unwrapped.format("self.net"))),
        ),
        "backward-each": _step(
            _DRY_RUN, "for term in terms(dry_run):  # one forward each", "    term.backward()"
        ),
        "concatenate": _step(
            _DRY_RUN,
            f"args, kwargs = joined(dry_run, lambda parts: torch.cat(parts, dim={dim}){sharing})",
            "outputs = split(dry_run, model(*args, **kwargs))",
            "dry_run.replay(lambda call, /, *args, **kwargs: outputs[call - 1]).backward()",
        ),
    }
