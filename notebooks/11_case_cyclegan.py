# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 11. Case study: seven wrappers
#
# > **My CycleGAN fails under DDP. Why does it work as soon as I skip the wrappers?**
#
# The last report is the nearest to what you will meet at work: a long loop, seven models, and two tracebacks
# to make sense of.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 12 minutes of reading, 10 of exercises</p>
# <ul>
# <li>Say what anomaly mode's traceback shows, and what it leaves out.</li>
# <li>Decide which of several wrappers need a fix.</li>
# <li>Check a loop that runs for a fault that raises nothing.</li>
# </ul>
# </div>
#
# ## Their code
#
# The job translates between CT and MR scans. It learns from a **cycle**: a scan that is translated there and
# back should come out unchanged.
#
# ```text
# real_ct ─ encoder ─ to_mr ─▶ fake_mr ─ encoder ─ to_ct ─▶ cycled_ct ≈ real_ct
#                                 └─ judge_mr: is it a real MR scan?
#
# real_mr ─ encoder ─ to_ct ─▶ fake_ct ─ encoder ─ to_mr ─▶ cycled_mr ≈ real_mr
#                                 └─ judge_ct: is it a real CT scan?
# ```
#
# The two generators share one ResNet **encoder**, and each has its own **decoder**. Two **discriminators**
# judge the results. Two small **regressors** read a number off the encoder's output. Our seven networks are
# much smaller than the poster's, and our scans are random.

# %%
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Adam

import ddpviz


def conv(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.body = nn.Sequential(conv(inputs, 8, 3, stride), nn.ReLU(), conv(8, outputs, 3))
        self.downsample = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.downsample(x))


class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 7, stride=2, padding=3)
        self.layer1 = ResidualBlock(8, 8)
        self.layer2 = ResidualBlock(8, 8)
        self.layer3 = ResidualBlock(8, 16, stride=2)
        self.layer4 = ResidualBlock(16, 512, stride=2)


class Decoder(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.ConvTranspose2d(512, 8, 2, stride=2, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Upsample(scale_factor=4),
            nn.Conv2d(8, 1, 7, padding=3),
            nn.Tanh(),
        )


class PatchDiscriminator(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 8, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            conv(8, 16, 3, stride=2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 1, 3),  # one score for each patch
        )


class Regressor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))


# %% [markdown]
# Here is the loop. You need not follow every loss. Watch the calls of `encoder`.


# %%
def squared_error(scores, target):
    return (scores - target).square().mean()


def train(encoder, to_ct, to_mr, judge_ct, judge_mr, regress_ct, regress_mr):
    decoders = nn.ModuleList([to_ct, to_mr])
    e_optimizer = Adam(encoder.parameters(), lr=2e-4)
    g_optimizer = Adam(nn.ModuleList([decoders, regress_ct, regress_mr]).parameters(), lr=2e-4)
    d_optimizer = Adam(nn.ModuleList([judge_ct, judge_mr]).parameters(), lr=2e-4)
    for _ in range(2):
        real_ct, real_mr = torch.rand(2, 2, 1, 16, 16, device=ddpviz.device()) * 2 - 1

        # The discriminators learn to tell real scans from translated ones.
        decoders.requires_grad_(False)
        d_optimizer.zero_grad()
        squared_error(judge_mr(real_mr), 1).backward()
        squared_error(judge_mr(to_mr(encoder(real_ct)).detach()), 0).backward()
        squared_error(judge_ct(real_ct), 1).backward()
        squared_error(judge_ct(to_ct(encoder(real_mr)).detach()), 0).backward()
        d_optimizer.step()

        # The generators translate, translate back, and leave a scan of their own kind alone.
        decoders.requires_grad_(True)
        e_optimizer.zero_grad()
        g_optimizer.zero_grad()
        ct_code = encoder(real_ct)
        mr_code = encoder(real_mr)
        fake_mr = to_mr(ct_code)
        fake_ct = to_ct(mr_code)
        cycled_ct = to_ct(encoder(fake_mr))
        cycled_mr = to_mr(encoder(fake_ct))
        same_ct = to_ct(encoder(real_ct))
        same_mr = to_mr(encoder(real_mr))

        gan_loss = squared_error(judge_mr(fake_mr), 1) + squared_error(judge_ct(fake_ct), 1)
        cycle_loss = F.l1_loss(cycled_ct, real_ct) + F.l1_loss(cycled_mr, real_mr)
        identity_loss = F.l1_loss(same_ct, real_ct) + F.l1_loss(same_mr, real_mr)
        ct_loss = squared_error(regress_ct(ct_code), real_ct.mean())
        mr_loss = squared_error(regress_mr(mr_code), real_mr.mean())
        loss = gan_loss + 10 * cycle_loss + 5 * identity_loss + ct_loss + mr_loss
        loss.backward()
        g_optimizer.step()


