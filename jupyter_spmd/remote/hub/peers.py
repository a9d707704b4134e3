"""The hub's socket, and who is at the other end of each connection.

A notebook is known by its conversation, which outlasts a connection. An agent is known by its
connection alone.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from ...protocol.replay import Conversation, Parts, Stamp, read_stamp
from ..common.zmq_socket import ZmqSocket

_ABSENT_KEPT = 16


@dataclass
class _Caller:
    conversation: Conversation
    route: bytes | None = None
    left_at: float = 0.0


class Peers:
    """Owns the socket and the notebooks' conversations. On the hub's loop."""

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        on_frame: Callable[[bytes, bytes], None],
        on_gone: Callable[[bytes], None],
    ) -> None:
        """`on_gone` hears of each connection that has closed. Both are told the peer."""
        self._on_frame, self._on_gone = on_frame, on_gone
        self._callers: dict[bytes, _Caller] = {}
        self._wire = ZmqSocket(socket, self._receive)

    def close(self) -> None:
        self._wire.close()

    @property
    def callers(self) -> list[bytes]:
        return list(self._callers)

    def absence(self, peer: bytes) -> float | None:
        """For how long a peer that may come back has been away."""
        caller = self._callers.get(peer)
        return time.monotonic() - caller.left_at if caller and not caller.route else None

    def _receive(self, parts: Parts) -> None:
        peer, frame = self._sort_out(*parts)
        if frame:
            self._on_frame(peer, frame)

    def _sort_out(self, route: bytes, frame: bytes, *rest: bytes) -> tuple[bytes, bytes]:
        """The peer, and its frame. That is empty if there is nothing to act on."""
        if not (stamp := read_stamp(rest)):
            return route, frame
        if not (caller := self._caller(route, stamp)):
            self._write(route, [b""])  # with no stamp: that conversation is forgotten
            return route, b""
        is_news = caller.conversation.hear(stamp)
        if stamp.connection > caller.conversation.connection:
            caller.conversation.connection, caller.route = stamp.connection, route
            for parts in caller.conversation.repeat():
                self._tell(caller, parts)
        return stamp.conversation, frame if is_news else b""

    def send(self, peer: bytes, frame: bytes) -> bool:
        """False if the peer will never get it."""
        if caller := self._callers.get(peer):
            self._tell(caller, caller.conversation.say(frame))
        elif not self._write(peer, [frame]):
            asyncio.get_running_loop().call_soon(self._on_gone, peer)
            return False
        return True

    def beat(self, keep: bytes | None) -> None:
        """Show notebooks that the link works, and learn which have gone."""
        for caller in self._callers.values():
            self._tell(caller, caller.conversation.heartbeat())
        absent = [peer for peer, c in self._callers.items() if not c.route and peer != keep]
        for peer in absent[:-_ABSENT_KEPT]:
            del self._callers[peer]

    def _caller(self, route: bytes, stamp: Stamp) -> _Caller | None:
        if stamp.conversation not in self._callers and stamp.connection == 1:
            self._callers[stamp.conversation] = _Caller(Conversation(stamp.conversation), route)
        return self._callers.get(stamp.conversation)

    def _tell(self, caller: _Caller, parts: Parts) -> None:
        if caller.route and not self._write(caller.route, parts):
            caller.route, caller.left_at = None, time.monotonic()
            asyncio.get_running_loop().call_soon(self._on_gone, caller.conversation.name)

    def _write(self, route: bytes, parts: Parts) -> bool:
        return self._wire.send([route, *parts])
