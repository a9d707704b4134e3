"""The set-up that has been run on the notebook's ranks, and the payloads of its pushes."""

from __future__ import annotations

from collections.abc import Mapping

from .....protocol.errors import SpmdError
from .....protocol.messages import Done, Refused
from .....protocol.snapshots import GetSetup, OpenStoredPush, SetSetup, Setup, StorePayload
from .....protocol.transfers import OpenPush
from ...core import Core
from ...requests import Caller

_TIMEOUT_S = 50


class SetupRecord:
    """The notebook decides what it says. Here it outlives the kernel. On the hub's loop."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.setup = Setup()
        self._payloads: dict[str, bytes] = {}

    def payloads(self) -> dict[str, bytes]:
        return {digest: self._payloads[digest] for digest in self.setup.payloads}

    def offer(self, payloads: Mapping[str, bytes]) -> None:
        """A snapshot's, which stay if the next `SetSetup` names them."""
        self._payloads |= payloads

    def get(self, _: GetSetup, __: Caller) -> SetSetup:
        return SetSetup(self.setup)

    def set(self, request: SetSetup, _: Caller) -> Done:
        sizes = request.setup.payloads
        if any(len(self._payloads.get(digest, b"")) != size for digest, size in sizes.items()):
            raise SpmdError("A push did not reach the record of the set-up. Push it again.")
        self.setup = request.setup
        self._payloads = self.payloads()
        return Done()

    def store(self, part: StorePayload, caller: Caller) -> Done:
        if len(known := self._payloads.get(part.digest, b"")) == part.offset:
            self._payloads[part.digest] = known + caller.payload
        return Done()

    async def open_push(self, request: OpenStoredPush, _: Caller) -> Done:
        """A node at a time, since the hub holds a copy for each that it is sending to."""
        rank_set, payload = self._core.state.notebook, self._payloads[request.digest]
        for node in sorted(set(map(rank_set.node_of, request.ranks))):
            push = OpenPush(request.ranks & rank_set.ranks_on(node), len(payload), request.digest)
            for frame in await self._core.agents.exchange(
                rank_set, push, push.ranks, payload, _TIMEOUT_S
            ):
                if isinstance(frame.message, Refused):
                    raise SpmdError(frame.message.reason)
        return Done()
