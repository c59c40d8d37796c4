# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 13. The errors that come next
#
# You get past the in-place error, and DDP gives you another. That one suggests a flag, which leads to a
# third. In this lesson you cause them on purpose, and watch what DDP was waiting for each time.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 20 minutes of reading, 10 of exercises</p>
# <ul>
# <li>Explain "finished reduction", "ready only once" and "graph has changed" with one picture.</li>
# <li>Say what <code>find_unused_parameters</code> and <code>static_graph</code> each promise.</li>
# <li>Validate safely on one rank, and train on uneven batches with <code>join()</code>.</li>
# </ul>
# </div>
#
# ## The reducer's checklist
#
# Our network has a trunk and two heads, and each call uses one head. A `plan` lists the heads that each
# training step calls. The network has no buffers, so nothing here depends on the buffer broadcast.
#
# The runs stay on the CPU, where a rank that has to wait stops in that very call. On GPUs it can run ahead.

# %%
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 3)
        self.heads = nn.ModuleDict({"colour": nn.Linear(3, 1), "shape": nn.Linear(3, 1)})

    def forward(self, x, head):
        return self.heads[head](self.trunk(x).tanh())


def train(rank, plan, options):
    torch.manual_seed(rank)
    model = DDP(TwoHeads(), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for heads in plan:
        x = torch.randn(8, 4)
        outputs = [model(x, head) for head in heads]
        optimizer.zero_grad()
        sum(output.square().mean() for output in outputs).backward()
        optimizer.step()
    return model.module.trunk.bias.detach()


def attempt(plan, **options):
    return ddpviz.run(train, plan, options, device="cpu")


# %% [markdown]
# The part of DDP that averages gradients is called the **reducer**. It keeps a checklist with one box for
# each parameter. It packs the gradients into a few groups, called **buckets**, and averages each bucket with
# one all-reduce as soon as it is full. Step through a healthy step, and watch **when the all-reduce starts**.

# %%
healthy = attempt([["colour", "shape"]])
healthy.picture("reducer", from_start=True)

# %% [markdown]
# PyTorch's word for a ticked box is "ready". DDP needs **every box to be ticked exactly once**.
#
# ## One head only
#
# Train the colour head for three steps, and never call the other.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "The shape head gets no gradient. Where does DDP complain?",
    {
        "In the first forward": "By default DDP does not look at which parameters a forward used.",
        "In the first backward": "DDP waits for the last tick. It cannot know that none is coming.",
        "In the second forward": "On starting a fresh list, DDP sees that the last was never finished.",
        "Nowhere": "One process would not mind. DDP is still waiting for that head's gradient.",
    },
    answer="In the second forward",
)

# %%
one_head = [["colour"], ["colour"], ["colour"]]
colour_only = attempt(one_head)
colour_only

# %% [markdown]
# **A box was never ticked.** The error comes one step late, and an optimizer step has slipped in before it.
# Stop after that one step, and compare a weight of the trunk on the two ranks.

# %%
one_step = attempt([["colour"]])
print(one_step.outcome, *one_step.results, sep="\n")

# %% [markdown]
# No error, and the ranks have already diverged. The trunk did get its gradient, but the average was never
# completed. So a smoke test of one step proves little.
#
# The message suggests `find_unused_parameters=True`. With it, DDP walks the graph at the end of each forward,
# and ticks off in advance every parameter that this forward did not use.

# %%
searched = attempt(one_head, find_unused_parameters=True)
print(searched.outcome, *searched.results, sep="\n")

# %% [markdown]
# That is a real fix. If a parameter is *never* used, it is cheaper still to delete it, or to call
# `requires_grad_(False)` on it before wrapping. It then gets no box.
#
# ## When the flag is already on
#
# The same error can come with the flag on. The message then says so. Here a hook keeps the trunk's features,
# and the loss uses those in place of the output.


# %%
def train_on_features(rank):
    net, kept = TwoHeads(), {}
    net.trunk.register_forward_hook(lambda layer, inputs, output: kept.update(features=output))
    model = DDP(net, find_unused_parameters=True)
    for x in torch.randn(2, 8, 4):
        model(x, "colour")
        kept["features"].square().mean().backward()


flag_on = ddpviz.run(train_on_features, device="cpu")
print(flag_on.error.splitlines()[0])

