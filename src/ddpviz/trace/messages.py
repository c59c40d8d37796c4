"""The catalogue of torch's own error messages. Everything that recognises or parses one reads it here."""

import re
from typing import NamedTuple

# The decoder runs these in a browser, on text from which all spacing is gone. So keep to syntax that
# JavaScript shares, and write spacing only as a plain space. Each kind needs a reading in its readings.js.
VERSIONS = r"is at version (\d+); expected version (\d+)"
TENSOR = (
    r"(torch\.[\w.]{1,40}Tensor|[A-Z]{3}\w{1,20}Type) \[([\d, ]{0,120})\]\]?"
    r"(?:, which is output \d+ of ([\w:]{1,80}),)?"
)
MESSAGES = {
    "inplace": rf"modified by an in-?place operation|{VERSIONS}"
    r"|variables needed for gradient(?! computation has been modified by an in-?place operation)",  # cut short
    "ready-twice": r"mark a variable ready only once|marked as ready twice|marked ready twice",
    "unfinished-reduction": r"finished reduction in the prior iteration"
    r"|LightningModule has parameters that were not used",  # as Lightning words it
    "unused-output": r"find_unused_parameters=True\W{0,2} is enabled",
    "graph-changed": r"training graph has changed in this iteration",
    "second-backward": r"backward through the graph a second time",
    "leaf": r"leaf Variable that requires grad (?:is being|has been) used in an in-place operation",
    "view": r"is a view and (?:is being|its base or another view of its base has been) modified inplace"
    r"|A view was created in no_grad mode",
    "hook-view": r"of BackwardHookFunction\w{0,20} is a view",
    "static-graph-no-sync": r"expect_autograd_hooks_",
    "sync-batchnorm-on-cpu": r"SyncBatchNorm layers only work with|SyncBatchNorm expected input tensor to be on",
    "new-flag": r"""unexpected keyword argument \\?['"]forward_sync_buffers""",
    "old-flag": r"broadcast_buffers`? is deprecated",
    "unequal-models": r"expects same model across all ranks|appears not to match sizes",
    "unequal-sizes": r"op\.preamble\.length <= op\.nbytes|Received data size doesn.t match",
    "timeout": r"collective operation timeout|Timed out waiting \d+ms for (?:send|recv)",
    "lost-peer": r"Connection (?:closed|reset) by peer|remote process exited",
    "socket-timeout": r"Timed out waiting|Operation timed out|pair closure",
    "socket-closed": r"Broken pipe|Read error \[|Socket (?:unexpectedly )?closed",
    "no-gloo-device": r"unsupported gloo device",
    "launcher": r"ChildFailedError|ProcessExitedException",
    "anomaly": r"Error detected in ([\w:]{1,80})\.",
    "not-a-number": r"returned nan values",
}


class InPlaceError(NamedTuple):
    """What torch's in-place error says of its tensor."""

    shape: list[int] | None
    version: int
    expected: int

    @property
    def versions(self) -> str:
        """The two versions, in the words of torch's message."""
        return f"is at version {self.version}; expected version {self.expected}"


def says(message: str | None, *kinds: str) -> bool:
    """Whether `message` holds any of these kinds of MESSAGES."""
    return any(re.search(MESSAGES[kind], message or "", re.I) for kind in kinds)


def parse_inplace_error(message: str | None) -> InPlaceError | None:
    versions = re.search(VERSIONS, message or "")
    if versions is None:
        return None
    tensor = re.search(f"{TENSOR} $", versions.string[: versions.start()])
    shape = [int(size) for size in tensor[2].split(",") if size] if tensor else None
    return InPlaceError(shape, int(versions[1]), int(versions[2]))


def is_inplace_error(message: str | None) -> bool:
    return says(message, "inplace")


def is_collective_timeout(message: str | None) -> bool:
    return says(message, "timeout", "socket-timeout")


def is_lost_peer(message: str | None) -> bool:
    """Whether the error only says that another rank left first."""
    return says(message, "lost-peer", "socket-closed")


def is_peers_fault(message: str | None) -> bool:
    """Whether a collective failed because another rank never came, had left, or had a different model."""
    return is_collective_timeout(message) or is_lost_peer(message) or says(message, "unequal-models")


def cure_for(message: str | None) -> str | None:
    """Gives advice if the error comes from the installed PyTorch, and not from the program."""
    if not says(message, "no-gloo-device"):
        return None
    return (
        "This build of PyTorch cannot start Gloo, so no DDP program can run on it. "
        "The Windows builds of 2.8, 2.9 and 2.10 have this fault. Install a release that works:\n"
        "  python -m pip install torch==2.7.1 torchvision==0.22.1"
    )
