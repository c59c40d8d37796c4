"""What every process of a run does round the user's code: it emulates, records, and reports its end."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpviz.emulate.buffer_broadcast import behaving_as
from ddpviz.emulate.gpus import emulate_gpus
from ddpviz.emulate.gpus.visibility import notice_questions_about_gpus
from ddpviz.emulate.sync_batch_norm import sync_batch_norm_on_cpu
from ddpviz.internals.buffer_broadcast import installed_buffer_sync
from ddpviz.internals.ddp import CHECK_SYNC_BATCH_NORM
from ddpviz.internals.groups import collectives_started
from ddpviz.internals.patching import patched
from ddpviz.launch import pickling
from ddpviz.launch.protocol import Ending, Job, Printed, Setup
from ddpviz.launch.rank.connection import Connection
from ddpviz.launch.rank.tracebacks import failure
from ddpviz.record import Recorder
from ddpviz.record.step_limit import StepLimit, step_limit


class Observer:
    _notes_of_progress = 0

    @classmethod
    def note_progress(cls) -> None:
        """For a hook in a run that is not recorded, so that a slow forward is not taken for a hang."""
        cls._notes_of_progress += 1

    def __init__(self, job: Job, connection: Connection) -> None:
        self.job, self.connection = job, connection
        installed = installed_buffer_sync()
        behaviour = job.buffer_sync or installed
        self.setup = Setup(
            str(torch.__version__), behaviour, behaviour != installed, job.rank, job.world_size
        )
        self.setup.rank_variable = os.environ.get("RANK")
        self.result: Any = None
        self.classes: list[type] = []  # those that came from the caller, for a result to refer to
        self._emulations, self._around, self._recording = ExitStack(), ExitStack(), ExitStack()
        self._is_recording = self._is_returning = self._has_gpu_model = False
        self._steps_taken = 0

    def update(self, **facts: Any) -> None:
        if any(getattr(self.setup, name) != value for name, value in facts.items()):
            vars(self.setup).update(facts)
            self.connection.report(self.setup)

    def emulate(self) -> None:
        """The emulations stay until the process ends, as its exit handlers may need them."""
        enter = self._emulations.enter_context
        enter(behaving_as(self.job.buffer_sync))
        enter(sync_batch_norm_on_cpu(lambda: self.update(sync_batch_norm_on_cpu=True)))
        enter(patched(DistributedDataParallel, CHECK_SYNC_BATCH_NORM, self._note_device))
        if self.job.emulate_gpus:
            enter(emulate_gpus(self.job.world_size, self._remark))
        elif not isinstance(self.job.work, bytes):
            notice_questions_about_gpus(self._note_question)
        enter(register_optimizer_step_post_hook(self._count_step))
        if self.job.sends_prints:
            self._send_prints()
        self._introduce()

    def record(self, after_imports: bool = False) -> None:
        if self._is_recording:
            return
        self._is_recording = True
        if self.job.around:
            around, _, self.classes = pickling.unpack(self.job.around)
            self.result = self._around.enter_context(around())
            self.job.around = None  # a fork inherits it
        self._recording.enter_context(
            Recorder(
                lambda messages: self.connection.report(list(messages)), self.job.max_steps, after_imports
            )
            if self.job.record
            else step_limit(self.job.max_steps)
        )

    def carry_on_in_fork(self, connection: Connection) -> None:
        """A fork has kept the emulations, but its recorder has stopped and its line is its parent's."""
        self.connection = connection
        self._is_recording = self._is_recording and not self.job.record
        if not self.job.sends_prints:
            self.job.sends_prints = True
            self._send_prints()
        self._introduce()

    def end(self, error: BaseException | None) -> Ending:
        if isinstance(error, SystemExit) and error.code in (0, None):
            error = None
        try:
            for stack in (self._recording, self._around):
                stack.__exit__(*((type(error), error, error.__traceback__) if error else (None, None, None)))
        except BaseException as own_error:
            error = error or own_error
        if isinstance(error, Exception) and not isinstance(self.job.work, bytes):
            self.update(has_gpu=torch.cuda.device_count() > 0)
        self._is_returning = True
        try:
            result = pickling.pack_result(self.result, self.classes)
        except TypeError as unpicklable:
            result, error = None, error or unpicklable
        ending = (
            Ending("stopped") if isinstance(error, StepLimit) else failure(error) if error else Ending("ok")
        )
        ending.result = result
        return ending

    def _introduce(self) -> None:
        self.connection.report(self.setup)
        self.connection.report_changes(self._progress, min(self.job.timeout / 4, 1))

    def _progress(self) -> object:
        """Signs of life that need no recorder."""
        if self._is_returning and isinstance(self.job.work, bytes):
            return time.monotonic()  # pickling a large result takes time that is not the user's
        return self._steps_taken, self._notes_of_progress, collectives_started(), len(sys.modules)

    def _count_step(self, optimizer: object, *_: object) -> None:
        self._steps_taken += 1

    def _note_device(self, check: Callable[..., None], ddp: Any, module: torch.nn.Module) -> None:
        """The model says what the run is on: a rank that has a GPU may leave it unused."""
        check(ddp, module)
        backend = str(dist.get_backend(ddp.process_group))
        if ddp.device_type == "cuda":
            self.update(device=str(ddp.device), backend="gloo" if backend == "gloo" else "nccl")
        elif not self._has_gpu_model:
            self.update(device=ddp.device_type, backend="mpi" if backend == "mpi" else "gloo")
        self._has_gpu_model |= ddp.device_type == "cuda"

    def _note_question(self) -> None:
        if not self.setup.asked_for_gpu:
            # device_count leaves CUDA uninitialised, so the program can still fork.
            self.update(asked_for_gpu=True, has_gpu=torch.cuda.device_count() > 0)

    def _remark(self, remark: str) -> None:
        self.update(remarks=list(dict.fromkeys([*self.setup.remarks, remark])))

    def _send_prints(self) -> None:
        def write(original: Callable[[str], int], text: str) -> int:
            written = original(text)
            self.connection.report(Printed(str(text)))
            return written

        with suppress(AttributeError):  # the program has no standard output, or one of its own kind
            self._emulations.enter_context(patched(sys.stdout, "write", write))
