"""The slides that the half day adds after the first 90 minutes."""

from collections.abc import Iterator

from lessons import Lesson
from one_gpu import same_as_one_gpu
from own_code import next_errors, own_code
from parts import (
    Slide,
    ask,
    beside,
    claim,
    code,
    error,
    inline,
    lanes,
    outcome,
    pause,
    picture,
    point,
    shape_and_versions,
    table,
    text,
    your_turn,
)

import ddpviz

CASES = {
    "resnet": ("7. A ResNet", "An unused forward still broadcasts"),
    "gan": ("8. A GAN", "SyncBatchNorm is no fix on one rank"),
    "triplet3d": ("9. A 3D network", "The numbers hint at the unseen loop"),
    "early-exit": ("10. Early exits", "Three errors came from one habit"),
    "cyclegan": ("11. A CycleGAN", "Anomaly mode names the save, not the write"),
}


def parts() -> dict[str, Iterator[Slide]]:
    return {
        "Break": iter(
            [pause(10, "Next: the rest of your own DDP.", "The half day's extra part starts here.")]
        ),
        "Lesson 3": what_ddp_does(),
        "Lesson 4": why_batchnorm(),
        "Five reports": five_reports(),
        "Second break": iter(
            [pause(10, "Next: the same message, other causes.", "Ask who brought a script.")]
        ),
        "Lesson 12": look_alikes(),
        "The next errors": next_errors(),
        "Your own code": own_code(),
        "Lesson 18": same_as_one_gpu(),
        "Last word": last_word(),
    }


def what_ddp_does() -> Iterator[Slide]:
    lesson = Lesson(3).run("real", "direct", "copying", "skipping")
    claim(lesson["direct"].outcome == "ok", "dist.broadcast alone does not raise")
    claim(lesson["copying"].outcome == "error", "copying the pieces back raises")
    yield ask(
        "What do the ranks send each other?",
        lesson.question(before="real"),
        notes="The ranks start with different weights, and see different data. Take a vote.",
    )
    yield picture(
        "Three kinds of communication",
        lesson["real"],
        "collectives",
        "At wrapping, rank 0's parameters and buffers go to every rank. In each backward, the gradients are "
        "averaged. Before each forward, rank 0's buffers go to every rank. All are **collectives**: every rank "
        "must make them.\n\nLesson 3 writes all three in a class of about twenty lines, `TinyDDP`.",
    )
    yield ask(
        "A tiny DDP, called twice",
        lesson.question(before="direct"),
        code(lesson.method("TinyDDP", "broadcast_buffers"), mark="dist.broadcast"),
        notes="This is the third kind, written by hand. `TinyDDP.forward` calls it first.",
    )
    yield Slide(
        "Copy the message back, as DDP does, and it raises",
        code(lesson.source("CopyingDDP"), mark="copy_"),
        error(lesson["copying"]),
        notes="Real DDP packs the buffers into one message, and copies the pieces back. It has the same "
        "`copy_` in its C++.\n\nThis fails on every release, since DDP itself is not used.",
        setup=f"2 ranks on CPU, torch {lesson['copying'].trace.torch_version} (torch's own).",
    )
    skipping = lesson["skipping"]
    yield ask(
        "When DDP skips the broadcast",
        lesson.question(before="skipping"),
        beside(lesson.source("around_first"), lesson.source("around_second"), mark="no_sync"),
        notes="They used this in lesson 6. Now ask for the reason.",
        result=" ".join(f"Around the {which}: {outcome(run.outcome)}" for which, run in skipping.items()),
        setup=skipping["first"].trace.setup,
    )
    yield your_turn(
        lesson,
        "The first exercise is in the middle of the lesson. People forget to divide by the world size.\n\n"
        "Exercise 2: `torch.cat`, one broadcast, `split`, `copy_`.",
        "Try the puzzles in `15_playground.py`.",
    )


