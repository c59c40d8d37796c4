"""Pairs the ranks' collective and point-to-point calls as the backend does, and finds where that fails."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from msgspec.structs import replace

from ddpviz.trace.events import AllReduce, Collective, Sync, Waiting
from ddpviz.trace.messages import is_lost_peer
from ddpviz.trace.trace import RankTrace

# Every rank must pass these the same shapes. Others, such as all_to_all, may be uneven on purpose.
_UNEVEN = ("all_to_all", "reduce_scatter", "scatter", "gather_object")
SENDS = ("send", "isend", "send_object_list")
RECEIVES = ("recv", "irecv", "recv_object_list")
JOIN_BLOCK = "entering join"


@dataclass(eq=False)
class Round:
    """The calls that the backend pairs with each other: one from each rank that takes part."""

    calls: dict[int, Waiting]  # by rank
    absent: list[int]  # the ranks that never came to it

    @property
    def first(self) -> Waiting:
        return next(iter(self.calls.values()))

    @property
    def has_unlike_calls(self) -> bool:
        return len(set(map(identity, self.calls.values()))) > 1

    @property
    def unequal_shapes(self) -> list[str]:
        """The names of the tensors whose size differs between the ranks."""
        calls = self.calls.values()
        if self.has_unlike_calls or self.first.op.startswith(_UNEVEN):
            return []
        names = dict.fromkeys(name for call in calls for name in call.shapes)
        return [name for name in names if len({str(call.shapes.get(name)) for call in calls}) > 1]

    @property
    def is_met(self) -> bool:
        return not (self.absent or self.has_unlike_calls or self.unequal_shapes)


def identity(call: Waiting) -> tuple[object, ...]:
    """Two calls match if this is equal, even where the ranks make them on different lines."""
    if call.op in (*SENDS, *RECEIVES):
        return ("point to point",)
    return call.op, call.purpose, call.module, call.peer


def calls_of(rank: RankTrace) -> list[Waiting]:
    """A rank's collective and point-to-point calls, in the order in which it made them."""
    return rank.calls or list(_calls_in_format_1(rank))


def rounds(ranks: Sequence[RankTrace]) -> list[Round]:
    """Every round from which no call has been dropped. The rounds of one channel are in order."""
    channels: dict[str, dict[int, dict[int, Waiting]]] = defaultdict(lambda: defaultdict(dict))
    for rank in ranks:
        for call in calls_of(rank):
            if call.channel:
                channels[call.channel][call.number][rank.rank] = call
    found = []
    for numbered in channels.values():
        # Older calls are dropped, and recording may have begun late: start where every rank's calls do.
        starts: dict[int, int] = {}
        for number, calls in sorted(numbered.items(), reverse=True):
            starts |= dict.fromkeys(calls, number)
        for number, calls in sorted(numbered.items()):
            members = next(iter(calls.values())).members
            absent = [r.rank for r in ranks if r.rank not in calls and (members is None or r.rank in members)]
            if number >= max(starts.values()):
                found.append(Round(calls, absent))
    return found


def first_mismatch(ranks: Sequence[RankTrace], all_rounds: list[Round]) -> Round | None:
    """The first round in which the ranks made different calls, or one call with different sizes."""
    pending = {(rank.waiting.channel, rank.waiting.number) for rank in ranks if rank.waiting}
    for found in all_rounds:
        # A call with unequal shapes still succeeds if they hold the same number of bytes.
        is_pending = (found.first.channel, found.first.number) in pending or not pending
        if not is_joining(found) and (found.has_unlike_calls or (found.unequal_shapes and is_pending)):
            return found
    return None


def unequal_buffers(ranks: Sequence[RankTrace]) -> Round | None:
    """The first buffer broadcast with different sizes. Gloo lets one pass where the sender's is the smaller."""
    for change in sorted((call for rank in ranks for call in rank.new_shapes), key=lambda call: call.step):
        calls = {}
        for rank in ranks:
            own = [
                call
                for call in rank.new_shapes
                if (call.module, call.channel) == (change.module, change.channel)
            ]
            has_come = any(
                call.channel == change.channel and call.number >= change.number for call in rank.calls
            )
            if has_come and (earlier := [call for call in own if call.number <= change.number]):
                calls[rank.rank] = replace(earlier[-1], where=change.where)
        if len({sum(map(prod, call.shapes.values())) for call in calls.values()}) > 1:
            return Round(calls, [])
    return None


