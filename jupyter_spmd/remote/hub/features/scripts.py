"""The hub's part in %spmd_run: a rank set for each run, beside the notebook's.

A script's task is a cell to everything else, so output, stuck ranks and the debugger need no more.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ....output.wording import size
from ....protocol import events
from ....protocol.errors import SpmdError
from ....protocol.messages import Done, Interrupt, Run, StageScript
from ...common.async_tools import wait_at_most
from ...messages.agents import EndScript, KillScript, PrepareScript, ScriptPrepared
from ..core import Core
from ..rank_set import Life, RankSet
from ..recovery.coordinator import Recovery
from ..refusals import check_idle
from ..requests import Caller
from ..tasks import TaskRecord

_RELEASE_S = 5  # for the peers of a failed rank to fail too, or to be found waiting for it
_STOP_S = 30  # as torchrun allows after its signal
_DOUBLE_CLICK_S = 0.5
_END_S = 20
_MUCH_GPU_MEMORY = 2 * 2**30


class ScriptRuns:
    """Starts and ends scripts' rank sets, one change at a time. On the hub's loop."""

    def __init__(self, core: Core, recovery: Recovery, log: Path) -> None:
        self._core, self._state, self._recovery, self._log = core, core.state, recovery, log
        self._lock, self._abandoned = asyncio.Lock(), asyncio.Event()
        self._gpu_memory = 0

    @property
    def is_in_use(self) -> bool:
        return bool(self._state.script) or self._lock.locked()

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Whoever enters has stopped waiting for an earlier script's imports, so those end."""
        self._abandoned.set()
        async with self._lock:
            yield

    async def stage(self, request: StageScript, _: Caller) -> Done:
        async with self.changing():
            self._state.check_nothing_unseen()  # as a new script discards the last one's frames
            check_idle(self._state.current)
            nodes, procs = self._shape(request)
            self._core.retire(self._state.script)  # preparing ends its processes
            try:
                prepared = await self._prepare(
                    PrepareScript(nodes, procs, request.cold, request.env)
                )
                self._gpu_memory = max(each.gpu_memory for each in prepared.values())
                script = self._state.add_rank_set(nodes, procs, is_script=True)
                check_idle(self._state.notebook)  # a terminal may have opened a debugger meanwhile
                await self._core.agents.launch(script, prepared[0].store_port)
            except SpmdError as error:
                await self.clear()
                raise SpmdError(
                    f"The script's ranks did not start. {error}\n{self._log} has their output."
                ) from None
            self._state.mark_ready(script)
        return Done()

    def _shape(self, request: StageScript) -> tuple[int, int]:
        held, agents = self._state.notebook, self._core.agents
        nodes, procs = request.nodes or held.nodes, request.procs or held.procs
        if nodes > held.nodes or procs > held.procs:
            record = agents.record
            more = "%deallocate and %allocate more"
            if nodes <= record.nodes and procs <= max(record.procs, record.gpus):
                more = f"`%spmd_restart nodes={nodes} procs={procs}`, which keeps the nodes"
            raise SpmdError(
                f"Nothing was run: the script asks for nodes={nodes} procs={procs}, "
                f"and the notebook has nodes={held.nodes} procs={held.procs}. Write `%spmd_run "
                f"FILE ARGS` to use those, or {more}."
            )
        if (lost := agents.first_lost(nodes)) is not None:
            raise SpmdError(
                f"Nothing was run: the agent on {agents.names[lost]} was lost. "
                "Ask for fewer nodes=, or %deallocate and %allocate again."
            )
        return nodes, procs

    async def _prepare(self, order: PrepareScript) -> dict[int, ScriptPrepared]:
        self._abandoned.clear()
        calling = asyncio.ensure_future(self._core.agents.take_step(order, order.nodes))
        waiting = asyncio.ensure_future(self._abandoned.wait())
        await asyncio.wait((calling, waiting), return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        if calling.cancel():
            raise SpmdError("Other work took their place.")
        return {n: r for n, r in calling.result().items() if isinstance(r, ScriptPrepared)}

    async def clear(self) -> None:
        """End the script's processes and wait for that, as the next cell may need their memory."""
        if self._state.script:
            self._core.retire(self._state.script)
            await self._core.agents.ask_all(EndScript(), _END_S)

    def begin(self, run: Run) -> TaskRecord:
        script = self._state.script
        if not script or script.life is not Life.READY or script.has_run:
            raise SpmdError("Other work took the place of the script's ranks. Run it again.")
        task = self._core.start_task(script, run)
        if self._gpu_memory > _MUCH_GPU_MEMORY:
            warning = (
                f"The script shares its GPUs, and up to {size(self._gpu_memory)} of each is in "
                "use. %spmd_restart frees what the notebook's ranks hold, with their variables."
            )
            self._core.emit(events.Notice(warning, task=task.number), script)
        self._core.spawn(self._oversee(script, task))
        return task

    async def _oversee(self, script: RankSet, task: TaskRecord) -> None:
        """As under torchrun, a failure or an interrupt ends every rank, by force if need be."""

        def is_ending() -> bool:
            return task.interrupted or not task.busy

        await wait_at_most(None, task.grown, lambda: task.troubled or is_ending())
        await wait_at_most(_RELEASE_S, task.grown, is_ending)
        await wait_at_most(None, task.grown, lambda: is_ending() or not script.paused)
        if not is_ending():
            self._core.agents.send(script, Interrupt(task.number))
            self._state.note_interrupted_by_hub(task)
            self._recovery.of(script).nudge()
        enough = 1 if task.interrupted_by_hub else 2
        await wait_at_most(_STOP_S, task.grown, lambda: not task.busy or task.requests >= enough)
        await wait_at_most(_DOUBLE_CLICK_S, task.grown, lambda: not task.busy)
        if task.busy:
            self._core.agents.send(script, KillScript())
