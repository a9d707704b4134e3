"""Comparing replicas: by their digests first, and then by samples of those that differ.

Each rank posts, and one rank reads what all have posted.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ....output.findings import in_brackets, in_order, not_finite_on, with_amount
from ....protocol.codec import from_fields
from ....protocol.diffs import MAX_FINDINGS, Compared, CompareDigests
from ....protocol.findings import Finding, Mesh
from ....protocol.ranks import name_ranks
from . import tensors
from .entries import Entries, Entry, Role
from .notes import Notes
from .posts import Posts

_SAMPLED_VALUES = 2**23  # of all tensors together; they take 64 MiB in the store
_MOST_PAIRS = 8  # that are measured for one finding
_MOST_GROUPS_NAMED = 3


class Digest(NamedTuple):
    name: str
    peers: str
    outline: str = ""  # its type and shape, or a plain value's text
    digest: int = 0
    size: int = 0
    not_finite: str = ""
    allowed: str = ""
    skipped: str = ""


def post_digests(posts: Posts, rank: int, entries: Entries) -> None:
    digests = tensors.Digests()
    listed = [_digest(entry, digests) for entry in entries.by_name.values()]
    posts.put(f"digests/{rank}", (entries.peers.mesh, listed))


def _digest(entry: Entry, digests: tensors.Digests) -> Digest:
    known = Digest(entry.name, entry.peers, allowed=entry.allowed, skipped=entry.skipped)
    if isinstance(text := entry.value, str):
        outline = text if len(text) <= 40 else f"{text[:39]}…"
        return known._replace(outline=outline, digest=zlib.crc32(ascii(text).encode()))
    try:
        values = tensors.local_values(entry.value)
    except tensors.NotComparable as why:
        return known._replace(skipped=str(why))
    with tensors.unnoticed():
        found = tensors.not_finite(values)
        is_mask = found != "NaN" and entry.role is Role.OTHER
        return known._replace(
            outline=f"{str(entry.value.dtype).removeprefix('torch.')}{list(values.shape)}",
            digest=digests.of(values),
            size=values.numel(),
            not_finite="" if is_mask else found,
        )


def post_samples(posts: Posts, rank: int, entries: Entries) -> None:
    for at, name, stride in posts.take("samples", keep=True).get(str(rank), ()):
        count = 0
        for count, chunk in enumerate(
            tensors.chunks(tensors.local_values(entries.by_name[name].value)), 1
        ):
            data = bytearray(8 * len(sample := chunk[::stride]))
            torch.frombuffer(data, dtype=torch.float64).copy_(sample)
            posts.put_bytes(f"sample/{rank}/{at}/{count}", bytes(data))
        posts.put(f"sample/{rank}/{at}", count)


@dataclass
class _Differing:
    finding: Finding
    pairs: list[tuple[int, int]]  # of ranks whose values are to be subtracted
    size: int
    is_exact: bool = True


class Comparison:
    """What the one rank knows between reading the digests and reading the samples."""

    def __init__(self, posts: Posts, call: CompareDigests) -> None:
        self._posts, self._strict, self._notes = posts, call.strict, Notes()
        self._mesh: Mesh | None = None
        self._differing, self._not_finite = list[_Differing](), list[Finding]()
        self._compared = 0
        by_name = defaultdict[str, dict[Digest, list[int]]](dict)
        for rank in sorted(call.ranks):
            mesh, listed = posts.take(f"digests/{rank}")
            self._mesh = self._mesh or (mesh and from_fields(Mesh, mesh))
            for each in map(Digest._make, listed):
                by_name[each.name].setdefault(each, []).append(rank)
        for name, holders in by_name.items():
            self._compare(name, holders)
        self._measured = [each for each in self._differing if each.pairs][:MAX_FINDINGS]
        self._ask_for_samples()

    def result(self) -> Compared:
        found = in_order([*self._not_finite, *(each.finding for each in self._differing)])
        counts = len(found), self._compared, self._notes.sentences()
        return Compared(found[:MAX_FINDINGS], *counts, self._mesh, bool(self._measured))

    def _compare(self, name: str, holders: dict[Digest, list[int]]) -> None:
        if why := next((each.skipped for each in holders if each.skipped), ""):
            return self._notes.skip(name, why)
        if name.endswith(".grad") and all(each.outline == "None" for each in holders):
            return self._notes.skip(name, "there is no gradient")
        if bad := [each for each in holders if each.not_finite]:
            ranks = frozenset(rank for each in bad for rank in holders[each])
            self._not_finite.append(not_finite_on(name, name, bad[0].not_finite, ranks))
        by_peers = defaultdict[str, dict[tuple[str, int], list[int]]](dict)
        for each, ranks_of in holders.items():
            by_peers[each.peers].setdefault((each.outline, each.digest), []).extend(ranks_of)
        if all(sum(map(len, values.values())) == 1 for values in by_peers.values()):
            return self._notes.skip(name, "no two ranks hold the same part")
        self._compared += 1
        # Among peers, the value of the most ranks comes first, and counts as the right one.
        parted = [
            sorted(values.items(), key=lambda item: (-len(item[1]), min(item[1])))
            for values in by_peers.values()
            if len(values) > 1
        ]
        if not parted or bad:
            return None
        if not self._strict and (why := next((e.allowed for e in holders if e.allowed), "")):
            return self._notes.allow(name, why)
        return self._differing.append(self._describe(name, parted, max(e.size for e in holders)))

    def _describe(
        self, name: str, parted: list[list[tuple[tuple[str, int], list[int]]]], size: int
    ) -> _Differing:
        columns = ([*filter(None, column)] for column in itertools.zip_longest(*parted))
        groups = tuple(frozenset(r for _, ranks in each for r in ranks) for each in columns)
        odd, along = frozenset[int]().union(*groups[1:]), tuple(self._along(parted))
        outlines = [outline for (outline, _), _ in parted[0]]
        if is_alike := all(len({each for (each, _), _ in values}) == 1 for values in parted):
            sides = list(map(in_brackets, groups))
        else:
            sides = [f"{o} on {in_brackets(g)}" for o, g in zip(outlines, groups, strict=False)]
        if len(groups) > _MOST_GROUPS_NAMED and len(groups[0]) == len(groups[-1]):
            sides = [f"{len(groups)} values on {name_ranks(odd | groups[0])}"]
        elif len(groups) > _MOST_GROUPS_NAMED:
            sides[1:] = [f"{len(groups) - 1} other values on {name_ranks(odd)}"]
        where = f" along {' and '.join(along)}" if along else ""
        text = f"{name} differs{where}: {' against '.join(sides)}"
        pairs = [(first[1][0], other[1][0]) for first, *others in parted for other in others]
        finding = Finding("replicas", name, odd, text, None, groups, along)
        measured = pairs[:_MOST_PAIRS] if is_alike and size else []
        return _Differing(finding, measured, size, is_exact=measured == pairs)

    def _along(self, parted: list[list[tuple[tuple[str, int], list[int]]]]) -> Iterator[str]:
        """The dimensions in which two peers differ that are alike in all other coordinates."""
        mesh = self._mesh or Mesh((), (), ())
        place = {rank: at for at, rank in enumerate(mesh.ranks)}
        for dimension, name in enumerate(mesh.names):
            stride, size = math.prod(mesh.shape[dimension + 1 :]), mesh.shape[dimension]
            lines = defaultdict[tuple[int, int], set[object]](set)
            for peers, values in enumerate(parted):
                for value, ranks in values:
                    for at in (place[rank] for rank in ranks if rank in place):
                        lines[peers, at - at // stride % size * stride].add(value)
            if any(len(line) > 1 for line in lines.values()):
                yield name

    def _ask_for_samples(self) -> None:
        """The small tensors are taken whole, and the large ones share what is left."""
        wanted, left = defaultdict[int, list[Any]](list), _SAMPLED_VALUES
        self._measured.sort(key=lambda each: each.size)
        for at, each in enumerate(self._measured):
            ranks = set(itertools.chain(*each.pairs))
            share = max(1, left // (len(self._measured) - at) // len(ranks))
            stride = math.ceil(each.size / share)
            left -= each.size // stride * len(ranks)
            each.is_exact &= stride == 1
            for rank in ranks:
                wanted[rank].append((at, each.finding.name, stride))
        self._posts.put("samples", wanted)

    def read_samples(self) -> Compared:
        for at, each in enumerate(self._measured):
            ranks, worst = set(itertools.chain(*each.pairs)), 0.0
            for number in range(1, 1 + max(self._posts.take(f"sample/{r}/{at}") for r in ranks)):
                data = {r: self._posts.take_bytes(f"sample/{r}/{at}/{number}") for r in ranks}
                for pair in each.pairs:
                    both = (torch.frombuffer(bytearray(data[r]), dtype=torch.float64) for r in pair)
                    worst = max(worst, float(tensors.differences(*both).max()))
            if worst:  # or only the sign of a zero differs, or values outside the sample
                each.finding = with_amount(each.finding, worst, each.is_exact)
        return replace(self.result(), wants_samples=False)
