import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpviz.course.cases.common import Batches, Models, examples


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(inputs, 4, 3, stride, padding=1, bias=False),
        nn.BatchNorm3d(4),
        nn.LeakyReLU(),
        nn.Conv3d(4, outputs, 1, bias=False),
        nn.BatchNorm3d(outputs),
        nn.LeakyReLU(),
    )


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            block(1, 4, 2), block(4, 8, 2), block(8, 8, 2), block(8, 16, 1), block(16, 1024, 1)
        )
        self.head = nn.Sequential(nn.Linear(1024, 16), nn.LeakyReLU(), nn.Dropout(0.2), nn.Linear(16, 8))

    def forward(self, volumes: Tensor) -> Tensor:
        features = self.blocks(volumes).mean(dim=(2, 3, 4))
        return F.normalize(self.head(features))


def make_embedder(device: torch.device) -> nn.Module:
    with device:
        return Embedder()


def make_batches(steps: int, batch_size: int, shift: float) -> Batches:
    for _ in range(steps):
        same = torch.randint(10, (batch_size,))
        yield tuple(examples(labels, (1, 12, 12, 12), shift) for labels in (same, same, (same + 1) % 10))


def train(batches: Batches, device: torch.device) -> Models:
    model = DDP(make_embedder(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for anchors, positives, negatives in batches:
        optimizer.zero_grad()
        anchor = model(anchors)
        positive = model(positives)
        negative = model(negatives)
        loss = F.triplet_margin_loss(anchor, positive, negative)
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
    return [model]
