"""What a run's recording cannot tell, said plainly."""

from ddpviz.diagnose.phrases import at
from ddpviz.diagnose.weights import Comparison
from ddpviz.trace import Finding, Trace
from ddpviz.trace.events import BackwardEnd, Collective, Conflict, Sync, Unrecorded
from ddpviz.trace.messages import is_inplace_error, parse_inplace_error

_UNSEEN = {
    "compile": "torch.compile was in use. What compiled code saves is seen, but not its own writes or lines: "
    "run without it to check them.",
    "fsdp": "FSDP was in use. Its sharded parameters and its communication cannot be seen.",
    "saved-tensor-hooks": "Saved-tensor hooks were in use. Tensors saved under them are not checked.",
    "torchscript": "A TorchScript module ran. Saves and writes inside it cannot be seen.",
    "functorch": "A torch.func transform ran. Tensors saved inside it are not checked.",
    "threads": "A module ran in another thread, as under DataParallel. Only one thread is recorded.",
    "idle-optimizer": "Some optimizer had not taken its steps when the run was stopped. It may never be stepped.",
}


def limits(trace: Trace, findings: list[Finding], comparison: Comparison) -> list[str]:
    if not trace.recorded:
        return ["This run was not recorded, so there is nothing to diagnose."]
    events = [event for rank in trace.ranks for event in rank.events]
    sentences = []
    if is_inplace_error(trace.error) and not any(finding.severity == "error" for finding in findings):
        raised = next((each for each in events if isinstance(each, Conflict) and each.fate == "raised"), None)
        if raised:
            save = raised.save
            sentences.append(
                "The recorder missed the write. "
                f"The tensor is {save.tensor.name}, saved by {save.op}{at(save.where)}."
            )
        else:
            sentences.append("The recorder missed the write, as it did not see this tensor being saved.")
            sentences += _fitting_sync(trace)
    sentences += dict.fromkeys(_UNSEEN[event.feature] for event in events if isinstance(event, Unrecorded))
    return sentences + _unjudged(trace, comparison)


def _unjudged(trace: Trace, comparison: Comparison) -> list[str]:
    """What was seen, and may or may not be what its author meant."""
    events = [event for rank in trace.ranks for event in rank.events]
    reductions = [each for event in events if isinstance(event, BackwardEnd) for each in event.reductions]
    sentences = [
        *(
            f"{each.module} has a communication hook. Whether it averages the gradients was not checked."
            for each in reductions
            if each.comm_hook
        ),
        *(
            f"{each.op}{at(each.where)} was given a tensor that needs a gradient, and its results carry none. "
            "Whether the loss needs that gradient was not checked."
            for each in events
            if isinstance(each, Collective) and each.drops_gradient
        ),
    ]
    differences = {
        "The ranks' weights differed until you averaged them, as in local SGD.": comparison.averaged_later,
        "The ranks' weights differed for some steps, and were then made equal again.": comparison.put_back,
        "The ranks' weights differed after join(), in which one misses steps.": comparison.in_join,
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


def missing_ranks(trace: Trace) -> list[str]:
    held, size = len(trace.ranks), trace.world_size
    return [f"This trace holds {held} of the run's {size} ranks."] if held < size else []


def _fitting_sync(trace: Trace) -> list[str]:
    """A buffer broadcast whose shape and version are those in torch's message is a lead, though no proof."""
    events, error = trace.failed.events if trace.failed else [], parse_inplace_error(trace.error)
    for sync in (event for event in reversed(events) if isinstance(event, Sync)):
        for change in sync.changes:
            name = change.tensor.name
            fits = error and (error.shape, error.expected) == (sync.shapes.get(name), change.version_before)
            if change.bumped and fits:
                return [f"The message fits {name}, which DDP's buffer broadcast overwrote{at(sync.where)}."]
    return []
