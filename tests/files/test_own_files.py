"""A run that ddpviz alters, repeats or cuts short leaves the user's files as they were."""

import http.server
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import pytest
from files.file_operations import tree
from support.netns import loopback_only

import ddpviz
from ddpviz.api.explain import FILES_NOT_KEPT
from ddpviz.cli import main

PROGRAM = """\
import glob, logging, os, shutil, sys, time
from pathlib import Path
import numpy, torch, torch.distributed as dist
from torch import nn

def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{before}
    for step in range(4):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) * model(torch.randn(8, 4))).mean().backward()
        optimizer.step()
{each_step}

class Cached(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        Path(f"cached{{index}}").write_text(str(os.getpid()))
        return index

if __name__ == "__main__":
    main()
"""
RESUMES = """
    earlier = sorted(glob.glob("runs/*"))
    if earlier:
        model.module.load_state_dict(torch.load(sorted(glob.glob(f"{earlier[-1]}/step*"))[-1], mmap=True))
    out = Path(__file__).resolve().parent / "runs" / str(len(earlier))
    dist.barrier()
    if rank == 0:
        out.mkdir(parents=True)
        for old in earlier:
            shutil.rmtree(old)
    dist.barrier()
    logging.basicConfig(filename="train.log", level="INFO", format="%(message)s")
"""
SAVES = """
    logging.info("step %d", step)
    if rank == 0:
        torch.save(model.module.state_dict(), out / "draft")
        os.replace(out / "draft", out / f"step{step}")
        for old in sorted(out.glob("step*"))[:-1]:
            old.unlink()
        numpy.savetxt("losses.txt", [step])
    dist.barrier()
    assert os.listdir(out) == [f"step{step}"] and numpy.loadtxt("losses.txt") == step
    assert open("train.log").read().endswith(f"step {step}\\n" * 2)
    dist.barrier()
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    (tmp_path / "mes expériences").mkdir()
    monkeypatch.chdir(tmp_path / "mes expériences")

    def write(before="", each_step=""):
        parts = (textwrap.indent(textwrap.dedent(part), " " * n) for part, n in ((before, 4), (each_step, 8)))
        Path("train.py").write_text(PROGRAM.format(before=next(parts), each_step=next(parts)))
        return "train.py"

    return write


@pytest.fixture
def server():
    """Serves a data set on loopback, and lists the requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "300000")
            self.end_headers()
            self.wfile.write(b"0123456789" * 30000)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


def test_a_program_that_resumes_numbers_its_runs_and_prunes_gets_a_verdict(write):
    assert FILES_NOT_KEPT not in ddpviz.explain(write(RESUMES, SAVES), buffer_sync="preserve").limits
    before = tree(".")
    assert "runs/0/step3" in before
    table = ddpviz.compare("train.py", buffer_sync="bump")
    assert table.recommended == "sync-off" and repr(table).count(FILES_NOT_KEPT) == 1
    run = ddpviz.explain("train.py", max_steps=3, buffer_sync="preserve")
    assert run.outcome == "ok" and FILES_NOT_KEPT in run.limits
    assert tree(".") == before
    assert main(["explain", "--max-steps", "2", "--keep-files", "--buffer-sync", "preserve", "train.py"]) == 0
    assert "runs/1/step0" in tree(".")


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_write_where_the_ranks_read(write, method):
    before = f"""
        list(torch.utils.data.DataLoader(Cached(), num_workers=1, multiprocessing_context={method!r}))
        dist.barrier()
        assert Path("cached1").read_text() != str(os.getpid())
    """
    assert ddpviz.explain(write(before), max_steps=1, buffer_sync="preserve").outcome == "ok"
    assert os.listdir() == ["train.py"]


@pytest.mark.course
def test_libraries_that_write_from_native_code(write):
    before = """
        import PIL.Image, safetensors.torch, torchvision
        os.mkdir(out := str(rank))
        safetensors.torch.save_file({"a": torch.ones(2)}, f"{out}/model.safetensors")
        assert safetensors.torch.load_file(f"{out}/model.safetensors")["a"].sum() == 2
        torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(f"{out}/model.jit")
        torch.jit.load(f"{out}/model.jit")
        torchvision.utils.save_image(torch.ones(3, 5, 5), "sample.png")
        torchvision.io.write_png(torch.ones(3, 5, 5, dtype=torch.uint8), f"{out}/other.png")
        assert PIL.Image.open(f"{out}/other.png").size == torchvision.io.read_image(f"{out}/other.png").shape[1:]
        numpy.ones(3).tofile(f"{out}/values")
        numpy.memmap(f"{out}/values", float, "r+")[0] = 2
        assert numpy.fromfile(f"{out}/values").sum() == 4
    """
    Path("sample.png").write_text("kept")
    assert ddpviz.explain(write(before), max_steps=1, buffer_sync="preserve").outcome == "ok"
    assert sorted(os.listdir()) == ["sample.png", "train.py"] and Path("sample.png").read_text() == "kept"


