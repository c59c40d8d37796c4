"""Decides how a run ended, and which rank failed first. Most failures only follow from another."""

from collections.abc import Collection

from ddpviz.trace.messages import is_collective_timeout, is_lost_peer
from ddpviz.trace.pairing import is_stuck
from ddpviz.trace.trace import Outcome, RankTrace

SIGTERM = "SIGTERM"  # the `error_type` of a rank that this signal interrupted


def _from_backend(error_type: str | None) -> bool:
    """A user's own socket can be reset or time out too, but that raises an OSError."""
    return error_type == "RuntimeError" or (error_type or "").startswith("Dist")


def lost_its_peer(error_type: str | None, error: str | None) -> bool:
    return _from_backend(error_type) and is_lost_peer(error) and not is_collective_timeout(error)


def timed_out(error_type: str | None, error: str | None) -> bool:
    return _from_backend(error_type) and is_collective_timeout(error)


def settle(ranks: list[RankTrace], in_collective: Collection[int] = ()) -> tuple[Outcome, int | None]:
    """Returns the outcome and the rank to blame. A rank whose collective timed out is marked as hung."""
    cut_off = [rank for rank in ranks if lost_its_peer(rank.error_type, rank.error)]
    failed = [rank for rank in ranks if rank.error is not None and rank not in cut_off]
    for rank in failed:
        if timed_out(rank.error_type, rank.error):
            rank.status = "hang"
    if failed:
        # Of ranks that stalled together, the one outside a collective keeps the others waiting.
        first = min(failed, key=lambda rank: (rank.failed_at or 0, rank.rank in in_collective))
        if first.error_type or first.status == "crash":
            first = next(rank for rank in failed if rank.error == first.error)
        return (
            "hang" if first.status == "hang" else "error" if first.status == "error" else "crash",
            first.rank,
        )
    silent = next((rank for rank in ranks if rank.status == "running"), None)
    interrupted = [rank for rank in ranks if rank.status == "interrupted"]
    # A launcher sends SIGTERM to the other ranks when one has died.
    if interrupted and not (silent and all(rank.error_type == SIGTERM for rank in interrupted)):
        if not is_stuck(ranks):
            return "interrupted", interrupted[0].rank
        first = next((rank for rank in ranks if rank.waiting), interrupted[0])
        first.error = "It was interrupted while it waited in a call that could never have ended."
        return "hang", first.rank
    if silent:
        silent.error = f"Rank {silent.rank} never reported an end: it was killed, or is still running."
        return "hang" if silent.waiting and not (cut_off or interrupted) else "crash", silent.rank
    if not cut_off:
        return "ok", None
    if any(rank.status == "stopped" for rank in ranks):
        for rank in cut_off:
            rank.status = "stopped"
            rank.error = rank.error_type = rank.traceback = rank.failed_at = rank.waiting = None
        return "ok", None
    finished = [str(rank.rank) for rank in ranks if rank.status == "ok"]
    if not finished:
        return "error", cut_off[0].rank
    who = f"rank {finished[0]}" if len(finished) == 1 else f"ranks {', '.join(finished)}"
    for rank in cut_off:
        rank.status, rank.error_type = "hang", None
        rank.error = f"It waited in a collective for {who}, which had already finished."
    return "hang", cut_off[0].rank
