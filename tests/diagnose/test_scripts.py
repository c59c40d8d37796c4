"""Whole training scripts, each with its known cause. Outcomes are measured; causes are model-labelled."""

import json
from pathlib import Path

import pytest
import torch

import ddpviz

SCRIPTS = Path(__file__).parents[1] / "scripts"
CASES = [
    pytest.param(table.parent / f"{name}.py", expected, id=name)
    for table in (SCRIPTS / folder / "expected.json" for folder in ("invented", "reported"))
    for name, expected in json.loads(table.read_text()).items()
]
FURTHER = [
    pytest.param(table.parent / f"{name}.py", expected, id=name)
    for table in (SCRIPTS / folder / "expected.json" for folder in ("further", "cold"))
    for name, expected in json.loads(table.read_text()).items()
]
OUTCOMES = {"silently-wrong": ["ok"], "fails": ["error", "hang"]}
SEVERITIES = {"ok": "note", "silently-wrong": "wrong"}


@pytest.mark.parametrize("buffer_sync", ["bump", "preserve"])
@pytest.mark.parametrize(("script", "expected"), CASES)
def test_script_gets_its_cause_tensor_and_line(script, expected, buffer_sync):
    result = expected[buffer_sync]
    run = ddpviz.explain(script, buffer_sync=buffer_sync, timeout=4 if result == "hang" else 60)

    assert run.outcome in OUTCOMES.get(result, [result])
    if buffer_sync == "bump" and expected.get("versions"):
        assert expected["versions"] in run.error
    assert run.trace.setup in run.text()
    assert run.timeline().state["tracks"]
    if expected["cause"] == "healthy":
        assert run.findings == []
        return
    (finding,) = run.findings
    assert (finding.cause, finding.severity) == (expected["cause"], SEVERITIES.get(result, "error"))
    assert not expected["tensors"] or finding.tensor in expected["tensors"]
    assert expected["line"] in (None, finding.line)
    assert Path(finding.file) == script
    assert script.read_text().split("\n")[finding.line - 1].strip() in finding.explanation
    assert finding.remedies
    assert len(str(finding).split("\n")) <= 15


@pytest.mark.parametrize(("script", "expected"), FURTHER)
def test_further_script_gets_its_cause_and_line(script, expected):
    outcome = expected.get("outcome") or expected["torch-2.9.1"]
    run = ddpviz.explain(script, buffer_sync="bump", timeout=4 if outcome == "hang" else 60)
    if "only_on" in expected and run.outcome == "ok":
        assert torch.__version__ >= "2.10" and run.findings == []
        return

    # Whether a rank raises, aborts or waits for ever after a mismatch depends on the release and on timing.
    is_mismatch = outcome != "ok" and expected["causes"] == ["collective-mismatch"]
    assert run.outcome in (["error", "crash", "hang"] if is_mismatch else [outcome])
    assert run.diagnosis.saw_ddp and run.trace.setup in run.text()
    if not expected["causes"]:
        run.assert_healthy()
        assert not expected.get("beyond") or any("was not checked" in limit for limit in run.limits)
        return
    finding = run.findings[0]
    assert {each.cause for each in run.findings if each.severity == finding.severity} <= set(
        expected["causes"]
    )
    assert outcome == "ok" or len(run.findings) == 1 or script.stem == "entity_links"
    assert finding.severity == expected.get("severity", "wrong" if outcome == "ok" else "error")
    assert finding.line in expected["lines"] and finding.stack[-1].line == finding.line
    assert finding.remedies and expected.get("never_advise") not in [fix.id for fix in finding.remedies]
