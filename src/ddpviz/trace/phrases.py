"""How findings, pictures, reports and tables word numbers, lists, tensors, ranks and errors."""

import re
from collections.abc import Iterable, Sequence
from math import isinf

from ddpviz.trace.events import TensorId, Unsynced, Where
from ddpviz.trace.pairing import stuck_in
from ddpviz.trace.trace import RankTrace

# Colour codes and window titles come first. Then come control characters, and marks that reorder text.
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_PURPOSES = {
    "wrap": "DDP's constructor",
    "buffers": "DDP's buffer broadcast",
    "gradients": "DDP's gradient all-reduce",
    "buckets": "DDP's exchange of bucket order",
    "join": "`join()`",
}
_UNSYNCED = {
    "frozen-at-wrap": "some were frozen when DDP was built",
    "assigned": "no backward delivered them",
    "outside": "some stepped parameters are outside the wrapper",
    "bypass": "the forward went around DDP",
    "replaced": "some were replaced or converted after wrapping",
    "dropped": "its DDP wrapper no longer exists",
    "no_sync": "the forward ran under `no_sync`",
    "second-backward": "DDP averages only one backward after a forward",
    "incomplete": "DDP is still waiting for some of them",
}


def counted(number: int, noun: str) -> str:
    """Gives "1 step" or "2 steps"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def nonzero_counts(numbers: dict[str, int]) -> list[str]:
    """Counts each noun whose number is above zero."""
    return [counted(number, noun) for noun, number in numbers.items() if number > 0]


def listed(items: Iterable[object], most: int | None = 3, quote: str = "") -> str:
    """Gives "a, b and c". A long list is cut after `most` items: "a, b, c and 2 more"."""
    words = [f"{quote}{item}{quote}" for item in items]
    if most is not None and len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def named_ranks(ranks: Sequence[int]) -> str:
    """Gives "rank 1", "ranks 0 and 2" or "ranks 0 to 3"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"ranks {listed(ranks, most=7)}"


def named_tensor(tensor: TensorId) -> str:
    return f"`{tensor.name}`" if tensor.is_lasting else f"the {tensor.name}"


def at(where: Where | None) -> str:
    return f" at {where}" if where else ""


def why_unaveraged(found: Unsynced) -> str:
    return _UNSYNCED.get(found.reason, "DDP did not average them")


def ending_of(rank: RankTrace) -> tuple[str, str]:
    """Says how a rank ended, first as a short label, and then as the rest of a sentence."""
    if waiting := stuck_in(rank):
        what = _PURPOSES.get(waiting.purpose, f"your `{waiting.op}`")
        return f"waits in {waiting.op}", f"waited in {what}{at(waiting.where)}"
    return {
        "crash": ("crashed", "crashed"),
        "error": ("raised", f"raised “{first_sentence(rank.error).rstrip('.')}”"),
        "hang": ("stuck", "made no progress"),
        "running": ("stopped", "had to be stopped"),
    }.get(rank.status, ("finished", "finished"))


def percent(fraction: float) -> str:
    """Words a fraction for a sentence: "40%" or "0.03%"."""
    return f"{fraction:.0%}" if fraction >= 0.01 else f"{100 * fraction:.1g}%"


def relative_distance(distance: float | None) -> str:
    """Words a measured distance of any size: "0", "3e-07", "4.2%", "40%" or "12×"."""
    if distance is None:
        return "n/a"
    if isinf(distance):
        return "∞"
    if distance == 0:
        return "0"
    if distance < 0.001:
        return f"{distance:.0e}"
    if distance >= 10:
        return f"{distance:,.0f}×"
    return f"{distance:.1%}" if distance < 0.1 else f"{distance:.0%}"


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the other letters as they are."""
    return text[:1].upper() + text[1:]


def first_sentence(message: str | None) -> str:
    first = (message or "").strip().split("\n")[0].split(". ")[0].rstrip(".")
    return f"{first[:160]}…" if len(first) > 160 else f"{first}."


def backward_raises(error: str | None) -> str:
    return f"Backward raises: “{first_sentence(error)}”"


def printable(text: str) -> str:
    """Removes the characters that a terminal would obey."""
    return _UNPRINTABLE.sub("", text)
