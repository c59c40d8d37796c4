# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. What DDP does
#
# DDP has one aim: several processes, each with different data, should end up with one model. It gets there
# with three kinds of communication. You will watch each one, then write them yourself in about twenty lines.
# The lesson stays on the CPU, because it starts three ranks and compares results to the last digits.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 15 minutes of reading, 10 of exercises</p>
# <ul>
# <li>Name the three things that DDP sends, and when it sends each.</li>
# <li>Build a DDP from <code>broadcast</code> and <code>all_reduce</code> whose gradients match the
# real one's.</li>
# <li>Say when DDP skips the buffer broadcast, and when it skips the all-reduce.</li>
# </ul>
# </div>
#
# ## Parameters and buffers
#
# A model holds two kinds of tensor.

# %%
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


def make_net():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))


print("parameters:", [name for name, _ in make_net().named_parameters()])
print("buffers:   ", [name for name, _ in make_net().named_buffers()])

# %% [markdown]
# **Parameters** have gradients, and the optimizer changes them. **Buffers** have none. They are part of the
# model, and are saved with it, but either they never change or the layer updates them itself.
#
# ## Three kinds of communication
#
# Here are two ordinary training steps, with one forward each. Every rank has its own seed, so the ranks start
# with different weights and see different data.


# %%
def train(rank, wrapper):
    torch.manual_seed(rank)
    net = make_net()
    model = wrapper(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in torch.randn(2, 8, 4):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return net


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "After training, the ranks have the same weights. How often did DDP send weights from one rank to "
    "another?",
    {
        "Once": "Only when the model is wrapped. After that it keeps them equal by making the gradients "
        "equal.",
        "After every optimizer step": "That would work, but DDP never sees your optimizer. It does not "
        "need to: "
        "equal weights and equal gradients give equal steps.",
        "Before every forward": "Something is sent before every forward, but not the weights.",
    },
    answer="Once",
)

# %%
real = ddpviz.run(train, DDP, buffer_sync="bump", device="cpu")
real.picture("collectives")

# %% [markdown]
# Each lane lists what one rank exchanged with the other. DDP sends gradients in groups, called **buckets**. The
# "bucket order" is housekeeping that it does once, to agree on those groups. The rest is of three kinds.
#
# 1. **At wrapping**, rank 0's parameters and buffers are copied to every rank, so that all start alike.
# 2. **During backward**, the gradients are averaged. Each rank then takes the same step by itself.
# 3. **Before each forward**, rank 0's buffers are copied to every rank.
#
# The third is there because buffers have no gradients, and each rank's BatchNorm updates its running mean
# from its own batch. Step through the same run, and watch the values under the lanes. Nothing is averaged
# here: rank 1's statistics are thrown away.

# %%
real.timeline("1.running_mean")

# %% [markdown]
# ## Two building blocks
#
# All three are made of two **collectives**: calls that every rank must make, and that return when the
# exchange is done. `broadcast` copies one rank's tensor to the others. `all_reduce` gives every rank the
# sum.


# %%
def exchange(rank):
    copied = torch.tensor([10.0 + rank])
    dist.broadcast(copied, src=0)
    summed = torch.tensor([10.0 + rank])
    dist.all_reduce(summed)
    return {"broadcast": copied.item(), "all_reduce": summed.item()}


exchanged = ddpviz.run(exchange, world_size=3, device="cpu")
exchanged.results

# %% [markdown]
# The three ranks began with 10, 11 and 12. Both calls write their result into the tensor that you pass.
#
# ### Exercise 1: average the gradients
#
# Each rank has just run backward on its own batch, with no DDP. Complete this function so that every rank
# ends up with the gradients that real DDP would have given it.


# %% tags=["exercise"]
def average_gradients(net):
    for parameter in net.parameters():
        print(parameter.grad)  # replace this line


ddpviz.check("average-the-gradients", average_gradients)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# One of the two collectives gets you most of the way. `dist.get_world_size()` is the number of ranks.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def average_gradients(net):
#     for parameter in net.parameters():
#         dist.all_reduce(parameter.grad)
#         parameter.grad /= dist.get_world_size()
# ```
#
# </details>
#
# ## A tiny DDP
#
# Now all three together. With real DDP you never call anything after backward, because it hangs a hook on
# each parameter that runs when its gradient is ready. Ours does the same.


# %%
def average(parameter):
    dist.all_reduce(parameter.grad)
    parameter.grad /= dist.get_world_size()


class TinyDDP(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, src=0)  # 1. start alike
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(average)  # 2. average the gradients

    def forward(self, x):
        self.broadcast_buffers()  # 3. rank 0's buffers, before each forward
        return self.module(x)

    def broadcast_buffers(self):
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=0)


# %% [markdown]
# Is it really the same? Train with it, and compare the last gradients, the weights and the buffers with real
# DDP's, rank by rank.


# %%
def everything(net):
    gradients = [parameter.grad for parameter in net.parameters()]
    return torch.cat([tensor.flatten() for tensor in [*gradients, *net.state_dict().values()]])


def train_and_list(rank, wrapper):
    return everything(train(rank, wrapper))


ours, torchs = (ddpviz.run(train_and_list, wrapper, device="cpu").results for wrapper in (TinyDDP, DDP))
differences = [(a - b).abs().max().item() for a, b in zip(ours, torchs, strict=True)]
print("largest difference on each rank:", differences)

# %% [markdown]
# They agree. The rest of the real one is mostly speed, and care for unusual models.
#
# ## Two forwards
#
# Now call ours twice before one backward.


