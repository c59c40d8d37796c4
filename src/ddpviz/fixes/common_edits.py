"""The fixes that people suggest, as edits to a loop. Nothing here says whether one works."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ddpviz.fixes.source_edits import (
    Edit,
    substitute,
    with_body_under,
    with_calls,
    with_calls_under,
    with_flag,
    with_nets_through,
)
from ddpviz.internals.buffer_broadcast import broadcast_flag

OF_BATCH_NORM = ("sync-batchnorm", "group-norm", "instance-norm", "no-running-stats", "batchnorm-eval")


@dataclass(frozen=True)
class Impossible:
    """Stands where an edit would, for a fix that this step rules out."""

    reason: str


Edits = dict[str, Edit | Impossible]


def known_id(fix: str, known: Collection[str]) -> str:
    if not isinstance(fix, str) or fix not in known:
        raise ValueError(f"There is no fix {fix!r}. Choose from: {', '.join(known)}.")
    return fix


def wanted_ids(
    fixes: Iterable[str] | None, usual: Collection[str], others: Collection[str] = ()
) -> list[str]:
    wanted = usual if fixes is None else [fixes] if isinstance(fixes, str) else fixes
    ids = list(dict.fromkeys(known_id(fix, [*usual, *others]) for fix in wanted))
    if not ids:
        raise ValueError("fixes is empty. Name at least one, or leave it out to compare them all.")
    return ids


def common_edits() -> dict[str, Edit]:
    """All but one-call, backward-each and concatenate, which depend on what the loop means."""
    return {
        "original": lambda loop: loop,
        "sync-off": with_flag(broadcast_flag(), False),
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
