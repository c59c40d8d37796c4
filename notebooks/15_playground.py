# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 15. Puzzles
#
# Here are thirteen short puzzles, from easy to hard. Some ask you to predict. In the others, you edit a few
# lines of PyTorch until they meet a goal. The checker runs your code on two real ranks, and draws what it
# did. Any code that meets the goal is accepted.
#
# The [core hour](00_start_here.py) prepares you for puzzles 1 to 8. On the website the predictions work, and
# the other puzzles have a solution to compare with yours. Checking your own code needs JupyterLab.
#
# Unless a puzzle says otherwise, DDP behaves as it did up to PyTorch 2.11, and `net` is the network below.
# `x`, `y` and `z` are batches of 8 rows, different on each rank. Everything runs on the CPU, so that the
# numbers are the same for every reader.

# %%
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


def make_net():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))


# %% [markdown]
# ## Puzzle 1: two numbers
#
# There is no DDP in this one.


# %%
def writes(rank):
    w = torch.ones(3, requires_grad=True)
    x = torch.zeros(3)
    x += 1
    loss = (w * x).sum()
    x.mul_(1)
    x.data.add_(1)
    x.detach()[0] = 5
    loss.backward()


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Backward raises. What does the message say?",
    {
        "is at version 2; expected version 1": "Two of the later writes count. A write counts even when it "
        "changes no value, and `detach()` shares the counter.",
        "is at version 3; expected version 0": "`x += 1` comes before the save, so version 1 is saved.",
        "is at version 3; expected version 1": "`+=` makes 1, which is saved. `mul_` and the write through "
        "`detach()` make 3. The write through `.data` is not counted.",
        "is at version 4; expected version 1": "`.data` has a counter of its own.",
    },
    answer="is at version 3; expected version 1",
)

# %%
written = ddpviz.run(writes, world_size=1, device="cpu")
written.picture("timeline")

# %% [markdown]
# ## Puzzle 2: make it raise
#
# This step works. **Make it raise the in-place error**, without writing to any tensor yourself.


# %% tags=["exercise"]
def working(net, x, y):
    model = DDP(net)
    a = model(x)
    a.square().mean().backward()
    b = model(y)
    b.abs().mean().backward()


ddpviz.check("puzzle-make-it-raise", working)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# It is enough to move one line.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def working(net, x, y):
#     model = DDP(net)
#     a = model(x)
#     b = model(y)
#     a.square().mean().backward()
#     b.abs().mean().backward()
# ```
#
# The second call's broadcast now falls between the first forward and its backward.
#
# </details>
#
# ## Puzzle 3: two numbers, under DDP
#
# Here, BatchNorm's running statistics are at version 2 just after wrapping.


# %%
def spare_forwards(rank):
    x, y, z = torch.randn(3, 8, 4)
    model = DDP(make_net())
    a = model(x)
    model(y)
    model(z)
    a.square().mean().backward()


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Only the first output is in the loss. What happens?",
    {
        "It runs": "DDP broadcasts before each call, whether or not you use the output.",
        "is at version 4; expected version 3": "The counter does not stop at the first overwrite. "
        "The third call broadcasts too.",
        "is at version 5; expected version 3": "The three broadcasts make 3, 4 and 5. Backward goes only "
        "through the first forward, which saved version 3.",
        "is at version 5; expected version 4": "That would be the second forward's save, and backward never "
        "goes through that forward.",
    },
    answer="is at version 5; expected version 3",
)

# %%
spare = ddpviz.run(spare_forwards, buffer_sync="bump", device="cpu")
spare.picture("graph")

# %% [markdown]
# ## Puzzle 4: one broadcast
#
# **Make it run with exactly one buffer broadcast**, and with the gradient that it has without DDP.


# %% tags=["exercise"]
def three_calls(net, x, y, z):
    model = DDP(net)
    a = model(x)
    b = model(y)
    c = model(z)
    (a * b - c).square().mean().backward()


ddpviz.check("puzzle-one-broadcast", three_calls)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# In the picture, each call leaves a flag that decides whether the next call broadcasts. What turns it off?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def three_calls(net, x, y, z):
#     model = DDP(net)
#     with model.no_sync():
#         a = model(x)
#         b = model(y)
#     c = model(z)
#     (a * b - c).square().mean().backward()
# ```
#
# Calling `model(x)`, and then `model.module` twice, works too.
#
# </details>
#
# ## Puzzle 5: two broadcasts
#
# **Make it run with a broadcast before each of the two forwards.** The gradient must stay the same.


