"""The slides of the 90-minute plan, by the names that guide.md gives its parts."""

import re
from collections.abc import Iterator
from pathlib import Path

from choosing import choosing_a_fix, which_batch
from lessons import Lesson
from parts import (
    Slide,
    ask,
    badge,
    beside,
    cards,
    claim,
    code,
    error,
    lanes,
    listing,
    numbered,
    outcome,
    pause,
    picture,
    point,
    table,
    text,
    timeline,
    your_turn,
)

FLAGS = "`broadcast_buffers=False`, or from PyTorch 2.13 `forward_sync_buffers=False`"


def parts() -> dict[str, Iterator[Slide]]:
    first = Lesson(1).run("failed", "fixed")
    return {
        "Welcome": welcome(first),
        "Lesson 1": two_forwards(first),
        "Lesson 2": version_counters(),
        "Short break": iter([pause(5, "Next: which fix, and at what cost?", "Visit anyone who is stuck.")]),
        "Lesson 6": choosing_a_fix(),
        "Which batch?": which_batch(),
        "PyTorch 2.12": newer_pytorch(first),
        "Summary": summary(),
        "Exit quiz": exit_quiz(),
    }


def welcome(lesson: Lesson) -> Iterator[Slide]:
    yield Slide(
        "DDP and the in-place error",
        error(lesson["failed"]),
        text("Who modified it, and what should you do about it?"),
        notes="Ask who has seen this message, and who found the in-place operation.\n\n"
        "Press **?** for the keys, and **S** to put these notes in a window of their own.",
        setup=lesson["failed"].trace.setup,
        kind="cover",
    )
    yield Slide(
        "Start two processes on your laptop",
        numbered(
            "Run `ddpviz lab`, or `make lab` in your clone.",
            "In **Start here**, run the cell under **Check your set-up**.",
            "Did both processes get 3? Then you are ready.",
        ),
        point("If not, share a neighbour's screen, and run `ddpviz doctor` in the break."),
        notes="Ask for hands: who has PyTorch 2.11 or earlier, and who 2.12 or later? Both can do "
        "everything. ddpviz emulates the behaviour that an install lacks, and says so, as the foot of these "
        "slides does.\n\nDo not fix laptops now. Pair people up.",
        kind="turn",
    )


def two_forwards(lesson: Lesson) -> Iterator[Slide]:
    failed, fixed = lesson["failed"], lesson["fixed"]
    claim(failed.findings[0].cause == "buffer-broadcast", "the buffer broadcast causes the error")
    claim(fixed.outcome == "ok", "turning the broadcast off fixes the step")
    yield Slide(
        "A step that works on one device",
        code(lesson.source("make_net"), lesson.source("train_step"), mark="= model("),
        point("Two forwards, then one backward, as in Siamese nets, contrastive losses and GANs."),
        notes="Ask the room to look for an in-place operation. There is none.",
    )
    yield ask(
        "The same step under DDP",
        lesson.question(before="failed"),
        beside(lesson.source("with_ddp"), lesson.source("train_step"), mark="DDP("),
        notes="A **rank** is one process, with its own copy of the model and its own data. Take a vote.",
    )
    yield Slide(
        "An in-place operation that nobody wrote",
        code(lesson.body("train_step"), mark="backward"),
        error(failed),
        notes="Ask: what in this model has three numbers? Leave the two versions as a puzzle.",
        setup=failed.trace.setup,
    )
    yield timeline(
        "Find the step at which the bar breaks",
        failed,
        "One click for each step. A **buffer** belongs to the model, but no optimizer trains it.\n\n"
        "**Stop at forward 1.** The bar is autograd holding the buffer, with its version. Ask: rank "
        "0 is about "
        "to send its buffers, so its own values stay the same. Which ranks will raise?\n\n"
        "Both do. At the broadcast, rank 1 has a new value (◆), and both have a new version (▲).",
    )
    yield Slide(
        "It takes three things",
        cards(
            text("## A saved buffer", "The first forward keeps BatchNorm's statistics for backward."),
            text("## DDP's broadcast", "Before each forward, rank 0's buffers overwrite every rank's."),
            text("## A second forward", "It puts a broadcast between the save and its backward."),
        ),
        point("The in-place operation is DDP's. It hides inside `b = model(right)`."),
        notes="Ask why an ordinary loop never meets this. Each of its broadcasts comes before anything is saved.",
    )
    yield Slide(
        "With the broadcast off, the bars stay whole",
        lanes(fixed, "1.running_mean"),
        point(FLAGS),
        notes="The price: each rank keeps running statistics of its own. Lesson 6 says when that matters.\n\n"
        "Someone will say that the step runs on their PyTorch with no fix. It does, from 2.12. Promise to "
        "come back to it.",
        setup=fixed.trace.setup,
    )
    yield your_turn(
        lesson,
        "Exercise 1 is C. Many choose D, where the damage is only noticed.\n\n"
        "Exercise 2: `DDP(net, broadcast_buffers=False)`.",
        "Try `torch.cat` in exercise 2, and read what the checker says.",
    )


