"""How large a run's pictures are, and how quickly each step of them is drawn."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from common import Result, Unavailable

import ddpviz

# Moves each slider through all its values, in each tab. Reading a height forces the layout that a step causes.
_STEP_THROUGH = """async ({ shadowRoot: root }) => {
    const times = [];
    async function time(work) {
        const began = performance.now();
        work();
        document.body.offsetHeight;
        times.push(performance.now() - began);
        await new Promise(requestAnimationFrame);
    }
    for (const tab of root.querySelectorAll("[role=tab], [type=radio]")) {
        tab.click();
        await new Promise(requestAnimationFrame);
        for (let at = 0, slider; (slider = root.querySelectorAll("[type=range]")[at]); at++) {
            for (let value = Number(slider.min); value <= Number(slider.max); value++) {
                await time(() => {
                    slider.value = value;
                    slider.dispatchEvent(new Event("input"));
                });
            }
        }
    }
    return times;
}"""


def pictures() -> Iterator[Result]:
    from playwright.sync_api import sync_playwright

    resnet = ddpviz.case("resnet")
    views = {
        "ResNet-50's pictures, at the error": resnet.run("bump").picture(),
        "ResNet-50's pictures, in 2 whole steps": resnet.run("preserve").picture(),
        "`which_batch`": ddpviz.which_batch(),
    }
    chromium = next(
        filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "chromium-browser"])), None
    )
    if not chromium:
        raise Unavailable("there is no Chromium to draw the pictures")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for number, (what, view) in enumerate(views.items()):
            file = Path(folder, f"{number}.html")
            size = file.write_bytes(view.page().encode())
            page.goto(file.as_uri())
            times = page.locator(".ddpviz").evaluate(_STEP_THROUGH)
            steps = f"a step takes {median(times):.0f} ms, the slowest of {len(times)} {max(times):.0f} ms"
            met = size < 3e6 and max(times) <= 50
            yield Result(what, f"{size / 1e3:.0f} kB; {steps}", "under 3 MB and 50 ms", met)
