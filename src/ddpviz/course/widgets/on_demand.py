"""A view that looks up real results: among those in its page, or by asking the kernel to make them."""

import json
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from ddpviz.comparison.progress import Progress, is_book_build
from ddpviz.course.widgets import WEB
from ddpviz.launch.caller.supervisor import Cancelled
from ddpviz.views.bundle import FRAME, bundle
from ddpviz.views.view import View, is_jupyterlab

Choice = dict[str, str]
Work = Callable[[Choice, Progress, threading.Event], dict[str, Any]]

# Of a live widget and its saved copy, JupyterLab shows the widget if it has been drawn, and otherwise the copy.
_ONE_OF_THE_TWO = """<style>
.jp-OutputArea-child:has(.ddpviz) + .jp-OutputArea-child:has(.ddpviz-saved),
.jp-OutputArea-child:not(:has(.ddpviz)):has(+ .jp-OutputArea-child .ddpviz-saved) { display: none; }
</style>"""


class OnDemand(ABC):
    """`script` exports `draw(element, state, kernel)`, and reads results through web/on_demand.js."""

    script: str
    title: str
    choice: Choice  # what it opens on

    @abstractmethod
    def results_for(self, choice: Choice, progress: Progress, cancel: threading.Event) -> dict[str, Any]:
        """What the script needs to show `choice`, by key. Runs whatever has not been run yet."""

    @abstractmethod
    def results(self) -> dict[str, Any]:
        """All that has been run."""

    @abstractmethod
    def menu(self) -> dict[str, Any]:
        """What there is to choose from."""

    def view(self) -> View:
        """What has been run so far, in a form that needs no kernel."""
        state = {**self.menu(), "choice": self.choice, "results": self.results()}
        return View(WEB / self.script, state, str(self), self.title)

    def controls(self, live: "Live") -> list[Any]:
        """The ipywidgets that stand above the live form."""
        return []

    def widget(self) -> Any:
        """The live form, which runs each choice when it is made."""
        return Live(self).box()

    def _ipython_display_(self) -> None:
        """A widget's model ends with its kernel. So a copy that needs none follows it, and is kept up to date."""
        if not (is_jupyterlab() and _can_be_live()):
            raise NotImplementedError  # which tells IPython to use _repr_mimebundle_
        display = sys.modules["IPython"].display.display
        live = Live(self)
        display(live.box()._repr_mimebundle_() | {"text/plain": repr(self)}, raw=True)
        copy = display(self._saved_copy(), raw=True, display_id=True)
        live.on_result = lambda: copy.update(self._saved_copy(), raw=True)

    def _saved_copy(self) -> dict[str, str]:
        note = "<p>This is the last result that was saved. Run the cell again to go on.</p>"
        html = f'<div class="ddpviz-saved">{_ONE_OF_THE_TWO}{note}{self.view().html()}</div>'
        return {"text/html": html, "text/plain": str(self)}

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        static = {"text/html": self.view().html(), "text/plain": str(self)}
        if not _can_be_live():
            return static
        box = self.widget()
        # Colab needs anywidget's metadata, which the box round the view does not pass on.
        metadata = box.children[-1]._repr_mimebundle_(**kwargs)[1]
        data = box._repr_mimebundle_(**kwargs) | static
        return (data, metadata) if metadata else data

    def __repr__(self) -> str:
        return f"<{self.title}>"


def _can_be_live() -> bool:
    return bool(find_spec("anywidget")) and not is_book_build()


