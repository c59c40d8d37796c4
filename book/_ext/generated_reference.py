"""Sphinx extension: fills the reference's `<!-- generated: KIND WORDS -->` lines from the package itself."""

import argparse
import re
from pathlib import Path

import griffe

import ddpviz
from ddpviz.cli.commands import _parser
from ddpviz.trace.fixes import COMPARED, FIXES

MARKER = re.compile(r"^<!-- generated: ([\w-]+)(.*?) -->$", re.M)
# Names that a reader looks for first. The others follow in the alphabet's order.
FIRST = ["run", "explain", "watch", "load", "Run", "Finding", "compare", "Case"]
CODE_IN_PROSE = re.compile(
    r"`[^`]*`|((?<!\w)--[a-z][\w-]*|\w+=(?:True|False)|\w*_\w+(?:\(\))?|(?<= )\.module)"
)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def marked_up(text):
    """Text that was written for a terminal, with its flags and Python names set as code."""
    return CODE_IN_PROSE.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def sentence(text):
    return marked_up(text[:1].upper() + text[1:].rstrip(".") + ".") if text else ""


def section_of(target):
    if target.is_class and issubclass(getattr(ddpviz, target.name), Exception):
        return "exceptions"
    floor = target.path.split(".")[1]
    if floor == "comparison" or target.name == "Case":
        return "fixes"
    return "course" if floor == "course" else "tool"


def heading(target):
    # `run` and `Run`, or `case` and `Case`, would otherwise share an anchor.
    is_class = target.is_class and target.name[0].isupper() and section_of(target) != "exceptions"
    return f"### The `{target.name}` class" if is_class else f"### `{target.name}`"


def parameters(target, typed):
    written, starred = [], False
    for each in target.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not starred:
            written.append("*")
        starred |= stars == "*" or each.kind.value == "keyword-only"
        annotation = f": {each.annotation}" if typed and each.annotation else ""
        default = "" if stars or each.default is None else f"{' = ' if annotation else '='}{each.default}"
        if each.name != "self":
            written.append(f"{stars}{each.name}{annotation}{default}")
    return written


def signature(target):
    returns = f" -> {target.returns}" if target.is_function and target.returns else ""
    written = parameters(target, typed=True)
    line = f"ddpviz.{target.name}({', '.join(written)}){returns}"
    if len(line) > 80:
        line = f"ddpviz.{target.name}(\n" + "".join(f"    {each},\n" for each in written) + f"){returns}"
    return f"```python\n{line}\n```"


def members(target):
    rows = []
    for name, member in target.members.items():
        if not name.startswith("_") and member.docstring:
            call = f"({', '.join(parameters(member, typed=False))})" if member.is_function else ""
            rows.append([f"`{name}{call}`", " ".join(member.docstring.value.split())])
    return table(["Attribute", "Meaning"], rows) if rows else ""


def api(section):
    package = griffe.load("ddpviz", search_paths=[Path(ddpviz.__file__).parents[1]])
    parts = []
    for name in dict.fromkeys([*FIRST, *sorted(ddpviz.__all__, key=str.lower)]):
        target = package[name].final_target
        if section_of(target) == section:
            is_called = name not in ("Run", "Finding") and section != "exceptions"
            parts += [
                heading(target),
                signature(target) if is_called else "",
                target.docstring.value if target.docstring else "",
                members(target) if target.is_class else "",
            ]
    return "\n\n".join(filter(None, parts))


def commands():
    (subcommands,) = [each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction)]
    return subcommands.choices


def command(name):
    parser = commands()[name]
    parser.color = False  # Python 3.14 colours the usage
    rows = []
    for action in parser._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
            words = [*action.option_strings[:1], *([] if action.nargs == 0 else [value])]
            rows.append([f"`{' '.join(words)}`", sentence((action.help or "") % vars(action))])
    usage = parser.format_usage().removeprefix("usage: ").replace("\n" + " " * len("usage: "), "\n").rstrip()
    parts = [
        f"```text\n{usage}\n```",
        marked_up(parser.description or ""),
        table(["Argument", "Meaning"], rows) if rows else "",
        marked_up(parser.epilog or ""),
    ]
    return "\n\n".join(filter(None, parts))


def compared_fixes():
    return table(["Id", "Fix"], [[f"`{id}`", marked_up(title)] for id, title in COMPARED.items()])


def fix_costs(*ids):
    return table(["Fix", "Cost"], [[marked_up(COMPARED[id]), marked_up(FIXES[id].cost)] for id in ids])


KINDS = {"api": api, "command": command, "compared-fixes": compared_fixes, "fix-costs": fix_costs}


def filled(page):
    return MARKER.sub(lambda found: KINDS[found[1]](*found[2].split()), page)


def fill(app, docname, source):
    if MARKER.search(source[0]):
        source[0] = filled(source[0])
        app.env.note_reread()  # the package may have changed although the page has not


def setup(app):
    app.connect("source-read", fill)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
