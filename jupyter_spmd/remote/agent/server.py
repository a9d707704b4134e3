"""The agent: one per node. It has the engines started, and speaks for them.

One asyncio loop. The first node's agent also starts the hub.
"""

from __future__ import annotations

import asyncio
import contextlib
import platform
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import zmq
import zmq.asyncio

from ...protocol import curve, messages, records
from ...protocol.codec import Frame, Message, decode
from ...protocol.completion import Lookup
from ...protocol.errors import SpmdError
from ...protocol.records import HubAddress, Record
from ...protocol.streams import StreamMessage
from ...protocol.transfers import DropPush, OpenPush, ReadPayload
from ..common import network, processes
from ..common.allocation_folder import Folder
from ..common.async_tools import running_until
from ..common.environment import NodeEnvironment, other_active_environment
from ..common.working_folder import WorkingFolder
from ..common.zmq_socket import ZmqSocket
from ..messages import agents
from ..messages.loops import AtStep
from ..messages.node import ForkEngine
from ..messages.recovery import CloseConnections, Probe, ProbeResults
from ..messages.snapshots import Grant, PrepareKeeping, WriteSnapshot, Written
from ..paths import BUNDLE
from . import placement
from .early_start import ForkServerProcess, environment_of
from .engine_handle import EngineHandle
from .engine_pool import EnginePool
from .hub_sender import HubSender
from .old_files import remove_old_files
from .orphaned_job import end_if_first_node_failed
from .script_pool import ScriptPool
from .snapshot_store import SnapshotStore
from .streams.fetch import Viewpoint
from .streams.server import StreamServer
from .usage import UsageMeter
from .variables.push_store import PushStore

_HUB_POLL_S = 0.05  # the shared folder is the only meeting point, and NFS has no notifications
_LONGEST_HUB_POLL_S = 2.0  # each listing costs a parallel file system's one metadata server
_HUB_EXIT_GRACE_S = 10


def run(folder: Folder, node: int, fork_server: ForkServerProcess | None) -> None:
    hub = None
    if node == 0:  # no sooner, as it would take a core from the fork server
        hub = subprocess.Popen(processes.command("hub", folder.path), start_new_session=True)
    try:
        asyncio.run((agent := Agent(folder, node, hub)).run(fork_server))
        if agent.lost_hub and node and folder.record.has_slurm and not folder.record.step:
            end_if_first_node_failed(folder, agent.lost_hub)
    finally:
        if hub:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hub.wait(_HUB_EXIT_GRACE_S)


