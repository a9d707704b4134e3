"""A node's engines for a script, their fork server and their store."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...protocol.codec import Frame
from ...protocol.events import Died, Failure, Finished, RankState
from ...protocol.expansion import expand
from ..common.environment import READ_ON_IMPORT, NodeEnvironment
from ..common.processes import describe_exit, send_signal
from ..messages.agents import Launch, PrepareScript, Task
from ..messages.node import ForkEngine, Warm
from ..messages.recovery import Probe, ProbeResult, RankCounters, Report
from .engine_handle import EngineHandle
from .engine_pool import EnginePool

# A variable whose name begins so may be read by the fork server.
_EARLY_PREFIXES = (*READ_ON_IMPORT, "PYTHON", "TORCH", "PYTORCH", "OMP_", "KMP_", "MKL_", "LD_")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class ScriptHandle(EngineHandle):
    """A script ends by exiting, so here an exit is how the task finished, and not a death."""

    _counters = RankCounters()
    _interrupted = _killed = False

    def start(self, task: Task) -> None:
        super().start(task)
        if self.pid is None:
            gone = Failure("its process has ended since the script failed")
            self._emit(self.rank, Finished(RankState.FAILED, gone, task=task.task))

    def interrupt(self, task: int | None) -> None:
        self._interrupted |= self.busy and task in (None, self.task)
        super().interrupt(task)

    def kill(self) -> None:
        if self.pid is not None and self.busy:
            self._killed = True
            send_signal(-self.pid, signal.SIGKILL)

    async def probe_if_alive(self, probe: Probe) -> ProbeResult | None:
        return await super().probe_if_alive(probe) or ProbeResult(
            self.rank, self._counters, progress=0
        )

    def died(self, cause: str, code: int | None = None) -> None:
        if self.pid is not None and code:
            send_signal(-self.pid, signal.SIGTERM)  # its workers
        was_busy, death = self.busy, self._note_death(cause)
        if was_busy:
            self._emit(self.rank, replace(self._outcome(death, code), task=self.task))

    def _outcome(self, death: Died, code: int | None) -> Finished:
        if code == 0:
            return Finished(RankState.DONE)
        cause, stack, stopped = death.cause, death.stack, code == -signal.SIGINT
        if self._killed:
            cause, stopped = "was killed, as it did not stop", True
        elif code and code > 0:  # as Lightning does at an interrupt
            cause, stack, stopped = describe_exit(code), (), True
        failure = Failure(cause, "\n    ".join((cause, *stack)), time=time.time())
        is_obeying = stopped and self._interrupted
        return Finished(RankState.INTERRUPTED if is_obeying else RankState.FAILED, failure)

    def _on_frame(self, frame: Frame) -> None:
        if isinstance(frame.message, Report):  # kept for probes that come after its exit
            self._counters = frame.message.counters
        else:
            super()._on_frame(frame)


class ScriptPool(EnginePool):
    """Its fork server is its own, so that replacing it costs the notebook's ranks nothing."""

    handle_class: Callable[..., EngineHandle] = ScriptHandle
    _warm_env: dict[str, str] | None = None

    async def prepare(self, order: PrepareScript, notebooks: NodeEnvironment) -> Warm:
        """Only a variable that may be read on import costs a new fork server."""
        record = replace(notebooks.record, nodes=order.nodes, procs=order.procs)

        def with_env(env: dict[str, str]) -> NodeEnvironment:
            return replace(notebooks, record=record, requested={**notebooks.requested, **env})

        self.environment, self._visible = with_env(order.env), order.env.get(_VISIBLE)
        early = {k: v for k, v in order.env.items() if k.startswith(_EARLY_PREFIXES)}
        env = with_env(early).for_fork_server()
        is_stale = order.cold or env != self._warm_env
        self._warm_env = None if order.cold else env
        self.fork_server_role = "cold-fork-server" if order.cold else "script-fork-server"
        return await self.warm_up(env, is_stale)

    async def launch(self, launch: Launch, requests: Iterable[ForkEngine]) -> None:
        await super().launch(launch, map(self._as_torchrun_would, requests))

    def _as_torchrun_would(self, request: ForkEngine) -> ForkEngine:
        own = {} if self._visible is None else {_VISIBLE: expand(self._visible, request.env)}
        return replace(request, cpus=(), env=request.env | own)

    def kill(self) -> None:
        for engine in self.engines.values():
            assert isinstance(engine, ScriptHandle)
            engine.kill()

    async def end(self, cold: bool = False) -> None:
        if cold or not self._fork_server:
            await self.stop()
        else:
            await self.warm_up({})
