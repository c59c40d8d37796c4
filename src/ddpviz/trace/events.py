"""What one rank did, as plain data. The recorder writes these; everything else only reads them."""

from typing import Literal

from msgspec import Struct

from ddpviz.trace.places import StackFrame as StackFrame
from ddpviz.trace.places import TensorId, Values, Where
from ddpviz.trace.weights import History, Reading

Writer = Literal["ddp", "optimizer", "batch-norm", "user"]
Harm = Literal["broken", "wrong"]  # backward cannot use the saved tensor, or it gives a wrong gradient

# Below this, two results of one operation differ by rounding at most.
NEGLIGIBLE = 1e-9

# The `op` of a write that shows only in the value. Its `where` is the line that made the array, or the save.
NUMPY_WRITE = "a NumPy array"
OUTSIDE_WRITE = "shared memory"
# The `op` of a write that is a statement, and so has no name in the code.
ASSIGNMENTS = INDEX_ASSIGNMENT, DATA_ASSIGNMENT = "index assignment", "assignment to .data"


class Change(Struct, omit_defaults=True):
    """What one write did to one tensor. The value and the counter move independently."""

    tensor: TensorId
    version_before: int
    version_after: int
    changed: bool | None  # whether any element differs; None where it was not compared in full
    before: Values
    after: Values
    spoils: list[int] = []  # the index of each live Save that it bumped, changed or broadcast over

    @property
    def bumped(self) -> bool:
        return self.version_after != self.version_before

    @property
    def value_differs(self) -> bool:
        """Like `changed`, but it falls back on the first elements where the rest were not compared."""
        return self.before != self.after if self.changed is None else self.changed


class Event(Struct, tag_field="kind", tag=str.lower, kw_only=True, omit_defaults=True):
    index: int = 0  # its place in this rank's run; gaps show where old events were dropped
    step: int = 0  # optimizer steps finished before it
    where: Where | None = None


class Wrap(Event):
    """DDP's constructor copied rank 0's parameters and buffers into this rank's."""

    module: str
    syncs_buffers: bool
    find_unused_parameters: bool
    static_graph: bool
    changes: list[Change] = []  # empty where the model was wrapped before recording began
    # The argument that stopped the broadcast, or else the one that would on the releases that the run stands for.
    sync_flag: str = "broadcast_buffers"
    group: tuple[int, ...] | None = None  # the ranks that it averages over, where those are not all
    made_through: list[str] = []  # the library modules that made it; empty if the user's own code did
    library_buffers: list[str] = []  # those of layers whose code is not the user's
    sync_batch_norms: list[str] = []  # its SyncBatchNorm layers


class Buckets(Event):
    """How the reducer has grouped a model's parameters. One all-reduce leaves for each bucket, in order."""

    module: str
    buckets: list[list[str]]


class Sync(Event):
    """DDP copied rank 0's buffers into this rank's, before forward number `call`."""

    module: str
    call: int
    changes: list[Change]
    collectives: int
    bytes: int
    shapes: dict[str, list[int]] = {}


class Forward(Event):
    """A model starts computing. It follows its Sync, and precedes its Saves."""

    module: str
    call: int  # counted from 1, and afresh after each optimizer step on this model
    through: Literal["ddp", "bypass", "plain"]  # "bypass": wrapped, but called through .module
    training: bool
    grad_enabled: bool
    no_sync: bool = False
    broadcast_due: bool | None = None  # DDP's require_forward_param_sync as the call began
    in_group: bool | None = None  # for a plain forward: whether a process group had been started


class Returned(Event):
    """A forward through DDP ended with gradients on."""

    module: str
    call: int
    unreached: list[str] = []  # parameters that its outputs do not depend on


class Normalised(Event):
    """What the first normalisation layer of a forward did with channel 0 of its input."""

    module: str
    call: int
    layer: str
    # Whose statistics it used: this rank's batch, all ranks' batches, each sample's own, or the running ones.
    over: Literal["rank", "ranks", "sample", "running"]
    layer_type: str
    size: int  # samples in this rank's batch
    samples: Values  # the channel's mean in each of the first samples
    mean: float | None  # over this rank's whole batch
    running: Values = []  # running_mean[0] before and after the layer; empty where it has none


class Save(Event):
    """An operation kept a tensor for backward, with the version it had then."""

    tensor: TensorId
    version: int
    op: str  # as the user would call it: "batch_norm"
    node: str  # as torch's errors call it: "NativeBatchNormBackward0"
    shape: list[int]
    values: Values
    layer: str | None = None  # the submodule that was running
    module: str | None = None  # the model that was running, and which of its forwards
    call: int | None = None
    read: bool = True  # False where backward checks the version and never uses the value
    checkpointed: bool = False  # saved in a checkpoint's recomputation, where torch checks no version


class Write(Event):
    """An in-place write, outside DDP and optimizers, to a saved tensor, a parameter or a buffer."""

    by: Writer
    op: str
    change: Change


class Refused(Event):
    """Autograd would not allow an in-place write, or the use of a view that one had changed."""

    op: str
    error: str
    layer: str | None = None
    tensor: TensorId | None = None  # where the target is a parameter


