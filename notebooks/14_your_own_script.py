# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 14. Your own script
#
# So far, each lesson's title told you what to look for. Real scripts come with no title. In this lesson you
# judge some by reading them, and then check with the tools that you can take to your own code. You also take
# a program that needs GPUs from its error to a proved fix, without a GPU.
#
# <div class="admonition tip" style="border-left: 4px solid #3b82d6; padding: 0.1em 1em">
# <p class="title"><b>Objectives</b> · 18 minutes of reading, 10 of exercises</p>
# <ul>
# <li>Diagnose a training script by reading it, and with <code>ddpviz explain</code>.</li>
# <li>Choose a fix with <code>ddpviz compare</code>, and prove that your edit kept the gradients.</li>
# <li>Record a real job on a cluster with <code>ddpviz.watch</code>.</li>
# </ul>
# </div>
#
# The scripts are in the folder `mysteries`. A double-click would open one as a notebook. To see it as text,
# right-click it and choose **Open With → Editor**. We print them here.

# %%
import subprocess
import sys
import tempfile
from pathlib import Path

from IPython.display import Markdown

import ddpviz


def read(name):
    return Path("mysteries", name).read_text(encoding="utf-8")


def show(name):
    lines = [f"{number:2}  {line}" for number, line in enumerate(read(name).splitlines(), 1)]
    return Markdown("\n".join(["```python", *lines, "```"]))


# %% [markdown]
# ## A complete script
#
# In the other lessons, `ddpviz.run` started the ranks and connected them. In real work, `torchrun` starts
# them, and the script connects them. Here is a whole, healthy script, with nothing from ddpviz in it.

# %%
show("torchrun_script.py")

# %% [markdown]
# To check a script, write `ddpviz explain` in place of `torchrun`. The script needs no change.

# %%
# !ddpviz explain mysteries/torchrun_script.py

# %% [markdown]
# Ask four questions of any training loop. For this one, the answers are no, no, yes and yes.
#
# 1. Is the wrapper called again between a forward and its backward?
# 2. Does anything else write to a saved tensor in that gap: an optimizer, `+=`, `.data`?
# 3. Does each backward follow a forward through the wrapper, and reach every parameter?
# 4. Does every rank make the same calls to the wrapper?
#
# Now ask them of three scripts. Each may fail, be wrong without failing, or be healthy. To keep them short,
# they use only the CPU.
#
# ## Mystery 1: a forecaster
#
# It predicts three days ahead, by feeding each prediction back in.

# %%
show("forecast.py")

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "On two ranks and PyTorch 2.11, what is your verdict on `forecast.py`?",
    {
        "It is healthy: there is no BatchNorm": "Any buffer will do, if an operation saves it.",
        "It fails, because of `inplace=True`": "Nothing saved the tensor that this ReLU overwrites.",
        "It fails, because of `loss +=`": "An addition saves nothing, so the old total is not needed.",
        "It fails, because of `spread`": "It is a buffer, and the multiplication saves it. The one call of "
        "`model` is in a loop, so a broadcast comes before backward.",
    },
    answer="It fails, because of `spread`",
)

# %%
forecast = ddpviz.explain("mysteries/forecast.py", buffer_sync="bump")  # DDP as it was up to PyTorch 2.11
forecast

# %% [markdown]
# The buffer is a constant, so the broadcast wrote the same numbers over it. From PyTorch 2.12 this script
# runs, and is right. ddpviz still leaves a note, for the day that someone runs it on an older release.

# %%
newer = ddpviz.explain("mysteries/forecast.py", buffer_sync="preserve")
newer.outcome, newer.findings

# %% [markdown]
# Every finding has one of three severities: `error` if the run failed, `wrong` if it ran with wrong
# gradients, and `note` if it is right here and could fail elsewhere.
#
# ## Mystery 2: a classifier
#
# It adds up the gradients of two batches for each step, and keeps a moving average of its weights.

# %%
show("classify.py")

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "On two ranks and PyTorch 2.11, what is your verdict on `classify.py`?",
    {
        "It fails: BatchNorm, and two forwards in a step": "Each forward has its backward before the next "
        "forward starts, so no broadcast falls in a gap.",
        "It is healthy": "Every write comes when no backward is pending, the last batch of each step is "
        "averaged, and rank 0 validates a plain copy.",
        "It is silently wrong, because of `.data`": "That write is hidden from autograd, but it goes to the "
        "averaged copy, which no backward needs.",
        "It hangs, as only rank 0 validates": "It would with `model`. But `average` is not wrapped.",
    },
    answer="It is healthy",
)

# %%
classify = ddpviz.explain("mysteries/classify.py", buffer_sync="bump")
classify.outcome, classify.findings, classify.limits

# %% [markdown]
# It has every suspicious ingredient, and none of them in the wrong place. The second empty list matters too.
# `limits` names whatever ddpviz could not see into, such as `torch.compile`. "No findings" covers only the
# steps that ran, and only what could be seen.
#
# ## Mystery 3: an autoencoder
#
# Its loss needs the code as well as the reconstruction.

