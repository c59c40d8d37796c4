"""Lesson 14. Its answers are whole scripts, or verdicts on them."""

from pathlib import Path

from ddpviz.api.explain import explain
from ddpviz.comparison.compare import compare
from ddpviz.comparison.table import what_changes
from ddpviz.course.exercises import NotYet, exercise
from ddpviz.course.exercises.look_alikes import refuse_faults
from ddpviz.course.exercises.steps import why_it_failed
from ddpviz.launch.protocol import ScriptError
from ddpviz.launch.scratch import temporary_folder
from ddpviz.trace.events import Where

_ALL_STEPS = 100  # more than the lesson's script takes
_WHY_NOT = {
    "healthy": "It is not healthy. List what writes between its first forward and its backward.",
    "fails": "It runs to its end. From torch 2.12, DDP's broadcast bumps no version.",
    "silently wrong": "Nothing goes wrong in silence here.",
}


@exercise("diagnose-a-script")
def diagnose_a_script(path: str, verdict: str, line: int | None) -> str:
    verdict = str(verdict).strip().lower()
    if verdict not in _WHY_NOT:
        raise NotYet('The verdict is one of "healthy", "fails" and "silently wrong".')
    run = explain(path, buffer_sync="preserve")
    fault = next((finding for finding in run.findings if finding.severity != "note"), None)
    if verdict != ("healthy" if fault is None else "silently wrong" if run.outcome == "ok" else "fails"):
        raise NotYet(_WHY_NOT[verdict])
    if fault is None:
        return "The script ran on two ranks, and nothing was found."
    if str(line) == str(fault.line):
        return f"{fault.summary}\n{fault.explanation}"
    code = run.trace.code(Where(fault.file or "", int(str(line)))) if str(line).isdigit() else ""
    raise NotYet(
        "The verdict is right. "
        + (
            f"But `{code}` overwrites nothing that backward needs. "
            if code
            else "Now give the line's number. "
        )
        + "Find a tensor that is saved, and then the line during which something writes to it."
    )


@exercise("repair-a-script")
def fix_a_script(repaired: str, *, original: str) -> str:
    if not isinstance(repaired, str):
        raise NotYet("Pass the text of the script, as a string.")
    try:
        compile(repaired.removeprefix("\ufeff"), "script.py", "exec")
        with temporary_folder() as folder:
            script, saved = Path(folder, "script.py"), Path(folder, "before.pt")
            script.write_text(original, encoding="utf-8")
            compare(script, "preserve", fixes=["original"], save=saved, steps=_ALL_STEPS, keep_files=True)
            script.write_text(repaired, encoding="utf-8")
            row = compare(script, "bump", against=saved, timeout=20, keep_files=True).row
    except SyntaxError as error:
        raise NotYet(f"Line {error.lineno} is not valid Python: {error.msg}.") from None
    except ScriptError as error:
        raise NotYet(str(error)) from None
    run = row.run()
    if run.outcome != "ok":
        why = (
            f"It fails, with the buffer broadcast of torch 2.11. {run.findings[0].summary}"
            if run.findings
            else ""
        )
        raise NotYet(why or why_it_failed(run))
    try:
        refuse_faults(run)
    except NotYet as reason:
        unchanged = " The text is still the original: `replace` needs an exact match."
        raise NotYet(f"{reason}{unchanged if repaired == original else ''}") from None
    if run.limits:
        raise NotYet(f"It runs, but that may only hide the fault. {run.limits[0]}")
    if not row.runs:
        raise NotYet("It runs, but not every rank steps an optimizer.")
    if not row.weights_agree:
        raise NotYet(
            "It runs, but the ranks end with different weights: each has trained a model of its own."
        )
    if row.verdict != "exact":
        raise NotYet(
            f"The ranks agree, but {what_changes(row)} from the right one. Keep the layers, the data and every "
            "term of the loss, and detach nothing."
            if row.lost or row.changed
            else f"The ranks agree, but {what_changes(row)}."
        )
    return "Both ranks train as the original loss asks when its gradients are averaged."
