"""`ddpviz doctor`: tries what the course needs, and says how to fix what fails."""

import os
import platform
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import psutil

from ddpviz.api.failure import describe_failure
from ddpviz.api.result import Run
from ddpviz.api.run import run_unchecked
from ddpviz.cli import lab
from ddpviz.cli.lessons import source_folder
from ddpviz.cli.terminal import Subparsers
from ddpviz.internals.support import UnsupportedTorch
from ddpviz.launch.caller.processes import METHOD_VARIABLE, start_method
from ddpviz.launch.rank.devices import device
from ddpviz.trace.messages import cure_for, is_inplace_error

ENOUGH_MEMORY = 4 * 10**9
# JupyterLab's half of each, and the package that brings it.
_EXTENSIONS = {
    "@jupyter-widgets/jupyterlab-manager": "jupyterlab-widgets",
    "anywidget": "anywidget",
    "jupyterlab-jupytext": "jupytext",
}


class Line(NamedTuple):
    status: Literal["ok", "note", "FAIL"]
    topic: str
    text: str


def add_parser(commands: Subparsers) -> None:
    parser = commands.add_parser("doctor", help="check that this computer can run the course")
    parser.set_defaults(run=lambda options: doctor())


def doctor() -> int:
    checks: dict[str, Callable[[], Iterator[Line]]] = {
        "Computer": _computer,
        "Ranks": _ranks,
        "Packages": _packages,
        "Widgets": _widgets,
        "Kernel": _kernel,
    }
    failures = 0
    for topic, check in checks.items():
        for line in _guarded(topic, check):
            failures += line.status == "FAIL"
            text = textwrap.indent(line.text, " " * 18).lstrip()
            print(f"{line.status:<6}{line.topic:<12}{text}", flush=True)
    if failures:
        print("\nFix what failed, and run `ddpviz doctor` again.")
        return 1
    print("\nReady. `ddpviz lab` opens the lessons.")
    return 0


def _guarded(topic: str, check: Callable[[], Iterator[Line]]) -> Iterator[Line]:
    try:
        yield from check()
    except UnsupportedTorch as error:
        yield Line("FAIL", "PyTorch", str(error))
    except Exception as error:
        hint = "" if cure_for(str(error)) else "\nIf that gives no hint, install ddpviz in a new environment."
        yield Line("FAIL", topic, str(error).strip() + hint)


def _computer() -> Iterator[Line]:
    yield Line("ok", "Python", f"{platform.python_version()} on {platform.system()}, at {sys.executable}")
    yield Line("ok", "ddpviz", version("ddpviz"))
    free = psutil.virtual_memory().available
    summary = f"{os.cpu_count()} cores, {free / 10**9:.1f} GB of memory free"
    if free < ENOUGH_MEMORY:
        yield Line("note", "Computer", f"{summary}. Close other programs before the larger case studies.")
    else:
        yield Line("ok", "Computer", summary)


