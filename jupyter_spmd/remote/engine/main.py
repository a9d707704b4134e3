"""One rank: a loop that runs tasks in an IPython shell.

The main thread runs tasks and is the only reader of the task socket.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import os
import sys
import threading
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import Any

from ...output.wording import after_a_loss
from ...protocol.errors import SpmdError
from ...protocol.events import Display, Event, Failure, Finished, RankState
from ...protocol.messages import Interrupt
from ...protocol.work import Call, Cell, PostMortem, Procedure, Work
from ..common import processes
from ..common.socketpair import Channel
from ..common.stacks import Stack
from ..messages.agents import Task
from ..messages.loops import HoldAtStep
from ..messages.node import EngineReady
from ..messages.recovery import (
    HealPlan,
    Probe,
    ProbeResult,
    RankCounters,
    Report,
)
from .calls import Payloads, Procedures
from .completion.server import Answerer
from .debugger.entry_points import Stops
from .diagnosis.handlers import Diagnosis
from .distributed.store import Rendezvous
from .hooks import frameworks, own_launchers, profiler_threads, timeit_loops
from .hooks.current_device import pin_when_used
from .hooks.late_env import warn_of_late_settings
from .hooks.source_files import SourceFiles
from .keeping.keeper import Keeper
from .recovery.interface import NoRecovery
from .recovery.start import start_recovery
from .runtime import stdio
from .runtime.exit import dump_stacks_to, exit_quickly, outlast_sigterm
from .runtime.import_caches import invalidate_import_caches
from .runtime.interrupts import InterruptGate, Released
from .runtime.moments import MARK, Moments
from .runtime.prompts import Prompts
from .runtime.tracebacks import being_handled, users_frames
from .runtime.user_hooks import Tracers, shield_from_handlers
from .shell.edited_modules import EditedModules
from .shell.installs import Installs
from .shell.ipython import RankShell, is_interrupt
from .side_thread import SideThread
from .variables import Variables
from .visits.visits import Visits

DONE = Finished(RankState.DONE)
_BEGIN_PATIENCE_S = 0.5


def main(
    tasks_fd: str, side_fd: str, stacks_fd: str, gpu: str, engine_class: type[Engine] | None = None
) -> None:
    dump_stacks_to(int(stacks_fd))
    stdio.install()
    processes.keep_garbage_from_children()
    tasks, side = Channel(int(tasks_fd)), Channel(int(side_fd))
    engine = (engine_class or Engine)(tasks, side, int(stacks_fd), json.loads(gpu))
    sys.argv = [""]
    sys.path.insert(0, "")
    invalidate_import_caches()  # the fork server's are as old as the allocation
    with contextlib.suppress(EOFError, ConnectionError):  # the agent has gone
        engine.serve()
    exit_quickly()


class Engine:
    """Owns the rank's shell and its parts, and the last cell's error."""

    exits_on: tuple[type[BaseException], ...] = ()
    on_one_rank = "%%spmd ranks=0"

    def __init__(self, tasks: Channel, side: Channel, stacks_fd: int, gpu: int | None) -> None:
        self._tasks, self._side = tasks, side
        self._pid = os.getpid()
        self._rank = int(os.environ["RANK"])
        self._gate, self._tracers = InterruptGate(), Tracers()
        self._moments = Moments(
            self._gate, self._pause, lambda count: self._keeper.at_moment(count)
        )
        self._task, self._begun = 0, threading.Condition()
        self._publishing = threading.Lock()
        self._published = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._rendezvous = Rendezvous()
        self._recovery = NoRecovery()
        self._reported = RankCounters()
        self._busy = False
        self._copies = 0  # how many ranks run the current task
        self._gpu = gpu
        device = self._prepare_torch(gpu) if find_spec("torch") else "cpu"
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()  # forked ranks would all draw the same numbers
        frameworks.install(on_cpu=str(device) == "cpu")
        self._shell = RankShell.create()
        self._shell.publish = self._publish
        self._shell.was_released = lambda error: self._recovery.was_released(error)
        self._shell.predefine(
            rank=self._rank,
            local_rank=int(os.environ["LOCAL_RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            device=device,
        )
        self._shell.installs = Installs()
        self._shell.output_widgets.install()
        self._streams = stdio.StandardStreams()
        self._edited = EditedModules(self._shell, SourceFiles())
        self._rendezvous.pass_on_to_children()
        timeit_loops.install(self._rendezvous.agree)
        self._procedures, self._payloads = Procedures(), Payloads()
        self._variables = Variables(self._rank, self._procedures, self._payloads)
        self._prompts = Prompts(self._publish)
        self._visits = Visits(
            self._shell, self._edited, self._gate, self._publish, self._call, lambda: self._recovery
        )
        self._prompts.is_visiting = lambda: self._visits.task
        vars(builtins)[MARK] = self._moments.mark
        self._keeper: Keeper = Keeper(
            self._rank,
            self._gate,
            self._moments,
            lambda: self._recovery,
            lambda: self._visits.task or self._task,
            # It goes the way of its task's finish, which it has to come before.
            lambda taken: (self._side if self._visits.task else self._tasks).send(taken),
            self._forget_results,
            partial(outlast_sigterm, stacks_fd),
        )
        self._keeper.install(self._procedures)
        self._diagnosis = Diagnosis(
            self._rank,
            self._moments,
            self._payloads,
            lambda: self._recovery,
            self._rendezvous.connect,
            lambda: self._visits.task or self._task,
        )
        self._diagnosis.install(self._procedures)
        self._stops = Stops(
            self._shell,
            self._gate,
            self._prompts,
            self._publish,
            lambda ranks: self._recovery.only_among(ranks),
        )

    def _adopt_torch(self) -> None:
        import torch

        torch.default_generator.seed()
        # On a GPU, hooks would run in a thread that neither an interrupt nor the debugger reaches.
        torch.autograd.set_multithreading_enabled(False)
        if torch.distributed.is_available():
            profiler_threads.install()
            self._rendezvous.install()
            own_launchers.install(lambda: self._copies, self.on_one_rank)
            self._recovery = start_recovery(self._gate, self._gpu, self._moments)

    def _prepare_torch(self, gpu: int | None) -> Any:
        import torch

        self._adopt_torch()
        warn_of_late_settings(in_script=False)
        if gpu is None:
            return torch.device("cpu")
        pin_when_used(gpu)
        return torch.device("cuda", gpu)

    def serve(self) -> None:
        self._gate.install()
        self._prompts.install()
        self._stops.install()
        self._visits.install()
        shield_from_handlers(self._gate)
        SideThread(
            self._rank,
            self._side,
            self._published,
            lambda: self._task if self._busy else None,
            self._answer_probe,
            lambda: self._recovery,
            self._moments,
            self._keeper,
            self._visits,
            self._prompts,
            self._stops,
            self._payloads,
            Answerer(self._shell, self._side.send),
            self._streams,
        ).start()
        self._tasks.send(EngineReady(self._pid))
        while True:
            try:
                self._tasks.wait()
            except BaseException as error:  # noqa: BLE001 - a watchdog's thread has sent it
                self._gate.divert(error, "another thread")
                continue
            # Anything else is an interrupt that came after its task had ended.
            if isinstance(message := self._tasks.receive().message, Task):
                with self._begun:
                    self._moments.reset()
                    self._task, self._copies = message.task, len(message.run.ranks)
                    self._busy = True
                    self._begun.notify()
                self._prompts.begin_task()
                self._keeper.begin_task(message.run.ranks)
                self._end_task(self._run_task(message))

    def _end_task(self, finished: Finished) -> None:
        self._stops.end_task()
        self._prompts.end_task()
        self._streams.settle()
        if os.getpid() != self._pid:
            os._exit(0)  # the child of a bare os.fork() reached the end of the cell
        self._diagnosis.end_task()
        counters = self._recovery.end_task(finished.state is RankState.DONE)
        if counters != self._reported:
            self._tasks.send(Report(self._rank, counters))
            self._reported = counters
        self._busy = False
        self._tasks.send(finished)

    def _run_task(self, task: Task) -> Finished:
        try:
            self._streams.settle()
            self._shell.installs.begin_task(task.task)
            self._rendezvous.begin_task(task.task)
            self._recovery.begin_task(task.task)
            self._payloads.begin_task(task)
            if task.after_sync:
                invalidate_import_caches()
            work = task.run.work
            procedure = self._procedures.read(work) if isinstance(work, Call) else None
            self._variables.begin_task(procedure)
            if procedure and not procedure.is_interruptible:
                return self._perform(task, procedure)
            if isinstance(work, HealPlan):  # which no interrupt may leave half done
                self._tasks.send(self._recovery.heal(self._rank, work, self._shell.user_ns))
                return DONE
            try:
                self._gate.open()
                # A signal sent before the gate opened is lost, but its message is not.
                if self._tasks.wait(0) and isinstance(self._tasks.receive().message, Interrupt):
                    self._gate.fire()
                finished = self._perform(task, procedure or work)
                if finished.state is RankState.DONE:
                    return self._wait_for_gpu() or self._keep(finished)
                return finished
            finally:
                self._moments.reset()
                self._tracers.pause()
                if self._gate.is_open:
                    self._gate.close()
        except (KeyboardInterrupt, Released):
            self._gate.close()
            return Finished(RankState.INTERRUPTED)
        except SpmdError as error:
            return Finished(RankState.FAILED, Failure(str(error), code=error.code))
        except self.exits_on:
            raise
        except BaseException as error:  # noqa: BLE001 - reported; it must not cost the variables
            self._gate.close()
            return Finished(RankState.FAILED, self._shell.failure(error))

    def _call(self, visit: Task) -> str:
        assert isinstance(visit.run.work, Call)
        self._payloads.begin_task(visit)
        self._variables.begin_task(procedure := self._procedures.read(visit.run.work))
        return self._procedures.perform(procedure)

    def _pause(self, frame: FrameType, step: int) -> None:
        try:
            self._visits.pause(frame, step, lambda: self._moments.wants_pause)
        finally:
            self._payloads.withdraw()
            self._variables.begin_task(None)

    def _wait_for_gpu(self) -> Finished | None:
        """Returns how the task has ended after all, if its GPU work did not end well."""
        try:
            self._recovery.wait_for_gpu()
        except Released:
            return Finished(RankState.RELEASED, Failure("waited for the GPU at the cell's end"))
        except RuntimeError as error:
            return Finished(RankState.FAILED, self._shell.failure(error))
        return None

    def _keep(self, finished: Finished) -> Finished:
        """An interrupt that comes now costs only the snapshot, since the cell has ended."""
        if self._keeper.is_on:
            with contextlib.suppress(KeyboardInterrupt, Released), self._gate.reopened():
                self._moments.end_cell()
        return finished

    def _perform(self, task: Task, work: Work | Procedure[Any]) -> Finished:
        if isinstance(work, Procedure):
            return Finished(RankState.DONE, result=self._procedures.perform(work))
        if isinstance(work, Cell):
            is_first = self._rank == min(task.run.ranks)
            finished = self._run_cell(work.code, task.run.cell or task.task, is_first)
            report = self._edited.report(work.known_code) if is_first else ""
            return replace(finished, result=report) if report else finished
        assert isinstance(work, PostMortem)
        if self._error is None:
            raise SpmdError("the failure's frames were let go when the ranks were resumed")
        self._stops.post_mortem(self._error)
        return DONE

    def _forget_failure(self) -> None:
        if self._error is not None:
            self._shell.forget_failure(self._error)
            self._error = None
            self._recovery.forget_failure()

    def _forget_results(self) -> None:
        """The frames of a failure, and IPython's `Out`, may hold a model too."""
        self._forget_failure()
        self._shell.forget_results()

    def _run_cell(self, code: str, cell: int, is_first: bool) -> Finished:
        self._forget_failure()
        self._recovery.begin_cell()
        try:
            self._edited.before_cell(code, warns=is_first)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the edited module's own
            self._shell.showtraceback((type(error), error, users_frames(error)), tb_offset=0)
            self._error = error
        else:
            self._diagnosis.begin_cell()
            self._tracers.resume()
            self._error = self._shell.execute(code, cell)
        self._gate.close()
        return DONE if self._error is None else self._ended_by(self._error)

    def _ended_by(self, error: BaseException) -> Finished:
        failure, released = self._shell.failure(error), self._recovery.was_released(error)
        self._recovery.note_failure(error)
        if released and (cause := being_handled(error, self._recovery.was_released)):
            self._error = cause  # as when `finally:` has waited in a barrier
            return Finished(RankState.FAILED, self._shell.failure(cause))
        if self._gate.fired and is_interrupt(error) and not released:
            return Finished(RankState.INTERRUPTED, failure)
        if not released:
            return Finished(RankState.FAILED, failure)
        where = Stack.of_traceback(error.__traceback__).where
        if why := self._recovery.broken:
            way_on = after_a_loss(can_resume=self._keeper.is_on)
            summary = f"The process groups are closed, because {why}. {way_on}"
            return Finished(RankState.FAILED, Failure(summary, time=failure.time))
        return Finished(RankState.RELEASED, replace(failure, summary=f"waited {where}".strip()))

    def _publish(self, event: Event) -> None:
        if os.getpid() != self._pid:  # a forked worker, which must not share our socket
            if isinstance(event, Display):
                print(event.data.get("text/plain", ""))
            return
        stdio.flush()
        with self._gate.held(), self._publishing:
            self._side.send(replace(event, task=event.task or self._visits.task))
            self._published.acquire()  # or text printed after the event could overtake it

    def _answer_probe(self, probe: Probe) -> ProbeResult:
        seen = self._probe(probe.in_detail)
        if not (isinstance(probe, HoldAtStep) and self._rank in probe.ranks):
            return seen
        with self._begun:
            self._begun.wait_for(lambda: self._task in probe.tasks, _BEGIN_PATIENCE_S)
        steps, is_stepping = self._moments.hold() if self._busy else (0, False)
        can_step = bool(steps) or bool(self._recovery.optimizers)
        # A handler of the user's own has its own way of stopping.
        is_stepping &= not self._gate.is_bypassed
        return replace(seen, steps=steps, can_step=can_step, is_stepping=is_stepping)

    def _probe(self, in_detail: bool) -> ProbeResult:
        stack, busy = Stack.of_main_thread(), self._busy
        seen = ProbeResult(
            self._rank,
            RankCounters(),
            heard_interrupt=self._gate.fired,
            call=stack.call,
            line=stack.line,
            source=stack.source,
            in_collective=stack.in_collective,
            stack=stack.lines() if in_detail else (),
        )
        return self._recovery.probe(seen, busy, in_detail)
