"""A rank's part in pulls and pushes."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

from ...output.wording import size
from ...protocol.codec import to_json
from ...protocol.errors import SpmdError
from ...protocol.messages import Run
from ...protocol.ranks import Ranks
from ...protocol.transfers import MAX_TRANSFER_BYTES, OFFSET, PREDEFINED, Identity, Step, Transfer
from ...transfer import serialization
from ...transfer.direct import DirectConnection, Listener, enter_nearby
from ...transfer.serialization import Packing, Payload
from ...transfer.unpickling import Arrival
from ..common import network


class Variables:
    def __init__(self, rank: int, namespace: dict[str, Any]) -> None:
        self._rank, self._namespace = rank, namespace
        self._packed: dict[int, Payload] = {}  # by task
        self._identity: Identity | None = None
        self._listener: Listener | None = None
        self._unpacked: dict[str, Any] = {}
        self._brought: dict[str, Any] = {}
        self._arrival = Arrival(namespace, self._brought)

    def begin_task(self, run: Run) -> bool:
        """Returns whether that was all of it. An assignment must not be open to interrupts."""
        self._close_endpoint()
        self._packed.clear()
        unpacked, self._unpacked = self._unpacked, {}
        arrival, self._arrival = self._arrival, Arrival(self._namespace, self._brought)
        if not (run.transfer and run.transfer.step is Step.ASSIGN):
            arrival.undo()
            return False
        if list(unpacked) != run.source.split():
            raise SpmdError("other work has run since the values arrived. Push again")
        arrival.commit()
        self._namespace.update(unpacked)
        for name in unpacked:
            self._brought.pop(name, None)
        return True

    def perform(self, task: int, run: Run) -> tuple[int, ...]:
        """Returns the sizes of what there is to read."""
        names, transfer = run.source.split(), run.transfer
        if transfer is None:
            self._packed[task], sizes = serialization.pack_plainly(
                self._values(names), run.same_python
            )
            return sizes
        if transfer.step is Step.CHECK:
            return ()
        if transfer.step is Step.UNPACK:
            self._packed[task] = note = self._unpack(transfer, names)
            return (note.size,)
        values = self._values(names)
        packing = Packing(values, run.same_python)
        if transfer.step is Step.GATHER:
            wholes = list(self._gather(packing, transfer.keepers))
            if self._rank not in transfer.keepers:
                return ()
            packing = Packing(values, run.same_python, iter(wholes))
        if transfer.step is Step.SURVEY or packing.sharded:
            payload = packing.survey()
        elif packing.size > MAX_TRANSFER_BYTES:  # before a GPU's tensors fill the node's memory
            raise SpmdError(
                f"`{'`, `'.join(names)}` comes to {size(packing.size)}, and a pull is limited to "
                f"{size(MAX_TRANSFER_BYTES)}. Save it to a file"
            )
        else:
            payload = packing.payload()
        self._packed[task], self._identity = payload, transfer.identity
        return (payload.size,)

    def read(self, task: int, start: int, length: int) -> bytes | None:
        """None if the rank has run other work since."""
        if (payload := self._packed.get(task)) is None:
            return None
        self._close_endpoint()
        if not length:
            return self._open_endpoint(task, payload)
        if start + length >= payload.size:
            self._packed.pop(task, None)
        return payload.read(start, length)

    def _open_endpoint(self, task: int, payload: Payload) -> bytes:
        with contextlib.suppress(OSError, RuntimeError):  # out of files or threads
            serve = functools.partial(self._send, task, payload)
            self._listener = listener = Listener(serve, self._identity, network.own_addresses)
            return to_json(listener.endpoint).encode()
        return b""

    def _send(self, task: int, payload: Payload, direct: DirectConnection) -> None:
        direct.writelines(payload.pieces(*OFFSET.unpack(direct.take(OFFSET.size))))
        direct.take(1)  # until then, the end of it may yet be lost on the way
        self._packed.pop(task, None)
        self._close_endpoint()

    def _close_endpoint(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def _unpack(self, transfer: Transfer, names: list[str]) -> Payload:
        """Returns the names for which the pushed functions will not see the notebook's values."""
        builtins = self._namespace["__builtins__"]
        try:
            with io.BufferedReader(
                enter_nearby(transfer.endpoint) if transfer.endpoint else io.FileIO(transfer.path)
            ) as file:
                self._unpacked = serialization.unpack(
                    file, serialization.read_header(file), names, self._arrival
                )
        finally:
            self._namespace["__builtins__"] = builtins  # for which cloudpickle puts a dictionary
        theirs = self._arrival.left_alone.difference(names, PREDEFINED)
        return Payload([memoryview(" ".join(sorted(theirs)).encode())])

    def _values(self, names: list[str]) -> dict[str, Any]:
        if missing := [name for name in names if name not in self._namespace]:
            raise SpmdError(f"`{'`, `'.join(missing)}` is not defined")
        return {name: self._namespace[name] for name in names}

    def _gather(self, packing: Packing, keepers: Ranks) -> Iterator[Any]:
        """One at a time, so that a GPU never holds more than one whole tensor."""
        for sharded, tensor in packing.sharded:
            if sharded.mesh & keepers:
                try:
                    whole = tensor.detach().full_tensor()
                except RuntimeError as error:  # as when its group has been destroyed
                    raise SpmdError(f"`{sharded.name}` cannot be gathered: {error}") from error
                if self._rank in keepers:
                    yield whole.cpu()
