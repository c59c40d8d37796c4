"""The arguments that name a program and say how to start it, which `explain` and `compare` share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from ddpviz.api.options import OptionError
from ddpviz.api.program import FLAGS, Program, describe_program
from ddpviz.cli.terminal import CommandError, Subparsers
from ddpviz.launch.caller.processes import StartError

_USAGE = """\
%(prog)s [OPTIONS] SCRIPT [ARGS...]
       %(prog)s [OPTIONS] -m MODULE [ARGS...]
       %(prog)s [OPTIONS] -- COMMAND..."""
# They say where torchrun's ranks meet and how they restart, which means nothing here.
_IGNORED = ("master-addr", "master-port", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "max-restarts")


def add_program_parser(
    commands: Subparsers, name: str, *, help: str, description: str, epilog: str, default_steps: str = ""
) -> argparse.ArgumentParser:
    """A subcommand that takes a program. `default_steps` is for one that always cuts the program short."""
    parser = commands.add_parser(
        name,
        allow_abbrev=False,  # or a script's own --n would be taken for an ambiguous option
        usage=_USAGE,
        help=help,
        description=description,
        epilog=epilog,
    )
    option = parser.add_argument
    option(
        *_spellings("nproc-per-node"),
        "--nproc",
        type=_rank_count,
        default=2,
        metavar="N",
        help="the number of ranks to start, and of GPUs to emulate, from 1 to 8 (default 2)",
    )
    option(
        "--emulate-gpus", action="store_true", help="show the program GPUs, and run it on the CPU with Gloo"
    )
    option("--slurm", action="store_true", help="give each rank the variables that srun would give it")
    option(
        "--buffer-sync",
        choices=("bump", "preserve"),
        help="behave as torch up to 2.11 (bump) or from 2.12 (preserve); default: as installed",
    )
    option(
        "--timeout",
        type=float,
        default=60,
        metavar="S",
        help="seconds with no progress on any rank, after which the run is a hang (default 60)",
    )
    default = f" (default {default_steps})" if default_steps else ""
    option(
        "--max-steps",
        type=int,
        metavar="N",
        help=f"stop once an optimizer has taken N steps, with the outcome ok{default}",
    )
    option(
        "--keep-files",
        action="store_true",
        help="let the program write its checkpoints and logs, and reach its experiment tracker"
        + (", in every run" if default_steps else ", even with --max-steps"),
    )
    option("-m", "--module", action="store_true", help="the program is a module, as for python -m")
    option("--standalone", action="store_true", help=argparse.SUPPRESS)
    option("--nnodes", default="1", help=argparse.SUPPRESS)
    for flag in (*_IGNORED, "node-rank"):
        option(*_spellings(flag), help=argparse.SUPPRESS)
    option(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT | -m MODULE | -- COMMAND",
        help="ddpviz starts the ranks of a script or a module. A command starts its own: torchrun, "
        "accelerate launch, a shell script",
    ).required = False
    return parser


def program_from(options: argparse.Namespace) -> Program:
    words = options.program
    is_command = words[:1] == ["--"]
    words = words[is_command:]
    if not words:
        raise CommandError("Name what to run: SCRIPT, -m MODULE or -- COMMAND.")
    if options.nnodes.partition(":")[0] != "1":
        raise CommandError("All ranks run on this computer. Leave out --nnodes, and set --nproc-per-node.")
    settings = {field: getattr(options, flag[2:].replace("-", "_")) for field, flag in FLAGS.items()}
    with as_command_errors():
        if options.module:
            return describe_program(*words[1:], module=words[0], **settings)
        if is_command and not words[0].endswith(".py"):
            return describe_program(command=words, **settings)
        return describe_program(*words, **settings)


@contextmanager
def as_command_errors() -> Iterator[None]:
    """Turns what a wrong call raises into a message, with options named by their flags."""
    try:
        yield
    except OptionError as error:
        raise CommandError(f"{FLAGS[error.option]} {error.problem}") from None
    except (ValueError, StartError, TimeoutError) as error:
        raise CommandError(str(error)) from None


def _spellings(flag: str) -> tuple[str, str]:
    return f"--{flag}", f"--{flag.replace('-', '_')}"


def _rank_count(word: str) -> int:
    """Torchrun's words for "one rank for each device" give the default."""
    if word in ("auto", "cpu", "gpu"):
        return 2
    if not word.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {word!r}")
    return int(word)
