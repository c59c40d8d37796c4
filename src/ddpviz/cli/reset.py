"""`ddpviz reset`: starts one lesson afresh, and keeps the learner's copy beside it."""

from argparse import Namespace
from pathlib import Path

from ddpviz.cli.lessons import learners_folder, reset_lesson
from ddpviz.cli.terminal import CommandError, Subparsers


def add_parser(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "reset",
        help="start a lesson afresh, and keep your old copy",
        description="Put the original of a lesson back. Your copy stays beside it, under a new name.",
    )
    parser.add_argument("lesson", metavar="LESSON", help="its number, such as 1, or its file's name")
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="the folder of your lessons; default: the one that `ddpviz lab` opens",
    )
    parser.set_defaults(run=reset)


def reset(options: Namespace) -> int:
    folder = learners_folder(options.folder)
    try:
        name, kept = reset_lesson(options.lesson, folder)
    except OSError as error:
        raise CommandError(f"Cannot reset the lesson in {folder}: {error.strerror or error}.") from None
    print(f"{folder / name} is now the original.")
    if kept:
        print(f"Your old copy is beside it: {' and '.join(kept)}")
        print("If the lesson is open in JupyterLab, close its tab without saving, and open it again.")
    return 0
