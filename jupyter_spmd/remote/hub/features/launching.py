"""Starting the notebook's ranks, and starting them anew."""

from __future__ import annotations

from collections.abc import Awaitable

from ....protocol import events, records
from ....protocol.errors import SpmdError
from ....protocol.messages import Attached, Restart
from ...common.allocation_folder import Folder
from ..core import Core
from ..rank_set import RankSet
from ..requests import Caller
from .scripts import ScriptRuns


class Launcher:
    """Makes the notebook's rank sets. It keeps no state, and runs on the hub's loop."""

    def __init__(self, core: Core, scripts: ScriptRuns, folder: Folder) -> None:
        self._core, self._scripts, self._folder = core, scripts, folder

    def describe(self, attended: bool = False) -> Attached:
        ranks, joins = self._core.state.notebook, self._core.agents.joins
        return Attached(tuple(joins[n].info for n in range(ranks.nodes)), ranks.procs, attended)

    async def launch(self, rank_set: RankSet, restart: Restart | None = None) -> None:
        await self._core.agents.take_step(restart, rank_set.nodes)
        await self._core.agents.launch(rank_set, self._core.agents.joins[0].store_port)
        self._core.state.mark_ready(rank_set)

    def restart(self, request: Restart, _: Caller) -> Awaitable[Attached]:
        """The old ranks are retired at once, so that nothing more of theirs is heard."""
        core, state = self._core, self._core.state
        nodes, procs = request.nodes or state.notebook.nodes, request.procs or state.notebook.procs
        self._check_room(nodes, procs)
        core.retire(state.script)
        core.retire(state.notebook)
        return self._relaunch(state.add_rank_set(nodes, procs, is_script=False), request)

    async def _relaunch(self, rank_set: RankSet, request: Restart) -> Attached:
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
        return self.describe()

    def _check_room(self, nodes: int, procs: int) -> None:
        held = self._folder.record
        if nodes > held.nodes or procs > max(held.procs, held.gpus):
            raise SpmdError(
                f"This allocation has room for nodes={held.nodes} "
                f"procs={max(held.procs, held.gpus)}, so nothing was restarted. "
                "For more, %deallocate and %allocate again."
            )
        if (lost := self._core.agents.first_lost(nodes)) is not None:
            fewer = f"Restart with nodes={lost}, or " if lost else "For new ranks, "
            raise SpmdError(
                f"The agent on {self._folder.node_names[lost]} was lost, so nothing was "
                f"restarted. {fewer}%deallocate and %allocate again."
            )
