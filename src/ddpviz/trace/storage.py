"""Traces on disk. book/reference/recording.md describes the format."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

import msgspec

from ddpviz.trace.event_log import EventLog
from ddpviz.trace.events import Message
from ddpviz.trace.files import TRACE, is_kind, naming, write
from ddpviz.trace.files import StrPath as StrPath
from ddpviz.trace.first_failure import SIGTERM, settle
from ddpviz.trace.trace import LEFT_OUT, Trace

FORMAT = "ddpviz-trace"
# Earlier formats lack some fields and kinds of event, and are read as they are.
VERSION = 4
MAX_BYTES = 500_000_000
# What faulthandler appends under `watch`. It may land in the middle of a line that is being written.
_SIGTERM_STACK = re.compile(r"(?:Stack|Thread 0x\w+|Current thread 0x\w+) \(most recent call first\):\r?\n")


class TraceError(ValueError):
    """A file is not a trace that this release can read."""


class _Header(msgspec.Struct):
    format: str = ""
    version: int = 0


class _Document(_Header, kw_only=True):
    trace: Trace


def save(trace: Trace, path: StrPath) -> None:
    """Write `trace` as it is. Pass it through `sharing.shareable` first."""
    write(path, encode(_Document(FORMAT, VERSION, trace=trace)), TRACE)


def append(messages: Iterable[Message], path: StrPath) -> None:
    """Add messages to the file of one rank. This is cheap enough to do before every collective."""
    with naming(path), open(path, "ab") as file:
        file.write(encode(list(messages)))


def load(paths: Sequence[StrPath]) -> Trace:
    """One saved run, or one file for each rank. A folder stands for the rank files in it."""
    files: list[Path] = []
    for path in (Path(each).expanduser() for each in paths):
        found = sorted(path.glob("rank*.json")) if path.is_dir() else [path]
        # The job may keep its own files of such names there. `watch` then saves rank<N>.ddpviz.json.
        found = [file for file in found if is_kind(file, TRACE)] or found
        if not found:
            raise TraceError(f"The folder {path} holds no rank*.json file.")
        files += found
    if not files:
        raise TraceError("Name at least one trace file.")
    traces = [_read(file) for file in files]
    _require_one_job(files, traces)
    trace = traces[0] if len(traces) == 1 else _merge(traces)
    if len(traces) > 1 or trace.first_failed is None:
        trace.outcome, trace.first_failed = settle(trace.ranks)
    return trace


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value) + b"\n"
    except UnicodeEncodeError:  # a path or an output with bytes that were never valid text
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        return text.encode("utf-8", "replace") + b"\n"


def _read(path: Path) -> Trace:
    if not path.is_file():
        raise TraceError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise TraceError(f"{path} is larger than {MAX_BYTES // 10**6} MB, the limit for a trace.")
    data = path.read_bytes()
    try:
        text, *stack = _SIGTERM_STACK.split(data.decode(json.detect_encoding(data), "replace"), maxsplit=1)
        first, *rest = text.strip().split("\n")
        document, batches = (first, rest) if first.rstrip().endswith("}") else (text, [])
        header = msgspec.json.decode(document, type=_Header)
        if header.format != FORMAT:
            raise TraceError(f"{path} is JSON, but not a ddpviz trace.")
        if header.version > VERSION:
            raise TraceError(
                f"{path} has trace format {header.version}, from a newer ddpviz. "
                f"This one reads up to {VERSION}: upgrade it."
            )
        trace = msgspec.json.decode(document, type=_Document).trace
        if not trace.ranks or not all(0 <= rank.rank < trace.world_size for rank in trace.ranks):
            raise TraceError(f"{path} is damaged: its ranks do not fit its world size.")
        if len({rank.rank for rank in trace.ranks}) < len(trace.ranks):
            raise TraceError(f"{path} is damaged: it holds one rank twice.")
        if stack and trace.ranks[0].status == "running":
            trace.ranks[0].status, trace.ranks[0].error_type = "interrupted", SIGTERM
        if batches:
            _replay(trace, batches)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{path} is damaged, or is not a ddpviz trace: {error}") from None
    return trace


def _replay(trace: Trace, batches: list[str]) -> None:
    rank, log = trace.ranks[0], EventLog()
    log.resume(rank)
    for number, line in enumerate(batches, 1):
        try:
            log.extend(msgspec.json.decode(line, type=list[Message]))
        except msgspec.DecodeError:
            if number < len(batches):  # only the last line can be cut short by a kill
                raise
    log.fill(rank)
    trace.sources |= log.sources


def _require_one_job(files: list[Path], traces: list[Trace]) -> None:
    newest = max(traces, key=lambda trace: trace.began_at)

    def is_of_another_job(trace: Trace) -> bool:
        has_other_name = bool(trace.job and newest.job and trace.job != newest.job)
        setups = {(each.world_size, each.torch_version, each.buffer_sync) for each in (trace, newest)}
        return has_other_name or len(setups) > 1

    if stale := [str(file) for file, trace in zip(files, traces, strict=True) if is_of_another_job(trace)]:
        latest = files[traces.index(newest)]
        raise TraceError(
            f"These files are not of one run. The latest job wrote {latest}, and another job "
            f"wrote {', '.join(stale)}. Remove those, or name only one job's files."
        )


def _merge(traces: list[Trace]) -> Trace:
    ranks = sorted((rank for trace in traces for rank in trace.ranks), key=lambda rank: rank.rank)
    if len({rank.rank for rank in ranks}) < len(ranks):
        raise TraceError("These traces hold the same rank twice. Give one file for each rank of one run.")
    sources: dict[str, str] = {}
    for trace in traces:
        for file, text in trace.sources.items():  # each rank has saved the lines that it needs
            pairs = zip_longest(sources.get(file, LEFT_OUT).split("\n"), text.split("\n"), fillvalue=LEFT_OUT)
            sources[file] = "\n".join(known if line == LEFT_OUT else line for known, line in pairs)
    return msgspec.structs.replace(traces[0], ranks=ranks, sources=sources)
