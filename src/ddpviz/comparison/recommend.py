"""Picks one of the measured fixes, says why, and writes the edit at the user's own lines."""

import ast
import linecache
import os
from collections.abc import Mapping
from contextlib import suppress

from ddpviz.comparison.program_results import Edit, ProgramRow, Recommendation
from ddpviz.comparison.wrappers import Observed, Wrapper, WrapperCall
from ddpviz.trace.events import StackFrame, Wrap
from ddpviz.trace.fixes import NEW_FLAG, OLD_FLAG, advise, other_name_for
from ddpviz.trace.frameworks import PLAIN, framework_of

_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


def recommend(
    rows: Mapping[str, ProgramRow], observed: Observed, buffers_matter: bool
) -> Recommendation | None:
    """Only an exact fix is recommended, and none where the program needs none."""
    original = rows["original"]
    order = (
        ["no-sync", "clone-buffers", "sync-off"]
        if buffers_matter
        else ["sync-off", "no-sync", "clone-buffers"]
    )
    exact = [fix for fix in order if fix in rows and rows[fix].verdict == "exact"]
    if original.verdict == "exact" or not exact or original.recorded is None:
        return None
    fix, run = exact[0], original.recorded
    wraps = [event for event in run.trace.ranks[0].events if isinstance(event, Wrap)]
    offered = [each for finding in run.findings for each in finding.remedies if each.id == fix]
    advice = (offered or advise(fix, wrap=next(iter(wraps), None)))[0]
    framework = framework_of(wraps[0].made_through if wraps else [])
    edits: list[Edit] = []
    if fix == "sync-off":
        wrappers = [observed.wrappers[place] for place in observed.exposed_wrappers]
        edits = [_flag_edit(wrapper, framework is PLAIN) for wrapper in wrappers if wrapper.stack]
    elif fix == "no-sync":
        rounds = [calls for wrapper in observed.wrappers for calls in wrapper.overlapping_rounds]
        every = [calls for wrapper in observed.wrappers for calls in wrapper.rounds]
        lasts = [last for calls in every if (last := _last_with_grad(calls))]
        edits = [edit for calls in rounds for edit in _no_sync_edits(calls, lasts, framework.no_sync)]
    reason = _reason(fix, rows, exact, buffers_matter)
    if fix == "sync-off" and edits and not any(edit.note for edit in edits):  # the advice is then not shown
        reason += f"\n{other_name_for(edits[0].new[0])}"
    return Recommendation(fix, reason, advice.advice, list(dict.fromkeys(edits)))


def _reason(fix: str, rows: Mapping[str, ProgramRow], exact: list[str], buffers_matter: bool) -> str:
    agree = rows[fix].buffers_agree
    if fix == "sync-off":
        reason = "It takes one argument, and sends less."
        if agree:
            return f"{reason} In these steps, the buffers stayed equal on all ranks without the broadcast."
        reason += " Each rank then keeps its own buffers, such as BatchNorm's running statistics."
        if "no-sync" in exact and rows["no-sync"].buffers_agree:
            reason += " If they must be the same on all ranks, take no-sync, which is exact too."
        return reason
    reason = "The broadcast stays on" + (", so the ranks' buffers still agree." if agree else ".")
    if buffers_matter and agree:
        return f"{reason} That matters here, because the forward reads them."
    return reason


def _flag_edit(wrapper: Wrapper, is_users_call: bool) -> Edit:
    """The call of DDP with the flag added. Where there is no such call, the line that leads to the wrapping."""
    frame = wrapper.stack[-1]
    lines, nodes = _source(frame)
    calls = [node for node in nodes if isinstance(node, ast.Call) and _calls_ddp(node, wrapper.class_names)]
    if not is_users_call or len(calls) != 1 or not (calls[0].args or calls[0].keywords):
        return _unchanged(frame, "The wrapper is made under this line.")
    call, setting = calls[0], f"{wrapper.flag}=False"
    given = {keyword.arg: keyword for keyword in call.keywords}
    if old := given.get(wrapper.flag) or next(
        (given[flag] for flag in (OLD_FLAG, NEW_FLAG) if flag in given), None
    ):
        return _spliced(frame, lines, _start(old), _end(old), setting)
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    end = max(map(_end, arguments))
    edit = _spliced(frame, lines, end, end, f", {setting}")
    if lines[end[0] - 1].encode()[end[1] :].lstrip().startswith(b")") and _end(call) != (end[0], end[1] + 1):
        closing = _end(call)[0], _end(call)[1] - 1  # the last argument may stand in brackets of its own
        edit = _spliced(frame, lines, closing, closing, f", {setting}")
    return edit


