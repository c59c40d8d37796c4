"""Finds a program's own error in its output, where only its launcher's error or an exit status was reported."""

import re

from ddpviz.trace import RankTrace

_LAUNCHERS_ERRORS = ("ChildFailedError", "CalledProcessError", "SignalException")
_BARE_EXIT = re.compile(r"It called sys\.exit\(\d+\)|exited with status \d+")
_ERROR = re.compile(
    r'^  File ".*\n(?:  .*\n){,400}(?:\w+\.)*(?P<type>\w+)(?:: ?(?P<message>.*))?$'
    # What argparse, click and absl print about a wrong argument.
    r"|^(?P<usage>(?:\S+: error|Error|FATAL Flags parsing error): .+)$",
    re.M,
)


def own_error(output: str) -> RankTrace | None:
    """The last error that is not a launcher's."""
    for found in reversed(list(_ERROR.finditer(output))):
        if found["usage"]:
            return RankTrace(rank=0, error=found["usage"])
        if found["type"] not in _LAUNCHERS_ERRORS:
            traceback = f"Traceback (most recent call last):\n{found[0]}\n"
            return RankTrace(
                rank=0, error=found["message"] or "", error_type=found["type"], traceback=traceback
            )
    return None


def put_own_error(rank: RankTrace, output: str) -> None:
    """For the process that stands for a program with no ranks."""
    says_nothing = rank.error_type in _LAUNCHERS_ERRORS or _BARE_EXIT.search(rank.error or "")
    if says_nothing and (own := own_error(output or rank.output)):
        rank.status, rank.error, rank.error_type, rank.traceback = (
            "error",
            own.error,
            own.error_type,
            own.traceback,
        )


def failed_before_torch(output: str) -> str | None:
    """Describes a command that failed with an error of its own, before any of its processes imported torch."""
    own = own_error(output)
    if own is None:
        return None
    frames = (own.traceback or "").splitlines()[1:-1]
    error = ": ".join(filter(None, [own.error_type, own.error]))
    return "\n".join([error, *frames, "The command failed before it imported torch, so nothing was checked."])
