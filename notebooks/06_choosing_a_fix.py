# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Choosing a fix
#
# Search for this error, and you are handed a dozen fixes. You need four of them. In this lesson you measure
# those four, and learn to choose one.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 13 minutes of reading, 7 of exercises</p>
# <ul>
# <li>Test a fix by its gradient, and not only by whether it runs.</li>
# <li>Choose one of four fixes, and say what it costs.</li>
# <li>Fix a loop that you have not seen before.</li>
# </ul>
# </div>
#
# ## A test for any fix
#
# Here is the step of a GAN's discriminator. It scores a real batch, then a fake one. As in
# [lesson 1](01_two_forwards.py), the second call's buffer broadcast overwrites what the first call saved.

# %%
import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


def make_net():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 1))


def make_batch(rank, step):
    return torch.randn(8, 4) + 1, torch.randn(8, 4) - 1  # seeded for you, differently on each rank


def gan_loss(on_real, on_fake):
    return softplus(-on_real).mean() + softplus(on_fake).mean()


def original(model, batch):
    real, fake = batch
    return gan_loss(model(real), model(fake))


# %% [markdown]
# DDP should leave every rank with the mean of the ranks' gradients, and we can compute that without DDP. A fix
# that gives this gradient is **exact**. A `ddpviz.Case` is a training loop around your model, batch and loss.
# `ddpviz.compare` applies each fix to that loop, and runs it on two ranks, with DDP as it was up to 2.11. It
# stays on the CPU here, so that every reader gets the same numbers.

# %%
step = ddpviz.Case(make_net, make_batch, original)
fixes = ["sync-off", "no-sync", "one-call", "sync-batchnorm"]
four = ddpviz.compare(step, "bump", fixes=fixes, device="cpu")
four

# %% [markdown]
# Three fixes are exact. Their column "From one device" is not zero, because each rank's BatchNorm sees only
# its own 8 rows. That is so in any DDP job with BatchNorm.
#
# ## Four fixes
#
# ### Turn the broadcast off
#
# Write `DDP(net, broadcast_buffers=False)`, and leave the loop as it is. Each rank then keeps its own
# buffers. From PyTorch 2.13, the flag's new name is `forward_sync_buffers`.
#
# ### Call the wrapper once
#
# Move the passes into a module's own `forward`, as in `return self.net(real), self.net(fake)`, and wrap that
# module. DDP then sees one call.
#
# ### Use SyncBatchNorm
#
# Wrap `nn.SyncBatchNorm.convert_sync_batchnorm(net)`. This layer takes its mean and variance over all ranks,
# and does not save its buffers for backward. It **changes training**, to what one device would give. PyTorch
# runs it only on GPUs. On a CPU, ddpviz supplies the missing kernels.
#
# ### Skip the second broadcast with `no_sync()`
#
# `model.no_sync()` is meant for adding up gradients over several batches. It affects the broadcast too.


# %%
def with_no_sync(model, batch):
    real, fake = batch
    with model.no_sync():
        on_real = model(real)
    on_fake = model(fake)
    return gan_loss(on_real, on_fake)


skipped = ddpviz.Case(make_net, make_batch, with_no_sync).run("bump", steps=1, device="cpu")
skipped.picture("wrapper")

# %% [markdown]
# Each call of the wrapper ends by setting a flag for the *next* call. A call under `no_sync()` turns it off,
# so the next call does not broadcast. That next call then prepares the all-reduce, which covers both
# forwards.
#
# Now someone adds a third forward, for the log, and puts `no_sync()` around the two before it.


# %%
def with_metric(model, batch):
    real, fake = batch
    with model.no_sync():
        on_real = model(real)
        on_fake = model(fake)
    with torch.no_grad():
        model(real).mean()  # a score for the log
    return gan_loss(on_real, on_fake)


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "What does this step do, with its third forward?",
    {
        "It raises": "Each of the first two calls turns the flag off, so no broadcast follows a save.",
        "It is exact, as before": "That needs a call that prepares the all-reduce. A call under `no_grad` "
        "does not, as it expects no backward.",
        "It runs, and the ranks have different gradients": "No call prepares the all-reduce. Each rank keeps "
        "its own gradient, and PyTorch says nothing.",
    },
    answer="It runs, and the ranks have different gradients",
)

# %%
trapped = ddpviz.Case(make_net, make_batch, with_metric).run("bump", steps=1, device="cpu")
trapped.picture("wrapper")

# %% [markdown]
# The ranks **diverge**: each trains a model of its own. So put `no_sync()` around every forward **before the
# last one that records gradients**. For any forward after that one, call `model.module`. That is your network
# without the wrapper, so it broadcasts nothing.
#
# ## Every fix from the forums
#
# Two more are often suggested. One makes every forward through `model.module`. The other concatenates the
# real and the fake batch, and makes one forward.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Both of these end the error. Which of them is exact?",
    {
        "Every forward through `.module`": "With no call of the wrapper, nothing prepares the all-reduce.",
        "Concatenating the inputs": "BatchNorm now takes its mean and variance over real and fake together.",
        "Both": "Both remove the second broadcast, and each changes something else too.",
        "Neither": "The first never averages the gradients. The second changes what BatchNorm computes.",
    },
    answer="Neither",
)

# %%
every_fix = ddpviz.explorer(["gan"], "bump", fixes=["bypass-wrapper", "concatenate"], device="cpu")
every_fix

