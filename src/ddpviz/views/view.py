"""One front end for JupyterLab, the book and a bare page."""

import hashlib
import json
import os
from functools import cache
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from ddpviz.views.bundle import FRAME, WEB, bundle

_FALLBACK_CHARACTERS = 3000
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ margin: 0 auto; padding: .5rem; max-width: 72rem; font-family: system-ui, sans-serif; }}
body:has([data-size="projector"]) {{ max-width: none; }}
h1 {{ margin: .25rem .25rem .5rem; font-size: 1rem; }}
</style>
</head>
<body>
<main>
<h1>{title}</h1>
{body}
</main>
</body>
</html>
"""


class View:
    """A script, the state that it draws, and the same in plain text.

    `script` is a file in web/ (or any path) that exports `draw(element, state)`, which may return a
    function that cleans up. `state` is JSON data or msgspec structs; `draw` must not change it.
    """

    def __init__(self, script: str | Path, state: Any, text: str, title: str = "ddpviz") -> None:
        self.script = WEB / script
        # JSON has no NaN, and UTF-8 has no room for the lone surrogates of an undecodable file name.
        encoded = json.dumps(state, ensure_ascii=False, default=msgspec.to_builtins)
        self.state = json.loads(encoded.encode("utf-8", "replace"), parse_constant=lambda _: None)
        self.text = text.encode("utf-8", "replace").decode()
        self.title = title

    def html(self) -> str:
        """A fragment that needs no kernel and no network. Where scripts are off, it shows the text."""
        code = _front_end(self.script).replace("</", "<\\/")
        key = hashlib.sha256(code.encode()).hexdigest()[:12]
        state = _compact(_pack(self.state)).replace("<", "\\u003c")
        return (
            f'<div class="ddpviz" data-view="{key}">'
            f"<pre>{escape(self.text[:_FALLBACK_CHARACTERS])}</pre>"
            f'<script type="application/json">{state}</script></div>'
            f'<script>{code}.mountStatic("{key}");</script>'
        )

    def page(self) -> str:
        """A whole document in one file."""
        return _PAGE.format(title=escape(self.title), body=self.html())

    def widget(self) -> Any:
        """A widget for an ipywidgets box. Setting its `state` draws it again.

        Replacing the box's child is surer: anywidget drops updates to a model that took over 2 s to load.
        """
        return _widget_class(self.script)(state=self.state)

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        static = {"text/html": self.html(), "text/plain": self.text}
        # JupyterLab runs the HTML's script, and saves it with the notebook. It would prefer a widget, whose
        # model is gone when the notebook is opened again.
        if is_jupyterlab() or not find_spec("anywidget"):
            return static
        live, metadata = self.widget()._repr_mimebundle_(**kwargs)
        return (live | static, metadata) if metadata else live | static

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<View {self.title!r}>"


def is_jupyterlab() -> bool:
    return "JPY_SESSION_NAME" in os.environ


@cache
def _front_end(script: Path) -> str:
    """A JavaScript expression for frame.js's `frontEnd`, bound to this script and its styles."""
    code, css = bundle(FRAME, script)
    return f"(({{ frontEnd, draw }}) => frontEnd(draw, {json.dumps(css)}))({code})"


@cache
def _widget_class(script: Path) -> type:
    try:
        import anywidget
        import traitlets
    except ImportError as error:
        raise ImportError("A live widget needs anywidget: pip install anywidget") from error

    class ViewWidget(anywidget.AnyWidget):
        _esm = f"export default {{ render: {_front_end(script)}.render }};\n"
        state = traitlets.Any().tag(sync=True)

    return ViewWidget


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _pack(state: Any) -> list[Any]:
    """Lists each distinct value once. A list or dict holds the positions of its items. The root is last.

    Ranks, steps and neighbouring runs repeat one another, so this is several times smaller.
    """
    table: list[Any] = []
    positions: dict[str, int] = {}

    def position(value: Any) -> int:
        if isinstance(value, list):
            value = [position(item) for item in value]
        elif isinstance(value, dict):
            value = {key: position(item) for key, item in value.items()}
        found = positions.setdefault(repr(value), len(table))
        if found == len(table):
            table.append(value)
        return found

    position(state)
    return table
