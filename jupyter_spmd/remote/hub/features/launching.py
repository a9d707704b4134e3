"""Starting the notebook's ranks, and starting all or some of them anew."""

from __future__ import annotations

import logging

from ....protocol import events, records
from ....protocol.errors import SpmdError
from ....protocol.messages import Attached, Restart
from ....protocol.ranks import Ranks
from ...common.allocation_folder import Folder
from ...messages.agents import CheckRestart
from .. import refusals
from ..core import Core
from ..rank_set import RankSet
from ..requests import Caller
from .scripts import ScriptRuns

_log = logging.getLogger(__name__)


class Launcher:
    """Makes the notebook's rank sets. It knows if a restart is being checked. On the hub's loop."""

    def __init__(self, core: Core, scripts: ScriptRuns, folder: Folder) -> None:
        self._core, self._scripts, self._folder = core, scripts, folder
        self._is_checking = False

    def describe(self, attended: bool = False) -> Attached:
        ranks, joins = self._core.state.notebook, self._core.agents.joins
        nodes = tuple(joins[n].info for n in range(ranks.nodes))
        return Attached(nodes, ranks.procs, attended, self._is_checking)

    async def launch(self, rank_set: RankSet, restart: Restart | None = None) -> None:
        await self._core.agents.take_step(restart, rank_set.nodes)
        await self._core.agents.launch(rank_set, self._core.agents.joins[0].store_port)
        self._core.state.mark_ready(rank_set)

    def check_ready(self, _: Caller) -> None:
        if self._is_checking:
            raise SpmdError(refusals.RESTARTING)
        refusals.check_ready(self._core.state.notebook)

    async def replace(self, ranks: Ranks) -> bool:
        """New processes for these, beside the others. Returns whether they have started."""
        core, rank_set = self._core, self._core.state.notebook
        core.state.replace_ranks(ranks)
        self._is_checking = True
        try:
            await core.agents.launch(rank_set, core.agents.joins[0].store_port, ranks)
        except SpmdError as error:
            _log.warning("the ranks were not replaced: %s", error)
            core.emit(events.Died("did not restart", ranks=ranks), rank_set)
            return False
        finally:
            self._is_checking = False
        return True

    async def restart(self, request: Restart) -> None:
        """No rank is ended until every node has shown that it can start new ones."""
        core, state = self._core, self._core.state
        nodes, procs = request.nodes or state.notebook.nodes, request.procs or state.notebook.procs
        self._check_room(nodes, procs)
        lost, self._is_checking = core.agents.first_lost(nodes), True
        try:
            await core.agents.take_step(CheckRestart(request.cold), nodes if lost is None else lost)
        except SpmdError as error:
            raise SpmdError(
                f"Nothing was restarted, and the ranks keep their variables. {error}\n"
                + self._way_on()
            ) from None
        finally:
            self._is_checking = False
        core.retire(state.script)
        core.retire(state.notebook)
        if lost is not None:
            core.agents.close_gaps()
        await self._relaunch(state.add_rank_set(nodes, procs, is_script=False), request)

    def _way_on(self) -> str:
        if (log := self._folder.path / records.LOG).exists():
            return f"{log} has any output. Correct it, and run %spmd_restart again."
        return (
            f"{self._folder.path} has been deleted. Leave out cold, or save what you need and "
            "then %deallocate and %allocate again."
        )

    async def _relaunch(self, rank_set: RankSet, request: Restart) -> None:
        try:
            async with self._scripts.changing():
                await self._scripts.clear()
            await self.launch(rank_set, request)
        except SpmdError as error:
            self._core.emit(events.Died("did not restart", ranks=rank_set.alive), rank_set)
            raise SpmdError(
                f"The ranks did not restart. {error}\n{self._folder.path / records.LOG} has their "
                "output. The nodes are still held: correct it, and run %spmd_restart again."
            ) from None
        finally:
            self._core.state.mark_ready(rank_set)  # if only for another restart

    def _check_room(self, nodes: int, procs: int) -> None:
        held = self._folder.record
        if nodes > held.nodes or procs > max(held.procs, held.gpus):
            raise SpmdError(
                f"This allocation has room for nodes={held.nodes} "
                f"procs={max(held.procs, held.gpus)}, so nothing was restarted. "
                "For more, %deallocate and %allocate again."
            )
        lost, left = self._core.agents.first_lost(nodes), len(self._core.agents.nodes)
        if lost == 0 or (lost and nodes > left):  # the first has the store
            fewer = f"Restart with nodes={left}, or " if lost else "For new ranks, "
            raise SpmdError(
                f"The agent on {self._folder.node_names[lost]} was lost, so nothing was "
                f"restarted. {fewer}%deallocate and %allocate again."
            )
