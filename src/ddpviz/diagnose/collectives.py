"""Explains a hang, an abort or a wrong result where the ranks did not make the same call to torch.distributed."""

from bisect import bisect
from collections import Counter, defaultdict
from itertools import permutations

from msgspec.structs import replace

from ddpviz.diagnose.explanations import finding, quoted
from ddpviz.trace import Finding, Focus, Severity, pairing
from ddpviz.trace.events import Fetched, Forward, Waiting, Where
from ddpviz.trace.fixes import advise
from ddpviz.trace.messages import is_peers_fault, says
from ddpviz.trace.pairing import JOIN_BLOCK, RECEIVES, SENDS, Round
from ddpviz.trace.parsed import ParsedRank, ParsedTrace
from ddpviz.trace.phrases import listed, named_ranks

Calls = dict[int, Waiting]  # one call of each rank

_SAME_COUNT_WITHOUT_SAMPLER = (
    "Give every rank the same number of batches. An IterableDataset takes no sampler, so make its shards equal, "
    "or loop over `itertools.islice(loader, count)` with the smallest count."
)


def ended_in_collective(trace: ParsedTrace) -> bool:
    """Whether the first rank to fail did so because of a peer, and not by a fault of its own."""
    failed = trace.failed
    if failed is None or trace.outcome == "interrupted":
        return False
    if trace.outcome == "error":
        return is_peers_fault(failed.error)
    if trace.outcome == "hang":
        return trace.uses_nccl or any(rank.waiting for rank in trace.ranks)
    # An abort may come from the backend's own thread, just after the call that caused it has returned.
    return failed.waiting is not None or says(failed.output, "unequal-sizes", "timeout")


def stray_round(trace: ParsedTrace) -> Round | None:
    """The first round of calls that does not match, in a run that ended because of one."""
    found = _find_mismatch(trace)
    return found and found[0]


def collective_findings(trace: ParsedTrace) -> list[Finding]:
    found = _find_mismatch(trace)
    findings = _reduction_findings(trace, found[0].first if found else None)
    if found is None:  # ranks that wait are then waiting for one that is slow, stuck or dead
        unequal = pairing.unequal_buffers(trace.ranks)
        return [*findings, _describe_sizes(trace, unequal, "wrong")] if unequal else findings
    first, calls = found
    return [
        _describe_sizes(trace, first) if first.unequal_shapes else _describe_order(trace, calls),
        *findings,
    ]


def _reduction_findings(trace: ParsedTrace, stray: Waiting | None) -> list[Finding]:
    """One finding for each set of lines. After a stray call, the ranks' calls no longer belong together."""
    by_lines: dict[frozenset[Where | None], Round] = {}
    for found in pairing.unlike_reductions(trace.ranks):
        if stray is None or found.first.channel != stray.channel or found.first.number < stray.number:
            by_lines.setdefault(frozenset(call.where for call in found.calls.values()), found)
    return [_describe_reductions(trace, found) for found in by_lines.values()]


def _describe_reductions(trace: ParsedTrace, found: Round) -> Finding:
    groups: dict[tuple[str, Where | None], list[int]] = defaultdict(list)
    for rank, call in found.calls.items():
        groups[call.reduce_op, call.where].append(rank)
    lines = [
        quoted(trace, f"{named_ranks(ranks).capitalize()} passed {op}", where)
        for (op, where), ranks in groups.items()
    ]
    lines.append(
        "Nothing raised. Each rank applies its own reduction to a part of the data, so the result is wrong."
    )
    # The likeliest mistake is the reduction that the fewest ranks passed, and is not the default.
    rank = min(groups.items(), key=lambda pair: (len(pair[1]), pair[0][0] == "SUM"))[1][0]
    summary = f"The ranks entered {describe_call(found.first)} with different reductions."
    described = _finding(trace, rank, found.calls[rank], [], summary, lines, ["same-reduction"])
    described.severity = "wrong"
    return described


def _find_mismatch(trace: ParsedTrace) -> tuple[Round, Calls] | None:
    """Returns the first round that does not match, and the calls of which one is the stray call."""
    if not ended_in_collective(trace):
        return None
    rounds = pairing.rounds(trace.ranks)
    if found := _beside_join(trace, rounds):
        return found, found.calls
    if found := pairing.first_mismatch(trace.ranks, rounds):
        found = _earlier_stray_broadcast(found, rounds) or found
        return found, found.calls
    blocked = pairing.deadlock(trace.ranks, rounds, returns_early=trace.uses_nccl)
    if not blocked:
        return None
    return next(iter(blocked.values())), {rank: each.calls[rank] for rank, each in blocked.items()}


