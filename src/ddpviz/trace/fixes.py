"""The catalogue of fixes. Findings, `compare`, the decoder and the cheat sheet all read it.

Nothing here says whether a fix works on a given step: that is measured.
"""

from collections.abc import Sequence

from ddpviz.trace.events import Wrap
from ddpviz.trace.findings import Fix
from ddpviz.trace.frameworks import framework_of
from ddpviz.trace.phrases import listed

# DDP's argument that stops the buffer broadcast. Every release takes the old name.
OLD_FLAG, NEW_FLAG = "broadcast_buffers", "forward_sync_buffers"
OTHER_NAME = {
    OLD_FLAG: f"From PyTorch 2.13 the argument is called `{NEW_FLAG}`; the old name works, with a warning.",
    NEW_FLAG: f"Up to PyTorch 2.12 the argument is called `{OLD_FLAG}`.",
}

# The fixes that `compare` measures, with their titles.
COMPARED = {
    "original": "The loop as it is",
    "sync-off": "Turn the buffer broadcast off",
    "no-sync": "no_sync() around the earlier forwards",
    "module-after-first": "First forward through DDP, the rest through .module",
    "one-call": "All passes inside one DDP call",
    "backward-each": "Backward after each forward",
    "clone-buffers": "Clone the buffers where they are used",
    "allow-mutation": "allow_mutation_on_saved_tensors()",
    "concatenate": "Concatenate the inputs",
    "sync-batchnorm": "SyncBatchNorm",
    "group-norm": "GroupNorm in place of BatchNorm",
    "instance-norm": "InstanceNorm in place of BatchNorm",
    "no-running-stats": "track_running_stats=False",
    "batchnorm-eval": "BatchNorm in eval mode",
    "bypass-wrapper": "Every forward through .module",
    "module-first": "Only the last forward through DDP",
    "no-sync-second": "no_sync() around the second forward only",
    "no-grad-second": "no_grad() around the second forward only",
    "clone-output": "Clone the outputs",
    "retain-graph": "retain_graph=True",
    "find-unused": "find_unused_parameters=True",
    "static-graph": "static_graph=True",
}

