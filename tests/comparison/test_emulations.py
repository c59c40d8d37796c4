"""Each emulation against a torch that really behaves so. $DDPVIZ_OTHER_PYTHON names its interpreter."""

import os
import pickle
import re
import subprocess

import msgspec
import pytest

import ddpviz
from ddpviz.course.cases.reported_cases import NAMES

OTHER = os.environ.get("DDPVIZ_OTHER_PYTHON")
BEHAVIOURS = ("bump", "preserve")

pytestmark = [
    pytest.mark.course,
    pytest.mark.skipif(
        not OTHER, reason="set DDPVIZ_OTHER_PYTHON to a Python whose torch broadcasts the other way"
    ),
]

# Pickled, since a saved trace leaves out the inputs' values and shortens its paths.
RECORD_ALL = """
import pathlib, pickle, sys, ddpviz
for name in sys.argv[2:]:
    for behaviour in ("bump", "preserve"):
        trace = ddpviz.case(name).run(behaviour, device="cpu", steps=1).trace
        pathlib.Path(sys.argv[1], f"{name}-{behaviour}").write_bytes(pickle.dumps(trace))
"""
# Releases round differently, and the values are float32 samples.
SAMPLES = {"values", "before", "after"}
CHECKSUMS = {"values", "loss"}  # of random numbers, which any rounding changes


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    subprocess.run([OTHER, "-c", RECORD_ALL, folder, *NAMES], check=True, cwd=folder)
    return folder


def assert_same(ours, theirs, path=()):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours.keys() - (CHECKSUMS if ours.get("kind") == "noise" else set()):
            assert_same(ours[key], theirs[key], (*path, key))
    elif path[-1] in SAMPLES:
        scale = max((abs(value) for value in theirs if value), default=0)
        assert ours == pytest.approx(theirs, abs=0.02 * scale + 1e-4), path
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), path
        for place, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(one, other, (*path, place))
    elif path[-1] == "file":
        assert re.split("site-packages|ddpviz", ours)[-1] == re.split("site-packages|ddpviz", theirs)[-1], (
            path
        )
    elif path[-1] == "error":
        assert ours.split(" Hint:")[0] == theirs.split(" Hint:")[0], path
    else:
        assert ours == theirs, path


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
@pytest.mark.parametrize("name", NAMES)
def test_the_emulation_agrees_event_by_event(theirs, name, behaviour):
    here = ddpviz.case(name).run(behaviour, device="cpu", steps=1).trace
    there = pickle.loads((theirs / f"{name}-{behaviour}").read_bytes())
    assert here.emulated != there.emulated, "DDPVIZ_OTHER_PYTHON has the same behaviour installed"
    assert here.outcome == there.outcome == ("error" if behaviour == "bump" else "ok")
    for ours, other in zip(here.ranks, there.ranks, strict=True):
        assert len(ours.events) > 20
        assert_same(msgspec.to_builtins(ours.events), msgspec.to_builtins(other.events), (ours.rank,))
