"""The reference's generated parts say what the package does."""

import argparse
import ast
import inspect
import re
import runpy
from pathlib import Path

import pytest

import ddpviz
from ddpviz.trace.fixes import COMPARED

pytest.importorskip("griffe")
pytestmark = pytest.mark.course
BOOK = Path(__file__).parents[2] / "book"
generated = runpy.run_path(str(BOOK / "_ext" / "generated_reference.py"))


def page(name):
    return generated["filled"]((BOOK / "reference" / f"{name}.md").read_text("utf-8"))


@pytest.fixture(scope="module")
def api():
    sections = re.findall(r"^### (?:The )?`(\w+)`.*?\n(.*?)(?=^#|\Z)", page("api"), re.S | re.M)
    assert sorted(name for name, _ in sections) == sorted(ddpviz.__all__)
    return dict(sections)


@pytest.mark.parametrize("name", ddpviz.__all__)
def test_the_api_page_gives_the_real_signature(api, name):
    thing = getattr(ddpviz, name)
    if call := re.search(r"```python\nddpviz\.(.*?)\n```", api[name], re.S):
        arguments = ast.parse(f"def {call[1]}: ...").body[0].args
        real = inspect.signature(thing).parameters.values()
        assert [each.arg for each in arguments.args] == [
            each.name for each in real if each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        assert [each.arg for each in arguments.kwonlyargs] == [
            each.name for each in real if each.kind is each.KEYWORD_ONLY
        ]
    else:
        assert inspect.isclass(thing)


def test_every_flag_stands_once_under_its_command():
    sections = dict(re.findall(r"^## ddpviz ([\w-]+)\n(.*?)(?=^## |\Z)", page("commands"), re.S | re.M))
    assert set(sections) == set(generated["commands"]())
    for name, parser in generated["commands"]().items():
        for action in parser._actions:
            if action.option_strings and action.dest != "help" and action.help != argparse.SUPPRESS:
                assert len(re.findall(rf"^\| `{action.option_strings[0]}[ `]", sections[name], re.M)) == 1


def test_the_compare_page_lists_the_catalogue():
    fixes = page("compare").partition("| Id | Fix |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `([\w-]+)` \|", fixes, re.M) == list(COMPARED)