# The fixes that a finding can offer. `advise` fills in the names in braces from the trace.
_ADVICE = {
    # For the buffer broadcast.
    "sync-off": "{Broadcast_off}. {first_copy}{other_name}",
    "no-sync": "Put `with {no_sync}:` around every forward before the last one that records gradients. "
    "Make any forward after that one through `model.module`.",
    "one-call": "Make all the passes inside the module's own forward, and call DDP once.",
    "backward-each": "Call each forward's backward before the next forward starts.",
    "clone-buffers": "Use `self.{buffer}.clone()` in the forward, so that backward has its own copy.",
    "find-unused": "If only some steps need these parameters, {find_unused}.",
    "module-without-grad": "Call `model.module(...)` for the forward that needs no gradients.",
    "wrap-first": "Wrap the model before its first forward.",
    # For other writes.
    "step-later": "Run every backward that goes through these weights before stepping them.",
    "forward-again": "Or run the forward again after the step, so that the later loss uses the new weights.",
    "fresh-graph": "If a state or a loss is carried from one step to the next, detach it, and drop retain_graph.",
    "out-of-place": "Make a new tensor instead: `y = y + x` for `y += x`, `add` for `add_`, or `inplace=False`. "
    "For `y[i] = f(y[i])`, write `new = f(y[i]); y = y.clone(); y[i] = new`.",
    "renorm-after-step": "Drop `max_norm`, and after each step call `weight.data.renorm_(2, 0, "
    "max_norm)` on every rank.",
    "write-later": "Move the write after backward.",
    "write-without-grad": "If you mean to change the parameter, do it under `torch.no_grad()`, after backward.",
    "write-a-copy": "Write to a copy: `.detach().clone()`. `.data` and `.detach()` share the original's memory.",
    "clone-before-use": "Compute with `self.{buffer}.clone()`, so that backward has its own copy.",
    "own-memory": "Copy the array with `torch.tensor(array)`. `from_numpy` and `as_tensor` share its memory.",
    "clone-weight": "An Embedding with max_norm rewrites its weight at each call: use `weight.clone()` elsewhere.",
    "train-forwards-first": "Run the train-mode forwards before the eval-mode ones, or backward in between.",
    "resize-first": "Give the parameter its final shape before wrapping. One forward of the plain model can do it.",
    "stateless-checkpoint": "Update the block's state outside `checkpoint`, "
    "and pass in a copy of what the block reads.",
    "no-checkpoint": "Or call this block without `checkpoint`.",
    "keep-random-state": "Leave `preserve_rng_state=True`, so that the recomputation draws the same numbers.",
    # For the reducer.
    "non-reentrant": "Pass `use_reentrant=False` to `checkpoint`.",
    "one-backward": "Add the losses, and call backward once for each forward.",
    "one-forward": "Return all the outputs from one forward, so that DDP sees every parameter that is used.",
    "inside-forward": "Use the parameters only inside the module's forward.",
    "freeze-unused": "If these parameters are not meant to learn, remove or freeze them before wrapping.",
    "use-output": "If they are meant to learn, make the loss depend on what they compute.",
    "keep-graph": "To train them, remove that cut if it is a mistake, or else add a loss term from before it.",
    "autocast-without-cache": "Pass `cache_enabled=False` to `torch.autocast`.",
    "dynamic-graph": "Turn static_graph off, and {find_unused}.",
    "no-static-graph": "Turn static_graph off.",
    # For collectives.
    "module-alone": "Where only some ranks run the model, as in validation, call `model.module(...)`.",
    "same-arguments": "Make `src`, `dst` and `tag` agree between the ranks that take part.",
    "same-reduction": "Pass the same `op` on every rank, and make such calls in the same order.",
    "join-everywhere": "Enter `with model.join():` on every rank.",
    "same-collectives": "Make every rank reach the same collectives, in the same order.",
    "same-backwards": "Make every rank call backward on the model's loss for the same batches. "
    "To skip one, agree on it with all_reduce first.",
    "same-batch-count": "Give every rank the same number of batches, as DistributedSampler does.",
    "join": "If ranks have different numbers of batches, loop inside `with model.join():`.",
    "collectives-after-join": "Move your own collectives out of the `join()` block: add up on each rank, "
    "and reduce once after it.",
    "same-groups": "Call new_group on every rank, with the same lists of ranks in the same order.",
    "start-both": "Start both calls together with `dist.batch_isend_irecv`, and only then wait for them. "
    "Separate calls of isend and irecv can still deadlock under NCCL.",
    "same-model": "Build the same model on every rank, from sizes that do not depend on its own data.",
    "same-sizes": "Give it the same size on every rank: allocate the largest once, or pad it.",
    "plain-attribute": "If it is each rank's own, make it a plain attribute instead of a buffer.",
    # For ranks that diverge.
    "through-wrapper": "Call the DDP wrapper, not `.module`, for at least one forward of each backward.",
    "last-outside-no-sync": "Before each step, run the last forward that records gradients outside `no_sync()`.",
    "forward-each": "Compute each loss just before its own backward, or add the losses and call backward once.",
    "wrap-everything": "Put them inside the module before you wrap it, or wrap them too.",
    "wrap-last": "Wrap after any `.to()`, `.half()`, change of layers or load with assign=True.",
    "keep-wrapper": "Keep the object that DDP returns, and call it for every forward.",
    "step-after-backward": "Step the optimizer after backward has returned, and not in a hook.",
    "use-backward": "Call backward(), or all_reduce the gradients yourself.",
    "freeze-after-wrap": "Wrap again after unfreezing parameters.",
    "same-writes": "Write the same values on every rank, or afterwards call `dist.broadcast` on every rank.",
    "same-settings": "Give all optimizers the same settings. "
    "Step a scheduler on every rank, with an all-reduced metric.",
    "same-steps": "Make every rank step for the same batches. To skip a step, agree on it with all_reduce first.",
    "same-update": "After backward, treat `.grad` alike on every rank. "
    "If you load an optimizer's state, load it on all.",
    # For weights that become NaN or infinite.
    "lower-rate": "Lower the learning rate.",
    "finite-loss": "Find the operation that gives the first NaN or infinity, and keep its input in range. "
    "`torch.autograd.set_detect_anomaly(True)` names it.",
    "skip-non-finite": "If only a few batches cause it, step only when the norm that `clip_grad_norm_` returns "
    "is finite.",
    "optimizer-settings": "Check the optimizer's learning rate and `eps`. With float16 weights, 1e-8 rounds to zero.",
    # For the ranks' examples.
    "distributed-sampler": "Give the loader `sampler=DistributedSampler(dataset)` in place of `shuffle=True`, "
    "and call `sampler.set_epoch(epoch)` before each epoch.",
    "split-by-rank": "Make each rank yield only its own share, such as `itertools.islice(examples, rank, None, "
    "world_size)`.",
    "set-epoch": "Call `sampler.set_epoch(epoch)` before each pass over the loader.",
    "seed-by-rank": "Once the model and the data are built, call `torch.manual_seed(seed + rank)`.",
    # For a gradient that is not one device's.
    "collective-with-backward": "Use the `all_gather` or `all_reduce` of `torch.distributed.nn.functional`, "
    "and compute with what it returns. Its backward adds up the ranks' gradients.",
    "sum-in-backward": "Or call the collective in a `torch.autograd.Function` whose backward "
    "all-reduces the gradient, with SUM, before it takes this rank's part.",
    "scale-sum": "Multiply the summed loss by `dist.get_world_size()`, to undo DDP's division.",
    "take-mean": "Or take the mean over the rank's examples, if all ranks have as many.",
    "global-count": "If the loss is a mean over tokens, boxes or weights, sum it instead, `dist.all_reduce` "
    "their count, and use `total * world_size / count`.",
    "gather-for-loss": "If the loss compares the examples with each other, compute it from all ranks' outputs, "
    "gathered with `torch.distributed.nn.functional.all_gather`.",
    "drop-division": "Do not scale the loss by the world size: DDP already takes the mean of the ranks' gradients.",
    "average-once": "Add up the ranks' gradients, and divide by the world size exactly once. "
    "In a communication hook, divide the bucket before `all_reduce`.",
    "clip-after-average": "Clip or change the gradients only once they have been averaged.",
    "share-statistics": "Compute it from all ranks' examples, gathered with "
    "`torch.distributed.nn.functional.all_gather`, and keep this rank's rows.",
    "per-example-layer": "Or use a layer that treats each example by itself, such as LayerNorm.",
    "share-batch-norm": "To train as one device does, call `nn.SyncBatchNorm.convert_sync_batchnorm(model)` "
    "before wrapping.",
}

