"""The hub's part: putting a script's ranks in the place of the notebook's, and back again.

A script's task is a cell to everything else, so output, stuck ranks and the debugger need no more.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ....output.wording import size
from ....protocol import events
from ....protocol.errors import SpmdError
from ....protocol.events import Failure, Finished, RankState
from ....protocol.messages import Interrupt, StageScript
from ....protocol.records import Record
from ...common.async_tools import wait_at_most
from ...messages.scripts import EndScript, KillScript, LaunchScript, PrepareScript, ScriptPrepared
from ..agents import Agents
from ..recovery.coordinator import Coordinator
from ..state import HubState
from ..tasks import TaskRecord

_RELEASE_S = 5  # for the peers of a failed rank to fail too, or to be found waiting for it
_STOP_S = 30  # as torchrun allows after its signal
_DOUBLE_CLICK_S = 0.5
_END_S = 20
_MUCH_GPU_MEMORY = 2 * 2**30


class ScriptRuns:
    def __init__(
        self,
        world: HubState,
        agents: Agents,
        coordinator: Coordinator,
        emit: Callable[[events.Event], None],
        log: Path,
    ) -> None:
        self._world, self._agents, self._coordinator, self._emit = world, agents, coordinator, emit
        self._log = log
        self._abandoned = asyncio.Event()
        self.changing = asyncio.Lock()  # held around `set` and `clear`
        self.is_ready = False  # the engines have yet to run their script
        self._has_processes = self._is_stopping_peers = False
        self._gpu_memory = self._interrupts = 0

    @property
    def is_in_use(self) -> bool:
        return self._has_processes or self.changing.locked()

    async def set(self, request: StageScript) -> None:
        agents, held = self._agents, self._agents.shape
        self._world.check_idle()
        shape = replace(held, nodes=request.nodes or held.nodes, procs=request.procs or held.procs)
        if shape.nodes > held.nodes or shape.procs > held.procs:
            raise SpmdError(
                f"Nothing was run: the script asks for nodes={shape.nodes} procs={shape.procs}, "
                f"and the notebook has nodes={held.nodes} procs={held.procs}. Write `%spmd_run "
                "FILE ARGS` to use those, or %deallocate and %allocate more."
            )
        if lost := sorted(set(range(shape.nodes)) - {*agents.nodes.values()}):
            raise SpmdError(
                f"Nothing was run: the agent on {agents.attached.nodes[lost[0]].name} was lost. "
                "Ask for fewer nodes=, or %deallocate and %allocate again."
            )
        self.give_way()
        self._has_processes = False  # preparing ends them
        try:
            prepared = await self._prepare(request, shape)
            self._has_processes = True
            self._gpu_memory = max(each.gpu_memory for each in prepared.values())
            self._world.check_idle()  # a terminal may have opened a debugger meanwhile
            self._world.set_aside(shape.world_size)
            self._coordinator.set_aside()
            agents.script_shape, port = shape, prepared[0].store_port
            launch = LaunchScript(agents.master_addr(), port, shape.nodes, shape.procs)
            await agents.call_all(launch, shape)
        except SpmdError as error:
            await self.clear()
            raise SpmdError(
                f"The script's ranks did not start. {error}\n{self._log} has their output."
            ) from None
        self.is_ready = True

    async def _prepare(self, request: StageScript, shape: Record) -> dict[int, ScriptPrepared]:
        order = PrepareScript(shape.nodes, shape.procs, request.cold, request.env)
        self._abandoned.clear()
        calling = asyncio.ensure_future(self._agents.call_all(order, shape))
        waiting = asyncio.ensure_future(self._abandoned.wait())
        await asyncio.wait((calling, waiting), return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        if calling.cancel():
            raise SpmdError("Other work took their place.")
        return {n: r for n, r in calling.result().items() if isinstance(r, ScriptPrepared)}

    def stop_preparing(self) -> None:
        """The user has stopped waiting for an import, and the next cell should not wait either."""
        self._abandoned.set()

    async def clear(self) -> None:
        """It waits for their end, because the next cell may need their memory."""
        if self._has_processes:
            self.give_way()
            await self._agents.gather(EndScript(), _END_S)
            self._has_processes = False

    def give_way(self) -> None:
        """To the notebook's ranks. The agents have to be told next."""
        self.is_ready = False
        if script := self._agents.script_shape:
            self._cut_short(range(script.world_size), events.RESTARTED)
            self._world.take_back()
            self._coordinator.take_back()
            self._agents.script_shape = None

    def node_lost(self, node: int, cause: str) -> None:
        if (script := self._agents.script_shape) and node < script.nodes:
            self._cut_short(script.ranks_of(node), cause)

    def _cut_short(self, ranks: range, cause: str) -> None:
        for task in self._world.running_tasks():
            if busy := frozenset(task.busy.intersection(ranks)):
                failure = Failure(cause, cause)
                self._emit(Finished(RankState.DEAD, failure, task=task.number, ranks=busy))

    def note_interrupt(self) -> None:
        self._interrupts += 1

    def reword(self, event: events.Event) -> events.Event:
        """Ranks that were stopped for a peer's failure were not interrupted by the user."""
        if not (self._is_stopping_peers and isinstance(event, Finished)):
            return event
        if event.state is not RankState.INTERRUPTED:
            return event
        failure = event.failure or Failure("")
        summary = f"was stopped {failure.where}".strip() + ", as the script had failed"
        return replace(event, state=RankState.RELEASED, failure=replace(failure, summary=summary))

    def begin(self, task: TaskRecord) -> None:
        self.is_ready, self._interrupts = False, 0
        if self._gpu_memory > _MUCH_GPU_MEMORY:
            warning = (
                f"The script shares its GPUs, and up to {size(self._gpu_memory)} of each is in "
                "use. %spmd_restart frees what the notebook's ranks hold, with their variables."
            )
            self._emit(events.Notice(warning, task=task.number))

    async def oversee(self, task: TaskRecord) -> None:
        """As under torchrun, a failure or an interrupt ends every rank, by force if need be."""

        def is_ending() -> bool:
            return task.interrupted or not task.busy

        await wait_at_most(None, task.grown, lambda: task.troubled or is_ending())
        await wait_at_most(_RELEASE_S, task.grown, is_ending)
        await wait_at_most(None, task.grown, lambda: is_ending() or not self._world.paused)
        if not is_ending():
            self._is_stopping_peers = True
            self._agents.broadcast(Interrupt(task.number))
            task.stopped = True
            self._coordinator.nudge()
        enough = 1 if self._is_stopping_peers else 2
        await wait_at_most(_STOP_S, task.grown, lambda: not task.busy or self._interrupts >= enough)
        await wait_at_most(_DOUBLE_CLICK_S, task.grown, lambda: not task.busy)
        if task.busy:
            self._agents.broadcast(KillScript())
            await wait_at_most(None, task.grown, lambda: not task.busy)
        self._is_stopping_peers = False
