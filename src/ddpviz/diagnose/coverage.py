"""What a run covered, so that a report can say what it vouches for."""

from ddpviz.diagnose.weights import Comparison
from ddpviz.trace import Trace
from ddpviz.trace.events import Backward, Forward, Step, Sync, Unrecorded, Wrap
from ddpviz.trace.findings import Checked


def checked(trace: Trace, comparison: Comparison) -> Checked:
    events = [event for rank in trace.ranks for event in rank.events]
    called = (
        each
        for each in events
        if isinstance(each, Sync) or (isinstance(each, Forward) and each.through == "ddp")
    )
    longest = max(
        (rank.weights for rank in trace.ranks), key=lambda own: sum(each.steps for each in own), default=[]
    )
    optimizers = [(each.optimizer, each.steps) for each in longest if each.optimizer and each.steps]
    in_format_1 = (each.step + 1 for each in events if isinstance(each, Step) and not longest)
    return Checked(
        models=list(dict.fromkeys(each.module for each in called)),
        steps=max([*(each.steps for each in longest), *in_format_1], default=0),
        ranks=[rank.rank for rank in trace.ranks],
        optimizers=optimizers,
        backwards=any(isinstance(each, Backward) for each in events),
        compared=len(comparison.equal),
    )


def why_no_ddp(trace: Trace) -> str:
    """The likely reason that no DDP wrapper took part in a forward."""
    events = [event for rank in trace.ranks for event in rank.events]
    forwards = [each for each in events if isinstance(each, Forward)]
    features = {each.feature for each in events if isinstance(each, Unrecorded)}
    if not trace.recorded:
        return "The run was not recorded."
    if wrap := next((each for each in events if isinstance(each, Wrap)), None):
        return f"{wrap.module} was wrapped, but the wrapper was never called."
    if "fsdp" in features:
        return "The program uses FSDP instead."
    if not forwards:
        return "No model ran at all. The program may need arguments, or may only define its functions."
    if any(each.in_group for each in forwards):
        return f"The process group was started, but {forwards[0].module} ran without a wrapper."
    return (
        f"{forwards[0].module} ran before any call of init_process_group. "
        "The program may turn DDP on only with an argument, a launcher's variables or a GPU."
    )
