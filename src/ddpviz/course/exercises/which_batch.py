"""Lesson 16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ddpviz.comparison.sketches import distance
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.steps import run_answer
from ddpviz.course.exercises.tiny_ddp import RANKS

ROUNDING = 1e-6  # an honest answer may count rows in single precision


def _mean_of_uneven_rows(rank: int, mean: Callable[[Tensor], Any]) -> tuple[Tensor, Any]:
    torch.manual_seed(rank)
    rows = torch.randn(2 + 3 * rank, 4, dtype=torch.float64) + rank
    return rows.clone(), mean(rows)


@exercise("mean-over-all-ranks")
def mean_over_all_ranks(mean: Callable[[Tensor], Any]) -> str:
    rows, answers = zip(*run_answer(_mean_of_uneven_rows, mean, world_size=RANKS).results, strict=True)
    if not all(isinstance(answer, Tensor) and answer.shape == (4,) for answer in answers):
        raise NotYet("Return a tensor with one mean for each column, on every rank.")
    if any(distance(answer, answers[0]) > ROUNDING for answer in answers):
        raise NotYet("Each rank returns another mean. They have to exchange something.")
    if distance(answers[0], torch.stack([each.mean(0) for each in rows]).mean(0)) <= ROUNDING:
        counts = ", ".join(str(len(each)) for each in rows)
        raise NotYet(
            f"That is the mean of the ranks' means. They have {counts} rows, and each row counts once."
        )
    if distance(answers[0], torch.cat(rows).mean(0)) > ROUNDING:
        raise NotYet(
            "The ranks agree, but not on the mean. Divide the sum of all rows by the number of all rows."
        )
    return f"All {RANKS} ranks got the mean that one device would compute."


def _state_around(
    rank: int, share: Callable[[nn.Module], Any]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))).double()
    torch.manual_seed(rank)
    net((torch.randn(8, 4, dtype=torch.float64) + rank) * (1 + rank))
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    share(net)
    return before, dict(net.state_dict())


@exercise("share-the-statistics")
def share_the_statistics(share: Callable[[nn.Module], Any]) -> str:
    befores, afters = zip(*run_answer(_state_around, share, world_size=RANKS).results, strict=True)
    for name, on_rank_0 in befores[0].items():
        mean = torch.stack([before[name].double() for before in befores]).mean(0)
        if all(distance(after[name].double(), mean) <= ROUNDING for after in afters):
            continue
        if not name.endswith(("running_mean", "running_var")):
            raise NotYet(f"`{name}` has changed. Leave it as it was.")
        if all(torch.equal(after[name], on_rank_0) for after in afters):
            raise NotYet(f"Every rank now has rank 0's `{name}`. The other ranks' data still does not count.")
        raise NotYet(f"`{name}` is not the mean over the {RANKS} ranks.")
    return "Every rank has the same statistics, and each rank's data counts in them."
