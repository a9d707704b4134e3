"""What `%load_ext jupyter_spmd` does."""

from __future__ import annotations

import sys
import types

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle, display

from ..client import session
from ..client.cells.results import CellError, CellInterrupted
from ..client.ui import frontend
from ..protocol.errors import SpmdError
from ..protocol.events import Display, Text
from .completion import completer
from .display.cell_view import NotebookView
from .kernel_restart import RestartWatch
from .magics import auto
from .magics.classify_cell import MAGICS
from .panel import server
from .patches import Kernel


class TerminalFrontend(frontend.Frontend):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__()
        self._shell = shell

    def cell_number(self) -> int | None:
        return int(self._shell.displayhook.prompt_count)


class NotebookFrontend(TerminalFrontend):
    """Owns the display that progress is shown in. The kernel's main thread calls it."""

    logs_above_prompts = True
    _handle: DisplayHandle | None = None

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._restarts = RestartWatch(shell.kernel)  # type: ignore[attr-defined]

    def is_restarting(self) -> bool:
        return self._restarts.is_restarting()

    def view(self, setting: frontend.Setting) -> frontend.View:
        # With nobody to type, as under nbconvert, a widget would only leave its state in the file.
        request = self._shell.kernel.get_parent()  # type: ignore[attr-defined]
        is_live = request.get("content", {}).get("allow_stdin", True)
        return NotebookView(setting, is_live, self.cell_id())

    def cell_id(self) -> str:
        request = self._shell.kernel.get_parent()  # type: ignore[attr-defined]
        return str(request.get("metadata", {}).get("cellId", ""))

    def read(self, prompt: str, secret: bool) -> str:
        self._end_progress()
        return super().read(prompt, secret)

    def tell(self, text: str) -> None:
        self._end_progress()
        super().tell(text)

    def _end_progress(self) -> None:
        """What follows goes below, so that a success does not stand above an earlier refusal."""
        if self._handle:
            self.progress("", final=True)

    def show(self, output: Text | Display) -> None:
        if isinstance(output, Display):
            display(output.data, raw=True, metadata=output.metadata)
        else:
            super().show(output)

    def progress(self, text: str, final: bool = False) -> None:
        if self._handle and text != self.progress_text:
            self._handle.update({"text/plain": text}, raw=True)
        elif text and not self._handle:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        self.progress_text = "" if final else text
        if final:
            self._handle = None


def _debug_ranks_too(shell: InteractiveShell, force: bool = False) -> None:
    """After a %%spmd cell has failed, `%debug` and `%pdb on` would open our own frames."""
    if not isinstance(vars(sys).get("last_value"), CellError | CellInterrupted):
        type(shell).debugger(shell, force)
    elif force or shell.call_pdb:
        try:
            session.current().debug()
        except SpmdError as error:  # under `%pdb on`, IPython is already showing an error
            print(error)


def load(shell: InteractiveShell) -> None:
    shell.register_magics(*MAGICS)
    Kernel.DEBUGGER.replace(types.MethodType(_debug_ranks_too, shell), on=shell)
    completer.install(shell)
    auto.install(shell)
    server.install(shell)
    kind = NotebookFrontend if hasattr(shell, "kernel") else TerminalFrontend
    session.default.ui.frontend = kind(shell)
