"""The graph picture: forward builds the graph, a write changes a saved tensor, and backward reaches it."""

from itertools import groupby, takewhile

from ddpviz.trace import Finding
from ddpviz.trace import events as ev
from ddpviz.trace.parsed import BackwardPass, ParsedRank, ParsedTrace
from ddpviz.trace.phrases import backward_raises, capitalised, counted, named_tensor
from ddpviz.views.graph.drawing import (
    Drawing,
    LaterWrite,
    Node,
    Outline,
    TensorBox,
    Version,
    WriteBox,
    as_text,
    tell_check,
    tell_later_writes,
    tell_write,
    writer_of,
)
from ddpviz.views.graph.layout import MIDDLE, Group, Operation, arrange, operations_of, tensor_depths
from ddpviz.views.scenes import (
    MAX_SCENES,
    OLD_TRACE,
    Absent,
    Narration,
    Saved,
    Scene,
    Tone,
    place_of,
    rank_at_fault,
)

MAX_HELD = 2  # other saved tensors named on a node
MAX_LATER_WRITES = 3  # frames; the last of them tells all the writes that are left


def graph_scenes(trace: ParsedTrace, finding: Finding | None) -> list[Scene]:
    rank = rank_at_fault(trace, finding)
    focus = finding.focus.save if finding and finding.focus else None

    def order(backward: BackwardPass) -> tuple[bool, bool]:
        is_faulty = backward.end.error or any(conflict.harm for conflict in backward.conflicts)
        return all(conflict.save.index != focus for conflict in backward.conflicts), not is_faulty

    # There is one scene for each line that calls backward, and the one at fault comes first.
    by_line: dict[ev.Where | None, tuple[BackwardPass, ev.Graph]] = {}
    for backward in sorted(rank.backwards, key=order):
        if backward.graph and backward.graph.nodes:
            by_line.setdefault(backward.end.where, (backward, backward.graph))
    scenes = [
        GraphScene(trace, rank, backward, graph, operations, focus).scene()
        for backward, graph in list(by_line.values())[:MAX_SCENES]
        if (operations := operations_of(graph.nodes, rank.saves))
    ]
    if scenes:
        return scenes
    if not rank.backwards:
        raise Absent(f"No backward came to an end on rank {rank.rank}, so no graph was recorded.")
    raise Absent("No graph was kept for this run." if rank.calls or rank.dropped else OLD_TRACE)


