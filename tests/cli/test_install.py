"""ddpviz as a stranger gets it: from a wheel or a git URL, into a new environment outside the checkout."""

import ipaddress
import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest
from support.kernel import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.course,
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX paths"),
]

ROOT = Path(__file__).resolve().parents[2]
EXTRAS = ("jupyter", "jupytext", "anywidget", "ipy", "matplotlib", "sklearn", "scikit", "torchvision", "nb")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, with the litter that using it leaves."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "notebooks"):
        # Another process may be writing its byte code, under a name that lasts a moment.
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc.*"))
    for name in ("pyproject.toml", "README.md", ".gitignore", *(path.name for path in ROOT.glob("LICENSE*"))):
        shutil.copy(ROOT / name, folder)
    (folder / "notebooks" / "01_two_forwards.ipynb").write_text("{}")
    call("git", "init", "--quiet", cwd=folder)
    call("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    call("git", *identity, "commit", "--quiet", "--message", "Test", cwd=folder)
    return folder


def install(folder, requirement, without=()):
    """A new environment that borrows this one's libraries, as torch is too large to fetch again."""
    venv.create(folder / "env", symlinks=True)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for libraries in site.getsitepackages():
        for path in Path(libraries).glob("*"):
            if not path.name.lower().startswith(("ddpviz", *without)) and not (borrowed / path.name).exists():
                (borrowed / path.name).symlink_to(path)
    (packages,) = folder.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(str(borrowed))
    python = folder / "env" / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)
    assert call(python, "-c", "import ddpviz; print(ddpviz.__file__)", cwd=folder).startswith(str(packages))
    return python.with_name("ddpviz")


@contextmanager
def lab(ddpviz, home, *words):
    """Runs `ddpviz lab`, and gives its process and a way to ask its server."""
    # The borrowed JupyterLab keeps its pages in the environment that it came from.
    shared = Path(sys.prefix, "share", "jupyter")
    variables = {"HOME": home, "JUPYTER_PATH": shared, "JUPYTERLAB_DIR": shared / "lab"}
    variables |= {
        "JUPYTER_RUNTIME_DIR": home / "runtime",
        "JUPYTER_CONFIG_PATH": Path(sys.prefix, "etc", "jupyter"),
    }
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = psutil.Popen([ddpviz, "lab", *words, "--no-browser", "--port", "0"], cwd=home, env=environment)
    try:
        note = home / "runtime" / f"jpserver-{process.pid}.json"
        wait_until(
            lambda: process.poll() is not None or (note.exists() and note.stat().st_size), "JupyterLab"
        )
        server = json.loads(note.read_text())

        def get(path, put=None):
            headers = {"Authorization": f"token {server['token']}"}
            request = Request(server["url"] + path, put, headers, method="PUT" if put else "GET")
            return build_opener(ProxyHandler({})).open(request, timeout=100)

        wait_until(lambda: process.net_connections(), "JupyterLab to listen")
        yield process, get
    finally:
        process.terminate()
        process.wait()


def test_from_a_wheel_the_lessons_are_copied_opened_and_run(repository, tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith((".ipynb", ".pyc"))]
    ddpviz = install(tmp_path, wheel)
    folder = tmp_path / "mes leçons"
    with lab(ddpviz, tmp_path, "mes leçons") as (process, get):
        assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in process.net_connections())
        assert get("").url.split("?")[0].endswith("/lab/tree/00_start_here.py")
        settings = json.load(get("lab/api/settings/@jupyterlab/docmanager-extension:plugin"))
        assert settings["schema"]["properties"]["defaultViewers"]["default"] == {
            "python": "Jupytext Notebook"
        }
        lesson = json.load(get("api/contents/01_two_forwards.py?type=notebook"))["content"]
        get(
            "api/contents/01_two_forwards.py",
            put=json.dumps({"type": "notebook", "content": lesson}).encode(),
        )
        assert (folder / "01_two_forwards.ipynb").exists()
        kernel_environment = process.environ()

    def scripts(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.py")}

    assert scripts(folder) == scripts(repository / "notebooks")
    command = (ddpviz.with_name("python"), "-m", "jupytext", "--to", "ipynb", "--execute", "--output", "-")
    executed = call(*command, "01_two_forwards.py", cwd=folder, env=kernel_environment)
    outputs = json.dumps([cell.get("outputs") for cell in json.loads(executed)["cells"]])
    assert "modified by an inplace operation" in outputs and "jupyter.widget-view" in outputs


def test_from_a_git_url_explain_works_without_the_course_extras(repository, tmp_path):
    ddpviz = install(tmp_path, f"git+{repository.as_uri()}", without=EXTRAS)
    script = ROOT / "tests" / "scripts" / "reported" / "sensor_pairs.py"

    def attempt(*words):
        return subprocess.run([ddpviz, *words], cwd=tmp_path, capture_output=True, text=True)

    explained = attempt("explain", "--json", "--html", "timeline.html", script)
    assert explained.returncode == 1, explained.stderr
    assert json.loads(explained.stdout)["findings"][0]["cause"] == "buffer-broadcast"
    assert (tmp_path / "timeline.html").stat().st_size > 10_000
    assert list(tmp_path.glob("env/lib/*/site-packages/ddpviz/lessons/01_two_forwards.py"))
    refused = attempt("lab")
    assert refused.returncode == 2 and "pip install jupyterlab jupytext" in refused.stderr
