# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Start here
#
# A model that trains on one device fails under `DistributedDataParallel` (DDP), because a variable "has been
# modified by an inplace operation" that you never wrote. In this course you cause that error on real DDP
# processes, watch it happen step by step, and measure what each fix does.
#
# You need to have trained a model in PyTorch. You do not need a GPU, or to know anything about DDP.
#
# ## The core hour
#
# If you have one hour, take these three. They need none of the others.
#
# | Lesson | What you will be able to do | Minutes |
# |---|---|---|
# | ★ [1. Two forwards, one backward](01_two_forwards.py) | Cause the error, find the write, fix it | 15 |
# | ★ [2. Version counters](02_version_counters.py) | Say what counts as a write, and write your own DDP | 20 |
# | ★ [6. Choosing a fix](06_choosing_a_fix.py) | Fix a new loop, and say what the fix costs | 20 |
#
# ## The whole course
#
# Each lesson runs by itself. Allow 15 to 25 minutes for one, with its exercises.
#
# ### Part 1: the cause and the fix
#
# | Lesson | Its question |
# |---|---|
# | ★ [1. Two forwards, one backward](01_two_forwards.py) | Who made the in-place operation? |
# | ★ [2. Version counters](02_version_counters.py) | How does autograd know? |
# | [3. What DDP does](03_what_ddp_does.py) | What do the processes send each other, and when? |
# | [4. Why BatchNorm](04_why_batchnorm.py) | Why that layer, and where do the two numbers come from? |
# | [5. PyTorch 2.12 and after](05_newer_pytorch.py) | The error is gone. Is the fault? |
# | ★ [6. Choosing a fix](06_choosing_a_fix.py) | Which fix, and at what cost? |
#
# ### Part 2: five real reports
#
# Each is a small version of a question from the PyTorch forum. Take any that looks like your own model.
#
# | Lesson | Its question |
# |---|---|
# | [7. A ResNet](07_case_resnet.py) | Can an output that is never used break the one that is? |
# | [8. A GAN](08_case_gan.py) | Why did SyncBatchNorm not help? |
# | [9. A 3D network](09_case_triplet3d.py) | What do the numbers say about a loop that you cannot see? |
# | [10. Early exits](10_case_early_exit.py) | Why did three attempts give three errors? |
# | [11. A CycleGAN](11_case_cyclegan.py) | Which of seven models and eight calls is at fault? |
#
# ### Part 3: your own code
#
# | Lesson | Its question |
# |---|---|
# | [12. Look-alikes](12_look_alikes.py) | What else gives the same message? |
# | [13. The errors that come next](13_next_errors.py) | What about "ready only once", and jobs that hang? |
# | [14. Your own script](14_your_own_script.py) | How do I find the line in my own code? |
#
# ### Part 4: going further
#
# | Lesson | Its question |
# |---|---|
# | [15. Puzzles](15_playground.py) | Can you make it raise, hang, or go wrong with no error? |
# | [16. Which batch?](16_which_batch.py) | What does BatchNorm average over under each fix? |
# | [17. When a framework makes the wrapper](17_frameworks.py) | What if you never call DDP yourself? |
# | [18. The same as one GPU?](18_same_as_one_gpu.py) | Nothing raises. Is it the model that one device would train? |
#
# ## How a lesson works
#
# In JupyterLab, run each cell with **Shift+Enter**. On the website the cells have already been run, and the
# questions and pictures work all the same.
#
# 1. **Predict.** A question comes before each result. In JupyterLab its cell is folded to one grey line, as its
#    code holds the answer. Run it like any other, and choose an answer before you go on.
# 2. **Watch.** A picture shows a real run. Step through it with its buttons.
# 3. **Fix.** Edit an exercise's cell and run it. A checker runs your code, and says what is wrong and why.
#    A hint and a solution are folded under it. Checking needs JupyterLab.
#
# Each lesson is a `.py` file that JupyterLab opens as a notebook. When you save, an `.ipynb` file of the same
# name appears beside it, and holds the outputs. The two are kept in step, so you can open either.
#
# To start a lesson afresh, open it and choose **File > Close and Shut Down Notebook**. Then run `!ddpviz reset 1`,
# with the lesson's number, in a new cell on this page. Your old copy stays beside the new one, with `_old1` in
# its name.
#
# ## Check your set-up
#
# This cell starts two real processes and has them add up their numbers. It takes a few seconds.

# %%
import torch
import torch.distributed as dist

import ddpviz


def add_up(rank):
    number = torch.tensor([rank + 1], device=ddpviz.device())
    dist.all_reduce(number)
    return number.item()


check = ddpviz.run(add_up)
print(f"Two processes on {check.devices} worked out 1 + 2 and got {check.results}.")

# %% [markdown]
# If both got 3, you are ready. If the cell failed, run `ddpviz doctor` in a terminal to learn what to fix.
#
# The lessons work on any PyTorch from 2.4. Where releases differ, they show each behaviour and say which is which.
#
# Begin with [1. Two forwards, one backward](01_two_forwards.py).
