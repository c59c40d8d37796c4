"""`compare` on programs: the table, the recommended edit, and the verdict on an edit."""

import json
import sys
from pathlib import Path

import pytest

import ddpviz
from ddpviz.cli import main
from ddpviz.comparison.recommend import _flag_edit
from ddpviz.comparison.wrappers import Wrapper
from ddpviz.trace.events import StackFrame

pytestmark = pytest.mark.usefixtures("empty_folder")

REPORTED = Path(__file__).parents[1] / "scripts" / "reported"
PROGRAMS = REPORTED.with_name("programs")
EXACT, CHANGES, WRONG, FAILS, NA = "exact", "changes-training", "wrong", "fails", "not-applicable"

# Unseeded, in float32, with dropout, a shuffled DataLoader, Adam, and two models with an optimizer each.
GAN = """\
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP


class Both(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *inputs):
        return [self.net(x) for x in inputs] if len(inputs) > 1 else self.net(*inputs)


dist.init_process_group("gloo")
maker = DDP(nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4)))
net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 1))
critic = DDP(net)
optimizers = [torch.optim.Adam(model.parameters(), lr=0.01) for model in (critic, maker)]
for real in torch.utils.data.DataLoader(torch.randn(600, 4), batch_size=6, shuffle=True):
    fake = maker(torch.randn(6, 3))
    critic.zero_grad()
    on_real = critic(real)
    on_fake = critic(fake.detach())
    (F.softplus(-on_real).mean() + F.softplus(on_fake).mean()).backward()
    optimizers[0].step()
    maker.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    optimizers[1].step()
"""
TEACHER = """\
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)  # and so every rank has the same batches


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("scale", torch.full((4,), 2.0))

    def forward(self, x):
        return self.head(self.body(x) * self.scale)


model = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)


def embed(x):
    return model(x).tanh()


optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for views in torch.randn(3, 3, 5, 4):

    def closure():
        optimizer.zero_grad()
        first = embed(views[0])
        second = embed(views[1])
        with torch.no_grad():
            target = model(views[2])
        ((first - target).square().mean() + (second - target).square().mean()).backward()

    optimizer.step(closure)
"""
SECOND = "    on_fake = critic(fake.detach())\n"


def written(folder, source, *replacements):
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    (folder / "train é.py").write_text(source, encoding="utf-8")
    return folder / "train é.py"


def followed(source, edits):
    lines = source.split("\n")
    for edit in sorted(edits, reverse=True):
        assert tuple(lines[edit.line - 1 :][: len(edit.old)]) == edit.old
        lines[edit.line - 1 : edit.line - 1 + len(edit.old)] = edit.new
    return "\n".join(lines)


def verdicts(table):
    return {row.fix: row.verdict for row in table}


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gan")
    return ddpviz.compare(written(folder, GAN), buffer_sync="bump", save=folder / "before.pt")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    fixes = ["no-sync", "bypass-wrapper", "group-norm"]
    return ddpviz.compare(written(folder, TEACHER), "bump", fixes=fixes, save=folder / "before.pt")


def test_every_fix_on_a_gan(gan):
    assert verdicts(gan) == {
        **{"original": FAILS, "sync-off": EXACT, "no-sync": EXACT, "clone-buffers": EXACT},
        **{"sync-batchnorm": CHANGES, "group-norm": CHANGES, "instance-norm": NA, "bypass-wrapper": WRONG},
    }
    assert (gan["sync-off"].buffers_agree, gan["no-sync"].buffers_agree) == (False, True)
    assert gan["sync-off"].collectives < gan["no-sync"].collectives < gan["sync-batchnorm"].collectives
    assert gan.original.run().findings[0].cause == "buffer-broadcast"


def test_the_edit_that_is_shown_is_exact(gan, tmp_path):
    assert gan.recommended == "sync-off"
    for form in (repr(gan), gan._repr_html_()):
        assert "+ critic = DDP(net, broadcast_buffers=False)" in form
    assert len(gan.recommendation.edits) == 1  # the generator is called once, and needs none
    edited = written(tmp_path, followed(GAN, gan.recommendation.edits))
    assert ddpviz.compare(edited, against=gan.saved).verdict == EXACT


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        (["    on_real = c", "    with critic.no_sync():\n        on_real = c"], EXACT),
        (
            [
                "DDP(net)",
                "DDP(Both(net))",
                SECOND,
                "",
                "real = critic(real",
                "real, on_fake = critic(real, fake.detach()",
            ],
            EXACT,
        ),
        (
            [
                SECOND,
                f"    F.softplus(-on_real).mean().backward()\n{SECOND}",
                "(F.softplus(-on_real).mean() + ",
                "(",
            ],
            EXACT,
        ),
        (["critic(real)", "critic(real).detach()"], CHANGES),
        (["    on_real = c", "    with torch.no_grad():\n        on_real = c"], CHANGES),
        (["DDP(net)", "DDP(net, broadcast_buffers=False)", "    optimizers[1].step()", "    break"], CHANGES),
        (["critic(", "critic.module("], WRONG),
        ([], FAILS),
    ],
    ids=["no_sync", "one call", "backward each", "detach", "no_grad", "fewer steps", "module", "no edit"],
)
def test_an_edit_of_the_gan(gan, tmp_path, edit, verdict):
    proof = ddpviz.compare(written(tmp_path, GAN, *edit), against=gan.saved)
    assert proof.verdict == verdict, proof


