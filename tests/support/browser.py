"""Chromium, a real JupyterLab and axe-core, for the fixtures in tests/browser/conftest.py."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

PATIENCE = 120  # seconds; generous, for a loaded machine
PHONE = {"width": 375, "height": 667}
DESKTOP = {"width": 1280, "height": 1000}


def unavailable(reason):
    """A contributor may lack a browser or a built book. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(*packages):
    if missing := [package for package in packages if not find_spec(package)]:
        unavailable(f'{", ".join(missing)} missing: pip install -e ".[dev]"')


def find_chromium(playwright):
    """$DDPVIZ_CHROMIUM, else one on PATH, else the one that `playwright install chromium` fetches.

    The headless shell has the same engine without the browser's own interface, and takes a third of the time.
    """
    usual = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
    usual.append(playwright.chromium.executable_path)
    chosen = os.environ.get("DDPVIZ_CHROMIUM")
    found = next(filter(None, map(shutil.which, [chosen] if chosen else usual)), None)
    return found or unavailable("no Chromium: put it on PATH, or set DDPVIZ_CHROMIUM to it")


class Watched:
    """A page's script errors, and its requests to any host but this one, which are refused."""

    def __init__(self, page):
        self.errors, self.outside = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        # A pattern is matched by Playwright itself. A function would bring every request to Python.
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1(:\d+)?/)"), self._refuse)

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()


def serious_violations(page, within=".ddpviz"):
    """What axe-core finds serious or critical, as readable lines."""
    require("axe_playwright_python")
    from axe_playwright_python.sync_playwright import Axe

    # A value that is still fading in has no fixed contrast.
    page.evaluate(
        """() => [document, ...[...document.querySelectorAll(".ddpviz")].map((view) => view.shadowRoot)]
            .flatMap((root) => root?.getAnimations() ?? [])
            .filter((animation) => animation.effect.getComputedTiming().endTime < Infinity)
            .forEach((animation) => animation.finish())"""
    )
    return [
        f"{violation['id']}: {node['target']} {node['failureSummary']}"
        for violation in Axe().run(page, context=within).response["violations"]
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"]
    ]


def is_dark(view):
    colour = view.locator(".frame").evaluate("frame => getComputedStyle(frame).backgroundColor")
    return int(colour.split("(")[1].split(",")[0]) < 128


class Lab:
    """`ddpviz lab` on a folder of its own, with none of the user's Jupyter settings."""

    def __init__(self, home, *more_options):
        self.folder, self._token, self._log = home / "lessons", secrets.token_hex(16), home / "lab.log"
        places = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
        environment = os.environ | {name: str(home / name) for name in places}
        environment |= {"JUPYTER_TOKEN": self._token, "JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
        options = ["--no-browser", "--allow-root", "--port=0", "--expose-app-in-browser"]
        # Without these, the server itself would ask other hosts for news, updates and extensions.
        options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
        options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", *more_options]
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "ddpviz", "lab", str(self.folder), *options]
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            self.url = self._wait_for_address(home / "JUPYTER_RUNTIME_DIR")
        except BaseException:
            self.stop()
            raise

    def _wait_for_address(self, runtime):
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            for info in runtime.glob("jpserver-*.json"):
                try:
                    return f"http://127.0.0.1:{json.loads(info.read_text())['port']}"
                except ValueError:  # still being written
                    pass
            time.sleep(0.1)
        raise RuntimeError(f"JupyterLab did not start:\n{self._log.read_text()}")

    def stop(self):
        self._process.terminate()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def end_kernels(self):
        for session in json.loads(self.call("GET", "sessions")):
            self.call("DELETE", f"sessions/{session['id']}")

    def call(self, method, path):
        headers = {"Authorization": f"token {self._token}"}
        request = Request(f"{self.url}/api/{path}", method=method, headers=headers)
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            return response.read()

    def write(self, name, *cells):
        """A notebook with these code cells. Returns its name."""
        import nbformat

        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        # Tests share the folder. Jupytext would not open a notebook that is newer than an earlier one's .py.
        with (self.folder / name).open("x", encoding="utf-8") as file:
            nbformat.write(notebook, file)
        return name

    def open(self, page, name):
        """Double-click a file in a fresh workspace, as a learner would, and wait for its kernel."""
        page.goto(f"{self.url}/lab/workspaces/{secrets.token_hex(4)}?token={self._token}")
        page.wait_for_function("window.jupyterapp")
        page.evaluate("jupyterapp.restored")
        page.locator(".jp-DirListing-item").filter(
            has=page.get_by_text(Path(name).name, exact=True)
        ).dblclick()
        page.wait_for_function(
            """name => {
                const panel = jupyterapp.shell.currentWidget;
                const kernel = panel?.sessionContext?.session?.kernel;
                // JupyterLab can miss a new kernel's first status, and would never ask again.
                if (kernel?.connectionStatus === "connected" && kernel.status !== "idle") kernel.requestKernelInfo();
                return panel?.context?.path === name && panel.context.isReady && kernel?.status === "idle";
            }""",
            arg=name,
            polling=500,
        )
        return Notebook(page)


class Notebook:
    """The notebook that is open in a page."""

    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }", [name, arguments]
        )

    def cells(self):
        return self.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")

    def run_all(self):
        """Run every cell, and fail if one raised."""
        self.command("notebook:run-all-cells")
        outputs = [output for cell in self.cells() for output in cell.get("outputs", [])]
        assert not [output["evalue"] for output in outputs if output["output_type"] == "error"]

    def output_of(self, source):
        """Scroll to the first code cell that is, or else holds, `source`. Returns its output area."""
        code = {at: cell["source"] for at, cell in enumerate(self.cells()) if cell["cell_type"] == "code"}
        index = min((at for at in code if source in code[at]), key=lambda at: code[at] != source)
        self.page.evaluate("at => jupyterapp.shell.currentWidget.content.scrollToItem(at, 'start')", index)
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"] .jp-OutputArea')

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def use_theme(self, dark):
        self.command("apputils:change-theme", theme="JupyterLab Dark" if dark else "JupyterLab Light")
        self.page.wait_for_selector(f'body[data-jp-theme-light="{str(not dark).lower()}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
