"""The program that wrote the files beside it. It draws nothing, so every PyTorch gives the same numbers."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
net[0].weight.data = torch.tensor([[1.0, -2.0], [0.5, 3.0]])
model = nn.parallel.DistributedDataParallel(net, broadcast_buffers="--fixed" not in sys.argv)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    left, right = (torch.arange(16.0) ** 2 % (7 + step + dist.get_rank())).reshape(2, 4, 2)
    first = model(left)
    second = model(right)
    loss = (first - second).square().mean()
    if "--halved" in sys.argv:
        loss = loss / 2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
