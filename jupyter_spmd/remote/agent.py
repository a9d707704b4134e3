"""The agent: one per node. It has the engines started, and speaks for them.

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
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from typing import Any

import zmq
import zmq.asyncio

from ..protocol import link, messages, records
from ..protocol.codec import Frame, Message, decode
from ..protocol.errands import Errand
from ..protocol.errors import SpmdError
from ..protocol.events import Event, RankState
from ..protocol.lookups import Lookup
from ..protocol.records import HubAddress, Record
from . import network, pinning, processes
from .channel import ForkEngine
from .crew import Crew
from .engine_handle import EngineHandle
from .environment import NodeEnvironment, other_active_environment
from .errands.offering import Viewpoint
from .errands.running import Errands
from .folder import Folder
from .lifetime import running_until
from .nvml import GpuMeter, GpuUse
from .recovery.reports import Free, Probe, Sightings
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
        asyncio.run(Agent(folder, int(node), hub).run())
    finally:
        if hub:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hub.wait(_HUB_EXIT_GRACE_S)
        processes.end_descendants()


class Agent:
    def __init__(self, folder: Folder, node: int, hub: subprocess.Popen[bytes] | None) -> None:
        self._folder, self._record, self._node, self._hub = folder, folder.record, node, hub
        self._name = folder.node_names[node]
        self._environment = NodeEnvironment(
            folder.record, node, dict(os.environ), folder.secrets.env, sys.executable
        )
        self._engines: dict[int, EngineHandle] = {}
        self._has_launched = False
        self._gpu_names: dict[int, str] = {}  # by rank
        self._rank_envs: dict[int, dict[str, str]] = {}
        self._meter = GpuMeter()

    async def run(self) -> None:
        self._stopping, self._changing = asyncio.Event(), asyncio.Lock()
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        context = zmq.asyncio.Context()
        self._socket = context.socket(zmq.DEALER)
        self._uplink = uplink = Uplink(self._socket, self._engines.values())
        self._errands = Errands(self._name, uplink.send, self._viewpoint)
        async with running_until(self._stopping) as self._spawn:
            self._crew = Crew(self._name, self._engines, self._on_event, uplink.relay, self._spawn)
            self._connecting = asyncio.ensure_future(self._connect())
            self._spawn(self._change(self._join(cold=False), 0))
        self._errands.stop()
        await self._crew.stop()
        if uplink.connected:
            uplink.flush()
            uplink.send(messages.Stopped())
        context.destroy()

    async def _change(self, step: Coroutine[Any, Any, Message], number: int) -> None:
        """One step of a start or a restart. Only a first start that fails costs the allocation."""
        async with self._changing:
            try:
                self._uplink.send(await step, number)
            except SpmdError as error:
                if self._has_launched:
                    self._uplink.send(messages.NotRestarted(f"{self._name}: {error}"), number)
                else:
                    self._folder.report_error(self._name, f"{self._name}: {error}")
                    self._stopping.set()

    async def _connect(self) -> tuple[str, ...]:
        """Returns the first node's addresses that could be MASTER_ADDR."""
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
        self._spawn(self._serve())
        return tuple([wanted] if wanted else routes)

    async def _serve(self) -> None:
        while True:
            self._on_hub_frame(decode(await self._socket.recv()))

    async def _join(self, cold: bool) -> messages.Join:
        env = self._environment.for_template()
        self._warm = await self._crew.warm_up(env, cold)
        self._uplink.flush()
        info = messages.NodeInfo(
            self._name,
            sys.executable,
            platform.python_version(),
            self._warm.torch_version,
            os.getcwd(),
            self._plan_gpus(self._record).description,
            other_active_environment(),
            answers_lookups=True,
        )
        reachable = await self._connecting
        return messages.Join(self._node, info, reachable, 0 if self._node else self._start_store())

    def _plan_gpus(self, record: Record) -> pinning.GpuPlan:
        visible = self._environment.for_template().get("CUDA_VISIBLE_DEVICES")
        return pinning.plan_gpus(record, self._node, self._warm, visible)

    @property
    def _own_master_addr(self) -> bool:
        return "MASTER_ADDR" in self._folder.secrets.env

    async def _stop_when_lost(self, monitor: zmq.asyncio.Socket) -> None:
        await monitor.recv_multipart()
        self._uplink.connected = False
        if self._hub:
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                if code := self._hub.wait(1):
                    how = processes.describe_exit(code)
                    self._folder.write(records.REASON, f"its hub {how} on {self._name}")
        self._stopping.set()

    def _start_store(self) -> int:
        # The store has no authentication, so it is open to the network only when it has to be.
        private = (self._record.local or self._record.nodes == 1) and not self._own_master_addr
        address = (network.LOOPBACK if private else "", 0)
        with socket.create_server(address, backlog=4096) as listener:
            port: int = listener.getsockname()[1]
            if self._warm.torch_version:
                self._crew.start_store(listener.detach())
        return port

    async def _launch(self, launch: messages.Launch) -> messages.Launched:
        if self._node < launch.nodes:
            await self._crew.launch(self._plan_ranks(launch))
        self._has_launched = True
        return messages.Launched()

    def _plan_ranks(self, launch: messages.Launch) -> Iterator[ForkEngine]:
        record = replace(self._record, nodes=launch.nodes, procs=launch.procs)
        environment, gpus = replace(self._environment, record=record), self._plan_gpus(self._record)
        master, has_store = (launch.master_addr, launch.master_port), bool(self._warm.torch_version)
        cpus, sharers = pinning.usable_cpus(), record.world_size if record.local else record.procs
        interface = network.gloo_interface(launch.master_addr)
        for local_rank, rank in enumerate(record.ranks_of(self._node)):
            env = self._rank_envs[rank] = environment.for_rank(rank, master, has_store)
            if interface:
                env.setdefault("GLOO_SOCKET_IFNAME", interface)
            if gpus.visible is not None:
                env["CUDA_VISIBLE_DEVICES"] = gpus.visible
            share = pinning.cpu_share(cpus, rank % sharers, sharers)
            if (gpu := gpus.gpu_of(local_rank)) is not None:
                visible = env.get("CUDA_VISIBLE_DEVICES")
                self._gpu_names[rank] = visible.split(",")[gpu] if visible else str(gpu)
            yield ForkEngine(rank, env, share, gpu)

    def _viewpoint(self, rank: int) -> Viewpoint:
        engine = self._engines.get(rank)
        env = self._rank_envs.get(rank) or self._environment.for_template()
        return Viewpoint(env, engine.pid if engine else None)

    def _on_event(self, rank: int, event: Event) -> None:
        if not self._stopping.is_set():
            self._uplink.add(rank, event)

    def _on_hub_frame(self, frame: Frame) -> None:
        message, number, payload = frame
        match message:
            case messages.Task():
                for rank in message.run.ranks & self._engines.keys():
                    self._engines[rank].start(self._errands.noting_syncs(rank, message))
            case messages.Interrupt():
                for engine in self._engines.values():
                    engine.interrupt(message.task)
            case messages.Answer() | messages.Halt() | Lookup():
                for rank in message.ranks & self._engines.keys():
                    self._engines[rank].send_aside(message, number)
            case messages.ReadChunk():
                self._engines[message.rank].send_aside(message, number)
            case Errand():
                self._errands.receive(message, payload)
            case Free():
                for engine in self._engines.values():
                    engine.send_aside(message)
            case Probe():
                self._spawn(self._report_sightings(message, number))
            case messages.GetStatus():
                self._uplink.send(self._status(), number)
            case messages.Ping():
                self._uplink.send(message)
            case messages.Credit():
                self._uplink.credit()
            case messages.Restart():
                self._spawn(self._change(self._join(message.cold), number))
            case messages.Launch():
                self._spawn(self._change(self._launch(message), number))
            case messages.Stop():
                self._stopping.set()

    async def _report_sightings(self, probe: Probe, number: int) -> None:
        looks = (engine.look(probe) for engine in self._engines.values() if engine.pid)
        self._uplink.send(Sightings(tuple(await asyncio.gather(*looks))), number)

    def _status(self) -> messages.StatusReport:
        pids = {rank: engine.pid for rank, engine in self._engines.items() if engine.pid}
        table = processes.living_processes(pids.values())
        gpus = self._meter.read(set(self._gpu_names.values()))
        return messages.StatusReport(
            tuple(
                messages.RankStatus(
                    *(rank, self._name, RankState.IDLE, pid, table[pid].memory, ""),
                    *gpus.get(self._gpu_names.get(rank, ""), GpuUse()),
                )
                for rank, pid in pids.items()
                if pid in table
            )
        )
