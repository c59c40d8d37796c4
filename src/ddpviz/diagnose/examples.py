"""Explains ranks that train on the same batches or the same noise, and epochs that repeat one order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

from msgspec.structs import replace

from ddpviz.diagnose.explanations import called_from, finding, quoted
from ddpviz.trace import Finding, Focus
from ddpviz.trace.events import Batch, InLoss, Noise, Where, Wrap
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import listed, named_ranks

E = TypeVar("E", bound=InLoss)

_SEED_GENERATOR = "Seed the generator that you pass with `generator.manual_seed(seed + rank)`."


def example_findings(trace: ParsedTrace) -> list[Finding]:
    by_line: dict[Hashable, Finding] = {}
    for rank in trace.ranks:
        for found in (*_same_batches(trace, rank), *_same_order(trace, rank), *_same_draws(trace, rank)):
            first = by_line.setdefault((found.cause, found.file, found.line), found)
            first.ranks = sorted({*first.ranks, *found.ranks})
    return list(by_line.values())


def _same_batches(trace: ParsedTrace, rank: ParsedRank) -> Iterator[Finding]:
    loaders = _grouped(rank.events_of(Batch), lambda batch: batch.loader)
    for batches in loaders:
        # Beside a training loader, one that feeds a single backward has filled a table, such as of prototypes.
        if len(loaders) > 1 and len({batch.backward for batch in batches}) == 1:
            continue
        if not (twins := _twins(trace, rank, batches, _hold_same_examples)):
            continue
        first, ranks = batches[0], sorted([rank.rank, *twins])
        if first.indices is None:
            why = "Every rank runs an IterableDataset from its start, and no sampler can split it."
        elif first.has_sampler:
            why = (
                "Its DistributedSampler picks the same indices on each: check its `rank` and `num_replicas`."
            )
        else:
            why = "Its sampler picks the same indices on each. DDP does not split the data."
        lines = [
            quoted(
                trace, f"{named_ranks(ranks).capitalize()} got the same examples from the loader", first.where
            ),
            why,
            "DDP then averages gradients of one batch, so the other ranks add work and no examples.",
        ]
        summary = f"{named_ranks(ranks).capitalize()} train {first.modules[0]} on the same batches."
        fixes = advise("split-by-rank" if first.indices is None else "distributed-sampler")
        yield _finding(
            first, ranks, lines, cause="same-batches", severity="wrong", summary=summary, remedies=fixes
        )


def _hold_same_examples(one: Batch, other: Batch) -> bool:
    """Equal indices into equal datasets are the same examples, even if each rank augments them in its own way."""
    has_same_content = one.content is not None and one.content == other.content
    has_same_dataset = one.stored is not None and one.stored == other.stored
    return one.indices == other.indices and (has_same_content or has_same_dataset)


def _same_order(trace: ParsedTrace, rank: ParsedRank) -> Iterator[Finding]:
    starts = [batch for batch in rank.events_of(Batch) if batch.is_first and batch.epoch is not None]
    for passes in _grouped(starts, lambda batch: batch.indices):
        for earlier, later in pairwise(passes):
            # A trial step on another line is no epoch, and a new model may start from epoch 0 again.
            is_next_epoch = earlier.where == later.where or (
                earlier.loader == later.loader and later.restarts
            )
            between = (each for each in starts if earlier.index < each.index < later.index)
            if not is_next_epoch or any(each.loader == later.loader for each in between):
                continue
            if earlier.modules != later.modules or rank.between(Wrap, earlier.index, later.index):
                continue
            has_same_data = earlier.loader == later.loader or _hold_same_examples(earlier, later)
            if earlier.epoch == later.epoch and has_same_data:
                yield _describe_order(trace, rank, later)


def _describe_order(trace: ParsedTrace, rank: ParsedRank, batch: Batch) -> Finding:
    lines = [
        quoted(trace, "A second pass began with the same examples as the one before", batch.where),
        "A DistributedSampler shuffles by its seed and its epoch, and the epoch had not changed.",
        "So each rank keeps its share and its batches, and `drop_last` always drops the same examples.",
    ]
    summary = "The DistributedSampler repeats one order, because its epoch is not advanced."
    return _finding(
        batch,
        [rank.rank],
        lines,
        cause="same-order",
        severity="wrong",
        summary=summary,
        remedies=advise("set-epoch"),
    )


def _same_draws(trace: ParsedTrace, rank: ParsedRank) -> Iterator[Finding]:
    """The lines that draw from the default generator share one fix, and so one finding."""
    by_line = _grouped(rank.events_of(Noise), lambda noise: noise.where)
    twins = {draws[0].where: _drawing_alike(trace, rank, draws) for draws in by_line}
    shared = sorted((draws[0] for draws in by_line if twins[draws[0].where]), key=lambda noise: noise.number)
    for first, *others in _grouped(shared, lambda noise: noise.has_generator):
        ranks = sorted([rank.rank, *twins[first.where]])
        lines = [
            quoted(
                trace, f"At each step, {first.op} gave {named_ranks(ranks)} the same numbers", first.where
            ),
            called_from(trace, first.where),
            f"They also draw alike at {listed(each.where for each in others)}." if others else "",
            "Their generators have one seed. A step therefore sees fewer different draws than one device's would, "
            "and its gradient is noisier.",
        ]
        (fix,) = advise("seed-by-rank")
        fixes = [replace(fix, advice=_SEED_GENERATOR) if first.has_generator else fix]
        summary = f"{named_ranks(ranks).capitalize()} draw the same noise for their examples."
        yield _finding(
            first, ranks, lines, cause="same-draws", severity="note", summary=summary, remedies=fixes
        )


def _drawing_alike(trace: ParsedTrace, rank: ParsedRank, draws: list[Noise]) -> list[int]:
    # One draw may be the dataset itself, and a line that is seeded anew each time is meant to repeat.
    if min(len({each.backward for each in draws}), len({each.values for each in draws})) < 2:
        return []
    twins = _twins(trace, rank, draws, lambda one, other: one.values == other.values)
    if rank.events_of(Batch):
        return twins
    # Where there is no loader and even the losses are equal, the draws are a toy step's examples.
    clones = _twins(trace, rank, draws, lambda one, other: one.loss == other.loss)
    return [twin for twin in twins if twin not in clones]


def _twins(
    trace: ParsedTrace, rank: ParsedRank, own: list[E], are_alike: Callable[[E, E], bool]
) -> list[int]:
    """The ranks that DDP averages with this one, and whose losses took the same parts of the same things."""
    found, peers = [], trace.peers_of(rank, own[0].modules)
    for peer in (each for each in trace.ranks if each.rank in peers):
        theirs = defaultdict(list)
        for event in peer.events_of(type(own[0])):
            theirs[event.backward].append(event)
        matches = [
            any(event.route == other.route and are_alike(event, other) for other in theirs[event.backward])
            for event in own
            if event.backward in theirs
        ]
        if matches and all(matches):
            found.append(peer.rank)
    return found


def _grouped(events: Iterable[E], key: Callable[[E], int | Where | None]) -> list[list[E]]:
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    return list(groups.values())


def _finding(event: InLoss, ranks: list[int], lines: list[str], **fields: Any) -> Finding:
    return finding(
        event.where, [], lines, module=event.modules[0], ranks=ranks, focus=Focus(ranks[0]), **fields
    )
