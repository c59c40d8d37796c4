"""Files that a release wrote for pairs.py, with only the folders taken out of their paths. Never regenerate one."""

import json
from pathlib import Path

import msgspec
import pytest

import ddpviz

pytestmark = pytest.mark.usefixtures("empty_folder")

HERE = Path(__file__).parent


def holds(whole, part):
    """A later format may add fields, and must lose none."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_trace_of_format_2_opens_whole():
    run = ddpviz.load(HERE / "trace-2.json")
    stored = json.loads((HERE / "trace-2.json").read_text("utf-8"))
    assert stored["version"] == 2
    assert holds(msgspec.to_builtins(run.trace), stored["trace"])
    (finding,) = run.findings
    assert (finding.cause, finding.tensor, finding.line) == ("buffer-broadcast", "1.running_mean", 17)
    assert "second = model(right)" in run.text()


@pytest.mark.parametrize(
    ("edit", "verdict"), [(["--fixed"], "exact"), (["--fixed", "--halved"], "changes-training")]
)
def test_saved_gradients_of_format_1_still_judge_an_edit(edit, verdict):
    proof = ddpviz.compare(HERE / "pairs.py", *edit, against=HERE / "gradients-1.pt")
    assert proof.verdict == verdict
