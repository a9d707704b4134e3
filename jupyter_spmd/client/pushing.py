"""Pushing variables to the ranks. Either every rank gets all of them, or none gets any."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ..output.wording import size
from ..protocol.errors import Interrupted, SpmdError
from ..protocol.parcels import Packing, Parcel
from ..protocol.ranks import Ranks
from ..protocol.transfers import MAX_TRANSFER_BYTES, DropPush, PushChunk, Step, Transfer
from .attachment import Attachment
from .connection import LinkLost
from .meter import Meter
from .transfer import (
    CHUNK_BYTES,
    CHUNKS_IN_FLIGHT,
    Steps,
    check_names,
    describe_problems,
    is_same_python,
)

_NODES_AT_FULL_CHUNKS = 32  # the hub holds a copy of what is in flight for each node
_NO_MODULE = (
    "Classes and functions from a module travel by name. Install it there, or copy yours with "
    "%spmd_sync."
)


def push(attachment: Attachment, values: Mapping[str, Any], ranks: Ranks) -> None:
    if not (isinstance(values, Mapping) and values):
        raise SpmdError('push takes names with their values, as in push({"lr": 0.1}).')
    check_names(values, "Assign it to one, and push that.")
    with attachment.connected() as connection, Meter(quiet=False) as meter:
        attachment.require(2, "%spmd_push")
        steps = Steps(connection, "push", list(values), is_same_python(attachment.nodes))
        try:
            with contextlib.closing(_pack(steps, values)) as parcel:
                if parcel.size > CHUNK_BYTES:
                    steps.check(steps.run(ranks, Transfer(Step.CHECK)))
                _upload(steps, parcel, ranks, len(attachment.nodes), meter)
            unpacked = steps.run(ranks, Transfer(Step.UNPACK))
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:
                raise
            raise Interrupted("The push was interrupted, and nothing was changed.") from None
        finally:
            with contextlib.suppress(LinkLost):
                connection.send(DropPush())
        steps.check(unpacked, _NO_MODULE * ("ModuleNotFound" in describe_problems(unpacked)))
        if problems := describe_problems(steps.run(ranks, Transfer(Step.ASSIGN))):
            raise SpmdError(f"{steps.quoted} did not reach every rank. {problems}")


def _pack(steps: Steps, values: Mapping[str, Any]) -> Parcel:
    try:
        packing = Packing(values, steps.same_python, cell_globals=vars(sys.modules["__main__"]))
    except SpmdError as error:
        raise SpmdError(f"Nothing was pushed: {error}.") from error.__cause__
    if packing.sharded:
        raise SpmdError(f"Nothing was pushed: `{packing.sharded[0][0].name}` holds a DTensor.")
    if packing.size > MAX_TRANSFER_BYTES:
        raise SpmdError(
            f"Nothing was pushed: {steps.quoted} comes to {size(packing.size)}, and a push is "
            f"limited to {size(MAX_TRANSFER_BYTES)}. Put it in a file that the ranks read."
        )
    return packing.parcel()


def _upload(steps: Steps, parcel: Parcel, ranks: Ranks, nodes: int, meter: Meter) -> None:
    length = CHUNK_BYTES // math.ceil(nodes / _NODES_AT_FULL_CHUNKS)
    starts = range(0, parcel.size, length)
    unsent = iter(starts)
    meter.begin(f"Pushing {steps.quoted}", parcel.size)
    with steps.connection.exchange() as exchange:
        for awaited in starts:
            for start in islice(unsent, 1 if awaited else CHUNKS_IN_FLIGHT):
                exchange.send(PushChunk(ranks, start, parcel.size), parcel.read(start, length))
            try:
                exchange.receive()
            except SpmdError as refusal:
                raise SpmdError(f"{steps.quoted} was not pushed. {refusal}") from None
            meter.advance(min(length, parcel.size - awaited))
