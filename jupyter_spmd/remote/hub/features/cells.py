"""Running a task for the notebook, and following it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from ....protocol import messages
from ....protocol.events import TaskKind
from ....protocol.work import Script
from ..core import Core
from ..prompt_owners import PromptOwners
from ..rank_set import RankSet
from ..refusals import check_idle
from ..requests import Caller
from .scripts import ScriptRuns


@dataclass
class Cells:
    """The handlers of those requests. It keeps no state, and runs on the hub's loop."""

    _core: Core
    _scripts: ScriptRuns
    _owners: PromptOwners
    _finish: Callable[[Caller, Awaitable[None]], None]  # does the rest in the background

    def run(self, run: messages.Run, caller: Caller) -> Awaitable[None] | None:
        script = self._core.state.script
        if script and script.running and (run.at_once or script.between_steps):
            ranks = run.ranks & script.alive if run.at_once else run.ranks
            self._start(replace(run, ranks=ranks or run.ranks), caller, script)
            return None
        if self._scripts.is_in_use and not isinstance(run.work, Script):
            return self._run_after_script(run, caller)
        self._start(run, caller)
        return None

    async def _run_after_script(self, run: messages.Run, caller: Caller) -> None:
        async with self._scripts.changing():
            self._core.state.check_nothing_unseen()  # as clearing discards its frames
            if self._core.state.script:
                check_idle(self._core.state.script)
            await self._scripts.clear()
            self._start(run, caller)

    def _start(self, run: messages.Run, caller: Caller, script: RankSet | None = None) -> None:
        if run.work.kind is TaskKind.CELL:
            self._core.state.check_nothing_unseen()
        if isinstance(run.work, Script):
            task = self._scripts.begin(run)
        else:
            task = self._core.start_task(script or self._core.state.notebook, run)
        if run.background:
            caller.reply(messages.Begun(task.cell))
            return
        pages = partial(self._core.pager.send, task, task.span.start, caller.reply)
        self._core.pager.expect_quick(task, caller.reply, lambda: self._finish(caller, pages()))

    def follow(self, request: messages.Follow, caller: Caller) -> Awaitable[None]:
        if not request.position:  # a new reader also needs the events that are held for merging
            self._core.pager.flush()
        task = self._core.state.tasks[request.task]
        return self._core.pager.send(task, request.position, caller.reply)

    def find(self, request: messages.FindCell, _: Caller) -> messages.CellFound:
        tasks = self._core.state.tasks.of_cell(request.cell)
        return messages.CellFound(
            tasks, any(self._core.state.tasks[task].is_open for task in tasks)
        )

    def find_running(self, request: messages.FindRunning, _: Caller) -> messages.CellFound:
        cells = (task for task in self._core.state.tasks.open() if task.is_cell)
        tasks = tuple(task.number for task in cells if task.ranks & (request.ranks or task.ranks))
        return messages.CellFound(tasks, bool(tasks))

    def leave(self, request: messages.Leave, caller: Caller) -> None:
        self._owners.let_go(caller.peer, vanished=False)
        self._core.state.leave_unwatched(request.task)

    def acknowledge(self, request: messages.Acknowledge, _: Caller) -> None:
        self._core.state.acknowledge(request.task)
