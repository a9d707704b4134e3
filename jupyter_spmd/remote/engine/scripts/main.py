"""An engine that runs one script.

If the script returns or calls `sys.exit`, the process ends as any Python program does, and its
agent reports the exit code. After an exception it stays, for the debugger.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
from dataclasses import replace
from typing import Any, NoReturn

from ....protocol.events import Finished, RankState
from ....protocol.work import Procedure, Script, Work
from ...common import stacks
from ...messages.agents import Task
from ...messages.recovery import ProbeResult, RankCounters, Report
from .. import main as engine
from ..hooks import late_env, torch_import
from ..patches import Python
from ..recovery.interface import NoRecovery
from ..runtime.exit import wait_for_gloos_workers
from ..runtime.tracebacks import MACHINERY, being_handled
from . import run_as_main


def main(tasks_fd: str, side_fd: str, stacks_fd: str, gpu: str) -> None:
    engine.main(tasks_fd, side_fd, stacks_fd, gpu, ScriptEngine)


class ScriptEngine(engine.Engine):
    """Also keeps its last probe result, for the side thread to give while Python ends."""

    exits_on = (SystemExit,)
    on_one_rank = "%spmd_run nodes=1 procs=1"
    _last_word: ProbeResult | None = None

    def _prepare_torch(self, gpu: int | None) -> str:
        if "torch" in sys.modules:
            self._adopt_torch()
            late_env.warn_of_late_settings(in_script=True)
        else:
            torch_import.call_afterwards(self._catch_up_with_torch)
        # torchrun makes no GPU the current one, and a script has to work under that too.
        return "cpu" if gpu is None else "cuda"

    def _catch_up_with_torch(self) -> None:
        self._adopt_torch()
        self._stops.adopt_torch()
        self._recovery.begin_task(self._task)
        self._recovery.begin_cell()

    def serve(self) -> None:
        self._probing = threading.RLock()
        atexit.unregister(self._shell.atexit_operations)
        try:
            super().serve()
        except SystemExit:
            self._gate.open()  # the script's threads and atexit handlers are still to come
            self._tracers.resume()
            raise

    def _perform(self, task: Task, work: Work | Procedure[Any]) -> Finished:
        return self._run_script(work) if isinstance(work, Script) else super()._perform(task, work)

    def _run_script(self, script: Script) -> Finished:
        start = run_as_main.prepare(script)
        stacks.count_files_as_cells()
        self._recovery.begin_cell()
        self._watch_for_exit()
        sys.excepthook = lambda *_: None  # for a hook of the script's to call; `_fail` shows it
        ending = SystemExit(0)
        try:
            start()
        except SystemExit as asked:
            ending = asked
            # Hydra and others print the error and exit, which would leave nothing to debug.
            if asked.code and (cause := being_handled(asked, self._recovery.was_released)):
                if isinstance(asked.code, str):
                    print(asked.code, file=sys.stderr)
                sys.excepthook = lambda *_: None  # the script has dealt with it
                return self._fail(cause)
        except BaseException as error:  # noqa: BLE001 - the script's own, which is reported
            return self._fail(error)
        # A process that ends with a collective waiting on its GPU may never finish ending.
        if not ending.code and (failed := self._wait_for_gpu()):
            return failed
        raise ending

    def _watch_for_exit(self) -> None:
        plain = os._exit

        def exit_at_once(status: int) -> NoReturn:
            if not status:
                self._say_last_word()
            plain(status)

        Python.EXIT.replace(exit_at_once)
        atexit.register(wait_for_gloos_workers)
        atexit.register(self._say_last_word)

    def _say_last_word(self) -> None:
        """Peers that still wait for this rank are found out by its counters."""
        if os.getpid() != self._pid:
            return
        # A side thread that comes back from torch while Python is ending aborts the process.
        with self._probing, contextlib.suppress(OSError):
            counters = self._probe(in_detail=False).counters or RankCounters()
            self._last_word, self._recovery = ProbeResult(self._rank, counters), NoRecovery()
            self._tasks.send(Report(self._rank, counters))

    def _probe(self, in_detail: bool) -> ProbeResult:
        with self._probing:
            seen = self._last_word or super()._probe(in_detail)
        # A handler that lets the step finish and saves a checkpoint still needs the groups.
        return replace(seen, heard_interrupt=True) if self._gate.is_bypassed else seen

    def _fail(self, error: BaseException) -> Finished:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(
            (*MACHINERY, run_as_main.RUNPY)
        ):
            frames = frames.tb_next
        self._error = error.with_traceback(frames)
        if os.getpid() != self._pid:  # the child of a bare os.fork()
            traceback.print_exception(error)
            sys.exit(1)
        self._gate.close()
        self._shell.showtraceback((type(error), error, frames), tb_offset=0)
        finished = self._ended_by(error)
        atexit.unregister(self._say_last_word)
        self._gate.open()
        with contextlib.suppress(KeyboardInterrupt):
            if finished.state is not RankState.RELEASED:
                run_as_main.call_excepthook(error)
            run_as_main.wind_up()
        atexit.register(self._say_last_word)
        return finished
