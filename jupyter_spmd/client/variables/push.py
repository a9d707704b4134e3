"""Pushing variables to the ranks. Either every rank gets all of them, or none gets any."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ...output.transcript import Transcript
from ...output.wording import size
from ...protocol.errors import Code, SpmdError
from ...protocol.ranks import Ranks
from ...protocol.transfers import MAX_TRANSFER_BYTES, PREDEFINED, Assign, DropPush, Unpack
from ...transfer.pickling import PushPickler
from ...transfer.serialization import Packing, Payload
from ..cells.calls import describe_problems
from ..cells.pausing import when_free
from ..connection.requests import LinkLost
from .direct import DirectConnector
from .steps import Steps, check_names, transfer
from .upload import Upload

_NO_MODULE = (
    "Classes and functions from a module travel by name. Install it there, or copy yours with "
    "%spmd_sync."
)


def push(
    connector: DirectConnector,
    values: Mapping[str, Any],
    ranks: Ranks,
    remember: Callable[[Payload], None],
) -> None:
    if not (isinstance(values, Mapping) and values):
        raise SpmdError('push takes names with their values, as in push({"lr": 0.1}).')
    check_names(values, "Assign it to one, and push that.")
    if taken := sorted(PREDEFINED.intersection(values)):
        raise SpmdError(
            f"Nothing was pushed: each rank has its own `{'`, `'.join(taken)}`. "
            "Leave that out, or push it under another name."
        )
    with (
        transfer(connector, "push", values) as steps,
        contextlib.closing(_pack(steps, values)) as payload,
    ):
        when_free(steps.connection, ranks, lambda: _deliver(steps, payload, ranks))
        remember(payload)


def _deliver(steps: Steps, payload: Payload, ranks: Ranks) -> None:
    try:
        unpacked = Upload(steps, payload, ranks).unpack()
    finally:
        with contextlib.suppress(LinkLost):
            steps.connection.send(DropPush())
    lacks_module = any(each.code is Code.NO_MODULE for each in unpacked.failures.values())
    steps.check(unpacked, _NO_MODULE if lacks_module else "")
    if problems := describe_problems(steps.run(ranks, Assign(steps.names))):
        raise SpmdError(f"{steps.quoted} did not reach every rank. {problems}")
    steps.progress.result = _note_on_globals(unpacked)


def _note_on_globals(unpacked: Transcript) -> str:
    results = sorted(Unpack.read_results(unpacked.results).items())
    if not (names := next((result.own_globals for _, result in results if result.own_globals), ())):
        return ""
    return (
        f"The pushed code uses the ranks' own `{'`, `'.join(names)}`. "
        "Name a variable in the push to replace it."
    )


def _pack(steps: Steps, values: Mapping[str, Any]) -> Payload:
    try:
        packing = Packing(values, steps.same_python, kind=PushPickler)
    except SpmdError as error:
        raise SpmdError(f"Nothing was pushed: {error}.") from error.__cause__
    if packing.sharded:
        raise SpmdError(f"Nothing was pushed: `{packing.sharded[0][0].name}` holds a DTensor.")
    if packing.size > MAX_TRANSFER_BYTES:
        raise SpmdError(
            f"Nothing was pushed: {steps.quoted} comes to {size(packing.size)}, and a push is "
            f"limited to {size(MAX_TRANSFER_BYTES)}. Put it in a file that the ranks read."
        )
    return packing.payload()
