"""A whole run: each rank's events, how it ended, and what it ran on."""

from typing import Literal

from msgspec import Struct

from ddpviz.trace.events import AnyEvent, Waiting, Where
from ddpviz.trace.weights import History

BufferSync = Literal["bump", "preserve"]
Outcome = Literal["ok", "error", "hang", "crash", "interrupted"]
LEFT_OUT = "…"  # stands for each line of source that a saved trace does not hold


class RankTrace(Struct, kw_only=True):
    rank: int
    device: str = "cpu"
    # "running": it never reported an end, because it was ended after another failed, or was killed.
    # "stopped": it reached the step limit. "interrupted": Ctrl-C or SIGTERM ended it.
    status: Literal["ok", "error", "hang", "crash", "stopped", "interrupted", "running"] = "running"
    error: str | None = None  # the exception's message; for a hang or a crash, what was observed
    error_type: str | None = None
    traceback: str | None = None  # for a hang, where the rank stood
    failed_at: float | None = None  # seconds since the epoch
    output: str = ""  # standard output and error, in order
    events: list[AnyEvent] = []
    dropped: int = 0  # older events that are no longer kept
    weights: list[History] = []
    calls: list[Waiting] = []  # its latest collective and point-to-point calls, DDP's own among them
    new_shapes: list[Waiting] = []  # each buffer broadcast whose shapes were not those of the one before
    first_reductions: list[Waiting] = []  # its first calls that have a `reduce_op`
    waiting: Waiting | None = None  # the collective that it never left


class Trace(Struct, kw_only=True):
    torch_version: str
    world_size: int
    backend: str  # "gloo" or "nccl"; under `watch` it may also be a mix, such as "cpu:gloo,cuda:nccl"
    buffer_sync: BufferSync  # how the broadcast behaved in this run
    emulated: bool = False  # True where the installed torch does the other thing
    emulated_gpus: bool = False  # True where the program was shown GPUs, and ran on the CPU
    sync_batch_norm_on_cpu: bool = False  # True where torch would have refused the layer
    job: str = ""  # under `watch`, a name that the ranks of one job share
    began_at: float = 0  # seconds since the epoch, under `watch`
    recorded: bool = True
    outcome: Outcome = "ok"
    first_failed: int | None = None  # a rank number
    ranks: list[RankTrace] = []  # in rank order; fewer than world_size where only some were loaded
    sources: dict[str, str] = {}
    remarks: list[str] = []  # what the launcher has to say about how the program was started
    arguments: list[str] = []  # the program's; never saved, and taken out of the errors that are
    # Whether the samples of the batch picture are standardised, and if so, whether the ranks share a scale.
    standardised: Literal["", "together", "by rank"] = ""

    @property
    def failed(self) -> RankTrace | None:
        return next((rank for rank in self.ranks if rank.rank == self.first_failed), None)

    @property
    def error(self) -> str | None:
        return self.failed.error if self.failed else None

    @property
    def uses_nccl(self) -> bool:
        """A group may have a backend for each kind of device. Older traces have "undefined" for such a group."""
        is_on_gpu = any(rank.device.startswith("cuda") for rank in self.ranks)
        return "nccl" in self.backend.lower() or (self.backend == "undefined" and is_on_gpu)

    @property
    def setup(self) -> str:
        """What ran, in a line. Every view shows it, so that no emulation goes unlabelled."""
        devices = {rank.device for rank in self.ranks}
        gpus = "a GPU each" if len(devices) == len(self.ranks) else "shared GPUs"
        hardware = "CPU" if devices <= {"cpu"} else gpus
        hardware = "CPU (the GPUs are emulated)" if self.emulated_gpus else hardware
        backend = {"gloo": "Gloo", "nccl": "NCCL", "cpu:gloo,cuda:nccl": "Gloo and NCCL"}.get(
            self.backend, self.backend
        )
        behaviour = {"bump": "as up to torch 2.11", "preserve": "as from torch 2.12"}[self.buffer_sync]
        origin = "emulated" if self.emulated else "torch's own"
        ranks = "1 rank" if self.world_size == 1 else f"{self.world_size} ranks"
        return (
            f"{ranks}, {backend} on {hardware}, torch {self.torch_version}. "
            f'Buffer broadcast "{self.buffer_sync}", {behaviour} ({origin}).'
            + " SyncBatchNorm is torch's own, on CPU kernels that ddpviz supplies."
            * self.sync_batch_norm_on_cpu
        )

    def code(self, where: Where | None) -> str:
        """The source line at `where`, or "" if it was not recorded."""
        lines = self.sources.get(where.file, "").split("\n") if where else []
        code = lines[where.line - 1].strip() if where and 0 < where.line <= len(lines) else ""
        return "" if code == LEFT_OUT else code
