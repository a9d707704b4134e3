"""Who is stuck, from ledgers such as NCCL's ranks would report."""

from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.output.stacks import group_stacks
from jupyter_spmd.remote.hub.recovery.diagnosis import doomed, in_step, waits
from jupyter_spmd.remote.messages.recovery import Ledger, Tally


def tally(members, collectives=0, **counts):
    return Tally(str(members), "nccl", frozenset(members), collectives, **counts)


def stuck(ledgers, gone):
    found = doomed(waits({r: Ledger(tuple(t)) for r, t in enumerate(ledgers)}), frozenset(gone))
    return {rank: set(wait.peers) for rank, wait in found.items()}


@given(st.lists(st.integers(0, 3), min_size=2, max_size=6), st.sets(st.integers(0, 1)))
def test_a_rank_is_stuck_exactly_if_it_is_ahead_of_one_that_has_gone(counts, gone):
    ledgers = [[tally(range(len(counts)), count)] for count in counts]
    ahead = {r for r, n in enumerate(counts) if any(counts[each] < n for each in gone)}
    assert stuck(ledgers, gone).keys() == ahead - gone
    assert in_step({r: Ledger(tuple(t)) for r, t in enumerate(ledgers)}) == (len(set(counts)) == 1)


def test_being_stuck_spreads_through_other_groups():
    ledgers = [[tally([0, 1])], [tally([0, 1], 1), tally([1, 2])], [tally([1, 2], 1)]]
    assert stuck(ledgers, gone={0}) == {1: {0}, 2: {1}}


def test_receives_that_are_posted_early_are_not_stuck():
    ledgers = [[tally([0, 1], received=((1, 1),))], [tally([0, 1], received=((0, 1),))], []]
    assert stuck(ledgers, gone={2}) == {}


def test_a_rank_that_has_done_its_part_and_destroyed_the_group_holds_nobody_up():
    assert stuck([[tally([0, 1], 5, destroyed=True)], [tally([0, 1], 5)]], gone={0}) == {}


def test_a_receive_from_any_source_is_stuck_only_once_all_sources_have_gone():
    ledgers = [[tally([0, 1, 2], listening=1)], [tally([0, 1, 2])], [tally([0, 1, 2])]]
    assert stuck(ledgers, gone={1}) == {}
    assert stuck(ledgers, gone={1, 2}) == {0: {1, 2}}


def test_a_report_of_many_different_stacks_stays_short():
    report = group_stacks({rank: (f"line {max(rank, 500)}",) for rank in range(512)})
    assert report.startswith("[0-500]\n    line 500\n[501]\n")
    assert report.endswith("[506-511] are elsewhere")
