"""A DDP training step in a cell, against the same step under torchrun.

The two take turns, and each pair of turns gives one ratio, so that slow drift cancels. A turn is
one cell, long enough to include what we do every 2 s while a cell runs. Meanwhile the other's
processes are stopped, so that neither pays for the other's idling. Both are launched several
times, because a process keeps its luck in memory layout for life.
"""

from __future__ import annotations

import math
import statistics

from ..arena import Arena
from ..contenders import Contender, Spmd, Torchrun
from ..contenders.base import expect
from ..results import US, Row, verdict

_TURN_S = 2.5
_PAIRS_A_LAUNCH = 6
SET_UP = """
import time

torch.manual_seed(rank)
layers = [part for _ in range(4) for part in (torch.nn.Linear(256, 256), torch.nn.GELU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

def step():
    inputs = torch.randn(128, 256)
    loss = (model(inputs) - inputs).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss

def train(steps):
    step()
    began = time.perf_counter()
    for _ in range(steps):
        loss = step()
    return (time.perf_counter() - began) / steps, loss.item()

outcome = train(10)
"""


def measure(arena: Arena) -> list[Row]:
    row = Row("A training step", "ms", (_within_one_percent,))
    with arena.narrowed((Spmd, Torchrun), row, "The target names torchrun alone.") as pair:
        for number in arena.rounds(2 * _PAIRS_A_LAUNCH):
            if number % _PAIRS_A_LAUNCH == 0:
                pair.clear()
                held = pair.held("step", 4, [row])
                if len(held) < 2:
                    break
                steps = _set_up(pair, held, row)
            losses = {}
            for name in sorted(held, reverse=number % 2 == 1):
                if row.failed:
                    return [row]
                (other,) = (held[each] for each in held if each != name)
                with pair.turn(name, [row]), other.kernel.family.frozen():
                    held[name].run(f"outcome = train({steps})")
                    seconds, losses[name] = zip(*held[name].values("outcome"), strict=True)
                    row.add(name, 1e3 * statistics.mean(seconds))
            if not row.failed:
                with pair.turn(US, [row]):
                    expect("training", losses[US], losses[Torchrun.name])
    return [row]


def _set_up(pair: Arena, held: dict[str, Contender], row: Row) -> int:
    """Returns the steps in a turn."""
    seconds = _TURN_S
    for name, contender in held.items():
        with pair.turn(name, [row]):
            contender.run(SET_UP)
            seconds = min(seconds, contender.values("outcome")[0][0])
    return math.ceil(_TURN_S / seconds)


def _within_one_percent(row: Row) -> str:
    if row.median(Torchrun.name) is None:
        return "not judged without torchrun"
    pairs = zip(row.samples[US], row.samples[Torchrun.name], strict=True)
    ratio, low, high = paired_ratio([ours / theirs for ours, theirs in pairs])
    figure = f"{ratio:.3f} of torchrun (≤ 1.01), 95% interval {low:.3f} to {high:.3f}"
    return verdict(ratio <= 1.01, figure + ", so within the noise" * (low <= 1.01 < high))


def paired_ratio(ratios: list[float]) -> tuple[float, float, float]:
    """The Hodges-Lehmann estimate and its 95% interval, which a few disturbed turns do not move."""
    count = len(ratios)
    means = sorted(math.sqrt(a * b) for at, a in enumerate(ratios) for b in ratios[at:])
    if count < 6:  # too few for any interval to reach 95%
        return statistics.median(means), 0, math.inf
    deviation = math.sqrt(count * (count + 1) * (2 * count + 1) / 24)
    outside = max(0, math.floor(len(means) / 2 - 1.96 * deviation))
    return statistics.median(means), means[outside], means[-1 - outside]
