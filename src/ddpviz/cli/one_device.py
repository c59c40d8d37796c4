"""`ddpviz one-device`: whether a program's ranks get the gradient that one device would."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from ddpviz.cli.program_arguments import add_program_parser, as_command_errors, program_from
from ddpviz.cli.terminal import CommandError, Subparsers, check_page, plain, showing_runs

_STATUSES = {"same": 0, "same-except-batch-norm": 0, "differs": 1, "not-checked": 2}


def add_parser(commands: Subparsers) -> None:
    parser = add_program_parser(
        commands,
        "one-device",
        help="find out whether a training program's ranks compute what one device would",
        description="Run an unmodified training program for a few steps on its ranks, and then on one device "
        "with all their examples, the same weights and the same random draws. Compare what each optimizer gets.",
        epilog="Exit status: 0 for same and same-except-batch-norm, 1 for differs, and 2 for not-checked.",
        default_steps="3",
    )
    option = parser.add_argument
    option(
        "--single",
        metavar="COMMAND",
        help="how to start the program on one device, where its own flags set the sizes; put it in quotes",
    )
    option("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    option("--html", type=Path, metavar="FILE", help="also write the picture to this page")
    option("-q", "--quiet", action="store_true", help="do not say which run is under way")
    parser.set_defaults(run=check_one_device)


def check_one_device(options: Namespace) -> int:
    try:
        program = program_from(options)
        if options.html:
            check_page(options.html)
        from ddpviz.comparison.one_device.api import check_program

        with as_command_errors(), showing_runs() as announce:
            result = check_program(program, options.single, (lambda run: None) if options.quiet else announce)
    except (CommandError, OSError) as error:
        if options.json:
            nothing: dict[str, object] = {"distance": None, "scale": None, "findings": [], "notes": []}
            print(json.dumps({"verdict": "not-checked", "reason": str(error), **nothing}, indent=2))
        raise CommandError(str(error)) from None
    print(
        json.dumps(result.as_json(), indent=2) if options.json else plain(str(result)),
        flush=True,
    )
    if options.html:
        try:
            result.save_html(options.html)
        except OSError as error:
            raise CommandError(str(error)) from None
        print(plain(f"\nThe picture is in {options.html}."), file=sys.stderr)
    return _STATUSES[result.verdict]
