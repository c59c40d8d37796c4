"""Events, findings and their JSON. Plain data: nothing here imports torch."""

from ddpviz.trace.event_log import EventLog
from ddpviz.trace.findings import Cause, Diagnosis, Finding, Fix, Focus, Severity
from ddpviz.trace.storage import TraceError
from ddpviz.trace.trace import BufferSync, Outcome, RankTrace, Trace

__all__ = [
    "BufferSync",
    "Cause",
    "Diagnosis",
    "EventLog",
    "Finding",
    "Fix",
    "Focus",
    "Outcome",
    "RankTrace",
    "Severity",
    "Trace",
    "TraceError",
]
