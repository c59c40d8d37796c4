"""A program that holds only on GPUs, real or emulated. Each check prints whether it passed."""

import copy
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GPU = torch.device("cuda", RANK)
MOVES = [
    lambda x: x.cuda(),
    lambda x: x.cuda(RANK, non_blocking=True),
    lambda x: x.cuda(device=GPU),
    lambda x: x.to(RANK),
    lambda x: x.to("cuda"),
    lambda x: x.to(f"cuda:{RANK}", torch.float32, True),
    lambda x: x.to(device=torch.device(RANK), non_blocking=True),
    lambda x: x.to(torch.ones(1, device=RANK)),
    lambda x: x.to(torch.ones(1).cuda().sin().device),
    lambda x: x.to(torch.ones(1).cuda().get_device()),
    lambda x: x.type_as(torch.ones(1, device="cuda")),
    lambda x: x.type(torch.cuda.FloatTensor),
    lambda x: x.type("torch.cuda.FloatTensor"),
    lambda x: torch.as_tensor(x, device=GPU),
]


def check_a_move_copies_and_a_second_one_does_not():
    for number, move in enumerate(MOVES):
        host = torch.zeros(2).add_(1)
        moved = move(host)
        assert (moved._version, moved.device, moved.is_cuda, host.is_cuda) == (0, GPU, True, False), number
        assert moved.data_ptr() != host.data_ptr() and move(moved) is moved, number
        result = moved * 2
        assert move(result) is result and move(view := result[:1]) is view, number


def check_a_move_back_copies():
    on_gpu = torch.ones(2, device=GPU)
    for host in (on_gpu.cpu(), on_gpu.to("cpu"), on_gpu.to(device=torch.device("cpu"))):
        assert not host.add_(1).is_cuda and host.cpu() is host and on_gpu.tolist() == [1, 1]
    assert on_gpu.to(torch.float64).is_cuda and not torch.zeros(2).copy_(on_gpu).is_cuda
    assert on_gpu.type() == "torch.cuda.FloatTensor" and isinstance(on_gpu, torch.cuda.FloatTensor)


def check_a_moved_model_has_new_buffers_and_the_same_parameters():
    for move in (lambda net: net.cuda(), lambda net: net.to(RANK), lambda net: net.to(device=GPU)):
        net = nn.BatchNorm1d(3)
        weight = net.weight
        buffer = move(net).running_mean
        assert (buffer._version, net.weight is weight, weight.device) == (0, True, GPU)
        assert move(net).running_mean is buffer and copy.deepcopy(net).running_mean.is_cuda
    net(torch.randn(4, 3).cuda()).sum().backward()
    assert weight.grad.is_cuda and not net.to("cpu").weight.is_cuda and not net.cuda().cpu().bias.is_cuda


def check_factories():
    generator = torch.Generator(device=GPU).manual_seed(0)
    made = [
        torch.randn(2, device=RANK, generator=generator),
        torch.tensor([1], device="cuda"),
        torch.zeros_like(torch.ones(2), device=GPU),
        torch.ones(2).cuda().new_zeros(3),
        torch.cuda.FloatTensor(2, 3).fill_(1),
        torch.cuda.LongTensor([1, 2]),
        nn.Linear(2, 2, device=GPU).weight,
        torch.cat([torch.ones(1).cuda()] * 2).max(0).values,
    ]
    assert [each.device for each in made] == [GPU] * len(made) and isinstance(generator, torch.Generator)
    assert torch.ones(1, pin_memory=True).is_pinned() and torch.ones(1).pin_memory().is_pinned()


def check_the_default_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda and not torch.ones(1, device="cpu").is_cuda
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    on_gpu = torch.ones(1)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert on_gpu.is_cuda and not torch.ones(1).is_cuda


def check_threads_hooks_and_recomputation():
    def make():
        return torch.ones(2, device=GPU) + torch.ones(2).to(GPU)

    assert ThreadPoolExecutor().submit(make).result().is_cuda
    for reentrant in (True, False):
        x = make().requires_grad_()
        x.register_hook(lambda gradient: gradient * make())
        checkpoint(lambda x: x * make(), x, use_reentrant=reentrant).sum().backward()
        assert x.grad.tolist() == [4, 4]


