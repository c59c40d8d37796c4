"""`ddpviz compare`: the measured fixes for a program, or the verdict on an edit."""

import json
from argparse import Namespace
from pathlib import Path

from ddpviz.cli.program_arguments import add_program_parser, as_command_errors, program_from
from ddpviz.cli.terminal import CommandError, Subparsers, plain, showing_runs


def add_parser(commands: Subparsers) -> None:
    parser = add_program_parser(
        commands,
        "compare",
        help="try each fix on a training program, recommend one, or check your edit",
        description="Run an unmodified training program for a few steps under each fix that can be switched "
        "on from outside. Measure how it trains, recommend one fix, and show the edit.",
        epilog="Exit status: 0 if the program needs no fix or one is recommended, 1 if none is, and 2 if "
        "nothing could be compared or saved. With --against: 0 for exact, 1 for any other verdict, and 2 for none.",
        default_steps="3, or with --against those of the file",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument(
        "--fix",
        action="append",
        metavar="ID",
        help="try only this fix; give it again for more (default: all, unless nothing is found)",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--save",
        type=Path,
        metavar="FILE",
        help="also store how the program would train if nothing were overwritten",
    )
    either("--against", type=Path, metavar="FILE", help="give one verdict on the edited program")
    parser.set_defaults(run=compare_program)


def compare_program(options: Namespace) -> int:
    program = program_from(options)
    if options.against and options.fix:
        raise CommandError("--against gives one verdict on the program as it is. Leave out --fix.")
    from ddpviz.comparison.edits import prove_edit
    from ddpviz.comparison.program_results import ProgramTable, Proof
    from ddpviz.comparison.programs import SWITCHABLE, compare_fixes
    from ddpviz.comparison.rows import wanted_ids

    result: ProgramTable | Proof
    try:
        with as_command_errors(), showing_runs() as announce:
            if options.against:
                result = prove_edit(program, options.against, announce, None)
            else:
                fixes = options.fix and wanted_ids(["original", *options.fix], SWITCHABLE)
                result = compare_fixes(program, fixes, options.save, lambda *_: None, announce, None)
    except (CommandError, OSError) as error:
        if options.json:
            print(
                json.dumps({"rows": [], "recommended": None, "verdict": None, "error": str(error)}, indent=2)
            )
        raise CommandError(str(error)) from None
    print(json.dumps(result.as_json(), indent=2) if options.json else plain(repr(result)))
    if isinstance(result, Proof):
        return int(result.verdict != "exact")
    if result.save_error:
        raise CommandError(result.save_error)
    return int(result.needs_fix and not result.recommended)
