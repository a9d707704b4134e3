"""Pulling variables from the ranks."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import psutil

from ..output.transcript import Transcript
from ..output.wording import size
from ..protocol import messages, parcels
from ..protocol.errors import Interrupted, SpmdError
from ..protocol.events import RankState
from ..protocol.parcels import Sharded
from ..protocol.ranks import Ranks, name_ranks
from ..protocol.transfers import MAX_TRANSFER_BYTES, Step, Transfer
from ..protocol.unpickling import Arrival
from .attachment import Attachment
from .connection import HubConnection
from .meter import Meter
from .transfer import CHUNK_BYTES, CHUNKS_IN_FLIGHT, Steps, check_names, is_same_python

Survey = dict[int, tuple[Sharded, ...]]


def pull(attachment: Attachment, names: list[str], ranks: Ranks) -> dict[str, list[Any]]:
    """Each name's values, in the order of the ranks."""
    check_names(names, "Assign it to one on the ranks, and pull that.")
    with attachment.connected() as connection, Meter(quiet=False) as meter:
        steps = Steps(connection, "pull", names, is_same_python(attachment.nodes))
        try:
            by_rank = _Pull(steps, meter, has_parcels=attachment.revision >= 2).values(ranks)
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:
                raise
            raise Interrupted("The pull was interrupted, and nothing was changed.") from None
    return {name: [by_rank[rank][name] for rank in sorted(ranks)] for name in names}


class _Pull:
    def __init__(self, steps: Steps, meter: Meter, has_parcels: bool) -> None:
        self._steps, self._meter, self._has_parcels = steps, meter, has_parcels

    def values(self, ranks: Ranks) -> dict[int, dict[str, Any]]:
        steps = self._steps
        packed = steps.run(ranks, Transfer(Step.PACK) if self._has_parcels else None)
        done = packed.ranks_in(RankState.DONE)
        steps.check(packed, f"To pull from one rank, add rank={min(done)}." if done else "")
        values, survey = self._receive(packed)
        if survey:
            values |= self._receive(self._gather(survey))[0]
        return values

    def _gather(self, wanted: Survey) -> Transcript:
        """No collective starts until every holder is known to have the same tensors."""
        steps, keepers = self._steps, frozenset(wanted)
        self._check_size(sum(each.nbytes for listed in wanted.values() for each in listed), keepers)
        meshes = {each.mesh for listed in wanted.values() for each in listed}
        holders, survey = frozenset().union(*meshes) | keepers, dict(wanted)
        why = f"{steps.quoted} is sharded over {name_ranks(holders)}, which must all take part."
        if others := holders - keepers:
            try:
                listed = steps.run(others, Transfer(Step.SURVEY))
            except SpmdError as refusal:
                raise SpmdError(f"{refusal}\n{why}") from None
            survey |= self._receive(steps.check(listed, why))[1]
        _check_agreement(survey, keepers)
        return steps.check(steps.run(holders, Transfer(Step.GATHER, keepers)))

    def _check_size(self, total: int, ranks: Ranks) -> None:
        if total > MAX_TRANSFER_BYTES:
            bound = f"a pull is limited to {size(MAX_TRANSFER_BYTES)}"
        elif total > (free := psutil.virtual_memory().available):
            bound = f"the notebook's machine has {size(free)} free"
        else:
            return
        remedy = "Pull from one rank with rank=N, or save" if len(ranks) > 1 else "Save"
        raise SpmdError(
            f"Nothing was pulled: {self._steps.quoted} on {name_ranks(ranks)} comes to "
            f"{size(total)}, and {bound}. {remedy} it to a file."
        )

    def _receive(self, packed: Transcript) -> tuple[dict[int, dict[str, Any]], Survey]:
        sizes = {rank: sum(each) for rank, each in sorted(packed.sizes.items()) if each}
        self._check_size(sum(sizes.values()), frozenset(sizes))
        self._meter.begin(f"Pulling {self._steps.quoted}", sum(sizes.values()))
        chunks = _chunks(self._steps.connection, packed.task, sizes, self._meter)
        values, survey, arrivals = {}, {}, []
        for rank, total in sizes.items():
            source = _Source(islice(chunks, math.ceil(total / CHUNK_BYTES)))
            stream = io.BufferedReader(source)
            header = parcels.read_header(stream) if self._has_parcels else None
            if header and not header.storages:
                survey[rank] = header.sharded
                continue
            arrivals.append(Arrival({}, {}))
            try:
                values[rank] = parcels.unpack(stream, header, self._steps.names, arrivals[-1])
            except parcels.NotRebuilt as error:
                raise source.failure or SpmdError(
                    f"Nothing was pulled: in the notebook, {error}. "
                    "Install what it needs here, or convert it to plain data on the ranks."
                ) from error.__cause__
        for arrival in arrivals:
            arrival.commit()
        return values, survey


def _check_agreement(survey: Survey, keepers: Ranks) -> None:
    by_mesh: dict[Ranks, dict[int, list[Sharded]]] = {}
    for rank, listed in survey.items():
        for each in listed:
            by_mesh.setdefault(each.mesh, {}).setdefault(rank, []).append(each)
    for mesh, by_rank in by_mesh.items():
        model_rank, model = min(by_rank.items())
        if mesh & keepers and (odd := {r for r in mesh | {*by_rank} if by_rank.get(r) != model}):
            raise SpmdError(
                f"Nothing was pulled: `{model[0].name}` holds other DTensors on {name_ranks(odd)} "
                f"than on rank {model_rank}. Call full_tensor() in a cell, and pull the result."
            )


def _chunks(
    connection: HubConnection, task: int, sizes: Mapping[int, int], meter: Meter
) -> Iterator[bytes]:
    """Each rank's in turn."""
    wanted = [(rank, at) for rank, total in sizes.items() for at in range(0, total, CHUNK_BYTES)]
    requests = (messages.ReadChunk(rank, task, start, CHUNK_BYTES) for rank, start in wanted)
    early: dict[tuple[int, int], bytes] = {}
    with connection.exchange() as exchange:
        for request in islice(requests, CHUNKS_IN_FLIGHT - 1):
            exchange.send(request)
        for place in wanted:
            for request in islice(requests, 1):
                exchange.send(request)
            while place not in early:
                chunk, _, data = exchange.receive()
                assert isinstance(chunk, messages.Chunk)
                early[chunk.rank, chunk.start] = data
            meter.advance(len(early[place]))
            yield early.pop(place)


class _Source(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")
        self.failure: Exception | None = None  # of the link, and so not the value's fault

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._rest = self._rest or memoryview(next(self._chunks, b""))
        except Exception as error:
            self.failure = error
            raise
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)
