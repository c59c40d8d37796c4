"""Records many small jobs on one set of ranks, so that each costs only its own steps."""

import torch
import torch.distributed as dist

import ddpviz
from ddpviz.record import Recorder
from ddpviz.trace import EventLog, RankTrace, Trace


def record_all(jobs, world_size=2):
    """Gives a Run for each job, by name. Each job starts from one seed on all ranks, and gets its rank."""
    ranks = ddpviz.run(
        _record_each, jobs, world_size=world_size, record=False, device="cpu", timeout=300
    ).results
    setup = {"torch_version": torch.__version__, "world_size": world_size, "backend": "gloo"}
    runs = {}
    for name in jobs:
        traces, sources = zip(*(rank[name] for rank in ranks), strict=True)
        runs[name] = ddpviz.Run(
            Trace(**setup, buffer_sync="preserve", ranks=list(traces), sources=sources[0])
        )
    return runs


def blamed_code(run, finding):
    return run.trace.sources[finding.file].split("\n")[finding.line - 1].strip()


def _record_each(rank, jobs):
    recorded = {}
    for name, job in jobs.items():
        torch.manual_seed(0)
        log = EventLog()
        with Recorder(log.extend):
            job(rank)
        dist.barrier()
        recorded[name] = log.fill(RankTrace(rank=rank, status="ok")), log.sources
    return recorded
