"""`ddpviz explain`: the findings of a program, for a terminal or as JSON."""

import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddpviz.api.explain import run_program
from ddpviz.api.failure import describe_failure
from ddpviz.api.report import as_json, as_text, exit_status
from ddpviz.api.result import Run
from ddpviz.cli.program_arguments import add_program_parser, as_command_errors, program_from
from ddpviz.cli.terminal import CommandError, Subparsers, check_page, plain
from ddpviz.launch.caller.output import Echo


def add_parser(commands: Subparsers) -> None:
    parser = add_program_parser(
        commands,
        "explain",
        help="run a training program on local ranks and say what goes wrong",
        description="Run an unmodified training program on local ranks, and say what goes wrong.",
        epilog="Ctrl-C ends the program, and reports what was seen until then.",
    )
    option = parser.add_argument
    option("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    option("--html", type=Path, metavar="FILE", help="also write the run's pictures to this page")
    option("--with-output", action="store_true", help="put what the program printed into the --html page")
    option(
        "-q", "--quiet", action="store_true", help="do not pass the program's own output on to standard error"
    )
    parser.set_defaults(run=explain_program)


def explain_program(options: Namespace) -> int:
    program = program_from(options)
    if options.html:
        check_page(options.html)
    elif options.with_output:
        raise CommandError(
            "--with-output adds the program's output to a page. Name the page with --html FILE."
        )
    interrupt = None
    with as_command_errors(), _termination_as_interrupt():
        try:
            run = run_program(program, echo=None if options.quiet else Echo(_show_output, "all"))
        except KeyboardInterrupt as raised:
            if not hasattr(raised, "run"):
                raise
            interrupt, run = raised, raised.run
    try:
        _report(run, options.json, interrupt)
    finally:  # the page is written even if nobody reads the report to its end
        if options.html:
            _write_page(run, options.html, options.with_output)
    return 130 if interrupt else exit_status(run)


def _show_output(text: str) -> None:
    print(plain(text), end="", file=sys.stderr, flush=True)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C. A job scheduler and `timeout` end a command with it."""
    if threading.current_thread() is not threading.main_thread():  # which alone may set a handler
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _report(run: Run, is_json: bool, interrupt: KeyboardInterrupt | None) -> None:
    # A traceback comes first, as the report may end with what to run instead.
    if interrupt:
        print(plain(f"\n{interrupt}\n"), file=sys.stderr, flush=True)
    elif not run.diagnosis.is_result:
        print(plain(f"{describe_failure(run.trace, with_remarks=False)}\n"), file=sys.stderr, flush=True)
    print(as_json(run) if is_json else plain(as_text(run)), flush=True)
    if is_json:
        print(plain("\n".join([run.trace.setup, *run.limits])), file=sys.stderr)


def _write_page(run: Run, page: Path, with_output: bool) -> None:
    try:
        run.save_html(page, with_output=with_output)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(str(error)) from None
    print(plain(f"\nThe pictures are in {page}."), file=sys.stderr)
