"""Pulling variables from the ranks."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ..output.transcript import Transcript
from ..output.wording import size
from ..protocol import messages
from ..protocol.errors import SpmdError
from ..protocol.events import RankState, TaskKind
from ..protocol.ranks import Ranks, name_ranks
from .connection import HubConnection
from .following import run_task
from .frontend import View
from .results import CellInterrupted

MAX_PULL_BYTES = 16 * 2**30
_CHUNK_BYTES = 2**20
_CHUNKS_IN_FLIGHT = 8  # so that no reply or interrupt ever waits behind more than this


def pull(
    connection: HubConnection, names: Sequence[str], ranks: Ranks, same_python: bool
) -> dict[str, list[Any]]:
    """Each name's values, in the order of the ranks."""
    for name in names:
        if not name.isidentifier():
            raise SpmdError(
                f"{name[:40]!r} is not a variable's name. "
                "Assign it to one on the ranks, and pull that."
            )
    run = messages.Run(TaskKind.PULL, ranks, " ".join(names), same_python=same_python)
    task, transcript = run_task(connection, run, View())
    _check_packed(transcript)
    if (total := sum(map(sum, transcript.sizes.values()))) > MAX_PULL_BYTES:
        raise SpmdError(
            f"`{'`, `'.join(names)}` on {name_ranks(ranks)} comes to {size(total)}, and a pull is "
            f"limited to {size(MAX_PULL_BYTES)}. "
            "Pull from one rank with rank=N, or save it to a file."
        )
    values: dict[str, list[Any]] = {name: [] for name in names}
    for rank, packed in _download(connection, task, transcript.sizes):
        for name, length in zip(names, transcript.sizes[rank], strict=True):
            values[name].append(_unpickle(name, packed[:length]))
            packed = packed[length:]
    return values


def _check_packed(transcript: Transcript) -> None:
    if transcript.ranks_in(RankState.INTERRUPTED) or not transcript.ended:
        raise CellInterrupted("The pull was interrupted, and nothing was changed.", transcript)
    if rows := transcript.tracebacks() + transcript.waits():
        problems = "\n".join(f"On {name_ranks(row.ranks)}: {row.text}." for row in rows[:8])
        done = transcript.ranks_in(RankState.DONE)
        hint = f"\nTo pull from one rank, add rank={min(done)}." if done else ""
        raise SpmdError(f"Nothing was pulled. {problems}{hint}")


def _download(
    connection: HubConnection, task: int, sizes: Mapping[int, Sequence[int]]
) -> Iterator[tuple[int, memoryview]]:
    """Each rank's bytes, in the order of the ranks."""
    missing = {rank: sum(sizes[rank]) for rank in sorted(sizes)}
    requests = (
        messages.ReadChunk(rank, task, start, _CHUNK_BYTES)
        for rank in sorted(sizes)
        for start in range(0, sum(sizes[rank]), _CHUNK_BYTES)
    )
    buffers: dict[int, memoryview] = {}
    with connection.exchange() as exchange:
        for request in islice(requests, _CHUNKS_IN_FLIGHT):
            exchange.send(request)
        for rank in missing:
            while missing[rank]:
                chunk, _, data = exchange.receive()
                assert isinstance(chunk, messages.Chunk)
                for request in islice(requests, 1):
                    exchange.send(request)
                if chunk.rank not in buffers:
                    buffers[chunk.rank] = memoryview(bytearray(missing[chunk.rank]))
                buffers[chunk.rank][chunk.start : chunk.start + len(data)] = data
                missing[chunk.rank] -= len(data)
            yield rank, buffers.pop(rank)


def _unpickle(name: str, data: memoryview) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:  # the value's own classes may raise anything
        raise SpmdError(
            f"Nothing was pulled: `{name}` cannot be rebuilt in the notebook "
            f"({type(error).__name__}: {error}). "
            "Install what it needs here, or convert it to plain data on the ranks."
        ) from error