def _beside_join(trace: ParsedTrace, rounds: list[Round]) -> Round | None:
    """Finds a `join()` that some rank did not enter, or else the first call that `join()` could not answer."""
    joined = [rank.waiting for rank in trace.ranks if rank.waiting and rank.waiting.purpose == "join"]
    for found in rounds:
        if found.first.op == JOIN_BLOCK and found.absent:
            return found
        for join in joined:
            if found.first.channel == join.channel and found.first.number >= join.number:
                others = (call for call in found.calls.values() if call.purpose != "join")
                if any(call.purpose == "user" or [call.module] != join.covers for call in others):
                    return found
    return None


def _earlier_stray_broadcast(mismatch: Round, rounds: list[Round]) -> Round | None:
    """An extra buffer broadcast can pair with another rank's next one, so the fault may be further back."""
    stray = None
    for found in reversed(rounds[: rounds.index(mismatch)]):
        if found.first.channel != mismatch.first.channel or found.first.purpose == "gradients":
            break
        if found.first.purpose == "buffers" and len({call.where for call in found.calls.values()}) > 1:
            stray = found
    return stray


def describe_call(call: Waiting) -> str:
    if call.purpose == "user" and call.peer is not None:
        is_towards = call.op.startswith((*SENDS, "reduce", "gather"))
        return f"{call.op} {'to' if is_towards else 'from'} rank {call.peer}"
    group = f" in the group of {named_ranks(call.members)}" if call.members and call.peer is None else ""
    return {
        "wrap": f"DDP's broadcast of {call.module} at construction",
        "buffers": f"DDP's broadcast of {call.module}'s buffers",
        "buckets": f"DDP's broadcast of {call.module}'s gradient order",
        "gradients": f"DDP's all-reduce of {call.module}'s gradients",
        "join": "join()",
        "user": call.op,
    }[call.purpose] + group


def _positions(trace: ParsedTrace) -> list[str]:
    """Says where each rank stands. Ranks in the same place share a sentence."""
    places: dict[tuple[str, Where | None], list[int]] = defaultdict(list)
    for rank in trace.ranks:
        if rank.waiting:
            places[f"waited in {describe_call(rank.waiting)}", rank.waiting.where].append(rank.rank)
        elif pairing.has_finished(rank):
            places["had already finished", None].append(rank.rank)
        else:
            last = rank.last_seen_at
            places["was last seen" if last else "was in no collective", last].append(rank.rank)
    return [
        quoted(trace, f"{named_ranks(ranks).capitalize()} {state}", where)
        for (state, where), ranks in places.items()
    ]


def _describe_sizes(trace: ParsedTrace, found: Round, severity: Severity = "error") -> Finding:
    rank, call = min(found.calls.items(), key=lambda pair: pair[1].step)
    name, is_users = found.unequal_shapes[0], call.purpose == "user"
    sizes = ", ".join(
        f"{each.shapes.get(name, 'missing')} on rank {rank}" for rank, each in found.calls.items()
    )
    what, detail = f"different sizes of {name}", f"The shape of {name} is {sizes}."
    if call.op == "new_group":
        what, detail, ids = "different lists of ranks", f"Its list was {sizes}.", ["same-groups"]
        made = f"Groups are matched in the order of their making. Rank {rank} made it"
        detail += "\n" + quoted(trace, made, call.where)
    elif call.purpose == "wrap":
        ids = ["same-model"]
    else:
        ids = ["same-sizes"] if is_users else ["same-sizes", "plain-attribute"]
    silent = [quoted(trace, "Nothing raised, and the buffers were filled with misplaced values", call.where)]
    summary = f"The ranks entered {describe_call(call)} with {what}."
    lines = [detail, *(_positions(trace) if severity == "error" else silent)]
    described = _finding(trace, rank, call, [] if is_users else found.unequal_shapes, summary, lines, ids)
    return replace(described, severity=severity)