# %%
show("compress.py")

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "On two ranks and PyTorch 2.11, what is your verdict on `compress.py`?",
    {
        "It is healthy": "It runs. But follow the gradients: who averages them?",
        "It fails: two calls before one backward": "Only a call of the wrapper broadcasts the buffers.",
        "It is silently wrong": "The wrapper is never called, so DDP prepares no averaging. "
        "Each rank trains a model of its own.",
        "It fails, with unused parameters": "Every parameter gets a gradient.",
    },
    answer="It is silently wrong",
)

# %%
compress = ddpviz.explain("mysteries/compress.py", buffer_sync="bump")
compress

# %% [markdown]
# It is an easy mistake. `model.encode(x)` raises an `AttributeError` once the model is wrapped, and adding
# `.module` makes that go away.
#
# ## From an error to a proved fix
#
# Many real programs look like this one. It needs CUDA and NCCL, and starts its own ranks with `mp.spawn`. On
# a cluster with PyTorch 2.11, it fails with the in-place error.

# %%
show("gpu_pairs.py")

# %% [markdown]
# ### Step 1: find the write
#
# With `--emulate-gpus`, the program sees two GPUs, and really runs on the CPU. So you can work on a laptop,
# with no queue. This is an **emulation**: it shows faults in the loop, and says nothing about CUDA's own
# kernels, memory or speed. In a terminal, you would type:
#
# ```text
# ddpviz explain --emulate-gpus --buffer-sync bump gpu_pairs.py
# ```

# %%
program = "mysteries/gpu_pairs.py"
explained = ddpviz.explain(program, emulate_gpus=True, buffer_sync="bump")
explained

# %% [markdown]
# ### Step 2: compare the fixes, and save the right gradients
#
# `compare` tries fixes on the running program, for a few steps, and measures each. The program's checkpoints
# and logs stay as they were. `--save` also stores how the program would train if nothing were overwritten. Do
# this **before** you edit.
#
# ```text
# ddpviz compare --emulate-gpus --buffer-sync bump --save before.pt gpu_pairs.py
# ```

# %%
folder = tempfile.TemporaryDirectory()
before = Path(folder.name, "before.pt")
fixes = ["sync-off", "no-sync", "sync-batchnorm"]  # each one starts the program again, so we try only three
table = ddpviz.compare(program, emulate_gpus=True, buffer_sync="bump", fixes=fixes, save=before)
table

# %% [markdown]
# Two fixes are exact, and the table recommends the one with the smaller edit. SyncBatchNorm runs too, but
# changes training. [Lesson 6](06_choosing_a_fix.py) says when to prefer each.
#
# ### Step 3: edit, and prove it
#
# `--against` runs the edited program, and compares its gradients, its updates and its buffers with the saved
# ones.
#
# ```text
# ddpviz compare --emulate-gpus --buffer-sync bump --against before.pt gpu_pairs.py
# ```
#
# `try_edit` does that on a copy of the program, with one piece of text replaced. Our first edit comes from a
# forum.


# %%
def try_edit(old, new):
    copy = Path(folder.name, "gpu_pairs.py")
    copy.write_text(read("gpu_pairs.py").replace(old, new), encoding="utf-8")
    return ddpviz.compare(copy, emulate_gpus=True, buffer_sync="bump", against=before)


# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "We change both calls of `model(...)` to `model.module(...)`. The error goes. What is the verdict?",
    {
        "Exact": "Each rank's own gradient is right. But the ranks should step with the average.",
        "It changes training": "That verdict is for ranks that agree on another gradient. These do not agree.",
        "Wrong": "No call goes through the wrapper, so nothing averages the gradients, and the ranks diverge.",
    },
    answer="Wrong",
)

# %%
first_edit = try_edit("model(batch", "model.module(batch")
first_edit

# %% [markdown]
# The absence of an error proved nothing. Now make the recommended edit, and turn the buffer broadcast off.

# %%
second_edit = try_edit("device_ids=[gpu]", "device_ids=[gpu], broadcast_buffers=False")
second_edit

# %% [markdown]
# That is a proved fix: on the steps that ran, the edited program has the gradients that the original asked
# for. The command's exit status is 0 only for this verdict, so it can serve as a test.
#
# ### With your own program
#
# Put ddpviz's options first, and your program's own arguments last.
#
# | You start it with | Check it with |
# |---|---|
# | `torchrun train.py --batch-size 8` | `ddpviz explain train.py --batch-size 8` |
# | `python train.py`, which calls `mp.spawn` | `ddpviz explain -- python train.py` |
# | a shell script, or any other command | `ddpviz explain -- sh train.sh` |
# | `srun python train.py` | `ddpviz explain --slurm train.py` |
#
# Add `--max-steps 3` to stop a long training early, and `--html report.html` to save the pictures as one file
# for a colleague.
#
# ## When it must run on the cluster
#
# Some jobs are too large for a laptop. There, put `with ddpviz.watch():` around the training, in the code
# that each rank runs.