class GraphScene:
    def __init__(
        self,
        trace: ParsedTrace,
        rank: ParsedRank,
        backward: BackwardPass,
        graph: ev.Graph,
        operations: list[Operation],
        focus: int | None,
    ) -> None:
        self.rank, self.end, self.graph, self.operations = rank, backward.end, graph, operations
        self.conflicts = {conflict.save.index: conflict for conflict in backward.conflicts}
        self.story = Narration(trace)
        self.save = save = self._followed(focus)
        self.conflict = self.conflicts.get(save.index) if save else None
        self.write = self.conflict.decisive_write if self.conflict else None
        self.several_models = len({each.node.module for each in operations} - {None}) > 1
        self.holds = self._holders()
        self.holder = next((each for each, held in self.holds.items() if held is save), None)
        self.writer = next(filter(self._is_writer, operations), None)
        self.groups = arrange(operations, list(self.holds), [self.writer] if self.writer else [])
        self.nodes = {group: self._node(group) for group in self.groups}
        self.drawing = Drawing(list(self.nodes.values()), self._outlines())

    def scene(self) -> Scene:
        if self.save:
            depth, _ = tensor_depths(self.groups, list(self.holds))
            self.drawing.tensor = TensorBox(MIDDLE, depth, self.save.tensor.name, self.save.tensor.role, [])
        self._grow()
        fault = self._walk_back()
        left_out = self.graph.left_out
        notes = ["the nodes that add into each parameter's gradient"]
        notes += [f"the {left_out} oldest nodes"] if left_out else []
        held = {at for node in self.graph.nodes for at in node.saves}
        if any(each.harm and at not in held for at, each in self.conflicts.items()):
            notes.append(
                "the node at fault, which is outside this graph, as those of a checkpointed block are"
            )
        where = self.end.where
        label = f"backward{f' at line {where.line}' if where else ''} on rank {self.rank.rank}"
        scene = self.story.scene(label, self.drawing, as_text(self.drawing), notes, fault)
        scene.shows_cause = any(node.tone in ("bad", "warn") for node in self.drawing.nodes)
        return scene

    def _followed(self, focus: int | None) -> ev.Save | None:
        """Chooses the save that backward stopped at or misread. With no fault it prefers the last buffer."""

        def interest(save: ev.Save) -> tuple[int, ...]:
            conflict = self.conflicts.get(save.index)
            fate = (conflict.fate == "raised", bool(conflict.harm)) if conflict else (False, False)
            role = ["input", "activation", "parameter", "buffer"].index(save.tensor.role)
            return *fate, save.index == focus, conflict is not None, role, -(save.call or 0), save.index

        held = (save for operation in self.operations for save in self._saves(operation))
        return max(held, key=interest, default=None)

    def _saves(self, operation: Operation) -> list[ev.Save]:
        return [self.rank.saves[at] for at in operation.node.saves if at in self.rank.saves]

    def _holders(self) -> dict[Operation, ev.Save]:
        """Finds the operation that made the followed save, and one in another forward that saved that tensor."""
        save = self.save
        saves = ((each, own) for each in self.operations for own in self._saves(each))
        held = [(each, own) for each, own in saves if save and own.tensor == save.tensor]
        first = [pair for pair in held if pair[1] is save][:1]
        others = [pair for pair in held if first and pair[0].stretch != first[0][0].stretch]
        second = sorted(others, key=lambda pair: (pair[0].order < first[0][0].order, pair[0].order))[:1]
        return dict(sorted(first + second, key=lambda pair: pair[0].order))

    def _is_writer(self, operation: Operation) -> bool:
        write, node = self.write, operation.node
        is_later = self.holder is not None and operation.order >= self.holder.order
        return bool(write and is_later and (node.op, node.where) == (write.op, write.where))

    def _forward_name(self, node: ev.GraphNode) -> str:
        return f"forward {node.call}" + (f" of {node.module}" if self.several_models else "")

    def _forward(self, group: Group) -> ev.Forward | None:
        """The call that made the group's first node."""
        node = group.operations[0].node
        saves = (at for each in self.operations if each.stretch == group.stretch for at in each.node.saves)
        before = next(saves, self.graph.index)
        return self.rank.forward_before(before, node.module, node.call)

    def _node(self, group: Group) -> Node:
        first, last = group.operations[0], group.operations[-1]
        parents = [self.groups.index(parent) for parent in group.parents]
        title = first.node.op or first.node.name
        result = Node(group.lane, group.depth, title, "", parents, folded=first is not last, holds=[])
        if result.folded:
            forwards = {each.stretch: each.node for each in group.operations if each.node.module}
            layers = [each.node.layer for each in group.operations if each.node.layer]
            result.title = counted(len(group.operations), "operation")
            if len(forwards) > 1:
                result.detail = f"in {len(forwards)} forwards"
            elif forwards and not self._is_outlined(group):
                result.detail = self._forward_name(*forwards.values())
            elif layers:
                result.detail = " to ".join(dict.fromkeys([_layer(layers[0]), _layer(layers[-1])]))
            return result
        node = first.node
        result.detail = _layer(node.layer) if node.layer else place_of(node.where, self.end.where)
        if node.module and not self._is_outlined(group):
            result.detail = self._forward_name(node)
        if first is self.operations[-1]:
            result.detail = "backward starts here"
        if save := self.holds.get(first):
            result.saved = Saved(save.version)
        else:
            saves = self._saves(first)
            result.holds = list(dict.fromkeys(f"{_short(save.tensor)} v{save.version}" for save in saves))
            if len(result.holds) > MAX_HELD:
                result.holds[MAX_HELD - 1 :] = [f"{len(result.holds) - MAX_HELD + 1} more"]
        return result

    def _is_outlined(self, group: Group) -> bool:
        stretches = {each.stretch for each in group.operations}
        holds_tensor = any({each.stretch} == stretches for each in self.holds)
        return holds_tensor and bool(group.operations[0].node.module)

    def _outlines(self) -> list[Outline]:
        outlines = []
        for _, members in groupby(filter(self._is_outlined, self.groups), lambda group: group.stretch):
            first, *_, last = 2 * list(members)
            forward = self._forward(first)
            node = first.operations[0].node
            detail = f" of {node.module}" if self.several_models else ""
            detail += f", line {forward.where.line}" if forward and forward.where else ""
            title = f"forward {node.call}"
            if forward and len({save.step for save in self.holds.values()}) > 1:
                title = f"step {forward.step + 1}, {title}"
            outlines.append(Outline(first.lane, first.depth, last.depth, title, detail))
        return outlines

    def _comes_after(self, group: Group, write: ev.Overwrite) -> bool:
        if not self.holder or group.operations[0].order <= self.holder.order:
            return False
        forward = self._forward(group) if group.stretch != self.holder.stretch else None
        indexes = [*group.operations[0].node.saves, *([forward.index] if forward else [])]
        is_writer = write is self.write and self.writer in group.operations
        return is_writer or any(index > write.index for index in indexes)

    def _writes_by_frame(self) -> list[list[ev.Overwrite]]:
        """The decisive write, and then each later one that explains the version which backward finds."""
        if not (self.conflict and self.write):
            return []
        later = [each for each in self.conflict.writes if each.bumped and each.index > self.write.index]
        alone, rest = later[: MAX_LATER_WRITES - 1], later[MAX_LATER_WRITES - 1 :]
        frames = [[write] for write in (self.write, *alone)]
        return [*frames, rest] if rest else frames

    def _grow(self) -> None:
        untold = self.groups
        for writes in self._writes_by_frame():
            before = list(takewhile(lambda group: not self._comes_after(group, writes[-1]), untold))  # noqa: B023
            untold = untold[len(before) :]
            self._tell_forwards(before)
            self._tell_writes(writes)
        self._tell_forwards(untold)

    def _tell_forwards(self, groups: list[Group]) -> None:
        for _, members in groupby(groups, lambda group: group.stretch):
            self._tell_forward(list(members))

    def _tell_forward(self, groups: list[Group]) -> None:
        operations = [each for group in groups for each in group.operations]
        node, forward = operations[0].node, self._forward(groups[0])
        is_one_forward = node.module and operations[-1].stretch == operations[0].stretch
        who = self._forward_name(node) if is_one_forward else "your code"
        text = f"{capitalised(who)} adds {counted(len(operations), 'operation')} to the graph."
        where = forward.where if forward and is_one_forward else operations[-1].node.where
        at = len(self.story.frames)
        for each in operations:
            if (save := self.holds.get(each)) and self.drawing.tensor:
                text += (
                    f" `{save.op}` will need {named_tensor(save.tensor)} in backward. Its node keeps the tensor "
                    f"itself, not a copy, and notes its version: {save.version}."
                )
                readings = self.drawing.tensor.readings
                if not readings or readings[-1].version != save.version:
                    readings.append(Version(at, save.version))
        if operations[-1] is self.operations[-1]:
            text += " Backward will start from the last one."
        self.story.add(who, text, where)
        for group in groups:
            self.nodes[group].at = at

    def _tell_writes(self, writes: list[ev.Overwrite]) -> None:
        assert self.conflict and self.drawing.tensor
        write, fate, readings = writes[-1], self.conflict.harm, self.drawing.tensor.readings
        tone: Tone = "bad" if fate == "broken" else "warn" if fate else "info"
        title, place = writer_of(write)[0], place_of(write.where, self.end.where)
        detail = f"before forward {write.call}, {place}".strip(", ") if write.call else place
        if box := self.drawing.write:
            text = tell_later_writes(self.conflict, writes, readings[-1].version)
            at = self.story.add("a later write", text, write.where, tone)
            again = "again" if title == box.title else f"then {title}"
            text = f"and {len(writes)} more writes" if len(writes) > 1 else f"{again} {detail}".strip()
            box.later.append(LaterWrite(at, text))
        else:
            at = self.story.add("the write", tell_write(self.conflict, write), write.where, tone)
            _, depth = tensor_depths(self.groups, list(self.holds))
            self.drawing.write = WriteBox(depth, at, title, detail, fate or "harmless", [])
        readings.append(Version(at, write.version, write.bumped, write.changed))
        for group, node in self.nodes.items():
            save = self.holds.get(group.operations[0])
            conflict = self.conflicts.get(save.index) if save else None
            is_harmed = conflict and conflict.harm and conflict.save.index < write.index
            if conflict and is_harmed and node.saved and node.saved.hit is None:
                node.saved.hit, node.saved.fate = at, conflict.harm

    def _walk_back(self) -> int | None:
        """Adds the frames of backward, which takes the newest node first. Returns the frame at fault."""
        end, fault = self.end, None
        stops_here = self.conflict is not None and self.conflict.fate == "raised"
        if end.error and not stops_here:
            return self.story.add("backward", backward_raises(end.error), end.where, "bad")
        waiting: list[Node] = []
        for group in reversed(self.groups):
            waiting.append(node := self.nodes[group])
            save = self.holds.get(group.operations[0])
            if save is None and group is not self.groups[0]:
                continue
            if save:
                recorded = group.operations[0].node
                whose = f" of {self._forward_name(recorded)}" if recorded.module else ""
                text, node.check, tone = tell_check(save, self.conflicts.get(save.index), whose)
                node.tone = tone
            else:
                text, tone = "Backward walks on to the start of the graph.", "info"
            at = self.story.add("backward", text, end.where, tone)
            for each in waiting:
                each.reached = at
            waiting = []
            if tone in ("bad", "warn"):
                fault = at
            if save is self.save and self.conflict and self.drawing.tensor:
                last = self.drawing.tensor.readings[-1]
                bumped = self.conflict.version != self.conflict.save.version
                self.drawing.tensor.readings.append(Version(at, self.conflict.version, bumped, last.changed))
                if stops_here:
                    break
        return fault


def _layer(name: str) -> str:
    return f"layer {name}" if name[0].isdigit() else name


def _short(tensor: ev.TensorId) -> str:
    return tensor.name.rpartition(".")[2] if tensor.is_lasting else tensor.role