def _describe_order(trace: ParsedTrace, calls: Calls) -> Finding:
    company = Counter(pairing.identity(call) for call in calls.values())
    evaluating = {
        (rank.rank, event.where)
        for rank in trace.ranks
        for event in rank.events_of(Forward)
        if not (event.training and event.grad_enabled)
    } | {(rank, call.where) for rank, call in calls.items() if call.evaluates}

    def suspicion(rank: int) -> tuple[object, ...]:
        """Sorts the likeliest stray call first: a broadcast by DDP before an evaluation, on few ranks."""
        call = calls[rank]
        is_hidden = call.purpose in ("buffers", "buckets")
        return (
            call.purpose == "join",
            not (is_hidden and (rank, call.where) in evaluating),
            not call.op.startswith("new_"),
            company[pairing.identity(call)],
            not is_hidden,
        )

    rank = min(calls, key=suspicion)
    call, lines = calls[rank], _positions(trace)
    if all(call != each.waiting for each in trace.ranks):
        lines.append(quoted(trace, f"The first call that found no match was rank {rank}'s", call.where))
    counts = _unequal_batch_counts(trace)
    if counts:
        why, ids = _describe_counts(trace, counts)
    else:
        why, ids = _why(trace, call, calls, is_evaluating=(rank, call.where) in evaluating)
    summary = f"Rank {rank} started {describe_call(call)}, and not every rank made the same call."
    if call.op in (*SENDS, *RECEIVES):
        summary = f"Rank {rank} started {describe_call(call)}, and that rank never made the matching call."
    described = _finding(trace, rank, call, [], summary, [*lines, why], ids)
    if any(count.is_iterable for count in counts.values()):
        described.remedies[0] = replace(described.remedies[0], advice=_SAME_COUNT_WITHOUT_SAMPLER)
    return described


def _unequal_batch_counts(trace: ParsedTrace) -> dict[int, Fetched]:
    """How far each rank got in the first training pass in which one ran out of batches, and another trained on."""
    calls = (call for rank in trace.ranks for call in pairing.calls_of(rank))
    if any(call.purpose == "join" for call in calls):
        return {}
    passes: dict[tuple[Where | None, int], dict[int, Fetched]] = defaultdict(dict)
    for rank in trace.ranks:
        for count in rank.events_of(Fetched):
            passes[count.where, count.number][rank.rank] = count
    for counts in passes.values():
        for (_, short), (number, long) in permutations(counts.items(), 2):
            trained_on = long.backwards > short.backwards or _is_training_on(trace.rank(number), long)
            if short.ended and long.batches > short.batches and trained_on:
                return counts
    return {}


def _is_training_on(rank: ParsedRank | None, count: Fetched) -> bool:
    """Whether the run ended while this rank trained on that batch. It may have fetched it and left the loop."""
    if rank is None or rank.last(Fetched) is not count or (count.ended and not count.backwards):
        return False
    waiting, forward = rank.waiting, rank.last(Forward)
    if waiting and waiting.purpose in ("buffers", "buckets", "gradients"):
        return not waiting.evaluates
    return forward is not None and forward.index > count.index and forward.training and forward.grad_enabled


def _describe_counts(trace: ParsedTrace, counts: dict[int, Fetched]) -> tuple[str, list[str]]:
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, count in counts.items():
        ranks[f"{'' if count.ended else 'at least '}{count.batches}"].append(rank)
    numbers = listed([f"{number} on {named_ranks(own)}" for number, own in ranks.items()], None)
    where = next(iter(counts.values())).where
    why = quoted(trace, f"The ranks have different numbers of batches, {numbers}, from the loader", where)
    return why, _fixes_for_unequal_counts(trace)


def _fixes_for_unequal_counts(trace: ParsedTrace) -> list[str]:
    can_join = not any(map(_has_user_calls_in_steps, trace.ranks))
    return ["same-batch-count", "join"] if can_join else ["same-batch-count"]