class Agent:
    """Owns the node's engine pools, streams, snapshots and copy of a push. On the agent's loop."""

    def __init__(self, folder: Folder, node: int, hub: subprocess.Popen[bytes] | None) -> None:
        self._folder, self._record, self._node, self._hub = folder, folder.record, node, hub
        self._name = folder.node_names[node]
        self._environment = environment_of(folder, node)
        self._has_launched = False
        self.lost_hub: tuple[str, int] | None = None  # its address, if it went without a word
        self._rank_envs: dict[int, dict[str, str]] = {}
        self._usage = UsageMeter(self._name)
        self._push_store = PushStore(self._name)
        self._snapshots = SnapshotStore(self._name, self._environment.for_fork_server())
        self._working_folder = WorkingFolder()
        self._first_number = (
            node  # by which it has its GPUs, among the nodes that one machine plays
        )

    async def run(self, fork_server: ForkServerProcess | None = None) -> None:
        self._stopping, self._changing = asyncio.Event(), asyncio.Lock()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._stopping.set)
        loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)
        context = zmq.asyncio.Context()
        self._socket = context.socket(zmq.DEALER, cast(Any, zmq.Socket))
        wire = ZmqSocket(
            cast(Any, self._socket), lambda parts: self._on_hub_frame(decode(parts[0]))
        )
        self._sender = sender = HubSender(wire, self._all_engines, self._stopping)
        self._streams = StreamServer(
            self._name, self._folder.path, self._working_folder.path, sender.send, self._viewpoint
        )
        async with running_until(self._stopping) as self._spawn:
            self._pool = EnginePool(self._name, sender, self._spawn, fork_server)
            self._spare = EnginePool(self._name, sender, self._spawn)  # for a cold restart
            self._scripts = ScriptPool(self._name, sender, self._spawn)
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                loop.add_signal_handler(number, self._pass_on, number)
            self._connecting = asyncio.ensure_future(self._connect())
            self._spawn(self._change(self._join(cold=False), 0))
        self._streams.stop()
        self._snapshots.stop()
        await asyncio.gather(self._pool.stop(), self._spare.stop(), self._scripts.stop())
        if sender.connected:
            sender.flush()
            sender.send(agents.Stopped())
        wire.close()
        context.destroy()

    def _on_sigterm(self) -> None:
        """SLURM may signal only the agents. The hub stops them once it has a last snapshot."""
        if self._hub:
            self._hub.terminate()
        if not self._snapshots.is_keeping:
            self._stopping.set()

    def _pass_on(self, number: int) -> None:
        for pid in filter(None, (engine.pid for engine in self._all_engines())):
            processes.send_signal(pid, number)

    def _all_engines(self) -> list[EngineHandle]:
        return [*self._pool.engines.values(), *self._scripts.engines.values()]

    async def _change(self, step: Coroutine[Any, Any, Message], number: int) -> None:
        """One step of a start or a restart. Only a first start that fails costs the allocation."""
        async with self._changing:
            try:
                self._sender.send(await step, number)
            except (SpmdError, OSError, RuntimeError) as error:  # out of files or threads, say
                if self._has_launched:
                    self._sender.send(agents.NotStarted(f"{self._name}: {error}"), number)
                else:
                    self._folder.report_error(self._name, f"{self._name}: {error}")
                    self._stopping.set()

    async def _connect(self) -> tuple[str, ...]:
        """Returns the first node's addresses that could be MASTER_ADDR."""
        began = time.monotonic()
        while not self._folder.has(records.HUB):
            if (waited := time.monotonic() - began) > self._record.start_timeout:
                raise SpmdError(f"{self._folder.node_names[0]} did not start the hub.")
            await asyncio.sleep(min(_HUB_POLL_S + waited / 10, _LONGEST_HUB_POLL_S))
        hub = records.load(HubAddress, self._folder.read(records.HUB))
        wanted = (
            self._environment.for_fork_server()["MASTER_ADDR"] if self._own_master_addr else None
        )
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
        monitor = curve.connect(
            self._socket, (routes[0], hub.port), self._folder.secrets.key, curve.NODE_PATIENCE_S
        )
        self._sender.connected = True
        self._spawn(self._stop_when_lost(monitor, (routes[0], hub.port)))
        return tuple([wanted] if wanted else routes)

    async def _check_restart(self, cold: bool) -> messages.Done:
        self._working_folder.enter()
        await self._spare.stop()
        if cold:
            await self._spare.warm_up(self._environment.for_fork_server())
        return messages.Done()

    async def _join(self, cold: bool) -> agents.Join:
        env = self._environment.for_fork_server()
        self._working_folder.enter()
        await self._scripts.end(cold)
        if cold:
            await self._pool.stop()
            self._pool, self._spare = self._spare, self._pool
        self._warm = await self._pool.warm_up(env)
        self._sender.flush()
        info = messages.NodeInfo(
            self._name,
            sys.executable,
            platform.python_version(),
            self._warm.torch_version,
            str(self._working_folder.path),
            self._plan_gpus(self._record).description,
            other_active_environment(),
        )
        reachable = await self._connecting
        return agents.Join(self._node, info, reachable, self._start_store(self._pool))

    def _plan_gpus(self, record: Record) -> placement.GpuPlan:
        visible = self._environment.for_fork_server().get("CUDA_VISIBLE_DEVICES")
        return placement.plan_gpus(record, self._first_number, self._warm, visible)

    @property
    def _own_master_addr(self) -> bool:
        return "MASTER_ADDR" in self._folder.secrets.env

    async def _stop_when_lost(self, monitor: zmq.asyncio.Socket, hub: tuple[str, int]) -> None:
        await monitor.recv_multipart()
        self._sender.connected, self.lost_hub = False, hub
        if self._hub:
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                if code := self._hub.wait(1):
                    how = processes.describe_exit(code)
                    self._folder.write(records.REASON, f"its hub {how} on {self._name}")
        self._stopping.set()

    def _start_store(self, pool: EnginePool) -> int:
        if self._node:
            return 0
        # The store has no authentication, so it is open to the network only when it has to be.
        private = (self._record.local or self._record.nodes == 1) and not self._own_master_addr
        address = (network.LOOPBACK if private else "", 0)
        with socket.create_server(address, backlog=4096) as listener:
            port: int = listener.getsockname()[1]
            if self._warm.torch_version:
                pool.start_store(listener.detach())
        return port

    async def _launch(self, launch: agents.Launch) -> messages.Done:
        if self._node < launch.nodes and launch.is_script:
            await self._scripts.launch(launch, self._plan_ranks(launch, self._scripts.environment))
        elif self._node < launch.nodes:
            requests = list(self._plan_ranks(launch, self._environment))
            self._rank_envs |= {request.rank: request.env for request in requests}
            self._usage.note_gpus(requests)
            if launch.replaces is not None:
                requests = [request for request in requests if request.rank in launch.replaces]
                await self._pool.end_engines([request.rank for request in requests])
            await self._pool.launch(launch, requests)
        if not self._has_launched and (self._node == 0 or self._record.machine):
            threading.Thread(target=remove_old_files, args=[Path(BUNDLE)], daemon=True).start()
        self._has_launched = True
        return messages.Done()

    async def _prepare_keeping(self, order: PrepareKeeping, number: int) -> None:
        self._pool.import_more()
        self._sender.send(await self._snapshots.prepare(order, list(self._pool.engines)), number)

    async def _write_snapshot(self, order: WriteSnapshot, number: int) -> None:
        is_involved = self._node < order.nodes
        written = await self._snapshots.write(order, self._node) if is_involved else Written()
        self._sender.send(written, number)

    async def _prepare_script(self, order: agents.PrepareScript) -> agents.ScriptPrepared:
        if self._node >= order.nodes:
            await self._scripts.end()
            return agents.ScriptPrepared()
        self._working_folder.enter()
        await self._scripts.prepare(order, self._environment)
        port = self._start_store(self._scripts)
        return agents.ScriptPrepared(port, await self._usage.most_gpu_memory())

    async def _end_script(self) -> messages.Done:
        await self._scripts.end()
        return messages.Done()

    def _plan_ranks(
        self, launch: agents.Launch, environment: NodeEnvironment
    ) -> Iterator[ForkEngine]:
        record = replace(self._record, nodes=launch.nodes, procs=launch.procs)
        environment, gpus = replace(environment, record=record), self._plan_gpus(self._record)
        master, has_store = (launch.master_addr, launch.master_port), bool(self._warm.torch_version)
        cpus, sharers = placement.usable_cpus(), record.world_size if record.local else record.procs
        cpus = [] if gpus.gpus and placement.spans_numa_nodes(cpus) else cpus
        interface = network.gloo_interface(launch.master_addr)
        for local_rank, rank in enumerate(record.ranks_of(self._node)):
            env = environment.for_rank(rank, master, has_store)
            if interface:
                env.setdefault("GLOO_SOCKET_IFNAME", interface)
            if gpus.visible is not None:
                env["CUDA_VISIBLE_DEVICES"] = gpus.visible
            share = placement.cpu_share(cpus, rank % sharers, sharers)
            yield ForkEngine(rank, env, share, gpus.gpu_of(local_rank))

    def _viewpoint(self, rank: int) -> Viewpoint:
        engine = self._pool.engines.get(rank)
        env = self._rank_envs.get(rank) or self._environment.for_fork_server()
        return Viewpoint(env, engine.pid if engine else None)

    def _on_hub_frame(self, frame: Frame) -> None:
        if self._stopping.is_set():
            return
        message, number, payload = frame
        match message:
            case agents.ToRanks():
                self._to_ranks(message.rank_set, decode(payload))
            case DropPush():
                self._push_store.drop()
            case StreamMessage():
                self._streams.receive(message, payload)
            case agents.Ping():
                self._sender.send(message)
            case agents.Credit():
                self._sender.credit()
            case agents.CheckRestart():
                self._spawn(self._change(self._check_restart(message.cold), number))
            case messages.Restart():
                self._spawn(self._change(self._join(message.cold), number))
            case agents.PrepareScript():
                self._spawn(self._change(self._prepare_script(message), number))
            case agents.EndScript():
                self._spawn(self._change(self._end_script(), number))
            case agents.Launch():
                self._spawn(self._change(self._launch(message), number))
            case agents.Renumber():
                self._node = message.node
                self._environment = replace(self._environment, node=message.node)
            case PrepareKeeping():
                self._spawn(self._prepare_keeping(message, number))
            case Grant():
                for rank, grant in self._snapshots.addressed(message, self._pool.engines).items():
                    self._pool.engines[rank].note_grant(grant)
            case WriteSnapshot():
                self._spawn(self._write_snapshot(message, number))
            case agents.Stop():
                self._stopping.set()

    def _to_ranks(self, rank_set: int, frame: Frame) -> None:
        """A rank set that is not here has no engines, but a question still gets its answer."""
        pools = (pool for pool in (self._pool, self._scripts) if pool.rank_set == rank_set)
        engines = pool.engines if (pool := next(pools, None)) else {}
        message, number, payload = frame
        match message:
            case agents.Task():
                message = self._push_store.addressed(message)
                for rank in message.run.ranks & engines.keys():
                    is_kept = pool is self._pool  # a script's ranks are newer than any sync
                    engines[rank].start(
                        self._streams.noting_syncs(rank, message) if is_kept else message
                    )
            case messages.Interrupt():
                for engine in engines.values():
                    engine.interrupt(message.task)
            case messages.Answer() | messages.Halt() | Lookup() | AtStep():
                for rank in message.ranks & engines.keys():
                    engines[rank].send_to_side_thread(message, number)
            case OpenPush():
                ranks_here = len(message.ranks & engines.keys())
                self._sender.send(self._push_store.open(message, payload, ranks_here), number)
            case ReadPayload() if message.rank in engines:
                engines[message.rank].send_to_side_thread(message, number)
            case CloseConnections():
                for engine in engines.values():
                    engine.send_to_side_thread(message)
            case Probe():
                self._spawn(self._probe(list(engines.values()), message, number))
            case messages.GetStatus():
                self._sender.send(self._usage.report(engines, message.pooled), number)
            case agents.KillScript() if pool:
                self._scripts.kill()

    async def _probe(self, engines: list[EngineHandle], probe: Probe, number: int) -> None:
        seen = await asyncio.gather(*(engine.probe_if_alive(probe) for engine in engines))
        self._sender.send(ProbeResults(tuple(filter(None, seen))), number)
