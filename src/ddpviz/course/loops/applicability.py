"""Finds out, by trying, which fixes a learner's step rules out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ddpviz.comparison.blame import Refused, users_code
from ddpviz.comparison.layers import BATCH_NORMS, OF_BATCH_NORM
from ddpviz.comparison.nested_tensors import flat, leaves, map_tensors, outline, tensors
from ddpviz.course.loops.dry_run import DryRun, Loss, joined, split

# The first two keep probabilities in range; the last two cross any margin or hinge.
_DISTURBANCES: list[Callable[[Tensor], Tensor]] = [
    lambda x: x.flatten().roll(1).view_as(x),
    lambda x: x * torch.linspace(0.1, 0.9, x.numel(), device=x.device).view_as(x),
    lambda x: -100 * x - 100,
    lambda x: 100 * x + 100,
]


@dataclass
class Applicability:
    """Of one step on one rank."""

    calls: int
    last_call: int
    needs_wrapper: bool
    obstacles: dict[str, str]  # fix -> why it is impossible
    layout: tuple[int, bool] | None = None  # the dimension to concatenate, and whether to share


def find_applicability(model: Any, loss: Loss, batch: Any) -> Applicability:
    obstacles: dict[str, str] = {}
    norms = [layer for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
    if not norms:
        obstacles |= dict.fromkeys(OF_BATCH_NORM, "The model has no BatchNorm.")
    if not list(model.buffers()):
        obstacles["clone-buffers"] = "The model has no buffers."

    def look(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.shape[2:].numel() == 1:
            obstacles["instance-norm"] = (
                f"A BatchNorm gets inputs of shape {list(output.shape)}: one value for each example and "
                "channel, which leaves InstanceNorm nothing to normalise."
            )

    hooks = [layer.register_forward_hook(look) for layer in norms]
    dry_run = DryRun(model, loss, batch)
    for hook in hooks:
        hook.remove()

    found = Applicability(len(dry_run.calls), dry_run.last_call, dry_run.needs_wrapper, obstacles)
    if found.calls > 1:
        obstacles |= _dependences(dry_run)
        if reason := obstacles.get("concatenate") or _mismatch(dry_run):
            obstacles["concatenate"] = reason
        elif (layout := _layout(dry_run)) is None:
            obstacles["concatenate"] = "The net does not accept its calls' inputs joined into one batch."
        else:
            found.layout = layout
    return found


class _Probe:
    """A replay on made-up outputs: what each call was given, and what the loss wants of each."""

    def __init__(self, dry_run: DryRun, disturbed: int = 0, disturb: Any = None) -> None:
        self.inputs: list[list[Any]] = []
        self.outputs: list[list[Tensor]] = []
        self.chained: tuple[int, int] | None = None  # a call, and an earlier one whose graph it extends
        self.differentiated = 0  # a call whose gradient the loss itself takes
        self._dry_run, self._disturbed, self._disturb = dry_run, disturbed, disturb
        with users_code():
            value = dry_run.replay(self._answer)
            differentiated = self.differentiated
            self.gradients = [_gradient(value, outputs) for outputs in self.outputs]
        if len(self.inputs) < len(dry_run.calls):
            raise Refused("how often it calls the net depends on the net's outputs")
        self.differentiated = differentiated

    def _answer(self, call: int, /, *args: Any, **kwargs: Any) -> Any:
        self.inputs.append(leaves(map_tensors(lambda x: x.detach().clone(), (args, kwargs))))
        live = [tensor.sum() for tensor in tensors((args, kwargs)) if tensor.requires_grad]
        for earlier, outputs in enumerate(self.outputs, 1):
            if live and outputs and not self.chained:
                reached = torch.autograd.grad(live, outputs, allow_unused=True, retain_graph=True)
                self.chained = (call, earlier) if any(each is not None for each in reached) else None
        self.outputs.append([])

        def stand_in(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.flatten().roll(1).view_as(tensor) if call == self._disturbed else tensor
            leaf = (self._disturb(tensor) if call == self._disturbed else tensor).detach()
            if not self._dry_run.calls[call - 1].with_grad:
                return leaf
            self.outputs[-1].append(leaf.requires_grad_())
            output = leaf + 0 * sum(live)
            if live:
                output.register_hook(lambda gradient: setattr(self, "differentiated", call))
            return output

        return map_tensors(stand_in, map_tensors(torch.clone, self._dry_run.calls[call - 1].output))


def _gradient(value: Tensor, outputs: list[Tensor]) -> Tensor:
    if not outputs or not value.requires_grad:
        return flat(torch.zeros_like(output) for output in outputs)
    return flat(torch.autograd.grad(value, outputs, retain_graph=True, materialize_grads=True))


def _dependences(dry_run: DryRun) -> dict[str, str]:
    """Changes each call's output in turn, to see what else then changes."""
    try:
        plain = _Probe(dry_run)
    except Refused as error:
        reason = f"The loss needs each call's own graph, not just its output: {error}"
        return {"concatenate": reason, "backward-each": reason}
    if plain.chained:
        fed = "Call {} takes the output of call {}".format(*plain.chained)
        return {
            "concatenate": f"{fed}, so the two cannot be one.",
            "backward-each": f"{fed}, whose graph must therefore outlive it.",
        }
    obstacles: dict[str, str] = {}
    if plain.differentiated:
        obstacles["concatenate"] = (
            f"The loss differentiates call {plain.differentiated} with respect to an input that it makes "
            "itself, so that call cannot be made ahead with the others."
        )
    for call, disturb in product(range(1, len(dry_run.calls) + 1), _DISTURBANCES):
        with suppress(Refused):  # the loss may refuse values so far out of range
            probe = _Probe(dry_run, call, disturb)
            for other, (old, new) in enumerate(zip(plain.inputs, probe.inputs, strict=False), 1):
                if not all(map(_same, old, new)):
                    reason = f"The input of call {other} is made from the output of call {call}."
                    obstacles.setdefault("concatenate", reason)
            for other in range(1, call):
                if not _close(plain.gradients[other - 1], probe.gradients[other - 1]):
                    reason = (
                        f"The loss does not split: the gradient for call {other} depends on the output of "
                        f"call {call}, which comes later."
                    )
                    obstacles.setdefault("backward-each", reason)
    return obstacles


