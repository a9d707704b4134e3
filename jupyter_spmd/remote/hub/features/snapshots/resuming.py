"""The hub's part in %spmd_resume: choosing a snapshot, and getting a whole set of ranks again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from .....protocol.errors import SpmdError
from .....protocol.messages import Restart
from .....protocol.ranks import Ranks
from .....protocol.snapshots import Manifest, PrepareResume, ResumePrepared, SnapshotInfo
from ....common.async_tools import wait_at_most
from ... import refusals
from ...core import Core
from ...node_health import NodeHealth
from ...recovery.coordinator import Recovery
from ...requests import Caller
from ...tasks import TaskRecord
from ..launching import Launcher
from . import folders
from .folders import Stored
from .keeping import Snapshots

_RELEASE_PATIENCE_S = 60  # for the survivors of a failure to leave their cell


@dataclass
class Resuming:
    """It keeps no state, and runs on the hub's loop."""

    _core: Core
    _snapshots: Snapshots
    _launcher: Launcher
    _recovery: Recovery
    _health: NodeHealth
    _give_up_on: Callable[[int], None]  # a node

    async def prepare(self, request: PrepareResume, _: Caller) -> ResumePrepared:
        core, snapshots, taker = self._core, self._snapshots, self._snapshots.taker
        in_use = range(core.state.notebook.nodes)
        lost = sorted(set(in_use) - (set(core.agents.nodes.values()) - self._health.nodes))
        names = tuple(core.agents.names[node] for node in lost)
        if not (lost or request.dry_run):
            await self._wait_until_idle()
        manifest, info, in_memory = await self._choose(request, bool(lost))
        settings = None if snapshots.was_stopped else snapshots.wanted or manifest.settings
        setup, replaced = snapshots.record.setup, frozenset(core.state.notebook.dead)
        if not request.dry_run:
            taker.follow(None)
            replaced = await self._revive(lost)
            core.state.acknowledge_all()
            taker.follow(None)  # which also tells the new ranks where their snapshot is
        found = manifest, info, in_memory, taker.grant.number
        return ResumePrepared(*found, setup, settings, replaced, names)

    async def _wait_until_idle(self) -> None:
        ranks = self._core.state.current
        for task in filter(None, [*ranks.running_tasks(), ranks.recovering]):
            if task.troubled or task.recovering:
                await _end_of(task)
        refusals.check_idle(ranks)

    async def _choose(
        self, request: PrepareResume, has_lost_nodes: bool
    ) -> tuple[Manifest, SnapshotInfo, bool]:
        snapshots, ranks = self._snapshots, self._core.state.notebook
        held = None if has_lost_nodes else snapshots.taker.newest
        if held and not request.folder and request.job in ("", held.manifest.job):
            if (held.manifest.nodes, held.manifest.procs) == (ranks.nodes, ranks.procs):
                snapshots.record.offer(held.payloads)
                return held.manifest, snapshots.describe(held.manifest, None), True
            await snapshots.writer.catch_up()
            if not ((newest := snapshots.newest()) and newest.path):
                shape = f"nodes={held.manifest.nodes} procs={held.manifest.procs}"
                raise SpmdError(
                    "The newest snapshot is only in memory, where it cannot be resharded. Run "
                    f"`%spmd_restart {shape}` first."
                )
        stored = await asyncio.to_thread(self._find, request)
        try:
            snapshots.record.offer(await asyncio.to_thread(stored.payloads))
        except OSError as error:
            raise SpmdError(f"{stored.path} cannot be read: {error}") from None
        return stored.manifest, snapshots.describe(stored.manifest, stored.path), False

    def _find(self, request: PrepareResume) -> Stored:
        home, own = self._snapshots.home, self._snapshots.writer.newest
        if request.folder:
            found = folders.find(place := self._snapshots.path_of(request.folder), minds_newer=True)
        elif request.job:
            found = folders.find(place := home.parent, "*/*", minds_newer=True)
        else:  # without its link, only the writer knows of its own
            found = folders.find(place := home, minds_newer=True)
            found = [own, *found] if own and own.path.exists() else found
        if chosen := [each for each in found if request.job in ("", each.manifest.job)]:
            return chosen[0]
        if known := ", ".join(list(dict.fromkeys(each.manifest.job for each in found))[:8]):
            raise SpmdError(f"{place} has no snapshot of job {request.job}, but of {known}.")
        others = "For another notebook's, pass its job= or the dir= that it is in."
        raise SpmdError(f"There is no snapshot in {place}. %spmd_keep takes them. {others}")

    async def _revive(self, lost: list[int]) -> Ranks:
        """Returns the new ranks. With a node gone, that is all, as their numbers change."""
        core, ranks = self._core, self._core.state.notebook
        for node in lost:
            self._give_up_on(node)
        if not lost:
            coordinator = self._recovery.of(ranks)
            coordinator.forget(unfit := await coordinator.unfit_ranks())
            if not unfit or await self._launcher.replace(unfit):
                return unfit
        await self._launcher.restart(Restart(False, min(ranks.nodes, len(core.agents.nodes))))
        return core.state.notebook.alive


async def _end_of(task: TaskRecord) -> None:
    await wait_at_most(_RELEASE_PATIENCE_S, task.grown, lambda: not task.is_open)
