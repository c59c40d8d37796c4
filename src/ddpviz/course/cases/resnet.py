import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torchvision.models import resnet50

from ddpviz.course.cases.common import Batches, Models, examples


def make_resnet(device: torch.device) -> nn.Module:
    # All 50 layers, from 64 channels to 2048. The bottlenecks are narrower inside, and the
    # two largest shortcuts, which would hold most of the weights, are grouped.
    with device:
        net = resnet50(num_classes=10, width_per_group=4)
        net.layer3[0].downsample[0] = nn.Conv2d(512, 1024, 1, stride=2, groups=8, bias=False)
        net.layer4[0].downsample[0] = nn.Conv2d(1024, 2048, 1, stride=2, groups=16, bias=False)
    return net


def make_batches(steps: int, batch_size: int, shift: float) -> Batches:
    for _ in range(steps):
        labels = torch.randint(10, (batch_size,))
        yield examples(labels, (3, 16, 40), shift), labels


def train(batches: Batches, device: torch.device) -> Models:
    model = DDP(make_resnet(device), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for images, labels in batches:
        optimizer.zero_grad()
        first = model(images)
        second = model(images)  # noqa: F841
        loss = F.cross_entropy(first, labels)
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
    return [model]
