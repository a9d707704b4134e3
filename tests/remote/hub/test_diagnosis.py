"""Who is stuck, from counters such as NCCL's ranks would report."""

from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.output.stacks import group_stacks
from jupyter_spmd.remote.engine.distributed.flight_recorder import in_brief
from jupyter_spmd.remote.hub.recovery.diagnosis import in_step, stuck, waits
from jupyter_spmd.remote.messages.recovery import GroupCounters, History, RankCounters


def group(members, collectives=0, **counts):
    return GroupCounters(str(members), "nccl", frozenset(members), collectives, **counts)


def stuck_on(counters, gone):
    found = stuck(
        waits({r: RankCounters(tuple(t)) for r, t in enumerate(counters)}), frozenset(gone)
    )
    return {rank: set(wait.peers) for rank, wait in found.items()}


@given(st.lists(st.integers(0, 3), min_size=2, max_size=6), st.sets(st.integers(0, 1)))
def test_a_rank_is_stuck_exactly_if_it_is_ahead_of_one_that_has_gone(counts, gone):
    counters = [[group(range(len(counts)), count)] for count in counts]
    ahead = {r for r, n in enumerate(counts) if any(counts[each] < n for each in gone)}
    assert stuck_on(counters, gone).keys() == ahead - gone
    assert in_step({r: RankCounters(tuple(t)) for r, t in enumerate(counters)}) == (
        len(set(counts)) == 1
    )


def test_being_stuck_spreads_through_other_groups():
    counters = [[group([0, 1])], [group([0, 1], 1), group([1, 2])], [group([1, 2], 1)]]
    assert stuck_on(counters, gone={0}) == {1: {0}, 2: {1}}


def test_receives_that_are_posted_early_are_not_stuck():
    counters = [[group([0, 1], received=((1, 1),))], [group([0, 1], received=((0, 1),))], []]
    assert stuck_on(counters, gone={2}) == {}


def test_a_rank_that_has_done_its_part_and_destroyed_the_group_holds_nobody_up():
    assert stuck_on([[group([0, 1], 5, destroyed=True)], [group([0, 1], 5)]], gone={0}) == {}


def test_a_receive_from_any_source_is_stuck_only_once_all_sources_have_gone():
    counters = [[group([0, 1, 2], listening=1)], [group([0, 1, 2])], [group([0, 1, 2])]]
    assert stuck_on(counters, gone={1}) == {}
    assert stuck_on(counters, gone={1, 2}) == {0: {1, 2}}


def test_a_report_of_many_different_stacks_stays_short():
    report = group_stacks({rank: (f"line {max(rank, 500)}",) for rank in range(512)})
    assert report.startswith("[0-500]\n    line 500\n[501]\n")
    assert report.endswith("[506-511] are elsewhere")


def test_a_digest_shows_a_clash_that_is_too_old_for_the_brief_history():
    def rank(*calls):
        whole = History("[0, 1]/nccl", 1, (*calls, *["barrier"] * 100))
        return RankCounters((group([0, 1], len(whole.calls)),), histories=(in_brief(whole),))

    assert in_step({0: rank("all_reduce of 1 Float"), 1: rank("all_reduce of 1 Float")})
    assert not in_step({0: rank("all_reduce of 1 Float"), 1: rank("all_reduce of 2 Float")})