def test_a_teacher_after_the_last_forward_and_the_same_batch_on_every_rank(teacher, tmp_path):
    assert verdicts(teacher) == {"no-sync": EXACT, "bypass-wrapper": WRONG, "group-norm": NA}
    wrapped, bypassed = teacher.recommendation.edits
    assert wrapped.new == ("        with model.no_sync():", "            first = embed(views[0])")
    assert (bypassed.old[0].strip(), "`model.module`" in bypassed.note) == ("target = model(views[2])", True)
    edited = written(tmp_path, followed(TEACHER, [wrapped]), "model(views", "model.module(views")
    assert ddpviz.compare(edited, against=teacher.saved).verdict == EXACT
    everywhere = written(tmp_path, TEACHER, "model(", "model.module(")
    assert ddpviz.compare(everywhere, against=teacher.saved).verdict == WRONG


def test_the_command_names_the_parameters_that_lost_their_gradient(teacher, tmp_path, capsys):
    script = written(tmp_path, TEACHER, "self.body(x) *", "self.body(x).detach() *")
    assert main(["compare", "--json", "--against", teacher.saved, str(script)]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["verdict"], result["lost"]) == (CHANGES, ["body.weight", "body.bias"])
    written(tmp_path, TEACHER, "* self.scale", "* self.scale.clone()")
    assert main(["compare", "--against", teacher.saved, str(script)]) == 0
    assert capsys.readouterr().out.startswith("exact: ")


def test_a_silently_wrong_gradient_and_its_honest_edits(tmp_path):
    script, saved = REPORTED / "sensor_pairs.py", tmp_path / "before.pt"
    table = ddpviz.compare(script, buffer_sync="preserve", fixes=["sync-off", "no-sync"], save=saved)
    assert (table.original.verdict, table.original.weights_agree) == (WRONG, True)
    assert (verdicts(table), table.recommended) == ({"sync-off": EXACT, "no-sync": EXACT}, "no-sync")
    cloned = written(tmp_path, script.read_text(), "h / self.spread", "h / self.spread.clone()")
    assert [ddpviz.compare(each, against=saved).verdict for each in (script, cloned)] == [WRONG, EXACT]


def test_a_program_that_fails_only_on_older_releases_is_told_so(tmp_path):
    table = ddpviz.compare(written(tmp_path, GAN), "preserve", fixes=["original"])
    assert (table.needs_fix, table.recommended) == (False, None)
    assert "--buffer-sync bump" in repr(table)


def test_same_batches_are_mentioned_and_call_for_none_of_these_fixes(tmp_path):
    seeded = ('dist.init_process_group("gloo")\n', 'dist.init_process_group("gloo")\ntorch.manual_seed(0)\n')
    table = ddpviz.compare(written(tmp_path, GAN, *seeded), buffer_sync="bump", fixes=["sync-off"])
    assert (table.recommended, table["sync-off"].findings) == ("sync-off", [])
    assert sum("on the same batches" in note for note in table.notes) == 1