class Resized(Event):
    """A parameter got another shape after DDP had laid out its buckets."""

    tensor: TensorId
    before: list[int]
    after: list[int]


class Recomputed(Event):
    """A checkpointed block computed other values in backward than in its forward. `where` is its call."""

    module: str | None
    raised: bool  # torch noticed, as the shapes or the number of saved tensors differed
    forward: int  # the index of the first event after its forward
    began: int  # the index of the first event of its recomputation
    keeps_random_state: bool


class Release(Event):
    """Graphs were dropped without a backward, and their saves with them."""

    saves: list[int]


class Backward(Event):
    """A backward pass starts. Conflicts, an AllReduce and a BackwardEnd follow."""

    api: Literal["backward", "grad"]


class GraphNode(Struct, omit_defaults=True):
    name: str  # as torch calls it: "NativeBatchNormBackward0"
    parents: list[int] = []  # the nodes that backward goes on to, by their place in the graph
    op: str = ""  # as the user would call it; empty for a node that no recorded operation made
    layer: str | None = None
    module: str | None = None  # the model that was running, and which of its forwards
    call: int | None = None
    where: Where | None = None
    saves: list[int] = []  # the index of each Save that it holds
    parameter: TensorId | None = None  # for the node that adds into a parameter's .grad
    continues: bool = False  # the call that made the node before it made this one too


class Graph(Event):
    """The autograd graph of a backward. It comes just before the BackwardEnd.

    It is recorded for the first backward on each line, and for the first few that met a fault.
    """

    nodes: list[GraphNode]  # oldest first, so the loss is last; then the parameters' nodes
    left_out: int = 0  # the oldest nodes of a very large graph


class Overwrite(Struct, omit_defaults=True):
    """One write to a tensor after it was saved for backward."""

    index: int  # of the Wrap, Sync, Write, Collective or Step
    by: Writer
    op: str
    where: Where | None
    version: int  # of the saved tensor, afterwards
    bumped: bool
    changed: bool
    call: int | None = None  # for a broadcast, the forward that it preceded
    layer: str | None = None  # the submodule that was running


class Conflict(Event):
    """Backward needed a tensor that was written after its save.

    It repeats the save and the writes, because their own events may have been dropped.
    """

    save: Save
    version: int  # as backward found it
    writes: list[Overwrite]  # empty where the recorder missed the write
    # "raised": torch stopped here. "unreached": it had stopped earlier. "used": it went ahead.
    fate: Literal["raised", "unreached", "used"]
    changed: bool = False  # whether the value differs from the saved one
    # Relative change of this operation's gradient, against the same with the saved value put back.
    # None where that was not measured: the value is unchanged or unread, or the operation is custom.
    gradient_error: float | None = None

    @property
    def changes_gradient(self) -> bool:
        error = self.gradient_error
        return self.changed and self.save.read and (error is None or error > NEGLIGIBLE)

    @property
    def harm(self) -> Harm | None:
        return "broken" if self.fate != "used" else "wrong" if self.changes_gradient else None

    @property
    def decisive_write(self) -> Overwrite | None:
        """The first write to bump the saved tensor, or else the first to change it."""
        return max(self.writes, key=lambda write: (write.bumped, write.bumped or write.changed), default=None)


class AllReduce(Event):
    """DDP averaged gradients over the ranks during this backward."""

    modules: list[str]
    collectives: int
    bytes: int
    tensor: TensorId | None = None  # one parameter, whose gradient `before` and `after` show
    before: Values = []
    after: Values = []


class Cut(Struct):
    """Why parameters that a forward used got no gradient."""

    parameters: list[str]
    # "unused-result": nothing cut the graph, but the loss does not depend on what they computed.
    by: Literal["checkpoint", "autocast", "no_grad", "operation", "frozen", "unused-result"]
    op: str = ""
    where: Where | None = None


class Reduction(Struct, omit_defaults=True):
    """How one backward went for the reducer of one wrapped model."""

    module: str
    armed: bool  # a forward through DDP had told it to expect gradients
    complete: bool  # it got all that it expected
    forward: Where | None  # the last forward with gradients on
    find_unused_parameters: bool = False
    static_graph: bool = False
    missing: list[str] = []  # parameters that it still waits for
    repeated: list[str] = []  # parameters whose gradient arrived a second time
    written_off: list[str] = []  # declared unused by the last forward, yet reached by this backward
    new: list[str] = []  # under a static graph: used now, and not in the first backward
    arrived: list[str] = []  # every gradient that this backward delivered, in order
    cuts: list[Cut] = []  # for parameters that are missing, or that find_unused_parameters skipped
    comm_hook: str = ""  # the function that replaces DDP's all-reduce


class BackwardEnd(Event):
    used: list[int] = []  # the index of each Save that it unpacked
    reductions: list[Reduction] = []
    error: str | None = None


