"""Takes out of a trace what its pictures do not need, so that the saved file can be shared in public."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev

import msgspec

from ddpviz.trace import events as ev
from ddpviz.trace.messages import MESSAGES, says
from ddpviz.trace.short_paths import ShortPaths
from ddpviz.trace.storage import encode
from ddpviz.trace.trace import LEFT_OUT, RankTrace, Trace

# The size of the excerpt of source beside each step of a picture.
EXCERPT_LINES, EXCERPT_WIDTH = 7, 200
_QUOTED_WIDTH = 160  # of a line in a finding
_SHORTEST_ARGUMENT = 4

# Every Where and StackFrame in a trace's JSON. Inside a string the quotes would be escaped.
_FILE = re.compile(rb'"file":("[^"\\]*(?:\\.[^"\\]*)*"),"line":')
_WHERE = re.compile(_FILE.pattern + rb'(\d+)(?:\}|,"stack")')
_FRAME = re.compile(r'(^[ |]*File ".*", line \d+.*\n)((?:[ |]* {4}.*\n)*)', re.M)
_LAST_OUTPUT = re.compile(r"\n?^Its last output:\n.*", re.M | re.S)
# In a hint, ddpviz's own options and what follows them, which is the user's command line.
_COMMAND = re.compile(
    r"(\n +ddpviz [\w-]+"
    r"(?: --(?:emulate-gpus|slurm|keep-files|(?:nproc-per-node|buffer-sync|timeout|max-steps) \S+))*"
    r"(?: -- python -m torch\.distributed\.launch --nproc-per-node \d+)?) .*",
    re.S,
)


def shareable(trace: Trace, *, with_output: bool = False, shown: str | None = None) -> Trace:
    """A copy of `trace` with the same findings, and with only what its pictures need.

    `shown` is the text of those pictures. With it, a line near an event is kept only if they show it.
    """
    return Redactor(trace.arguments).trace(trace, with_output, shown)


class Redactor:
    """Makes a trace shareable, and then each batch of messages that `watch` appends to it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._paths = ShortPaths()
        self._arguments = _secret_words(arguments)
        self._names: dict[str, str] = {}  # the short name of each file that an event points into
        self._lines: dict[str, set[int]] = defaultdict(set)  # of events, by short name
        self._callers: dict[str, set[int]] = defaultdict(set)
        self._stacks: dict[ev.Where, set[tuple[ev.StackFrame, ...]]] = defaultdict(set)
        self._scales: dict[tuple[str, str], tuple[float, float]] = {}
        self._changed: set[str] = set()  # files of which more lines are needed than were last written

    def trace(self, trace: Trace, with_output: bool = False, shown: str | None = None) -> Trace:
        for lines in (self._lines, self._callers, self._stacks):
            lines.clear()
        copy = msgspec.json.decode(
            self._with_short_names(msgspec.structs.replace(trace, sources={}, arguments=[])), type=Trace
        )
        events = [event for rank in copy.ranks for event in rank.events]
        self._redact(events, standardise=not trace.standardised)
        is_whole = len(trace.ranks) == trace.world_size
        copy.standardised = trace.standardised or ("together" if is_whole else "by rank")
        copy.sources = self._sources(trace.sources, shown)
        copy.remarks = [self._paths.in_text(_COMMAND.sub(r"\1 PROGRAM", text)) for text in copy.remarks]
        for rank in copy.ranks:
            self._redact_ending(rank, rank.rank == copy.first_failed, with_output)
        return copy

    def messages(self, messages: Iterable[ev.Message], sources: Mapping[str, str]) -> list[ev.Message]:
        """The messages to append. They begin with the lines of `sources` that they need."""
        encoded = self._with_short_names([each for each in messages if not isinstance(each, ev.Source)])
        copies = msgspec.json.decode(encoded, type=list[ev.Message])
        self._redact(copies, standardise=True)
        return [*(ev.Source(*pair) for pair in self._sources(sources, None).items()), *copies]

    def _with_short_names(self, value: object) -> bytes:
        """Encode `value` with short file names. Searching its JSON finds every place, and is quick."""
        data = encode(value)
        names = {}
        for quoted in dict.fromkeys(_FILE.findall(data)):
            file = msgspec.json.decode(quoted)
            if file not in self._names:
                self._names[file] = self._paths.of_source(file)
            names[quoted] = self._names[file]
        for quoted, line in set(_WHERE.findall(data)):
            self._keep(self._lines, names[quoted], int(line))
        fields = {quoted: b'"file":%b,"line":' % msgspec.json.encode(name) for quoted, name in names.items()}
        return _FILE.sub(lambda match: fields[match[1]], data)

    def _keep(self, lines: dict[str, set[int]], file: str, line: int) -> None:
        if line not in lines[file]:
            lines[file].add(line)
            self._changed.add(file)

    def _redact(self, messages: Sequence[ev.Message], standardise: bool) -> None:
        overwritten = {each.save.tensor for each in messages if isinstance(each, ev.Conflict)}
        layers: dict[tuple[str, str], list[ev.Normalised]] = defaultdict(list)
        for message in messages:
            if isinstance(message, ev.Save):
                if message.tensor.role == "input" and message.tensor not in overwritten:
                    message.values = []
            elif isinstance(message, ev.Forward | ev.Sync):
                self._keep_callers(message.where)
            elif isinstance(message, ev.Conflict):
                for write in message.writes:
                    self._keep_callers(write.where)
            elif isinstance(message, ev.BackwardEnd | ev.Refused) and message.error:
                message.error = self._error(message.error)
            elif isinstance(message, ev.Normalised) and standardise:
                layers[message.module, message.layer].append(message)
        for layer, forwards in layers.items():
            self._standardise(layer, forwards)

    def _keep_callers(self, where: ev.Where | None) -> None:
        """Where two calls reach one line, a finding quotes the call that tells them apart."""
        if where is None or where.stack in (stacks := self._stacks[where]):
            return
        for other in stacks:
            differing = [pair for pair in zip(where.stack, other, strict=False) if pair[0] != pair[1]]
            for frame in (frame for pair in differing for frame in pair):
                self._keep(self._callers, frame.file, frame.line)
        stacks.add(where.stack)

    def _standardise(self, layer: tuple[str, str], forwards: list[ev.Normalised]) -> None:
        """One scale serves all of a layer's forwards, so the batch picture keeps its shape."""
        if layer not in self._scales:
            values = [value for each in forwards for value in each.samples if value is not None]
            if len(set(values)) > 1:
                self._scales[layer] = fmean(values), pstdev(values)
        centre, spread = self._scales.get(layer, (0, math.inf))

        def standard(value: float | None) -> float | None:
            return None if value is None else round((value - centre) / spread, 2) + 0.0

        for each in forwards:
            each.samples = list(map(standard, each.samples))
            each.mean = standard(next(iter(each.running), None) if each.over == "running" else each.mean)

    def _sources(self, sources: Mapping[str, str], shown: str | None) -> dict[str, str]:
        """The needed lines of each file in `_changed`."""
        kept, shown = {}, shown and _squeezed(shown)
        for file, text in sources.items():
            name = self._names.get(file.encode("utf-8", "replace").decode())
            if name in self._changed:
                self._changed.remove(name)
                kept[name] = self._needed_lines(name, text.rstrip().split("\n"), shown)
        return kept

    def _needed_lines(self, name: str, lines: list[str], shown: str | None) -> str:
        near = set(self._callers[name])
        for number in self._lines[name]:
            first = max(1, min(number - EXCERPT_LINES // 2, len(lines) - EXCERPT_LINES + 1))
            near.update(range(first, first + EXCERPT_LINES))
        kept = [LEFT_OUT] * len(lines)
        for number in near.intersection(range(1, len(lines) + 1)):
            line = self._paths.in_source(lines[number - 1])
            if number in self._lines[name]:
                kept[number - 1] = line
            elif shown is None or _squeezed(line.expandtabs(4)[:_QUOTED_WIDTH]) in shown:
                kept[number - 1] = line[:EXCERPT_WIDTH]
        return "\n".join(kept)

    def _redact_ending(self, rank: RankTrace, failed_first: bool, with_output: bool) -> None:
        traceback, last_output = rank.traceback or "", ""
        if found := _LAST_OUTPUT.search(traceback):
            traceback, last_output = traceback[: found.start()], found[0] * with_output
        if not failed_first:  # no picture shows this rank's traceback
            traceback = _FRAME.sub(r"\1", traceback)
        rank.traceback = rank.traceback and self._error(traceback) + self._paths.in_text(last_output)
        rank.error = rank.error and self._error(rank.error)
        if with_output:
            rank.output = self._paths.in_text(rank.output)
        else:  # an abort is diagnosed from these few words of the backend's
            found = re.search(f"{MESSAGES['unequal-sizes']}|{MESSAGES['timeout']}", rank.output, re.I)
            rank.output = found[0] if found and rank.status == "crash" else ""

    def _error(self, text: str) -> str:
        """An error or a traceback, without the program's arguments and without absolute paths."""
        lines = text.split("\n")
        for word in self._arguments:
            pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)")
            for at, line in enumerate(lines):
                # An argument such as "inplace" is also a word in torch's own message.
                is_chance = word.isalpha() and word in line and says(line, *MESSAGES)
                if not is_chance and not line.lstrip(" |").startswith('File "'):
                    lines[at] = pattern.sub("<argument>", line)
        return self._paths.in_text("\n".join(lines))


def _secret_words(arguments: Sequence[str]) -> list[str]:
    """The values on a command line that an error might repeat, longest first."""
    words = {word for each in arguments for word in (each, *each.split())}
    words |= {word.partition("=")[2] for word in words}
    is_plain = re.compile(r"--?[\w-]+|[\d.]{,5}|\S*\.py|python[\d.]*|argument").fullmatch
    secret = [word for word in words if len(word) >= _SHORTEST_ARGUMENT and not is_plain(word)]
    return sorted(secret, key=lambda word: (-len(word), word))


def _squeezed(text: str) -> str:
    return " ".join(text.split())
