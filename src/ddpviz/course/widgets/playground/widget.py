"""`ddpviz.playground`: build a step from two calls, predict what it does, and see it run."""

import threading
from typing import Any

from ddpviz.comparison.progress import progress_in_cell
from ddpviz.course.widgets.on_demand import Choice, OnDemand, Progress, is_book_build
from ddpviz.course.widgets.playground.combinations import COMBINATIONS, OPTIONS, Played, code_for, play
from ddpviz.trace import BufferSync
from ddpviz.trace.fixes import OLD_FLAG, OTHER_NAME
from ddpviz.views.timeline.build import build_timeline


def playground(
    first: str = "plain",
    second: str = "plain",
    *,
    mode: str = "train",
    sync: str = "on",
    buffer_sync: BufferSync = "bump",
    run_all: bool | None = None,
) -> "Playground":
    """Open the playground on one step. Each call is "plain", "no_sync", "no_grad" or "module".

    `mode` is "train" or "eval". `sync` is "on" or "off", for the buffer broadcast.
    A step is run when its result is asked for. `run_all=True` runs every combination now, for a page
    with no kernel, as a book build does.
    """
    made = Playground(dict(zip(OPTIONS, (first, second, mode, sync, buffer_sync), strict=True)))
    everything = is_book_build() if run_all is None else run_all
    choices = [made.choice, *COMBINATIONS] if everything else [made.choice]
    with progress_in_cell() as progress:
        for done, choice in enumerate(choices):
            progress(done, len(choices), "Running on two ranks")
            made.results_for(choice, lambda *_: None, threading.Event())
    return made


def _key(choice: Choice) -> str:
    return "/".join(choice[name] for name in OPTIONS)


class Playground(OnDemand):
    script, title = "playground.js", "Playground"

    def __init__(self, choice: Choice) -> None:
        self.choice, self._code = choice, code_for(choice)
        self._results: dict[str, Any] = {}

    def __str__(self) -> str:
        return f"Predict what this step does on two ranks:\n\n{self._code}"

    def menu(self) -> dict[str, Any]:
        codes = {_key(choice): code_for(choice) for choice in COMBINATIONS}
        return {"codes": codes, "otherName": OTHER_NAME[OLD_FLAG]}

    def results(self) -> dict[str, Any]:
        return dict(self._results)

    def results_for(self, choice: Choice, progress: Progress, cancel: threading.Event) -> dict[str, Any]:
        key = _key(choice)
        if key not in self._results:
            progress(0, 1, "Running on two ranks")
            self._results[key] = _describe(play(choice, cancel), choice)
        return {key: self._results[key]}


def _describe(played: Played, choice: Choice) -> dict[str, Any]:
    run = played.run
    why = [finding.summary for finding in run.findings[:1]]
    if played.outcome == "apart":
        why = [f"Nothing raised, and the two ranks' gradients are {played.gradient_gap:.0%} apart."]
    elif played.outcome == "together":
        why = [
            "Both ranks hold the same gradient.",
            *(f"{each} This release lets that pass." for each in why),
        ]
        if "no_grad" in choice.values():
            why.append("But the call under `no_grad()` adds nothing to the gradient.")
    return {
        "outcome": played.outcome,
        "why": " ".join(why) or f"Torch says: {run.error}",
        "timeline": build_timeline(run.trace, run.diagnosis, limit=1),
    }