def _forwards(rank: int, count: int) -> tuple[float, list[str]]:
    """The sum of the gradients after `count` forwards and one backward, and the GPUs in sight."""
    import torch
    from torch import nn

    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device())
    model = nn.parallel.DistributedDataParallel(layers)
    torch.manual_seed(rank)
    outputs = [model(torch.randn(8, 4, device=device())) for _ in range(count)]
    torch.stack(outputs).exp().mean().backward()
    gradient = sum(float(each.grad.sum()) for each in model.parameters() if each.grad is not None)
    return gradient, [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def _ranks() -> Iterator[Line]:
    if not find_spec("torch"):
        yield Line("FAIL", "PyTorch", f"Not installed. {lab.how_to_install(['torch'])}")
        return
    began = time.perf_counter()
    healthy = run_unchecked(_forwards, 1, timeout=30)
    first = time.perf_counter() - began
    results: list[Any] = healthy.results
    if healthy.outcome != "ok" or results[0] != results[1]:
        yield Line("FAIL", "Ranks", _fix_ranks(healthy))
        return
    yield Line(
        "ok", "Ranks", f"2 ranks started by {start_method()} and agreed on a gradient, in {first:.1f} s"
    )
    gpus = ", ".join(results[0][1]) or "no GPU, and the course needs none"
    yield Line("ok", "Devices", f"{healthy.backend} on {' and '.join(healthy.devices)}; {gpus}")

    own = run_unchecked(_forwards, 2, timeout=30)
    raises = is_inplace_error(own.error)
    if own.outcome != "ok" and not raises:
        yield Line("FAIL", "PyTorch", describe_failure(own.trace))
        return
    behaviour = "raise the in-place error" if raises else "run without the in-place error"
    yield Line("ok", "PyTorch", f"{own.trace.torch_version}: two forwards and one backward {behaviour}")

    failing = own if raises else run_unchecked(_forwards, 2, buffer_sync="bump", timeout=30)
    found = [
        each for each in failing.findings if (each.cause, each.severity) == ("buffer-broadcast", "error")
    ]
    if not found:
        problem = f"The lessons' error was not traced to its buffer (outcome: {failing.outcome})."
        yield Line("FAIL", "Recorder", f"{problem}\nUpgrade ddpviz, or use the course's environment.yml.")
        return
    origin = "with the older behaviour emulated, " if failing.trace.emulated else ""
    yield Line("ok", "Recorder", f"{origin}the error was traced to the broadcast of {found[0].tensor}")
    if find_spec("anywidget"):
        size = len(failing.timeline().page())
        yield Line("ok", "Timeline", f"built from that run, as a page of {size / 1000:.0f} kB")


def _fix_ranks(run: Run) -> str:
    problem = describe_failure(run.trace) if run.outcome != "ok" else "The ranks' gradients differ."
    advice = ["Let Python make connections to 127.0.0.1 in your firewall or VPN."]
    if set(run.devices) != {"cpu"}:
        advice.append("To leave the GPUs out, set CUDA_VISIBLE_DEVICES to -1.")
    if start_method() == "fork":
        advice.append(f"To start ranks without fork, set {METHOD_VARIABLE} to spawn.")
    return "\n".join([problem, *advice])


def _packages() -> Iterator[Line]:
    if missing := lab.missing_packages():
        problem = f"The lessons need {', '.join(missing)}; `ddpviz explain` does not."
        yield Line("FAIL", "Packages", f"{problem}\n{lab.how_to_install(missing)}")
        return
    versions = ", ".join(f"{package} {version(package)}" for package in lab.COURSE_PACKAGES.values())
    yield Line("ok", "Packages", textwrap.fill(versions, 80))
    loading = run_unchecked(_use_torchvision, world_size=1, device="cpu", record=False)
    if loading.outcome != "ok":
        fix = lab.how_to_install(["--upgrade", "torchvision"])
        yield Line("FAIL", "Packages", f"torchvision does not load. {loading.error}\n{fix}")
    yield Line("ok", "Lessons", str(source_folder()))


def _use_torchvision(rank: int) -> None:
    """One that was built for another torch installs well, and fails on import."""
    import torchvision  # noqa: F401


def _widgets() -> Iterator[Line]:
    if not find_spec("jupyterlab"):
        return
    from jupyter_core.paths import jupyter_path
    from jupyterlab_server.config import get_page_config

    page = get_page_config(jupyter_path("labextensions"))
    present = {extension["name"] for extension in page["federated_extensions"]}
    working = present - set(page.get("disabledExtensions", []))
    for name, package in _EXTENSIONS.items():
        if name not in present:
            fix = lab.how_to_install(["--force-reinstall", "--no-deps", package])
            yield Line("FAIL", "Widgets", f"JupyterLab lacks the extension {name}.\n{fix}")
        elif name not in working:
            yield Line("FAIL", "Widgets", f"{name} is switched off. Run: jupyter labextension enable {name}")
    if working >= set(_EXTENSIONS):
        yield Line("ok", "Widgets", "JupyterLab has the extensions for widgets and for Jupytext, switched on")


def _kernel() -> Iterator[Line]:
    if not find_spec("jupyterlab"):
        return
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import KernelManager

    kernels = KernelSpecManager(kernel_dirs=[str(lab.JUPYTER / "kernels")])
    manager = KernelManager(kernel_spec_manager=kernels)
    manager.start_kernel(stderr=subprocess.DEVNULL)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        reply = client.execute_interactive("import ddpviz", timeout=60, output_hook=lambda message: None)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    if reply["content"]["status"] != "ok":
        raise RuntimeError(f"A kernel starts, but cannot import ddpviz: {reply['content']['evalue']}")
    yield Line("ok", "Kernel", "starts on this Python, and imports ddpviz")
