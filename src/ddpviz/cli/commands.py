"""The `ddpviz` command. Each subcommand is a module that adds its own parser, and none imports torch."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from ddpviz.cli import compare, doctor, explain, lab, one_device, reset, snippet
from ddpviz.cli.terminal import CommandError, plain
from ddpviz.internals.support import UnsupportedTorch

SUBCOMMANDS = (lab, reset, doctor, explain, compare, one_device, snippet)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a source line may not fit the terminal's encoding
    words, passed_on = lab.split_off_jupyters_options(list(sys.argv[1:] if argv is None else argv))
    options = _parser().parse_args(words)
    options.passed_on = passed_on
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except (CommandError, UnsupportedTorch) as error:
        print(plain(f"ddpviz {options.command}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`. Python would flush again as it exits, and complain.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddpviz", description='See which write caused DDP\'s "modified by an inplace operation" error.'
    )
    parser.add_argument("--version", action="version", version=f"ddpviz {metadata.version('ddpviz')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(commands)
    return parser