_FIRST_COPY = (
    "That also skips the copy at wrapping, and the ranks start with different values of {}. So first call "
    "`dist.broadcast(buffer, 0)` for each of the model's buffers, or build it from one seed on all ranks. "
)

# What else changes when a fix is applied.
_COSTS = {
    "sync-off": "Same gradients if the buffers start equal; each rank then keeps its own.",
    "no-sync": "Same gradients.",
    "module-after-first": "Same gradients, if the first forward records them.",
    "one-call": "Same gradients; the model's forward changes.",
    "backward-each": "One more all-reduce for each; the loss must split.",
    "concatenate": "The inputs share their batch statistics.",
    "sync-batchnorm": "Statistics over all ranks, as on one GPU. Needs GPUs and 2 ranks.",
    "group-norm": "A different model.",
    "find-unused": "DDP then walks the graph at each forward.",
    "module-without-grad": "It then sends nothing.",
    "forward-again": "Detach its inputs if they should not learn from it.",
    "clone-weight": "Each rank still rescales only the rows that it looks up, which can make the ranks diverge.",
    "no-checkpoint": "Its activations then stay in memory.",
    "autocast-without-cache": "Each use of a weight then casts it again.",
    "module-alone": "It sends nothing.",
    "skip-non-finite": "The gradients are averaged, so all ranks skip the same steps.",
    "collective-with-backward": "Newer releases warn that this module is deprecated.",
    "take-mean": "The gradient is then shorter, on one device too.",
    "per-example-layer": "A different model.",
    "share-batch-norm": "It needs GPUs, and adds collectives to every BatchNorm.",
}

FIXES = {id: Fix(id, _ADVICE.get(id, ""), _COSTS.get(id, "")) for id in COMPARED | _ADVICE}


def advise(
    *ids: str, wrap: Wrap | None = None, buffer: str = "scale", unequal: Sequence[str] = ()
) -> list[Fix]:
    """Words these fixes for the torch release and the framework that made the wrapper `wrap`.

    `unequal` are the buffers that would differ between the ranks if DDP did not copy them at wrapping.
    """
    framework = framework_of(wrap.made_through if wrap else [])
    flag = wrap.sync_flag if wrap and framework.takes_any_flag else OLD_FLAG
    broadcast_off = framework.setting.format(f"{flag}=False")
    names = {
        "Broadcast_off": broadcast_off[0].upper() + broadcast_off[1:],
        "first_copy": _FIRST_COPY.format(listed(unequal, 2)) if unequal else "",
        "other_name": OTHER_NAME[flag] if framework.takes_any_flag else "",
        "find_unused": framework.setting.format("find_unused_parameters=True"),
        "no_sync": framework.no_sync,
        "buffer": buffer,
    }
    fixes = (FIXES[id] for id in ids)
    return [Fix(fix.id, fix.advice.format(**names).rstrip(), fix.cost) for fix in fixes]


def other_name_for(code: str) -> str:
    """The sentence to put under code that turns the broadcast off. For other code it is empty."""
    return next((sentence for flag, sentence in OTHER_NAME.items() if f"{flag}=False" in code), "")
