"""Explains a collective inside the loss whose backward does not bring back the other ranks' gradients."""

from collections import defaultdict

from ddpviz.diagnose.explanations import called_from, finding, quoted
from ddpviz.trace import Finding, Focus
from ddpviz.trace.events import CutCollective, Where
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedTrace

_EFFECTS = {
    "nothing": "Its results carry no gradient, so the model learns nothing through them, on one rank too.",
    "own-part": "Only this rank's own part carries a gradient. What the other ranks' losses ask of that part is lost.",
    "own-term": "It has no backward, so only this rank's own loss sends a gradient to this rank's term of the sum.",
    "function": "It is inside {function}, whose backward makes no collective. "
    "What the other ranks' losses ask of this rank's part is lost.",
}


def cut_collective_findings(trace: ParsedTrace) -> list[Finding]:
    return [_describe(trace, cuts) for cuts in _cuts_by_line(trace).values()]


def lines_cut_on_one_rank(trace: ParsedTrace) -> set[Where | None]:
    """The lines of those findings that a run on one rank has too, so that comparing with it cannot show them."""
    by_line = _cuts_by_line(trace).items()
    return {where for where, cuts in by_line if any(cut.keeps == "nothing" for cut in cuts.values())}


def _cuts_by_line(trace: ParsedTrace) -> dict[Where | None, dict[int, CutCollective]]:
    by_line: dict[Where | None, dict[int, CutCollective]] = defaultdict(dict)
    for rank in trace.ranks:
        for cut in rank.events_of(CutCollective):
            # Ranks that split one model between them, and that DDP does not average over, need no such backward.
            peers = trace.peers_of(rank, cut.modules) & set(cut.group or range(trace.world_size))
            if peers or cut.keeps == "nothing":
                by_line[cut.where][rank.rank] = cut
    return {where: cuts for where, cuts in by_line.items() if not _is_exact_mean(list(cuts.values()))}


def _is_exact_mean(cuts: list[CutCollective]) -> bool:
    """If a mean over the ranks gets the same gradient on each, DDP's own mean is its backward."""
    gradients = {cut.gradient for cut in cuts}
    return len(gradients) == 1 and None not in gradients


def _describe(trace: ParsedTrace, cuts: dict[int, CutCollective]) -> Finding:
    rank, cut = next(iter(cuts.items()))
    lines = [
        quoted(trace, f"The loss is computed from what {cut.op} gave", cut.where),
        called_from(trace, cut.where),
        _EFFECTS[cut.keeps].format(function=cut.function),
    ]
    if cut.keeps == "nothing":
        lines.append("If that is meant, pass it a detached tensor. `ddpviz one-device` checks the rest.")
    else:
        size = len(cut.group or range(trace.world_size))
        lines.append(
            f"If all ranks compute the same loss, the gradient is 1/{size} of one device's, unless you scale it. "
            "`ddpviz one-device` measures it."
        )
    return finding(
        cut.where,
        [],
        lines,
        cause="gather-cuts-gradient",
        severity="note",
        module=cut.modules[0],
        ranks=list(cuts),
        summary=f"The loss depends on {cut.op}, which does not carry back the other ranks' gradients.",
        remedies=advise("collective-with-backward", "sum-in-backward"),
        focus=Focus(rank),
    )
