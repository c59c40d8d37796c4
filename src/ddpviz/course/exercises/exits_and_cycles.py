"""Lessons 10 and 11."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from ddpviz.api.run import run_unchecked
from ddpviz.comparison.sketches import distance
from ddpviz.comparison.verdict import TOLERANCE
from ddpviz.course.cases.early_exit import EarlyExitNet
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.repeated_calls import require_function
from ddpviz.course.exercises.steps import Task, judge, run_answer
from ddpviz.internals.buffer_broadcast import broadcast_flag

EXIT_WEIGHTS = (0.15, 0.15, 0.6)
WRAPPERS = ("encoder", "to_ct", "to_mr", "judge_mr", "regress_ct")


class OneExitAtATime(EarlyExitNet):
    """The case's network as the report had it, and without dropout, so that gradients can be compared."""

    def __init__(self) -> None:
        super().__init__()
        for layer in self.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0

    def forward(self, images: Tensor, exit: int) -> Any:  # type: ignore[override]
        if exit not in (1, 2, 3):
            raise ValueError(f"exit must be 1, 2 or 3, not {exit!r}.")
        return super().forward(images, exit)


class OneCall(nn.Module):
    def __init__(self, net: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.net, self.function = net, function

    def forward(self, *inputs: Any) -> Any:
        return self.function(self.net, *inputs)


def _chosen_exits(net: nn.Module, images: Tensor, exits: Collection[int] = (1, 2, 3)) -> list[Tensor]:
    return [net(images, exit) for exit in exits]


def _weighted_loss(scores: list[Tensor], labels: Tensor) -> Tensor:
    terms = [
        weight * F.cross_entropy(each, labels) for weight, each in zip(EXIT_WEIGHTS, scores, strict=True)
    ]
    return torch.stack(terms).sum()


_EXITS = Task(
    OneExitAtATime,
    lambda rank: [torch.randn(4, 3, 16, 16) * (1 + rank), torch.randint(10, (4,))],
    lambda net, images, labels: _weighted_loss(_chosen_exits(net, images), labels),
)


@exercise("share-the-trunk")
def share_the_trunk(all_exits: Callable[..., Any]) -> str:
    require_function(all_exits)
    net, (images, _) = _EXITS.prepare(0)
    right = _chosen_exits(net, images)
    calls: Counter[str] = Counter()
    for name in ("stem", "stages.0", "stages.1", "stages.2"):
        net.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.update([name]))
    scores = all_exits(net, images)
    if not isinstance(scores, list | tuple) or [type(each) for each in scores] != [Tensor] * 3:
        raise NotYet("Return a list of three tensors: the scores at exit 1, at exit 2 and at the end.")
    for exit, (given, wanted) in enumerate(zip(scores, right, strict=True), 1):
        if distance(given.detach(), wanted.detach()) > TOLERANCE:
            raise NotYet(f"Your scores for exit {exit} are not those of `net(images, exit={exit})`.")
    if repeats := [f"`{name}` {times} times" for name, times in calls.items() if times > 1]:
        raise NotYet(f"The scores are right, but you compute {', '.join(repeats)}. Once is enough.")

    def step(net: nn.Module, images: Tensor, labels: Tensor) -> None:
        model = DistributedDataParallel(OneCall(net, all_exits))  # must outlive the backward
        _weighted_loss(model(images), labels).backward()

    judge(step, _EXITS)
    return "Each stage runs once, and under DDP both ranks get the gradient of the three separate calls."


