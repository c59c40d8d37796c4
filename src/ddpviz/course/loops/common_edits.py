"""The fixes that people suggest, as edits to a loop. Nothing here says whether one works."""

from ddpviz.course.loops.source_edits import (
    Edit,
    substitute,
    with_body_under,
    with_calls,
    with_calls_under,
    with_flag,
    with_nets_through,
)
from ddpviz.trace.fixes import OLD_FLAG


def common_edits(flag: str = OLD_FLAG) -> dict[str, Edit]:
    """All but one-call, backward-each and concatenate, which depend on what the loop means."""
    return {
        "original": lambda loop: loop,
        "sync-off": with_flag(flag, False),
        "no-sync": with_calls_under(lambda place, count: place < count, "{}.no_sync()"),
        "module-after-first": with_calls(lambda place, count: place > 1, after_name=".module"),
        "clone-buffers": with_nets_through("with_cloned_buffers"),
        "allow-mutation": with_body_under("torch.autograd.graph.allow_mutation_on_saved_tensors()"),
        "sync-batchnorm": with_nets_through("nn.SyncBatchNorm.convert_sync_batchnorm"),
        "group-norm": with_nets_through("with_group_norm"),
        "instance-norm": with_nets_through("with_instance_norm"),
        "no-running-stats": with_nets_through("without_running_stats"),
        "batchnorm-eval": with_nets_through("with_batch_norm_in_eval"),
        "bypass-wrapper": with_calls(lambda place, count: True, after_name=".module"),
        "module-first": with_calls(lambda place, count: place < count, after_name=".module"),
        "no-sync-second": with_calls_under(lambda place, count: place == 2, "{}.no_sync()"),
        "no-grad-second": with_calls_under(lambda place, count: place == 2, "torch.no_grad()"),
        "clone-output": with_calls(lambda place, count: True, after_call=".clone()"),
        "retain-graph": substitute(".backward()", ".backward(retain_graph=True)"),
        "find-unused": with_flag("find_unused_parameters", True),
        "static-graph": with_flag("static_graph", True),
    }
