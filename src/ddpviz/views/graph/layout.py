"""Folds a recorded graph to the few boxes that matter, and gives each a lane and a depth."""

from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from ddpviz.trace.events import GraphNode, Save

MAX_DEPTH = 6
MAX_BOXES = 14
# The lanes, from the top. The tensor is in the middle, between the two forwards that saved it.
ABOVE, FIRST, MIDDLE, SECOND, BELOW = range(5)


@dataclass(eq=False)
class Operation:
    """One call of the user's. It may have made several nodes, as `linear` makes a transpose too."""

    node: GraphNode
    order: int
    stretch: int = 0  # consecutive operations of one forward, or outside any forward, share this number
    parents: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    """Operations that follow one another, drawn as one box."""

    operations: list[Operation]
    parents: list["Group"] = field(default_factory=list)
    lane: int = FIRST
    depth: int = 0

    @property
    def stretch(self) -> int:
        return self.operations[0].stretch


def operations_of(nodes: list[GraphNode], saves: dict[int, Save]) -> list[Operation]:
    """Lists the operations, oldest first. It skips a node that has no operation and saves nothing."""
    operations: list[Operation] = []
    stands_for: dict[int, list[Operation]] = {}
    for at, node in enumerate(nodes):
        parents = [each for parent in node.parents for each in stands_for.get(parent, [])]
        if not (node.op or node.saves):
            stands_for[at] = list(dict.fromkeys(parents))
            continue
        if operations and node.continues:
            operations[-1].node = replace(operations[-1].node, saves=operations[-1].node.saves + node.saves)
        else:
            operations.append(Operation(node, len(operations)))
        last = operations[-1]
        last.parents = [each for each in dict.fromkeys(last.parents + parents) if each is not last]
        stands_for[at] = [last]
    _number_stretches(operations, saves)
    return operations


def _number_stretches(operations: list[Operation], saves: dict[int, Save]) -> None:
    """Sets each operation's `stretch`. The step counts too, as forwards are numbered afresh after each."""
    steps = [next((saves[at].step for at in each.node.saves if at in saves), None) for each in operations]
    step, keys = next((each for each in steps if each is not None), None), []
    for each, known in zip(operations, steps, strict=True):
        step = step if known is None else known
        keys.append((step, each.node.module, each.node.call))
    for stretch, (_, members) in enumerate(groupby(operations, lambda each: keys[each.order])):
        for each in members:
            each.stretch = stretch


def arrange(operations: list[Operation], holders: list[Operation], kept: list[Operation]) -> list[Group]:
    """Folds as few operations as will fit. `holders`, which saved the tensor, and `kept` are never folded."""
    needed = {operations[-1], *holders, *kept}
    beside = {
        other
        for each in holders
        for other in operations[max(0, each.order - 1) : each.order + 2]
        if other.stretch == each.stretch
    }
    every, holding = {each.stretch for each in operations}, {each.stretch for each in holders}
    choices = [(needed | beside, every), (needed, every), (needed, holding), (needed, set())]
    if len(operations) <= MAX_BOXES:
        choices.insert(0, (set(operations), every))
    for unfolded, apart in choices:
        groups = _fold(operations, unfolded, apart)
        if len(groups) <= MAX_BOXES:
            _place(groups, holders)
            if max(group.depth for group in groups) < MAX_DEPTH:
                break
    return groups


def tensor_depths(groups: list[Group], holders: list[Operation]) -> tuple[int, int]:
    """Where the tensor and the write to it stand in the middle lane."""
    depth = next((group.depth for group in groups if group.operations[0] in holders[:1]), 0)
    return depth, depth - 1 if depth else 1


def _fold(operations: list[Operation], unfolded: set[Operation], apart: set[int]) -> list[Group]:
    """Joins operations into groups. It joins only consecutive ones, so the groups form no cycle."""

    def key(each: Operation) -> tuple[int, int]:
        return each.order if each in unfolded else -1, each.stretch if each.stretch in apart else -1

    groups = [Group(list(members)) for _, members in groupby(operations, key)]
    group_of = {each: group for group in groups for each in group.operations}
    before: dict[Group, set[Group]] = {}
    for group in groups:
        parents = dict.fromkeys(group_of[parent] for each in group.operations for parent in each.parents)
        parents.pop(group, None)
        further = {earlier for parent in parents for earlier in before[parent]}
        before[group] = further | set(parents)
        # An edge is left out if a longer path joins the same boxes, as it would cross the boxes between them.
        group.parents = [parent for parent in parents if parent not in further]
    return groups


def _place(groups: list[Group], holders: list[Operation]) -> None:
    held = list(dict.fromkeys(each.stretch for each in holders)) or [groups[0].stretch]
    lanes = dict(zip(held, (FIRST, SECOND), strict=False))
    fixed = {group: lanes[group.stretch] for group in groups if group.stretch in lanes}
    for group in reversed(groups):  # what leads into a holder's forward goes before it, in its lane
        for parent in group.parents if group in fixed else ():
            fixed.setdefault(parent, fixed[group])
    free = dict.fromkeys(range(5), 0)
    for at, group in enumerate(groups):
        sources = {parent.lane for parent in group.parents}
        if group in fixed:
            group.lane = fixed[group]
        elif not sources:
            group.lane = ABOVE if group.stretch < held[0] else BELOW if SECOND in lanes.values() else SECOND
        elif len(sources) == 1:
            group.lane = sources.pop()
        else:
            group.lane = MIDDLE if max(sources) > FIRST else FIRST
        if group.lane == MIDDLE and holders:
            free[MIDDLE] = max(free[MIDDLE], max(tensor_depths(groups[:at], holders)) + 1)
        group.depth = max([free[group.lane], *(parent.depth + 1 for parent in group.parents)])
        free[group.lane] = group.depth + 1
