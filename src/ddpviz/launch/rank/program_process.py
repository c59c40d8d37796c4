"""One Python process of a program, from its `import torch` to its end. It may turn out to be a rank."""

import faulthandler
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ddpviz.internals.patching import wrapped
from ddpviz.launch.protocol import Job, Refusal, ScriptError, StartsOwnRanks, is_launcher, sigterm_note
from ddpviz.launch.rank import exits, fast_spawn
from ddpviz.launch.rank.connection import Connection
from ddpviz.launch.rank.first_copy import LaunchersVariables
from ddpviz.launch.rank.observer import Observer
from ddpviz.launch.rank.rendezvous import meet_through_files

# Set by a process as it becomes a rank. What it starts after that is most likely a DataLoader worker.
_BELOW_A_RANK = "DDPVIZ_FOLLOW_BELOW_A_RANK"


class ProgramProcess:
    def __init__(self, job: Job, connection: Connection) -> None:
        self.observer = Observer(job, connection)
        self.has_joined = self._has_ended = self._is_followed = False
        self._variables: LaunchersVariables | None = None  # until a first copy has shown what it is

    def begin(self, is_followed: bool) -> None:
        self._is_followed = is_followed
        self.observer.setup.rank = None
        exits.listeners[:] = [self.end]
        self.observer.emulate()
        meet_through_files(self.observer.job, self._join, lambda: self.observer.update(has_left=True))
        # A launcher trains nothing, and the recorder would cost it seconds of imports.
        if _BELOW_A_RANK not in os.environ and not (is_followed and is_launcher(sys.orig_argv[:3])):
            self.observer.record()
        if (alone := self.observer.job.alone) is not None:
            self._variables = LaunchersVariables(alone, self.observer.update)

    def start_own_ranks(self, count: int = 0) -> None:
        """A script that was started as a rank is about to start ranks itself."""
        if self.has_joined or self.observer.job.rank is None:
            return
        if self._variables is None:
            self.refuse(StartsOwnRanks())
        self._variables.take_away()
        self._variables = self.observer.job.rank = None
        self.observer.update(own_ranks=count)

    def refuse(self, error: Exception) -> NoReturn:
        """No exception is raised here, as the program could catch it."""
        self._connect()
        self.observer.connection.report(Refusal(error))
        self.observer.connection.wait_to_be_ended()

    def end(self, error: BaseException | None) -> None:
        """For a process that the program started. The first call counts."""
        if not self.observer.connection.is_ours:
            if not isinstance(error, Exception) or self.has_joined:
                return
            self._connect()  # a fork that failed on its way to becoming a rank
        if self._has_ended or not self._is_followed:
            return
        self._has_ended = True
        ending = self.observer.end(error)
        self.observer.connection.report(ending)
        if self.has_joined and ending.status != "ok":
            # Its launcher would end the other ranks before they had reported.
            self.observer.connection.wait_to_be_ended()

    def _connect(self) -> None:
        if not self.observer.connection.is_ours:
            connection = Connection.dial(self.observer.job.environment)
            connection.wait_for_job()
            self._is_followed, self._has_ended, self.has_joined = True, False, False
            self.observer.setup.rank = self.observer.job.rank = None
            self.observer.carry_on_in_fork(connection)

    def _join(self, rank: int, world_size: int) -> None:
        self._connect()
        job = self.observer.job
        is_as_started = (rank, world_size) == (job.rank, job.world_size)
        chose_its_rank = bool(self._variables) and not self.observer.setup.read_rank
        if (chose_its_rank or not is_as_started) and multiprocessing.active_children():
            self.start_own_ranks()
        if job.rank is not None and not is_as_started:
            self._refuse_other_rank(rank, world_size)
        if not self.has_joined:
            if self._variables:
                self._variables.keep()
                fast_spawn.dismiss()
            self.has_joined = True
            os.environ[_BELOW_A_RANK] = "1"
            self._notice_errors_in_a_pool()
            self._notice_sigterm()
            self.observer.update(rank=rank, world_size=world_size)
            self.observer.record(after_imports=True)
        self.observer.update(has_left=False)

    def _refuse_other_rank(self, rank: int, world_size: int) -> NoReturn:
        job = self.observer.job
        name = os.path.basename(sys.argv[0])
        if world_size != job.world_size:
            problem = (
                f"asks init_process_group for a world size of {world_size}, but {job.world_size} ranks were "
                f"started. Use --nproc-per-node {world_size} (in Python, world_size={world_size})."
            )
        else:
            problem = (
                f"tells init_process_group that rank {job.rank} is rank {rank}. "
                "Let it read the rank from the RANK environment variable, as it would under torchrun."
            )
        self.refuse(ScriptError(f"{name} {problem}"))

    def _notice_sigterm(self) -> None:
        """A launcher sends it to the other ranks when one has died. They must not be blamed for that."""
        if self._is_followed and sys.platform != "win32":
            # A handler in Python would not run in a rank that waits in a collective.
            note = os.open(sigterm_note(self.observer.job, os.getpid()), os.O_WRONLY | os.O_CREAT, 0o600)
            faulthandler.register(signal.SIGTERM, note, chain=True)

    def _notice_errors_in_a_pool(self) -> None:
        """A pool's worker sends its exception to its parent, and lives on."""

        def packing(original: Callable[..., None], box: object, error: BaseException, *args: Any) -> None:
            self.end(error)
            original(box, error, *args)

        for module, name in (
            ("multiprocessing.pool", "ExceptionWithTraceback"),
            ("concurrent.futures.process", "_ExceptionWithTraceback"),
        ):
            if kind := getattr(sys.modules.get(module), name, None):
                kind.__init__ = wrapped(kind.__init__, packing)