# %% [markdown]
# The colour head leads to an output, so DDP did not tick it off, and its gradient never came. **Return from
# `forward` whatever the loss needs**, in a tuple or a dict. With the flag on, DDP then copes with the outputs
# that the loss leaves out.
#
# ## Both heads
#
# Go back to the first loop. Keep the flag, and train both heads in each step: two forwards, then one
# backward on the sum.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Every parameter now gets a gradient. What happens with `find_unused_parameters=True` still on?",
    {
        "Backward raises, over the colour head": "The last forward did not use that head, so DDP ticks it "
        "off as unused. Then its gradient arrives after all.",
        "Backward raises, over the trunk": "Both forwards use the trunk, but autograd adds the two "
        "contributions up and delivers them once.",
        "It runs, a little slower": "It would with one forward. But each forward starts a fresh list, "
        "and forgets what the one before it used.",
    },
    answer="Backward raises, over the colour head",
)

# %%
both_heads = [["colour", "shape"]] * 3
with_both = attempt(both_heads, find_unused_parameters=True)
with_both

# %% [markdown]
# **A box was ticked twice.** Only the last forward decides what counts as unused. The flag that fixed one
# loop breaks this one.
#
# The same message has another common source. Checkpointing with `use_reentrant=True` runs a small backward of
# its own for each checkpoint, so a layer that is in two of them is ticked twice. `use_reentrant=False` does
# not do that.
#
# ## The heads in turn
#
# The next flag that people reach for is `static_graph=True`. DDP then counts the ticks of the first step,
# whatever they are, and expects the same ever after. Try it on a loop that alternates between the heads.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Step 1 trains the colour head, and step 2 the shape head. What does `static_graph=True` make of it?",
    {
        "It runs: each step is valid alone": "The flag is a promise that all steps use the same parameters.",
        "Step 2 raises": "A gradient arrives for a head that the first step taught DDP never to expect.",
        "Step 1 raises, as a head is unused": "The first step cannot be wrong. It is what DDP learns from.",
    },
    answer="Step 2 raises",
)

# %%
in_turn = [["colour"], ["shape"], ["colour"]]
alternating = attempt(in_turn, static_graph=True)
alternating

# %% [markdown]
# **The checklist changed**, after you promised that it would not. DDP had ticked that head off as unused,
# because the first step did not use it.
#
# Here are all three loops under all three settings.

# %%
settings = {"default": {}, "find_unused": {"find_unused_parameters": True}, "static": {"static_graph": True}}
table = {}
for name, plan in {"one head": one_head, "both heads": both_heads, "in turn": in_turn}.items():
    runs = [attempt(plan, **options) for options in settings.values()]
    table[name] = [run.findings[0].cause if run.findings else run.outcome for run in runs]

for name, row in {"": settings, **table}.items():
    print(f"{name:12}" + "".join(f"{cell:21}" for cell in row))

# %% [markdown]
# No column is right for every loop, so do not collect flags. Ask which parameters each step uses, and whether
# that changes. One design suits every setting: **a single forward that uses every parameter**, with all
# of its outputs in the loss.
#
# ## Validation
#
# Now an ordinary model with a BatchNorm, and an ordinary habit. After each epoch, rank 0 validates while the
# others wait for it at a barrier.


# %%
def train_and_validate(rank):
    model = DDP(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    model(torch.randn(8, 4)).square().mean().backward()
    if rank == 0:
        model.eval()
        with torch.no_grad():
            model(torch.randn(8, 4))
    dist.barrier()


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Validation runs in eval mode and under `no_grad`. What happens?",
    {
        "Rank 1 waits a moment, then both go on": "There are no gradients to average. But gradients are not "
        "all that DDP sends.",
        "Rank 0 raises the in-place error": "Backward is over, so there is no saved tensor left to overwrite.",
        "Rank 1 raises, as it missed a forward": "A rank knows nothing of what the others run. "
        "It can only wait for them.",
        "Both ranks wait for each other": "Rank 0's forward starts with a buffer broadcast, which needs every "
        "rank. Rank 1 is at the barrier, which needs every rank too.",
    },
    answer="Both ranks wait for each other",
)

# %%
validation = ddpviz.run(train_and_validate, timeout=3, device="cpu")
validation

# %% [markdown]
# It hangs. `timeout=3` made ddpviz give up after three seconds. A real job would wait for many minutes.
#
# A broadcast is a **collective**: a call that every rank must make, in the same order. If the model has
# buffers, calling the wrapper is a collective too, in eval mode and under `no_grad` alike. PyTorch 2.12
# changed nothing about that. It is hard to find, because the same loop works until someone adds a layer
# with a buffer.
#
# ## Uneven batches
#
# The all-reduce in each backward is a collective too. So a rank with more batches than the others waits for
# an average that nobody joins. That happens when each rank streams its own files, or skips bad batches. Here
# rank 0 has two batches, and rank 1 has three.


