# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 18. The same as one GPU?
#
# An error is the lucky case. In the unlucky one nothing is raised, the ranks agree, the loss falls, and the
# model is not the one that a single GPU would have trained. This lesson shows three ordinary losses that do
# this, and how to check any loop for it. It runs on the CPU, where "one GPU" is one process.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 12 minutes of reading, 13 of exercises</p>
# <ul>
# <li>Say when DDP's average is the gradient of one device.</li>
# <li>Mend a mean over tokens, and a loss that gathers from the other ranks.</li>
# <li>Check your own program with one command.</li>
# </ul>
# </div>
#
# ## A mean of means
#
# Here is a model with one weight. Its loss is the mean of `weight * number`, so its gradient is the mean of the
# numbers. On one device, with the numbers 1, 2, 3 and 10, that is 4.

# %%
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import ddpviz


def gradient(rank, shares):
    model = DDP(nn.Linear(1, 1, bias=False))
    model(torch.tensor(shares[rank])[:, None]).mean().backward()
    return model.module.weight.grad.item()


equal = ddpviz.run(gradient, [[1.0, 2.0], [3.0, 10.0]], device="cpu").results
print("Two numbers on each rank:", equal)

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Now rank 0 gets 1, 2 and 3, and rank 1 gets only 10. What gradient do the ranks end up with?",
    {
        "4, as before": "DDP never learns how many examples a rank had. It sees only the gradients.",
        "6": "Rank 0's mean is 2, and rank 1's is 10. DDP takes the mean of those two.",
        "2 on rank 0, and 10 on rank 1": "Those are their own gradients. DDP averages them during backward.",
    },
    answer="6",
)

# %%
unequal = ddpviz.run(gradient, [[1.0, 2.0, 3.0], [10.0]], device="cpu").results
print("Three numbers and one:", unequal)

# %% [markdown]
# DDP gives every **rank** the same weight. One device gives every **example** the same weight. The 10 now counts
# three times as much as the others, and both ranks agree on the wrong answer.
#
# So DDP's gradient is one device's when each rank's loss is **a mean over an equal share**, and no example's
# loss depends on another example. The three losses below each break that in one way.
#
# ## Measure it
#
# This loop is healthy. `ddpviz.one_device` runs it on two ranks. It then runs it on one, with both ranks' examples
# in each batch and with the same weights, and compares the gradients that the optimizer gets.


# %%
def train(rank, net, data, loss_of):
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()


def mean_error(model, x, y):
    return F.mse_loss(model(x), y)


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))
pairs = list(zip(torch.randn(24, 6), torch.randn(24, 6), strict=True))
healthy = ddpviz.one_device(train, net, pairs, mean_error, device="cpu")
healthy

# %% [markdown]
# Read the picture from left to right. The two ranks have different losses and different gradients, which is as
# it should be. Their *mean* is what must match.
#
# ## A summed loss

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    'The loss becomes a sum, with `reduction="sum"`. How does the gradient on two ranks compare with one device\'s?',
    {
        "It is the same": "One device adds up all eight examples. Each rank adds up four, and DDP then divides.",
        "It is half as long": "The two ranks' sums add up to one device's, and DDP divides that by two.",
        "It points another way": "Every example still has the same weight as every other. Only the scale changes.",
    },
    answer="It is half as long",
)


# %%
def summed_error(model, x, y):
    return F.mse_loss(model(x), y, reduction="sum")


summed = ddpviz.one_device(train, net, pairs, summed_error, device="cpu")
summed

# %% [markdown]
# A gradient has a direction and a length. Here only the length is wrong. With SGD that is the same as half the
# learning rate, or an eighth of it on eight ranks. Adam divides by the gradient's size, so it hides most of this.
#
# ## A mean over tokens
#
# Both ranks get four sentences, padded with zeros. The loss is a mean, and it ignores the padding.


# %%
def token_loss(model, tokens, targets):
    logits = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)


language_model = nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 20))
padded = [F.pad(torch.randint(1, 20, (length,)), (0, 26 - length)) for length in [3, 5, 24] * 8]
sentences = [(sentence[:-1], sentence[1:]) for sentence in padded]

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Each rank has four sentences, and takes a mean. Is the gradient one device's?",
    {
        "Yes: the shares are equal": "They have as many sentences. But the mean is over tokens.",
        "No, but only its length is wrong": "That would need every token to keep the same weight as every other.",
        "No: it points another way": "A token counts for more on the rank that has fewer of them.",
    },
    answer="No: it points another way",
)