# %% tags=["exercise"]
def two_losses(net, x, y):
    model = DDP(net)
    first = model(x).square().mean()
    second = model(y).abs().mean()
    (first + second).backward()


ddpviz.check("puzzle-two-broadcasts", two_losses)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# A broadcast does no harm when no backward is still to come. Gradients add up over several backward calls.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def two_losses(net, x, y):
#     model = DDP(net)
#     model(x).square().mean().backward()
#     model(y).abs().mean().backward()
# ```
#
# This needs a loss that is a sum with one term for each forward. It costs a second all-reduce.
#
# </details>
#
# ## Puzzle 6: make it run, and be wrong
#
# **Make it run so that the ranks diverge.** Keep the loss as it is, and call the wrapper for both forwards:
# `model.module` and `net` are not allowed.


# %% tags=["exercise"]
def diverging(net, x, y):
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    a = model(x)
    b = model(y)
    (a - b).square().mean().backward()
    optimizer.step()


ddpviz.check("puzzle-run-and-be-wrong", diverging)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Start from puzzle 4's fix, and use too much of it.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def diverging(net, x, y):
#     model = DDP(net)
#     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
#     with model.no_sync():
#         a = model(x)
#         b = model(y)
#     (a - b).square().mean().backward()
#     optimizer.step()
# ```
#
# No call prepares the all-reduce, so each rank steps with its own gradient.
#
# </details>
#
# ## Puzzle 7: the teacher goes first
#
# The model is its own teacher here. There is no `no_sync`, and the broadcast is on.


# %%
def teacher_first(rank):
    torch.manual_seed(rank)
    x, y = torch.randn(2, 8, 4)
    model = DDP(make_net())
    with torch.no_grad():
        teacher = model(y)
    student = model(x)
    (student - teacher).square().mean().backward()


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "There are two forwards and one backward. What happens?",
    {
        "It raises the in-place error": "The teacher saves nothing, and no broadcast follows the student's "
        "forward.",
        "It runs, and nothing is averaged": "The student's call records gradients outside `no_sync`, "
        "so it prepares the all-reduce.",
        "It runs correctly, with two broadcasts": "It is correct. But a call under `no_grad` makes DDP skip "
        "the next broadcast, as one under `no_sync` does.",
        "It runs correctly, with one broadcast": "The teacher's call broadcasts, and turns the flag off. "
        "The student's call skips the broadcast, and prepares the all-reduce.",
    },
    answer="It runs correctly, with one broadcast",
)

# %%
taught = ddpviz.run(teacher_first, buffer_sync="bump", device="cpu")
taught.picture("wrapper")

# %% [markdown]
# ## Puzzle 8: the teacher goes last
#
# Someone put `no_sync` around every forward but the last, and the error went away. **Keep the teacher under
# `no_grad`, keep the broadcast on, and stop the ranks from diverging.**


# %% tags=["exercise"]
def distil(net, x, y, z):
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.no_sync():
        a = model(x)
        b = model(y)
    with torch.no_grad():
        teacher = model(z)
    (a + b - teacher).square().mean().backward()
    optimizer.step()


ddpviz.check("puzzle-teacher", distil)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# One call must prepare the all-reduce, and the teacher's cannot. No broadcast may come after that call.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def distil(net, x, y, z):
#     model = DDP(net)
#     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
#     with model.no_sync():
#         a = model(x)
#     b = model(y)
#     with torch.no_grad():
#         teacher = model.module(z)
#     (a + b - teacher).square().mean().backward()
#     optimizer.step()
# ```
#
# You can also run the teacher first, as in puzzle 7.
#
# </details>
#
# ## Puzzle 9: wrong, and nobody notices
#
# In this puzzle DDP behaves as it does **from 2.12** ([lesson 5](05_newer_pytorch.py)). The checker puts this
# layer after a `Linear(4, 3)`, and calls the model twice before one backward. **Edit the layer so that DDP's
# broadcast makes the gradient wrong.** Nothing may raise, and the ranks must still agree.


# %% tags=["exercise"]
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        return x * self.scale


