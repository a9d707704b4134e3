"""Profiles of more ranks and hosts than a test can start."""

from jupyter_spmd import Profile
from jupyter_spmd.client.diagnosis.trace_file import MAX_TRACE_BYTES, choose, origins
from jupyter_spmd.protocol.profiling import Traced
from jupyter_spmd.remote.engine.diagnosis.sampler import Activity, Sample
from jupyter_spmd.remote.engine.diagnosis.summary import summarize

MIB = 2**20


def test_a_trace_that_would_be_too_large_has_the_slow_rank_and_an_even_spread():
    assert choose(dict.fromkeys(range(64), MAX_TRACE_BYTES // 64), []) == set(range(64))
    assert choose(dict.fromkeys(range(64), MAX_TRACE_BYTES // 5), [37]) == {0, 16, 32, 37, 48}
    assert choose({0: 2 * MAX_TRACE_BYTES, 1: 2 * MAX_TRACE_BYTES}, []) == {0}


def test_a_hosts_clock_is_corrected_but_not_by_noise():
    def traced(host, skew, *delays):
        return Traced(1, host, tuple(10**6 * at + skew + late for at, late in enumerate(delays)))

    traces = [
        traced("a", 0, 0, 0, 0, 0, 0),
        traced("b", 9000, 1, 500, 1, 2, 700),
        traced("b", 9000, 400, 1, 300, 900, 1),
        traced("c", 0, 40, -30, 10, 25, -60),
    ]
    assert origins(dict(enumerate(traces))) == {"a": 0, "b": 9001, "c": 0}


def samples(is_slow=False, memory=lambda tick: 0):
    """A step takes ten ticks, of which a slow rank needs all and the others four."""
    return [
        Sample(
            tick,
            tick // 10,
            Activity.STANDING,
            "data.py:41" if is_slow and tick % 10 >= 4 else "train.py:7",
            {"world": tick // 10 + (not is_slow and tick % 10 >= 4)},
            (0, memory(tick)),
        )
        for tick in range(200)
    ]


def test_slow_ranks_share_a_finding_and_the_others_a_row():
    summary = summarize({rank: samples(rank in (8, 9)) for rank in range(512)}, [0.25])
    lines = str(Profile(**vars(summary))).splitlines()
    assert lines[0] == "ranks 8-9: 150 ms a step more in data.py:41"
    assert [line.split()[0] for line in lines[3:]] == ["8", "9", "0-7,10-511"]
    assert lines[-1].split()[1:5] == ["########............", "40%", "60%", "0%"]


def test_only_memory_that_keeps_growing_is_a_leak():
    kinds = [
        lambda tick: tick % 10 * 100 * MIB,
        lambda tick: (tick > 90) * 500 * MIB,
        lambda tick: (tick % 10 * 100 + tick // 10 * 2) * MIB,
    ]
    summary = summarize({rank: samples(memory=kind) for rank, kind in enumerate(kinds)}, [0.25])
    assert list(map(str, summary.findings)) == ["rank 2: GPU memory grows by 2.0 MiB a step"]