def why_batchnorm() -> Iterator[Slide]:
    lesson = Lesson(4).run("one_rank", "tried", "counted")
    one_rank, eval_mode, three = lesson["one_rank"], lesson["eval_mode"], lesson["counted"]
    yield ask(
        "BatchNorm writes to its own buffers in every forward",
        lesson.question(before="alone"),
        notes="A new value with no bump was the dangerous corner. It is safe here, as backward in train mode "
        "never reads the running statistics.",
    )
    yield ask(
        "Two things that ought to help",
        lesson.question(before="one_rank"),
        notes="The single rank is useful: one process on a laptop reproduces the error.",
        result=f"One rank: {outcome(one_rank.outcome)} Eval mode: {outcome(eval_mode.outcome)}",
        setup=f"One rank, then {eval_mode.trace.setup}",
    )
    does = {
        "Scale": "`x * self.constant`",
        "Shift": "`x + self.constant`",
        "Positions": "`self.table(self.position_ids)`",
        "Mask": "`x.masked_fill(self.mask, 0)`",
        "LayerNorm": "has no buffer",
    }
    yield Slide(
        "Any saved buffer will do",
        table(
            ["Layer", "What it does", "Called twice under DDP"],
            [[name, inline(what), outcome(lesson["tried"][name].outcome)] for name, what in does.items()],
        ),
        notes="Ask why `Shift` runs. Its buffer is bumped too, but an addition saves nothing.",
        setup=lesson["tried"]["Scale"].trace.setup,
    )
    yield Slide(
        "Version = writes before wrapping + 1 + broadcasts",
        lanes(three),
        f'<p class="point">Three forwards: {shape_and_versions(three)}</p>',
        notes="A new BatchNorm starts at 1, and a copy of its buffers, as after a move to a GPU, at 0.\n\n"
        "Ask why the message does not expect 3. Backward stops at the latest save that was overwritten.",
        setup=three.trace.setup,
    )
    yield your_turn(
        lesson,
        "Exercise 1 is 5 and 4: there is no broadcast after the call under `no_grad`.\n\n"
        "Exercise 2: `self.scale.clone()`.",
        "Write a layer of your own, and predict whether it fails.",
    )


def five_reports() -> Iterator[Slide]:
    runs = {name: ddpviz.case(name).run("bump", steps=1, device="cpu", record=False) for name in CASES}
    claim(all(run.outcome == "error" for run in runs.values()), "all five cases raise")
    yield Slide(
        "Five reports from the forum: take one for each group",
        table(
            ["Lesson", "The message of our small version"],
            [[CASES[name][0], shape_and_versions(run)] for name, run in runs.items()],
        ),
        point("Report back: which call wrote, why these numbers, and which fix?"),
        notes="Give each group one lesson, and 15 minutes. Lesson 7 is the gentlest, and 11 the longest. "
        "Then each group has two minutes to report.",
        setup=f"Early exits: {len(runs['early-exit'].devices)} ranks. Others: {runs['gan'].trace.setup}",
    )
    yield Slide(
        "One cause, five lessons",
        table(["Lesson", "What it adds"], [[title, moral] for title, moral in CASES.values()]),
        point("Each of our versions calls a wrapper again before a backward."),
        notes="Show this after the groups have spoken. Their fixes should be:\n\n"
        + "\n".join(f"- **{title}.** {ddpviz.case(name).repair}" for name, (title, _) in CASES.items()),
    )


def look_alikes() -> Iterator[Slide]:
    steps = {
        "two_forwards": ("original", "DDP's broadcast"),
        "residual": ("own_write", "`y += x`"),
        "adversarial": ("early_step", "An early `step()`"),
        "carried_state": ("carried", "A carried state"),
    }
    lesson = Lesson(12).run("outcomes", *(run for run, _ in steps.values()))
    outcomes = lesson["outcomes"]
    claim([name for name in steps if outcomes[name][-1] == "ok"] == ["two_forwards"], "only one needs DDP")
    forward = code(lesson.method("Residual", "forward"))
    yield ask(
        "The same message, with no buffer",
        lesson.question(before="own_write"),
        forward,
        notes="This is a residual block, called once. The fix is `y = y + x`.",
    )
    yield ask(
        "Anomaly mode adds a second traceback",
        lesson.question(before="report"),
        forward,
        notes="Anomaly mode names the operation that saved the tensor, never the writer. "
        "The write is somewhere after that line.",
    )
    yield Slide(
        "Is it DDP at all? Take the wrapper off",
        table(
            ["The fault", "The message", *lesson["setups"]],
            [
                [title, shape_and_versions(lesson[run]), *map(outcome, outcomes[name])]
                for name, (run, title) in steps.items()
            ],
        ),
        point("The shape is only a clue. The run without DDP decides."),
        notes="If the error stays without the wrapper, no DDP flag and no upgrade will help. A world size of "
        "1 is not the same test.\n\nThe last two rows are lesson 12's GAN and recurrent net. In "
        "both, the optimizer writes to a saved weight. Show their timelines in JupyterLab.",
        setup=f"2 ranks on CPU, torch {lesson['original'].trace.torch_version}. The column "
        f"“DDP {'to 2.11' if lesson['original'].trace.emulated else 'from 2.12'}” is emulated.",
        kind="dense",
    )
    yield your_turn(
        lesson,
        "1: `masked_fill`. 2: compute the generator's loss after the critic's step. 3: `state.detach()`.",
        "Find out what `fused=True` does to the GAN's error.",
    )


def last_word() -> Iterator[Slide]:
    yield Slide(
        "Look at the gap between a forward and its backward",
        text("Then ask what writes there.", "At home: the puzzles of lesson 15."),
        notes="Ask each person for one loop of their own that they will now check.",
        kind="cover",
    )
