"""Reading a rank's items with torch.distributed.checkpoint, which reshards them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from ...protocol.errors import SpmdError
from .items import ALIASES


class DiskSource:
    """Each rank reads by itself, so one that fails keeps no other waiting."""

    def __init__(self, path: str, rank: int) -> None:
        """`rank` is the one whose items are wanted, among those that took the snapshot."""
        self._path = path
        self._aliases: dict[str, str] = {}
        self._stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        by_rank = self.values([ALIASES])[ALIASES]
        self._aliases = by_rank.get(rank, {})
        self.differing: set[str] = set().union(*by_rank.values())  # between any two ranks

    def values(self, keys: list[str]) -> dict[str, Any]:
        return self._read(dict.fromkeys(keys))

    def describe(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        if isinstance(stored := self._stored[self._aliases.get(key, key)], TensorStorageMetadata):
            return tuple(stored.size), stored.properties.dtype
        return None

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        self._read(targets)

    def _read(self, wanted: dict[str, Any]) -> dict[str, Any]:
        state = {self._aliases.get(key, key): value for key, value in wanted.items()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # it says that it reads in a single process
                dcp.load(state, storage_reader=dcp.FileSystemReader(self._path), no_dist=True)
        except dcp.CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
            if not isinstance(error, Exception):  # an interrupt
                raise error from None
            raise SpmdError(f"{self._path} cannot be read: {error!r}") from None
        return {key: state[self._aliases.get(key, key)] for key in wanted}
