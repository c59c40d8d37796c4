"""What the recorder knows about a rank so far. All of its parts read and update this one `State`."""

import threading
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from ddpviz.internals.graph import Node
from ddpviz.internals.tensors import version
from ddpviz.record.cut_collectives import CutCollectives
from ddpviz.record.draws import Draws
from ddpviz.record.event_stream import EventStream, Sink
from ddpviz.record.flows import Flows, Source
from ddpviz.record.names import Model, Names
from ddpviz.record.parameter_uses import ParameterUses
from ddpviz.record.step_limit import StepCounts
from ddpviz.trace.events import Normalised, Overwrite, Save, TensorId, Values, Where
from ddpviz.trace.weights import History

ORIGIN = "ddpviz"  # the key of an Origin in a node's metadata


class Origin(NamedTuple):
    """The recorded operation that made an autograd node."""

    op: str
    layer: str | None
    module: str | None
    call: int | None
    where: Where | None


@dataclass(slots=True)
class RunningModule:
    module: nn.Module | None = None
    model: Model | None = None  # the model whose forward this is part of
    call: int | None = None  # which forward that is; set only while a checkpoint recomputes an earlier one
    path: str | None = None  # the module's name in its model
    cleanup: ExitStack | None = None
    normalised: Normalised | None = None


@dataclass(eq=False)
class SavedTensor:
    """A tensor that autograd has saved. Its node owns this object, so both are freed together."""

    save: Save
    tensor: Tensor | None  # shares memory and counter with the saved one; None once backward has freed it
    writes: list[Overwrite] = field(default_factory=list)
    original: Tensor | None = None  # a copy of the saved value, made at the first write that changed it
    unseen_write: Overwrite | None = None  # the write to report if the value changes without a torch call
    listed_in: dict[int, "ref[SavedTensor]"] | None = None

    @property
    def is_stale(self) -> bool:
        return self.tensor is not None and version(self.tensor) != self.save.version


class StorageSaves(NamedTuple):
    """The live saves of one storage, by index, split by whether backward reads their values."""

    read: dict[int, "ref[SavedTensor]"]
    unread: dict[int, "ref[SavedTensor]"]


@dataclass
class RunningBackward:
    where: Where | None
    keeps_graph: bool
    collectives_before: dict[Any, int | None]  # the count of each wrapper's process group at the start
    user_collectives: int = 0  # made during this backward, for example by SyncBatchNorm
    used: list[int] = field(default_factory=list)  # the index of each Save that it has unpacked
    stale: list[SavedTensor] = field(default_factory=list)  # of the node that ran last
    met_conflict: bool = False


class ReducerState:
    """What is known about the reducer of one DDP wrapper."""

    def __init__(self, model: Model, saw_wrap: bool, group: tuple[str, tuple[int, ...] | None]) -> None:
        self.model, self.saw_wrap, self.group = model, saw_wrap, group
        self.names: set[str] = set()  # of all the parameters that the model had at first
        self.parameters: dict[str, Tensor] = {}  # those that are trainable, or have been
        self.hooks: dict[str, tuple[Node, Any]] = {}
        self.frozen_at_wrap: set[str] = set()  # DDP never averages these, even once they are unfrozen
        self.armed = False  # a forward has told the reducer to expect gradients
        self.has_reduced = self.has_had_gradients = False
        self.buckets_are_rebuilt: bool | None = None  # when the buckets were last recorded
        self.unreached: list[str] = []  # parameters that the outputs of that forward do not depend on
        self.ready: set[str] = set()  # parameters whose gradients have arrived since that forward
        self.first_ready: set[str] | None = None  # the same in the first backward, for a static graph
        self.arrived: list[str] = []  # in this backward
        self.repeated: list[str] = []
        self.local_gradient: Values = []  # of arrived[0], before it is averaged


class Fingerprint(NamedTuple):
    projection: float | None = None
    norm: float | None = None
    nans: int = 0
    infinities: int = 0


@dataclass
class ParameterSet:
    """Parameters that are updated together, followed by the frozen parameters of the same wrapped models."""

    history: History
    tensors: list["ref[Tensor]"]
    ids: set[TensorId]
    bytes_sent: int  # State.bytes_sent at the last fingerprint
    steps: int = 0
    joins: int = 0


class State:
    def __init__(self, sink: Sink, max_steps: int | None) -> None:
        self.stream, self.names, self.steps = EventStream(sink), Names(), StepCounts(max_steps)
        self.uses = ParameterUses(self.stream)

        # What the loss is computed from (flows.py).
        self.flows = Flows(self.stream, self.names)
        self.draws, self.cuts = Draws(self.stream, self.flows), CutCollectives(self.flows)
        self.in_loader = False  # a DataLoader is making a batch
        self.batch_without_tensors: Source | None = None  # such as one of texts, which the loop will tokenise

        # What is running now.
        self.thread = threading.get_ident()
        self.modules = [RunningModule()]  # the innermost is last; the first stands for "no module"
        self.op = ""
        self.backward: RunningBackward | None = None
        self.stepping: dict[int, set[int]] = {}  # each optimizer's id, and the ids of its storages

        # What autograd has saved (saved_tensors.py and new_nodes.py).
        self.saves: WeakKeyDictionary[UntypedStorage, StorageSaves] = WeakKeyDictionary()
        self.shared_with_numpy: WeakKeyDictionary[UntypedStorage, Where | None] = WeakKeyDictionary()
        self.dropped_saves: list[int] = []
        self.custom_nodes: list[tuple[ref[Node], Origin]] = []  # of custom Functions, not read yet
        self.deferred: dict[int, tuple[Node, Origin]] = {}  # by the number of the operation's first node
        self.deferred_by_storage: defaultdict[int, list[int]] = defaultdict(list)
        self.deferred_bytes = 0
        self.counted_step = self.operations = 0  # the latest step with an operation, and how many it had
        self.may_defer = False
        self.graphs_recorded: Counter[tuple[Where | None, bool]] = Counter()  # by line and by fault

        # Which gradients DDP has averaged (reducers.py).
        self.reducers: WeakKeyDictionary[DistributedDataParallel, ReducerState] = WeakKeyDictionary()
        self.averaged_backwards = 0
        self.averaged_models: set[str] = set()
        self.unaveraged: dict[int, tuple[Any, Where | None]] = {}  # by a parameter's id: why, and the forward
        self.beside_wrapped: set[int] = set()  # ids of the leaves that shared a backward with a wrapped model

        # The user's own collectives (collectives.py).
        self.bytes_sent = 0
        self.reduced_by_hand = 0  # elements that were all-reduced since the last backward
        self.user_gathers = False

        # Fingerprints of the weights (fingerprints.py).
        self.parameter_sets: dict[tuple[int, ...], ParameterSet] = {}
        self.histories = 0
        self.frozen: dict[
            TensorId, tuple[int, Fingerprint]
        ] = {}  # by parameter: a version and its fingerprint
        self.epochs = 0  # times that a DataLoader reached its end, with steps since its start
        self.written: dict[TensorId, list[Where]] = {}  # lines that wrote since the last fingerprint

    def origin(self, op: str) -> Origin:
        """Where an operation that runs now belongs."""
        running, line = self.modules[-1], self.stream.line()
        if model := running.model:
            return Origin(op, running.path, model.label, running.call or model.calls, line)
        return Origin(op, running.path, None, None, line)
