"""Builds .venv with what a task needs, and runs the task: `python tasks.py lab`. `make lab` calls this.

It uses only the standard library, and syntax that an old Python can read far enough to say that it is too old.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(BIN / "python")
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
CONDA = "conda env create -f environment.yml && conda activate ddpviz && ddpviz lab"

_BOOK = "build . --config book/_config.yml --toc book/_toc.yml --path-output book -W --keep-going"
# A third worker uses two cores while a test waits for a hang. A file stays on one, so its fixtures are made once.
_PYTEST = ["python", "-m", "pytest", "-n", "3", "--dist", "loadfile"]
# Each task's extra in pyproject.toml, and its commands. Further arguments go to the last command.
TASKS = {
    "lab": ("course", [["ddpviz", "lab"]]),
    "test": ("all-tests", [[*_PYTEST, "-m", "not slow"]]),
    "test-slow": ("all-tests", [[*_PYTEST, "-m", "slow"]]),
    "lint": (
        "lint",
        [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports"]],
    ),
    "book": ("book", [["jupyter-book", *_BOOK.split()]]),
    "bench": ("bench", [["python", "benchmarks/run.py"]]),
    "install": ("dev", []),
}


def main(arguments):
    if not arguments or arguments[0] not in TASKS:
        sys.exit("Usage: python tasks.py {" + ",".join(TASKS) + "} [--cpu] [ARGUMENTS...]")
    extra, commands = TASKS[arguments[0]]
    install(extra, cpu_only="--cpu" in arguments)
    environment = dict(os.environ, PATH=str(BIN) + os.pathsep + os.environ.get("PATH", ""))
    for command in commands:
        further = [word for word in arguments[1:] if word != "--cpu"] if command is commands[-1] else []
        words = [str(BIN / command[0]), *command[1:], *further]
        if command is commands[-1] and os.name != "nt":  # so that Ctrl-C is the task's own to handle
            os.chdir(ROOT)
            os.execve(words[0], words, environment)
        status = subprocess.call(words, cwd=ROOT, env=environment)
        if status:
            sys.exit(status)


def install(extra, cpu_only):
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + str(ROOT).encode()).hexdigest()
    stamps = [VENV / (".installed-" + name) for name in (extra, "dev")]
    is_usable = is_new_enough(PYTHON)
    if is_usable and any(stamp.is_file() and stamp.read_text() == wanted for stamp in stamps):
        return
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit(
            "PyPI has no PyTorch newer than 2.2 for an Intel Mac, or for an Intel Python on a newer Mac, "
            "and ddpviz needs 2.4.\nconda-forge has one. Run:\n    " + CONDA
        )
    uv = shutil.which("uv")
    if not (is_usable and (uv or succeeds(PYTHON, "-m", "pip", "--version"))):
        create_venv(uv)
    pip = [uv, "pip", "install", "--python", PYTHON] if uv else [PYTHON, "-m", "pip", "install"]
    if cpu_only:
        require([*pip, "--index-url", CPU_INDEX, "torch", "torchvision"])
    elif sys.platform == "linux" and not shutil.which("nvidia-smi"):
        print(
            "PyTorch comes with 3 GB of CUDA. To do without, stop this and add --cpu (with make, CPU=1).",
            flush=True,
        )
    require([*pip, "--editable", ".[" + extra + "]"])
    stamps[0].write_text(wanted)


def create_venv(uv):
    """It replaces one that is half built, or whose Python has gone or is too old."""
    names = [sys.executable, *("python3." + str(minor) for minor in range(14, 9, -1))]
    python = next(filter(is_new_enough, names), None)
    if not (python or uv):
        sys.exit(
            "ddpviz needs Python 3.10 or later, and this is " + platform.python_version() + ". "
            "Install a newer one, or uv, which fetches its own, or run:\n    " + CONDA
        )
    if VENV.is_dir() and any(VENV.iterdir()) and not (VENV / "pyvenv.cfg").is_file():
        sys.exit(str(VENV) + " is not a virtual environment. Move it away, and run this again.")
    shutil.rmtree(VENV, ignore_errors=True)
    require(
        [uv, "venv", "--seed", "--python", python or "3.12", str(VENV)]
        if uv
        else [python, "-m", "venv", str(VENV)]
    )


def is_new_enough(python):
    return succeeds(python, "-c", "import sys; sys.exit(sys.version_info < (3, 10))")


def succeeds(*command):
    try:
        return subprocess.call(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) == 0
    except OSError:
        return False


def require(command):
    if subprocess.call(command, cwd=ROOT):
        sys.exit("That step failed, for the reason above. Fix it and run this again: it goes on from there.")


if __name__ == "__main__":
    main(sys.argv[1:])
