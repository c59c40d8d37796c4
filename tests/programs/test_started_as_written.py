"""Programs as their authors start them, each diagnosed by one command. Causes are model-labelled."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.netns import loopback_only

from ddpviz.cli import main

PROGRAMS = Path(__file__).parents[1] / "scripts" / "programs"
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
NEEDS = {"accelerate_pairs": "accelerate", "trainer_pairs": "transformers", "lightning_gan": "lightning"}
LISTENING = ("launched_siamese", "lightning_gan")  # their launchers open ports of their own
SLOW = {*NEEDS, *LISTENING, "spawned_gan"}  # they import a framework, or start new Pythons


@pytest.fixture
def explain(capfd, monkeypatch):
    monkeypatch.chdir(PROGRAMS)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def call(words, isolated=False):
        words = ["explain", "--json", "--buffer-sync", "bump", *words]
        if isolated:
            command = loopback_only([sys.executable, "-m", "ddpviz", *words])
            status = subprocess.run(command, check=False).returncode
        else:
            status = main(words)
        out, err = capfd.readouterr()
        assert out, err
        report = json.loads(out)
        return status, report, [each for each in report["findings"] if each["severity"] != "note"]

    return call


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in EXPECTED]
)
def test_a_program_gets_its_cause_line_and_advice(explain, name):
    if name in NEEDS and not find_spec(NEEDS[name]):
        pytest.skip(f"needs {NEEDS[name]}")
    expected = EXPECTED[name]
    status, report, faults = explain(expected["arguments"], isolated=name in LISTENING)
    assert report["saw_ddp"]
    if not expected["causes"]:
        assert (status, faults) == (0, [])
        return
    assert status == 1 and faults[0]["cause"] in expected["causes"] and faults[0]["line"] in expected["lines"]
    assert any(expected.get("advice", "") in fix["advice"] for fix in faults[0]["remedies"])
    if "called_from" in expected:
        assert expected["called_from"] in [frame["line"] for frame in faults[0]["stack"]]


# On a GPU today, buffers start at version 0. The resnet and triplet3d reports show one write more.
@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("resnet", [], "[2048]] is at version 3; expected version 2"),
        ("gan", [], "[256]] is at version 3; expected version 2"),
        ("triplet3d", [], "[1024]] is at version 4; expected version 3"),
        ("early_exit", ["--nproc-per-node", "3"], "[128]] is at version 4; expected version 3"),
        ("cyclegan", ["--slurm"], "[512]] is at version 9; expected version 8"),
    ],
)
def test_each_of_the_five_reports(explain, name, flags, message):
    if name == "resnet" and not find_spec("torchvision"):
        pytest.skip("needs torchvision")
    script = f"report_{name}.py"
    status, report, faults = explain(["--emulate-gpus", *flags, script])
    assert (status, faults[0]["cause"]) == (1, "buffer-broadcast") and message in report["error"]
    assert (PROGRAMS / script).read_text().splitlines()[faults[0]["line"] - 1].endswith("# at fault")


def test_on_two_gpus_the_gans_sync_batch_norm_works(explain):
    status, report, faults = explain(["--emulate-gpus", "report_gan.py", "--gpus", "2"])
    assert (status, faults, report["saw_ddp"]) == (0, [], True)


@pytest.mark.slow
def test_lightning_on_emulated_gpus_starts_as_many_ranks_as_it_wants(explain):
    if not find_spec("lightning"):
        pytest.skip("needs lightning")
    status, _, faults = explain(["--emulate-gpus", "--nproc-per-node", "3", "fabric_pairs.py"], isolated=True)
    assert (status, faults[0]["cause"], faults[0]["ranks"]) == (1, "buffer-broadcast", [0])