class Collective(Event):
    """The user's own call to torch.distributed."""

    op: str
    bytes: int = 0
    source: int | None = None  # the sending rank of a broadcast
    before: Values = []
    after: Values = []
    changes: list[Change] = []  # where it wrote to a saved tensor, a parameter or a buffer
    shape: list[int] | None = None  # of the tensor that it sent


class Fetched(Event):
    """A DataLoader gave a batch while gradients were on, or ran out. `where` asked for the pass's first batch."""

    number: int  # of the pass, among those on its line
    batches: int  # so far in this pass
    backwards: int  # through wrapped models, so far in this pass
    ended: bool = False
    is_iterable: bool = False  # it reads an IterableDataset


class InLoss(Event, kw_only=True):
    """Something that the loss of a backward was computed from. Only the first few of each line are recorded.

    These events hold 32-bit checksums in place of data. None stands for what could not be read.
    """

    modules: list[str] = []  # the wrapped models that the backward reached
    backward: int = 0  # counts the backward passes that reached one
    route: int = 0  # equal on ranks that took the same parts of it


class Batch(InLoss):
    """A batch of a DataLoader. `where` asked for the first batch of its pass."""

    loader: int  # tells apart the loaders of one rank
    content: int | None
    indices: int | None = None  # None for an IterableDataset
    stored: int | None = None  # of what the dataset holds
    is_first: bool = False  # in its pass
    restarts: bool = False  # the loader had just run out
    has_sampler: bool = False  # a DistributedSampler
    epoch: int | None = None  # of that sampler's epoch, if it shuffles


class Noise(InLoss):
    """Random numbers, with a row for each example."""

    op: str
    shape: list[int]
    values: int | None
    has_generator: bool = False  # the user passed one
    number: int = 0  # of its line, in the order of the lines' first draws
    loss: int | None = None


class CutCollective(InLoss):
    """The user's own collective, for which the backward sent nothing to the other ranks."""

    op: str
    # What still carries a gradient: the rank's own tensor, put among the gathered ones or summed with the
    # others in place, or whatever a custom Function's backward returns.
    keeps: Literal["nothing", "own-part", "own-term", "function"]
    group: tuple[int, ...] | None = None  # its ranks, where those are not all
    function: str = ""
    gradient: int | None = None  # for an all_reduce with AVG, of the gradient of its result


class Unsynced(Struct):
    """Gradients of a wrapped model that are still this rank's own."""

    module: str
    parameters: list[str]
    reason: Literal[
        "bypass",
        "no_sync",
        "second-backward",
        "incomplete",
        "frozen-at-wrap",
        "assigned",
        "outside",
        "dropped",
        "replaced",
        "in-backward",
    ]
    forward: Where | None


class Step(Event):
    """An optimizer updated its parameters."""

    optimizer: str
    modules: list[str]
    changes: list[Change]
    unsynced: list[Unsynced] = []


class Unrecorded(Event, tag="blind"):
    """The program used a feature that the recorder cannot see into, or was stopped too early."""

    feature: Literal[
        "compile",
        "fsdp",
        "saved-tensor-hooks",
        "torchscript",
        "functorch",
        "threads",
        "cuda-graph",
        "idle-optimizer",
    ]


AnyEvent = (
    Wrap
    | Buckets
    | Graph
    | Normalised
    | Refused
    | Resized
    | Recomputed
    | Sync
    | Forward
    | Returned
    | Save
    | Write
    | Release
    | Backward
    | Conflict
    | AllReduce
    | BackwardEnd
    | Collective
    | Fetched
    | Batch
    | Noise
    | CutCollective
    | Step
    | Unrecorded
)


class Waiting(Struct, tag_field="kind", tag="waiting", omit_defaults=True):
    """A rank enters a call that needs its peers. This is sent beforehand, as the call may never return."""

    op: str  # "broadcast", "all_reduce", "barrier", ...
    purpose: Literal["wrap", "buffers", "gradients", "buckets", "join", "user"]
    where: Where | None
    module: str | None = None
    shapes: dict[str, list[int]] = {}  # of the tensors that it sends
    step: int = 0
    # The calls of different ranks that share a channel and a number are meant to meet.
    channel: str = ""  # a process group, or a sender and a receiver; empty for a call that is not paired
    number: int = 0
    members: tuple[int, ...] | None = None  # the ranks that must take part, where those are not all
    peer: int | None = None  # its `src` or `dst`
    tag: int = 0
    covers: list[str] = []  # for `join()`: the models whose collectives it answers
    evaluates: bool = False  # it comes before a forward in eval mode or under no_grad
    reduce_op: str = ""  # such as "SUM", for the user's own call that reduces


class Called(Struct, tag_field="kind", tag="called"):
    """A rank has started a call that needs its peers. It waits in it only once a Waiting says so."""

    call: Waiting


class Resumed(Struct, tag_field="kind", tag="resumed"):
    """The call in which a rank was waiting has returned."""


class Source(Struct, tag_field="kind", tag="source"):
    """The text of a file or a cell, sent before the first event in it."""

    file: str
    text: str


# What a recorder hands to its sink.
Message = AnyEvent | History | Reading | Called | Waiting | Resumed | Source