def _why(trace: ParsedTrace, call: Waiting, calls: Calls, is_evaluating: bool) -> tuple[str, list[str]]:
    """Says why the ranks made different calls, if the trace shows it. Also returns the ids of the fixes."""
    if call.op == JOIN_BLOCK:
        why = "Inside join(), each forward makes one more collective, which the others did not make."
        return why, ["join-everywhere"]
    if any(rank.waiting and rank.waiting.purpose == "join" for rank in trace.ranks):
        if call.purpose != "user":
            why = "join() can answer for only one wrapped model, and this loop calls several."
            return why, ["same-batch-count"]
        why = "A rank in join() answers DDP's own collectives, and none of yours."
        return why, ["collectives-after-join"]
    if call.op.startswith("new_"):
        return "Every rank must make every group, even one that it is not in.", ["same-groups"]
    if call.op in (*SENDS, *RECEIVES):
        answers = [each for rank in trace.ranks if rank.rank == call.peer for each in pairing.calls_of(rank)]
        if tags := {each.tag for each in answers if each.members == call.members and each.tag != call.tag}:
            return f"Its tag is {call.tag}, and that rank used {listed(sorted(tags))}.", ["same-arguments"]
        is_ring = len(calls) > 1 and all(each.op in (*SENDS, *RECEIVES) for each in calls.values())
        why = "Every rank waits first, so none gets to the call that its peer is waiting for."
        return (why, ["start-both"]) if is_ring else ("", ["same-collectives"])
    if len({each.peer for each in calls.values()}) > 1 and len({each.op for each in calls.values()}) == 1:
        peers = listed([f"rank {rank} passed {each.peer}" for rank, each in calls.items()])
        return f"All ranks must pass it the same `src` or `dst`, but {peers}.", ["same-arguments"]
    if call.purpose in ("buffers", "buckets") and is_evaluating:
        return "A forward through DDP is a collective, in eval mode and under no_grad too.", ["module-alone"]
    if any(each.purpose in ("gradients", "buffers", "buckets") for each in calls.values()):
        skipping = [rank.rank for rank in trace.ranks if _skipped_a_backward(rank)]
        if 0 < len(skipping) < len(trace.ranks):
            who = named_ranks(skipping).capitalize()
            why = (
                f"{who} went on after a forward without a backward through the model, which the others made."
            )
            return why, ["same-backwards"]
        if any(each.purpose == "user" for each in calls.values()) and any(map(_awaits_backward, trace.ranks)):
            why = "Either only some ranks make this call before backward, or one of them has skipped its backward."
            return why, ["same-collectives"]
        if any(map(pairing.has_finished, trace.ranks)):
            return "One rank ran out of batches while another still had some.", _fixes_for_unequal_counts(
                trace
            )
        why = "Either only some ranks make this call, or the ranks have different numbers of batches."
        return why, ["same-collectives", "same-batch-count"]
    return "", ["same-collectives"]


def _forwards_for_each_backward(rank: ParsedRank) -> list[int]:
    """Counts the forwards through DDP before each backward, and lastly those after the last backward."""
    ends = [backward.end.index for backward in rank.backwards if backward.end.reductions]
    calls = (call for call in rank.model_calls if call.through_ddp and call.forward.grad_enabled)
    counts = Counter(bisect(ends, call.forward.index) for call in calls)
    return [counts[position] for position in range(len(ends) + 1)]


def _awaits_backward(rank: ParsedRank) -> bool:
    return bool(rank.waiting and rank.waiting.purpose == "user" and _forwards_for_each_backward(rank)[-1])


def _skipped_a_backward(rank: ParsedRank) -> bool:
    """Whether more forwards in a row have gone without a backward than is usual on this rank."""
    *counts, last = _forwards_for_each_backward(rank)
    usual = min(filter(None, counts), default=1)
    is_in_next_forward = rank.waiting is not None and rank.waiting.purpose in ("buffers", "buckets")
    has_gone_on = pairing.has_finished(rank) or is_in_next_forward
    return max([*counts, last + has_gone_on]) > usual


def _has_user_calls_in_steps(rank: ParsedRank) -> bool:
    """`join()` cannot answer a collective that the user's loop makes in every step."""
    steps = {call.step for call in pairing.calls_of(rank) if call.purpose == "user"}
    return any(step + 1 in steps for step in steps)


def _finding(
    trace: ParsedTrace,
    rank: int,
    call: Waiting,
    tensors: list[str],
    summary: str,
    lines: list[str],
    ids: list[str],
) -> Finding:
    return finding(
        call.where,
        tensors,
        lines,
        cause="collective-mismatch",
        severity="error",
        module=call.module,
        ranks=[each.rank for each in trace.ranks],
        summary=summary,
        remedies=advise(*ids),
        focus=Focus(rank),
    )
