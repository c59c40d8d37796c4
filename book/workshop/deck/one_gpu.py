"""The slides for lesson 18: losses for which DDP's average is not one device's gradient."""

from collections.abc import Iterator

from lessons import Lesson
from parts import Slide, ask, badge, claim, code, point, table, text, your_turn

LOSSES = {
    "A mean over equal shares": "healthy",
    "A sum": "summed",
    "A mean over tokens": "by_tokens",
    "A gather with no backward": "gathered",
}


def same_as_one_gpu() -> Iterator[Slide]:
    lesson = Lesson(18).run("equal", "unequal", "pairs", "sentences", *LOSSES.values())
    results = {loss: lesson[name] for loss, name in LOSSES.items()}
    claim([each.verdict for each in results.values()] == ["same", *["differs"] * 3], "three losses differ")
    claim(lesson["unequal"] == [6, 6], "the mean of the ranks' means is 6")
    yield ask(
        "A mean of means",
        lesson.question(before="unequal"),
        text(
            "This model's gradient is the mean of its inputs. One device gets **1, 2, 3, 10**, and a gradient "
            f"of **{lesson['equal'][0]:g}**. So do two ranks with two numbers each."
        ),
        notes="DDP gives every **rank** the same weight. One device gives every **example** the same weight.",
    )
    yield ask(
        "A summed loss",
        lesson.question(before="summed"),
        code(lesson.source("summed_error")),
        notes="Each rank has four examples. With SGD this is half the learning rate. Adam hides most of it.",
    )
    yield ask(
        "A mean over tokens",
        lesson.question(before="by_tokens"),
        code(lesson.source("token_loss"), mark="ignore_index"),
        notes="The sentences differ in length, and 0 is the padding. These are the four numbers again.",
    )
    yield ask(
        "A contrastive loss gathers the other ranks' outputs",
        lesson.question(before="gathered"),
        code(lesson.source("gather"), mark="all_gather"),
        notes="The two runs are the ranks' and one device's. `all_gather` returns tensors with no gradient, "
        "so this code puts the rank's own back in its slot.",
    )
    yield Slide(
        "All four run. One gives one GPU's gradient",
        table(
            ["The loss", "Against one device", "Length"],
            [
                [
                    loss,
                    badge("good", "same")
                    if result.verdict == "same"
                    else badge("bad", f"{result.distance:.0%} off"),
                    f"{result.scale:.2f}×",
                ]
                for loss, result in results.items()
            ],
        ),
        point("`ddpviz one-device train.py` measures this, with no line changed."),
        notes="The command runs the program on its ranks, and then on one rank with all their examples. It "
        "names the first stage at which the two part.\n\nAsk which of the three a larger learning rate "
        "cannot make up for: the mean over tokens, whose gradient points another way.",
        setup=lesson["healthy"].run.trace.setup,
    )
    yield your_turn(
        lesson,
        "Exercise 1: sum the losses, `all_reduce` the count, and return `total * world_size / count`.\n\n"
        "Exercise 2: `all_reduce` the gradient before taking this rank's rows.",
        "Run `ddpviz one-device` on a script of your own.",
    )
