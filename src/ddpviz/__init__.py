"""Run real DistributedDataParallel ranks, and see what overwrote a tensor that backward needed."""

import sys

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, so `import ddpviz` loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "ipykernel" in sys.modules:
    from ddpviz.launch.caller import warm_up

    warm_up.in_kernel()
