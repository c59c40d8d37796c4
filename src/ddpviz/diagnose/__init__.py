"""Pure functions from a Trace to findings. Nothing here imports torch."""

from ddpviz.diagnose.checkpoints import checkpoint_findings
from ddpviz.diagnose.collectives import collective_findings
from ddpviz.diagnose.coverage import checked, limits, missing_ranks
from ddpviz.diagnose.cut_collectives import cut_collective_findings
from ddpviz.diagnose.divergence import divergence_findings
from ddpviz.diagnose.examples import example_findings
from ddpviz.diagnose.non_finite import find_non_finite, non_finite_findings
from ddpviz.diagnose.reducer import reducer_findings
from ddpviz.diagnose.refused_writes import refused_write_findings
from ddpviz.diagnose.weights import compare_weights
from ddpviz.diagnose.writes import write_findings
from ddpviz.trace import Diagnosis, Trace
from ddpviz.trace.messages import is_inplace_error
from ddpviz.trace.parsed import parse

_MOST_SERIOUS_FIRST = ("error", "wrong", "note")


def diagnose(trace: Trace) -> Diagnosis:
    trace = parse(trace)
    non_finite = list(find_non_finite(trace))
    moments = {(each.rank, each.history.number, each.position): each.reading.moment for each in non_finite}
    comparison = compare_weights(trace, moments)
    of_reducers, writes = reducer_findings(trace), write_findings(trace)
    others = [
        *refused_write_findings(trace),
        *of_reducers,
        *collective_findings(trace),
        *checkpoint_findings(trace),
        *divergence_findings(trace, comparison, of_reducers, writes),
    ]
    others += non_finite_findings(trace, non_finite, comparison, others)
    others += [*example_findings(trace), *cut_collective_findings(trace)]
    findings = sorted(writes + others, key=lambda finding: _MOST_SERIOUS_FIRST.index(finding.severity))
    # The user's code may have caught torch's error, and raised another while it handled that one.
    was_handling_it = trace.failed is not None and is_inplace_error(trace.failed.traceback)
    suspects = findings if was_handling_it else others
    explained = is_inplace_error(trace.error) or any(finding.severity == "error" for finding in suspects)
    unseen = [*limits(trace, findings, comparison), *missing_ranks(trace), *trace.remarks]
    is_result = trace.outcome in ("ok", "interrupted") or explained
    return Diagnosis(findings, unseen, is_result, checked(trace, comparison))
