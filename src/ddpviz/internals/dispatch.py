"""The dispatcher's modes, which see the operations that C++ makes too."""

from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

undispatched = _disable_current_modes
