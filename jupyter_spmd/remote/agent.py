"""The agent: one per node. It starts the template, holds the engines, and speaks for them.

One asyncio loop. The first node's agent also starts the hub.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import platform
import signal
import socket
import subprocess
import sys

import zmq
import zmq.asyncio

from ..protocol import link, messages, records
from ..protocol.codec import Frame, Message, decode
from ..protocol.errors import SpmdError
from ..protocol.events import Event, RankState, Text
from ..protocol.records import HubAddress
from . import network, pinning, processes
from .channel import AsyncChannel, EngineExited, ForkEngine, ForkStore, Warm
from .engine_handle import EngineHandle
from .environment import NodeEnvironment, other_active_environment
from .folder import Folder
from .lifetime import running_until
from .uplink import Uplink

_HUB_POLL_S = 0.05  # the shared folder is the only meeting point, and NFS has no notifications
_HUB_EXIT_GRACE_S = 10


def main(path: str, node: str) -> None:
    processes.adopt_orphans()
    folder = Folder(path)
    hub = None
    if node == "0":
        hub = subprocess.Popen(processes.command("hub", path), start_new_session=True)
    try:
        asyncio.run(Agent(folder, int(node)).run())
    finally:
        if hub:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hub.wait(_HUB_EXIT_GRACE_S)
        processes.end_descendants()


class Agent:
    def __init__(self, folder: Folder, node: int) -> None:
        self._folder, self._record, self._node = folder, folder.record, node
        self._name = folder.node_names[node]
        self._environment = NodeEnvironment(
            folder.record, node, dict(os.environ), folder.secrets.env, sys.executable
        )
        self._engines: dict[int, EngineHandle] = {}
        self._template_channel = AsyncChannel(self._on_template_frame)
        self._launched = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._warm: asyncio.Future[Warm] = loop.create_future()
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, self._stopping.set)
        context = zmq.asyncio.Context()
        self._socket = context.socket(zmq.DEALER)
        self._uplink = Uplink(self._socket, self._engines.values())
        template = await self._start_template()
        async with running_until(self._stopping) as self._spawn:
            self._spawn(self._watch(template))
            self._spawn(self._serve())
        for engine in self._engines.values():
            engine.stop()
        self._template_channel.close()
        if not self._warm.done():
            processes.send_signal(template.pid, signal.SIGKILL)  # it has no children yet
        await template.wait()
        if self._uplink.connected:
            self._uplink.flush()
            self._uplink.send(messages.Stopped())
        context.destroy()

    def _fail_to_start(self, problem: str) -> None:
        self._folder.report_error(self._name, f"{self._name}: {problem}")
        self._stopping.set()

    async def _start_template(self) -> asyncio.subprocess.Process:
        channel = await self._template_channel.open()
        self._handover, theirs = socket.socketpair()
        with channel, theirs:
            fds = (channel.fileno(), theirs.fileno())
            return await asyncio.create_subprocess_exec(
                *processes.command("template", *fds),
                stdin=subprocess.DEVNULL,
                env=self._environment.for_template(),
                pass_fds=fds,
                start_new_session=True,
            )

    async def _watch(self, template: asyncio.subprocess.Process) -> None:
        exit_text = processes.describe_exit(await template.wait())
        if not self._launched:
            self._fail_to_start(f"{sys.executable} {exit_text} while importing torch and IPython.")
        self._stopping.set()

    def _on_template_frame(self, frame: Frame) -> None:
        match message := frame.message:
            case Warm():
                self._warm.set_result(message)
            case EngineExited():
                cause = processes.describe_exit(message.code)
                self._engines[message.rank].died(f"{cause} on {self._name}")
                if not self._launched:
                    self._fail_to_start(f"rank {message.rank} {cause} as it started.")

    def _fork(self, request: Message, fds: list[int]) -> None:
        socket.send_fds(self._handover, [b"."], fds)
        self._template_channel.send(request)
        for fd in fds:
            os.close(fd)

    async def _serve(self) -> None:
        try:
            await self._join()
        except SpmdError as error:
            self._fail_to_start(str(error))
            return
        while True:
            self._on_hub_frame(decode(await self._socket.recv()))

    async def _join(self) -> None:
        while not self._folder.has(records.HUB):
            await asyncio.sleep(_HUB_POLL_S)
        hub = records.load(HubAddress, self._folder.read(records.HUB))
        wanted = self._environment.for_template()["MASTER_ADDR"] if self._own_master_addr else None
        reached = await network.reachable([*filter(None, [wanted]), *hub.hosts], hub.port)
        if not (routes := [host for host in reached if host in hub.hosts]):
            raise SpmdError(
                f"cannot connect to {self._folder.node_names[0]} at any of its addresses "
                f"({', '.join(hub.hosts)}). The nodes of a job must reach each other over TCP."
            )
        if wanted and wanted not in reached:
            raise SpmdError(
                f"cannot reach the first node at MASTER_ADDR={wanted}. "
                f"Leave env.MASTER_ADDR out, or use one of: {', '.join(routes)}."
            )
        monitor = link.connect(
            self._socket, (routes[0], hub.port), self._folder.secrets.key, link.NODE_PATIENCE_S
        )
        self._uplink.connected = True
        self._spawn(self._stop_when_lost(monitor))
        warm = await self._warm
        visible = self._environment.for_template().get("CUDA_VISIBLE_DEVICES")
        self._gpus = pinning.plan_gpus(self._record, self._node, warm, visible)
        info = messages.NodeInfo(
            self._name,
            sys.executable,
            platform.python_version(),
            warm.torch_version,
            os.getcwd(),
            self._gpus.description,
            other_active_environment(),
        )
        port = self._start_store(warm) if self._node == 0 else 0
        self._uplink.send(
            messages.Join(self._node, info, tuple([wanted] if wanted else routes), port)
        )

    @property
    def _own_master_addr(self) -> bool:
        return "MASTER_ADDR" in self._folder.secrets.env

    async def _stop_when_lost(self, monitor: zmq.asyncio.Socket) -> None:
        await monitor.recv_multipart()
        self._uplink.connected = False
        self._stopping.set()

    def _start_store(self, warm: Warm) -> int:
        # The store has no authentication, so it is open to the network only when it has to be.
        private = (self._record.local or self._record.nodes == 1) and not self._own_master_addr
        with socket.create_server(
            (network.LOOPBACK if private else "", 0), backlog=4096
        ) as listener:
            port: int = listener.getsockname()[1]
            if warm.torch_version:
                self._fork(ForkStore(), [listener.detach()])
        return port

    async def _launch(self, launch: messages.Launch) -> None:
        record, master = self._record, (launch.master_addr, launch.master_port)
        has_store = self._warm.result().torch_version is not None
        cpus, sharers = pinning.usable_cpus(), record.world_size if record.local else record.procs
        interface = network.gloo_interface(launch.master_addr)
        for local_rank, rank in enumerate(record.ranks_of(self._node)):
            env = self._environment.for_rank(rank, master, has_store)
            if interface:
                env.setdefault("GLOO_SOCKET_IFNAME", interface)
            if self._gpus.visible is not None:
                env["CUDA_VISIBLE_DEVICES"] = self._gpus.visible
            share = pinning.cpu_share(cpus, rank % sharers, sharers)
            engine = self._engines[rank] = EngineHandle(rank, self._on_event, self._uplink.relay)
            self._fork(
                ForkEngine(rank, env, share, self._gpus.gpu_of(local_rank)), await engine.open()
            )
        for engine in self._engines.values():
            await engine.ready.wait()
        self._launched = True
        self._uplink.send(messages.Launched())

    def _on_event(self, rank: int, event: Event) -> None:
        if self._launched and not self._stopping.is_set():
            self._uplink.add(rank, event)
        elif isinstance(event, Text):
            print(event.text, end="", flush=True)  # to the job's log

    def _on_hub_frame(self, frame: Frame) -> None:
        match message := frame.message:
            case messages.Task():
                for rank in message.run.ranks & self._engines.keys():
                    self._engines[rank].start(message)
            case messages.Interrupt():
                for engine in self._engines.values():
                    engine.interrupt(message.task)
            case messages.Answer():
                self._engines[message.rank].answer(message)
            case messages.ReadChunk():
                self._engines[message.rank].read_chunk(message, frame.number)
            case messages.GetStatus():
                self._spawn(self._report_status(frame.number))
            case messages.Credit():
                self._uplink.credit()
            case messages.Launch():
                self._spawn(self._launch(message))
            case messages.Stop():
                self._stopping.set()

    async def _report_status(self, number: int) -> None:
        engines = list(self._engines.values())
        places = await asyncio.gather(*(engine.locate() for engine in engines))
        table = processes.living_processes()
        ranks = tuple(
            messages.RankStatus(
                e.rank, self._name, RankState.IDLE, e.pid, table[e.pid].memory, place
            )
            for e, place in zip(engines, places, strict=True)
            if e.pid is not None and e.pid in table
        )
        self._uplink.send(messages.StatusReport(ranks), number)
