"""Edits to the source of a training loop. Each takes its text and returns the new text.

A loop is a function `train` with one `for` in it. It wraps each model on a line of its own,
`name = DDP(net, flag=value)`, and keeps each statement in the `for` on one line.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from textwrap import dedent, indent

Edit = Callable[[str], str]
# Picks forwards by their place among those of one model before one backward: (2, 3) is the second of three.
Choice = Callable[[int, int], bool]

_WRAP = re.compile(r"^    (?P<name>\w+) = DDP\((?P<net>.*?)(?P<flags>(?:, \w+=\w+)*)\)$", re.M)
_BODY = " " * 8


@dataclass(frozen=True)
class _Forward:
    model: str
    line: int  # counted from 0
    start: int  # the column after the model's name
    end: int  # the column after the closing bracket


def chain(*edits: Edit) -> Edit:
    def edit(loop: str) -> str:
        for each in edits:
            loop = each(loop)
        return loop

    return edit


def substitute(old: str, new: str) -> Edit:
    def edit(loop: str) -> str:
        if old not in loop:
            raise ValueError(f"These options do not go together: both change `{old.strip()}`.")
        return loop.replace(old, new)

    return edit


def rewrite(first: str, last: str, new: str) -> Edit:
    """Replace the lines of the loop's body from the one that starts `first` to the one that starts `last`."""

    def edit(loop: str) -> str:
        lines = re.search(
            rf"^{_BODY}(?={re.escape(first)})(?s:.*?)(?<={_BODY}){re.escape(last)}.*\n", loop, re.M
        )
        if lines is None:
            raise ValueError(f"These options do not go together: both change `{first}`.")
        return loop.replace(lines[0], indent(dedent(new).strip("\n") + "\n", _BODY))

    return edit


def define(code: str) -> Edit:
    return lambda loop: f"{dedent(code).strip()}\n\n\n{loop}"


def with_flag(flag: str, value: bool, only: Collection[str] | None = None) -> Edit:
    def rewrap(wrap: re.Match[str]) -> str:
        if only is not None and wrap["name"] not in only:
            return wrap[0]
        setting = f", {flag}={value}"
        flags, found = re.subn(rf", {flag}=\w+", setting, wrap["flags"])
        return f"    {wrap['name']} = DDP({wrap['net']}{flags}{'' if found else setting})"

    return lambda loop: _WRAP.sub(rewrap, loop)


def with_nets_through(function: str) -> Edit:
    return lambda loop: _WRAP.sub(rf"    \g<name> = DDP({function}(\g<net>)\g<flags>)", loop)


def with_wrapper(template: str) -> Edit:
    """Wrap each net in something other than DDP. `{}` stands for the net."""
    return lambda loop: _WRAP.sub(lambda wrap: f"    {wrap['name']} = {template.format(wrap['net'])}", loop)


def with_body_under(context: str) -> Edit:
    def edit(loop: str) -> str:
        head, body, tail = re.split(r"(?<= in batches:\n)|^(?=    return \[)", loop, flags=re.M)
        return f"{head}{_BODY}with {context}:\n{indent(body, '    ')}{tail}"

    return edit


def with_calls(chosen: Choice, after_name: str = "", after_call: str = "") -> Edit:
    """Turn `model(x)` into `model.module(x)` or `model(x).clone()`."""

    def edit(loop: str) -> str:
        lines = loop.split("\n")
        forwards = _forwards(loop, chosen)
        insertions = [(each.line, each.start, after_name) for each in forwards]
        insertions += [(each.line, each.end, after_call) for each in forwards]
        for line, column, text in sorted(insertions, reverse=True):
            lines[line] = lines[line][:column] + text + lines[line][column:]
        return "\n".join(lines)

    return edit


def with_calls_under(chosen: Choice, context: str) -> Edit:
    """Put forwards in a `with` block. `{}` in `context` stands for the model."""

    def edit(loop: str) -> str:
        contexts: dict[int, set[str]] = defaultdict(set)
        for forward in _forwards(loop, chosen):
            contexts[forward.line].add(context.format(forward.model))
        lines = []
        for number, line in enumerate(loop.split("\n")):
            if contexts[number] and contexts[number] != contexts[number - 1]:
                margin = line.removesuffix(line.lstrip())
                lines.append(f"{margin}with {', '.join(sorted(contexts[number]))}:")
            lines.append(f"    {line}" if contexts[number] else line)
        return "\n".join(lines)

    return edit


def _forwards(loop: str, chosen: Choice) -> list[_Forward]:
    models = {wrap["name"] for wrap in _WRAP.finditer(loop)}
    calls = [node for node in ast.walk(ast.parse(loop)) if isinstance(node, ast.Call)]
    groups: dict[tuple[int, str], list[_Forward]] = defaultdict(list)
    backwards = 0
    # A call runs when its bracket closes.
    for call in sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset)):
        match call.func:
            case ast.Attribute(attr="backward"):
                backwards += 1
            case ast.Name(id=name) if name in models:
                forward = _Forward(
                    name, call.lineno - 1, call.col_offset + len(name), call.end_col_offset or 0
                )
                groups[backwards, name].append(forward)
    return [
        forward
        for group in groups.values()
        for place, forward in enumerate(group, 1)
        if chosen(place, len(group))
    ]
