"""What the graph picture draws and says: its boxes, the same as text, and its sentences about a write."""

from msgspec import Struct

from ddpviz.trace import events as ev
from ddpviz.trace.phrases import capitalised, named_tensor
from ddpviz.views.scenes import MARKS, Saved, Tone, aligned, place_of


class Node(Struct, omit_defaults=True):
    lane: int
    depth: int
    title: str
    detail: str
    parents: list[int]
    folded: bool
    holds: list[str]  # what else it saved
    at: int | None = None
    reached: int | None = None  # the frame at which backward comes to it
    saved: Saved | None = None  # set if it saved the followed tensor
    check: str = ""
    tone: str = ""  # of that check


class Outline(Struct):
    """A border round the nodes of one forward."""

    lane: int
    first: int
    last: int
    title: str
    detail: str


class Version(Struct):
    at: int
    version: int
    bumped: bool = False
    changed: bool = False


class TensorBox(Struct):
    lane: int
    depth: int
    name: str
    role: str
    readings: list[Version]


class LaterWrite(Struct):
    at: int
    text: str


class WriteBox(Struct):
    """The write that decided the outcome, and those that moved the version further."""

    depth: int
    at: int
    title: str
    detail: str
    fate: str
    later: list[LaterWrite]


class Drawing(Struct, omit_defaults=True):
    nodes: list[Node]
    outlines: list[Outline]
    tensor: TensorBox | None = None
    write: WriteBox | None = None


def as_text(drawing: Drawing) -> list[str]:
    table = [["", "node", "where", "comes from", "holds"]]
    tensor = drawing.tensor.name if drawing.tensor else ""
    for number, node in enumerate(drawing.nodes):
        in_lane = (each for each in drawing.outlines if each.lane == node.lane)
        outline = next((each.title for each in in_lane if each.first <= node.depth <= each.last), "")
        holds = f"{tensor} v{node.saved.version}" if node.saved else ", ".join(node.holds)
        mark = MARKS.get(node.tone, "")
        check = f" <- {mark} {node.check}".replace("  ", " ") if node.check else ""
        sources = " ".join(chr(97 + parent) for parent in node.parents)
        place = ", ".join(filter(None, [outline, node.detail]))
        table.append([chr(97 + number), node.title, place, sources, holds + check])
    return aligned(table)


def writer_of(write: ev.Overwrite, beside: ev.Where | None = None) -> tuple[str, str]:
    """Says who made a write, first as a title for its box, and then as part of a sentence."""
    if write.by == "ddp":
        if write.call is None:
            return "DDP's copy", "DDP's copy of rank 0's tensors"
        return "broadcast", f"DDP's buffer broadcast before forward {write.call}"
    place = f" on {place_of(write.where, beside)}" if write.where else ""
    if write.by == "optimizer":
        return "optimizer step", f"the optimizer's step{place}"
    if write.by == "batch-norm":
        return "BatchNorm", "BatchNorm's update of its statistics"
    if write.op in (ev.NUMPY_WRITE, ev.OUTSIDE_WRITE):
        return write.op, f"a write through {write.op}"
    return write.op, f"your {write.op}{place}" if write.op in ev.ASSIGNMENTS else f"your `{write.op}`{place}"


def tell_write(conflict: ev.Conflict, write: ev.Overwrite) -> str:
    saved = conflict.save.version
    if write.bumped:
        effect = f"Its version goes from {saved} to {write.version}, while the node still expects {saved}."
    else:
        effect = f"Its version stays at {write.version}{', but its value changes' if write.changed else ''}."
    return f"{capitalised(writer_of(write)[1])} writes to {named_tensor(conflict.save.tensor)} in place. {effect}"


def tell_later_writes(conflict: ev.Conflict, writes: list[ev.Overwrite], before: int) -> str:
    """`before` is the version that the first of them found."""
    tensor, writer = named_tensor(conflict.save.tensor), writer_of(writes[-1])[1]
    text = f"{capitalised(writer)} writes to {tensor} again."
    if len(writes) > 1:
        text = f"{len(writes)} more writes to {tensor} follow. The last is {writer}."
    now, saved = writes[-1].version, conflict.save.version
    return f"{text} Its version goes from {before} to {now}, and the node still expects {saved}."


def tell_check(save: ev.Save, conflict: ev.Conflict | None, whose: str) -> tuple[str, str, Tone]:
    """Describes backward's check of a save. Returns a sentence, a few words for the node, and a tone."""
    opening = f"Backward reaches `{save.op}`{whose}, which saved {named_tensor(save.tensor)} at version {save.version}."
    cause = "something that the recorder did not see"
    if conflict and conflict.decisive_write:
        cause = writer_of(conflict.decisive_write, conflict.where)[1]
    if conflict and conflict.harm == "broken":
        text = f"It finds version {conflict.version}, and raises. {capitalised(cause)} overwrote it."
        return f"{opening} {text}", f"{conflict.version}, not {save.version}", "bad"
    if conflict and conflict.harm == "wrong":
        text = f"Nothing raises, but {cause} changed the value: this gradient {_how_wrong(conflict)}."
        return f"{opening} {text}", "wrong value", "warn"
    if conflict and conflict.version != save.version:
        return f"{opening} The version has moved, but torch does not check it here.", "not checked", "good"
    text = f"{opening} It finds that version, and goes on."
    if conflict and conflict.changed and not save.read:
        text += " The value has changed, but this node never reads it."
    return text, f"{save.version} = {save.version}", "good"


def _how_wrong(conflict: ev.Conflict) -> str:
    error = conflict.gradient_error
    if not error:
        return "may be wrong"
    return "is slightly off" if error < 0.01 else f"is {error:.0%} off" if error < 10 else "is far off"
