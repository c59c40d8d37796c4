"""What importing torch involves. This file does not import torch, so it can be used before that."""

import sys

COMPILER = "torch._dynamo"


def remove_temporary_folder() -> None:
    """Older releases make one on import, for RPC. A process that is killed would leave it behind."""
    if folder := getattr(sys.modules.get("torch.distributed.nn.jit.instantiator"), "_TEMP_DIR", None):
        folder.cleanup()
