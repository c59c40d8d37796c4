import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpviz.course.cases.common import Batches, Models, examples, moved


class Discriminator(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(1, 16, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 16, 2, stride=2, bias=False),
            nn.BatchNorm2d(16),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 256, 2, stride=2, bias=False),
            nn.BatchNorm2d(256),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(256 * 3 * 3, 1),
            nn.Sigmoid(),
        )


class Generator(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.ConvTranspose2d(16, 16, 7, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.ConvTranspose2d(8, 1, 4, stride=2, padding=1),
            nn.Tanh(),
        )


def bce(scores: Tensor, target: float) -> Tensor:
    return F.binary_cross_entropy(scores, torch.full_like(scores, target))


def make_batches(steps: int, batch_size: int, shift: float) -> Batches:
    for _ in range(steps):
        images = examples(torch.randint(10, (batch_size,)), (1, 28, 28), shift).tanh()
        yield images, torch.randn(batch_size, 16, 1, 1)


def train(batches: Batches, device: torch.device) -> Models:
    generator = DDP(moved(Generator(), device))
    discriminator = DDP(moved(Discriminator(), device))
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4)
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-4)
    for real, noise in batches:
        fake = generator(noise)

        d_optimizer.zero_grad()
        on_real = discriminator(real)
        on_fake = discriminator(fake.detach())
        d_loss = bce(on_real, 1) + bce(on_fake, 0)
        d_loss.backward()
        d_optimizer.step()

        g_optimizer.zero_grad()
        fooled = discriminator(fake)
        g_loss = bce(fooled, 1)
        g_loss.backward()
        g_optimizer.step()

        losses = torch.stack([d_loss, g_loss]).detach()
        dist.all_reduce(losses)
        losses /= dist.get_world_size()
        print(f"discriminator {losses[0]:.3f}, generator {losses[1]:.3f}")
    return [generator, discriminator]
