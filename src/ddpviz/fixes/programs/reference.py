"""The gradients that a program would have had if nothing were overwritten, and the file that keeps them."""

import io
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from ddpviz.fixes.programs.gradients import Gradients
from ddpviz.trace import BufferSync, files
from ddpviz.trace.files import StrPath

_FORMAT_KEY, _FORMAT = "ddpviz_gradients", 1


@dataclass
class Reference:
    gradients: Gradients  # the mean over the ranks
    tolerance: float
    weighs_ranks: bool
    first_weights: float | None  # rank 0's checksums
    first_input: float | None
    buffers: int  # how many the wrapped models have
    world_size: int
    max_steps: int
    buffer_sync: BufferSync
    torch_version: str
    # Only where the faulty program does not settle when the buffers are broadcast, and that may matter.
    without_broadcast: Gradients | None = None

    @property
    def buffers_matter(self) -> bool:
        return self.without_broadcast is not None and self.without_broadcast is not self.gradients

    def save(self, path: StrPath) -> None:
        """Raises an OSError that names the file, if the disk is full or the file holds something else."""
        data = io.BytesIO()
        torch.save({_FORMAT_KEY: _FORMAT, **vars(self)}, data)
        files.write(path, data.getvalue(), files.GRADIENTS)


def load_reference(path: StrPath) -> Reference:
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(
            f"There is no file {file}. Make it before the edit, with: ddpviz compare --save FILE"
        )
    try:
        saved = torch.load(file, weights_only=True, map_location="cpu")
    except OSError as error:
        raise ValueError(f"Cannot read {file}: {error}") from None
    except Exception:  # torch's loader raises many kinds at a file that is not its own
        saved = None
    if not isinstance(saved, dict) or _FORMAT_KEY not in saved:
        raise ValueError(f"{file} is not a file that `ddpviz compare --save` wrote, or it is damaged.")
    if saved.pop(_FORMAT_KEY) != _FORMAT or set(saved) != {each.name for each in fields(Reference)}:
        raise ValueError(f"{file} was written by another release of ddpviz. Save it again.")
    return Reference(**saved)


def check_can_save(path: StrPath) -> None:
    """Raise a ValueError now, before the long runs, if `Reference.save` would refuse this path."""
    try:
        files.check_can_write(path, files.GRADIENTS)
    except OSError as error:
        raise ValueError(str(error)) from None
