"""Lesson 2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.internals.tensors import version
from ddpviz.trace.messages import is_inplace_error
from ddpviz.trace.phrases import percent


@exercise("count-the-bumps")
def count_the_bumps(puzzle: Callable[[], Tensor], answer: int) -> str:
    if not isinstance(answer, int):
        raise NotYet("Answer with a whole number.")
    actual = version(puzzle())
    if answer > actual:
        raise NotYet(
            "That is too many. `.data` has a counter of its own, and so has the result of arithmetic."
        )
    if answer < actual:
        raise NotYet(
            "That is too few. Views and `detach()` share the counter, and a write that changes nothing counts."
        )
    return f"`x._version` is {actual}: one for each write through a tensor that shares its counter."


@exercise("repair-the-report")
def fix_the_report(gated_loss: Callable[..., Any]) -> str:
    x = torch.tensor([-2.0, -0.5, 1.0, 3.0], dtype=torch.float64)
    w = torch.tensor([0.5, 1.0, 1.5, -0.3], dtype=torch.float64, requires_grad=True)
    gate = torch.sigmoid(w * x)
    right_loss = (gate * x).sum()
    (right_gradient,) = torch.autograd.grad(right_loss, w)

    returned = gated_loss(w, x.clone())
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise NotYet("Return two things: the loss, and the gates for the report.")
    loss, report = returned
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        raise NotYet("The loss is no longer connected to `w`, so nothing can be learned from it.")
    try:
        (gradient,) = torch.autograd.grad(loss, w)
    except RuntimeError as error:
        if not is_inplace_error(str(error)):
            raise
        raise NotYet(
            "Backward raises: `sigmoid` saved its output, and you write to it. A view or `detach()` does not "
            "help, as they share its memory and its counter."
        ) from None
    if distance(loss.detach(), right_loss.detach()) > TOLERANCE:
        raise NotYet("The loss has changed. It should use the gates as they are: only the report has zeros.")
    if (error_size := distance(gradient, right_gradient)) > TOLERANCE:
        raise NotYet(
            f"Nothing raises, but the gradient is {percent(error_size)} off. The write still reaches the saved "
            "tensor, and now autograd cannot see it."
        )
    if distance(torch.as_tensor(report).detach(), gate.detach() * (gate >= 0.5)) > TOLERANCE:
        raise NotYet(
            "The gradient is right, but the report is not: gates below 0.5 should be 0, the others unchanged."
        )
    return "The report has its own memory, and backward finds the gates as `sigmoid` left them."
