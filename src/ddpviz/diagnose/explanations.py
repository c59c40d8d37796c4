"""Builds a finding, and the sentences of its explanation that quote the user's code."""

from collections.abc import Iterable
from typing import Any

from ddpviz.trace import Finding, Trace
from ddpviz.trace.events import Where
from ddpviz.trace.phrases import at

MAX_LINE = 160


def called_from(trace: Trace, where: Where | None, other: Where | None = None) -> str:
    """Quotes the call that led to a line. If `other` is given, it quotes a call that is not on its stack."""
    frames = where.stack[:-1] if where else ()
    if other is not None:
        frames = tuple(own for own, theirs in zip(frames, other.stack, strict=False) if own != theirs)
    return (
        quoted(trace, "That line was reached from the call", Where(frames[-1].file, frames[-1].line))
        if frames
        else ""
    )


def quoted(trace: Trace, sentence: str, where: Where | None) -> str:
    """Ends the sentence with the file and line, and puts the source line under it."""
    code = trace.code(where)
    if len(code) > MAX_LINE:
        code = code[:MAX_LINE] + " ..."
    return f"{sentence}{at(where)}" + (f":\n    {code}" if code else ".")


def finding(where: Where | None, tensors: Iterable[str], lines: Iterable[str], **fields: Any) -> Finding:
    """`lines` make up the explanation. Empty ones are left out."""
    names = list(dict.fromkeys(tensors))
    return Finding(
        tensor=names[0] if names else None,
        tensors=names,
        file=where.file if where else None,
        line=where.line if where else None,
        stack=list(where.stack) if where else [],
        explanation="\n".join(filter(None, lines)),
        **fields,
    )
