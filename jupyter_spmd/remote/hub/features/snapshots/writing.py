"""Having the nodes write the newest snapshot to the disk, while the loop goes on."""

from __future__ import annotations

import asyncio
import logging
import time
from pathlib import Path

from .....protocol.errors import SpmdError
from ....common.async_tools import wait_at_most
from ....messages.snapshots import WriteSnapshot, WritingStage, Written
from ...core import Core
from . import folders
from .folders import Stored
from .taking import InMemory, Taker

_STAGE_TIMEOUT_S = 4 * 3600

_log = logging.getLogger(__name__)


class Writer:
    """Knows the owner's newest snapshot on the disk. On the hub's loop.

    Those that are taken during a write are skipped, but for the last.
    """

    def __init__(self, core: Core, taker: Taker, home: Path) -> None:
        self._core, self._taker, self._home = core, taker, home
        self.newest: Stored | None = None
        self.seconds = 0.0  # that the last one took
        self._tried = 0  # the number of the latest that was written or has failed
        self._is_at_work = False
        self._progress = asyncio.Event()

    def nudge(self) -> None:
        if self._next() and not self._is_at_work:
            self._is_at_work = True
            self._core.spawn(self._write_all())

    async def catch_up(self) -> None:
        """With the snapshot that is the newest now."""
        if wanted := self._next():
            number = wanted.manifest.number
            await wait_at_most(
                None, self._progress, lambda: self._tried >= number or not self._is_at_work
            )

    def _next(self) -> InMemory | None:
        newest = self._taker.newest
        return newest if newest and newest.folder and newest.manifest.number > self._tried else None

    async def _write_all(self) -> None:
        while snapshot := self._next():
            self._taker.being_written, began = snapshot, time.monotonic()
            try:
                self.newest = await self._write(snapshot)
                self.seconds = time.monotonic() - began
                _log.info("%s was written in %.1f s", self.newest.path, self.seconds)
            except (SpmdError, OSError) as error:
                cause = getattr(error, "strerror", None) or error
                _log.warning("a snapshot was not written: %s", cause)
                self._taker.tell(
                    f"The snapshot of step {snapshot.manifest.step:,} is only in memory, as it "
                    f"could not be written to {snapshot.folder}: {cause}."
                )
            self._taker.being_written, self._tried = None, snapshot.manifest.number
            self._progress.set()
        self._is_at_work = False
        self._progress.set()

    async def _write(self, snapshot: InMemory) -> Stored:
        manifest = snapshot.manifest
        assert snapshot.folder
        draft = await asyncio.to_thread(folders.begin, snapshot.folder, manifest)
        try:
            for stage in WritingStage:
                await self._on_all_nodes(
                    WriteSnapshot(stage, snapshot.slot, str(draft), manifest.nodes)
                )
            return await asyncio.to_thread(
                folders.finish, draft, self._home, manifest, snapshot.payloads
            )
        except (SpmdError, OSError):
            await asyncio.to_thread(folders.discard, draft)
            raise

    async def _on_all_nodes(self, order: WriteSnapshot) -> None:
        replies = await self._core.agents.ask_all(order, _STAGE_TIMEOUT_S)
        if set(range(order.nodes)) - replies.keys():
            raise SpmdError("a node was lost")
        for frame in replies.values():
            if isinstance(written := frame.message, Written) and written.problem:
                raise SpmdError(written.problem)
