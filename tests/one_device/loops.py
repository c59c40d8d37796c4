"""One training loop with a place for each fault, and what the tests put in those places."""

import queue
import random
import threading
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn import functional as with_backward
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def rows(**options):
    generator = seeded()
    data = [
        *zip(torch.randn(32, 6, generator=generator), torch.randn(32, 6, generator=generator), strict=True)
    ]
    return DataLoader(data, 4, sampler=DistributedSampler(data), **options)


def sentences(side="right"):
    def pad(rows):
        longest = max(map(len, rows))
        tokens = torch.stack(
            [F.pad(row, (0, longest - len(row))[:: 1 if side == "right" else -1]) for row in rows]
        )
        return tokens[:, :-1], tokens[:, 1:]

    generator = seeded()
    lengths = torch.randint(3, 16, (32,), generator=generator).tolist()
    data = [torch.randint(1, 20, (length,), generator=generator) for length in lengths]
    return DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=pad)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 6))


def language_model(*middle):
    return nn.Sequential(nn.Embedding(20, 8), *middle, nn.Linear(8, 20))


def mean(model, x, y):
    return F.mse_loss(model(x), y)


def train(rank, net=mlp, loss=mean, batches=rows, wrap=DDP, after_backward=None, accumulates=lambda: 1):
    torch.manual_seed(100 + rank)  # so the ranks begin with other weights, and draw other numbers
    random.seed(rank)
    np.random.seed(rank)
    model = wrap(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * dist.get_world_size())
    for number, batch in enumerate(batches(), 1):
        is_last = number % accumulates() == 0
        with nullcontext() if is_last else model.no_sync():
            (loss(model, *batch) / accumulates()).backward()
        if is_last:
            if after_backward:
                after_backward(model)
            optimizer.step()
            optimizer.zero_grad()


# Losses.


def summed(model, x, y):
    return F.mse_loss(model(x), y, reduction="sum")


def summed_and_scaled(model, x, y):
    return summed(model, x, y) * dist.get_world_size()


def divided_by_world(model, x, y):
    return mean(model, x, y) / dist.get_world_size()


def token_mean(model, tokens, targets):
    return F.cross_entropy(model(tokens).transpose(1, 2), targets, ignore_index=0)


def global_token_mean(model, tokens, targets):
    total = F.cross_entropy(model(tokens).transpose(1, 2), targets, ignore_index=0, reduction="sum")
    count = (targets != 0).sum()
    dist.all_reduce(count)
    return total * dist.get_world_size() / count


def contrastive(gather):
    def loss(model, x, y):
        left, right = gather(model(torch.cat([x, y]))[: len(x)]), gather(y)
        return F.cross_entropy(left @ right.T, torch.arange(len(left)))

    return loss


def with_own_slot(part):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous())
    parts[dist.get_rank()] = part
    return torch.cat(parts)


def gathered(part):
    return torch.cat(with_backward.all_gather(part))


class SumsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        return with_own_slot(part)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


def gathered_and_scaled(model, x, y):
    return contrastive(with_own_slot)(model, x, y) * dist.get_world_size()


def in_autocast(loss):
    def cast(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, x, y)

    return cast


def noisy(model, x, y):
    return F.mse_loss(model(x + torch.randn_like(x)), y + torch.tensor(np.random.rand(*y.shape)).float())


def cropped_by_example(loss):
    def crop(row):
        return row.roll(int(torch.randint(6, (1,)))) * random.random()

    return lambda model, x, y: loss(model, torch.stack([crop(row) for row in x]), y)


def standardised_first(model, x, y):
    return mean(model, x - x.mean(0), y)


def adversarial(rank, reduction):
    """Two optimizers, and noise whose size is written in."""
    torch.manual_seed(rank)
    generator, critic = DDP(mlp()), DDP(mlp(nn.Dropout(0.2)))
    for_generator, for_critic = (torch.optim.Adam(model.parameters()) for model in (generator, critic))
    for real, _ in rows():
        fake = generator(torch.randn(4, 6))
        for_critic.zero_grad()
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        reduction(F.softplus(-critic(fake))).backward()
        for_generator.step()


def two_views(loss):
    return lambda model, x, y: loss(model, torch.cat([x, x.flip(1)]), torch.cat([y, y]))


def mixup(model, x, y):
    share, others = np.random.beta(1, 1), torch.randperm(len(x))
    return mean(model, share * x + (1 - share) * x[others], y)


def with_an_unseeded_target(model, x, y):
    return mean(model, x, y + random.SystemRandom().random())


def checkpointed(model, x, y):
    return F.mse_loss(checkpoint(model.module[1:], model.module[0](x), use_reentrant=False), y) + mean(
        model, x, y
    )


# Layers.


class Standardise(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)) / (x.var(0) + 1e-5).sqrt()


class StandardiseOverRanks(nn.Module):
    def forward(self, x):
        everyone = gathered(x)
        return (x - everyone.mean(0)) / (everyone.var(0) + 1e-5).sqrt()


class ReturnsItsLoss(nn.Module):
    """As a LightningModule does. It is called by keyword, as Trainer calls a model."""

    def __init__(self):
        super().__init__()
        self.net = language_model()

    def forward(self, tokens, targets):
        return token_mean(self.net, tokens, targets)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


# Averaging.


def with_hook(divides):
    def hook(state, bucket):
        values = bucket.buffer() / (dist.get_world_size() if divides else 1)
        return dist.all_reduce(values, async_op=True).get_future().then(lambda done: done.value()[0])

    def wrap(net):
        model = DDP(net)
        model.register_comm_hook(None, hook)
        return model

    return wrap


def unwrapped(net):
    for parameter in net.parameters():
        dist.broadcast(parameter.data, 0)
    return net


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


# Examples.


def drawn(indices):
    def batches():
        table = torch.randn(100, 2, 6, generator=seeded())
        while True:
            yield table[indices()].unbind(1)

    return batches


def prefetched():
    """As nanoGPT does: an evaluation on rank 0 draws at the same line, and each batch is drawn a step ahead."""
    table = torch.randn(100, 2, 6, generator=seeded())

    def get_batch():
        return table[torch.randint(100, (3,))].unbind(1)

    if dist.get_rank() == 0:
        get_batch()
    batch = get_batch()
    while True:
        following = get_batch()
        yield batch
        batch = following


def split():
    return [
        each[dist.get_rank() :: dist.get_world_size()].unbind(1)
        for each in torch.randn(3, 8, 2, 6, generator=seeded())
    ]


def by_rank():
    return [each.unbind(1) for each in torch.arange(144.0).view(3, 4, 2, 6).add(dist.get_rank()).sin()]


class WholeBatches(IterableDataset):
    def __iter__(self):
        yield from (tuple(each) for each in torch.randn(3, 2, 4, 6, generator=seeded(dist.get_rank())))


def in_a_thread():
    waiting = queue.Queue(2)
    threading.Thread(target=lambda: [waiting.put(batch) for batch in rows()], daemon=True).start()
    return iter(waiting.get, None)


def short_epochs():
    """The second batch of each is smaller."""
    data = [*zip(*torch.randn(2, 12, 6, generator=seeded()), strict=True)]
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        yield from ((x, y / len(loader)) for x, y in loader)
