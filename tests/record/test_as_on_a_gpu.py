"""What a GPU and NCCL do differently, by PyTorch's source. Each is imitated on the CPU."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from diagnose.faulty_steps import ring
from torch import nn, overrides
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ddpviz
from ddpviz.record import Recorder
from ddpviz.trace import RankTrace, Trace
from ddpviz.trace.events import AllReduce, Graph, Save, Sync, Waiting, Where


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def test_a_group_with_a_backend_for_each_device_counts_the_collectives_of_both():
    def job(rank, mixed):
        if mixed:  # an idle Gloo backend takes NCCL's place
            group, nccl = dist.group.WORLD, dist.ProcessGroup.BackendType.NCCL
            store = dist.PrefixStore("idle", dist.distributed_c10d._get_default_store())
            group._register_backend(torch.device("cuda"), nccl, dist.ProcessGroupGloo(store, rank, 2))
            if hasattr(group, "_set_default_backend"):
                group._set_default_backend(nccl)
        model = DDP(normed())
        model(torch.randn(8, 4)).pow(3).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def counts(mixed):
        run = ddpviz.run(job, mixed, device="cpu")
        run.assert_healthy()
        return [
            event.collectives for event in run.trace.ranks[0].events if isinstance(event, Sync | AllReduce)
        ]

    assert counts(True) == counts(False) == [2, 1]


@pytest.mark.parametrize(
    ("backend", "device", "is_found"),
    [("cpu:gloo,cuda:nccl", "cpu", True), ("undefined", "cuda:0", True), ("undefined", "cpu", False)],
)
def test_a_hang_after_a_queued_collective_is_found_under_each_name_for_nccl(backend, device, is_found):
    calls = [Waiting("all_reduce", "user", Where("train.py", n), channel="world", number=n) for n in range(3)]
    ranks = [
        RankTrace(rank=0, device=device, status="hang", error="stuck", calls=calls),
        RankTrace(rank=1, device=device, status="ok", calls=calls[:2]),
    ]
    trace = Trace(torch_version="2.9.1", world_size=2, backend=backend, buffer_sync="bump", ranks=ranks)
    trace.outcome, trace.first_failed = "hang", 0
    assert [(each.cause, each.line) for each in ddpviz.Run(trace).findings] == [
        ("collective-mismatch", 2)
    ] * is_found


@pytest.mark.parametrize(
    ("config", "name"), [("cpu:gloo", "gloo"), ("cpu:gloo,cuda:nccl",) * 2, ("cuda:nccl", "nccl")]
)
def test_watch_names_the_backends_of_a_group_that_was_started_without_one(config, name):
    def job(rank):
        dist.get_backend, dist.get_backend_config = lambda: "undefined", lambda: config
        with ddpviz.watch() as watching:
            pass
        return watching.run.backend

    assert ddpviz.run(job, record=False, world_size=1, device="cpu").results == [name]


@pytest.mark.parametrize(("fix", "outcome"), [("separate", "hang"), ("start-both", "ok")])
def test_the_advice_for_a_ring_works_where_separate_calls_run_in_order(fix, outcome):
    """NCCL runs a rank's sends and receives one after another, unless they are started as one batch."""

    def in_order(start):
        def call(*args, **kwargs):
            work = start(*args, **kwargs)
            if not any(frame.name == "batch_isend_irecv" for frame in traceback.extract_stack()):
                work.wait()
            return work

        return call

    def job(rank):
        dist.ProcessGroup.send, dist.ProcessGroup.recv = map(
            in_order, (dist.ProcessGroup.send, dist.ProcessGroup.recv)
        )
        if fix == "separate":
            for work in [dist.irecv(torch.ones(2), 1 - rank), dist.isend(torch.ones(2), 1 - rank)]:
                work.wait()
        else:
            ring(fix)

    run = ddpviz.run(job, timeout=4 if outcome == "hang" else 60, device="cpu")
    assert run.outcome == outcome
    assert all("batch_isend_irecv" in finding.remedies[0].advice for finding in run.findings)


def test_a_backward_in_its_own_thread_does_not_relabel_the_forwards_nodes(monkeypatch):
    """Both threads are new, so both number their nodes from zero."""
    run_backward = torch.autograd._engine_run_backward

    def in_a_thread(*args, **kwargs):
        (mode,) = overrides._get_current_function_mode_stack()

        def with_mode():
            with mode:
                return run_backward(*args, **kwargs)

        with ThreadPoolExecutor() as pool:
            return pool.submit(with_mode).result()

    def step():
        events = []
        with Recorder(events.extend):
            x = torch.ones(3, requires_grad=True).exp().sin()
            checkpoint(lambda x: x.cos().tanh().sigmoid(), x, use_reentrant=False).sum().backward()
        (graph,) = (event for event in events if isinstance(event, Graph))
        return [(node.name, node.op) for node in graph.nodes], [
            each.op for each in events if isinstance(each, Save)
        ]

    in_one_thread = step()
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", in_a_thread)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(step).result() == in_one_thread


def test_no_value_is_read_while_a_cuda_graph_is_captured():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func.__name__.split(".")[0] not in ("_local_scalar_dense", "equal"), func
            return func(*args, **kwargs or {})

    def job(rank):
        model = DDP(normed())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            loss = checkpoint(torch.tanh, model(torch.randn(8, 4)), use_reentrant=False).sum()
            dist.all_reduce(loss.detach())
            loss.backward()
            model.module[0].bias.data.mul_(0.5)
            optimizer.step()

        step()
        step()
        with pytest.MonkeyPatch.context() as patches, NoReads():
            patches.setattr(torch.cuda, "is_initialized", lambda: True)
            patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            patches.setattr(torch.Tensor, "tolist", lambda tensor: pytest.fail("a value was read"))
            step()
        step()

    run = ddpviz.run(job, device="cpu")
    run.assert_healthy()
    assert any("CUDA graph" in limit for limit in run.limits)


@pytest.mark.gpu
def test_a_real_cuda_graph_is_captured_under_the_recorder():
    def job(rank):
        layer, x, graph = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda"), torch.cuda.CUDAGraph()
        expected = layer(x).tanh().tolist()
        with torch.cuda.graph(graph):
            y = layer(x).tanh()
        graph.replay()
        return y.tolist() == expected

    assert ddpviz.run(job, world_size=1, device="cuda").results == [True]
