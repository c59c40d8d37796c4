"""Under a framework, which makes the wrapper, the loaders and the backward itself."""

import pytest
import torch
import torch.distributed as dist
from one_device import loops
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import ddpviz
from ddpviz.launch.caller.processes import pool

pytestmark = [pytest.mark.course, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def ranks_that_have_imported_the_frameworks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_libraries", lambda: ["accelerate", "transformers.trainer", "lightning"])
        yield
    pool.empty()


def unsplit_sentences():
    loader = loops.sentences()
    return DataLoader(loader.dataset, 4, collate_fn=loader.collate_fn)


def with_accelerate(rank, is_mended):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    net = loops.language_model(nn.Dropout(0.1))
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.AdamW(net.parameters()), unsplit_sentences()
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward((loops.global_token_mean if is_mended else loops.token_mean)(model, *batch))
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(rank, is_mended):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = loops.language_model(nn.Dropout(0.1))

        def training_step(self, batch, number):
            return (loops.global_token_mean if is_mended else loops.token_mean)(self.net, *batch)

        def validation_step(self, batch, number):
            self.log("score", self.net(batch[0]).mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1)
    trainer.fit(Module(), unsplit_sentences(), unsplit_sentences())


def with_trainer(rank, is_mended):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def collate(rows):
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}

    backend = "gloo" if dist.get_world_size() > 1 else None
    options = {"use_cpu": True, "ddp_backend": backend, "per_device_train_batch_size": 4, "report_to": []}
    arguments = TrainingArguments("out", average_tokens_across_devices=is_mended, **options)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=16))
    Trainer(model, arguments, collate, loops.sentences().dataset).train()


class Stream(IterableDataset):
    def __iter__(self):
        yield from loops.rows().dataset


def with_a_stream(rank):
    """Accelerate lets rank 0 load an IterableDataset for all."""
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), loops.mlp()
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters()), DataLoader(Stream(), 4)
    )
    for batch in loader:
        accelerator.backward(loops.summed(model, *batch))
        optimizer.step()
        optimizer.zero_grad()


def test_batches_that_rank_0_sends_out_are_joined():
    result = ddpviz.one_device(with_a_stream, device="cpu")
    assert (result.verdict, result.scale) == ("differs", pytest.approx(0.5)), str(result)


@pytest.mark.parametrize("train", [with_accelerate, with_lightning, with_trainer])
def test_a_mean_over_tokens_is_found_and_mended(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, mended = (ddpviz.one_device(train, is_mended, device="cpu") for is_mended in (False, True))
    assert (found.verdict, [each.cause for each in found.findings]) == ("differs", ["loss-not-a-mean"]), str(
        found
    )
    assert (mended.verdict, mended.findings) == ("same", []), str(mended)
    assert list(tmp_path.iterdir()) == []