def _mismatch(dry_run: DryRun) -> str | None:
    first, *others = dry_run.calls
    for number, call in enumerate(others, 2):
        if call.after.modes != first.after.modes:
            return f"Calls 1 and {number} differ in train or eval mode, and one call has one mode."
        if outline(call.inputs) != outline(first.inputs):
            return f"Calls 1 and {number} take different sets of arguments."
        for ours, theirs in zip(leaves(first.inputs), leaves(call.inputs), strict=True):
            if isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.ndim == theirs.ndim > 0:
                unequal = [dim for dim in range(ours.ndim) if ours.shape[dim] != theirs.shape[dim]]
                if unequal not in ([], [0], [1]):
                    shapes = f"{list(ours.shape)} and {list(theirs.shape)}"
                    return f"Calls 1 and {number} take tensors of shapes {shapes}, which cannot be joined."
            elif not _same(ours, theirs):
                return f"Calls 1 and {number} differ in an argument: {ours!r:.40} and {theirs!r:.40}."
    return None


def _layout(dry_run: DryRun) -> tuple[int, bool] | None:
    """The way of joining that, in eval mode, gives what separate calls give; else along dim 0."""

    def evaluate(inputs: Any) -> Any:
        return dry_run.model.module.eval()(*inputs[0], **inputs[1])

    running = []
    with torch.no_grad():
        for dim, share in product((0, 1), (False, True)):
            with suppress(Refused), users_code():
                inputs = joined(dry_run, partial(_concatenated, dim=dim), share)
                split(dry_run, dry_run.model.module(*inputs[0], **inputs[1]))
                running += [(dim, share)] if dim == 0 else []
                apart = [evaluate(call.inputs) for call in dry_run.calls]
                if _close(flat(tensors(apart)), flat(tensors(split(dry_run, evaluate(inputs))))):
                    running = [(dim, share)]
                    break
    dry_run.start.restore()
    return running[0] if running else None


def _concatenated(parts: list[Tensor], dim: int) -> Tensor:
    if dim >= parts[0].ndim:
        raise Refused("an input has no such dimension")
    return torch.cat(parts, dim)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return type(one) is type(other) and one.shape == other.shape and _close(flat([one]), flat([other]))
    return one is other or (one == other) is True


def _close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-9, atol=1e-12, equal_nan=True)