def _calls_ddp(call: ast.Call, class_names: list[str]) -> bool:
    name = ast.unparse(call.func)
    return name in class_names or name.endswith(".DistributedDataParallel")


def _last_with_grad(calls: list[WrapperCall]) -> WrapperCall | None:
    return next((call for call in reversed(calls) if call.with_grad), None)


def _no_sync_edits(calls: list[WrapperCall], lasts: list[WrapperCall], context: str) -> list[Edit]:
    """`lasts` are the forwards, of any round, that must stay outside no_sync."""
    last = _last_with_grad(calls) or calls[-1]
    edits = []
    for call in calls:
        if call is last or not call.stack or (call.number < last.number and not call.with_grad):
            continue
        # Where all calls go through one helper, the edit belongs at the line that calls the helper.
        pairs = enumerate(zip(call.stack, last.stack, strict=False))
        depth = next((depth for depth, (ours, theirs) in pairs if ours != theirs), len(call.stack) - 1)
        frame, name = call.stack[depth], call.names[depth] or "model"
        lines, nodes = _source(frame)
        statement = next((node for node in nodes if isinstance(node, _SIMPLE)), None)
        wanted = context.replace("model", name)
        if call.number > last.number:
            edits.append(_unchanged(frame, f"Make this forward through `{name}.module`."))
        elif statement is None or not _stands_apart(statement, lines, frame, lasts):
            note = f"Split this up, and make each forward but the last inside `with {wanted}:`."
            edits.append(_unchanged(frame, note))
        else:
            old = lines[statement.lineno - 1 : statement.end_lineno]
            margin = old[0].removesuffix(old[0].lstrip())
            step = "\t" if "\t" in margin else "    "
            new = f"{margin}with {wanted}:", *(f"{margin}{step}{line.removeprefix(margin)}" for line in old)
            edits.append(Edit(frame.file, statement.lineno, tuple(old), new))
    return edits


def _stands_apart(statement: ast.stmt, lines: list[str], frame: StackFrame, lasts: list[WrapperCall]) -> bool:
    """Whether it has its lines to itself, and never makes a last forward."""
    theirs = (each for last in lasts for each in last.stack)
    span = range(statement.lineno, (statement.end_lineno or 0) + 1)
    is_shared = any(each.file == frame.file and each.line in span for each in theirs)
    before, after = (
        lines[span[0] - 1][: statement.col_offset],
        lines[span[-1] - 1].encode()[_end(statement)[1] :],
    )
    return not is_shared and not before.strip() and not after.lstrip().startswith(b";")


def _source(frame: StackFrame) -> tuple[list[str], list[ast.AST]]:
    """The file's lines, and the nodes that span the frame's line, outermost first."""
    linecache.checkcache(frame.file)
    text, nodes = "".join(linecache.getlines(frame.file)), []
    with suppress(SyntaxError):
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt | ast.expr)]
    return text.split("\n"), [node for node in nodes if node.lineno <= frame.line <= _end(node)[0]]


def _start(node: ast.keyword) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.stmt | ast.expr | ast.keyword) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _spliced(
    frame: StackFrame, lines: list[str], start: tuple[int, int], end: tuple[int, int], text: str
) -> Edit:
    """Columns count bytes, as the ast module's do."""
    old = lines[start[0] - 1 : end[0]]
    new = old[0].encode()[: start[1]].decode() + text + old[-1].encode()[end[1] :].decode()
    return Edit(frame.file, start[0], tuple(old), (new,))


def _unchanged(frame: StackFrame, note: str) -> Edit:
    line = linecache.getline(frame.file, frame.line).rstrip(os.linesep)
    return Edit(frame.file, frame.line, (line,), (line,), note)