# %%
def two_forwards(rank, wrapper):
    torch.manual_seed(rank)
    model = wrapper(make_net())
    left, right = torch.randn(2, 8, 4)
    a = model(left)
    b = model(right)
    (a - b).square().mean().backward()


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "`TinyDDP` overwrites the buffers between the two forwards, with `dist.broadcast`. Does backward raise?",
    {
        "Yes, on both ranks": "That would need a bump on both. A write and a bump are not the same thing.",
        "Only on rank 1": "Rank 1's values do change. But backward looks only at the counter.",
        "No": "`dist.broadcast` writes straight into the tensor's memory. Like a write through `.data`, "
        "it does not bump the counter.",
    },
    answer="No",
)

# %%
direct = ddpviz.run(two_forwards, TinyDDP, device="cpu")
direct.outcome

# %% [markdown]
# One detail is missing. A ResNet-50 has 159 buffers, and a message for each would be slow. So real DDP
# packs the buffers into one long tensor, broadcasts that, and **copies the pieces back**. We leave out the
# packing, and keep the copy.


# %%
class CopyingDDP(TinyDDP):
    def broadcast_buffers(self):
        for buffer in self.module.buffers():
            message = buffer.clone()
            dist.broadcast(message, src=0)
            buffer.copy_(message)


copying = ddpviz.run(two_forwards, CopyingDDP, device="cpu")
copying

# %% [markdown]
# There it is, on any release of PyTorch and with nothing emulated. Real DDP has that same `copy_` in its C++.
# The numbers are one lower than in lesson 1, because real DDP also copies at wrapping.
#
# You have now built both behaviours. `CopyingDDP` writes and bumps, as DDP did up to PyTorch 2.11. `TinyDDP`
# writes without a bump, which is the effect that DDP has from 2.12.
#
# ## What `no_sync()` does
#
# Real DDP has one rule that ours lacks. `with model.no_sync():` tells it not to average the gradients of
# the forwards inside, so that you can add up several batches first. It affects the buffer broadcast too.


# %%
def around_first(rank):
    model = DDP(make_net())
    with model.no_sync():
        a = model(torch.randn(8, 4))
    b = model(torch.randn(8, 4))
    (a - b).square().mean().backward()


def around_second(rank):
    model = DDP(make_net())
    a = model(torch.randn(8, 4))
    with model.no_sync():
        b = model(torch.randn(8, 4))
    (a - b).square().mean().backward()


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Up to PyTorch 2.11, which of the two steps runs?",
    {
        "`around_first`": "At the end of each call, DDP decides whether the next one will broadcast. "
        "After a call under `no_sync`, it will not.",
        "`around_second`": "That is the natural guess, as the harmful broadcast is in the second call. "
        "But DDP has decided on that broadcast before it gets there.",
        "Both": "One of them still has a broadcast between the two forwards.",
        "Neither": "One of them has no broadcast between the two forwards.",
    },
    answer="`around_first`",
)

# %%
skipping = {
    "first": ddpviz.run(around_first, buffer_sync="bump", device="cpu"),
    "second": ddpviz.run(around_second, buffer_sync="bump", device="cpu"),
}
ddpviz.side_by_side(
    {f"no_sync around the {which}": run for which, run in skipping.items()}, picture="wrapper"
)

# %% [markdown]
# A call that records gradients outside `no_sync()` does two things at its end. It prepares the all-reduce, and
# it turns the flag on, so that the next call broadcasts. A call under `no_sync()` or `no_grad()` does neither.
#
# So it matters which forward is outside `no_sync()`. Here it is a teacher's, under `no_grad()`.


# %%
def with_teacher(rank):
    torch.manual_seed(rank)
    model = DDP(make_net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.no_sync():
        student = model(torch.randn(8, 4))
    with torch.no_grad():
        teacher = model(torch.randn(8, 4))
    (student - teacher).square().mean().backward()
    optimizer.step()
    return model.module[0].weight


trapped = ddpviz.run(with_teacher, buffer_sync="bump", device="cpu")
print("The ranks have the same weights:", torch.equal(*trapped.results))
trapped.picture("wrapper")

# %% [markdown]
# Nothing raises, nothing is averaged, and the ranks diverge. So put `no_sync()` around every forward **before
# the last one that records gradients**. Call `model.module` for any forward after that one.
#
# ### Exercise 2: broadcast the way DDP does
#
# Real DDP packs the buffers. Make every rank's buffers equal to rank 0's with **one** broadcast in all, and copy
# the pieces back in place. If you have it right, two forwards will fail with the real error.


# %% tags=["exercise"]
def broadcast_buffers(net):
    for buffer in net.buffers():
        dist.broadcast(buffer, src=0)


ddpviz.check("sync-in-one-broadcast", broadcast_buffers)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# `torch.cat` of the flattened buffers makes the message. `message.split(sizes)` cuts it up again, and
# `view_as` gives a piece its shape back.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def broadcast_buffers(net):
#     buffers = list(net.buffers())
#     message = torch.cat([buffer.flatten() for buffer in buffers])
#     dist.broadcast(message, src=0)
#     pieces = message.split([buffer.numel() for buffer in buffers])
#     for buffer, piece in zip(buffers, pieces):
#         buffer.copy_(piece.view_as(buffer))
# ```
#
# This sends BatchNorm's whole-number counter as a float. Real DDP makes one message for each data type.
#
# </details>
#
# ## Key points
#
# - DDP broadcasts parameters and buffers once, averages gradients in each backward, and broadcasts buffers
#   before each forward.
# - The buffer broadcast ends in a `copy_` on every rank. That is the in-place operation in the error.
# - A forward under `no_sync` or `no_grad` makes DDP skip the *next* broadcast, not its own.
# - Such a forward prepares no all-reduce. If every call of the wrapper is of that kind, the ranks diverge.
#
# Next: [4. Why BatchNorm, and not only BatchNorm](04_why_batchnorm.py).
