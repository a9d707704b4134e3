"""The hub: one per allocation. It owns the state, and outlives the notebook.

One asyncio loop, and one ROUTER socket for notebooks and agents alike.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import time
import traceback
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial

import zmq.asyncio

from ...output.wording import duration
from ...protocol import events, messages, records
from ...protocol.codec import Frame, Message, decode, encode
from ...protocol.completion import Lookup
from ...protocol.errors import SpmdError
from ...protocol.events import TaskKind
from ...protocol.records import Record
from ...protocol.streams import StreamMessage
from ...protocol.work import Script
from ..common.allocation_folder import Folder
from ..common.async_tools import running_until
from ..messages.node import Task
from ..messages.recovery_grouped import Reports
from .agents import Agents
from .controlling_client import Control
from .features.completion import ask_a_rank
from .features.debugger import DebuggerOpener
from .features.scripts import ScriptRuns
from .features.status import gather_status
from .features.streams import StreamRouter
from .features.variables import VariableRouter
from .journal import Journal
from .listener import listen, start_authenticator
from .node_health import NodeHealth
from .output_pages import OutputPager
from .peers import Peers
from .prompt_owners import PromptOwners
from .recovery.coordinator import Coordinator
from .state import HubState
from .tasks import TaskRecord

_TICK_S = 1.0
_FIRST_ATTACH_GRACE_S = 30  # or a short linger could pass before the notebook has connected


def main(path: str) -> None:
    logging.basicConfig(format="%(asctime)s hub: %(message)s")  # stderr is the job's log
    logging.getLogger("jupyter_spmd").setLevel(logging.INFO)
    asyncio.run(Hub(Folder(path)).run())


class Hub:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._record = folder, folder.record
        self._world = HubState(folder.record.world_size)
        self._journal = Journal(folder.path / records.JOURNAL)
        self._pager = OutputPager(self._journal, folder.record.nodes)
        self._agents = Agents(folder, lambda peer, frame: self._peers.send(peer, frame))
        self._owners = PromptOwners(self._world, self._agents, self._on_event)
        self._streams = StreamRouter(self._agents.nodes, self._send)
        self._variables = VariableRouter(self._world, self._agents, self._send)
        self._health = NodeHealth(self._agents.nodes, folder.node_names)
        self._reason: str | None = None
        self._restarting = False
        self._ending = asyncio.Event()
        self._ended = asyncio.Event()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._end, messages.TOLD_TO_STOP)
        context = zmq.asyncio.Context()
        authenticator = start_authenticator(context, self._folder.secrets.key)
        self._peers = Peers(listen(context, self._folder), self._receive, self._lose)
        self._control = Control(self._peers, self._owners, self._record.local)
        async with running_until(self._ended) as self._spawn:
            self._coordinator = Coordinator(
                self._world, self._agents, self._on_event, self._start_task, self._spawn
            )
            self._stage = ScriptRuns(
                self._world,
                self._agents,
                self._coordinator,
                self._on_event,
                self._folder.path / records.LOG,
            )
            self._opener = DebuggerOpener(
                self._world, self._agents, self._owners, self._coordinator, self._start_task
            )
            for part in (self._start(), self._coordinator.watch(), self._shut_down()):
                self._spawn(part)
        self._peers.close()
        authenticator.stop()
        context.destroy()

    def _end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._ending.set()

    async def _start(self) -> None:
        try:
            await self._agents.start()
        except SpmdError as error:
            self._folder.report_error("hub", str(error))
            self._end("it could not start")
            return
        self._folder.write(records.READY, "")
        await self._keep_watch()

    async def _keep_watch(self) -> None:
        linger = self._record.linger
        self._control.used_at = time.monotonic() + _FIRST_ATTACH_GRACE_S
        while True:
            await asyncio.sleep(_TICK_S)
            self._health.note_asked(self._agents.ping())
            for notice in self._health.news_for(self._world.running_tasks()):
                self._on_event(notice)
            # Ranks at a breakpoint, and those that wait for them, would hold the nodes for ever.
            if self._control.has_users() or self._world.is_at_work:
                self._control.used_at = time.monotonic()
            elif linger is not None and time.monotonic() - self._control.used_at > linger:
                self._end(f"it was idle for {duration(linger)} with no notebook attached")

    async def _shut_down(self) -> None:
        await self._ending.wait()
        assert self._reason is not None
        self._pager.flush()
        # At once, since SLURM's SIGKILL may come before a failed node has been given up on.
        for peer in {*self._peers.callers, *filter(None, [self._control.notebook])}:
            self._send(peer, messages.Ending(self._reason))
        await self._agents.stop()
        self._pager.flush()
        self._journal.close()
        with contextlib.suppress(OSError):  # the job script tries again
            (self._folder.path / records.SECRETS).unlink(missing_ok=True)
            self._folder.write(records.REASON, self._reason)
        self._ended.set()

    def _send(self, peer: bytes, message: Message, number: int = 0, payload: bytes = b"") -> bool:
        return self._peers.send(peer, encode(message, number, payload))

    def _lose(self, peer: bytes) -> None:
        self._control.note_gone(peer)
        if peer in self._agents.nodes:
            node = self._agents.remove(peer)
            self._variables.note_lost(peer)
            self._streams.node_lost(node, self._folder.node_names[node])
            if not self._ending.is_set() and node < self._agents.shape.nodes:
                cause = f"was lost with the agent on {self._folder.node_names[node]}"
                self._stage.node_lost(node, cause)
                self._on_event(
                    events.Died(cause, ranks=frozenset(self._agents.shape.ranks_of(node)))
                )
            if not self._agents.nodes:
                self._end("the agents on all of its nodes were lost")

    def _hand_control_to(self, peer: bytes) -> None:
        if peer != self._control.notebook:
            self._streams.notebook_changed()
        self._control.hand_to(peer)
        self._variables.hand_to(peer)

    def _receive(self, peer: bytes, data: bytes) -> None:
        number = 0
        try:
            frame = decode(data)
            number = frame.number
            if peer in self._agents.nodes or isinstance(frame.message, messages.Join):
                self._health.note_heard(peer)
                self._from_agent(peer, frame)
            else:
                self._from_notebook(peer, frame)
        except Exception as error:  # noqa: BLE001 - one bad message must not cost the allocation
            self._refuse(peer, number, error)

    def _from_agent(self, peer: bytes, frame: Frame) -> None:
        match message := frame.message:
            case events.Event() | Reports() if self._restarting:
                pass  # from the old ranks
            case events.Event():
                self._on_event(self._stage.reword(message))
            case Reports():
                self._coordinator.receive(message)
            case StreamMessage():
                self._streams.from_agent(frame)
            case messages.Credit():
                self._spawn(self._grant_credit(peer))
            case messages.Ping():
                pass
            case messages.Stopped():
                self._lose(peer)
            case _ if not self._variables.from_agent(peer, frame):
                self._agents.receive(peer, message, frame.number)

    def _on_event(self, event: events.Event) -> None:
        for entry in self._world.apply(event):
            task = self._world.tasks.get(entry.task)
            if task and isinstance(entry, events.Finished):
                self._coordinator.nudge()
                if not task.busy and not self._restarting:
                    self._coordinator.end_of(task)
            self._pager.record(entry, task)
            if isinstance(entry, events.Prompted | events.Answered):
                self._coordinator.nudge()
            elif isinstance(entry, events.DebuggerClosed):
                self._coordinator.note_resumed()
            self._owners.after(entry, task)
        if isinstance(event, events.Prompted) and not self._control.is_attended:
            self._owners.end_questions()
        if isinstance(event, events.Died):
            self._variables.note_dead(event.ranks)

    async def _grant_credit(self, peer: bytes) -> None:
        await self._pager.wait_for_reader()
        self._send(peer, messages.Credit())

    def _from_notebook(self, peer: bytes, frame: Frame) -> None:
        message, number, _ = frame
        match message:
            case messages.Attach():
                self._hand_control_to(peer)
                self._send(peer, self._agents.attached, number)
            case messages.GetShape():
                attended = self._control.is_connected
                self._send(peer, replace(self._agents.attached, attended=attended), number)
            case messages.GetStatus():
                report = gather_status(message, self._world, self._agents, self._coordinator)
                self._spawn(self._reply(peer, number, report))
            case messages.FindCell():
                tasks = self._world.tasks.of_cell(message.cell)
                running = any(self._world.tasks[task].is_open for task in tasks)
                self._send(peer, messages.CellFound(tasks, running), number)
            case messages.FindRunning():
                tasks = tuple(task.number for task in self._world.tasks.open() if task.is_cell)
                self._send(peer, messages.CellFound(tasks, bool(tasks)), number)
            case messages.Debug() if not self._restarting:
                self._spawn(self._debug(peer, number, message))
            case messages.Claim():
                self._send(peer, messages.Claim(self._owners.claim(peer, message.ranks)), number)
            case messages.Answer():
                self._owners.answer(peer, message)
            case messages.Halt():
                self._owners.halt(peer, message)
            case messages.Leave():
                self._owners.let_go(peer, vanished=False)
                self._world.leave_unwatched(message.task)
            case messages.Follow():
                if not message.position:  # who asks for all of it wants the very latest too
                    self._pager.flush()
                self._follow(peer, number, self._world.tasks[message.task], message.position)
            case _ if peer != self._control.notebook and not isinstance(message, messages.Debug):
                raise SpmdError(
                    "Another notebook has taken control of this allocation. "
                    "Run %allocate again to take it back."
                )
            case messages.Release():
                self._end(messages.RELEASED)
            case StreamMessage():
                self._streams.from_notebook(peer, frame)
            case _ if self._restarting:
                raise SpmdError("The ranks are still restarting. Try again in a moment.")
            case Lookup():
                found = ask_a_rank(message, self._world, self._agents)
                self._spawn(self._reply(peer, number, found))
            case messages.Run() if not isinstance(message.work, Script) and self._stage.is_in_use:
                self._spawn(self._change_stage(peer, number, message))
            case messages.Run():
                self._run(peer, number, message)
            case messages.StageScript():
                self._spawn(self._change_stage(peer, number, message))
            case messages.Acknowledge():
                self._world.acknowledge(message.task)
            case messages.Interrupt():
                self._interrupt(message)
            case messages.Restart():
                shape, self._restarting = self._agents.reshaped(message), True
                self._spawn(self._restart(peer, number, shape, message.cold))
            case _:
                self._variables.from_notebook(frame)

    def _refuse_for_unseen_failure(self, peer: bytes, number: int) -> bool:
        if failed := self._world.take_unseen_failure():
            reason = f"Nothing was run, because {failed.title} went wrong in the background."
            self._send(peer, messages.Refused(reason, failed_task=failed.number), number)
        return bool(failed)

    async def _change_stage(
        self, peer: bytes, number: int, request: messages.StageScript | messages.Run
    ) -> None:
        """For a script's ranks, or back to the notebook's for a task of theirs."""
        self._stage.stop_preparing()
        try:
            async with self._stage.changing:
                if self._refuse_for_unseen_failure(peer, number):  # whose frames would go
                    return
                if isinstance(request, messages.StageScript):
                    await self._stage.set(request)
                    self._send(peer, messages.Launched(), number)
                    return
                if self._world.aside:
                    self._world.check_idle()
                await self._stage.clear()
                self._run(peer, number, request)
        except Exception as error:  # noqa: BLE001 - it would end the hub
            self._refuse(peer, number, error)

    def _run(self, peer: bytes, number: int, run: messages.Run) -> None:
        if run.work.kind is TaskKind.CELL and self._refuse_for_unseen_failure(peer, number):
            return
        if isinstance(run.work, Script) and not self._stage.is_ready:
            raise SpmdError("Other work took the place of the script's ranks. Run it again.")
        task = self._start_task(run)
        if isinstance(run.work, Script):
            self._stage.begin(task)
            self._spawn(self._stage.oversee(task))
        if run.background:
            self._send(peer, messages.Begun(task.cell), number)
        else:
            follow = partial(self._follow, peer, number, task, task.start)
            self._pager.expect_quick(task, partial(self._send_page, peer, number), follow)

    def _interrupt(self, interrupt: messages.Interrupt) -> None:
        self._agents.broadcast(interrupt)
        for task in self._world.running_tasks():
            if interrupt.task in (None, task.number):
                self._stage.note_interrupt()
                self._on_event(events.InterruptSent(task=task.number))
                self._owners.end_prompts(task)
        if (ended := self._world.recovering) and interrupt.task in (None, ended.number):
            ended.interrupts += 1  # the second one ends the wait for its GPU work
        self._coordinator.nudge()

    async def _debug(self, peer: bytes, number: int, request: messages.Debug) -> None:
        try:
            reply, summary = await self._opener.open(peer, request, self._control.notebook)
            self._send(peer, reply, number, summary)
        except Exception as error:  # noqa: BLE001 - it would end the hub
            self._refuse(peer, number, error)

    def _refuse(self, peer: bytes, number: int, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, SpmdError):
            traceback.print_exception(error)
            reason = f"The hub failed with {error!r}. See {self._folder.path / records.LOG}."
        self._send(peer, messages.Refused(reason, getattr(error, "code", None)), number)

    def _start_task(self, run: messages.Run) -> TaskRecord:
        task, run = self._world.begin(run)
        self._agents.send(run.ranks, Task(task.number, run))
        what = run.work.kind, task.cell, run.work.source, isinstance(run.work, Script)
        self._on_event(events.Started(*what, task=task.number, ranks=run.ranks))
        self._coordinator.nudge()
        return task

    async def _restart(self, peer: bytes, number: int, shape: Record, cold: bool) -> None:
        world = self._world
        async with self._stage.changing:
            await self._stage.clear()
        self._on_event(events.Died(events.RESTARTED, ranks=world.alive))
        if world.recovering:
            self._on_event(events.Recovered((), task=world.recovering.number))
        world.renew(shape.world_size)
        reply: Message
        try:
            await self._agents.restart(shape, cold)
            reply = self._agents.attached
        except SpmdError as error:
            self._on_event(events.Died("did not restart", ranks=world.alive))
            reply = messages.Refused(
                f"The ranks did not restart. {error}\n{self._folder.path / records.LOG} has their "
                "output. The nodes are still held: correct it, and run %spmd_restart again."
            )
        self._coordinator.forget()
        self._restarting = False
        self._send(peer, reply, number)

    def _follow(self, peer: bytes, number: int, task: TaskRecord, position: int) -> None:
        async def follow() -> None:
            try:
                await self._pager.send(task, position, partial(self._send_page, peer, number))
            except SpmdError as error:
                self._refuse(peer, number, error)

        self._spawn(follow())

    def _send_page(self, peer: bytes, number: int, page: messages.Page, lines: bytes) -> bool:
        return self._send(peer, page, number, lines)

    async def _reply(self, peer: bytes, number: int, reply: Awaitable[Message]) -> None:
        self._send(peer, await reply, number)
