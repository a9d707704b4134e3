"""Memory and GPU use, pooled on each node and again by the hub."""

from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd.protocol.codec import decode, encode
from jupyter_spmd.protocol.events import RankState
from jupyter_spmd.protocol.messages import RankStatus, StatusReport
from jupyter_spmd.protocol.usage import Band, pool


def pooled(mebibytes, per_node=8):
    statuses = [
        RankStatus(rank, "node", RankState.RUNNING, memory=size and size << 20)
        for rank, size in enumerate(mebibytes)
    ]
    nodes = [statuses[first : first + per_node] for first in range(0, len(statuses), per_node)]
    usage = pool([pool([StatusReport(tuple(node)).usage()]) for node in nodes])
    return decode(encode(StatusReport((), pooled=usage))).message.usage()


@given(st.lists(st.none() | st.integers(200, 300), min_size=1, max_size=60))
def test_each_known_value_is_in_one_narrow_band(sizes):
    bands = pooled(sizes).memory
    known = [rank for rank, size in enumerate(sizes) if size]
    assert sorted(rank for band in bands for rank in band.ranks) == known
    for band in bands:
        own = [sizes[rank] for rank in band.ranks]
        assert (band.low, band.high) == (min(own), max(own))
        assert band.high <= 1.05 * band.low


def test_ranks_that_use_about_as_much_are_one_band_and_a_heavy_one_stands_apart():
    sizes = [1000 + rank % 40 for rank in range(4096)]
    sizes[77] = 3000
    usage = pooled(sizes)
    others = frozenset(range(4096)) - {77}
    assert usage.memory == (Band(others, 1000, 1039), Band(frozenset({77}), 3000, 3000))
    assert usage.gpu_use == usage.gpu_memory == ()
