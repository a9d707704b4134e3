"""Laying the ranks' samples side by side, to say where their time goes. Pure functions."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ....output.wording import precise_size, precise_time
from ....protocol.findings import Finding, RankProfile
from ....protocol.profiling import Summary
from ....protocol.ranks import name_ranks
from .sampler import TICK_S, Activity, Sample

_LEAST_SAMPLES = 25  # with fewer, chance would name ranks
_LEAST_HOLD_UP = 0.2  # of the time, by which a slow rank waits less than the others
_LEAST_LEAK = 2**24
_PARTS = 4  # of the time, whose low points have to rise

Shares = dict[tuple[Activity, str], float]  # of a rank's time, by what it did and where


def summarize(samples: Mapping[int, Sequence[Sample]], step_times: Sequence[float]) -> Summary:
    slowest = defaultdict[int, dict[str, int]](dict)  # by tick, the lowest of each count
    for sample in itertools.chain(*samples.values()):
        lowest = slowest[sample.tick]
        for key, count in sample.counts.items():
            lowest[key] = min(count, lowest.get(key, count))
    shares = {rank: _shares(own, slowest) for rank, own in samples.items()}
    ranks = [_profile(rank, samples[rank], shares[rank]) for rank in sorted(samples)]
    step_time = statistics.median(step_times) if step_times else None
    seconds = max(map(_seconds, samples.values()))
    judged = [each for each in ranks if len(samples[each.rank]) >= _LEAST_SAMPLES]
    found = (*_slow_ranks(judged, shares, step_time), *_leaks(judged, step_time))
    return Summary(tuple(ranks), found, seconds, step_time)


def _seconds(samples: Sequence[Sample]) -> float:
    return (samples[-1].tick - samples[0].tick + 1) * TICK_S


def _shares(samples: Sequence[Sample], slowest: Mapping[int, Mapping[str, int]]) -> Shares:
    seen = Counter[tuple[Activity, str]]()
    for sample in samples:
        if (activity := Activity(sample.activity)) is Activity.STANDING:
            is_ahead = any(n > slowest[sample.tick][key] for key, n in sample.counts.items())
            activity = Activity.WAITING if is_ahead else Activity.COMPUTING
        seen[activity, sample.place] += 1
    return {key: count / len(samples) for key, count in seen.items()}


def _work(shares: Shares) -> Shares:
    return {key: share for key, share in shares.items() if key[0] is not Activity.WAITING}


def _profile(rank: int, samples: Sequence[Sample], shares: Shares) -> RankProfile:
    computing, waiting, loading = (
        sum(share for (activity, _), share in shares.items() if activity is wanted)
        for wanted in (Activity.COMPUTING, Activity.WAITING, Activity.LOADING)
    )
    work = _work(shares)
    busiest = max(work, key=work.__getitem__)[1] if work else ""
    host, gpu = samples[-1].memory
    growths = [_growth(_low_points(samples, at)) / _seconds(samples) for at in (0, 1)]
    return RankProfile(
        rank, computing, waiting, loading, busiest, host, growths[0], gpu, growths[1]
    )


def _low_points(samples: Sequence[Sample], kind: int) -> list[int]:
    """Of each step, if the loop takes any."""
    if not samples[-1].step:
        return [each.memory[kind] for each in samples]
    steps = itertools.groupby(samples, lambda each: each.step)
    return [min(each.memory[kind] for each in step) for _, step in steps]


def _growth(sizes: Sequence[int]) -> float:
    """Over the whole time. One jump is none, nor is what the first few steps allocate."""
    if (length := len(sizes) // _PARTS) < 2:
        return 0
    lows = [min(sizes[at * length :][:length]) for at in range(_PARTS)]
    rises, total = [b - a for a, b in itertools.pairwise(lows)], lows[-1] - lows[0]
    is_leak = total >= _LEAST_LEAK and min(rises) >= total / (3 * len(rises))
    return total * len(sizes) / (length * len(rises)) if is_leak else 0


def _slow_ranks(
    ranks: Sequence[RankProfile], shares: Mapping[int, Shares], step_time: float | None
) -> Iterator[Finding]:
    """Those for which the others wait, with the line in which they work longer than those."""
    by_wait = sorted(ranks, key=lambda each: each.waiting)
    usual = by_wait[len(ranks) * 3 // 4].waiting if ranks else 0
    slow = [each.rank for each in by_wait if each.waiting < usual - _LEAST_HOLD_UP]
    others = [shares[each.rank] for each in ranks if each.waiting >= usual - _LEAST_HOLD_UP]
    typical = {
        key: statistics.median(each.get(key, 0) for each in others)
        for key in {key for rank in slow for key in shares[rank]}
    }
    by_line = defaultdict[tuple[Activity, str], dict[int, float]](dict)
    for rank in slow:
        more = {key: share - typical[key] for key, share in _work(shares[rank]).items()}
        line = max(more, key=more.__getitem__)
        by_line[line][rank] = more[line]
    for (activity, place), of_rank in by_line.items():
        share = statistics.median(of_rank.values())
        amount = share * step_time if step_time else None
        much = f"{precise_time(amount)} a step" if amount else f"{share:.0%} of the time"
        text = f"{name_ranks(of_rank)}: {much} more in {place or 'a library'}"
        text += ", loading data" * (activity is Activity.LOADING)
        yield Finding("slow", place, frozenset(of_rank), text, amount)


def _leaks(ranks: Sequence[RankProfile], step_time: float | None) -> Iterator[Finding]:
    for name, field in (("GPU memory", "gpu_memory_growth"), ("memory", "memory_growth")):
        if rates := {each.rank: rate for each in ranks if (rate := getattr(each, field))}:
            grown = statistics.median(rates.values()) * (step_time or 1)
            much = f"{precise_size(grown)} a {'step' if step_time else 'second'}"
            text = f"{name_ranks(rates)}: {name} grows by {much}"
            yield Finding("leak", name, frozenset(rates), text, grown if step_time else None)