# %% [markdown]
# This is the **fix explorer**, on a whole GAN. Click any fix to see its code, and what it did.
#
# - **Wrong:** never send every forward through `.module`. The ranks diverge, and the logs look healthy.
# - **Changes training:** concatenating the inputs, or GroupNorm. Take one only if you want that change.
# - **Fails:** cloning the outputs, `retain_graph=True`, BatchNorm in eval mode, `find_unused_parameters=True`.
#
# ## The decision
#
# **First, do you need what one GPU would give,** because each rank's batch is tiny or its data is unlike the
# others'? Then convert to SyncBatchNorm ([lesson 16](16_which_batch.py)). It costs an exchange between the
# ranks at every such layer, in forward and in backward. Go on to the table all the same: the error returns on
# one rank, in eval mode, and with any other saved buffer.
#
# **Then take the first row that fits.** All of these leave the gradient as it is.
#
# | If | Fix | What it costs |
# |---|---|---|
# | You run only on 2.12 or later, with no buffers but BatchNorm's and constants | None | Nothing |
# | The forwards use different parts of the model | Call the wrapper once | You edit the model |
# | Every rank evaluates, and needs the same buffers | `no_sync()` | It must move when you add a forward |
# | None of these | Turn the broadcast off | Each rank keeps its own running statistics |
#
# With BatchNorm that last cost is small. The broadcast only ever copied rank 0's statistics, so rank 0's
# checkpoint is the same without it. When you resume, load the checkpoint on every rank. The flag also skips
# the copy at wrapping, so a buffer that starts at random needs the same seed on every rank.
#
# If the loss is a sum with one term for each forward, a backward after each forward is exact too. It costs
# one all-reduce for each.
#
# ## Exercises
#
# ### Exercise 1: fix a new loop, and say what it costs
#
# This step learns from labelled data, and from its own guesses on unlabelled data. Make it run with any exact
# fix. Then give the letter of what your fix costs.
#
# - **A.** Each rank keeps running statistics of its own.
# - **B.** The step has more than one all-reduce.
# - **C.** Neither: only the code changes.


# %% tags=["exercise"]
def semi_supervised_step(net, labelled, labels, weak, strong):
    model = DDP(net)
    supervised = cross_entropy(model(labelled), labels)
    prediction = model(strong)
    with torch.no_grad():
        guess = model(weak).argmax(1)
    (supervised + cross_entropy(prediction, guess)).backward()


cost = "?"  # "A", "B" or "C"

ddpviz.check("fix-and-say-the-cost", semi_supervised_step, cost)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# If you use `no_sync()`, first find the last forward that records gradients.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def semi_supervised_step(net, labelled, labels, weak, strong):
#     model = DDP(net)
#     with model.no_sync():
#         supervised = cross_entropy(model(labelled), labels)
#     prediction = model(strong)
#     with torch.no_grad():
#         guess = model.module(weak).argmax(1)
#     (supervised + cross_entropy(prediction, guess)).backward()
#
#
# cost = "C"
# ```
#
# `broadcast_buffers=False` with `cost = "A"` is right too.
#
# </details>
#
# ### Exercise 2: fix a fix
#
# A colleague got rid of the error in this contrastive step, and the job has run for a week. Fix it properly.
# Every rank evaluates the model, so the buffer broadcast must **stay on**.


# %% tags=["exercise"]
def contrastive_step(net, left, right):
    model = DDP(net)
    a = model.module(left)
    b = model.module(right)
    cross_entropy(a @ b.T, torch.arange(len(a))).backward()


ddpviz.check("repair-a-repair", contrastive_step)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# At least one call must go through the wrapper, and no broadcast may come after the first forward.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def contrastive_step(net, left, right):
#     model = DDP(net)
#     with model.no_sync():
#         a = model(left)
#     b = model(right)
#     cross_entropy(a @ b.T, torch.arange(len(a))).backward()
# ```
#
# `model(left)` followed by `model.module(right)` is exact too. The other order raises, because the broadcast
# then comes second.
#
# </details>
#
# ### Exercise 3: choose by measuring
#
# This one is not part of the core hour. `ddpviz.compare` measures every fix on a model, a batch and a loss of
# your own. This denoiser is applied twice. Run `ddpviz.compare(denoiser, "bump")` in a new cell. Name a fix
# that is exact, keeps the ranks' buffers equal, and leaves the eval output as it was.


# %% tags=["exercise"]
def make_denoiser():
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1))


def make_noisy_batch(rank, step):
    clean = torch.randn(8, 1, 6, 6)
    return clean, clean + 0.5 * torch.randn_like(clean)


def denoise_twice(net, batch):
    clean, noisy = batch
    return (net(net(noisy)) - clean).square().mean()


denoiser = ddpviz.Case(model=make_denoiser, batch=make_noisy_batch, loss=denoise_twice)
fix = ...  # a fix's short name, such as "concatenate"

ddpviz.check("choose-by-measuring", denoiser, fix)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Several rows are exact. Among those, read the columns "Buffers" and "Eval output".
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# fix = "one-call"
# ```
#
# `no-sync` is among the other right answers. `sync-off` and `no-running-stats` are exact too, but the first
# leaves each rank with its own buffers, and the second changes evaluation.
#
# </details>
#
# ## Key points
#
# - An error that goes away proves nothing. Check that the ranks agree, and that the gradient is the one you
#   meant.
# - Three of the four fixes are exact: the broadcast off, `no_sync()`, and one call of the wrapper.
# - DDP averages only after a call of the wrapper that is outside both `no_sync()` and `no_grad()`.
# - SyncBatchNorm gives what one GPU would. The exact fixes do not, and neither does plain DDP.
#
# That completes the core hour. Test yourself on the [puzzles](15_playground.py), or go straight to
# [your own script](14_your_own_script.py). Next in the course: [7. A ResNet called twice](07_case_resnet.py).
