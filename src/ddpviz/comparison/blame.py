"""Tells the errors of the user's step from ddpviz's own, which must never become a verdict."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddpviz.api.failure import failure_in_brief
from ddpviz.launch.protocol import ScriptError
from ddpviz.trace import Trace

_PACKAGE = Path(__file__).parents[1]
_OURS = (_PACKAGE / "comparison", _PACKAGE / "course" / "loops")
_PASSING_ON = ("__torch_function__", "__getattr__")  # these only pass on a call of the user's


class CannotCompare(ScriptError):
    """There can be no verdict on this case or program. The message names the cause."""


class Refused(RuntimeError):
    """The user's net or loss raised at something that ddpviz tried on it."""


@contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Refused | CannotCompare) or is_ours(error):
            raise
        raise Refused(str(error).partition("\n")[0]) from error


def own_fault(details: str) -> RuntimeError:
    return RuntimeError(f"ddpviz itself failed, so there is no verdict. Please report this.\n\n{details}")


def how_it_ended(trace: Trace) -> str:
    """For the `error` of a row."""
    if trace.outcome == "error" and trace.failed:
        return f"{trace.failed.error_type}: {trace.error}"
    return failure_in_brief(trace)


def is_ours(error: BaseException) -> bool:
    """Whether a line of this package raised it. What torch raises there is about the user's tensors."""
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    is_here = Path(innermost.filename).parent in _OURS and innermost.name not in _PASSING_ON
    return is_here and not isinstance(error, RuntimeError | CannotCompare)
