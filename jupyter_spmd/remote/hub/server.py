"""The hub process: it puts the features together, and runs from the job's start to its end.

One asyncio loop, and one ROUTER socket for notebooks and agents alike. Only the journal's
reading and writing of the disk have threads of their own.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import time
from dataclasses import replace
from functools import partial

import zmq.asyncio

from ...output.wording import duration
from ...protocol import events, messages, records, snapshots
from ...protocol.codec import Frame, Message, decode, encode
from ...protocol.completion import Lookup
from ...protocol.errors import SpmdError
from ...protocol.streams import StreamMessage
from ...protocol.transfers import DropPush, OpenPush, ReadPayload
from ..common.allocation_folder import Folder
from ..common.async_tools import Spawn, running_until
from ..messages.agents import Credit, FromRanks, Join, Ping, Stop, Stopped
from ..messages.recovery_grouped import Reports
from ..messages.snapshots import Taken
from .agents import Agents
from .controlling_client import Control
from .core import Core
from .features.cells import Cells
from .features.completion import ask_a_rank
from .features.debugger import DebuggerOpener
from .features.launching import Launcher
from .features.loops import Loops
from .features.scripts import ScriptRuns
from .features.snapshots.keeping import Snapshots
from .features.snapshots.resuming import Resuming
from .features.status import gather_status
from .features.streams import StreamRouter
from .features.variables import open_push, read_payload
from .journal import Journal
from .listener import listen, start_authenticator
from .node_health import NodeHealth
from .output_pages import OutputPager
from .peers import Peers
from .prompt_owners import PromptOwners
from .recovery.coordinator import Recovery
from .requests import Caller, Check, Dispatcher, Handler
from .state import HubState

_TICK_S = 1.0
_FIRST_ATTACH_GRACE_S = 30  # or a short linger could pass before the notebook has connected

_log = logging.getLogger(__name__)


def main(path: str) -> None:
    logging.basicConfig(format="%(asctime)s hub: %(message)s")  # stderr is the job's log
    logging.getLogger("jupyter_spmd").setLevel(logging.INFO)
    asyncio.run(_serve(Folder(path)))


async def _serve(folder: Folder) -> None:
    context, ended = zmq.asyncio.Context(), asyncio.Event()
    authenticator = start_authenticator(context, folder.secrets.key)
    async with running_until(ended) as spawn:
        hub = Hub(folder, listen(context, folder), spawn)
        spawn(hub.run(ended))
    hub.peers.close()
    authenticator.stop()
    context.destroy()


class Hub:
    """Owns the parts, and the reason for the allocation's end. It sorts what the socket brings."""

    def __init__(self, folder: Folder, socket: zmq.Socket[bytes], spawn: Spawn) -> None:
        record, log = folder.record, folder.path / records.LOG
        self._folder, self._reason, self._ending = folder, "", asyncio.Event()
        self.peers = peers = Peers(socket, self._receive, self._lose)
        self._journal = Journal(folder.path / records.JOURNAL)
        self._agents = Agents(folder, peers.send)
        self._state: HubState = HubState(
            record.nodes, record.procs, lambda ranks, task: self._recovery.of(ranks).is_needed(task)
        )
        pager = OutputPager(self._journal, record.nodes)
        self._core = core = Core(self._state, self._agents, pager, spawn)
        self._recovery: Recovery = Recovery(core)
        self._owners = PromptOwners(core)
        self._control = Control(peers, self._owners, record.local)
        core.listeners += self._control.after, self._agents.after
        self._given_up: set[bytes] = set()  # agents that were silent
        self._health = NodeHealth(self._agents.nodes, folder.node_names)
        self._streams = StreamRouter(self._agents)
        self._scripts = ScriptRuns(core, self._recovery, log)
        self._launcher = Launcher(core, self._scripts, folder)
        self._loops = Loops(core, self._recovery, self._owners)
        self._snapshots = Snapshots(core, self._loops, folder)
        self._requests: Dispatcher = Dispatcher(self._handlers(), peers.send, spawn, log)

    def _handlers(self) -> dict[type[Message], Handler]:
        """Every request of a notebook, a terminal or a new agent, and what must hold for it."""
        core, owners, recovery, control = self._core, self._owners, self._recovery, self._control
        agents, loops, keeping = self._agents, self._loops, self._snapshots
        cells = Cells(core, self._scripts, owners, lambda *a: self._requests.finish(*a))
        resuming = Resuming(core, keeping, self._launcher, recovery, self._health, self._give_up_on)
        debugger = DebuggerOpener(core, owners, recovery, lambda: control.notebook)
        in_control: tuple[Check, ...] = (control.check,)
        with_ranks: tuple[Check, ...] = (self._launcher.check_ready,)
        both = in_control + with_ranks
        return {
            Join: Handler(lambda join, by: agents.receive(by.peer, Frame(join, by.number, b""))),
            messages.Attach: Handler(self._attach),
            messages.GetShape: Handler(lambda *_: self._describe(control.is_connected)),
            messages.GetStatus: Handler(partial(gather_status, core, recovery, keeping.newest)),
            messages.FindCell: Handler(cells.find),
            messages.FindRunning: Handler(cells.find_running),
            messages.Follow: Handler(cells.follow),
            messages.Leave: Handler(cells.leave),
            messages.Claim: Handler(owners.claim),
            messages.Answer: Handler(owners.answer),
            messages.Halt: Handler(owners.halt),
            messages.Debug: Handler(debugger.open, with_ranks),
            messages.Release: Handler(lambda *_: self._end(messages.RELEASED), in_control),
            StreamMessage: Handler(self._streams.from_notebook, in_control),
            messages.Run: Handler(cells.run, both),
            messages.Interrupt: Handler(loops.interrupt, both),
            messages.PauseLoop: Handler(loops.pause, both),
            messages.RenewPause: Handler(loops.renew, in_control),
            messages.ResumeLoop: Handler(loops.resume, in_control),
            messages.Acknowledge: Handler(cells.acknowledge, both),
            messages.StageScript: Handler(self._scripts.stage, both),
            messages.Restart: Handler(self._restart, both),
            ReadPayload: Handler(partial(read_payload, core), both),
            OpenPush: Handler(partial(open_push, core), both),
            DropPush: Handler(lambda drop, _: agents.tell_all(drop), both),
            Lookup: Handler(partial(ask_a_rank, core), both),
            snapshots.GetSetup: Handler(keeping.record.get),
            snapshots.SetSetup: Handler(keeping.record.set, in_control),
            snapshots.StorePayload: Handler(keeping.record.store, in_control),
            snapshots.OpenStoredPush: Handler(keeping.record.open_push, both),
            snapshots.StartKeeping: Handler(keeping.start, both),
            snapshots.GetKeeping: Handler(keeping.get),
            snapshots.StopKeeping: Handler(keeping.stop, in_control),
            snapshots.PrepareResume: Handler(resuming.prepare, both),
        }

    async def run(self, ended: asyncio.Event) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._end, messages.TOLD_TO_STOP)
        self._core.spawn(self._start())
        await self._ending.wait()
        self._core.pager.flush()
        # At once, since SLURM's SIGKILL may come before a failed node has been given up on.
        for peer in self.peers.callers:
            self.peers.send(peer, encode(messages.Ending(self._reason)))
        await self._snapshots.timing.take_last()
        await self._agents.stop()
        self._core.pager.flush()
        self._journal.close()
        with contextlib.suppress(OSError):  # the job script tries again
            (self._folder.path / records.SECRETS).unlink(missing_ok=True)
            self._folder.write(records.REASON, self._reason)
        ended.set()

    def _end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._ending.set()

    async def _start(self) -> None:
        await self._snapshots.look_for_earlier()
        self._core.spawn(self._snapshots.timing.run())
        try:
            await self._launcher.launch(self._state.notebook)
        except SpmdError as error:
            self._folder.report_error("hub", str(error))
            self._end("it could not start")
            return
        self._folder.write(records.READY, "")
        self._control.used_at = time.monotonic() + _FIRST_ATTACH_GRACE_S
        while True:
            await asyncio.sleep(_TICK_S)
            self._keep_watch()

    def _keep_watch(self) -> None:
        linger, rank_set = self._folder.record.linger, self._state.current
        self._health.note_asked(self._agents.ping())
        for notice in self._health.news_for(rank_set.running_tasks()):
            self._core.emit(notice, rank_set)
        # Ranks at a breakpoint, and those that wait for them, would hold the nodes for ever.
        if self._control.has_users() or rank_set.is_at_work:
            self._control.used_at = time.monotonic()
        elif linger is not None and time.monotonic() - self._control.used_at > linger:
            self._end(f"it was idle for {duration(linger)} with no notebook attached")

    def _attach(self, _: messages.Attach, caller: Caller) -> messages.Attached:
        if caller.peer != self._control.notebook:
            self._streams.notebook_changed()
        self._control.hand_to(caller.peer)
        return self._describe()

    def _describe(self, attended: bool = False) -> messages.Attached:
        keeping = self._snapshots
        has_setup = bool(keeping.wanted or keeping.record.setup.cells)
        return replace(
            self._launcher.describe(attended), snapshot=keeping.newest(), has_setup=has_setup
        )

    async def _restart(self, request: messages.Restart, _: Caller) -> messages.Attached:
        """The snapshots stay. But nothing has been set up on the new ranks, or is kept there."""
        old, silent = self._state.notebook, self._health.nodes
        if request.nodes and request.nodes <= len(self._agents.nodes) - len(silent):
            for node in silent:
                self._give_up_on(node)
        try:
            await self._launcher.restart(request)
        finally:
            if self._state.notebook is not old:
                self._snapshots.record.setup = snapshots.Setup()
                self._snapshots.taker.follow(None)
        return self._describe()

    def _give_up_on(self, node: int) -> None:
        for peer in [peer for peer, its_node in self._agents.nodes.items() if its_node == node]:
            self._agents.tell(node, Stop())  # in case that it comes back
            self._given_up.add(peer)
            self._lose(peer)

    def _receive(self, peer: bytes, data: bytes) -> None:
        if peer not in self._agents.nodes:
            if peer not in self._given_up:
                self._requests.dispatch(peer, data)
            return
        try:
            self._health.note_heard(peer)
            self._from_agent(peer, decode(data))
        except Exception:  # noqa: BLE001 - one bad message must not cost the allocation
            _log.exception("a message from an agent failed")

    def _from_agent(self, peer: bytes, frame: Frame) -> None:
        match message := frame.message:
            case FromRanks():
                if isinstance(said := decode(frame.payload).message, events.Event):
                    self._core.receive(said, message.incarnation)
                elif isinstance(said, Reports):
                    self._recovery.receive(said, message.incarnation)
            case StreamMessage():
                self._streams.from_agent(message, frame.payload)
            case Taken():
                self._snapshots.taker.receive(message)
            case Credit():
                self._core.spawn(self._grant_credit(peer))
            case Stopped():
                self._lose(peer)
            case Ping():
                pass
            case _:
                self._agents.receive(peer, frame)

    async def _grant_credit(self, peer: bytes) -> None:
        await self._core.pager.wait_for_reader()
        self.peers.send(peer, encode(Credit()))

    def _lose(self, peer: bytes) -> None:
        self._control.note_gone(peer)
        if peer not in self._agents.nodes:
            return
        name = self._agents.names[node := self._agents.remove(peer)]
        self._streams.node_lost(node)
        self._snapshots.note_lost(node)
        for rank_set in () if self._ending.is_set() else self._state.rank_sets:
            if ranks := rank_set.ranks_on(node):
                death = events.Died(f"was lost with the agent on {name}", ranks=ranks)
                self._core.emit(death, rank_set)
        if not self._agents.nodes:
            self._end("the agents on all of its nodes were lost")