ddpviz.check("puzzle-silently-wrong", Scale)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Backward already reads the buffer, and the broadcast already overwrites it. Why does that do no harm yet?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# class Scale(nn.Module):
#     def __init__(self):
#         super().__init__()
#         self.register_buffer("scale", torch.ones(3))
#
#     def forward(self, x):
#         self.scale = x.detach().std(0)
#         return x * self.scale
# ```
#
# Rank 1's first forward multiplies by its own scale, and its backward then finds rank 0's.
#
# </details>
#
# ## Puzzle 10: two heads out of three
#
# This `net` has a trunk, `net.trunk`, and three heads in the list `net.heads`. `net(x, 1)` runs the trunk and
# head 1. The step never uses head 2. It has two fixes from a forum already, and it fails in a new way
# ([lesson 13](13_next_errors.py)). **Make it run, with the gradient that it has without DDP.**
#
# The picture shows DDP's checklist of gradients. They stand in **buckets**: groups that DDP averages with one
# all-reduce each, as soon as the bucket is full.


# %% tags=["exercise"]
def two_heads(net, x, y):
    model = DDP(net, broadcast_buffers=False, find_unused_parameters=True)
    a = model(x, 0)
    b = model(y, 1)
    (a - b).square().mean().backward()


ddpviz.check("puzzle-two-heads", two_heads)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# With `find_unused_parameters=True`, only the last call decides which parameters are unused. Without it, DDP
# waits for every parameter that needs a gradient.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def two_heads(net, x, y):
#     net.heads[2].requires_grad_(False)
#     model = DDP(net, broadcast_buffers=False)
#     a = model(x, 0)
#     b = model(y, 1)
#     (a - b).square().mean().backward()
# ```
#
# If head 2 must learn in other steps, keep `find_unused_parameters=True`. Wrap a module whose `forward` makes
# both passes, so that one call returns both outputs.
#
# </details>
#
# ## Puzzle 11: make it hang
#
# After the step, every rank computes a score for the log. **Add one `if`, so that a rank waits for ever in
# DDP's buffer broadcast.** The checker gives up after three seconds.


# %% tags=["exercise"]
def logged(net, x, y):
    model = DDP(net)
    model(x).square().mean().backward()
    with torch.no_grad():
        print(model(y).abs().mean())
    dist.barrier()


ddpviz.check("puzzle-make-it-hang", logged)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# A broadcast needs every rank. `dist.get_rank()` tells a rank which one it is.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def logged(net, x, y):
#     model = DDP(net)
#     model(x).square().mean().backward()
#     if dist.get_rank() == 0:
#         with torch.no_grad():
#             print(model(y).abs().mean())
#     dist.barrier()
# ```
#
# Rank 0 waits in the broadcast, and rank 1 in the barrier. Many real jobs hang in just this way. Their fix is
# to call `model.module` where only one rank runs the model.
#
# </details>
#
# ## Puzzle 12: what one device would give
#
# This step runs, and its gradient is exact. **Make the gradient equal to that of one device which holds both
# ranks' batches** ([lesson 16](16_which_batch.py)).


# %% tags=["exercise"]
def like_one_device(net, x, y):
    model = DDP(net, broadcast_buffers=False)
    a = model(x)
    b = model(y)
    (a - b).square().mean().backward()


ddpviz.check("puzzle-one-device", like_one_device)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# The loss is a mean over rows, so splitting the rows changes nothing there. One layer does look at the other
# rows.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def like_one_device(net, x, y):
#     model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net))
#     a = model(x)
#     b = model(y)
#     (a - b).square().mean().backward()
# ```
#
# SyncBatchNorm takes its mean and variance over all ranks. It does not save its buffers for backward, so the
# broadcast can stay on. PyTorch runs this layer only on GPUs. On a CPU, ddpviz supplies the missing kernels.
#
# </details>
#
# ## Puzzle 13: twice as long
#
# This step gets the gradient of one device ([lesson 18](18_same_as_one_gpu.py)). **Add two lines, so that on two
# ranks the gradient is exactly twice as long.** Keep the loss as it is. On one device nothing may change.


# %% tags=["exercise"]
def twice_as_long(net, x, y):
    model = DDP(net)
    loss = (model(x) - y).square().mean()
    loss.backward()


ddpviz.check("puzzle-twice-as-long", twice_as_long)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# What would you write if you did not know that DDP has already combined the gradients?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def twice_as_long(net, x, y):
#     model = DDP(net)
#     loss = (model(x) - y).square().mean()
#     loss.backward()
#     for parameter in model.parameters():
#         dist.all_reduce(parameter.grad)
# ```
#
# Both ranks already hold the mean, and `all_reduce` adds the two copies. The ranks agree, and the loss is right.
#
# </details>
#
# ## The playground
#
# Build a step of your own from two calls, predict what it does, and find out. In JupyterLab, each step runs
# on two ranks when you answer. On the website, all 128 were run when the site was built.

# %%
ddpviz.playground()
