"""The catalogue of fixes. Findings, `compare`, the decoder and the cheat sheet all read it.

Nothing here says whether a fix works on a given step: that is measured.
"""

from typing import NamedTuple

from ddpviz.trace.events import Wrap
from ddpviz.trace.findings import Remedy
from ddpviz.trace.frameworks import framework_of


class Fix(NamedTuple):
    id: str
    title: str = ""  # set for a fix that `compare` measures
    advice: str = ""  # set for one that a finding may offer; the names in braces come from the trace
    cost: str = ""  # what else changes


_CATALOGUE = [
    Fix("original", "The loop as it is"),
    # For the buffer broadcast.
    Fix(
        "sync-off",
        "Turn the buffer broadcast off",
        "{Broadcast_off}.",
        "Same gradients; each rank keeps its own buffers.",
    ),
    Fix(
        "no-sync",
        "no_sync() around the earlier forwards",
        "Put `with {no_sync}:` around every forward before the last one that records gradients. "
        "Make any forward after that one through `model.module`.",
        "Same gradients.",
    ),
    Fix(
        "module-after-first",
        "First forward through DDP, the rest through .module",
        cost="Same gradients, if the first forward records them.",
    ),
    Fix(
        "one-call",
        "All passes inside one DDP call",
        "Make all the passes inside the module's own forward, and call DDP once.",
        "Same gradients; the model's forward changes.",
    ),
    Fix(
        "backward-each",
        "Backward after each forward",
        "Call each forward's backward before the next forward starts.",
        "One more all-reduce for each; the loss must split.",
    ),
    Fix(
        "clone-buffers",
        "Clone the buffers where they are used",
        "Use `self.{buffer}.clone()` in the forward, so that backward has its own copy.",
    ),
    Fix("allow-mutation", "allow_mutation_on_saved_tensors()"),
    Fix("concatenate", "Concatenate the inputs", cost="The inputs share their batch statistics."),
    Fix(
        "sync-batchnorm",
        "SyncBatchNorm",
        cost="Statistics over all ranks, as on one GPU. Needs GPUs and 2 ranks.",
    ),
    Fix("group-norm", "GroupNorm in place of BatchNorm", cost="A different model."),
    Fix("instance-norm", "InstanceNorm in place of BatchNorm"),
    Fix("no-running-stats", "track_running_stats=False"),
    Fix("batchnorm-eval", "BatchNorm in eval mode"),
    Fix("bypass-wrapper", "Every forward through .module"),
    Fix("module-first", "Only the last forward through DDP"),
    Fix("no-sync-second", "no_sync() around the second forward only"),
    Fix("no-grad-second", "no_grad() around the second forward only"),
    Fix("clone-output", "Clone the outputs"),
    Fix("retain-graph", "retain_graph=True"),
    Fix(
        "find-unused",
        "find_unused_parameters=True",
        "If only some steps need these parameters, {find_unused}.",
        "DDP then walks the graph at each forward.",
    ),
    Fix("static-graph", "static_graph=True"),
    Fix(
        "module-without-grad",
        advice="Call `model.module(...)` for the forward that needs no gradients.",
        cost="It then sends nothing.",
    ),
    Fix("wrap-first", advice="Wrap the model before its first forward."),
    # For other writes.
    Fix("step-later", advice="Run every backward that goes through these weights before stepping them."),
    Fix(
        "forward-again",
        advice="Or run the forward again after the step, so that the later loss uses the new weights.",
        cost="Detach its inputs if they should not learn from it.",
    ),
    Fix(
        "fresh-graph",
        advice="If a state or a loss is carried from one step to the next, detach it, and drop retain_graph.",
    ),
    Fix(
        "out-of-place",
        advice="Make a new tensor instead: `y = y + x` for `y += x`, `inplace=False`, or write to a `.clone()`.",
    ),
    Fix(
        "renorm-after-step",
        advice="Drop `max_norm`, and after each step call `weight.data.renorm_(2, 0, max_norm)` on every rank.",
    ),
    Fix("write-later", advice="Move the write after backward."),
    Fix(
        "write-without-grad",
        advice="If you mean to change the parameter, do it under `torch.no_grad()`, after backward.",
    ),
    Fix(
        "write-a-copy",
        advice="Write to a copy: `.detach().clone()`. `.data` and `.detach()` share the original's memory.",
    ),
    Fix(
        "clone-before-use", advice="Compute with `self.{buffer}.clone()`, so that backward has its own copy."
    ),
    Fix(
        "own-memory",
        advice="Copy the array with `torch.tensor(array)`. `from_numpy` and `as_tensor` share its memory.",
    ),
    Fix(
        "clone-weight",
        advice="An Embedding with max_norm rewrites its weight at each call: use `weight.clone()` elsewhere.",
        cost="Each rank still rescales only the rows that it looks up, which can make the ranks diverge.",
    ),
    Fix(
        "train-forwards-first",
        advice="Run the train-mode forwards before the eval-mode ones, or backward in between.",
    ),
    Fix(
        "resize-first",
        advice="Give the parameter its final shape before wrapping. One forward of the plain model can do it.",
    ),
    Fix(
        "stateless-checkpoint",
        advice="Update the block's state outside `checkpoint`, and pass in a copy of what the block reads.",
    ),
    Fix(
        "no-checkpoint",
        advice="Or call this block without `checkpoint`.",
        cost="Its activations then stay in memory.",
    ),
    Fix(
        "keep-random-state",
        advice="Leave `preserve_rng_state=True`, so that the recomputation draws the same numbers.",
    ),
    # For the reducer.
    Fix("non-reentrant", advice="Pass `use_reentrant=False` to `checkpoint`."),
    Fix("one-backward", advice="Add the losses, and call backward once for each forward."),
    Fix(
        "one-forward",
        advice="Return all the outputs from one forward, so that DDP sees every parameter that is used.",
    ),
    Fix("inside-forward", advice="Use the parameters only inside the module's forward."),
    Fix(
        "freeze-unused",
        advice="If these parameters are not meant to learn, remove or freeze them before wrapping.",
    ),
    Fix("use-output", advice="If they are meant to learn, make the loss depend on what they compute."),
    Fix(
        "keep-graph",
        advice="To train them, remove that cut if it is a mistake, or else add a loss term from before it.",
    ),
    Fix(
        "autocast-without-cache",
        advice="Pass `cache_enabled=False` to `torch.autocast`.",
        cost="Each use of a weight then casts it again.",
    ),
    Fix("dynamic-graph", advice="Turn static_graph off, and {find_unused}."),
    Fix("no-static-graph", advice="Turn static_graph off."),
    # For collectives.
    Fix(
        "module-alone",
        advice="Where only some ranks run the model, as in validation, call `model.module(...)`.",
        cost="It sends nothing.",
    ),
    Fix("same-arguments", advice="Make `src`, `dst` and `tag` agree between the ranks that take part."),
    Fix("join-everywhere", advice="Enter `with model.join():` on every rank."),
    Fix("same-collectives", advice="Make every rank reach the same collectives, in the same order."),
    Fix(
        "same-backwards",
        advice="Make every rank call backward on the model's loss for the same batches. To skip one, agree on it "
        "with all_reduce first.",
    ),
    Fix("same-batch-count", advice="Give every rank the same number of batches, as DistributedSampler does."),
    Fix("join", advice="If ranks have different numbers of batches, loop inside `with model.join():`."),
    Fix(
        "collectives-after-join",
        advice="Move your own collectives out of the `join()` block: add up on each rank, and reduce once after it.",
    ),
    Fix(
        "same-groups", advice="Call new_group on every rank, with the same lists of ranks in the same order."
    ),
    Fix("start-both", advice="Use isend and irecv. Start both first, and only then wait for them."),
    Fix(
        "same-model",
        advice="Build the same model on every rank, from sizes that do not depend on its own data.",
    ),
    Fix("same-sizes", advice="Give it the same size on every rank: allocate the largest once, or pad it."),
    Fix("plain-attribute", advice="If it is each rank's own, make it a plain attribute instead of a buffer."),
    # For ranks that diverge.
    Fix(
        "through-wrapper",
        advice="Call the DDP wrapper, not `.module`, for at least one forward of each backward.",
    ),
    Fix(
        "last-outside-no-sync",
        advice="Before each step, run the last forward that records gradients outside `no_sync()`.",
    ),
    Fix(
        "forward-each",
        advice="Compute each loss just before its own backward, or add the losses and call backward once.",
    ),
    Fix("wrap-everything", advice="Put them inside the module before you wrap it, or wrap them too."),
    Fix("wrap-last", advice="Wrap after any `.to()`, `.half()`, change of layers or load with assign=True."),
    Fix("keep-wrapper", advice="Keep the object that DDP returns, and call it for every forward."),
    Fix("step-after-backward", advice="Step the optimizer after backward has returned, and not in a hook."),
    Fix("use-backward", advice="Call backward(), or all_reduce the gradients yourself."),
    Fix("freeze-after-wrap", advice="Wrap again after unfreezing parameters."),
    Fix(
        "same-writes",
        advice="Write the same values on every rank, or afterwards call `dist.broadcast` on every rank.",
    ),
    Fix(
        "same-settings",
        advice="Give all optimizers the same settings. Step a scheduler on every rank, with an all-reduced metric.",
    ),
    Fix(
        "same-steps",
        advice="Make every rank step for the same batches. To skip a step, agree on it with all_reduce first.",
    ),
    Fix(
        "same-update",
        advice="After backward, treat `.grad` alike on every rank. If you load an optimizer's state, load it on all.",
    ),
]
FIXES = {fix.id: fix for fix in _CATALOGUE}
COMPARED = {fix.id: fix.title for fix in _CATALOGUE if fix.title}


def advise(*ids: str, wrap: Wrap | None = None, buffer: str = "scale") -> list[Remedy]:
    """These fixes as a finding offers them: in the words of the torch and the framework that made `wrap`."""
    framework = framework_of(wrap.made_through if wrap else [])
    flag = wrap.sync_flag if wrap and framework.takes_any_flag else "broadcast_buffers"
    broadcast_off = framework.setting.format(f"{flag}=False")
    names = {
        "Broadcast_off": broadcast_off[0].upper() + broadcast_off[1:],
        "find_unused": framework.setting.format("find_unused_parameters=True"),
        "no_sync": framework.no_sync,
        "buffer": buffer,
    }
    fixes = (FIXES[id] for id in ids)
    return [Remedy(fix.id, fix.advice.format(**names), fix.cost) for fix in fixes]
