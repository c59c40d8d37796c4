"""Says what a run covered, and what its recording cannot tell."""

from ddpviz.diagnose.weights import Comparison
from ddpviz.trace import Finding, Trace
from ddpviz.trace.events import Backward, Conflict, Forward, Step, Sync, Unrecorded, Wrap
from ddpviz.trace.findings import Checked
from ddpviz.trace.messages import is_inplace_error, parse_inplace_error
from ddpviz.trace.parsed import ParsedTrace, parse
from ddpviz.trace.phrases import at

_UNSEEN = {
    "compile": "torch.compile was in use. What compiled code saves is seen, but not its own writes or lines: "
    "run without it to check them.",
    "fsdp": "FSDP was in use. Its sharded parameters and its communication cannot be seen.",
    "saved-tensor-hooks": "Saved-tensor hooks were in use. Tensors saved under them are not checked.",
    "torchscript": "A TorchScript module ran. Saves and writes inside it cannot be seen.",
    "functorch": "A torch.func transform ran. Tensors saved inside it are not checked.",
    "threads": "A module ran in another thread, as under DataParallel. Only one thread is recorded.",
    "cuda-graph": "A CUDA graph was captured. No value was read during the capture, and its replays cannot be seen.",
    "idle-optimizer": "Some optimizer had not taken its steps when the run was stopped. It may never be stepped.",
}


def checked(trace: ParsedTrace, comparison: Comparison) -> Checked:
    called = [
        event.module
        for rank in trace.ranks
        for event in rank.events
        if isinstance(event, Sync) or (isinstance(event, Forward) and event.through == "ddp")
    ]
    longest = max(
        (rank.weights for rank in trace.ranks), key=lambda own: sum(each.steps for each in own), default=[]
    )
    optimizers = [(each.optimizer, each.steps) for each in longest if each.optimizer and each.steps]
    in_format_1 = [] if longest else [step.step + 1 for step in trace.events_of(Step)]
    return Checked(
        models=list(dict.fromkeys(called)),
        steps=max([*(each.steps for each in longest), *in_format_1], default=0),
        ranks=[rank.rank for rank in trace.ranks],
        optimizers=optimizers,
        backwards=bool(trace.events_of(Backward)),
        compared=len(comparison.equal),
    )


def why_no_ddp(trace: Trace) -> str:
    """The likely reason that no DDP wrapper took part in a forward."""
    trace = parse(trace)
    forwards = trace.events_of(Forward)
    if not trace.recorded:
        return "The run was not recorded."
    if wraps := trace.events_of(Wrap):
        return f"{wraps[0].module} was wrapped, but the wrapper was never called."
    if any(event.feature == "fsdp" for event in trace.events_of(Unrecorded)):
        return "The program uses FSDP instead."
    if not forwards:
        return "No model ran at all. The program may need arguments, or may only define its functions."
    if any(each.in_group for each in forwards):
        return f"The process group was started, but {forwards[0].module} ran without a wrapper."
    return (
        f"{forwards[0].module} ran before any call of init_process_group. "
        "The program may turn DDP on only with an argument, a launcher's variables or a GPU."
    )


def limits(trace: Trace, findings: list[Finding], comparison: Comparison) -> list[str]:
    if not trace.recorded:
        return ["This run was not recorded, so there is nothing to diagnose."]
    trace, sentences = parse(trace), []
    if is_inplace_error(trace.error) and not any(finding.severity == "error" for finding in findings):
        if raised := [conflict.save for conflict in trace.events_of(Conflict) if conflict.fate == "raised"]:
            tensor = f"{raised[0].tensor.name}, saved by {raised[0].op}{at(raised[0].where)}"
            sentences.append(f"The recorder missed the write. The tensor is {tensor}.")
        else:
            sentences.append("The recorder missed the write, as it did not see this tensor being saved.")
            sentences += _fitting_sync(trace)
    sentences += dict.fromkeys(_UNSEEN[event.feature] for event in trace.events_of(Unrecorded))
    readings = [history.readings[-1] for rank in trace.ranks for history in rank.weights if history.readings]
    if any(rank.status == "stopped" for rank in trace.ranks) and not any(last.epochs for last in readings):
        sentences.append(
            "The run was stopped before an epoch was seen to end. "
            "What follows an epoch, such as a scheduler's step or validation, may not have run yet."
        )
    return sentences + _unjudged(trace, comparison)


def _unjudged(trace: ParsedTrace, comparison: Comparison) -> list[str]:
    """Describes what the run did that may be a fault, and may equally be intended."""
    reductions = [reduction for rank in trace.ranks for _, reduction in rank.reductions()]
    sentences = [
        f"{reduction.module} has a communication hook. Whether it averages the gradients was not checked."
        for reduction in reductions
        if reduction.comm_hook
    ]
    differences = {
        "The ranks' weights differed until you averaged them, as in local SGD.": comparison.averaged_later,
        "The ranks' weights differed for some steps, and were then made equal again.": comparison.put_back,
        "The ranks' weights differed after join(), in which one misses steps.": comparison.in_join,
        "Frozen weights differed between the ranks, in layers that were not seen to run.": comparison.unused,
        "After the last step, a write left some weights different between the ranks.": [
            each for each in comparison.diverged if each.is_after_training
        ],
    }
    sentences += [
        f"{seen} Whether that is intended was not checked." for seen, own in differences.items() if own
    ]
    stepped = {
        each.id.module for rank in trace.ranks for history in rank.weights for each in history.parameters
    }
    if stepped and trace.outcome == "ok" and any(rank.status == "ok" for rank in trace.ranks):
        idle = (each.module for each in reductions if each.complete and each.module not in stepped)
        sentences += [
            f"{module} got gradients, but no step changed it, so its weights were not checked."
            for module in idle
        ]
    return list(dict.fromkeys(sentences))


def missing_ranks(trace: ParsedTrace) -> list[str]:
    held, size = len(trace.ranks), trace.world_size
    return [f"This trace holds {held} of the run's {size} ranks."] if held < size else []


def _fitting_sync(trace: ParsedTrace) -> list[str]:
    """Points to a buffer broadcast that fits the shape and version in torch's message. That is no proof."""
    syncs, error = trace.failed.events_of(Sync) if trace.failed else [], parse_inplace_error(trace.error)
    for sync in reversed(syncs):
        for change in sync.changes:
            name = change.tensor.name
            fits = error and (error.shape, error.expected) == (sync.shapes.get(name), change.version_before)
            if change.bumped and fits:
                return [f"The message fits {name}, which DDP's buffer broadcast overwrote{at(sync.where)}."]
    return []
