"""`%spmd_auto` and `%%local`: sending plain cells to the ranks.

It is done in the shell's `transform_cell`, which unlike an input transformer has no part in telling
whether a cell is complete. History keeps the cell as it was typed.
"""

from __future__ import annotations

import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from traitlets import Bool

from ...client import session
from ...client.cells.results import CellError
from ...client.session import Holding
from ...options import values
from ...protocol.errors import Code, SpmdError
from ...protocol.ranks import name_ranks
from ..parsing.words import split_words
from ..patches import Kernel
from . import classify_cell
from .classify_cell import Part
from .declaring import line_magic

_WAYS_OUT = "Start a cell with %%local to run it in the notebook, or use `%spmd_auto off`."


@magics_class
class AutoMagics(Magics):
    """Owns the mode. The kernel's main thread calls it, and the panel's reads `auto`."""

    shell: InteractiveShell
    auto = Bool(False, help="Send plain cells to the ranks, once there are some.").tag(config=True)

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._said_to_apply = False
        self._running: list[str | None] = []  # in a terminal: the cell typed, and those within it

    @property
    def applies(self) -> bool:
        return self.auto and session.default.holding is not Holding.NOTHING

    @line_magic
    def spmd_auto(self, line: str) -> None:
        """Send plain cells to the ranks, as if each began with %%spmd.

          %spmd_auto [on|off]

        With no argument, it says where plain cells run. %%local keeps one cell in the notebook, and
        this extension's own magics always run there.
        """
        if words := split_words(line):
            try:
                (word,) = words
                self.auto = values.switch("" if word.key else word.value(self.shell.user_ns))
            except ValueError:
                raise SpmdError("%spmd_auto takes on or off, as in `%spmd_auto on`.") from None
        self._say_state()

    @no_var_expand
    @cell_magic
    def local(self, line: str, cell: str) -> None:
        """Run this cell in the notebook, as a plain cell, even under `%spmd_auto on`."""
        _refuse_options(line)
        self.shell.run_cell(cell)  # only `run_cell_magic` gets here: see `transform`

    def transform(self, cell: str) -> str:
        opening = classify_cell.opening_of(cell)
        if opening and opening.name == "local":
            _refuse_options(opening.line)
            body = cell[opening.body_start :]
            dropped = cell.count("\n", 0, len(cell) - len(body.lstrip()))
            # The blank lines let the others keep their numbers.
            return "\n" * dropped + self._transform_plainly(body)
        if self.auto and self._was_typed(cell) and self._is_for_the_ranks(cell):
            return f"get_ipython().magics_manager.registry['AutoMagics'].send({cell!r})\n"
        if opening and opening.name in classify_cell.OUR_CELL_MAGICS:
            cell = cell[opening.start :]  # IPython allows no comment above a cell magic
        return self._transform_plainly(cell)

    def send(self, cell: str) -> None:
        try:
            self.shell.run_cell_magic("spmd", "", cell)
        except SpmdError as error:
            refused = session.default.holding is Holding.ENDED or error.code is Code.BUSY
            if isinstance(error, CellError) or not refused:
                raise
            raise SpmdError(
                f"{error}\nThis cell is for the ranks, so the notebook did not run it. {_WAYS_OUT}"
            ) from None

    def run_in_terminal(
        self, raw_cell: str, store_history: bool = False, silent: bool = False, *a: Any, **kw: Any
    ) -> Any:
        self._running.append(raw_cell if store_history and not silent else None)
        try:
            return type(self.shell).run_cell(self.shell, raw_cell, store_history, silent, *a, **kw)
        finally:
            self._running.pop()

    def announce_change(self, result: Any) -> None:
        if self.applies != self._said_to_apply and result and result.info.store_history:
            self._say_state()

    def _transform_plainly(self, cell: str) -> str:
        transformed: str = type(self.shell).transform_cell(self.shell, cell)
        return transformed

    def _was_typed(self, cell: str) -> bool:
        """As opposed to a front end's own code, or code that a cell runs."""
        if (kernel := getattr(self.shell, "kernel", None)) is None:
            return self._running == [cell]
        request = kernel.get_parent("shell").get("content", {})
        kept = not request.get("silent") and request.get("store_history", True)
        return bool(kept and request.get("code") == cell)

    def _is_for_the_ranks(self, cell: str) -> bool:
        parts = classify_cell.parts_of(cell)
        if not self.applies:
            if Part.ALLOCATE in parts and Part.CODE in parts[parts.index(Part.ALLOCATE) :]:
                raise SpmdError(
                    "Nothing was run: the code after %allocate would run in the notebook, not on "
                    f"the ranks. Give it a cell of its own. {_WAYS_OUT}"
                )
            return False
        if Part.CODE in parts and len(set(parts)) > 1:
            raise SpmdError(
                "Nothing was run: this cell has code, which goes to the ranks, and a magic that "
                f"runs in the notebook. Split it in two. {_WAYS_OUT}"
            )
        return Part.CODE in parts

    def _say_state(self) -> None:
        self._said_to_apply = self.applies
        if not self.auto:
            print("Auto mode is off: plain cells run in the notebook.")
        elif session.default.holding is Holding.NOTHING:
            print("Auto mode is on: plain cells run in the notebook until %allocate gives ranks.")
        elif session.default.holding is Holding.ENDED:
            print(f"Auto mode is on, and the ranks have ended: run %allocate. {_WAYS_OUT}")
        else:
            ranks = name_ranks(range(session.current().world_size))
            print(f"Auto mode is on: from the next cell, plain cells run on {ranks}. {_WAYS_OUT}")


def _refuse_options(line: str) -> None:
    if not re.fullmatch(r"\s*(#.*)?", line):
        raise SpmdError("%%local takes no options. Put the code on the lines below it.")


def installed(shell: InteractiveShell) -> AutoMagics:
    assert shell.magics_manager is not None
    magics: AutoMagics = shell.magics_manager.registry["AutoMagics"]
    return magics


def install(shell: InteractiveShell) -> None:
    assert shell.magics_manager is not None
    if "AutoMagics" in shell.magics_manager.registry:  # a reload keeps the mode
        return
    magics = AutoMagics(shell)
    shell.register_magics(magics)
    shell.events.register("post_run_cell", magics.announce_change)
    Kernel.TRANSFORM_CELL.replace(magics.transform, on=shell)
    if not hasattr(shell, "kernel"):
        Kernel.RUN_CELL.replace(magics.run_in_terminal, on=shell)
