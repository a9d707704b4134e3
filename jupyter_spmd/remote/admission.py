"""Letting only clients that hold the allocation's secret reach the hub."""

from __future__ import annotations

import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from ..protocol import link


class _OneKey:
    def __init__(self, secret: str) -> None:
        self._key = link.client_public_key(secret)

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._key


def start_authenticator(context: zmq.asyncio.Context, secret: str) -> AsyncioAuthenticator:
    authenticator = AsyncioAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback("*", _OneKey(secret))
    return authenticator
