"""Telling at a glance that a cell is plain Python. IPython would tokenise it on every rank."""

from __future__ import annotations

import re

from IPython.core.autocall import IPyAutocall
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.macro import Macro

_MAY_BE_IPYTHONS = re.compile(
    r"""
      [\0-\x08\x0b-\x1f\x85\u2028\u2029?]  # other line ends, and help
    | =[\s\\]*[%!]                         # an assignment from a magic
    | \n[^\S\n]*[%!,;/]                    # an escape
    | >>> | In\ \[ | \.\.\.:               # a pasted prompt
    | \n[^\S\n]+(?:\n|$)                   # IPython empties such lines
    """,
    re.VERBOSE,
)
_FIRST_WORD = re.compile(r"[A-Za-z_]\w*|#")


class PlainCells:
    """Remembers IPython's stock transformers, to notice when the user adds one."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._stock = self._rules()

    def _rules(self) -> list[object]:
        """All that users and extensions can add to."""
        shell = self._shell
        manager, prefilter = shell.input_transformer_manager, shell.prefilter_manager
        assert prefilter is not None
        return [
            *manager.cleanup_transforms,
            *manager.line_transforms,
            *manager.token_transformers,
            *shell.input_transformers_post,
            *prefilter.transformers,
            *prefilter.checkers,
            shell.autocall,
        ]

    def transform(self, cell: str) -> str | None:
        """What IPython would make of it, or None if only IPython can tell."""
        if not (first := _FIRST_WORD.match(cell)) or _MAY_BE_IPYTHONS.search(cell):
            return None
        if self._rules() != self._stock:
            return None
        cell = cell if cell.endswith("\n") else cell + "\n"
        return None if cell.count("\n") == 1 and self._is_command(first[0], cell) else cell

    def _is_command(self, word: str, line: str) -> bool:
        """As `pwd` and `exit` are, in a cell of one line."""
        magics = self._shell.magics_manager
        assert magics is not None
        return (
            word in magics.magics["line"]
            or word in magics.lazy_magics
            or issubclass(type(self._shell.user_ns.get(word)), Macro | IPyAutocall)
            or line[-2].isspace()
        )
