"""Describes an interrupt, or a failure that no finding explains."""

import os
import re
import sysconfig
import textwrap

from ddpviz.trace import RankTrace, Trace
from ddpviz.trace.messages import cure_for
from ddpviz.trace.short_paths import PYTHON

_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)\n(?:    (.+)\n?)?', re.M)
_REJECTS_LOCAL_RANK = re.compile(r"(unrecognized|no such option|not used by|unknown).*local[-_]rank", re.I)
_NOT_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), "<frozen", PYTHON)


def users_line(rank: RankTrace) -> str:
    """The innermost frame of its traceback that is neither Python's nor an installed package's."""
    frames = [
        frame[0].strip().replace("\n  ", "\n")
        for frame in _FRAME.finditer(rank.traceback or "")
        if not frame[1].startswith(_NOT_USERS) and not re.search(r"-packages[/\\]", frame[1])
    ]
    return frames[-1] if frames else ""


def describe_interrupt(trace: Trace) -> str:
    parts = ["The ranks were ended."]
    for rank in trace.ranks:
        if rank.status != "interrupted":
            parts.append(f"Rank {rank.rank} had {'failed: ' + rank.error if rank.error else 'finished.'}")
            continue
        doing = f"was waiting in {rank.waiting.op}" if rank.waiting else "was running"
        line = users_line(rank)
        parts.append(f"Rank {rank.rank} {doing}" + (f", at:\n{textwrap.indent(line, '  ')}" if line else "."))
    return "\n".join(parts)


def failure_in_brief(trace: Trace) -> str:
    failed = trace.failed
    if failed is None:
        return "No rank failed."
    if _had_no_ranks(trace):
        return ": ".join(filter(None, [failed.error_type, failed.error]))
    verb = {"hang": "hung", "crash": "crashed"}.get(trace.outcome, "failed")
    raised = f"{failed.error_type}: " if failed.error_type else ""
    return f"Rank {failed.rank} {verb}. {raised}{failed.error}"


def _had_no_ranks(trace: Trace) -> bool:
    return trace.backend == "no backend" and trace.outcome == "error"


def _before_any_rank(trace: Trace, failed: RankTrace) -> str:
    """The program's own error, once, with the frames that led to it."""
    error = failure_in_brief(trace)
    if _REJECTS_LOCAL_RANK.search(error) and not re.search(r"--local[-_]rank", " ".join(trace.arguments)):
        return (
            "The program rejects the --local-rank that its launcher passes. Let its parser take both spellings: "
            'add_argument("--local-rank", "--local_rank", type=int).'
        )
    traceback, _, output = (failed.traceback or "").partition("\nIts last output:\n")
    frames = re.match(r'(?s:.*)^  File ".*(?:\n  .*)*', traceback, re.M)
    lines = [error, frames and frames[0], output and f"Its last output:\n{output.rstrip()}"]
    end = "The program failed before it started a process group, so no rank existed."
    return "\n".join(filter(None, [*lines, end]))


def _end_of_output(output: str) -> str:
    """The end of a crashed rank's output, without Python's long list of other threads and modules."""
    before, fatal, dump = output.rpartition("Fatal Python error")
    if not fatal:
        return output[-2000:].rstrip()
    frames = dump.partition("Current thread")[2].partition("\n\n")[0].splitlines()[1:]
    ours = f"{os.sep}ddpviz{os.sep}"
    shown = [frame for frame in frames if ours not in frame][:8]
    heading = fatal + dump.partition("\n")[0] + " (most recent call first)"
    return "\n".join([before[-1500:].rstrip(), heading, *shown]).strip()


def describe_failure(trace: Trace, with_remarks: bool = True) -> str:
    failed = trace.failed
    if failed is None:
        return failure_in_brief(trace)
    parts = [failure_in_brief(trace)]
    if cure := cure_for(failed.error):
        return f"{parts[0]}\n\n{cure}"
    if _had_no_ranks(trace):
        return "\n\n".join([_before_any_rank(trace, failed), *trace.remarks * with_remarks])
    line = users_line(failed)
    if line and len(_FRAME.findall(failed.traceback or "")) > 1:
        parts[0] += f"\n{textwrap.indent(line, '  ')}"
    if failed.traceback:
        parts.append(failed.traceback.rstrip())
    if trace.outcome == "crash" and failed.output:
        parts.append(f"Its last output:\n{_end_of_output(failed.output)}")
    if trace.outcome == "hang":
        parts += [
            f"Rank {rank.rank} was waiting in {rank.waiting.op} at {rank.waiting.where or 'an unknown line'}."
            for rank in trace.ranks
            if rank.waiting
        ]
    return "\n\n".join(parts + trace.remarks * with_remarks)