class Live:
    """Answers a widget's choices from a thread, so that the kernel stays free to hear a Cancel."""

    def __init__(self, widget: OnDemand) -> None:
        import ipywidgets

        self._widget = widget
        self.on_result: Callable[[], object] = lambda: None
        self._one_at_a_time = threading.Lock()
        self._latest_choice, self._latest_task = threading.Event(), threading.Event()  # set to cancel
        self._is_stopped = False
        self.view = _widget_class(WEB / widget.script)(
            state=widget.menu(), choice=widget.choice, results=self._plain(widget.results())
        )
        self.view.on_msg(lambda view, choice, buffers: self.answer(choice))
        self.bar = ipywidgets.IntProgress(layout={"width": "12em", "flex": "none"})
        self.status, self.clock = ipywidgets.Label(), ipywidgets.Label()
        self.stop = ipywidgets.Button(description="Cancel", icon="stop", layout={"flex": "none"})
        self.stop.on_click(lambda button: self.cancel())
        self._show("")
        _LIVE.add(self)
        _hear_interrupts()

    def box(self) -> Any:
        import ipywidgets

        # Its height is fixed, so that what is being clicked does not move when a run starts.
        layout = {"min_height": "34px", "align_items": "center", "flex_flow": "row wrap"}
        strip = ipywidgets.HBox([self.bar, self.stop, self.status, self.clock], layout=layout)
        tools = ipywidgets.VBox([*self._widget.controls(self), strip]).add_class("ddpviz-needs-kernel")
        return ipywidgets.VBox([tools, self.view])

    def answer(self, choice: Choice) -> threading.Thread:
        """Show `choice`, and give up on the one before it."""
        self._latest_choice.set()
        self._latest_choice = threading.Event()
        self.view.choice = choice
        return self._start(self._widget.results_for, self._latest_choice)

    def perform(self, task: Work) -> threading.Thread:
        """Show what `task` finds for the current choice. A choice made meanwhile waits for it."""
        self._latest_task.set()
        self._latest_task = threading.Event()
        return self._start(task, self._latest_task)

    def cancel(self) -> None:
        self._is_stopped = True
        self._latest_choice.set()
        self._latest_task.set()

    def _start(self, work: Work, cancel: threading.Event) -> threading.Thread:
        self._is_stopped = False
        thread = threading.Thread(target=self._do, args=(work, cancel), name="ddpviz widget", daemon=True)
        thread.start()
        return thread

    def _do(self, work: Work, cancel: threading.Event) -> None:
        def progress(done: int, total: int, running: str) -> None:
            if cancel.is_set():
                raise Cancelled
            self.bar.max, self.bar.value = total, done
            self.view.running = f"{running} ({done} of {total} done)" if total > 1 else running
            self._show(self.view.running, busy=True)

        with self._one_at_a_time:
            self.view.problem, choice = "", self.view.choice
            try:
                with self._counting_seconds():
                    self.view.results = self._plain(work(choice, progress, cancel))
                self._widget.choice = choice
                self.on_result()
            except Cancelled:
                self.view.problem = "Cancelled." if self._is_stopped else ""
            except Exception as error:
                self.view.problem = f"{type(error).__name__}: {error}"
            self.view.running = ""
            self._show(self.view.problem.split("\n")[0])

    @contextmanager
    def _counting_seconds(self) -> Iterator[None]:
        """These messages also tell Jupyter that the kernel is in use, although no cell is running."""
        done = threading.Event()

        def tick() -> None:
            for seconds in count(1):
                if done.wait(1):
                    return
                self.clock.value = f"{seconds} s"

        thread = threading.Thread(target=tick, name="ddpviz widget clock", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.clock.value = ""

    def _plain(self, results: dict[str, Any]) -> Any:
        return View(WEB / self._widget.script, results, "").state

    def _show(self, text: str, busy: bool = False) -> None:
        self.status.value = text
        self.bar.layout.display = self.stop.layout.display = None if busy else "none"


_LIVE: "weakref.WeakSet[Live]" = weakref.WeakSet()


def _hear_interrupts() -> None:
    """Between cells, a kernel ignores the toolbar's interrupt. That is when a widget's thread works."""

    def cancel_all(*_: object) -> None:
        for live in list(_LIVE):
            live.cancel()

    ipython = sys.modules.get("IPython")
    kernel: Any = ipython and getattr(ipython.get_ipython(), "kernel", None)
    if hasattr(kernel, "saved_sigint_handler"):  # which the kernel installs when this cell ends
        kernel.saved_sigint_handler = cancel_all


@cache
def _widget_class(script: Path) -> type:
    import anywidget
    import traitlets

    code, css = bundle(FRAME, WEB / "on_demand.js", script)

    class LookupWidget(anywidget.AnyWidget):
        _esm = (
            f"const {{ frontEnd, draw, kernelOf }} = {code};\n"
            "export default { render: ({ model, el }) => "
            f"frontEnd((element, state) => draw(element, state, kernelOf(model, el)), {json.dumps(css)})"
            ".render({ model, el }) };\n"
        )
        state = traitlets.Dict().tag(sync=True)
        choice = traitlets.Dict().tag(sync=True)
        results = traitlets.Dict().tag(sync=True)
        running = traitlets.Unicode().tag(sync=True)
        problem = traitlets.Unicode().tag(sync=True)

    return LookupWidget
