"""Makes traces of what the processes of a run reported. A program may run several jobs, one after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ddpviz.launch.caller.handles import Handle, Started
from ddpviz.launch.caller.own_error import failed_before_torch, put_own_error
from ddpviz.launch.caller.processes import StartError
from ddpviz.launch.protocol import Command, Job, ScriptError, Setup
from ddpviz.trace import RankTrace, Trace, first_failure
from ddpviz.trace.messages import cure_for

LAST_OUTPUT = 2_000

# Why the caller ended a run: it was over, nothing moved, or the user asked.
Stop = Literal["over", "stalled", "interrupted"]


@dataclass
class Finished:
    trace: Trace
    results: list[bytes | None]  # each rank's, packed
    asked_for_gpu: bool
    has_gpu: bool
    was_interrupted: bool = False
    started_own_ranks: bool | None = None  # None where the run did not show it


def jobs_among(handles: Sequence[Handle]) -> list[dict[int, Handle]]:
    """The ranks of each job, by number. A number that comes a second time belongs to the next job."""
    jobs: list[dict[int, Handle]] = []
    for handle in sorted(handles, key=lambda handle: handle.joined_at or 0):
        if (rank := handle.rank) is not None:
            size = world_size_of({rank: handle})
            job = next((job for job in jobs if rank not in job and world_size_of(job) == size), None)
            if job is None:
                jobs.append({rank: handle})
            else:
                job[rank] = handle
    return jobs


def world_size_of(ranks: dict[int, Handle]) -> int:
    handle = next(iter(ranks.values()))
    return handle.setup.world_size if handle.setup else handle.job.world_size


def assemble(job: Job, handles: Sequence[Handle], stop: Stop, stopped_at: float) -> list[Finished]:
    started = [handle for handle in handles if isinstance(handle, Started)]
    output = "".join(str(handle.output) for handle in started if handle.job.rank is None)
    setups = [handle.setup for handle in handles if handle.setup]
    if not setups:
        raise _never_started(job, started, stop, output)
    jobs = jobs_among(handles)
    finished = []
    for members in jobs or [{}]:
        size = max(world_size_of(members), max(members) + 1) if members else 1
        cast = dict(members)
        is_last = not jobs or members is jobs[-1]
        others = [handle for handle in handles if handle.rank is None] if is_last else []
        culprit = _culprit(others, members, stop)
        absent = [number for number in range(size) if number not in members]
        if absent and (stand_in := culprit or (None if members else _busiest(others))):
            named = stand_in.setup.rank_variable if stand_in.setup else None
            cast[next((number for number in absent if str(number) == named), absent[0])] = stand_in
        ranks = [
            cast[number].trace(number) if number in cast else RankTrace(rank=number) for number in range(size)
        ]
        if culprit and not absent and all(rank.status == "ok" for rank in ranks):
            _fail_afterwards(ranks[0], culprit.trace(0))
        in_collective = _mark_unfinished(ranks, cast, job, stop if is_last else "over", stopped_at)
        if is_last and stop == "stalled" and all(rank.status == "ok" for rank in ranks):
            _hang_afterwards(ranks[0], others, job, stopped_at)
        for rank in ranks:
            _add_output(rank, output)
        if not members:
            put_own_error(ranks[0], output)
        own = [handle.setup for handle in cast.values() if handle.setup] or setups
        trace = _trace(job, ranks, in_collective, own, setups)
        trace.backend = trace.backend if members else "no backend"
        trace.sources = {file: text for each in cast.values() for file, text in each.log.sources.items()}
        if is_last and stop == "interrupted" and trace.outcome == "ok":
            trace.outcome = "interrupted"
        endings = [cast[number].ending if number in cast else None for number in range(size)]
        results = [ending.result if ending else None for ending in endings]
        asked, has_gpu = any(each.asked_for_gpu for each in setups), any(each.has_gpu for each in setups)
        finished.append(Finished(trace, results, asked, has_gpu))
    return finished


def _never_started(job: Job, started: Sequence[Handle], stop: Stop, output: str) -> BaseException:
    if stop == "interrupted":
        return KeyboardInterrupt("The ranks had not started yet.")
    failed = next((rank for rank in (handle.trace(0) for handle in started) if rank.error), None)
    if not isinstance(job.work, Command):
        assert failed
        detail = cure_for(failed.error) or failed.traceback or failed.output
        return StartError(f"The ranks could not start. {failed.error}\n{detail}")
    if failed and (message := failed_before_torch(output)):
        return ScriptError(message)
    end = failed.error if failed else "The command ran to its end."
    if stop == "stalled":
        end = f"The command made no progress for {job.timeout:g} s, the timeout."
    return ScriptError(
        f"{end} No Python process that ddpviz could follow imported torch, so nothing was checked."
        + (f"\nIts last output:\n{output[-LAST_OUTPUT:].rstrip()}" if output else "")
    )


def _culprit(others: Sequence[Handle], members: dict[int, Handle], stop: Stop) -> Handle | None:
    """The process that failed without being a rank, where the program did not get over that."""
    has_failed = any(isinstance(handle, Started) and handle.has_failed for handle in others)
    is_short = bool(members) and len(members) < world_size_of(members)
    if not has_failed and not is_short and (members or stop != "over" or not _only_children_failed(others)):
        return None
    # Its launcher fails after it, and ends its peers without an exception.
    failed = [handle for handle in others if handle.has_failed]
    return min(failed, key=lambda handle: (not handle.ending, handle.ended_at), default=None)


def _only_children_failed(others: Sequence[Handle]) -> bool:
    """`Process.join` and a shell's `wait` ignore how the children ended."""
    children = [handle for handle in others if not isinstance(handle, Started)]
    return any(handle.ending and handle.has_failed for handle in children)


