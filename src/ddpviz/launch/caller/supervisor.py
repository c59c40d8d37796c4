"""Watches the processes of one run until it is over, and leaves nothing of them behind."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ddpviz.launch.caller import environment
from ddpviz.launch.caller.following import Follower
from ddpviz.launch.caller.handles import Followed, Handle, Started
from ddpviz.launch.caller.output import Echo
from ddpviz.launch.caller.processes import StartError, pool, start_method, without_torch
from ddpviz.launch.caller.traces import Finished, Stop, assemble, jobs_among, world_size_of
from ddpviz.launch.pickling import cell_sources
from ddpviz.launch.protocol import (
    MAX_WORLD_SIZE,
    SERIES_VARIABLE,
    Command,
    Job,
    Script,
    ScriptError,
    StartsOwnRanks,
    is_launcher,
)
from ddpviz.launch.scratch import new_folder_name, remove_scratch
from ddpviz.trace import first_failure

# All in seconds.
START_LIMIT = 300.0
# A rank that has ended keeps its connections for a while, so as not to cut off a peer that is only
# behind. Then it goes, so that a peer that waits for it finds out.
LINGER_AFTER_SUCCESS = 1.0
LINGER_AFTER_FAILURE = 0.25
GRACE = 3.0  # after a failure, for the other ranks to meet the same one
STACK_WAIT = 2.0
TICK = 0.05
ECHO_EVERY = 0.5

_STARTED_TWICE = (
    "The script starts its own ranks, but had read torchrun's variables. So it was started "
    "again, and its first lines ran more than once. To start it once, give it as a command: -- python SCRIPT"
)


class Cancelled(Exception):
    """The run was ended through its `cancel` event."""


def execute(
    job: Job,
    cancel: threading.Event | None = None,
    echo: Echo | None = None,
    on_post: Callable[[Any], object] | None = None,
) -> list[Finished]:
    """What came of each job that the work ran: a function runs one. After Ctrl-C, what was seen until then."""
    job = replace(job, folder=os.getcwd(), path=list(sys.path), cells=cell_sources())
    job.is_forked = start_method() == "fork"
    job.sends_prints = bool(echo and echo.source == "prints")
    interrupted, done = threading.Event(), threading.Event()
    outcome: Future[list[Finished]] = Future()
    posts: deque[Any] = deque()

    def pass_on() -> None:
        while on_post and posts:
            on_post(posts.popleft())

    def attempt(as_ranks: bool) -> list[Finished]:
        with pool.in_use():
            try:
                return _Attempt(job, as_ranks, interrupted, cancel, echo, posts).run()
            except StartError:  # the fork server died as the run began
                return _Attempt(job, as_ranks, interrupted, cancel, echo, posts).run()

    def supervise() -> None:
        try:
            try:
                finished = attempt(as_ranks=not (isinstance(job.work, Command) or job.starts_own_ranks))
            except StartsOwnRanks:
                finished = attempt(as_ranks=False)
                for each in finished if job.keeps_files else []:
                    each.trace.remarks.append(_STARTED_TWICE)
            outcome.set_result(finished)
        except BaseException as error:
            outcome.set_exception(error)
        done.set()

    # Python raises KeyboardInterrupt in the main thread only. With the work in another, no interrupt
    # can fall between making a process and noting that it must be ended.
    thread = threading.Thread(target=supervise, name="ddpviz supervisor", daemon=True)
    try:
        thread.start()
        while not done.wait(TICK if on_post else ECHO_EVERY):  # Windows cannot interrupt an endless wait
            pass_on()
            if echo:
                echo.flush()
    except BaseException as interrupt:
        interrupted.set()
        has_trace = bool(thread.ident) and done.wait(15) and not outcome.exception()
        if not (isinstance(interrupt, KeyboardInterrupt) and has_trace):
            raise interrupt.with_traceback(None) from None
        outcome.result()[-1].was_interrupted = True
    if echo:
        echo.flush(is_last=True)
    if error := outcome.exception():
        raise error.with_traceback(None) if isinstance(error, ValueError | Cancelled) else error
    pass_on()
    return outcome.result()


class _Attempt:
    """`as_ranks`: ddpviz starts the work once for each rank. Otherwise the work starts its own ranks."""

    def __init__(
        self,
        job: Job,
        as_ranks: bool,
        interrupted: threading.Event,
        cancel: threading.Event | None,
        echo: Echo | None,
        posts: deque[Any],
    ) -> None:
        self._posts = posts
        # A function's ranks make this folder, as only they can remove it if the caller is killed.
        self._job = replace(job, scratch=new_folder_name())
        self._as_ranks, self._interrupted, self._cancel, self._echo = as_ranks, interrupted, cancel, echo
        self._news = threading.Event()
        self._started: list[Started] = []
        self._held: list[Started] = []  # copies of a script that wait to see what the first one does
        self._is_undecided = as_ranks and isinstance(job.work, Script) and job.starts_own_ranks is None
        self._followed: list[Handle] = []

    @property
    def _handles(self) -> list[Handle]:
        return [*self._started, *self._followed]

    def run(self) -> list[Finished]:
        job = self._job
        follower = None if isinstance(job.work, bytes) else Follower(job.scratch)
        try:
            self._start(follower)
            stop, stopped_at = self._watch(), time.time()
            endings = [handle.ending for handle in self._handles if handle.ending]
            if stop != "over" or any(
                first_failure.timed_out(each.error_type, each.error) for each in endings
            ):
                self._collect_stacks()
        finally:
            if follower:
                follower.close()
            for step in ("stop_listening", "kill", "wait_until_gone"):
                for handle in (*self._handles, *self._held):
                    getattr(handle, step)()
            remove_scratch(job.scratch)
            if not isinstance(job.work, Command):
                endings = [handle.ending for handle in self._started if handle.ending]
                pool.prepare(job.world_size, (name for ending in endings for name in ending.imported))
        finished = assemble(job, self._handles, stop, stopped_at)
        if any(handle.joined_at for handle in self._handles):
            finished[-1].started_own_ranks = not self._as_ranks
        return finished

    def _start(self, follower: Follower | None) -> None:
        job, port = self._job, environment.free_port()
        # Srun starts a command once for each task, and a launcher is given one task.
        is_tasks = job.slurm and isinstance(job.work, Command) and not is_launcher(job.work.words)
        count = job.world_size if self._as_ranks or is_tasks else 1
        shared = environment.inherited(as_launcher=self._as_ranks or job.slurm) | job.environment
        if job.emulate_gpus:
            shared["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(job.world_size)))
        if job.slurm:
            shared = environment.with_scontrol(shared, job.scratch)
        if job.series and not job.keeps_files:
            shared[SERIES_VARIABLE] = job.series
        if follower:
            shared = follower.with_hook(shared)
            for_followed = replace(job, rank=None, environment=shared, sends_prints=True)

            def on_call(channel: Any, pid: int) -> None:
                self._followed.append(Followed(channel, pid, for_followed, self._news, self._echo))

            follower.start(on_call)
        if isinstance(job.work, Command):
            processes = [without_torch() for _ in range(count)]
        else:
            processes = pool.take(count, [job.scratch, job.series])
        for number, process in enumerate(processes):
            variables = {}
            if job.slurm:
                variables = environment.as_srun_sets(number, count, job.world_size, port)
            elif self._as_ranks:
                variables = environment.as_torchrun_sets(number, count, port, os.path.basename(job.scratch))
            own = replace(job, rank=number if self._as_ranks else None, environment=shared | variables)
            if self._is_undecided and number == 0:
                alone = environment.as_srun_sets(0, 1, job.world_size, port) if job.slurm else shared
                own.alone = {name: alone.get(name) for name in variables}
            self._held.append(Started(process, own, self._news, self._echo))
            self._held[-1].posts = self._posts
        self._release(1 if self._is_undecided else count)

    def _release(self, count: int) -> None:
        for handle in self._held[:count]:
            handle.begin()
            self._started.append(self._held.pop(0))

    def _notice_own_ranks(self, now: float) -> None:
        """Decides whether a script is one rank or starts its own, as soon as its first copy shows it."""
        first = self._started[0]
        if not (setup := first.setup):
            return
        sizes = [handle.setup.world_size for handle in self._followed if handle.setup and handle.joined_at]
        if self._is_undecided:
            has_ended = first.ended_at is not None
            needs_no_peers = has_ended and not first.joined_at and (first.has_failed or not setup.read_rank)
            may_wait_for_peers = setup.read_rank and self._idle(now) > self._job.timeout / 2
            if setup.own_ranks is not None or sizes or (needs_no_peers and self._held):
                self._is_undecided = self._as_ranks = False
                first.job.rank = None
            elif first.joined_at or has_ended or may_wait_for_peers:
                self._is_undecided = False
                self._release(len(self._held))
        # It may have taken WORLD_SIZE for its number of computers, and would then wait for the others' ranks.
        expected = setup.own_ranks or self._job.world_size
        joined_as_rank = first.job.alone is not None and first.joined_at and setup.own_ranks is None
        if sizes and (self._as_ranks or joined_as_rank or (setup.read_world_size and max(sizes) > expected)):
            raise StartsOwnRanks

    def _idle(self, now: float) -> float:
        if any(handle.is_starting for handle in self._handles):
            return 0
        return now - max(handle.last_progress for handle in self._handles)

    def _watch(self) -> Stop:
        while True:
            self._news.clear()
            now = time.monotonic()
            self._notice_own_ranks(now)
            handles = self._handles
            if self._cancel and self._cancel.is_set():
                raise Cancelled("The run was cancelled.")
            if self._interrupted.is_set():
                return "interrupted"
            for handle in handles:
                if handle.refusal:
                    raise handle.refusal
                if handle.setup and handle.setup.world_size > MAX_WORLD_SIZE:
                    raise ScriptError(
                        f"The program starts {handle.setup.world_size} ranks, and the limit is {MAX_WORLD_SIZE}. "
                        "Start it with fewer: two show most faults."
                    )
            starting = [handle for handle in handles if handle.is_starting]
            if self._are_ranks_done(now) if self._as_ranks else self._is_program_done(now):
                return "over"
            if any(now - handle.began_at > START_LIMIT for handle in starting):
                raise TimeoutError(f"The ranks did not start within {START_LIMIT:g} s.")
            if self._idle(now) > self._job.timeout:
                return "stalled"
            self._news.wait(TICK)

    def _are_ranks_done(self, now: float) -> bool:
        if self._is_undecided and self._started[0].setup:  # it ended a moment ago
            return False
        ended = {handle: now - handle.ended_at for handle in self._started if handle.ended_at is not None}
        if len(ended) == len(self._started):
            return True
        all_started = not any(handle.is_starting for handle in self._started)
        for handle, since in ended.items():
            if all_started and since > (LINGER_AFTER_FAILURE if handle.has_failed else LINGER_AFTER_SUCCESS):
                handle.kill()
            # A lost peer is no reason to stop: its cause has yet to be reported.
            ending = handle.ending
            is_cut_off = ending and first_failure.lost_its_peer(ending.error_type, ending.error)
            if handle.has_failed and not is_cut_off and since > GRACE:
                return True
        return False

    def _is_program_done(self, now: float) -> bool:
        """A program goes on after ranks that have finished, but not after ranks that failed or were stopped."""
        handles = self._handles
        for ranks in jobs_among(handles):
            members = list(ranks.values())
            if _since_cut_short(members, now) > (0 if _have_ended(members, world_size_of(ranks)) else GRACE):
                return True
        others = [handle for handle in handles if handle.rank is None]
        if any(handle.ending and handle.ending.status == "stopped" for handle in others):
            return True
        ranks_ended = _have_ended([handle for handle in handles if handle.rank is not None])
        is_over = ranks_ended and _have_ended(self._started)
        return is_over or _since_cut_short(self._started, now) > GRACE

    def _collect_stacks(self) -> None:
        running = [handle for handle in self._handles if handle.setup and handle.ended_at is None]
        for handle in running:
            handle.ask_for_stack()
        deadline = time.monotonic() + STACK_WAIT
        while not all(handle.stack or handle.ended_at for handle in running) and time.monotonic() < deadline:
            self._news.wait(TICK)
            self._news.clear()


def _have_ended(handles: Sequence[Handle], count: int = 0) -> bool:
    return len(handles) >= count and all(handle.ended_at is not None for handle in handles)


def _since_cut_short(handles: Sequence[Handle], now: float) -> float:
    """Seconds since the first of them failed or reached the step limit, or -1."""
    ends = [
        h.ended_at for h in handles if h.ended_at is not None and not (h.ending and h.ending.status == "ok")
    ]
    return max(now - min(ends), 1e-9) if ends else -1