# %%
by_tokens = ddpviz.one_device(train, language_model, sentences, token_loss, device="cpu")
by_tokens

# %% [markdown]
# These are the four numbers again. The losses are so close that no training curve would show it, and the
# gradients are not. The same goes for a mean over boxes, over masked pixels, or with class weights.
#
# ## A loss that gathers
#
# A contrastive loss matches each `x` with its own `y`, against every other `y` in the batch. To have the whole
# batch, each rank gathers the other ranks' outputs. `all_gather` returns tensors with no gradient, so much-copied
# code puts the rank's own tensor back in its slot.


# %%
def gather(part):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part)
    parts[dist.get_rank()] = part
    return torch.cat(parts)


def contrastive_loss(model, x, y):
    left, right = gather(model(x)), gather(model(y))
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Every rank now computes exactly the loss of one device. Where do the two runs first part?",
    {
        "Nowhere": "Equal losses need not have equal gradients. Which outputs can backward reach on rank 0?",
        "At the gradients": "Each rank's backward reaches only its own four examples. The two parts add up to "
        "one device's gradient, and DDP then halves the sum.",
        "At the outputs": "The model treats each example by itself, so its outputs are the same on any rank.",
    },
    answer="At the gradients",
)

# %%
gathered = ddpviz.one_device(train, net, pairs, contrastive_loss, device="cpu")
gathered

# %% [markdown]
# Comparing the losses would have passed this loop. A collective of `torch.distributed` has no backward, so
# whatever rank 1's loss has to say about rank 0's outputs is lost.
#
# ## Your own program
#
# The command takes a program as `ddpviz explain` does ([lesson 14](14_your_own_script.py)), with no line changed:
#
# ```sh
# ddpviz one-device train.py --epochs 1
# ddpviz one-device --emulate-gpus -- accelerate launch train.py
# ```
#
# | Where the runs first part | Look for |
# |---|---|
# | The outputs | A layer that looks at the rest of the batch, as BatchNorm does ([lesson 16](16_which_batch.py)) |
# | The loss | A sum, a mean over unequal counts, or a loss that compares examples on one rank only |
# | The gradients | A collective inside the loss |
# | After the average | A communication hook, or an `all_reduce` of your own, that divides wrongly |
#
# ## Exercises
#
# ### Exercise 1: give every token the same weight
#
# Change the loss so that the ranks get the gradient of one device's mean over all tokens. The checker uses
# three ranks.


# %% tags=["exercise"]
def mean_over_all_tokens(model, tokens, targets):
    logits = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)


ddpviz.check("mean-over-all-tokens", mean_over_all_tokens)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Add up this rank's losses, and divide by the number of tokens on **all** ranks. `dist.all_reduce` can add up
# the counts. Then remember what DDP does to a sum.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def mean_over_all_tokens(model, tokens, targets):
#     logits = model(tokens)
#     total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0, reduction="sum")
#     count = (targets != 0).sum()
#     dist.all_reduce(count)
#     return total * dist.get_world_size() / count
# ```
#
# The count needs no gradient, so a plain `all_reduce` is right for it. The world size undoes DDP's division.
#
# </details>
#
# ### Exercise 2: a gather with a backward
#
# This is the gather from above, as a `Function`. Its backward gets this rank's gradient for **all** the rows,
# and must return the gradient for its own rows. Mend it, so that the contrastive loss trains as on one device.


# %% tags=["exercise"]
class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, part)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


ddpviz.check("gather-with-backward", Gather)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# This rank's rows went into every rank's loss. A tensor that is used in several places gets the sum of their
# gradients.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# class Gather(torch.autograd.Function):
#     @staticmethod
#     def forward(ctx, part):
#         parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
#         dist.all_gather(parts, part)
#         return torch.cat(parts)
#
#     @staticmethod
#     def backward(ctx, gradient):
#         gradient = gradient.contiguous().clone()
#         dist.all_reduce(gradient)
#         return gradient.chunk(dist.get_world_size())[dist.get_rank()]
# ```
#
# Multiplying by the world size would do too, but only while every rank computes the very same loss. The sum is
# also right when each rank scores only its own rows, as large programs do to save memory.
#
# </details>
#
# ## Key points
#
# - DDP averages the ranks' gradients, with the same weight for each rank.
# - That is one device's gradient if each rank's loss is a mean over an equal share of independent examples.
# - A sum, or a gather with no backward, shortens the gradient. Unequal counts turn it.
# - Ranks that agree and a loss that matches prove nothing. `ddpviz one-device` compares the gradients.