def test_a_healthy_program_needs_no_fix(capsys):
    assert main(["compare", "--json", "--fix", "sync-off", str(REPORTED / "siamese_resnet.py")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(row["fix"], row["verdict"]) for row in result["rows"]] == [
        ("original", EXACT),
        ("sync-off", EXACT),
    ]
    assert (result["recommended"], result["needs_fix"]) == (None, False)


@pytest.mark.parametrize(
    ("name", "cause", "edit"),
    [
        ("negative_queue", "user-inplace", ["self.queue.T", "self.queue.clone().T"]),
        ("audio_encoder", "unused-parameters", ["Encoder())", "Encoder(), find_unused_parameters=True)"]),
    ],
)
def test_a_fault_that_no_such_fix_addresses_can_still_have_its_edit_proved(tmp_path, name, cause, edit):
    script = REPORTED / f"{name}.py"
    table = ddpviz.compare(script, fixes=["sync-off"], save=tmp_path / "before.pt")
    assert (verdicts(table), table.recommended) == ({"sync-off": FAILS}, None)
    assert cause in repr(table)
    edited = written(tmp_path, script.read_text(), *edit)
    assert ddpviz.compare(edited, against=table.saved).verdict == EXACT


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (['"gloo")', '"gloo")\ntorch.seed()'], "seeds torch with another number"),
        (
            [
                "critic(real)",
                "critic(real) * random.Random().random()",
                "import torch\n",
                "import random, torch\n",
            ],
            "The weights and the inputs were the same",
        ),
        (
            [
                "critic(real)",
                "critic(real + torch.tensor([*os.urandom(24)]).view(6, 4))",
                "import torch\n",
                "import os, torch\n",
            ],
            "forward 2 at train é.py:25 got other inputs",
        ),
        (["DDP(", "("], "wrapped no model in DDP"),
        (["critic.zero_grad()", "critc.zero_grad()"], "NameError"),
    ],
)
def test_a_message_and_no_verdict(tmp_path, capsys, edit, message):
    script, saved = written(tmp_path, GAN, *edit), tmp_path / "before.pt"
    assert main(["compare", "--json", "--fix", "sync-off", "--save", str(saved), str(script)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (json.loads(printed.out)["rows"], saved.exists()) == ([], False)


def test_a_script_gets_its_arguments_and_needs_no_optimizer(tmp_path):
    source = GAN[: GAN.index("optimizers =")] + (
        "import sys\nassert sys.argv[1:] == ['--size', '6']\n"
        "(critic(torch.randn(6, 4)) * critic(torch.randn(6, 4))).sum().backward()\n"
    )
    table = ddpviz.compare(written(tmp_path, source), "--size", 6, buffer_sync="bump", fixes=["sync-off"])
    assert (table.original.verdict, table.recommended, table.steps) == (FAILS, "sync-off", 1)
    assert table["sync-off"].buffers_agree is None  # one step cannot show it
    assert "keeps its own buffers" in table.recommendation.reason


def test_a_cuda_only_command_that_spawns_its_own_ranks(capsys):
    options = ["--json", "--emulate-gpus", "--buffer-sync", "bump", "--fix", "sync-off"]
    assert main(["compare", *options, "--", sys.executable, str(PROGRAMS / "spawned_gan.py")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["verdict"] for row in result["rows"]] == [FAILS, EXACT]
    assert [edit["new"][0].split()[0] for edit in result["edits"]] == ["critic"]
    assert "emulated" in result["setup"]


@pytest.mark.course
def test_the_edit_is_in_the_framework_that_makes_the_wrapper(tmp_path):
    script = PROGRAMS / "accelerate_pairs.py"
    table = ddpviz.compare(script, "bump", emulate_gpus=True, fixes=["sync-off"], save=tmp_path / "before.pt")
    line = table.recommendation.advice.split("`")[1]
    source = f"from accelerate import DistributedDataParallelKwargs\n{script.read_text()}"
    edited = written(tmp_path, source, "Accelerator()", line)
    assert ddpviz.compare(edited, emulate_gpus=True, against=table.saved).verdict == EXACT


def test_a_write_inside_a_checkpoint_is_not_taken_for_the_reference(tmp_path):
    block = "def block(x):\n    h = net[0](x)\n    h += h.sin()\n    return h.tanh()\n"
    edit = [
        "critic = DDP(net)",
        f"critic = DDP(net)\n{block}net.forward = lambda x: net[4](net[1](checkpoint(block, x, use_reentrant=False)))",
    ]
    script = written(tmp_path, f"from torch.utils.checkpoint import checkpoint\n{GAN}", *edit)
    table = ddpviz.compare(script, "preserve", fixes=["sync-off"])
    assert (table.original.verdict, table["sync-off"].verdict, table.recommended) == (WRONG, WRONG, None)


def test_bad_files_and_options_are_named(gan, tmp_path):
    script = written(tmp_path, GAN)
    for options, message in [
        ({"save": script}, "would overwrite"),
        ({"save": tmp_path / "no" / "before.pt"}, "there is no folder"),
        ({"against": script}, "not a file that"),
        ({"against": tmp_path / "before.pt"}, "There is no file"),
        ({"against": gan.saved, "save": gan.saved}, "Leave out save"),
        ({"against": gan.saved, "world_size": 1, "buffer_sync": "preserve"}, "saved with 2 ranks"),
        ({"fixes": ["concatenate"]}, "Choose from: original, sync-off"),
        ({"skew": 1.0}, "only a case"),
    ]:
        with pytest.raises(ValueError, match=message):
            ddpviz.compare(script, **options)
    assert script.read_text(encoding="utf-8") == GAN


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        (
            "é = Wrap(\n    net,\n    device_ids=[0],\n)",
            "é = Wrap(\n    net,\n    device_ids=[0], flag=False,\n)",
        ),
        ("é = Wrap(net, broadcast_buffers=True).train()", "é = Wrap(net, flag=False).train()"),
        ("é = Wrap((net))  # the net", "é = Wrap((net), flag=False)  # the net"),
    ],
)
def test_the_flag_is_added_to_any_spelling_of_the_call(tmp_path, source, edited):
    path = tmp_path / "train.py"
    path.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    wrapper = Wrapper((StackFrame(str(path), 1, "<module>"),), ["Wrap"], "flag", 1, 1)
    assert followed(source, [_flag_edit(wrapper, is_users_call=True)]) == edited
