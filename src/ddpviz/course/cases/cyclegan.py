import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Adam

from ddpviz.course.cases.common import Batches, Models, examples, moved


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = conv(inputs, outputs, 3, stride)
        same_shape = inputs == outputs and stride == 1
        self.downsample = nn.Identity() if same_shape else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.downsample(x))


class Encoder(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 4, stride=4)
        self.layer1 = Residual(4, 4)
        self.layer2 = Residual(4, 4)
        self.layer3 = Residual(4, 4)
        self.layer4 = Residual(4, 512, stride=2)


class Decoder(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(conv(512, 4, 1), nn.ReLU(), nn.ConvTranspose2d(4, 1, 8, stride=8), nn.Tanh())


class Discriminator(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(conv(1, 4, 5, stride=4), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3))


class Regressor(nn.Sequential):
    """Estimates the mean intensity of the scans from a code."""

    def __init__(self) -> None:
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Conv2d(512, 1, 1))


def mse(scores: Tensor, target: Tensor | float) -> Tensor:
    return (scores - target).square().mean()


def make_batches(steps: int, batch_size: int, shift: float) -> Batches:
    for _ in range(steps):
        ct, mr = torch.randint(5, (2, batch_size))
        yield examples(ct, (1, 16, 16), shift).tanh(), examples(mr + 5, (1, 16, 16), shift).tanh()


def train(batches: Batches, device: torch.device) -> Models:
    encoder = DDP(moved(Encoder(), device), find_unused_parameters=True)
    to_ct = DDP(moved(Decoder(), device), find_unused_parameters=True)
    to_mr = DDP(moved(Decoder(), device), find_unused_parameters=True)
    judge_ct = DDP(moved(Discriminator(), device), find_unused_parameters=True)
    judge_mr = DDP(moved(Discriminator(), device), find_unused_parameters=True)
    regress_ct = DDP(moved(Regressor(), device), find_unused_parameters=True)
    regress_mr = DDP(moved(Regressor(), device), find_unused_parameters=True)
    decoders = nn.ModuleList([to_ct, to_mr])
    e_optimizer = Adam(encoder.parameters(), lr=2e-4)
    g_optimizer = Adam(nn.ModuleList([decoders, regress_ct, regress_mr]).parameters(), lr=2e-4)
    d_optimizer = Adam(nn.ModuleList([judge_ct, judge_mr]).parameters(), lr=2e-4)
    for ct, mr in batches:
        decoders.requires_grad_(False)
        d_optimizer.zero_grad()
        mse(judge_mr(mr), 1).backward()
        fake_mr = to_mr(encoder(ct))
        mse(judge_mr(fake_mr.detach()), 0).backward()
        mse(judge_ct(ct), 1).backward()
        fake_ct = to_ct(encoder(mr))
        mse(judge_ct(fake_ct.detach()), 0).backward()
        d_optimizer.step()

        decoders.requires_grad_(True)
        e_optimizer.zero_grad()
        g_optimizer.zero_grad()
        ct_code = encoder(ct)
        mr_code = encoder(mr)
        fake_mr = to_mr(ct_code)
        fake_ct = to_ct(mr_code)
        cycled_ct = to_ct(encoder(fake_mr))
        cycled_mr = to_mr(encoder(fake_ct))
        same_ct = to_ct(encoder(ct))
        same_mr = to_mr(encoder(mr))
        loss = mse(judge_mr(fake_mr), 1) + mse(judge_ct(fake_ct), 1)
        loss = loss + mse(regress_ct(ct_code), ct.mean()) + mse(regress_mr(mr_code), mr.mean())
        loss = loss + 10 * (F.l1_loss(cycled_ct, ct) + F.l1_loss(cycled_mr, mr))
        loss = loss + 5 * (F.l1_loss(same_ct, ct) + F.l1_loss(same_mr, mr))
        loss.backward()
        g_optimizer.step()
        print(f"loss {loss.item():.3f}")
    return [encoder, to_ct, to_mr, judge_ct, judge_mr, regress_ct, regress_mr]
