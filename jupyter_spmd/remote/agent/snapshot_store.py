"""Where an agent holds snapshots, so that they outlive its ranks, and who writes them."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import IO

import psutil

from ...output.wording import size
from ..common import node_memory, processes
from ..common.socketpair import Channel
from ..messages.snapshots import (
    SLOTS,
    Grant,
    KeepingPrepared,
    PrepareKeeping,
    WriteSnapshot,
    Written,
)


class SnapshotStore:
    """Owns a file for each rank in each slot, and the writer's process. On the agent's loop."""

    def __init__(self, node_name: str, env: dict[str, str]) -> None:
        self._node_name, self._env = node_name, env | {"CUDA_VISIBLE_DEVICES": ""}
        self._slots: dict[int, dict[int, tuple[IO[bytes], str]]] = defaultdict(dict)
        self._writer: subprocess.Popen[bytes] | None = None
        self.is_keeping = False

    async def prepare(self, order: PrepareKeeping, ranks: Collection[int]) -> KeepingPrepared:
        one, copies = sum(order.sizes[rank] for rank in ranks), SLOTS - (not order.marker)
        files = (file for slot in self._slots.values() for file, _ in slot.values())
        held = sum(os.fstat(file.fileno()).st_size for file in files)
        room = held + await asyncio.to_thread(node_memory.room, psutil.Process())
        if one * copies > max(room, node_memory.ALWAYS_FITS):
            return KeepingPrepared(
                f"A snapshot takes {size(one)} on {self._node_name}, and {copies} are held at a "
                f"time. That is {size(one * copies)}, and the job has {size(room)} free there. "
                "Keep less, or allocate more mem=."
            )
        if sees_folder := bool(order.marker) and await asyncio.to_thread(_exists, order.marker):
            self._start_writer()
        return KeepingPrepared(sees_folder=sees_folder)

    def addressed(self, grant: Grant, ranks: Collection[int]) -> dict[int, Grant]:
        """For each of the node's ranks. The files that are no longer needed are freed."""
        self.is_keeping, keepers = bool(grant.names), grant.ranks.intersection(ranks)
        for number in self._slots.keys() - grant.held:
            for rank in self._slots[number].keys() - keepers:
                self._slots[number].pop(rank)[0].close()
        for rank in keepers - self._slots[grant.slot].keys():
            self._slots[grant.slot][rank] = node_memory.memory_file("spmd-snapshot")
        paths, newest = self._paths(grant.slot), self._paths(grant.held[0]) if grant.held else {}
        return {
            rank: replace(grant, path=paths.get(rank, ""), newest_path=newest.get(rank, ""))
            for rank in ranks
        }

    def _paths(self, slot: int) -> dict[int, str]:
        return {rank: path for rank, (_, path) in sorted(self._slots[slot].items())}

    async def write(self, order: WriteSnapshot, node: int) -> Written:
        paths = self._paths(order.slot)
        try:
            self._start_writer()
            self._channel.send(replace(order, node=node, ranks=(*paths,), paths=(*paths.values(),)))
            written = (await asyncio.to_thread(self._channel.receive)).message
        except (EOFError, OSError):
            self.stop()
            return Written(f"the process that writes them has ended on {self._node_name}")
        assert isinstance(written, Written)
        return written

    def _start_writer(self) -> None:
        if self._writer and self._writer.poll() is None:
            return
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel = Channel(ours.detach())
            self._writer = subprocess.Popen(
                processes.command("snapshot-writer", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                env=self._env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def stop(self) -> None:
        if writer := self._writer:
            self._writer = None
            writer.kill()


def _exists(path: str) -> bool:
    """Listing the folder makes NFS look again."""
    folder, name = os.path.split(path)
    return os.access(folder, os.W_OK) and name in os.listdir(folder)
