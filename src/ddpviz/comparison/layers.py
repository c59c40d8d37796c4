"""The fixes that change the model and leave the loop alone. Each takes a net and returns it."""

from collections.abc import Callable
from math import gcd
from typing import Any

from torch import nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
OF_BATCH_NORM = ("sync-batchnorm", "group-norm", "instance-norm", "no-running-stats", "batchnorm-eval")


def replace_batch_norm(net: nn.Module, make: Callable[[Any], nn.Module]) -> nn.Module:
    """Put `make(layer)` in the place of each BatchNorm, with the same weights and in the same mode."""
    replacements: dict[nn.Module, nn.Module] = {}
    for old in net.modules():
        if isinstance(old, BATCH_NORMS):
            new = replacements[old] = make(old).train(old.training)
            for name in [*dict(new.named_parameters()), *dict(new.named_buffers())]:
                setattr(new, name, getattr(old, name))
    # A layer that is used in several places is replaced in all of them.
    places = dict(net.named_modules(remove_duplicate=False))
    for path, layer in places.items():
        if path and layer in replacements:
            parent, _, name = path.rpartition(".")
            setattr(places[parent], name, replacements[layer])
    return replacements.get(net, net)


def with_group_norm(net: nn.Module) -> nn.Module:
    def make(old: Any) -> nn.Module:
        # Up to 32 groups, of at least four channels where there are that many.
        groups = gcd(32, old.num_features // 4) if old.num_features % 4 == 0 else 1
        return nn.GroupNorm(groups, old.num_features, old.eps, old.affine)

    return replace_batch_norm(net, make)


def with_instance_norm(net: nn.Module) -> nn.Module:
    def make(old: Any) -> nn.Module:
        kinds = {nn.BatchNorm1d: nn.InstanceNorm1d, nn.BatchNorm3d: nn.InstanceNorm3d}
        kind = next((new for kind, new in kinds.items() if isinstance(old, kind)), nn.InstanceNorm2d)
        return kind(old.num_features, old.eps, affine=old.affine)

    return replace_batch_norm(net, make)


def without_batch_norm(net: nn.Module) -> nn.Module:
    return replace_batch_norm(net, lambda old: nn.Identity())


def without_running_stats(net: nn.Module) -> nn.Module:
    """As if each BatchNorm had been built with track_running_stats=False."""
    for layer in net.modules():
        if isinstance(layer, BATCH_NORMS):
            layer.track_running_stats = False
            layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    return net


def with_batch_norm_in_eval(net: nn.Module) -> nn.Module:
    for layer in net.modules():
        if isinstance(layer, BATCH_NORMS):
            layer.eval()
    return net


def with_cloned_buffers(net: nn.Module) -> nn.Module:
    """Each forward keeps the buffers that it used, and the model goes on with clones.

    In a layer of your own, `x / self.scale.clone()` does the same.
    """
    net.register_forward_hook(lambda net, inputs, output: clone_buffers(net))
    return net


def clone_buffers(net: nn.Module) -> None:
    clones = {buffer: buffer.clone() for buffer in net.buffers()}
    for layer in net.modules():
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
            setattr(layer, name, clones[buffer])
