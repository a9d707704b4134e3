"""A tensor of 256 MB, between the notebook and local ranks. Every copy's CRC is checked."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..arena import Arena, timed
from ..contenders import Contender
from ..contenders.base import expect
from ..results import BEST_PEER, Ratio, Row

MB = 256
TITLES = ("Pull from 1 rank", "Push to 1 rank", "Push to 4 ranks")
NOTE = "The tensor counts once, however many ranks get it."
_MAKE = f"import torch, zlib; sent = torch.rand({MB * 10**6 // 4})"
_CRC = "None if tensor is None else __import__('zlib').crc32(tensor.numpy())"


def measure(arena: Arena) -> list[Row]:
    target = (Ratio(BEST_PEER, at_least=2),)
    rows = [Row(f"{title}, {MB} MB", "MB/s", target) for title in TITLES]
    rows[-1].note = NOTE
    held = arena.held("transfer", 4, rows)
    for _ in arena.rounds(3):
        for name in arena.turns(arena.contested(held, rows), rows):
            with arena.turn(name, rows):
                move(held[name], rows)
    return rows


def move(contender: Contender, rows: Sequence[Row]) -> None:
    """Adds a sample to each of the rows of `TITLES`."""
    pull, push_to_one, push_to_all = rows
    kernel, name = contender.kernel, contender.name
    kernel.run(_MAKE)
    crc = kernel.evaluate("zlib.crc32(sent.numpy())")
    for row, others in ((push_to_all, crc), (push_to_one, None)):
        _drop(contender)
        seconds = timed(partial(contender.push, everywhere=row is push_to_all))
        expect("a push", contender.values(_CRC), [others] * (contender.ranks - 1) + [crc])
        row.add(name, MB / seconds)
    kernel.run("del sent")
    kernel.family.settle()
    seconds = timed(contender.pull)
    expect("a pull", kernel.evaluate("zlib.crc32(received.numpy())"), crc)
    pull.add(name, MB / seconds)
    kernel.run("del received")
    _drop(contender)


def _drop(contender: Contender) -> None:
    contender.run("tensor = None")
    contender.tidy()
    contender.kernel.family.settle()
