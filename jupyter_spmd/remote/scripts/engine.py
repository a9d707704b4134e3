"""An engine that runs one script.

If the script returns or calls `sys.exit`, the process ends as any Python program does, and its
agent reports the exit code. After an exception it stays, for the debugger.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback

from ...protocol.events import Finished
from ...protocol.messages import Run, Script
from .. import engine, stacks
from ..recovery.reports import Report
from ..tracebacks import MACHINERY
from . import program


def main(tasks_fd: str, side_fd: str, stacks_fd: str, gpu: str) -> None:
    engine.main(tasks_fd, side_fd, stacks_fd, gpu, ScriptEngine)


class ScriptEngine(engine.Engine):
    where_to_set = "Put env.{}=... before the script's name."

    def serve(self) -> None:
        atexit.unregister(self._shell.atexit_operations)
        try:
            super().serve()
        except SystemExit:
            self._gate.open()  # the script's threads and atexit handlers are still to come
            raise

    def _perform(self, task: int, run: Run) -> Finished:
        return self._run_script(run.script) if run.script else super()._perform(task, run)

    def _run_script(self, script: Script) -> Finished:
        start = program.prepare(script)
        stacks.Script.is_running = True
        self._recovery.begin_cell()
        atexit.register(self._say_last_word)
        try:
            start()
        except SystemExit:
            raise
        except BaseException as error:  # noqa: BLE001 - the script's own, which is reported
            return self._fail(error)
        sys.exit(0)

    def _say_last_word(self) -> None:
        if os.getpid() == self._pid:
            self._warn_of_late_settings()
            # Peers that still wait for this rank are found out by its ledger.
            with contextlib.suppress(OSError):
                self._tasks.send(Report(self._rank, self._recovery.end_task()))

    def _fail(self, error: BaseException) -> Finished:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith((*MACHINERY, program.RUNPY)):
            frames = frames.tb_next
        self._error = error.with_traceback(frames)
        if os.getpid() != self._pid:  # the child of a bare os.fork()
            traceback.print_exception(error)
            sys.exit(1)
        self._gate.close()
        self._shell.showtraceback((type(error), error, frames), tb_offset=0)
        finished = self._ended_by(error)
        self._gate.open()
        with contextlib.suppress(KeyboardInterrupt):
            _run_exit_handlers()
        return finished


def _run_exit_handlers() -> None:
    """But for multiprocessing's, which would wait for pools that nothing has told to stop."""
    joins_children = getattr(sys.modules.get("multiprocessing.util"), "_exit_function", None)
    if joins_children:
        atexit.unregister(joins_children)
    atexit._run_exitfuncs()
    if joins_children:
        atexit.register(joins_children)