def check_mixed_precision():
    net, x = nn.Linear(4, 4).cuda(), torch.randn(3, 4).cuda()
    with torch.cuda.amp.autocast():
        assert net(x).dtype == torch.get_autocast_gpu_dtype() == torch.float16 and torch.is_autocast_enabled()
        with torch.autocast(x.device.type, enabled=False):
            assert net(x).dtype == torch.float32
    with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
        assert net(x).dtype == torch.bfloat16
    for scaler in (torch.cuda.amp.GradScaler(init_scale=8.0), torch.amp.GradScaler("cuda", init_scale=8.0)):
        optimizer, before = torch.optim.AdamW(net.parameters(), fused=True), net.weight.detach().clone()
        with torch.amp.autocast("cuda"):
            loss = net(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 8 and not net.weight.equal(before)


def check_16_bit_products_match_float32_and_save_16_bit_tensors():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(
            x, x, x, attn_mask=torch.ones(8, 8, device=GPU).tril() > 0
        )

    for dtype in (torch.float16, torch.bfloat16):
        for layer in (nn.Conv2d(2, 2, 3).cuda(), nn.Linear(8, 8).cuda(), lambda x: x @ x, attend):
            x = torch.randn(2, 2, 8, 8, device=GPU, requires_grad=True)
            with torch.autocast("cuda", dtype):
                low = layer(x)
            exact = layer(x)
            assert low.dtype == dtype and low.is_cuda and (low - exact).norm() < 0.02 * exact.norm()
            low, exact = (torch.autograd.grad(y.float().square().sum(), x)[0] for y in (low, exact))
            assert (low - exact).norm() < 0.03 * exact.norm()
        half = torch.ones(2, 2, device=GPU, dtype=dtype, requires_grad=True)
        assert (half @ half).grad_fn._saved_self is half
        try:
            half @ half.float()
        except RuntimeError:
            continue
        raise AssertionError("a product of two types did not raise")


def check_a_foreach_optimizer_still_bumps_counters():
    net = nn.Linear(2, 2).cuda()
    with torch.autocast("cuda"):
        net(torch.ones(1, 2, device=GPU)).sum().backward()
    before = net.weight._version
    torch.optim.SGD(net.parameters(), lr=0.1, foreach=True).step()
    assert net.weight._version == before + 1


def check_a_custom_function_under_autocast():
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

    with torch.autocast("cuda"):
        assert Double.apply(torch.ones(1).cuda().half()).dtype == torch.float32


def check_streams_events_and_statistics():
    stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in "ab")
    start.record()
    with torch.cuda.stream(stream), torch.cuda.device(RANK), torch.cuda.nvtx.range("load"):
        (batch,) = DataLoader(torch.ones(2), batch_size=2, pin_memory=True, num_workers=1)
        batch = batch.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    batch.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() >= 0
    assert torch.cuda.get_device_properties(0).total_memory > 0 and torch.cuda.get_device_name(GPU)
    assert torch.cuda.current_device() == RANK and torch.cuda.device_count() >= SIZE


def check_random_state():
    torch.cuda.manual_seed_all(0)
    state = torch.cuda.get_rng_state()
    first = torch.rand(2, device=GPU)
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[RANK]):
        torch.rand(2, device=GPU)
    assert torch.rand(2, device=GPU).equal(first)


def check_map_location():
    file = os.path.join(sys.argv[1], f"{RANK}.pt")
    torch.save(torch.ones(2), file)
    for place in (GPU, f"cuda:{RANK}", {"cpu": f"cuda:{RANK}"}, lambda storage, _: storage.cuda(RANK)):
        assert torch.load(file, map_location=place).device == GPU
    assert not torch.load(file, map_location="cpu").is_cuda


def check_collectives():
    mean = torch.tensor([float(RANK)], device=GPU)
    dist.all_reduce(mean, op=dist.ReduceOp.AVG)
    stacked = torch.empty(SIZE, 2, 3, device=GPU)
    dist.all_gather_into_tensor(stacked, torch.full((2, 3), float(RANK), device=GPU))
    objects, shared = [None] * SIZE, [RANK]
    dist.all_gather_object(objects, torch.ones(1).cuda(), group=dist.new_group(backend="nccl"))
    dist.broadcast_object_list(shared, device=GPU)
    dist.barrier(device_ids=[RANK])
    assert dist.get_backend() == dist.Backend.NCCL
    assert mean.item() == (SIZE - 1) / 2 and stacked[:, 0, 0].tolist() == list(range(SIZE)) and shared == [0]


def check_ddp_and_compile():
    net = torch.compile(nn.Linear(2, 2).to(RANK), mode="default", fullgraph=True)
    assert isinstance(net._orig_mod, nn.Linear)
    for model in (DDP(net, [RANK], RANK), nn.DataParallel(nn.Linear(2, 2).cuda(), device_ids=[RANK])):
        output = model(torch.ones(2, 2, device=GPU))
        output.sum().backward()
        assert output.is_cuda


def check_torchscript_and_sparse_tensors():
    assert torch.jit.script(nn.Linear(2, 2)).cuda()(torch.ones(2).cuda()).shape == (2,)
    assert torch.eye(2).to_sparse().cuda().to_dense().tolist() == [[1, 0], [0, 1]]


if __name__ == "__main__":
    assert torch.cuda.is_available() and dist.is_nccl_available()
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=GPU)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                check()
                print(f"{name} passed")
            except Exception:
                print(f"{name} failed\n{traceback.format_exc()}")
