"""The agent's part: a node's engines for a script, their template and their store."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...protocol.codec import Frame
from ...protocol.events import Died, Failure, Finished, RankState
from ...protocol.messages import Task
from ..channel import ForkEngine, Warm
from ..crew import Crew
from ..engine_handle import EngineHandle
from ..environment import READ_ON_IMPORT, NodeEnvironment
from ..processes import send_signal
from ..recovery.reports import Ledger, Probe, Report, Sighting
from .orders import PrepareScript

_FOR_THE_TEMPLATE = (*READ_ON_IMPORT, "PYTHON", "TORCH", "PYTORCH", "CUDA", "OMP_", "LD_")


class ScriptHandle(EngineHandle):
    """Its exit ends a task, and is no death: the hub takes those to be of the notebook's ranks."""

    _ledger = Ledger()
    _killed = False

    def start(self, task: Task) -> None:
        super().start(task)
        if self.pid is None:
            gone = Failure("its process has ended since the script failed")
            self._emit(self.rank, Finished(RankState.FAILED, gone, task=task.task))

    def kill(self) -> None:
        if self.pid is not None and self.busy:
            self._killed = True
            send_signal(-self.pid, signal.SIGKILL)

    async def sight(self, probe: Probe) -> Sighting | None:
        return await super().sight(probe) or Sighting(self.rank, self._ledger, progress=0)

    def died(self, cause: str, code: int | None = None) -> None:
        if self.pid is not None and code:
            send_signal(-self.pid, signal.SIGTERM)  # its workers
        was_busy, death = self.busy, self._note_death(cause)
        if was_busy:
            self._emit(self.rank, replace(self._outcome(death, code), task=self.task))

    def _outcome(self, death: Died, code: int | None) -> Finished:
        if code == 0:
            return Finished(RankState.DONE)
        cause = "was killed, as it did not stop" if self._killed else death.cause
        # A rank that has chosen to exit was not where it was last seen.
        stack = () if code and code > 0 and self._last_place else death.stack
        failure = Failure(cause, "\n    ".join((cause, *stack)), time=time.time())
        return Finished(RankState.INTERRUPTED if self._killed else RankState.FAILED, failure)

    def _on_frame(self, frame: Frame) -> None:
        if isinstance(frame.message, Report):  # the hub's ledgers are the notebook's
            self._ledger = frame.message.ledger
        else:
            super()._on_frame(frame)


class ScriptCrew(Crew):
    template_role = "scripts.template"
    handle_class: Callable[..., EngineHandle] = ScriptHandle
    is_on_stage = False
    _template_env: dict[str, str] | None = None

    async def prepare(self, order: PrepareScript, environment: NodeEnvironment) -> Warm:
        """Only a variable that may be read on import costs a new template."""
        early = {k: v for k, v in order.env.items() if k.startswith(_FOR_THE_TEMPLATE)}
        env = replace(environment, requested={**environment.requested, **early}).for_template()
        is_stale, self._template_env = env != self._template_env, env
        self.is_on_stage, self._env = False, order.env
        return await self.warm_up(env, order.cold or is_stale)

    def environment_for(self, notebooks: NodeEnvironment) -> NodeEnvironment:
        return replace(notebooks, requested={**notebooks.requested, **self._env})

    async def launch(self, requests: Iterable[ForkEngine]) -> None:
        # torchrun chooses neither a GPU nor CPUs, and a script has to work under that too.
        await super().launch(replace(request, cpus=(), gpu=None) for request in requests)

    def kill(self) -> None:
        for engine in self.engines.values():
            assert isinstance(engine, ScriptHandle)
            engine.kill()

    async def end(self, cold: bool = False) -> None:
        self.is_on_stage = False
        if cold or not self._template:
            await self.stop()
            self._close_engines()
        else:
            await self.warm_up({})
