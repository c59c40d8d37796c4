"""Torch's private names are used in internals/ alone, and support.py lists each of them."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ddpviz
from ddpviz.internals import support

PACKAGE = Path(ddpviz.__file__).parent
TABLES = (support.ALWAYS, support.COMPILER, support.GPU_EMULATION, support.OPTIONAL)
LISTED = {name for table in TABLES for row in table.items() for name in re.findall(r"\w+", " ".join(row))}
OWNERS = (
    *(torch, torch._C, torch.autograd, torch.cuda, dist, dist.distributed_c10d, dist.ProcessGroup),
    *(torch.Tensor, torch.nn.BatchNorm1d(1), torch.optim.Optimizer, DistributedDataParallel),
)


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def private_names(source):
    """Each private name that the code reads from another object, and whether it spells out `torch.` there."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            paths = [(node.attr, re.match(r"(torch|dist|nn)\.", ast.unparse(node)))]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            paths = [(module, True) for module in modules if module.startswith("torch.")]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_path = re.fullmatch(r"torch\.[\w.]+", node.value)
            paths = [(node.value, is_path)] if is_path or node.value.isidentifier() else []
        else:
            continue
        for path, is_under_torch in paths:
            yield from ((name, bool(is_under_torch)) for name in path.split(".") if is_private(name))


def torchs_private_names(source):
    return {
        name
        for name, is_under_torch in private_names(source)
        if is_under_torch or name in LISTED or any(hasattr(owner, name) for owner in OWNERS)
    }


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("torch._C.anything()", "_C"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch.overrides import _new_name", "_new_name"),
        ("buffer._version", "_version"),
        ("wrapper._has_rebuilt_buckets", "_has_rebuilt_buckets"),
        ("patched(DDP, '_check_comm_hook', around)", "_check_comm_hook"),
    ],
)
def test_each_way_to_use_a_private_name_is_noticed(code, name):
    assert torchs_private_names(code) == {name}


def test_only_internals_uses_them():
    found = {
        path: names
        for file in PACKAGE.rglob("*.py")
        if not (path := file.relative_to(PACKAGE).as_posix()).startswith("internals/")
        and (names := torchs_private_names(file.read_text(encoding="utf-8")))
    }
    assert found == {}


def test_support_lists_each_one_that_internals_uses():
    files = [file for file in (PACKAGE / "internals").glob("*.py") if file.name != "support.py"]
    used = {name for file in files for name, _ in private_names(file.read_text(encoding="utf-8"))}
    assert used - LISTED == {"_raw", "_raw_saved_", "_saved_"}  # the prefixes of a node's slots


def test_the_installed_torch_has_them():
    for table in (support.ALWAYS, support.COMPILER, support.GPU_EMULATION):
        support.require(table)
    with pytest.raises(ddpviz.UnsupportedTorch, match=r"DistributedDataParallel\._renamed"):
        support.require({"torch.nn.parallel:DistributedDataParallel": "_has_rebuilt_buckets _renamed"})
