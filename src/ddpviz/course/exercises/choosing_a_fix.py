"""Lesson 6."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddpviz.comparison.compare import compare
from ddpviz.comparison.table import why
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.steps import Task, events_of, judge_fix
from ddpviz.course.exercises.two_forwards import small_net, three_batches
from ddpviz.course.loops.own_case import Case
from ddpviz.trace.events import AllReduce, Collective, Sync
from ddpviz.trace.fixes import COMPARED
from ddpviz.trace.phrases import percent


def _semi_supervised_batch(rank: int) -> list[Tensor]:
    labelled, weak, strong = three_batches(rank)
    return [labelled, torch.randint(2, (len(labelled),)), weak, strong]


def _semi_supervised_loss(
    net: nn.Module, labelled: Tensor, labels: Tensor, weak: Tensor, strong: Tensor
) -> Tensor:
    cross_entropy = nn.functional.cross_entropy
    return cross_entropy(net(labelled), labels) + cross_entropy(net(strong), net(weak).argmax(1))


@exercise("fix-and-say-the-cost")
def fix_and_say_the_cost(train_step: Callable[..., Any], cost: str) -> str:
    run = judge_fix(train_step, Task(small_net, _semi_supervised_batch, _semi_supervised_loss), width=2)
    broadcasts = len(events_of(run, Sync))
    all_reduces = len(events_of(run, AllReduce)) + sum(
        each.op == "all_reduce" for each in events_of(run, Collective)
    )
    paid = {letter for letter, is_paid in (("A", not broadcasts), ("B", all_reduces > 1)) if is_paid} or {"C"}
    counts = f"Buffer broadcasts in your step: {broadcasts}. All-reduces: {all_reduces}."
    if (letter := str(cost).strip().upper()) not in ("A", "B", "C"):
        raise NotYet('Your fix is exact. Now set `cost` to "A", "B" or "C".')
    if letter not in paid:
        raise NotYet(f"Your fix is exact, but that is not its cost. {counts}", run)
    return f"Your fix is exact, and you know what it costs. {counts}"


def _contrastive_loss(net: nn.Module, left: Tensor, right: Tensor) -> Tensor:
    return nn.functional.cross_entropy(net(left) @ net(right).T, torch.arange(len(left)))


@exercise("repair-a-repair")
def fix_a_fix(train_step: Callable[..., Any]) -> str:
    task = Task(small_net, lambda rank: three_batches(rank)[:2], _contrastive_loss)
    run = judge_fix(train_step, task, width=2)
    if not events_of(run, Sync):
        raise NotYet(
            "The gradient is exact, but DDP never broadcasts the buffers, so each rank would evaluate with its "
            "own statistics. Leave the broadcast on, and keep it from falling between the two forwards.",
            run,
        )
    return "The ranks average the original step's gradient again, and DDP still broadcasts their buffers."


@exercise("choose-by-measuring")
def choose_by_measuring(case: Case, fix: str) -> str:
    if not isinstance(case, Case):
        raise NotYet("Pass the `ddpviz.Case` first, and then the fix's name.")
    fix = str(fix).strip().lower().replace("_", "-")
    if fix not in COMPARED:
        raise NotYet(f"There is no fix {fix!r}. Choose from: {', '.join(COMPARED)}.")
    table = compare(case, "bump", fixes=[fix], device="cpu")
    row = table[fix]
    if not table.needs_fix:
        raise NotYet("This case has no error to fix. Leave its model and its loss as they were.")
    if not row.runs:
        raise NotYet(f"`{fix}` {'does not apply' if row.reason else 'fails'} here: {why(row)}")
    if row.verdict == "wrong":
        fault = "the gradient is wrong" if row.weights_agree else "the ranks end with different weights"
        raise NotYet(f"`{fix}` raises nothing, but {fault}.")
    if row.verdict != "exact":
        raise NotYet(
            f"`{fix}` changes training: its gradient is {percent(row.distance or 0)} from the original's."
        )
    if not row.buffers_agree:
        raise NotYet(f"`{fix}` is exact, but it leaves each rank with buffers of its own.")
    if (row.eval_distance or 0) > TOLERANCE:
        raise NotYet(f"`{fix}` is exact in training, but it changes what the model gives in eval mode.")
    return f"On two ranks, `{fix}` gave the original's gradient, equal buffers and the same eval output."
