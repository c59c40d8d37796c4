"""The code that turns the broadcast off, taken from every place that shows it, and run on a real old torch."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import ddpviz
from ddpviz.course.cases.reported_cases import NAMES
from ddpviz.course.widgets.playground.combinations import code_for
from ddpviz.internals.buffer_broadcast import broadcast_flag
from ddpviz.trace.fixes import advise

pytestmark = [pytest.mark.course, pytest.mark.usefixtures("empty_folder")]

HAS_NEW_FLAG = broadcast_flag() == "forward_sync_buffers"
HEAD = """\
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
left, right = torch.randn(2, 8, 4)
"""
STEP = """\
model = DDP(net)
(model(left) - model(right)).square().mean().backward()
optimizer.step()
"""
# One rank is enough, as the broadcast writes even then.
RUN_EACH = """
import json, sys
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
errors = {}
for name, code in json.load(sys.stdin).items():
    try:
        exec(code, {})
    except Exception as error:
        errors[name] = str(error)
print(json.dumps(errors))
"""


def wrapped_with(text):
    """The step, with the argument that `text` gives."""
    (argument,) = set(re.findall(r"\w+_buffers=False", text))
    return STEP.replace("DDP(net)", f"DDP(net, {argument})")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "train.py"
    path.write_text(HEAD + STEP)
    return path


@pytest.fixture(scope="module")
def shown(script, empty_folder):
    """For each place: the text that a reader sees, and the step as it has them write it."""
    case = ddpviz.Case(
        model=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
        batch=lambda rank, step: torch.randn(2, 8, 4),
        loss=lambda net, batch: (net(batch[0]) - net(batch[1])).square().mean(),
    )
    texts, steps = {"decoder": advise("sync-off")[0].advice}, {}
    for behaviour in ("bump", "preserve"):
        run = ddpviz.explain(script, buffer_sync=behaviour)
        texts[f"explain {behaviour}"] = run.text()
        texts[f"picture {behaviour}"] = run.picture().page()
        choice = {"first": "plain", "second": "plain", "mode": "train", "sync": "off"}
        steps[f"playground {behaviour}"] = code_for(choice | {"buffer_sync": behaviour})
        # The explorer shows the diffs of this table.
        diff = ddpviz.compare(case, behaviour, fixes=["sync-off"], device="cpu")["sync-off"].diff
        steps[f"explorer {behaviour}"] = wrapped_with(diff)
    table = ddpviz.compare(script, buffer_sync="bump", fixes=["sync-off"])
    (edit,) = table.recommendation.edits
    texts["compare"], steps["compare's edit"] = repr(table), STEP.replace(*edit.old, *edit.new)
    steps |= {name: wrapped_with(ddpviz.case(name).code("sync-off")) for name in NAMES}
    steps["cyclegan's repair"] = wrapped_with(ddpviz.case("cyclegan").code("repair"))
    return texts, steps | {place: wrapped_with(text) for place, text in texts.items()}


def test_the_code_shown_cures_a_torch_that_has_the_error(shown, tmp_path):
    python = os.environ.get("DDPVIZ_OLD_PYTHON") or pytest.skip("DDPVIZ_OLD_PYTHON is not set")
    steps = shown[1] | {"unfixed": STEP}
    codes = json.dumps({place: HEAD + step for place, step in steps.items()})
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ}
    printed = subprocess.check_output(
        [python, "-c", RUN_EACH], input=codes, text=True, cwd=tmp_path, env=environment
    )
    errors = json.loads(printed)
    assert "modified by an inplace operation" in errors.pop("unfixed")
    assert errors == {}


def test_each_place_gives_the_old_name_and_mentions_the_new_one_once(shown):
    texts, steps = shown
    assert [place for place, step in steps.items() if "broadcast_buffers=False" not in step] == []
    for place, text in texts.items():
        assert text.count("forward_sync_buffers") == 1 or place.startswith("picture"), place


def test_a_run_on_the_installed_torch_gives_that_torchs_name(script):
    advice = ddpviz.explain(script).findings[0].remedies[0].advice
    assert f"{broadcast_flag()}=False" in advice
    assert advice.count("broadcast_buffers") == advice.count("forward_sync_buffers") == 1


@pytest.mark.skipif(not HAS_NEW_FLAG, reason="this torch has one name only")
def test_an_emulated_release_neither_warns_of_its_own_name_nor_seems_to_take_the_new_one(tmp_path):
    def run(flag):
        (tmp_path / "train.py").write_text(HEAD + wrapped_with(f"{flag}=False"))
        return ddpviz.explain(tmp_path / "train.py", buffer_sync="bump")

    old, new = run("broadcast_buffers"), run("forward_sync_buffers")
    assert (old.outcome, old.limits, old.outputs) == ("ok", [], ["", ""])
    assert new.outcome == "ok" and "TypeError. For those, write `broadcast_buffers=False`" in new.text()
    assert "built with `forward_sync_buffers=False`" in new.picture("wrapper").page()
