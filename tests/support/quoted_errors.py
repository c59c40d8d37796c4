"""One line of torch's for each kind in the catalogue, as a user would paste it. Some need GPUs or Windows."""

QUOTED = {
    "inplace": "RuntimeError: one of the variables needed for gradient computation",
    "ready-twice": "RuntimeError: Expected to mark a variable ready only once. This error is caused by",
    "unfinished-reduction": "Expected to have finished reduction in the prior iteration before starting",
    "unused-output": "Expected to have finished reduction in the prior iteration before starting a new one. "
    "This error indicates that your module has parameters that were not used in producing loss. "
    "Since `find_unused_parameters=True` is enabled, this likely  means that not all `forward` outputs",
    "graph-changed": "RuntimeError: Your training graph has changed in this iteration",
    "second-backward": "RuntimeError: Trying to backward through the graph a second time",
    "leaf": "RuntimeError: a leaf Variable that requires grad is being used in an in-place operation.",
    "view": "is a view and is being modified inplace",
    "hook-view": "Output 0 of BackwardHookFunctionBackward is a view and is being modified inplace.",
    "static-graph-no-sync": "RuntimeError: expect_autograd_hooks_ INTERNAL ASSERT FAILED",
    "sync-batchnorm-on-cpu": "ValueError: SyncBatchNorm layers only work with GPU modules",
    "new-flag": "TypeError: __init__() got an unexpected keyword argument 'forward_sync_buffers'",
    "old-flag": "FutureWarning: `broadcast_buffers` is deprecated",
    "unequal-models": "DDP expects same model across all ranks, but Rank 0 has 2 params",
    "unequal-sizes": "[enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 32 vs 16",
    "timeout": "Timed out waiting 1800000ms for recv operation to complete",
    "lost-peer": "Read error [127.0.0.1]:40312: Connection reset by peer",
    "socket-timeout": "RuntimeError: Application timeout caused pair closure",
    "socket-closed": "RuntimeError: Broken pipe",
    "no-gloo-device": "RuntimeError: makeDeviceForHostname(): unsupported gloo device",
    "launcher": "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
    "anomaly": "UserWarning: Error detected in NativeBatchNormBackward0. Traceback of forward call",
    "not-a-number": "RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output.",
}
