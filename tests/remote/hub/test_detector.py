"""The detector's decisions, from probes such as ranks would answer."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.remote.hub.recovery import cells_apart, detector, outcome, queues
from jupyter_spmd.remote.hub.recovery.detector import (
    AtRest,
    Hold,
    ProbeInDetail,
    Situation,
    Unblock,
)
from jupyter_spmd.remote.hub.recovery.idle_times import IdleTimes
from jupyter_spmd.remote.messages.recovery import (
    GroupCounters,
    History,
    Operation,
    ProbeResult,
    RankCounters,
)

ALL = frozenset(range(3))


def on_gpu(rank, started, finished=None, calls=(), counters=None, **fields):
    """A rank in one NCCL group of all, which has `started` collectives."""
    counts = GroupCounters("0", "nccl", ALL, started, timeout=60, is_queued=True)
    done = started if finished is None else finished
    left = (Operation(counts.channel, done + 1, "all_reduce"),) if done < started else ()
    histories = (History(counts.channel, 1, tuple(calls)),) if calls else ()
    counters = RankCounters((counts,), histories=histories, **counters or {})
    return ProbeResult(rank, counters, 0, next_up=left, unfinished=left, **fields)


def on_cpu(rank, started):
    return ProbeResult(
        rank, RankCounters((GroupCounters("0", "gloo", ALL, started),)), 0, call="all_reduce"
    )


def situation(*seen, gone=(), rest=5.0, **fields):
    fields = {"in_detail": True, "still_for": dict.fromkeys(ALL, rest)} | fields
    return Situation({each.rank: each for each in seen}, ALL, frozenset(gone), **fields)


def test_gloos_ranks_are_unblocked_without_a_look_in_detail():
    seen = on_cpu(0, 2), on_cpu(1, 1), on_cpu(2, 2)
    decision = detector.decide(situation(*seen, gone={1}, rest=0, in_detail=False))
    assert (decision.stuck.keys(), decision.affected) == ({0, 2}, set())


def test_a_rank_at_its_own_work_is_waited_for():
    seen = on_cpu(0, 2), on_cpu(1, 1), on_cpu(2, 1)
    decision = detector.decide(situation(*seen, gone={1}, still_for={0: 9, 1: 9}))
    assert (type(decision), decision.waiting) == (Hold, {0})


def test_nothing_is_aborted_before_a_look_at_the_queues():
    seen = on_gpu(0, 2), on_gpu(1, 1), on_gpu(2, 2)
    assert detector.decide(situation(*seen, gone={1}, in_detail=False)) == ProbeInDetail()


def test_a_call_that_may_be_work_is_given_its_time():
    seen = on_gpu(0, 2, 1, settle_time=1), on_gpu(1, 1), on_gpu(2, 2, 1)
    assert isinstance(detector.decide(situation(*seen, gone={1}, rest=0.5)), Hold)
    assert detector.decide(situation(*seen, gone={1}, rest=1)).affected == {0, 2}


@pytest.mark.parametrize(("interrupts", "expected"), [(0, Hold), (1, Hold), (2, Unblock)])
def test_a_matched_collective_is_aborted_only_at_a_second_interrupt(interrupts, expected):
    seen = on_gpu(0, 2, 0), on_gpu(1, 1), on_gpu(2, 2, 1)
    asked = situation(*seen, gone={1}, interrupts=dict.fromkeys(ALL, interrupts))
    assert type(detector.decide(asked)) is expected


def test_an_interrupt_in_a_long_kernel_aborts_nothing():
    seen = (on_gpu(rank, 4) for rank in ALL)
    assert isinstance(detector.decide(situation(*seen, interrupts=dict.fromkeys(ALL, 1))), Hold)


def test_the_timeout_covers_matched_collectives_but_not_a_debuggers_pause():
    seen = [on_gpu(rank, 1, 0) for rank in ALL]
    assert isinstance(detector.decide(situation(*seen, rest=61, unpaused_for=5)), Hold)
    assert all(wait.timed_out for wait in detector.decide(situation(*seen, rest=61)).stuck.values())


def test_ranks_that_all_wait_at_the_cells_end_count_as_gone():
    def ahead_in_its_own_group(rank):
        per_group = (
            GroupCounters(str(n), "nccl", ALL, int(n == rank), is_queued=True) for n in ALL
        )
        return ProbeResult(rank, RankCounters(tuple(per_group)), 0, is_draining=True)

    assert detector.decide(situation(*map(ahead_in_its_own_group, ALL))).stuck.keys() == ALL


def test_a_clash_that_has_finished_is_found_after_the_task():
    seen = [on_gpu(r, 2, calls=["barrier", f"all_reduce of {8 if r else 4} Float"]) for r in ALL]
    decision = detector.decide_after_task(situation(*seen, gone=ALL))
    assert decision.stuck[0].clash == ("all_reduce of 4 Float", "all_reduce of 8 Float")
    assert (decision.affected, decision.misled) == (ALL, set())
    (history,) = seen[1].counters.histories
    stepped = replace(seen[1].counters, histories=(replace(history, stepped_after=2),))
    seen[1] = replace(seen[1], counters=stepped)
    assert detector.decide_after_task(situation(*seen, gone=ALL)).misled == {1}


def test_after_a_task_the_gpus_are_waited_for():
    busy = [on_gpu(rank, 1, counters={"gpu_busy": rank == 2}) for rank in ALL]
    assert "rank 2" in detector.decide_after_task(situation(*busy, gone=ALL)).why
    idle = [on_gpu(rank, 1) for rank in ALL]
    assert detector.decide_after_task(situation(*idle, gone=ALL)) == AtRest()


GROUPS = {"all": ALL, "low": frozenset({0, 1}), "high": frozenset({1, 2})}


@given(st.lists(st.sampled_from(list(GROUPS)), max_size=8), st.data())
def test_a_gpu_is_moving_exactly_if_its_next_collective_will_finish(order, data):
    """Ranks queue a part of one program. A GPU runs its queue in order, and lags at random."""
    whole = [[at for at, group in enumerate(order) if rank in GROUPS[group]] for rank in ALL]
    queued = [steps[: data.draw(st.integers(0, len(steps)))] for steps in whole]
    will_finish = set()
    for at, group in enumerate(order):
        earlier = (step for rank in GROUPS[group] for step in whole[rank] if step < at)
        if all(at in queued[rank] for rank in GROUPS[group]) and will_finish.issuperset(earlier):
            will_finish.add(at)
    has_finished = {at for at in will_finish if at < data.draw(st.shared(st.integers(0, 8)))}

    def result(rank):
        counts = {group: sum(order[at] == group for at in queued[rank]) for group in GROUPS}
        per_group = [
            GroupCounters(g, "nccl", GROUPS[g], counts[g]) for g in GROUPS if rank in GROUPS[g]
        ]
        left = [
            Operation(f"{order[at]}/nccl", order[: at + 1].count(order[at]), "all_reduce")
            for at in queued[rank]
            if at not in has_finished
        ]
        oldest = tuple({each.channel: each for each in reversed(left)}.values())
        return ProbeResult(
            rank, RankCounters(tuple(per_group)), next_up=tuple(left[:1]), unfinished=oldest
        )

    found = queues.analyse({rank: result(rank) for rank in ALL}, {})
    heads = {r: at for r in ALL for at in reversed(queued[r]) if at not in has_finished}
    assert found.moving >= {rank for rank, at in heads.items() if at in will_finish}
    # One that is bound to get stuck may count as moving, but only while another really is.
    assert bool(found.moving) == any(at in will_finish for at in heads.values())
    assert found.moving | found.blocked.keys() == heads.keys()


def test_stillness_starts_again_with_any_change():
    idle_times, seen = IdleTimes(), {0: on_cpu(0, 1), 1: on_cpu(1, 1)}
    for now, probe in zip(itertools.count(), [seen, seen, seen | {1: on_cpu(1, 2)}]):
        idle_times.note(probe, now)
    assert idle_times.durations(5) == {0: 4}


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("gpu_error", "assert", "CUDA failed on rank 1"),
        ("aborting", True, "NCCL's abort has not returned on rank 1"),
        ("gpu_busy", True, "the GPU has not finished its work on rank 1"),
    ],
)
def test_healing_is_not_tried_behind_a_gpu_that_is_lost(field, value, cause):
    all_counters = {0: RankCounters(), 1: RankCounters(**{field: value})}
    assert outcome.plan_healing(all_counters, frozenset(), rebuild=True).hopeless == cause


def receiving(rank, peer):
    counts = GroupCounters("0", "gloo", ALL, 0, received=((peer, 1),))
    return ProbeResult(rank, RankCounters((counts,)), 0, call="recv")


@pytest.mark.parametrize(
    ("cell", "expected"), [(None, Unblock), ({0}, Hold), ({0, 1}, Unblock), ({0, 2}, Hold)]
)
def test_only_a_background_rank_may_wait_for_an_idle_peer_outside_its_cell(cell, expected):
    seen = receiving(0, 1), on_cpu(1, 0), on_cpu(2, 0)
    in_background = {0: frozenset(cell)} if cell else {}
    decision = detector.decide(situation(*seen, gone={1, 2}, in_background=in_background))
    assert type(decision) is expected


def test_a_cell_is_unblocked_alone_unless_it_waits_in_a_wider_group():
    def rank(number, own, world):
        groups = GroupCounters("1", "gloo", pair, own), GroupCounters("0", "gloo", ALL, world)
        return ProbeResult(number, RankCounters(groups[number == 2 :]), 0, call="all_reduce")

    pair = frozenset({0, 1})
    scopes, at_work = [pair, frozenset({2})], {"gone": {1}, "still_for": {0: 9, 1: 9}}
    inside = situation(rank(0, 1, 0), rank(1, 0, 0), rank(2, 0, 0), **at_work)
    assert cells_apart.decide(inside, scopes).scope == pair
    across = situation(rank(0, 0, 1), rank(1, 0, 0), rank(2, 0, 0), **at_work)
    assert type(cells_apart.decide(across, scopes)) is Hold
