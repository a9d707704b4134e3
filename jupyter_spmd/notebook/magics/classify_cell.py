"""Reading a cell for where it belongs: its opening magic, and any magics of ours within it."""

from __future__ import annotations

import ast
import enum
import re
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from ..parsing.words import parse
from .core import SpmdMagics
from .diagnosis import DiagnosisMagics
from .files import FileMagics
from .scripts import ScriptMagics
from .snapshots import SnapshotMagics
from .variables import VariableMagics

MAGICS = (SpmdMagics, DiagnosisMagics, FileMagics, ScriptMagics, SnapshotMagics, VariableMagics)
OUR_LINE_MAGICS = frozenset({"spmd_auto", *(name for m in MAGICS for name in m.magics["line"])})
OUR_CELL_MAGICS = frozenset({"local", *(name for m in MAGICS for name in m.magics["cell"])})
_OURS = OUR_LINE_MAGICS | OUR_CELL_MAGICS
_WRAPPERS = ("time", "timeit", "capture", "prun")  # they run the code that they are given
_ABOUT_US = {
    "debug": r"",
    "config": r"AutoMagics\b.*",
    **dict.fromkeys(("load_ext", "reload_ext", "unload_ext"), r"jupyter_spmd\b.*"),
    **dict.fromkeys(("pinfo", "pinfo2"), rf"(%%?({'|'.join(_OURS)})|spmd_\w+)"),
}
_EXIT = re.compile(r"\s*(exit|quit)(\(\))?\s*")
_OPENING = re.compile(r"((?:[ \t]*(?:#[^\n]*)?\r?\n)*)[ \t]*%%(\w+)(?![\w?])([^\n]*)\n?")


class Opening(NamedTuple):
    """A cell magic. `start` is where its line starts, after any comments."""

    name: str
    line: str
    start: int
    body_start: int


class Part(enum.Enum):
    CODE = "code"
    OURS = "ours"  # only the notebook can run it
    ALLOCATE = "allocate"


def opening_of(cell: str, start: int = 0) -> Opening | None:
    match = _OPENING.match(cell, start)
    return Opening(match[2], match[3].strip(), match.end(1), match.end()) if match else None


def our_opening(cell: str) -> Opening | None:
    """Also beneath `%%time` and its like."""
    opening = opening_of(cell)
    while opening and opening.name in _WRAPPERS:
        opening = opening_of(cell, opening.body_start)
    return opening if opening and opening.name in OUR_CELL_MAGICS else None


def parts_of(cell: str) -> list[Part]:
    """What the cell consists of, in order. Comments are nothing."""
    if our_opening(cell) or _EXIT.fullmatch(cell):
        return [Part.OURS]
    try:
        tree = parse(TransformerManager().transform_cell(cell))
    except (SyntaxError, RuntimeError):
        tree = None
    if tree is None:  # the ranks will report it, or have a Python that accepts it
        return [Part.CODE]
    parts = []
    for statement in tree.body:
        if isinstance(statement, ast.Expr | ast.Assign) and (own := _parts_in(statement.value)):
            parts += own
        else:
            parts.append(Part.CODE)
            parts += (part for node in ast.walk(statement) for part in _parts_in(node))
    return parts


def _parts_in(node: ast.AST) -> list[Part]:
    match node:
        case ast.Call(
            ast.Attribute(attr="run_line_magic" | "run_cell_magic"),
            [ast.Constant(str(name)), *_, ast.Constant(str(text))],
        ):
            if name in _WRAPPERS:
                return parts_of(text)
            if name == "allocate":
                return [Part.ALLOCATE]
            about_us = name in _ABOUT_US and re.fullmatch(_ABOUT_US[name], text.strip())
            return [Part.OURS] if about_us or name.lstrip("%") in _OURS else []
    return []
