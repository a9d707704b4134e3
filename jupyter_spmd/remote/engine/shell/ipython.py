"""The IPython shell inside a rank."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import gc
import json
import pdb
import re
import shlex
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Coroutine, Mapping
from types import TracebackType
from typing import Any

from IPython.core import page
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ....output.wording import size, without_colour
from ....protocol.events import Cleared, Display, Event, Failure
from ...common.processes import send_signal
from ...common.stacks import Stack
from ..hooks import multiprocessing
from ..patches import Ipython
from ..runtime.tracebacks import (
    chain_of,
    clear_frames,
    drop_our_frames,
    users_frames,
    without_torchs_frames,
)
from . import dtensor_display
from .history import ForgetfulCompiler, RecentHistory
from .installs import Installs
from .output_widgets import OutputWidgets
from .widget_rendering import render
from .widgets import VIEW, Widgets, find

MAX_DISPLAY_BYTES = 16 * 2**20
MAX_TRACEBACK_CHARS = 100_000
_MAX_SUMMARY_CHARS = 300


class _ResultHook(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        self.shell.display_pub.publish(format_dict, md_dict)  # type: ignore[union-attr]

    def log_output(self, format_dict: dict[str, Any]) -> None:
        pass


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        text = json.dumps([data, metadata or {}], default=_json_fallback)
        if len(text) > MAX_DISPLAY_BYTES:
            print(
                f"A display of {size(len(text))} was not sent: the limit is "
                f"{size(MAX_DISPLAY_BYTES)}. Save it to a file, or use %spmd_pull."
            )
            return
        data, metadata = json.loads(text)
        shell, is_update = RankShell.instance(), bool(options.get("update"))
        model = data.pop(VIEW, {}).get("model_id", "")
        if shell.output_widgets.is_capturing and not is_update:
            data = render(widget) if (widget := find(model)) else data
            shell.output_widgets.add({"output_type": "display_data", "data": data, "metadata": {}})
        elif not shell.widgets.show(model):
            display_id = (options.get("transient") or {}).get("display_id")
            shell.publish(Display(data, metadata, display_id, is_update))

    def clear_output(self, wait: bool = False) -> None:
        if (shell := RankShell.instance()).output_widgets.is_capturing:
            shell.output_widgets.clear(wait)
        else:
            shell.publish(Cleared(wait))


def _json_fallback(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _run_async(cell: Coroutine[Any, Any, Any]) -> Any:
    loop = get_asyncio_loop()
    task = loop.create_task(cell)
    RankShell.instance().coroutine = cell
    while True:
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:
            # Left alone, the cell would wake up during the next one that awaits.
            if not task.cancel():
                raise


class RankShell(InteractiveShell):
    """Owns the rank's variables and its history. The main thread runs cells in it."""

    publish: Callable[[Event], None]  # set by the engine, as are the next two
    installs: Installs
    was_released: Callable[[BaseException], bool]
    widgets: Widgets
    output_widgets = OutputWidgets()
    debugger_cls: Any = None  # in place of IPython's property, so that it can be set
    coroutine: object = None  # of the latest cell that awaited
    _predefined: Mapping[str, object] = {}
    _shown: tuple[BaseException, str] | None = None
    _failed_at = 0.0
    # Not traits, which are slow to set, as each cell does.
    execution_count: Any = 1
    last_execution_result: Any = None
    last_execution_succeeded: Any = True

    @classmethod
    def create(cls) -> RankShell:
        config = Config()
        config.HistoryManager.enabled = False  # SQLite locks up on NFS
        shell = cls.instance(
            config=config,
            compiler_class=ForgetfulCompiler,
            displayhook_class=_ResultHook,
            display_pub_class=_Publisher,
        )
        # IPython's would have every rank advise a restart of the kernel.
        shell.register_magic_function(lambda line: shell._pip(line), magic_name="pip")
        Ipython.FRAME_RECORDS.wrap(shell._leaving_out_torch, on=shell.InteractiveTB)
        shell.loop_runner = _run_async
        shell.widgets = Widgets(lambda display: shell.publish(display))
        warnings.filterwarnings("ignore", "To exit: use 'exit'")  # ranks refuse that too
        multiprocessing.install()
        dtensor_display.install(shell)
        return shell

    def predefine(self, **variables: object) -> None:
        self._predefined = variables
        self.user_ns.update(variables)

    def init_user_ns(self) -> None:
        super().init_user_ns()
        self.user_ns.update(self._predefined)  # again after %reset

    def init_history(self) -> None:
        self.history_manager = RecentHistory(shell=self, parent=self)
        self.configurables.append(self.history_manager)  # type: ignore[arg-type]

    def should_run_async(self, raw_cell: str, **known: Any) -> bool:
        """IPython compiles the cell one more time to find out."""
        code = known.get("transformed_cell") or raw_cell
        return ("await" in code or "async" in code) and super().should_run_async(raw_cell, **known)

    def execute(self, code: str, cell: int) -> BaseException | None:
        self.execution_count = cell  # so that tracebacks name the cell as the notebook does
        self._shown = None
        self.widgets.begin_cell()
        result = self.run_cell(code, store_history=True)
        self.last_execution_result = None
        self.widgets.end_cell()
        # %run and %%capture show an error and carry on, but the other ranks will not.
        errors = (result.error_before_exec, result.error_in_exec, self._shown and self._shown[0])
        return next((error for error in errors if error is not None), None)

    def failure(self, error: BaseException) -> Failure:
        text = self._shown[1] if self._shown and self._shown[0] is error else ""
        if not text:
            self._failed_at = time.time()
            bare = isinstance(error, UsageError)
            text = f"UsageError: {error}" if bare else "".join(traceback.format_exception(error))
        self._shown = None
        if len(text) > MAX_TRACEBACK_CHARS:
            half = MAX_TRACEBACK_CHARS // 2
            text = f"{text[:half]}\n… (traceback cut) …\n{text[-half:]}"
        frames = None if isinstance(error, UsageError) else users_frames(error)
        lines = tuple(line for _, line in traceback.walk_tb(frames))
        where = Stack.of_traceback(frames).where
        return Failure(summary_of(error), text.rstrip(), lines, self._failed_at, where)

    def forget_failure(self, error: BaseException) -> None:
        """A kept traceback holds its frames' tensors, such as those that ran out of memory."""
        for name in ("last_exc", "last_type", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        self.InteractiveTB.tb = None
        self.SyntaxTB.clear_err_state()
        for each in chain_of(error):
            clear_frames(each)
        if any("Memory" in type(each).__name__ for each in chain_of(error)):
            gc.collect()  # which takes long in a large heap

    def forget_results(self) -> None:
        if self.user_ns.get("_oh"):  # this collects garbage, which takes long in a large heap
            self.displayhook.flush()

    def showtraceback(self, *args: Any, **options: Any) -> None:
        self._failed_at = time.time()  # formatting takes longer on some ranks than on others
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            text = f"SystemExit: {error.code}\nThe rank lives on; only the cell ended."
            self._shown = error, text
            return
        if error is not None and self.was_released(error):
            # Shown only on request, so not worth the second that IPython takes to format it.
            lines = traceback.format_exception(None, error, users_frames(error))
            self._shown = error, "".join(lines)
            return
        for each in chain_of(error):
            drop_our_frames(each)
        super().showtraceback(*args, **options)

    def _leaving_out_torch(self, get_records: Any) -> Any:
        def shortened(frames: TracebackType, *arguments: Any, **options: Any) -> Any:
            is_wanted = self.InteractiveTB.mode == "Verbose"
            shown = frames if is_wanted else without_torchs_frames(frames)
            return get_records(shown, *arguments, **options)

        return shortened

    def _showtraceback(self, etype: Any, evalue: BaseException, stb: list[str]) -> None:
        if re.fullmatch(r"-{20,}\s*", without_colour(stb[0]) if stb else ""):
            stb = stb[1:]  # the rule above a traceback; the label takes its place
        self._shown = (evalue, self.InteractiveTB.stb2text(stb))

    def debugger(self, force: bool = False) -> None:
        """For `%pdb on`, and for `%debug` in a longer cell."""
        if (error := vars(sys).get("last_value")) is None:
            raise UsageError("Failures last until the next cell. Use %debug_rank right after one.")
        if not is_interrupt(error):
            pdb.post_mortem(users_frames(error) or error.__traceback__)

    def show_usage_error(self, exc: BaseException) -> None:
        pass  # it ends the cell, and `failure` reports it

    def system(self, cmd: str) -> None:
        """Unlike IPython's, this lets an interrupt end the cell and not just the command."""
        command = self.var_expand(cmd, depth=1)
        self.user_ns["_exit_code"] = self.installs.run(command, lambda: _run_in_bash(command))

    def _pip(self, line: str) -> None:
        """Run pip in the ranks' environment, once for all ranks that share it."""
        command = f"{shlex.quote(sys.executable)} -m pip {line}"
        self.installs.run(command, lambda: _run_in_bash(command))

    def ask_exit(self) -> None:
        raise UsageError("A rank cannot exit by itself. %deallocate ends them all.")

    def enable_gui(self, gui: Any = None) -> None:
        if gui not in (None, "inline"):
            raise UsageError("Ranks have no screen. Use %matplotlib inline.")

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", page.as_hook(page.display_page), 99)

    def init_prompts(self) -> None:
        """With sys.ps1 set, Lightning takes this for a notebook and refuses DDP."""

    def init_virtualenv(self) -> None:
        """The ranks' Python is the one that was asked for, whatever VIRTUAL_ENV says."""

    # IPython 9 would keep a copy of all output, and format each traceback twice to keep that too.

    def _tee(self, channel: str) -> contextlib.nullcontext[None]:  # type: ignore[override]
        return contextlib.nullcontext()

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


def _run_in_bash(command: str) -> int:
    process = subprocess.Popen(["bash", "-c", command], start_new_session=True)
    try:
        return process.wait()
    except KeyboardInterrupt:
        send_signal(-process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        send_signal(-process.pid, signal.SIGKILL)
        raise


def is_interrupt(error: BaseException) -> bool:
    if isinstance(error, SystemExit) and error.__context__:  # Lightning's answer to one
        error = error.__context__
    return isinstance(error, KeyboardInterrupt | asyncio.CancelledError)


def summary_of(error: BaseException) -> str:
    line = f"{type(error).__name__}: {_message(error)}".split("\n")[0]
    return line.rstrip(": ")[:_MAX_SUMMARY_CHARS]


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:  # noqa: BLE001 - the user's __str__ may raise anything
        return "<unprintable>"
