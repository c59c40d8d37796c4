"""The documented interface, used as the README and the reference show it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpviz
from ddpviz.cli import main

pytestmark = pytest.mark.usefixtures("empty_folder")

SCRIPTS = Path(__file__).parent / "scripts" / "reported"
FINDING_KEYS = "cause severity module tensor tensors ranks file line summary explanation remedies"


def test_from_python(tmp_path):
    def step(rank):
        model = DistributedDataParallel(nn.BatchNorm1d(3))
        (model(torch.randn(4, 3)) + model(torch.randn(4, 3))).sum().backward()

    run = ddpviz.run(step, world_size=2, buffer_sync="bump", device="cpu", timeout=60)
    (finding,) = run.findings
    assert (run.outcome, finding.cause, finding.severity) == ("error", "buffer-broadcast", "error")
    assert finding.tensor in run.timeline().text
    run.save(tmp_path / "run.json")
    (loaded,) = ddpviz.load(tmp_path / "run.json").findings
    assert (loaded.summary, loaded.line, loaded.remedies) == (finding.summary, finding.line, finding.remedies)

    fix = finding.remedies[0].id
    assert ddpviz.compare(ddpviz.case("gan"), "bump", fixes=[fix])[fix].verdict == "exact"


def test_from_the_command_line(tmp_path, capfd):
    page = tmp_path / "page.html"
    flags = [
        "--nproc-per-node",
        "2",
        "--buffer-sync",
        "bump",
        "--timeout",
        "60",
        "--max-steps",
        "2",
        "--json",
    ]
    assert main(["explain", *flags, "--html", str(page), str(SCRIPTS / "sensor_pairs.py")]) == 1
    report = json.loads(capfd.readouterr().out)
    assert report["outcome"] == "error" and "inplace operation" in report["error"]
    (finding,) = report["findings"]
    assert set(FINDING_KEYS.split()) <= set(finding)
    assert all({"id", "advice", "cost"} <= set(fix) for fix in finding["remedies"])
    assert {"sync-off", "clone-buffers"} <= {fix["id"] for fix in finding["remedies"]}
    assert page.read_text("utf-8").startswith("<!doctype html>")

    healthy = ["--nproc_per_node", "2", "--buffer-sync", "preserve", str(SCRIPTS / "siamese_resnet.py")]
    assert main(["explain", *healthy]) == 0
    assert main(["explain", str(tmp_path / "missing.py")]) == 2