# %%
def uneven(rank, join):
    torch.manual_seed(rank)
    model = DDP(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join(enable=join):
        for x in torch.randn(2 + rank, 8, 4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    dist.barrier()
    return model.module.weight.detach()


stranded = ddpviz.run(uneven, False, timeout=3, device="cpu")
stranded

# %% [markdown]
# Rank 0 has gone on to the barrier, and rank 1 waits in its third backward. Now turn `join()` on.

# %%
joined = ddpviz.run(uneven, True, device="cpu")
print(joined.outcome, *joined.results, sep="\n")

# %% [markdown]
# Put `with model.join():` around the loop, on every rank. A rank that has finished stays in the block, and
# answers the others' all-reduces with zeros. At the end, the last rank to finish sends its weights to all.
#
# - The zeros count in the average, so rank 1's third gradient is halved.
# - Only the model is sent. An optimizer with momentum or other state now differs between the ranks, and
#   if you train on, they diverge.
# - It answers only DDP's collectives. Move your own, such as an `all_reduce` of the loss, out of the block.
#
# So where you can, give every rank the same number of batches, as `DistributedSampler` does.
#
# ## From a hang to a timeout
#
# A real job ends a hang by itself, once the `timeout` of `init_process_group` has passed. Under Gloo, it says
# "Timed out waiting". On GPUs, the NCCL timeout reads "Watchdog caught collective operation timeout".
#
# Either message comes from the rank that waited, and the fault is often on another. A longer timeout helps only
# if that rank is slow. Check first for the two causes above.
#
# ## Exercises
#
# ### Exercise 1: three forwards, two heads
#
# `net` is a `TwoHeads`. This step trains the colour head on two batches, and the shape head on one. Someone
# has already tried a flag. Make it run, with the same gradients as without DDP.


# %% tags=["exercise"]
def multitask_step(net, first, second):
    model = DDP(net, find_unused_parameters=True)
    loss = model(first, "shape").square().mean()
    loss = loss + (model(first, "colour") - model(second, "colour")).square().mean()
    loss.backward()


ddpviz.check("repair-ready-twice", multitask_step)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Does this backward leave any parameter without a gradient?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def multitask_step(net, first, second):
#     model = DDP(net)
#     loss = model(first, "shape").square().mean()
#     loss = loss + (model(first, "colour") - model(second, "colour")).square().mean()
#     loss.backward()
# ```
#
# The fix is to take the flag away. For a second one, keep it and call backward once for each head. Then
# try that without the flag, and explain the reply with the checklist.
#
# </details>
#
# ### Exercise 2: validate without hanging
#
# The checker trains a wrapped model with a BatchNorm. After each epoch, every rank calls `validate` and then
# meets the others at a barrier. Rank 0 must return the validation loss, and training must go on as if
# nothing had happened. A hang takes three seconds to show.


# %% tags=["exercise"]
def validate(model, rank, held_out):
    if rank != 0:
        return None
    model.eval()
    with torch.no_grad():
        loss = model(held_out).square().mean().item()
    model.train()
    return loss


ddpviz.check("repair-validation", validate)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Either every rank calls the wrapper, or none does. The network inside the wrapper sends nothing.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def validate(model, rank, held_out):
#     if rank != 0:
#         return None
#     model.eval()
#     with torch.no_grad():
#         loss = model.module(held_out).square().mean().item()
#     model.train()
#     return loss
# ```
#
# Going around the wrapper is safe here, because there are no gradients to average. Deleting the `if`, so that
# every rank validates, works as well.
#
# </details>
#
# ## Key points
#
# | You see | It means | Try first |
# |---|---|---|
# | "finished reduction" | a parameter got no gradient | freezing it, or `find_unused_parameters=True` |
# | "ready only once" | a parameter was counted twice | one forward for each backward |
# | "graph has changed" | this step differs from the first | dropping `static_graph=True` |
# | a hang, then a timeout | the ranks wait in different calls | `model.module` on a lone rank, or `join()` |
#
# - DDP expects each parameter's gradient exactly once for each backward.
# - A forward prepares one averaging. A second backward with no forward before it is not averaged.
# - Each flag is a statement about your loop. One that is untrue causes an error of its own.
# - If the model has buffers, a forward through the wrapper can need every rank.
#
# Next: [14. Your own script](14_your_own_script.py), where nobody tells you which fault to expect.
