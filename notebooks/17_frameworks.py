# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 17. When a framework makes the wrapper
#
# > **My model has no BatchNorm, and I never call DDP. Why do I get this error?**
#
# Many people meet this error through Accelerate, Hugging Face's Trainer or Lightning. The framework makes the
# DDP wrapper for them, so there is no `DDP(...)` line to edit. You need none of those libraries for this
# lesson.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 8 minutes of reading, 8 of exercises</p>
# <ul>
# <li>Find the tensor at fault in a BERT-style model.</li>
# <li>Write the line that fixes it in Accelerate, in Trainer and in Lightning.</li>
# <li>Fix it from inside the model or the loss, when you cannot reach the wrapper.</li>
# </ul>
# </div>
#
# ## A model with no BatchNorm
#
# This is BERT in miniature. It adds an embedding of each word to an embedding of its position, and passes the
# sum through a transformer layer. Its only normalisation is LayerNorm.

# %%
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpviz


class TinyBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(100, 16)
        self.positions = nn.Embedding(512, 16)
        self.register_buffer("position_ids", torch.arange(512).unsqueeze(0), persistent=False)
        self.norm = nn.LayerNorm(16)
        self.layer = nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=32, dropout=0, batch_first=True)

    def embed(self, tokens):
        position_ids = self.position_ids[:, : tokens.shape[1]]
        return self.words(tokens) + self.positions(position_ids)

    def forward(self, tokens):
        return self.layer(self.norm(self.embed(tokens)))[:, 0]


# %% [markdown]
# We train it for search. It embeds a batch of queries, and then the passages that answer them. Each query
# should be nearest to its own passage.
#
# With a framework, you write `compute_loss`, and the framework does the rest. `fit` is our **stand-in** for
# that rest.


# %%
def compute_loss(model, queries, passages):
    query_vectors = model(queries)
    passage_vectors = model(passages)
    scores = query_vectors @ passage_vectors.T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def fit(net, compute_loss, **ddp_arguments):
    model = DDP(net.to(ddpviz.device()), **ddp_arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for queries, passages in torch.randint(100, (2, 2, 4, 12), device=ddpviz.device()):
        optimizer.zero_grad()
        compute_loss(model, queries, passages).backward()
        optimizer.step()


def main(rank):
    torch.manual_seed(rank)
    fit(TinyBert(), compute_loss)


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Up to PyTorch 2.11, backward raises the in-place error. Which tensor has been overwritten?",
    {
        "LayerNorm's statistics": "LayerNorm computes them afresh for each example, and keeps none.",
        "The weight of `positions`": "That is a parameter. DDP copies those once, when it wraps the model.",
        "`position_ids`": "It is a constant, and it is not even in the `state_dict`. But it is a buffer, so "
        "DDP overwrites it. The embedding saved it, to know which rows get a gradient.",
        "`queries`": "The embedding does save them, but nothing writes to them.",
    },
    answer="`position_ids`",
)

# %%
failed = ddpviz.run(main, buffer_sync="bump")  # DDP as it was up to PyTorch 2.11
failed.picture("graph")

# %% [markdown]
# The message names a `LongTensor` of shape `[1, 12]`, and no buffer has that shape. It is the slice that
# `embed` took, and a slice shares its version with the whole tensor. An integer tensor as long as your
# sequences should make you think of `position_ids`. Hugging Face's BERT has a buffer of that name.
#
# To list the suspects in any model, ask for its buffers.

# %%
{name: list(buffer.shape) for name, buffer in TinyBert().named_buffers()}

# %% [markdown]
# ## The line to write
#
# The fix is the usual one: `broadcast_buffers=False` has to reach the wrapper.


# %%
def without_broadcast(rank):
    torch.manual_seed(rank)
    fit(TinyBert(), compute_loss, broadcast_buffers=False)


fixed = ddpviz.run(without_broadcast, buffer_sync="bump")
fixed.outcome

# %% [markdown]
# Here it costs nothing. The buffer is a constant, and the same on every rank, so the broadcast had nothing to
# do. For the same reason, this model runs and is right from PyTorch 2.12, with no fix at all.
#
# Each framework has its own way to pass the argument on. From PyTorch 2.13 the argument gives a
# `FutureWarning`, and still works.
#
# **Accelerate** makes the wrapper in `accelerator.prepare`.
#
# ```python
# from accelerate import Accelerator, DistributedDataParallelKwargs
#
# accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)])
# ```
#
# **Hugging Face's Trainer** hands the wrapper to your `compute_loss`.
#
# ```python
# from transformers import TrainingArguments
#
# args = TrainingArguments("output", ddp_broadcast_buffers=False)
# ```
#
# **Lightning** takes a strategy. Its Fabric makes the wrapper in `fabric.setup`.
#
# ```python
# from lightning.fabric import Fabric
# from lightning.fabric.strategies import DDPStrategy
#
# fabric = Fabric(strategy=DDPStrategy(broadcast_buffers=False))
# ```
#
# Lightning's own `Trainer` takes `strategy=DDPStrategy(broadcast_buffers=False)` too, with the class from
# `lightning.pytorch.strategies`.
#
# ## What is inside the wrapper
#
# Lightning's `Trainer` differs from the others in one way. It wraps your whole `LightningModule`, and runs
# `training_step` through the wrapper. Here is a stand-in for that arrangement.


