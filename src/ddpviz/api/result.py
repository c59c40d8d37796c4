"""A finished run: its trace, its diagnosis and its views, in one object."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ddpviz.api import report
from ddpviz.api.failure import describe_failure
from ddpviz.diagnose import diagnose
from ddpviz.trace import Diagnosis, Finding, Outcome, Trace, files, storage
from ddpviz.trace.sharing import shareable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ddpviz.views.view import View


class Run:
    """What the ranks did. As the last line of a cell, it shows the picture that fits its finding."""

    def __init__(self, trace: Trace, results: list[Any] | None = None) -> None:
        self.trace = trace
        """The recorded events."""
        self.results: list[Any] = [None] * len(trace.ranks) if results is None else results
        """What each rank returned."""

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The findings, with the limits."""
        return diagnose(self.trace)

    @property
    def outcome(self) -> Outcome:
        """`"ok"`, `"error"`, `"hang"`, `"crash"` or `"interrupted"`."""
        return self.trace.outcome

    @property
    def error(self) -> str | None:
        """The message of the rank that failed first, or `None`."""
        return self.trace.error

    @property
    def outputs(self) -> list[str]:
        """What each rank printed."""
        return [rank.output for rank in self.trace.ranks]

    @property
    def findings(self) -> list[Finding]:
        """A list of `Finding`, the most serious first."""
        return self.diagnosis.findings

    @property
    def limits(self) -> list[str]:
        """What the recorder could not see in this run."""
        return self.diagnosis.limits

    @property
    def backend(self) -> str:
        """The backend that the ranks used."""
        return self.trace.backend

    @property
    def devices(self) -> list[str]:
        """Each rank's device."""
        return [rank.device for rank in self.trace.ranks]

    def assert_healthy(self) -> None:
        """For a test of your own: raise AssertionError, with the report, unless DDP ran and all went well.

        Any failure and any finding above `note` raises, as does a run in which no DDP wrapper took part.
        """
        __tracebackhide__ = True
        report.require_health(self)

    def checked(self) -> "Run":
        """The run itself, or a `RankError` if it failed and nothing explains why."""
        if not self.diagnosis.is_result:
            raise RankError(self)
        return self

    def save(self, path: storage.StrPath, *, with_output: bool = False) -> None:
        """Write the trace as JSON, with only what its pictures show, so that it can be shared.

        `with_output` adds what the ranks printed. Return values are never saved. A file at `path` is
        replaced only if it is empty or a trace. Any other raises FileExistsError.
        """
        shown = "\n".join(_strings_in(Run(shareable(self.trace)).picture().state))
        storage.save(shareable(self.trace, with_output=with_output, shown=shown), path)

    def save_html(self, path: storage.StrPath, *, with_output: bool = False) -> None:
        """Write the pictures as one page that needs no kernel and no network. It opens at the fault.

        It leaves out what `save` does, and replaces only an empty file or a page that ddpviz wrote.
        """
        page = Run(shareable(self.trace, with_output=with_output)).picture().page()
        files.write(path, page.encode("utf-8", "replace"), files.PAGE)

    def picture(self, name: str | None = None, *, from_start: bool = False) -> "View":
        """The run's pictures, opened on the one that fits its finding, at the fault.

        `name` opens another: "timeline", "graph", "wrapper", "reducer", "collectives" or "batch".
        With `from_start` it opens on the first step.
        """
        from ddpviz.views.pictures import picture

        return picture(self.trace, self.diagnosis, name, from_start)

    def timeline(self, tensor: str | None = None) -> "View":
        """The timeline alone, from its first step. It follows the named tensor, or the one at fault."""
        from ddpviz.views.pictures import timeline

        return timeline(self.trace, self.diagnosis, tensor)

    def text(self, tensor: str | None = None) -> str:
        """The picture that fits, or the named tensor's timeline, and the findings, for a terminal."""
        return (self.picture() if tensor is None else self.timeline(tensor)).text

    def plot(self, tensor: str | None = None) -> "Figure":
        """The timeline as a matplotlib figure, sized for a slide."""
        from ddpviz.views.timeline.figure import plot

        return plot(self.trace, self.diagnosis, tensor)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Run {self.outcome}: {self.trace.setup}>"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return self.picture()._repr_mimebundle_(**kwargs)


class RankError(RuntimeError):
    """A rank failed, hung or crashed, and no finding explains why.

    It shows that rank's traceback, and its `run` holds what was recorded.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        super().__init__(describe_failure(run.trace))

    def __reduce__(self) -> tuple[type, tuple[Run]]:
        return RankError, (self.run,)


def load(*paths: storage.StrPath) -> Run:
    """Open a saved run. Several paths, or a folder of them, are the ranks of one run."""
    return Run(storage.load(paths))


def _strings_in(state: object) -> Iterator[str]:
    if isinstance(state, str):
        yield state
    elif isinstance(state, list | dict):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _strings_in(item)
