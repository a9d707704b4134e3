"""What the user is told to do about the models, from what the ranks have found in them."""

from jupyter_spmd.remote.hub.recovery.advice import advise, buffers_to_sync
from jupyter_spmd.remote.messages.recovery import Inspection, RankCounters, Replica

NONE = frozenset()


def advice(*found, affected=NONE):
    counters = {each.rank: RankCounters() for each in found}
    return "\n".join(advise(counters, {each.rank: each for each in found}, affected, NONE))


def holding(rank, *checksums, **traits):
    return Inspection(rank, tuple(Replica("0/0/8", c, ("model",), **traits) for c in checksums))


def test_schedulers_of_earlier_runs_do_not_count():
    said = advice(Inspection(0, epochs=(5, 3)), Inspection(1, epochs=(2, 5)))
    assert "out of step: [1] 2, [0] 3." in said


def test_the_source_of_a_repair_is_finite_and_had_nothing_aborted():
    assert "rank 0's state" in advice(holding(0, 1), holding(1, 2))
    assert "rank 1's state" in advice(holding(0, 1), holding(1, 2), affected=frozenset({0}))
    assert "rank 1's state" in advice(holding(0, 1, is_finite=False), holding(1, 2))
    spoilt = holding(0, 1, is_finite=False), holding(1, 2, is_finite=False)
    assert advice(*spoilt).endswith("Load a checkpoint, or run %spmd_resume, before you train on.")


def test_buffers_are_synced_only_if_every_rank_would_join_in():
    def models(*held):
        found = {r: holding(r, *[1] * n, shares_buffers_with=2) for r, n in enumerate(held)}
        return buffers_to_sync(found)

    assert (models(1, 1), models(1, 2), models(1, 0)) == (("0/0/8",), (), ())