def _warm_up(rank: int, arguments: dict[str, Any]) -> Tensor:
    net, (images, labels) = _EXITS.prepare(rank)
    model = DistributedDataParallel(OneCall(net, _chosen_exits), **arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for exits in ([1, 3], [1, 2, 3]):
        optimizer.zero_grad()
        torch.stack([F.cross_entropy(scores, labels) for scores in model(images, exits)]).sum().backward()
        optimizer.step()
    return parameters_to_vector(net.parameters()).detach()


@exercise("add-an-exit-late")
def add_an_exit_late(arguments: dict[str, Any]) -> str:
    if not isinstance(arguments, dict):
        raise NotYet('Answer with a dict of arguments for DDP, such as `{"static_graph": True}`.')
    try:
        weights: list[Any] = run_answer(_warm_up, arguments).results
    except NotYet as reason:
        promise = (
            " `static_graph=True` promises that this never happens." if arguments.get("static_graph") else ""
        )
        raise NotYet(f"{reason}{promise}") from None
    if distance(weights[1], weights[0]) > TOLERANCE:
        raise NotYet("It runs, but the ranks end with different weights.")
    return "With one forward for each backward, that forward's view of what is unused is the whole truth."


def _stand_in(name: str) -> nn.Module:
    """A tiny net with buffers where the case's has them. Its class carries the name into a finding."""
    norm = [] if name.startswith("regress") else [nn.BatchNorm1d(4)]
    return type(name, (nn.Sequential,), {})(nn.Linear(4, 4), *norm, nn.Tanh())


def _with_sync_off(rank: int, step: Callable[..., Any], names: Collection[str]) -> None:
    torch.manual_seed(rank)
    off: dict[str, Any] = {broadcast_flag(): False}
    models = [DistributedDataParallel(_stand_in(name), **(off if name in names else {})) for name in WRAPPERS]
    step(*models, *torch.randn(2, 8, 4))


@exercise("choose-the-wrappers")
def choose_the_wrappers(names: Collection[str], step: Callable[..., Any]) -> str:
    require_function(step)
    if not isinstance(names, list | tuple | set) or any(name not in WRAPPERS for name in names):
        raise NotYet(f"Answer with a list of names in quotes, chosen from {', '.join(WRAPPERS)}.")
    run_answer(_with_sync_off, step, names)
    for name in dict.fromkeys(names):
        others = set(names) - {name}
        fewer = run_unchecked(_with_sync_off, step, others, buffer_sync="bump", device="cpu", record=False)
        if fewer.outcome == "ok":
            raise NotYet(
                f"It runs, but `{name}` could keep its broadcast: the step runs that way too. Has that model any "
                "buffers? Does a backward pass through a forward of it that another call has followed?"
            )
    return "The step runs, and it fails again if any one of those wrappers gets its broadcast back."


def _audit(rank: int, never_trained: Callable[..., Any], forgotten: list[list[str]]) -> list[Any]:
    answers = []
    for left_out in forgotten:
        torch.manual_seed(rank)
        nets = {name: _stand_in(name) for name in WRAPPERS}
        next(nets["to_mr"].parameters()).requires_grad_(False)  # partly frozen, and still trained
        models = {name: DistributedDataParallel(net) for name, net in nets.items()}
        stepped = nn.ModuleList(model for name, model in models.items() if name not in left_out)
        optimizer = torch.optim.SGD(stepped.parameters(), lr=0.1)
        answers.append(
            never_trained(models, partial(_train_step, nn.Sequential(*models.values()), optimizer))
        )
    return answers


def _train_step(chain: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    chain.zero_grad()
    F.mse_loss(chain(torch.randn(8, 4)), torch.randn(8, 4)).backward()
    optimizer.step()


@exercise("find-the-untrained")
def find_the_untrained(never_trained: Callable[..., Any]) -> str:
    require_function(never_trained)
    forgotten = [["encoder"], [], ["to_ct", "regress_ct"]]
    answers: Any = run_answer(_audit, never_trained, forgotten, record=False).results[0]
    for left_out, answer in zip(forgotten, answers, strict=True):
        if not isinstance(answer, list | tuple | set) or any(name not in WRAPPERS for name in answer):
            raise NotYet("Return a list of names: keys of `models`.")
        if missed := [name for name in left_out if name not in answer]:
            raise NotYet(
                f"No optimizer stepped `{missed[0]}`, and you did not name it. Such a model still gets "
                "gradients, and its buffers still change. Only its parameters stand still."
            )
        if accused := [name for name in answer if name not in left_out]:
            raise NotYet(
                f"You named `{accused[0]}`, which was trained. An optimizer writes in place, so keep copies "
                "from before the step. A model counts as trained if any one of its parameters moves."
            )
    return (
        f"It was right about all {len(forgotten)} loops. Run it once on any new loop with several optimizers."
    )