def test_a_writer_out_of_reach_is_named_before_any_fix_is_tried(write, capfd):
    Path("best.pt").write_text("old")
    write(
        each_step="rank or step or os.system('echo run >> best.pt')"
    )  # which a run that fails never reaches
    assert main(["compare", "--buffer-sync", "bump", "train.py"]) == 2
    assert "best.pt changed" in capfd.readouterr().err and Path("best.pt").read_text().count("run") == 1
    limits = ddpviz.explain("train.py", max_steps=2, buffer_sync="preserve").limits
    assert FILES_NOT_KEPT not in limits and "best.pt changed" in limits[-1]


@pytest.mark.parametrize(
    "download",
    [
        "import urllib.request; urllib.request.urlretrieve(sys.argv[1], 'data/set')",
        pytest.param(
            "import requests; Path('data/set').write_bytes(requests.get(sys.argv[1]).content)",
            marks=pytest.mark.course,
        ),
    ],
    ids=["urllib", "requests"],
)
def test_a_data_set_is_downloaded_once(write, server, download):
    address, requests = server
    before = f"""
        if rank == 0 and not os.path.exists("data"):
            os.mkdir("data")
            {download}
        dist.barrier()
        assert Path("data/set").read_bytes() == b"0123456789" * 30000
    """
    table = ddpviz.compare(write(before), f"{address}/set", buffer_sync="bump", fixes=["sync-off"])
    assert table.recommended == "sync-off" and requests == ["/set"] and os.listdir() == ["train.py"]


def test_a_trackers_switch_holds_against_the_programs_own_setting(write):
    Path("wandb.py").write_text("import os\ndef init(mode=None): print(mode, os.environ['WANDB_MODE'])")
    write("os.environ['WANDB_MODE'] = 'online'; import wandb; wandb.init(mode='online')")
    for max_steps, printed in ((1, "disabled disabled"), (None, "online online")):
        assert printed in ddpviz.explain("train.py", max_steps=max_steps, buffer_sync="preserve").outputs[0]


def leftovers(folder):
    semaphores = set(Path("/dev/shm").glob("sem.own-files*"))
    return sorted(
        path.name for path in {*Path(folder).iterdir(), *semaphores} if "torchinductor" not in path.name
    )


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "options"), [(signal.SIGKILL, ["--max-steps", "9"]), (signal.SIGINT, [])])
def test_a_command_that_is_ended_in_mid_run_leaves_nothing(write, tmp_path, ending, options):
    before = f"""
        import multiprocessing
        multiprocessing.current_process()._config["semprefix"] = "/own-files"
        queue, manager = multiprocessing.get_context("spawn").Queue(), multiprocessing.get_context("fork").Manager()
        torch.save(model.state_dict(), "latest.pt")
        dist.barrier()
        os.system("touch '{tmp_path}/saved'")
        time.sleep(600)
    """
    write(before)
    Path("latest.pt").write_text("kept")
    command = [sys.executable, "-m", "ddpviz", "explain", *options, "--", "torchrun", "--nproc-per-node", "2"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary,
        subprocess.Popen(
            loopback_only([*command, "train.py"]),
            env=os.environ | {"TMPDIR": temporary},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as explaining,
    ):
        while not (tmp_path / "saved").exists():
            assert explaining.poll() is None
            time.sleep(0.05)
        assert any(name.startswith("sem.") for name in leftovers(temporary))
        explaining.send_signal(ending)
        explaining.wait()
        deadline = time.monotonic() + 30
        while leftovers(temporary) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert leftovers(temporary) == []
    assert (Path("latest.pt").read_bytes() == b"kept") == bool(options)


FRAMEWORKS = """\
import os, torch, lightning, transformers
from torch import nn
from torch.utils.tensorboard import SummaryWriter

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, labels=None):
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch):
        self.log("loss", loss := self(batch["x"])["loss"])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

data = [{"x": torch.ones(4), "labels": 0}] * 8
with SummaryWriter("board") as board:
    board.add_scalar("loss", 1)
assert os.listdir("board")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, log_every_n_steps=1)
trainer.fit(Net(), torch.utils.data.DataLoader(data, 2))
trainer.strategy.barrier()
Net.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
settings = transformers.TrainingArguments(
    "out", use_cpu=True, per_device_train_batch_size=1, save_steps=1, save_total_limit=1, report_to="tensorboard",
    load_best_model_at_end=True, eval_strategy="steps", eval_steps=1, num_train_epochs=1,
)
transformers.Trainer(Net(), settings, train_dataset=data, eval_dataset=data).train()
print("saved", *os.listdir("out"), *os.listdir("lightning_logs"))
"""


@pytest.mark.slow
@pytest.mark.course
def test_lightning_trainer_and_tensorboard(write):
    Path("train.py").write_text(FRAMEWORKS)
    Path("lightning_logs/version_0").mkdir(parents=True)
    Path("out/checkpoint-0").mkdir(parents=True)
    before = tree(".")
    run = ddpviz.explain("train.py", max_steps=100)
    saved = run.outputs[0].rpartition("saved")[2].split()
    assert {"version_0", "version_1", "checkpoint-4"} <= set(saved) and "checkpoint-0" not in saved
    assert tree(".") == before and FILES_NOT_KEPT in run.limits
