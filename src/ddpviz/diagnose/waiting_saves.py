"""Finds the overwritten saves of graphs that were still waiting for their backward when another one raised."""

from collections import defaultdict
from collections.abc import Iterator

from ddpviz.trace.events import BackwardEnd, Conflict, Overwrite, Release, Step, Sync, Write
from ddpviz.trace.parsed import ParsedRank


def waiting_conflicts(rank: ParsedRank, raised: Conflict) -> Iterator[Conflict]:
    """What a later backward would meet. A graph that the program is seen to abandon is left out."""
    writes = _bumps(rank, raised.index)
    released = {index for release in rank.between(Release, -1, raised.index) for index in release.saves}
    used = {index for end in rank.between(BackwardEnd, -1, raised.index) for index in end.used}
    reported = {conflict.save.index for conflict in rank.events_of(Conflict)}

    def place(index: int) -> object:
        save = rank.saves[index]
        return save.module, save.where, writes[index][0].where

    abandoned = {place(index) for index in released & writes.keys()}
    for index in sorted(writes.keys() - released - used - reported, reverse=True):
        save = rank.saves[index]
        # Once its model has been stepped, a graph is only a leftover.
        steps = rank.between(Step, index, raised.index)
        is_leftover = any(save.module is None or save.module in step.modules for step in steps)
        if not (is_leftover or save.checkpointed or place(index) in abandoned):
            changed = any(write.changed for write in writes[index])
            conflict = Conflict(save, writes[index][-1].version, writes[index], "unreached", changed)
            conflict.index, conflict.step, conflict.where = raised.index, raised.step, raised.where
            yield conflict


def _bumps(rank: ParsedRank, until: int) -> dict[int, list[Overwrite]]:
    """The broadcasts and the user's writes that bumped each save, by its index."""
    writes = defaultdict(list)
    events: list[Sync | Write] = [*rank.between(Sync, -1, until), *rank.between(Write, -1, until)]
    for event in sorted(events, key=lambda event: event.index):
        for change in event.changes if isinstance(event, Sync) else [event.change]:
            measured = event.where, change.version_after, True, change.value_differs
            if isinstance(event, Sync):
                write = Overwrite(event.index, "ddp", "buffer broadcast", *measured, event.call)
            else:
                write = Overwrite(event.index, event.by, event.op, *measured)
            for index in change.spoils if change.bumped else []:
                if index in rank.saves:  # a long run drops its older events
                    writes[index].append(write)
    return dict(writes)