def version_counters() -> Iterator[Slide]:
    lesson = Lesson(2).run("overwritten", "saving", "four_cases")
    cases = lesson["four_cases"]
    yield Slide(
        "Autograd keeps the tensor, and notes its version",
        lesson["overwritten"].html(),
        notes="No DDP here. The gradient of `w` is `x`, so the product saves `x`: the tensor itself, not a "
        "copy.\n\nBefore the write, ask which line will raise. The write succeeds, and backward raises. By "
        "then PyTorch no longer knows who wrote.",
    )
    yield ask(
        "What counts as a write?",
        lesson.question(before="saved"),
        notes="Even `x.copy_` of the same values bumps. The counter counts writes, and never looks "
        "at values.",
    )
    yield picture(
        "Which write does backward run into?",
        lesson["saving"],
        "graph",
        "The graph grows in forward, and each node shows what it holds. `sin` saves "
        "its input, and `relu` saves its output. Only the write to a saved tensor does harm.",
        above=listing(lesson.source("two_writes"), first=3),
    )
    yield ask(
        "One memory, several names",
        lesson.question(before="aliased"),
        notes="Views and `detach()` share the counter. `.data` shares only the memory. A clone "
        "shares nothing.",
    )
    right = cases["same value, no bump"]
    claim(cases["new value, no bump"] not in (right, "raises"), "an unseen write gives a wrong gradient")
    claim(cases["same value, bump"] == cases["new value, bump"] == "raises", "every bump raises")
    yield Slide(
        "A new value and a bump are different things",
        table(
            ["Between save and backward", "Counter not bumped", "Counter bumped"],
            [
                [
                    "Same value",
                    badge("good", "right") + text(f"`{right}`"),
                    outcome("error") + text("a false alarm"),
                ],
                [
                    "New value",
                    badge("warn", "silently wrong") + text(f"`{cases['new value, no bump']}`"),
                    outcome("error") + text("a real alarm"),
                ],
            ],
        ),
        point("Up to PyTorch 2.11, DDP's broadcast is in the right-hand column."),
        notes="The numbers are the gradient of `w`. Ask which corner is the worst, and which one rank 0 was "
        "in during lesson 1: same value, bumped.",
    )
    yield your_turn(
        lesson,
        "Exercise 1 is 3.\n\nExercise 2: `buffer.copy_(message)`, and `parameter.grad /= dist.get_world_size()`. "
        "Many write `buffer = message`, which only moves a name.",
        "Write `buffer.data.copy_(message)`. Which PyTorch have you built?",
    )


def newer_pytorch(first: Lesson) -> Iterator[Slide]:
    lesson = Lesson(5).run("new", "batch_norm_error", "silent")
    new, silent, exact = lesson["new"], lesson["silent"], lesson["batch_norm_error"]
    claim(exact < 1e-9, "BatchNorm's gradient is exact from 2.12")
    claim(silent.findings[0].severity == "wrong", "Normalise runs with a wrong gradient")
    yield ask(
        "Why not just upgrade?",
        lesson.question(before="new"),
        code(first.source("train_step")),
        notes="This is lesson 5 in short. Laptops can stay shut.",
    )
    yield Slide(
        "From 2.12: the same write, and no bump",
        lanes(new),
        point(f"In training, BatchNorm's backward never reads it. Gradient error: **{exact:.0e}**"),
        notes="Point at rank 1 at the second broadcast: a new value, and the same version. "
        "It is harmless here only because backward ignores the "
        "value.\n\nThe versions start one lower than before, as `.double()` replaced the buffers by copies.",
        setup=new.trace.setup,
    )
    yield Slide(
        "But what if backward does read the buffer?",
        code(lesson.source("Normalise"), mark="x / self"),
        point("A division saves its divisor, and each rank has its own `spread`."),
        notes="Say that this layer was built to show the fault. It is not from a bug report.\n\n"
        "Ask: will the loss be right? Will the gradient?",
    )
    yield picture(
        f"No error, the right loss, and a gradient {lesson['silent_error']:.0%} off",
        silent,
        "graph",
        "The title's figure is for the averaged gradient, and the picture's for one operation on rank 1.\n\n"
        "Stop where the broadcast changes the tensor that the first division holds. "
        "The ranks still agree, since the wrong "
        "gradient is averaged into both.\n\nThe danger is narrow. Backward must **read** the buffer, and the "
        "buffer must **differ** between ranks. BatchNorm, masks and constants each miss one of the two.",
    )


def summary() -> Iterator[Slide]:
    yield Slide(
        "What to take home",
        numbered(
            "Before each forward, DDP **overwrites the buffers** with rank 0's.",
            "That does harm only **between a forward and its backward**.",
            "Up to 2.11 it raises. From 2.12 it is **silent**, and the gradient is wrong if "
            "backward reads a buffer that differs between ranks.",
            "Test a fix by its **gradient**, not by the missing error.",
        ),
        code("ddpviz explain --max-steps 3 train.py", language="text"),
        notes="The command runs an unmodified torchrun script, and names the line at fault. Lesson 14 teaches it.",
    )


def exit_quiz() -> Iterator[Slide]:
    quiz = (Path(__file__).parents[1] / "quiz.md").read_text("utf-8")
    yield Slide(
        "Exit quiz: 6 minutes",
        text("Six questions, alone, with the laptop shut.", "Then we go through the answers together."),
        notes="Hand out the sheet. The 90-minute plan ends with these answers.\n"
        + re.search(r"</summary>(.*)</details>", quiz, re.S)[1],
        kind="cover",
    )