# %%
show("spawn.py")

# %% jupyter={"source_hidden": true} tags=["remove-input"]
ddpviz.question(
    "This job has a fault too. What would you see without `watch`?",
    {
        "Nothing unusual": "A write through `.data` does not bump the version. Backward uses the clipped "
        "weights for a forward that was made with the unclipped ones.",
        "The in-place error": "The weights are overwritten between a forward and its backward. "
        "But autograd notices only if their version goes up.",
        "A hang": "Both ranks make the same calls.",
    },
    answer="Nothing unusual",
)

# %%
with tempfile.TemporaryDirectory() as traces:
    job = subprocess.run([sys.executable, "mysteries/spawn.py", traces], capture_output=True, text=True)
    watched = ddpviz.load(traces)
watched

# %% [markdown]
# We started it with plain `python`. Each rank printed its own findings on leaving the block, and they are in
# `job.stderr`. With `save_to`, each rank also keeps a trace on disk, and `ddpviz.load` joins them.
#
# ddpviz needs PyTorch 2.4 or later. On an older release, `ddpviz snippet` prints a function that needs
# nothing installed. Paste it into the script, and put `with name_the_buffer(model):` around the loop. When
# backward raises, it prints the buffer and the call that overwrote it. It knows only this one cause. If it
# prints nothing, think of the [look-alikes](12_look_alikes.py).
#
# ## Exercises
#
# ### Exercise 1: the last mystery
#
# This one learns from labelled and unlabelled data, and corrects its predictions by how often it has lately
# predicted each class. Judge it for two ranks and **PyTorch 2.12 or later**. Read it before you run anything.

# %%
show("semi_supervised.py")

# %% tags=["exercise"]
verdict = ...  # "healthy", "fails" or "silently wrong"
line = ...  # the number of the line at which the damage is done, or None

ddpviz.check("diagnose-a-script", "mysteries/semi_supervised.py", verdict, line)

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Start with the first of the four questions. Is `frequency` the same on both ranks after a forward? Does the
# backward of a division need the divisor?
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# verdict = "silently wrong"
# line = 30
# ```
#
# The first forward divides by this rank's own `frequency`, and saves it. The second call's broadcast replaces
# it with rank 0's, so rank 1's backward divides by other numbers than its forward did. Up to PyTorch 2.11
# that raised. To watch it, run `ddpviz.explain("mysteries/semi_supervised.py", buffer_sync="preserve")`.
#
# </details>
#
# ### Exercise 2: fix the autoencoder
#
# Here is `compress.py` again. Edit it so that the ranks train one model, with the same loss. The checker runs
# your version on two ranks, and compares the weights that it ends with.

# %% tags=["exercise"]
script = """
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2), nn.Tanh())
        self.decode = nn.Linear(2, 6)

    def forward(self, x):
        return self.decode(self.encode(x))


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DDP(Autoencoder())
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for x in torch.randn(5, 32, 6):
    code = model.module.encode(x)
    rebuilt = model.module.decode(code)
    loss = (rebuilt - x).square().mean() + 0.1 * code.abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
"""

ddpviz.check("repair-a-script", script, original=read("compress.py"))

# %% [markdown]
# <details>
# <summary>Hint</summary>
#
# Look at what `Autoencoder.forward` returns, and at what the loss needs. One call of the wrapper can give you
# both.
#
# </details>
#
# <details>
# <summary>Solution</summary>
#
# ```python
# script = """
# import torch
# import torch.distributed as dist
# from torch import nn
# from torch.nn.parallel import DistributedDataParallel as DDP
#
#
# class Autoencoder(nn.Module):
#     def __init__(self):
#         super().__init__()
#         self.encode = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2), nn.Tanh())
#         self.decode = nn.Linear(2, 6)
#
#     def forward(self, x):
#         code = self.encode(x)
#         return code, self.decode(code)
#
#
# dist.init_process_group("gloo")
# torch.manual_seed(dist.get_rank())
# model = DDP(Autoencoder())
# optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
#
# for x in torch.randn(5, 32, 6):
#     code, rebuilt = model(x)
#     loss = (rebuilt - x).square().mean() + 0.1 * code.abs().mean()
#     optimizer.zero_grad()
#     loss.backward()
#     optimizer.step()
# dist.destroy_process_group()
# """
# ```
#
# One forward returns everything that the loss needs. The same design avoids most faults in this course.
#
# </details>
#
# ## Key points
#
# - Look at the gap between each forward and its backward, and ask what writes there.
# - A script that runs may be wrong, and a script with suspicious lines may be healthy.
# - `ddpviz explain` diagnoses an unchanged program. With `--emulate-gpus` it needs no GPU.
# - Run `ddpviz compare --save` before you edit, and `--against` afterwards. The absence of an error proves
#   little.
#
# Take the four questions to your own training loop. If a framework makes your wrapper, read
# [17. When a framework makes the wrapper](17_frameworks.py).