# %% [markdown]
# The poster starts the job with SLURM, and wraps the networks only if there is a process group.


# %%
def wrap(net, **options):
    # A move to a GPU replaces each buffer by a copy. We copy on a CPU too, to get the poster's numbers.
    for layer in net.modules():
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.clone())
    net = net.to(ddpviz.device())
    return DDP(net, find_unused_parameters=True, **options) if dist.is_initialized() else net


def main(rank):
    torch.manual_seed(rank)
    train(
        encoder=wrap(Encoder()),
        to_ct=wrap(Decoder()),
        to_mr=wrap(Decoder()),
        judge_ct=wrap(PatchDiscriminator()),
        judge_mr=wrap(PatchDiscriminator()),
        regress_ct=wrap(Regressor()),
        regress_mr=wrap(Regressor()),
    )


main(0)  # this notebook has no process group, so nothing is wrapped
print("Without DDP, it runs.")

failed = ddpviz.run(main, buffer_sync="bump")  # DDP as it was up to PyTorch 2.11
print("With DDP:", failed.error)

# %% [markdown]
# That is the poster's message: a tensor of size 512, at version 9, with 8 expected.
#
# ## What they tried
#
# They turned on anomaly mode, as the message recommends. It prints a second traceback, which leads into the
# forward pass. It is long, so we keep only the two lines that lead into the encoder.


# %%
def with_anomaly_mode(rank):
    with torch.autograd.set_detect_anomaly(True):
        main(rank)


anomaly = ddpviz.run(with_anomaly_mode, world_size=1, buffer_sync="bump")
blamed = [line for line in anomaly.outputs[0].splitlines() if "encoder(" in line or "self.body" in line]
print(*blamed, sep="\n")

# %% [markdown]
# As in the report, it leads to the encoder's seventh call, and there to a residual block.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "Anomaly mode names the line `same_ct = ...`. Where is the write that took the buffer from 8 to 9?",
    {
        "In the line before, `cycled_mr = ...`": "A write before the save does no harm to that save.",
        "In that line": "That line saved the buffer, at version 8. Anomaly mode remembers where each "
        "operation was made, and knows nothing about writes.",
        "In the line after, `same_mr = ...`": "That is the encoder's eighth call, and its broadcast overwrites "
        "what the seventh saved. It appears in neither traceback.",
        "In `loss.backward()`": "The ordinary traceback points there, since that is where the check is made.",
    },
    answer="In the line after, `same_mr = ...`",
)

# %%
failed.picture("graph")

