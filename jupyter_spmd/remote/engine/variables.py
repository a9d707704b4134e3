"""A rank's part in pulls and pushes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ...output.wording import size
from ...protocol.errors import SpmdError
from ...protocol.ranks import Ranks
from ...protocol.transfers import (
    MAX_TRANSFER_BYTES,
    PREDEFINED,
    Assign,
    CheckIdle,
    Pack,
    Packed,
    Unpack,
    Unpacked,
)
from ...protocol.work import Procedure
from ...transfer import serialization
from ...transfer.serialization import Packing
from ...transfer.unpickling import Arrival
from .calls import Payloads, Procedures


class Variables:
    """Holds pushed values between their unpacking and their assignment. Main thread only."""

    def __init__(self, rank: int, procedures: Procedures, payloads: Payloads) -> None:
        self._rank, self._payloads = rank, payloads
        self._unpacked: dict[str, Any] = {}
        self._brought: dict[str, Any] = {}
        self._arrival = Arrival(self._namespace, self._brought)
        procedures.register(Pack, self._pack)
        procedures.register(CheckIdle, lambda _: None)
        procedures.register(Unpack, self._unpack)
        procedures.register(Assign, self._assign)

    @property
    def _namespace(self) -> dict[str, Any]:
        """The cells' variables, or a script's globals."""
        return vars(sys.modules["__main__"])

    def begin_task(self, procedure: Procedure[Any] | None) -> None:
        """Any other work means that a push which was unpacked has been given up."""
        if not isinstance(procedure, Assign):
            self._take_unpacked()[1].undo()

    def _take_unpacked(self) -> tuple[dict[str, Any], Arrival]:
        taken = self._unpacked, self._arrival
        self._unpacked, self._arrival = {}, Arrival(self._namespace, self._brought)
        return taken

    def _assign(self, assign: Assign) -> None:
        unpacked, arrival = self._take_unpacked()
        if tuple(unpacked) != assign.names:
            raise SpmdError("other work has run since the values arrived. Push again")
        arrival.commit()
        self._namespace.update(unpacked)
        for name in unpacked:
            self._brought.pop(name, None)

    def _pack(self, pack: Pack) -> Packed:
        values = self._values(pack.names)
        packing = Packing(values, pack.same_python)
        if pack.keepers:
            wholes = list(self._gather(packing, pack.keepers))
            if self._rank not in pack.keepers:
                return Packed()
            packing = Packing(values, pack.same_python, iter(wholes))
        if pack.only_lists or packing.sharded:
            return Packed(sharded=tuple(sharded for sharded, _ in packing.sharded))
        if packing.size > MAX_TRANSFER_BYTES:  # before a GPU's tensors fill the node's memory
            raise SpmdError(
                f"`{'`, `'.join(pack.names)}` comes to {size(packing.size)}, and a pull is limited "
                f"to {size(MAX_TRANSFER_BYTES)}. Save it to a file"
            )
        return Packed(self._payloads.offer(packing.payload(), pack.identity))

    def _unpack(self, unpack: Unpack) -> Unpacked:
        builtins = self._namespace["__builtins__"]
        try:
            with self._payloads.incoming(unpack.endpoint) as file:
                self._unpacked = serialization.unpack(file, unpack.names, self._arrival)
        finally:
            self._namespace["__builtins__"] = builtins  # for which cloudpickle puts a dictionary
        return Unpacked(
            tuple(sorted(self._arrival.left_alone.difference(unpack.names, PREDEFINED)))
        )

    def _values(self, names: tuple[str, ...]) -> dict[str, Any]:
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
