"""Sends a program's writes to a scratch folder, where its own reads find them. It does not import torch.

The user's files are never opened for writing, so there is nothing to put back after a kill.
"""

from ddpviz.emulate.scratch_files.commands import redirect_commands
from ddpviz.emulate.scratch_files.downloads import replay_downloads
from ddpviz.emulate.scratch_files.libraries import redirect_libraries
from ddpviz.emulate.scratch_files.overlay import Overlay
from ddpviz.emulate.scratch_files.standard_library import redirect_standard_library
from ddpviz.emulate.scratch_files.trackers import switch_off_trackers


def redirect_writes(scratch: str, series: str) -> None:
    """For the rest of this process. `scratch` belongs to one run, and `series` to all runs of the program."""
    overlay = Overlay(scratch, series)
    redirect_standard_library(overlay)
    redirect_libraries(overlay)
    redirect_commands(overlay)
    switch_off_trackers(scratch)
    replay_downloads(series)
