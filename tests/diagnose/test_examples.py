"""Ranks that train on the same batches or the same noise, and epochs that repeat one order."""

import random
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from diagnose.many_jobs import blamed_code, record_all
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

import ddpviz
from ddpviz.api.report import as_text
from ddpviz.record import Recorder
from ddpviz.record.checksums import checksum
from ddpviz.trace.events import Batch

ROWS = torch.arange(48.0).view(16, 3).sin()


class Stream(IterableDataset):
    def __init__(self, rows=ROWS):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows, self.random = rows, random.Random(dist.get_rank())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.random.random()


class EverySecond(Dataset):
    def __init__(self):
        self.rows = ROWS

    def __len__(self):
        return len(self.rows) // 2

    def __getitem__(self, index):
        return self.rows[2 * index + dist.get_rank()]


def loader(data=ROWS, **options):
    return DataLoader(data, batch_size=4, **options)


def shard(data=ROWS, **options):
    return loader(data, sampler=DistributedSampler(data, **options))


def in_order():
    return shard(shuffle=False)


def loop(batches, inputs=lambda x: x, outputs=lambda y: y, before_epoch=None, epochs=2, group=None):
    model = DDP(nn.Linear(3, 3), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        if before_epoch:
            before_epoch(epoch, model)
        for batch in batches() if callable(batches) else batches:
            optimizer.zero_grad()
            outputs(model(inputs(batch))).square().mean().backward()
            optimizer.step()


def ahead(batches):
    """Fetches each batch early, as Accelerate does."""
    batches = iter(batches)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def tokenise(texts):
    return torch.tensor([[float(ord(letter)) for letter in text] for text in texts]) / 100


def ragged(rows):
    return SimpleNamespace(parts={"rows": [row.repeat(1 + at) for at, row in enumerate(rows)]}, name="a")


def with_epochs(rank, before_epoch=lambda model: None, **options):
    batches = shard()
    loop(
        batches,
        before_epoch=lambda epoch, model: (batches.sampler.set_epoch(epoch), before_epoch(model)),
        **options,
    )


def validated(batches, grad=False):
    def validate(model):
        with torch.set_grad_enabled(grad):
            for batch in batches():
                model.module(batch).sum().item()

    return partial(with_epochs, before_epoch=validate)


def normalised_by_all(rank):
    (mean,) = [batch.mean(0) for batch in DataLoader(ROWS, batch_size=16)]
    with_epochs(rank, inputs=lambda x: x - mean)


def prototypes_from_all(rank):
    prototypes = torch.cat([batch.tanh() for batch in loader()])
    with_epochs(rank, outputs=lambda y: y @ prototypes.T)


def two_models_of_one_epoch(rank):
    batches = shard()
    for _ in range(2):
        loop(batches, epochs=1)


def trial_step(rank):
    batches = shard()

    def before_epoch(epoch, model):
        batches.sampler.set_epoch(epoch)
        if not epoch:
            model(next(iter(batches))).sum().backward()

    loop(batches, before_epoch=before_epoch)


def new_seed_for_each_epoch(rank):
    batches = shard()
    loop(batches, before_epoch=lambda epoch, _: setattr(batches.sampler, "seed", epoch))


def endless(batches):
    iterator = iter(batches)
    for _ in range(4):
        try:
            yield next(iterator)
        except StopIteration:
            iterator = iter(batches)
            yield next(iterator)


def own_group(rank):
    return [dist.new_group([each]) for each in (0, 1)][rank]


def noisy(rank, seed):
    generator = torch.Generator().manual_seed(seed)
    loop(in_order(), lambda x: x + torch.randn(x.shape, generator=generator))


def seeded_by_rank(rank, batches, **options):
    torch.manual_seed(rank)
    loop(batches, **options)


def add_noise(x):
    return x + 0.1 * torch.randn_like(x)


TEXTS = [f"{number:03}" for number in range(16)]
SAME_BATCHES = {
    "one seed": lambda rank: loop(loader(shuffle=True)),
    "workers": lambda rank: loop(
        loader(num_workers=1, persistent_workers=True, multiprocessing_context=FORK)
    ),
    "iterable": lambda rank: loop(loader(Stream())),
    "ragged": lambda rank: loop(loader(collate_fn=ragged), lambda x: torch.cat(x.parts["rows"]).view(-1, 3)),
    "texts": lambda rank: loop(loader(TEXTS), tokenise),
    "lists": lambda rank: loop(loader(collate_fn=lambda rows: torch.stack(rows).tolist()), torch.FloatTensor),
    "augmented": lambda rank: loop(loader(Augmented(ROWS))),
    "own noise": lambda rank: seeded_by_rank(rank, loader(), inputs=add_noise),
    "fetched ahead": lambda rank: loop(partial(ahead, loader())),
    "one batch": lambda rank: loop(DataLoader(ROWS, batch_size=16), epochs=1),
    "second loader": lambda rank: loop(lambda: zip(in_order(), loader(), strict=False), torch.cat),
    "sampler of rank 0": lambda rank: loop(shard(shuffle=False, rank=0)),
}
SAME_ORDER = {
    "no set_epoch": lambda rank: loop(shard()),
    "batch sampler": lambda rank: loop(
        DataLoader(ROWS, batch_sampler=BatchSampler(DistributedSampler(ROWS), 4, True))
    ),
    "new sampler for each epoch": lambda rank: loop(shard),
    "endless": lambda rank: loop(endless(shard()), epochs=1),
    "augmented, no set_epoch": lambda rank: loop(shard(Augmented(ROWS))),
}
SAME_DRAWS = {
    "noise": lambda rank: loop(in_order(), add_noise),
    "noise and time": lambda rank: loop(in_order(), lambda x: add_noise(x) * torch.rand(4, 1)),
    "generator": partial(noisy, seed=0),
    "latent": lambda rank: loop(in_order(), outputs=lambda y: y + y.exp() * torch.empty(4, 3).normal_()),
    "time steps": lambda rank: loop(in_order(), lambda x: x * ROWS[torch.randint(16, (4,))]),
    "masked inputs": lambda rank: loop(in_order(), lambda x: x.masked_fill(torch.rand(4, 3) < 0.3, 0)),
    "no loader": lambda rank: loop(ROWS[rank::2].split(4), add_noise),
}
HEALTHY = {
    "set_epoch": with_epochs,
    "own shuffles": lambda rank: seeded_by_rank(rank, loader(shuffle=True)),
    "own files": lambda rank: loop(loader(Augmented(ROWS + rank))),
    "split stream": lambda rank: loop(loader(Stream(ROWS[rank::2]))),
    "split by the dataset": lambda rank: loop(loader(EverySecond())),
    "split by collate_fn": lambda rank: loop(loader(collate_fn=lambda rows: torch.stack(rows[rank::2]))),
    "sliced": lambda rank: loop(loader(), lambda x: x[rank::2].clone()),
    "chunked": lambda rank: loop(loader(), lambda x: (x - ROWS[0]).chunk(2)[rank]),
    "indexed": lambda rank: loop(loader(), lambda x: x[torch.arange(2) + 2 * rank]),
    "sliced texts": lambda rank: loop(loader(TEXTS), lambda texts: tokenise(texts[rank::2])),
    "every second batch": lambda rank: loop(lambda: islice(loader(), rank, None, 2)),
    "indices of own rows": lambda rank: loop(loader(range(8)), lambda indices: ROWS[rank::2][indices]),
    "constant examples": lambda rank: loop(shard(torch.ones(16, 3), shuffle=False)),
    "other groups": lambda rank: loop(loader(), add_noise, group=own_group(rank)),
    "validation": validated(loader),
    "validation with a graph": validated(loader, grad=True),
    "validation in one order": validated(shard),
    "normalised by all": normalised_by_all,
    "prototypes from all": prototypes_from_all,
    "two models": two_models_of_one_epoch,
    "trial step": trial_step,
    "new seed for each epoch": new_seed_for_each_epoch,
    "seeded by rank": lambda rank: seeded_by_rank(rank, in_order(), inputs=add_noise),
    "own generator": lambda rank: noisy(rank, seed=rank),
    "dropout": lambda rank: loop(in_order(), F.dropout, F.dropout),
    "stochastic depth": lambda rank: loop(
        in_order(), outputs=lambda y: y * torch.empty(4, 1).bernoulli_(0.5) / 0.5
    ),
    "mixup": lambda rank: loop(in_order(), lambda x: x.lerp(x[torch.randperm(4)], torch.rand(1))),
    "random projection": lambda rank: loop(in_order(), outputs=lambda y: y @ torch.randn(3, 5)),
    "noise outside the loss": lambda rank: loop(in_order(), lambda x: (add_noise(x), x)[1]),
    "part of shared noise": lambda rank: loop(in_order(), lambda x: x + torch.randn(4, 2, 3)[:, rank]),
    "toy step": lambda rank: loop(range(2), lambda _: torch.randn(4, 3)),
    "shifted toy step": lambda rank: loop(range(2), lambda _: torch.randn(4, 3) + rank),
}
FORK = "fork" if "fork" in torch.multiprocessing.get_all_start_methods() else "spawn"


@pytest.fixture(scope="module")
def runs():
    return record_all(SAME_BATCHES | SAME_ORDER | SAME_DRAWS | HEALTHY)


def only_finding(run, cause, severity):
    (finding,) = run.findings
    assert (finding.cause, finding.severity, finding.ranks) == (cause, severity, [0, 1])
    return finding


@pytest.mark.parametrize("name", SAME_BATCHES)
def test_same_batches(runs, name):
    finding = only_finding(runs[name], "same-batches", "wrong")
    assert "batches" in blamed_code(runs[name], finding)
    assert finding.remedies[0].id == ("split-by-rank" if name == "iterable" else "distributed-sampler")


@pytest.mark.parametrize("name", SAME_ORDER)
def test_same_order(runs, name):
    code = blamed_code(runs[name], only_finding(runs[name], "same-order", "wrong"))
    assert code.startswith(("for batch in", "yield next("))


@pytest.mark.parametrize("name", SAME_DRAWS)
def test_same_draws(runs, name):
    finding = only_finding(runs[name], "same-draws", "note")
    assert any(draw in blamed_code(runs[name], finding) for draw in ("torch.rand", "normal_"))
    assert ("generator.manual_seed" in finding.remedies[0].advice) == (name == "generator")


def test_draws_on_several_lines_are_one_finding(runs):
    assert "also draw alike at test_examples.py" in runs["noise and time"].findings[0].explanation


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_has_no_finding(runs, name):
    assert runs[name].diagnosis.saw_ddp and runs[name].findings == []


def test_a_clean_report_points_to_one_device(runs):
    assert "ddpviz one-device" in as_text(runs["set_epoch"])


def test_a_saved_trace_has_the_finding_and_none_of_the_examples(tmp_path):
    texts = [text + "secret" for text in TEXTS]
    run = ddpviz.run(lambda rank: loop(loader(texts), lambda x: tokenise(x)[:, :3], epochs=8), device="cpu")
    run.save(tmp_path / "run.json")
    assert run.trace.ranks[0].dropped  # the first steps are gone, and their batches are still compared
    assert [each.cause for each in ddpviz.load(tmp_path / "run.json").findings] == ["same-batches"]
    assert "0secret" not in (tmp_path / "run.json").read_text("utf-8")
    assert sum(isinstance(event, Batch) for event in run.trace.ranks[0].events) < 16


def test_a_batch_that_is_trained_on_many_times_is_recorded_once():
    def train(rank):
        texts = next(iter(loader(TEXTS)))
        loop([texts] * 3, tokenise)

    events = ddpviz.run(train, world_size=1, device="cpu").trace.ranks[0].events
    assert sum(isinstance(event, Batch) for event in events) == 1


def test_recording_draws_nothing_and_changes_no_batch():
    def twice(rank):
        def job():
            torch.manual_seed(0)
            seen = []
            loop(loader(shuffle=True), lambda x: seen.append(add_noise(x)) or seen[-1], F.dropout)
            return torch.cat(seen).tolist(), torch.get_rng_state().tolist()

        with Recorder(lambda messages: None):
            recorded = job()
        return recorded == job()

    assert ddpviz.run(twice, world_size=1, record=False, device="cpu").results == [True]


def test_a_checksum_tells_values_apart_and_gives_up_on_what_it_cannot_read():
    values = [
        ROWS,
        ROWS.T,
        ROWS.bfloat16(),
        ROWS > 0,
        ROWS[:0],
        [1, [2]],
        [[1], 2],
        "\ud800",
        {"a": ROWS + 1},
    ]
    assert len(set(map(checksum, values)) - {None}) == len(values)
    assert checksum(ROWS.T) == checksum(ROWS.T.contiguous())
    endless = []
    endless += [endless] * 300
    assert [checksum(each) for each in ([ROWS, object()], ROWS.to_sparse(), endless)] == [None] * 3


@pytest.mark.parametrize("fix", [None, "same-batch-count", "join"])
def test_unequal_shards_of_a_stream_are_counted_and_each_fix_works(fix):
    def train(rank):
        model = DDP(nn.Linear(3, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batches = loader(Stream(ROWS[: 12 + 4 * rank] + rank))
        with model.join(enable=fix == "join"):
            for batch in islice(batches, 3 if fix == "same-batch-count" else None):
                model(batch).sum().backward()
                optimizer.step()
        dist.all_reduce(torch.ones(1))

    run = ddpviz.run(train, device="cpu", timeout=60 if fix else 4)
    if fix:
        return run.assert_healthy()
    finding = run.findings[0]
    assert finding.cause == "collective-mismatch"
    assert "3 on rank 0 and at least 4 on rank 1" in finding.explanation
    assert [each.id for each in finding.remedies] == ["same-batch-count", "join"]
    assert "islice" in finding.remedies[0].advice and "DistributedSampler" not in str(finding)


def test_unequal_shards_that_the_ranks_have_agreed_on_are_not_blamed():
    def train(rank):
        model = DDP(nn.Linear(3, 3))
        for number, batch in enumerate(loader(Stream(ROWS[: 12 + 4 * rank] + rank))):
            if number == 3:
                break
            model(batch).sum().backward()
        if rank == 1:
            dist.barrier()

    (finding,) = ddpviz.run(train, device="cpu", timeout=4).findings
    assert [each.id for each in finding.remedies] == ["same-collectives"]
