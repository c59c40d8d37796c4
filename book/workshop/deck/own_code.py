"""The half day's last slides: the errors that come next, and the tools for a program of one's own."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from lessons import Lesson
from parts import Slide, claim, code, inline, numbered, picture, point, table, text, your_turn
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


class Heads(nn.ModuleDict):
    def forward(self, x, head):
        return self[head](x).sum()


def two_heads(rank):
    net = Heads({"colour": nn.Linear(4, 1, bias=False), "shape": nn.Linear(4, 1, bias=False)})
    model, x = DDP(net, find_unused_parameters=True), torch.randn(8, 4)
    a = model(x, "colour")
    b = model(x, "shape")
    (a + b).backward()


def lone_validation(rank):
    net, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    model = DDP(net)
    model(x).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(x)
    dist.barrier()


def next_errors() -> Iterator[Slide]:
    twice = ddpviz.run(two_heads, device="cpu")
    stuck = ddpviz.run(lone_validation, device="cpu", timeout=10)
    claim(twice.findings[0].cause == "ready-twice", "two heads mark a parameter ready twice")
    claim(stuck.findings[0].cause == "collective-mismatch", "validation on one rank hangs")
    yield picture(
        "“Marked as ready twice”: one box, two ticks",
        twice,
        "reducer",
        "This is lesson 13 in short. The model has two heads, and each forward uses one, with "
        "`find_unused_parameters=True`.\n\nDDP keeps a checklist of gradients. Only the last forward decides "
        "what is unused, so one box is ticked as unused, and again when its gradient arrives. The fix is one "
        "forward that returns both outputs.",
    )
    yield picture(
        "A hang: the ranks are in different collectives",
        stuck,
        "collectives",
        "Only rank 0 validates. Ask what its call of the wrapper does first: it broadcasts the buffers, and "
        "nobody joins it. The fix is `model.module`.",
    )


def own_code() -> Iterator[Slide]:
    yield Slide(
        "Four questions for any training loop",
        numbered(
            "Is a wrapper with buffers **called again** between a forward and its backward?",
            "Does **anything else write** in that gap: an optimizer, `+=`, `.data`?",
            "Does each backward follow a **call of the wrapper**, and reach every parameter?",
            "Does **every rank** make the same calls to the wrapper?",
        ),
        notes="Ask which slide of today showed each of the four.",
    )
    yield Slide(
        "When a framework makes the wrapper",
        table(
            ["Framework", "To turn the broadcast off"],
            [
                ["Accelerate", inline("`DistributedDataParallelKwargs(broadcast_buffers=False)`")],
                ["Trainer", inline("`TrainingArguments(ddp_broadcast_buffers=False)`")],
                ["Lightning", inline("`DDPStrategy(broadcast_buffers=False)`")],
            ],
        ),
        point("A BERT-style model has no BatchNorm. Its `position_ids` are a buffer."),
        notes="Accelerate takes that object in `Accelerator(kwargs_handlers=[...])`. Lesson 17 runs these.",
        kind="dense",
    )
    yield Slide(
        "From the error to a proved fix",
        text("Find the line. `--emulate-gpus` runs a CUDA program on a laptop."),
        code("ddpviz explain --max-steps 3 --emulate-gpus -- python train.py", language="text"),
        text("Measure every fix on your program, and then check your edit."),
        code(
            "ddpviz compare --save before.pt train.py\nddpviz compare --against before.pt train.py",
            language="text",
        ),
        notes="These commands really run the program, but leave its checkpoints and logs as they were. A clean "
        "report covers only the steps that ran.\n\nOn a cluster, put `with ddpviz.watch():` around the loop. "
        "For PyTorch older than 2.4, paste in what `ddpviz snippet` prints.",
    )
    yield your_turn(
        Lesson(14),
        "Each exercise has a hint and a solution in the lesson. Those who brought a script can take that "
        "in their place.",
        "Run `ddpviz explain` on a script of your own.",
    )