# %% [markdown]
# Three lines are involved, and PyTorch can show you two of them.
#
# | Line | Its part | Shown by |
# |---|---|---|
# | `same_ct = to_ct(encoder(real_ct))` | saved the buffer | anomaly mode |
# | `same_mr = to_mr(encoder(real_mr))` | **overwrote it** | neither |
# | `loss.backward()` | noticed | the ordinary traceback |
#
# To find the write, start at the line that anomaly mode names, and look **down** for the next call of the
# same wrapper.
#
# **Why these numbers?** The buffer belongs to the BatchNorm in `layer4.downsample`. It is a copy, so it
# starts at 0, and wrapping makes it 1. Two calls for the discriminators bring it to 3. They are harmless,
# because their results are detached. Six more calls follow. The seventh saves version **8**, and the eighth
# makes it **9**.
#
# Deleting the eighth call would not help. Each of the last five calls overwrites what the one before it
# saved.
#
# ## Exercise 1: fix their job
#
# The cycle feeds the encoder its own translation, so this loss cannot be split into one term for each
# forward. Turn the buffer broadcast off instead, by passing `broadcast_buffers=False` to `wrap`. From PyTorch
# 2.13 that gives a `FutureWarning`, and the new name is `forward_sync_buffers=False`.
#
# On a cluster, each attempt means another wait in the queue, and PyTorch's error points to one network at a
# time. So **fix every wrapper that needs it in one attempt**. Work them out from the loop, then compare with
# the findings under the picture. The checker trains on two CPU ranks, and compares the gradients with the
# original's.


# %% tags=["exercise"]
def fixed_main(rank):
    torch.manual_seed(rank)
    train(
        encoder=wrap(Encoder()),
        to_ct=wrap(Decoder()),
        to_mr=wrap(Decoder()),
        judge_ct=wrap(PatchDiscriminator()),
        judge_mr=wrap(PatchDiscriminator()),
        regress_ct=wrap(Regressor()),
        regress_mr=wrap(Regressor()),
    )


ddpviz.check("fix-the-loop", fixed_main, original=main)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# The encoder is only where backward stopped. Ask two things of each network. Does it have buffers? Is it
# called again between one of its forwards and that forward's backward?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def fixed_main(rank):
#     torch.manual_seed(rank)
#     train(
#         encoder=wrap(Encoder(), broadcast_buffers=False),
#         to_ct=wrap(Decoder(), broadcast_buffers=False),
#         to_mr=wrap(Decoder(), broadcast_buffers=False),
#         judge_ct=wrap(PatchDiscriminator()),
#         judge_mr=wrap(PatchDiscriminator()),
#         regress_ct=wrap(Regressor()),
#         regress_mr=wrap(Regressor()),
#     )
# ```
#
# | Wrappers | Buffers | Calls that one backward passes through | Needs a fix |
# |---|---|---|---|
# | `encoder` | yes | 6 | **yes** |
# | `to_ct`, `to_mr` | yes | 3 each | **yes** |
# | `judge_ct`, `judge_mr` | yes | 1 each | no |
# | `regress_ct`, `regress_mr` | no | 1 each | no |
#
# </details>
#
# ## It runs. Is it right?
#
# The loop has a second fault, with or without DDP, and no error will ever point at it. Read `train` once
# more.

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "One kind of network never learns. Which?",
    {
        "The decoders": "They are frozen only while the discriminators train.",
        "The encoder": "It gets gradients, and they are cleared in every step. But nothing calls "
        "`e_optimizer.step()`.",
        "The discriminators": "The generators' backward leaves gradients in them too, but those are cleared "
        "before their own turn.",
        "The regressors": "Their losses are in the sum, and `g_optimizer` holds their parameters.",
    },
    answer="The encoder",
)

# %%
nets = [Encoder(), Decoder(), Decoder(), PatchDiscriminator(), PatchDiscriminator(), Regressor(), Regressor()]
before = [next(net.parameters()).clone() for net in nets]
train(*nets)  # on the CPU, with no DDP
moved = [(next(net.parameters()) - old).norm().item() for net, old in zip(nets, before, strict=True)]
for net, distance in zip(nets, moved, strict=True):
    print(f"{type(net).__name__:20} its first weight moved by {distance:.4f}")

# %% [markdown]
# The poster's loop has the same gap. The other six networks go on learning around a fixed encoder, so nothing
# looks broken.
#
# ## Exercise 2: catch that fault anywhere
#
# Turn that check into a function for any loop. `models` is a dict of wrapped models by name, and
# `train_step()` trains for one step. Return the names of the models that the step did not train. This first
# attempt looks at one weight of each, which is not enough for a model that is partly frozen.


# %% tags=["exercise"]
def never_trained(models, train_step):
    before = {name: next(model.parameters()).clone() for name, model in models.items()}
    train_step()
    return [name for name, model in models.items() if torch.equal(next(model.parameters()), before[name])]


