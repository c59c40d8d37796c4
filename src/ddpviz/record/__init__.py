"""Runs inside a rank, and turns what torch does into events. Start with recorder.py and state.py."""

from ddpviz.record.recorder import Recorder
from ddpviz.record.step_limit import StepLimit

__all__ = ["Recorder", "StepLimit"]
