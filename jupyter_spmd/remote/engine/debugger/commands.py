"""The pdb commands that differ on a rank."""

from __future__ import annotations

import code
import contextlib
import sys
from typing import Any, NoReturn, cast

from IPython.core.debugger import Pdb

from ....protocol.events import Onward


class _Exit:
    """`exit` with or without brackets, since a notebook has no Ctrl-D."""

    def __call__(self, *_: object) -> NoReturn:
        raise SystemExit

    __repr__ = __call__


class Commands(Pdb):
    onward = Onward.STEP

    @property
    def variables(self) -> dict[str, Any]:
        """Of the selected frame."""
        assert self.curframe is not None
        names = self.curframe.f_locals if sys.version_info >= (3, 13) else self.curframe_locals
        return cast(dict[str, Any], names)

    def set_continue(self) -> None:
        self.onward = Onward.WATCH if self.breaks else Onward.CONTINUE
        super().set_continue()

    def do_quit(self, arg: str) -> bool:
        """q(uit) | exit

        Leave the debugger. All ranks run on, and ignore breakpoint() for the rest of the cell.
        To end the cell instead, interrupt it.
        """
        self.onward = Onward.QUIT
        return True

    do_q = do_exit = do_EOF = do_quit

    def do_run(self, arg: str) -> None:
        """Not on a rank."""
        self.error("A cell cannot be restarted from here. For a variable of that name, use p.")

    do_restart = do_run

    def do_interact(self, arg: str) -> None:
        """interact

        Start a Python prompt with a copy of this frame's variables. `exit` comes back.
        """
        assert self.curframe is not None
        names = {**self.curframe.f_globals, **self.variables, "exit": _Exit(), "quit": _Exit()}
        # IPython's hooks would take a typo here for the cell's failure.
        hooks = sys.displayhook, sys.excepthook
        sys.displayhook, sys.excepthook = self.displayhook, sys.__excepthook__
        try:
            with contextlib.suppress(SystemExit):
                console = code.InteractiveConsole(names)
                console.interact("Python, in a copy of this frame. `exit` goes back to pdb.", "")
        finally:
            sys.displayhook, sys.excepthook = hooks
            for prompt in ("ps1", "ps2"):  # with these set, Lightning refuses DDP
                vars(sys).pop(prompt, None)

    def do_debug(self, arg: str) -> None:
        """debug code

        Step through that code in a debugger inside this one, on this rank alone.
        """
        assert self.curframe is not None
        inner, tracer = Pdb(nosigint=True), sys.gettrace()
        inner.prompt = "(ipdb) "
        sys.settrace(None)
        try:
            sys.call_tracing(inner.run, (arg, self.curframe.f_globals, self.variables))
        finally:
            sys.settrace(tracer)

    # The notebook carries these three out.

    def help_ranks(self) -> None:
        self.message("ranks\n\nList which ranks are stopped, running or waiting, and where.")

    def help_rank(self) -> None:
        self.message("rank N\n\nSwitch to rank N, and stop it if it is running.")

    def help_all(self) -> None:
        self.message("all COMMAND\n\nRun a command on every stopped rank, as in `all p x.shape`.")