ddpviz.check("find-the-untrained", never_trained)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# `torch.nn.utils.parameters_to_vector` returns a copy of all of a model's parameters as one tensor. Why would
# `state_dict()` mislead you?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# def never_trained(models, train_step):
#     def weights(model):
#         return torch.nn.utils.parameters_to_vector(model.parameters())
#
#     before = {name: weights(model) for name, model in models.items()}
#     train_step()
#     return [name for name, model in models.items() if torch.equal(weights(model), before[name])]
# ```
#
# A `state_dict()` shares memory with the model, so it changes along with it. A copy of one includes the
# running statistics, which move in every forward, trained or not.
#
# </details>
#
# ## Exercise 3: a leaner loop
#
# Here is a different step, with five of the wrappers. As before, all but the regressor contain BatchNorm.
# Name the wrappers whose broadcast must be turned off, and no others. The checker runs the step on two ranks,
# with tiny stand-ins for the networks.


# %%
def lean_step(encoder, to_ct, to_mr, judge_mr, regress_ct, ct, mr):
    fake_mr = to_mr(encoder(ct)).detach()
    d_loss = squared_error(judge_mr(mr), 1) + squared_error(judge_mr(fake_mr), 0)
    d_loss.backward()

    ct_code = encoder(ct)
    fake_mr = to_mr(ct_code)
    fake_code = encoder(fake_mr)
    loss = squared_error(judge_mr(fake_mr), 1) + squared_error(to_ct(fake_code), ct)
    loss += squared_error(regress_ct(ct_code), ct.mean()) + squared_error(regress_ct(fake_code), ct.mean())
    loss.backward()


# %% tags=["exercise"]
broadcast_off_in = ["encoder", "to_ct", "to_mr", "judge_mr", "regress_ct"]

ddpviz.check("choose-the-wrappers", broadcast_off_in, lean_step)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Take one backward at a time. For each forward that it passes through, ask whether the same wrapper is called
# again before that backward, and whether the model has buffers.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# broadcast_off_in = ["encoder", "judge_mr"]
# ```
#
# The discriminator's two losses now share a backward. `to_mr` is called twice, but its first result is
# detached. `regress_ct` is called twice, but has no buffers. `to_ct` is called once.
#
# </details>
#
# ## The reply that we would post
#
# > **The cause.** Each DDP wrapper overwrites its network's BatchNorm buffers before every forward. You call
# > the encoder six times, and each decoder three times, before one backward. So each call overwrites what the
# > earlier ones saved. Without the wrappers nothing makes that write. The line that anomaly mode shows is the
# > one that saved the buffer. The write is in the next line.
# >
# > **The lines to change.** Turn the buffer broadcast off in those three wrappers. Also, you never step the
# > encoder's optimizer:
# >
# > ```diff
# > -encoder=wrap(Encoder()),
# > -to_ct=wrap(Decoder()),
# > -to_mr=wrap(Decoder()),
# > +encoder=wrap(Encoder(), broadcast_buffers=False),
# > +to_ct=wrap(Decoder(), broadcast_buffers=False),
# > +to_mr=wrap(Decoder(), broadcast_buffers=False),
# > ```
# >
# > ```diff
# >  loss.backward()
# > +e_optimizer.step()
# >  g_optimizer.step()
# > ```
# >
# > **What it costs.** The flag leaves the gradients as they were. Those three networks now keep running
# > statistics of each rank's own data, so the ranks can give different results in eval mode. The new `step()`
# > does change training, because the encoder starts to learn.
#
# ## Key points
#
# - Anomaly mode names the line that saved the tensor. The write is further down, at the next call of that
#   wrapper.
# - Judge each wrapper by itself. Does it have buffers, and is it called again between a forward and that
#   forward's backward?
# - A loop that runs may still not be training. Check that every model's weights move.
#
# That was the last of the five reports, and all had one cause. Next: [12. Look-alikes](12_look_alikes.py),
# where the message is the same and the cause is not.
