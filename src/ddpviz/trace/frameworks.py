"""The libraries that make the DDP wrapper for their users, and how each takes DDP's arguments."""

from typing import NamedTuple


class Framework(NamedTuple):
    modules: tuple[str, ...]  # one of these is on the stack when it wraps a model
    setting: str  # how to give DDP an argument; `{}` stands for "name=value"
    no_sync: str = "model.no_sync()"
    # Accelerate's and the Trainer's settings know the broadcast only by its older name.
    takes_any_flag: bool = True
    calls_wrapper: bool = False  # it calls the wrapper too, so its user cannot change how


PLAIN = Framework((), "wrap with {}")
# The Trainer comes first, as it wraps through Accelerate.
_FRAMEWORKS = [
    Framework(("transformers.trainer",), "write `TrainingArguments(..., ddp_{})`", takes_any_flag=False),
    Framework(
        ("lightning.pytorch", "pytorch_lightning"),
        "write `Trainer(..., strategy=DDPStrategy({}))`",
        calls_wrapper=True,
    ),
    Framework(
        ("lightning.fabric", "lightning_fabric"),
        "write `Fabric(..., strategy=DDPStrategy({}))`",
        no_sync="fabric.no_backward_sync(model)",
    ),
    Framework(
        ("accelerate",),
        "write `Accelerator(kwargs_handlers=[DistributedDataParallelKwargs({})])`",
        no_sync="accelerator.no_sync(model)",
        takes_any_flag=False,
    ),
]


def framework_of(modules: list[str]) -> Framework:
    """Recognises the framework by the Python modules that were on the stack when the wrapper was made."""
    for framework in _FRAMEWORKS:
        if any(f"{module}.".startswith(f"{own}.") for module in modules for own in framework.modules):
            return framework
    return PLAIN
