"""Passing data between ranks through their store, from one call to the next.

So no rank waits for another, and the user's groups are neither needed nor disturbed. The store is
open to others, so nothing in it is a pickle.
"""

from __future__ import annotations

import json
import zlib
from typing import Any


class Posts:
    """A key is used again by the next diff or profile, so one that was given up leaves little."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def put_bytes(self, key: str, data: bytes) -> None:
        """Less than 8 MiB, which is the store's limit."""
        self._store.set(f"spmd/post/{key}", data)

    def take_bytes(self, key: str, keep: bool = False) -> bytes:
        data = bytes(self._store.get(f"spmd/post/{key}"))
        if not keep:
            self._store.delete_key(f"spmd/post/{key}")
        return data

    def put(self, key: str, value: object) -> None:
        self.put_bytes(key, zlib.compress(json.dumps(value, default=vars).encode(), 1))

    def take(self, key: str, keep: bool = False) -> Any:
        return json.loads(zlib.decompress(self.take_bytes(key, keep)))
