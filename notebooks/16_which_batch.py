# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 16. Which batch?
#
# BatchNorm subtracts the mean of "the batch" and divides by its spread. With two ranks and two forwards there
# are four batches in a step, and each fix from [lesson 6](06_choosing_a_fix.py) groups them in its own way.
# This lesson shows the groups, and measures what they do to the gradient and to accuracy. It stays on the
# CPU, so that every reader gets the same numbers.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 12 minutes of reading, 10 of exercises</p>
# <ul>
# <li>Say which examples share a mean and a variance under each fix.</li>
# <li>Say when that choice matters for the gradient.</li>
# <li>Say whose statistics end up in a checkpoint.</li>
# </ul>
# </div>
#
# ## Six numbers
#
# Rank 0 has the numbers 1, 2 and 3, and rank 1 has 11, 12 and 13. Here is what BatchNorm makes of all six on
# one device.

# %%
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz

numbers = torch.tensor([[1.0], [2.0], [3.0], [11.0], [12.0], [13.0]])


def show(label, outputs):
    print(f"{label:14}", *(f"{value:5.1f}" for value in outputs.flatten().tolist()))


on_one_device = nn.BatchNorm1d(1)(numbers)
show("one device", on_one_device)

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "On one device the number 3 comes out negative, as it is below the mean. How does it come out under DDP?",
    {
        "The same: DDP shares the statistics": "DDP broadcasts the running statistics, which BatchNorm uses only "
        "in eval mode. The mean of the batch is never sent.",
        "Positive": "Rank 0's BatchNorm sees only 1, 2 and 3, and 3 is the largest of them.",
        "It depends on `broadcast_buffers`": "In train mode the output does not depend on the buffers.",
    },
    answer="Positive",
)


# %%
def normalise(rank, layer):
    return DDP(layer)(numbers.chunk(2)[rank]).detach()


under_ddp = torch.cat(ddpviz.run(normalise, nn.BatchNorm1d(1), device="cpu").results)
synced = torch.cat(ddpviz.run(normalise, nn.SyncBatchNorm(1), device="cpu").results)
show("one device", on_one_device)
show("DDP", under_ddp)
show("SyncBatchNorm", synced)

# %% [markdown]
# Under DDP, each rank normalises its own share. The numbers 3 and 13 come out the same, so the next layer
# cannot tell them apart. SyncBatchNorm adds up over the ranks, and matches one device. PyTorch runs that
# layer only on GPUs. On a CPU, ddpviz supplies the missing kernels.
#
# ## The groups under each fix
#
# In the picture, each dot is an example, and a ring goes round the examples that share a mean and a variance.
# **Skew** is how much the ranks' data differ. Beside the sentence is the code that ran. The choice "DDP" keeps
# the broadcast on, so it needs the `no_sync()` fix to run on every release.

# %%
ddpviz.which_batch()

# %% [markdown]
# Try three things.
#
# 1. **Switch between DDP and the broadcast off.** The rings and the gradient stay as they are. Only the
#    running statistics change.
# 2. **With no skew, compare the smallest batch with the largest.** DDP's gradient is much closer to one
#    device's with the largest, because the ranks' means are then nearly the same.
# 3. **Keep the largest batch, and add skew.** The distance grows again. SyncBatchNorm stays at zero.
#
# | Fix | The examples that share a mean and a variance |
# |---|---|
# | One device; SyncBatchNorm | One forward, on all ranks |
# | DDP with any exact fix | One forward, on one rank |
# | Concatenating the inputs | All forwards, on one rank |
# | GroupNorm | None: each example is normalised alone |
#
# ## The running statistics
#
# In eval mode, BatchNorm uses its running statistics instead. To see what each fix does to them, we train a
# small classifier of handwritten digits. Each step has two forwards: a batch, and a damaged copy of it.
#
# With **even** shards, both ranks see all ten digits. With **skewed** shards, rank 0 sees only 0 to 4, and
# rank 1 only 5 to 9. "Broadcast on" uses the `no_sync()` fix.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "The shards are skewed, and you save rank 0's model, as most scripts do. "
    "How does turning the broadcast off change that checkpoint?",
    {
        "It gets worse: its statistics no longer include rank 1's data": "They never did. The broadcast does "
        "not average the buffers. It copies rank 0's over the others.",
        "It does not change": "The gradients are the same, so the weights are. And rank 0's buffers only "
        "ever held rank 0's statistics, since the broadcast goes one way.",
        "It gets better: nothing overwrites its statistics": "The broadcast overwrote rank 0's buffers with "
        "their own values. Only the other ranks lost anything.",
    },
    answer="It does not change",
)