# %%
class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = TinyBert()

    def forward(self, queries, passages):  # Lightning's training_step
        return compute_loss(self.bert, queries, passages)


def run_the_step(model, queries, passages):
    return model(queries, passages)


def like_lightning(rank):
    torch.manual_seed(rank)
    fit(Retriever(), run_the_step)


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "BERT is still called twice before each backward, and the broadcast is on. What happens, up to PyTorch 2.11?",
    {
        "Backward raises, as before": "The two calls go to `self.bert`, which is not a wrapper.",
        "It runs, and the ranks diverge": "That happens when no call goes through the wrapper. Here one does, "
        "and both passes are inside it.",
        "It runs, and is exact": "The wrapper is called once, so there is one broadcast, before anything "
        "is saved.",
    },
    answer="It runs, and is exact",
)

# %%
retriever = ddpviz.run(like_lightning, buffer_sync="bump")
retriever.picture("wrapper")

# %% [markdown]
# What counts is calls of the **wrapper**. So two forwards inside one Lightning `training_step` do not cause
# this error. If you get the message there, look first at the [look-alikes](12_look_alikes.py).
#
# | Framework | What you call | Two forwards, then one backward, up to 2.11 |
# |---|---|---|
# | Accelerate | the wrapper | raises |
# | Hugging Face's Trainer | the wrapper | raises |
# | Lightning Fabric | the wrapper | raises |
# | Lightning's Trainer | your own layers, inside the wrapper | runs |
#
# ddpviz can check a real program that uses one of these frameworks, with no GPU.
# [Lesson 14](14_your_own_script.py) explains the command.
#
# ```text
# ddpviz explain --emulate-gpus --buffer-sync bump train.py
# ```
#
# ## Exercise 1: fix the model
#
# Suppose that you publish this model, and cannot know how people will wrap it. Change `embed` so that it
# works with any number of calls. The checker trains it on two CPU ranks, and compares the gradients with the
# original's.


# %% tags=["exercise"]
class FixedBert(TinyBert):
    def embed(self, tokens):
        position_ids = self.position_ids[:, : tokens.shape[1]]
        return self.words(tokens) + self.positions(position_ids)


def with_fixed_model(rank):
    torch.manual_seed(rank)
    fit(FixedBert(), compute_loss)


ddpviz.check("fix-the-loop", with_fixed_model, original=main)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# The embedding must save some indices. They need not share their memory with a buffer.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# class FixedBert(TinyBert):
#     def embed(self, tokens):
#         position_ids = torch.arange(tokens.shape[1], device=tokens.device)
#         return self.words(tokens) + self.positions(position_ids)
# ```
#
# `self.position_ids[:, : tokens.shape[1]].clone()` works too. `.detach()` does not, because it shares the
# memory and the version.
#
# </details>
#
# ## Exercise 2: fix the loss
#
# Now the model and the wrapper both belong to someone else. Change only the loss function.


# %% tags=["exercise"]
def fixed_loss(model, queries, passages):
    query_vectors = model(queries)
    passage_vectors = model(passages)
    scores = query_vectors @ passage_vectors.T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def with_fixed_loss(rank):
    torch.manual_seed(rank)
    fit(TinyBert(), fixed_loss)


ddpviz.check("fix-the-loop", with_fixed_loss, original=main)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# With BatchNorm, joining two batches changes training. Does anything in this model mix the examples of a
# batch?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def fixed_loss(model, queries, passages):
#     query_vectors, passage_vectors = model(torch.cat([queries, passages])).chunk(2)
#     scores = query_vectors @ passage_vectors.T
#     return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))
# ```
#
# LayerNorm treats each example by itself, so concatenation is exact here. It does need queries and passages
# of one length. If they differ, put the first call under `with model.no_sync():` instead.
#
# </details>
#
# ## Key points
#
# - Any buffer that a forward saves can cause the error, even a constant. `model.named_buffers()` lists the
#   suspects.
# - A framework makes the same DDP wrapper that you would, and has a way to pass it `broadcast_buffers=False`.
# - If all the buffers are constants that the ranks share, turning the broadcast off costs nothing.
# - Only calls of the wrapper broadcast. Passes inside one call are safe.
#
# To take this to your own code, see [14. Your own script](14_your_own_script.py). Next in the
# course: [18. The same as one GPU?](18_same_as_one_gpu.py)
