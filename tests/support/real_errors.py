"""Makes each error that the decoder knows, and prints the tracebacks as JSON. Any torch will do.

python real_errors.py STORE_FILE [bump] [checks]

With `checks`, it also makes each error again as each of the decoder's checks says, under "NAME/CHECK".
With `bump`, it makes each again as on PyTorch 2.12, under "NAME/from 2.12".
"""

import contextlib
import dataclasses
import json
import sys
import traceback
import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint


class Apply(nn.Module):
    """A linear layer, then `use(output, buffer)`."""

    def __init__(self, use, buffer):
        super().__init__()
        self.linear, self.use = nn.Linear(4, 3), use
        self.register_buffer("buffer", buffer)

    def forward(self, x):
        return self.use(self.linear(x), self.buffer)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x, head):
        if head == "checkpointed":
            x = checkpoint(self.heads[0], self.heads[1](x), use_reentrant=True)
            return checkpoint(self.heads[0], x, use_reentrant=True)
        return self.heads[head](x)


def forwards(net, count=2, shape=(8, 4), warm_up=0):
    model = DDP(net)
    for _ in range(warm_up):
        model(torch.randn(shape)).sum().backward()
    return [model(torch.randn(shape)).sum() for _ in range(count)]


def batch_norm():
    sum(forwards(nn.BatchNorm1d(4))).backward()


def batch_norm_later():
    sum(forwards(nn.BatchNorm1d(4), warm_up=50)).backward()


def batch_norm_first_of_four():
    forwards(nn.BatchNorm1d(4), count=4)[0].backward()


def batch_norm_anomaly():
    with torch.autograd.set_detect_anomaly(True):
        batch_norm()


def batch_norm_weight():
    net = nn.BatchNorm1d(4)
    stepped(net, net(torch.randn(8, 4)).square().sum())


def batch_norm_weight_later():
    net = DDP(nn.BatchNorm1d(4))
    stepped(net, net.module(torch.randn(8, 4)).square().sum())


def layer_norm_weight_anomaly():
    net = DDP(nn.LayerNorm(4))
    with torch.autograd.set_detect_anomaly(True):
        stepped(net, net.module(torch.randn(8, 4)).square().sum())


def replaced_buffer():
    def use(y, buffer):
        net.buffer = buffer + 1
        return y * net.buffer

    net = Apply(use, torch.ones(3))
    sum(forwards(net)).backward()


def mask():
    net = Apply(lambda y, buffer: y.masked_fill(buffer, 0), torch.ones(8, 3).bool())
    sum(forwards(net)).backward()


def positions():
    net = Apply(lambda y, buffer: nn.functional.embedding(buffer[:, :5], y), torch.arange(8)[None].clone())
    sum(forwards(net)).backward()


def matrix_buffer():
    sum(forwards(Apply(torch.matmul, torch.ones(3, 5)))).backward()


def scalar_buffer():
    sum(forwards(Apply(torch.mul, torch.tensor(2.0)))).backward()


def blur(y, kernel):
    return nn.functional.conv2d(y.sum().expand(1, 512, 5, 5), kernel, groups=512)


def fixed_filter():
    sum(forwards(Apply(blur, torch.ones(512, 1, 3, 3)), count=3)).backward()


def fixed_filter_anomaly():
    with torch.autograd.set_detect_anomaly(True):
        fixed_filter()


def scaled_by(buffer):
    sum(forwards(Apply(lambda y, buffer: (y.sum() * buffer).abs(), buffer))).backward()


def rotary():
    scaled_by(torch.ones(4096, 1, 64, dtype=torch.complex64))


def channel_scale():
    scaled_by(torch.ones(3, 1, 1))


def noise_map():
    scaled_by(torch.ones(1, 512, 4, 4))


def relative_positions():
    sum(forwards(Apply(lambda y, index: y.flatten()[index], torch.zeros(15, 512, 512).long()))).backward()


def stored_activation():
    def use(y, buffer):
        net.buffer = y.tanh()
        return net.buffer * 2

    net = Apply(use, torch.ones(8, 3))
    sum(forwards(net)).backward()


def assigned_slice():
    y = nn.Linear(4, 3)(torch.randn(8, 4))
    loss = y.square().sum()
    y[0] = 1
    loss.backward()


def activation():
    y = nn.Linear(4, 3)(torch.randn(8, 4)).relu()
    y += 1
    y.sum().backward()


def activation_vector():
    y = torch.randn(8, requires_grad=True).sigmoid()
    y *= 2
    y.sum().backward()


def own_input():
    x = torch.randn(8, 4)
    y = nn.Linear(4, 3)(x)
    x.zero_()
    y.sum().backward()


def stepped(net, loss):
    loss.backward(retain_graph=True)
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    loss.backward()


def linear_weight():
    net = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    stepped(net, net(torch.randn(8, 4)).sum())


def conv_weight():
    net = DDP(nn.Conv2d(2, 5, 3))
    stepped(net, net.module(torch.randn(1, 2, 6, 6)).sum())


def heads(plan, **options):
    model = DDP(Heads(), **options)
    for step in plan:
        sum(model(torch.randn(8, 4), head).sum() for head in step).backward()