def unlike_reductions(ranks: Sequence[RankTrace]) -> list[Round]:
    """The rounds in which the ranks made one collective with different reductions. No backend checks that."""
    met: dict[tuple[str, int], dict[int, Waiting]] = defaultdict(dict)
    for rank in ranks:
        for call in (*rank.first_reductions, *rank.calls):
            if call.reduce_op:
                met[call.channel, call.number][rank.rank] = call
    unlike = (
        Round(calls, []) for calls in met.values() if len({call.reduce_op for call in calls.values()}) > 1
    )
    return [found for found in unlike if found.is_met]


def deadlock(
    ranks: Sequence[RankTrace], all_rounds: list[Round], returns_early: bool = False
) -> dict[int, Round]:
    """The ranks that wait for one that can never come, each with the round that it waits in.

    `returns_early`: the backend only queues a call, as NCCL does, so a rank that waits may be anywhere.
    """
    blocked: dict[int, Round] = {}
    for rank in ranks:
        unmet = [each for each in all_rounds if each.absent and rank.rank in each.calls]
        if rank.waiting:
            place = rank.waiting.channel, rank.waiting.number
            waits_in = [
                each for each in unmet if not place[0] or (each.first.channel, each.first.number) == place
            ]
        else:
            waits_in = []
        if waits_in := waits_in or (unmet if returns_early and not has_finished(rank) else []):
            blocked[rank.rank] = waits_in[0]
    # A rank is not stuck if it waits only for ranks that are still working.
    free = {rank.rank for rank in ranks if rank.rank not in blocked and not has_finished(rank)}
    while freed := {
        rank for rank, found in blocked.items() if rank not in free and free >= set(found.absent)
    }:
        free |= freed
    return {rank: found for rank, found in blocked.items() if rank not in free}


def is_stuck(ranks: Sequence[RankTrace]) -> bool:
    """Whether the calls show that the job could not have gone on."""
    all_rounds = rounds(ranks)
    return any(each.has_unlike_calls for each in all_rounds if not is_joining(each)) or bool(
        deadlock(ranks, all_rounds)
    )


def is_joining(found: Round) -> bool:
    """Whether some rank has run out of batches, and from here on only answers DDP's own collectives."""
    return any(call.purpose == "join" for call in found.calls.values())


def has_finished(rank: RankTrace) -> bool:
    return rank.status in ("ok", "stopped")


def stuck_in(rank: RankTrace) -> Waiting | None:
    """The call in which a rank was still waiting when it hung, was ended, or lost its peer."""
    is_stuck = rank.status in ("hang", "running") or (rank.status != "crash" and is_lost_peer(rank.error))
    return rank.waiting if is_stuck else None


def _calls_in_format_1(rank: RankTrace) -> Iterator[Waiting]:
    """Format 1 has no list of calls, so they are made from its events, and numbered within each step."""
    calls = []
    for event in rank.events:
        if isinstance(event, Sync):
            calls.append(Waiting("broadcast", "buffers", event.where, event.module, event.shapes, event.step))
        elif isinstance(event, AllReduce):
            calls.append(Waiting("all_reduce", "gradients", event.where, event.modules[0], step=event.step))
        elif isinstance(event, Collective):
            shapes = {} if event.shape is None else {"the tensor": event.shape}
            calls.append(Waiting(event.op, "user", event.where, shapes=shapes, step=event.step))
    calls += [rank.waiting] if rank.waiting else []
    first_whole_step = calls[0].step + 1 if calls and rank.dropped else 0
    counts: dict[int, int] = defaultdict(int)
    for call in calls:
        if call.step >= first_whole_step:
            call.channel, call.number = f"step {call.step}", counts[call.step]
            counts[call.step] += 1
            yield call
