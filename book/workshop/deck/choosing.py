"""The slides for lesson 6, and for which batch each fix normalises over."""

from collections.abc import Iterator

import torch
from lessons import Lesson
from parts import Slide, ask, badge, claim, code, inline, numbered, picture, point, table, text, your_turn
from torch.nn.parallel import DistributedDataParallel

import ddpviz

FIXES = {
    "Broadcast off": "sync-off",
    "`no_sync()` around the first": "no-sync",
    "One call of the wrapper": "one-call",
    "SyncBatchNorm": "sync-batchnorm",
    "Concatenate": "concatenate",
    "Only `.module`": "bypass-wrapper",
}
ONE_CALL = """\
def forward(self, real, fake):  # of the module that DDP wraps
    return self.net(real), self.net(fake)"""
FROM_THE_FORUMS = (
    "# Every forward through .module\non_real, on_fake = model.module(real), model.module(fake)",
    "# Concatenating the inputs\non_real, on_fake = model(torch.cat([real, fake])).chunk(2)",
)


def choosing_a_fix() -> Iterator[Slide]:
    lesson = Lesson(6).run("skipped", "trapped")
    skipped, trapped = lesson["skipped"], lesson["trapped"]
    claim(trapped.results[0] != trapped.results[1], "the third forward stops the averaging")
    step = ddpviz.Case(lesson["make_net"], lesson["make_batch"], lesson["original"])
    compared = ddpviz.compare(step, "bump", fixes=FIXES.values(), device="cpu")

    def gap(size: float) -> str:
        return badge("good", "yes") if size < 1e-4 else badge("info", f"{size:.0%} off")

    def measured(fix: str) -> list[str]:
        row = compared[fix]
        claim(row.runs, "each of these fixes ends the error")
        agree = badge("good", "yes") if row.weights_agree else badge("bad", "no")
        return [agree, gap(row.distance), gap(row.one_device_distance)]

    yield Slide(
        "Three questions for any fix",
        code(lesson.source("original")),
        numbered(
            "Does it **run**?", "Do the **ranks agree**?", "Is the **gradient** the one that you meant?"
        ),
        notes="This is a GAN's discriminator. In backward, DDP averages the ranks' gradients: the "
        "**all-reduce**. A fix is **exact** if it gives the mean of the ranks' gradients without DDP.",
    )
    yield Slide(
        "Two fixes that keep the broadcast on",
        code(lesson.source("with_no_sync"), mark="model.no_sync"),
        code(ONE_CALL, mark="return"),
        notes="The first skips the second broadcast. The second moves both passes into one module, so "
        "that DDP sees one call. They already know a third fix: the broadcast off.",
    )
    yield picture(
        "Each call sets a flag for the next one",
        skipped,
        "wrapper",
        "A call of the wrapper has three phases. Under `no_sync()` it ends by turning the flag off, so the "
        "*next* call does not broadcast. That next call prepares the all-reduce, for both forwards.",
    )
    yield ask(
        "Someone adds a third forward, for the log",
        lesson.question(before="trapped"),
        code(lesson.body("with_metric"), mark="no_"),
        notes="They put `no_sync()` around all the forwards but the last, as forums advise. Take a vote.",
    )
    yield picture(
        "No call prepares the all-reduce",
        trapped,
        "wrapper",
        "Nothing raises, and the ranks diverge. Say the rule twice: `no_sync()` goes around every forward "
        "**before the last one that records gradients**. Later forwards go through `model.module`.",
    )
    yield ask(
        "Two more from the forums",
        lesson.question(before="every_fix"),
        code(*FROM_THE_FORUMS),
        notes="Take a vote. The next slide has the measurements.",
    )
    yield Slide(
        "All six end the error. That proves nothing",
        table(
            ["Fix", "Do the ranks agree?", "Is it exact?", "As on one GPU?"],
            [[title, *measured(fix)] for title, fix in FIXES.items()],
        ),
        notes="Ask which of the last two is worse. Concatenation trains one model on another computation. "
        "With `.module`, each rank trains a model of its own, and the logs look healthy.\n\n"
        "Someone will ask why the exact fixes are far from one GPU. That comes after the exercises.",
        setup=compared.ran_on,
        kind="dense",
    )
    yield Slide(
        "Choose: take the first row that fits",
        table(
            ["If", "Then"],
            [
                ["Only 2.12 or later, and only BatchNorm or constants", "Change nothing"],
                ["The forwards use different parts of the model", "Call the wrapper once"],
                ["Every rank evaluates, and needs the same buffers", inline("`no_sync()`")],
                ["None of these", "Turn the broadcast off"],
            ],
        ),
        point("If you need what one GPU would give, convert to SyncBatchNorm as well."),
        notes="The costs are under **The decision** in lesson 6. Ask someone to describe their own loop, and "
        "walk it down the list.",
        kind="dense",
    )
    yield your_turn(
        lesson,
        "Exercise 1: `no_sync()` around the first forward, the last through `model.module`, and cost C. Or "
        "the broadcast off, and cost A.\n\nExercise 2: the first call under `no_sync()`, the second plain.",
        "Try the puzzles in `15_playground.py`.",
    )


def which_batch() -> Iterator[Slide]:
    lesson = Lesson(16)
    yield ask(
        "BatchNorm subtracts the mean of the batch",
        lesson.question(before="under_ddp"),
        text("Rank 0 has the numbers **1, 2, 3**, and rank 1 has **11, 12, 13**."),
        notes="This is lesson 16 in short. Laptops can stay shut. Take a vote.",
    )
    view = ddpviz.which_batch()
    yield Slide(
        "Which examples share a mean and a variance?",
        view.html(),
        notes="Use the mouse here. A dot is an example, and a ring is what BatchNorm takes for a batch.\n\n"
        "Go from DDP to the broadcast off: the rings stay. Then to SyncBatchNorm: they are one device's. "
        "Take the skew away and make the batch larger, and plain DDP comes close too.",
        setup=view.state["setup"],
    )
    yield statistics()


def statistics() -> Slide:
    steps, without_broadcast = 100, {"broadcast_buffers": False}

    def running_mean(rank: int, options: dict[str, bool]) -> float:
        torch.manual_seed(rank)
        model = DistributedDataParallel(torch.nn.BatchNorm1d(1), **options)
        for _ in range(steps):
            model(torch.randn(64, 1) + 2 + 6 * rank).sum().backward()
        model.eval()(torch.zeros(1, 1))
        return model.module.running_mean.item()

    on, off = (ddpviz.run(running_mean, each, device="cpu", record=False) for each in ({}, without_broadcast))
    claim(
        on.results[0] == on.results[1] == off.results[0], "the broadcast only hands out rank 0's statistics"
    )
    return Slide(
        "The broadcast copies rank 0's statistics. It never averages",
        text(f"Rank 0's inputs lie near **2**, and rank 1's near **8**. After {steps} steps:"),
        table(
            ["BatchNorm's running mean, in evaluation", "Rank 0", "Rank 1"],
            [
                [name, *(f"{mean:.2f}" for mean in run.results)]
                for name, run in [("Broadcast on", on), ("Broadcast off", off)]
            ],
        ),
        point("An average would be near 5. Rank 0's statistics are the same either way."),
        notes="The broadcast never made the statistics right. It made them rank 0's. Turning it off matters if "
        "every rank evaluates, or saves.\n\nLesson 16 shows the same on a digit classifier, with its "
        "accuracy.",
        setup=on.trace.setup,
    )