# %%
costs = ddpviz.training_costs()
costs.plot_statistics()

# %% [markdown]
# The ranks' statistics differ only with the broadcast off, and by much only on skewed shards. Compare rank
# 0's line there with the one to its left. They are the same line. The broadcast never made the statistics
# *right*. It made them rank 0's.
#
# ## Accuracy

# %%
costs.plot_accuracy()

# %% [markdown]
# - **Rank 0 scores the same with the broadcast on or off.** Turning it off costs that checkpoint nothing.
# - **With the broadcast off, the ranks can score differently**, although their weights are equal. That
#   matters if every rank evaluates, or saves.
# - **On skewed shards, rank 0's statistics describe half of the digits**, with the broadcast or without. Only
#   SyncBatchNorm gathers them from both ranks.
#
# Do not rank the methods from one small run. `ddpviz.training_costs(seed=1)` moves these scores by a few
# points, which is as much as the methods differ. A `DistributedSampler` that shuffles gives even shards.
# Expect skew where data is split by class, by site or by length.
#
# ## Exercises
#
# ### Exercise 1: the mean of the whole batch
#
# Write the first step of SyncBatchNorm. Return the mean of each column over the rows of **all** ranks. The
# ranks may have different numbers of rows.


# %% tags=["exercise"]
def mean_over_all_ranks(x):
    return x.mean(0)


ddpviz.check("mean-over-all-ranks", mean_over_all_ranks)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# `dist.all_reduce(tensor)` replaces the tensor by its sum over the ranks. The mean of the ranks' means is not
# the answer.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def mean_over_all_ranks(x):
#     total, rows = x.sum(0), torch.tensor(len(x))
#     dist.all_reduce(total)
#     dist.all_reduce(rows)
#     return total / rows
# ```
#
# SyncBatchNorm makes such an exchange at every layer, in forward and in backward. That is its cost.
#
# </details>
#
# ### Exercise 2: average the statistics before you save
#
# You trained with the broadcast off, so each rank has running statistics of its own. Before you save the
# model, give every rank the mean of the ranks' running means, and the mean of their running variances. Leave
# everything else alone.


# %% tags=["exercise"]
def share_statistics(net):
    for buffer in net.buffers():
        dist.broadcast(buffer, src=0)


ddpviz.check("share-the-statistics", share_statistics)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# The starting code does what DDP does. BatchNorm has a third buffer, `num_batches_tracked`, which is a whole
# number.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def share_statistics(net):
#     for layer in net.modules():
#         if isinstance(layer, nn.BatchNorm1d):
#             for buffer in (layer.running_mean, layer.running_var):
#                 dist.all_reduce(buffer)
#                 buffer /= dist.get_world_size()
# ```
#
# The checkpoint now reflects every rank's data. This variance is the one within a rank, which is what the
# layer divided by in training. On skewed shards it is smaller than the variance of all the data.
#
# </details>
#
# ## Key points
#
# - Under DDP, BatchNorm's batch is one forward on one rank. No exact fix changes that.
# - That is close to one device when batches are large and the ranks' data is alike. Otherwise use
#   SyncBatchNorm.
# - Concatenating the inputs mixes the forwards, and GroupNorm uses no batch at all. Both change the model.
# - The broadcast copies rank 0's running statistics. Turning it off leaves rank 0's as they were.
#
# Next in the course is [17. When a framework makes the wrapper](17_frameworks.py), which you may also leave
# for later. BatchNorm is only one way in which two ranks differ from one device. A summed loss, unequal
# numbers of tokens and a gather each change the averaged gradient too, with no error. That is the subject of
# [18. The same as one GPU?](18_same_as_one_gpu.py)
