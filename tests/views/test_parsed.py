"""The calls, backward passes and phrases that diagnosis and the pictures share."""

import pytest
from msgspec.structs import replace
from support.shown_runs import shown

from ddpviz.trace import events as ev
from ddpviz.trace import phrases
from ddpviz.trace.parsed import parse


def rank_0(name):
    return parse(shown(name).trace).ranks[0]


def test_a_call_under_no_sync_prepares_nothing_and_the_next_call_skips_its_broadcast():
    first, second, third, _ = rank_0("no_sync").model_calls
    assert (first.sync.call, first.context, first.prepares_all_reduce) == (1, "no_sync", False)
    assert (second.sync, second.broadcast_due, second.previous_context) == (None, False, "no_sync")
    assert second.prepares_all_reduce and second.has_ended and third.sync is not None


def test_the_flag_follows_from_the_calls_where_a_trace_does_not_hold_it():
    trace = shown("teacher").trace
    events = trace.ranks[0].events
    without = [replace(each, broadcast_due=None) if isinstance(each, ev.Forward) else each for each in events]
    (rank,) = parse(replace(trace, ranks=[replace(trace.ranks[0], events=without)])).ranks
    recorded = [event.broadcast_due for event in events if isinstance(event, ev.Forward)]
    assert [call.broadcast_due for call in rank.model_calls] == recorded == [True, False, False, False]


def test_a_call_through_module_neither_broadcasts_nor_prepares():
    rank = rank_0("bypass")
    (call,), (backward,) = rank.model_calls, rank.backwards
    assert call.sync is None and not call.prepares_all_reduce
    assert not backward.reduction_of(call.forward.module).armed and rank.steps[0].unsynced


def test_a_backward_holds_its_calls_its_conflicts_and_its_graph():
    (backward,) = rank_0("bump").backwards
    assert [call.forward.call for call in backward.calls] == [1, 2] and backward.graph.nodes
    raised = next(conflict for conflict in backward.conflicts if conflict.fate == "raised")
    assert raised.save in backward.calls[0].buffer_saves
    assert raised.decisive_write.index == backward.calls[1].sync.index


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([1], "rank 1"),
        ([0, 1], "ranks 0 and 1"),
        ([1, 2, 3], "ranks 1 to 3"),
        ([0, 5, 2], "ranks 0, 5 and 2"),
    ],
)
def test_only_consecutive_ranks_become_a_range(ranks, words):
    assert phrases.named_ranks(ranks) == words


def test_a_list_is_cut_only_where_that_hides_several_items():
    assert phrases.listed("abcd") == "a, b, c and d"
    assert phrases.listed("abc", most=1, quote="`") == "`a` and 2 more"
