"""`ddpviz lab`: puts the lessons in a folder, and opens JupyterLab on it."""

import argparse
import os
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from ddpviz.cli.lessons import FIRST_PAGE, copy_lessons, learners_folder, source_folder
from ddpviz.cli.terminal import CommandError, Subparsers

# Import name, and the name to install it by.
COURSE_PACKAGES = {
    "jupyterlab": "jupyterlab",
    "jupytext": "jupytext",
    "anywidget": "anywidget",
    "ipywidgets": "ipywidgets",
    "matplotlib": "matplotlib",
    "sklearn": "scikit-learn",
    "torchvision": "torchvision",
}

JUPYTER = Path(__file__).with_name("jupyter")  # settings for this one JupyterLab, not the user's others


def add_parser(commands: Subparsers) -> None:
    parser = commands.add_parser(
        "lab",
        help="open the lessons in JupyterLab",
        usage="ddpviz lab [DIR] [JUPYTERLAB OPTIONS...]",
        description="Copy the lessons to DIR and open them. Files that you have changed are left alone.",
        epilog="Options such as --no-browser and --port 9000 are passed on to JupyterLab.",
    )
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="default: ddpviz-lessons, in the clone or else in the working folder",
    )
    parser.set_defaults(run=lambda options: lab(options.folder, options.passed_on))


def split_off_jupyters_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the words into ddpviz's and JupyterLab's, so that the 9000 of `--port 9000` is not taken for DIR."""
    if words[:1] != ["lab"] or {"-h", "--help"} & set(words):
        return words, []
    own = 2 if words[1:] and not words[1].startswith("-") else 1
    return words[:own], words[own:]


def lab(folder: Path | None, options: list[str]) -> int:
    if missing := missing_packages():
        raise CommandError(f"The lessons need {', '.join(missing)}. {how_to_install(missing)}")
    address = _loopback_option(options)
    # JupyterLab would take it for a file to open, and the lessons would go somewhere else.
    if folder is None and options[-2:-1] == ["--no-browser"] and not options[-1].startswith("-"):
        raise CommandError(f"Name the folder before the options: ddpviz lab {options[-1]} --no-browser")
    folder = learners_folder(folder)
    if folder != source_folder():  # which authors open by name, to edit the lessons themselves
        try:
            copied, kept = copy_lessons(folder)
        except OSError as error:
            raise CommandError(f"Cannot put the lessons in {folder}: {error.strerror or error}.") from None
        print(f"The lessons are in {folder} ({len(copied)} files copied now).", flush=True)
        if kept:
            print(f"Left as they are, though they differ from the originals: {', '.join(kept)}")
            print("`ddpviz reset LESSON` gives you the original, and keeps your copy.", flush=True)
    os.chdir(folder)
    command = [sys.executable, "-m", "jupyterlab", *address, f"--ServerApp.root_dir={folder}"]
    command += [f"--LabApp.default_url=/lab/tree/{FIRST_PAGE}", *options]
    if sys.platform == "win32":  # which has no true exec
        return subprocess.call(command, env=jupyter_environment())
    os.execve(sys.executable, command, jupyter_environment())


def jupyter_environment() -> dict[str, str]:
    """The environment in which Jupyter finds ddpviz's settings and kernel before the user's."""
    first = {
        "JUPYTER_CONFIG_PATH": JUPYTER,
        "JUPYTER_PATH": JUPYTER,
        "PATH": sysconfig.get_path("scripts"),  # for `!ddpviz` in a cell, where nothing was activated
    }
    return dict(os.environ) | {
        name: os.pathsep.join(filter(None, (str(ours), os.environ.get(name)))) for name, ours in first.items()
    }


def missing_packages() -> list[str]:
    return [package for module, package in COURSE_PACKAGES.items() if not find_spec(module)]


def how_to_install(packages: list[str]) -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if "torchvision" in packages and find_spec("torch"):
        # The newest torchvision would replace the installed torch with its own.
        packages = [*packages, f"torch=={version('torch').partition('+')[0]}"]
    return f"Run: {python} -m pip install {' '.join(packages)}"


def _loopback_option(options: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(prog="ddpviz lab", add_help=False, allow_abbrev=False)
    parser.add_argument("--ip", "--ServerApp.ip", "--LabApp.ip", "--NotebookApp.ip")
    address = parser.parse_known_args(options)[0].ip
    if address is None:
        return ["--ServerApp.ip=127.0.0.1"]  # whatever the user's Jupyter settings say
    if address not in ("127.0.0.1", "::1", "localhost"):
        raise CommandError(
            f"It listens on loopback only, so not on {address!r}. "
            "From another computer, forward the port: ssh -L 8888:127.0.0.1:8888 HOST"
        )
    return []
