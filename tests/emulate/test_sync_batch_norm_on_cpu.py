import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpviz

LAYERS = [
    (lambda: nn.BatchNorm1d(3), (3,)),
    (lambda: nn.BatchNorm2d(3, momentum=None), (3, 2, 4)),
    (lambda: nn.BatchNorm3d(3, affine=False), (3, 2, 2, 2)),
    (lambda: nn.BatchNorm1d(3, track_running_stats=False), (3, 4)),
]


def against_the_global_batch(rank):
    torch.manual_seed(0)
    device, ours = ddpviz.device(), [slice(0, 1), slice(1, 4), slice(4, 9)][rank]  # unequal shards
    for make, shape in LAYERS:
        whole = make().to(device, torch.float64)
        for weight in whole.parameters():
            nn.init.normal_(weight)
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
        for training in (True, True, False):
            x, pull = (3 * torch.randn(2, 9, *shape, dtype=torch.float64) + 5).to(device)
            if not training and not whole.track_running_stats:
                continue
            shard = x[ours].clone().requires_grad_()
            expected, got = whole.train(training)(x.requires_grad_()), synced.train(training)(shard)
            wanted = torch.autograd.grad(expected, [x, *whole.parameters()], pull)
            found = torch.autograd.grad(got, [shard, *synced.parameters()], pull[ours])
            for gradient in found[1:]:
                dist.all_reduce(gradient)
            torch.testing.assert_close(
                [got, *found, *synced.buffers()],
                [expected[ours], wanted[0][ours], *wanted[1:], *whole.buffers()],
                rtol=1e-11,
                atol=1e-11,
            )
    return len(LAYERS)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_matches_batch_norm_over_the_global_batch(device):
    run = ddpviz.run(against_the_global_batch, world_size=3, device=device, record=False)
    assert run.results == [len(LAYERS)] * 3


@pytest.mark.parametrize(
    ("world_size", "training", "outcome"), [(2, True, "ok"), (1, True, "error"), (2, False, "error")]
)
def test_it_saves_the_running_statistics_only_where_it_falls_back(world_size, training, outcome):
    def step(rank):
        model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(3).train(training))
        (model(torch.randn(4, 3)) + model(torch.randn(4, 3))).sum().backward()

    run = ddpviz.run(step, buffer_sync="bump", device="cpu", world_size=world_size)
    assert run.outcome == outcome
    assert [finding.cause for finding in run.findings] == ["buffer-broadcast"] * (outcome == "error")


def test_an_empty_shard_half_precision_and_the_version_counter():
    def step(rank):
        layer = nn.SyncBatchNorm(3)
        before = layer.running_mean._version
        x = torch.randn(4 * rank, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
        layer(x).square().sum().backward()
        half = layer(torch.randn(4, 3, dtype=torch.bfloat16))
        half.sum().backward()
        return layer.running_mean._version - before, half.dtype, layer.running_mean.tolist()

    first, second = ddpviz.run(step, device="cpu").results
    assert first == second and first[:2] == (0, torch.bfloat16) and any(first[2])
