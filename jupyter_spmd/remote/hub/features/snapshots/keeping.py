"""The requests of %spmd_keep, and what is known of the newest snapshot."""

from __future__ import annotations

import asyncio
import os
import shutil
import time
from pathlib import Path

from .....output.wording import size
from .....protocol.errors import SpmdError
from .....protocol.expansion import expand, unset_in
from .....protocol.snapshots import (
    GetKeeping,
    Keeping,
    KeepSettings,
    Manifest,
    SnapshotInfo,
    StartKeeping,
    StopKeeping,
)
from ....common.allocation_folder import Folder
from ....common.environment import inherit
from ....messages.snapshots import KeepingPrepared, PrepareKeeping
from ...core import Core
from ...requests import Caller
from ..loops import Loops
from . import folders
from .setup_record import SetupRecord
from .taking import Order, Taker
from .timing import Timing
from .writing import Writer

_PREPARE_TIMEOUT_S = 50


class Snapshots:
    """Owns the parts, and what the user last asked for. On the hub's loop."""

    def __init__(self, core: Core, loops: Loops, folder: Folder) -> None:
        self._core, self._folder = core, folder
        self.home = folders.home_of(folder.path, folder.record.id)
        self.record = SetupRecord(core)
        self.taker = Taker(core, loops, self.record, self._after_change)
        self.writer: Writer = Writer(core, self.taker, self.home)
        self.timing = Timing(self.taker, self.writer, folder)
        self.wanted: KeepSettings | None = None  # also while a restart has it switched off
        self.was_stopped = False
        self._note = ""

    async def look_for_earlier(self) -> None:
        self.writer.newest = next(iter(await asyncio.to_thread(folders.find, self.home)), None)
        self._after_change()

    def _after_change(self) -> None:
        self._core.state.note_snapshot(self.newest() is not None)
        self.writer.nudge()

    def newest(self) -> SnapshotInfo | None:
        in_memory, stored = self.taker.newest, self.writer.newest
        if in_memory and not (stored and stored.manifest is in_memory.manifest):
            return self.describe(in_memory.manifest, None, bool(in_memory.folder))
        return stored and self.describe(stored.manifest, stored.path)

    def describe(self, manifest: Manifest, path: Path | None, lasts: bool = True) -> SnapshotInfo:
        job = "" if manifest.allocation == self._folder.record.id else manifest.job
        age = max(0.0, time.time() - manifest.taken_at)
        return SnapshotInfo(manifest.step, age, job, os.path.realpath(path) if path else "", lasts)

    def note_lost(self, node: int) -> None:
        if (newest := self.taker.newest) and node < newest.manifest.nodes:
            self.taker.newest = None
            self._after_change()

    def path_of(self, template: str) -> Path:
        """As a rank would understand it."""
        env = inherit(os.environ, "")
        env |= {name: expand(value, env) for name, value in self._folder.secrets.env.items()}
        for name in unset_in([template], env):
            raise SpmdError(f"${name} is not set in the job. Write the path of dir= out.")
        return Path(expand(template, env)).absolute()

    async def start(self, request: StartKeeping, _: Caller) -> Keeping:
        asked, note = request.settings.folder, ""
        if (stored := self.writer.newest) and not await asyncio.to_thread(stored.path.exists):
            await self.look_for_earlier()  # the user has deleted it
        folder = None if asked is None else self.path_of(asked) if asked else self.home
        try:
            marker = folder and await asyncio.to_thread(self._check_disk, folder, request)
        except OSError as error:
            note = f"{folder} cannot be written to ({error.strerror})"
            if asked:
                raise SpmdError(f"{note}. Pass another dir=.") from None
            marker = None
        try:
            blind = await self._prepare_nodes(PrepareKeeping(request.sizes, str(marker or "")))
        finally:
            if marker:
                await asyncio.to_thread(marker.unlink, missing_ok=True)
        if marker and blind:
            note = f"{blind[0]} does not share {folder}"
        self.wanted, self.was_stopped, self._note = request.settings, False, note
        self.taker.follow(Order(request.settings, request.job, None if note else folder))
        return self._state()

    def _check_disk(self, folder: Path, request: StartKeeping) -> Path:
        marker = folders.mark(folder, self._folder.record.id)
        has_one = (
            self.writer.newest and self.writer.newest.path.resolve().parent == folder.resolve()
        )
        needed, free = request.size_on_disk * (1 if has_one else 2), shutil.disk_usage(folder).free
        if needed > free:
            marker.unlink()
            raise SpmdError(
                f"A snapshot takes {size(request.size_on_disk)} on the disk, and the last stays "
                f"while the next is written. {folder} has {size(free)} free. Make room, pass "
                "another dir=, or pass dir=none to hold them in memory only."
            )
        return marker

    async def _prepare_nodes(self, order: PrepareKeeping) -> list[str]:
        """Returns the nodes that do not see the folder."""
        agents, blind = self._core.agents, []
        replies = await agents.ask_all(order, _PREPARE_TIMEOUT_S)
        for node in range(self._core.state.notebook.nodes):
            if not (
                node in replies and isinstance(reply := replies[node].message, KeepingPrepared)
            ):
                raise SpmdError(f"{agents.names[node]} did not answer. See %spmd_status.")
            if reply.problem:
                raise SpmdError(reply.problem)
            blind += [agents.names[node]] * (not reply.sees_folder)
        return blind

    async def get(self, request: GetKeeping, _: Caller) -> Keeping:
        if request.waits:
            await self.writer.catch_up()
        return self._state()

    async def stop(self, _: StopKeeping, __: Caller) -> Keeping:
        """The memory is freed, but for a snapshot that is nowhere else."""
        self.wanted, self.was_stopped = None, True
        self.taker.follow(None)
        await self.writer.catch_up()
        if (newest := self.newest()) and newest.path and not self.taker.order:
            self.taker.newest = None
            self.taker.follow(None)
        return self._state()

    def _state(self) -> Keeping:
        order, grant = self.taker.order, self.taker.grant.number
        folder, problem = str((order and order.folder) or ""), self.taker.take_problem()
        settings = order.settings if order else None
        return Keeping(settings, grant, self.newest(), folder, self._note, problem)