def ready_twice():
    heads([[0, 1]], find_unused_parameters=True)


def ready_twice_checkpoint():
    heads([["checkpointed"]])


def unused():
    heads([[0], [0]])


def graph_changed():
    heads([[0], [1], [0]], static_graph=True)


def graph_changed_to_unused():
    heads([[0, 1], [0], [0]], static_graph=True)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


class BothHeads(Heads):
    def forward(self, x, pack):
        self.kept = self.heads[0](x)
        return pack(self.kept, self.heads[1](x))


def first_head_only(pack, pick):
    model = DDP(BothHeads(), find_unused_parameters=True)
    for x in torch.randn(2, 8, 4):
        pick(model(x, pack), model.module).sum().backward()


def unused_output():
    first_head_only(lambda *both: both, lambda output, net: net.kept)


def unused_output_in_dataclass():
    first_head_only(Pair, lambda output, net: output.first)


def unused_output_in_tuple():
    first_head_only(lambda *both: both, lambda output, net: output[0])


def static_graph_no_sync():
    model = DDP(nn.Linear(4, 3), static_graph=True)
    with model.no_sync():
        model(torch.randn(8, 4)).sum().backward()


def chunk_view():
    nn.Linear(4, 4)(torch.randn(8, 4)).chunk(2)[0].add_(1)


def chunk_view_cloned():
    nn.Linear(4, 4)(torch.randn(8, 4)).chunk(2)[0].clone().add_(1).sum().backward()


def no_grad_view():
    y = nn.Linear(4, 4)(torch.randn(8, 4))
    with torch.no_grad():
        row = y[0]
    row.add_(1)


def hook_view(inplace=True):
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace))
    net[0].register_full_backward_hook(lambda *gradients: None)
    net(torch.randn(8, 4, requires_grad=True)).sum().backward()


def hook_view_out_of_place():
    hook_view(inplace=False)


def not_a_number():
    with torch.autograd.set_detect_anomaly(True):
        (torch.zeros(3, requires_grad=True).sqrt() * 0).sum().backward()


def wrapped_late():
    net = nn.BatchNorm1d(4)
    loss = net(torch.randn(8, 4)).square().sum()
    DDP(net)
    loss.backward()


def second_backward():
    loss = torch.randn(3, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def leaf():
    torch.randn(3, requires_grad=True).add_(1)


def sync_batch_norm_on_cpu():
    DDP(nn.SyncBatchNorm(4))


def unknown_flag():
    DDP(nn.Linear(4, 3), forward_sync_buffers=False)


def old_flag():
    DDP(nn.Linear(4, 3), broadcast_buffers=False)


def unrelated():
    torch.ones(2, 3) @ torch.ones(2, 3)


MAKERS = [
    *(batch_norm, batch_norm_later, batch_norm_first_of_four, batch_norm_anomaly, batch_norm_weight),
    *(batch_norm_weight_later, layer_norm_weight_anomaly, replaced_buffer),
    *(mask, positions, matrix_buffer, scalar_buffer, activation, activation_vector, own_input),
    *(fixed_filter, fixed_filter_anomaly, rotary, channel_scale, noise_map, relative_positions),
    *(stored_activation, assigned_slice),
    *(linear_weight, conv_weight, ready_twice, ready_twice_checkpoint, unused),
    *(graph_changed, second_backward, leaf, sync_batch_norm_on_cpu, unknown_flag, old_flag, unrelated),
    *(graph_changed_to_unused, unused_output, unused_output_in_dataclass, unused_output_in_tuple),
    *(static_graph_no_sync, chunk_view, chunk_view_cloned, no_grad_view, hook_view, hook_view_out_of_place),
    *(not_a_number, wrapped_late),
]


class Unwrapped(nn.Module):
    def __init__(self, module, **options):
        super().__init__()
        self.module, self.forward = module, module.forward


def printed_by(make):
    """Its warnings and its traceback, as a terminal would show them."""
    failure = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            make()
        except Exception:
            failure = traceback.format_exc()
    return (
        "".join(warnings.formatwarning(w.message, w.category, w.filename, w.lineno) for w in caught) + failure
    )


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=0, world_size=1)
    with contextlib.ExitStack() as stack:
        if "bump" in sys.argv[2:]:
            from ddpviz.emulate.buffer_broadcast import behaving_as

            stack.enter_context(behaving_as("bump"))
        printed = {make.__name__: printed_by(make) for make in MAKERS}
        checks = {
            "broadcast off": mock.patch.dict(globals(), DDP=partial(DDP, broadcast_buffers=False)),
            "no ddp": mock.patch.dict(globals(), DDP=Unwrapped),
            "no step": mock.patch.object(torch.optim.SGD, "step"),
        }
        for check, change in checks.items() if "checks" in sys.argv[2:] else ():
            with change:
                printed.update({f"{make.__name__}/{check}": printed_by(make) for make in MAKERS})
    if "bump" in sys.argv[2:]:
        with behaving_as("preserve"):
            printed.update({f"{make.__name__}/from 2.12": printed_by(make) for make in MAKERS})
    print(json.dumps(printed), flush=True)