def _busiest(handles: Sequence[Handle]) -> Handle:
    """Stands for a program that made no process group."""
    return max(
        (handle for handle in handles if handle.setup),
        key=lambda handle: (len(handle.trace(0).events), handle.began_at),
    )


def _fail_afterwards(rank: RankTrace, failed: RankTrace) -> None:
    rank.status, rank.error_type, rank.failed_at = "error", failed.error_type, failed.failed_at
    rank.error = (
        f"{failed.error}\nThe ranks had finished by then: this comes from another process of the program."
    )
    rank.traceback = failed.traceback


def _hang_afterwards(rank: RankTrace, others: Sequence[Handle], job: Job, stalled_at: float) -> None:
    rank.status, rank.failed_at = "hang", stalled_at
    rank.error = (
        f"The ranks finished, and then the program made no progress for {job.timeout:g} s, the timeout."
    )
    rank.traceback = next((handle.stack.text for handle in reversed(others) if handle.stack), None)


def _mark_unfinished(
    ranks: list[RankTrace], cast: dict[int, Handle], job: Job, stop: Stop, stopped_at: float
) -> set[int]:
    """Says why each rank that never reported an end did not. Returns those that were in a collective."""
    in_collective = set()
    at_the_limit = any(rank.status == "stopped" for rank in ranks) and not any(rank.error for rank in ranks)
    for rank in ranks:
        stack = cast[rank.rank].stack if rank.rank in cast else None
        if rank.status != "running":
            continue
        rank.traceback = stack.text if stack else None
        if stop == "interrupted":
            rank.status = "interrupted"
        elif at_the_limit:
            rank.status, rank.waiting = "stopped", None
        elif stop == "stalled" or stack:
            rank.status, rank.failed_at = "hang", stopped_at if stop == "stalled" else None
            if stop == "stalled":
                rank.error = f"No rank made progress for {job.timeout:g} s, the timeout."
                if rank.rank not in cast:
                    rank.error += f" No process joined as rank {rank.rank} of {len(ranks)}."
            if rank.waiting or (stack and stack.in_collective):
                in_collective.add(rank.rank)
    return in_collective


def _add_output(rank: RankTrace, of_the_program: str) -> None:
    """Standard error is not told apart by rank where the program starts them, so it goes to one that needs it."""
    if of_the_program and (rank.status == "crash" or rank.error_type == "SystemExit"):
        rank.output = of_the_program
    if rank.error_type == "SystemExit" and rank.output:  # argparse prints its reason, then exits
        rank.traceback = f"{rank.traceback or ''}\nIts last output:\n{rank.output[-LAST_OUTPUT:]}".lstrip()


def _trace(
    job: Job, ranks: list[RankTrace], in_collective: set[int], own: list[Setup], every: list[Setup]
) -> Trace:
    outcome, first_failed = first_failure.settle(ranks, in_collective)
    return Trace(
        torch_version=own[0].torch_version,
        world_size=len(ranks),
        backend=own[0].backend,
        buffer_sync=own[0].buffer_sync,
        emulated=own[0].emulated,
        emulated_gpus=job.emulate_gpus,
        sync_batch_norm_on_cpu=any(setup.sync_batch_norm_on_cpu for setup in own),
        recorded=job.record,
        outcome=outcome,
        first_failed=first_failed,
        ranks=ranks,
        remarks=list(dict.fromkeys(remark for setup in every for remark in setup.remarks)),
    )
