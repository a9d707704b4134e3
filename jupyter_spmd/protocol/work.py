"""What a task can ask of its ranks.

A feature that needs more than a cell declares a `Procedure`, registers its handler in the engine,
and calls it from the client. The hub and the agents pass a `Call` on without reading it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, get_args

from .codec import Variant, from_fields
from .events import TaskKind

Result = TypeVar("Result")


class Work(Variant):
    kind: ClassVar[TaskKind]

    @property
    def source(self) -> str:
        """What the journal keeps of it."""
        return ""


class Cell(Work):
    kind = TaskKind.CELL
    code: str
    known_code: int = 0  # the checksum of the `ImportedCode` that the notebook has

    @property
    def source(self) -> str:
        return self.code


@dataclass(frozen=True)
class ImportedFile:
    path: str  # within the working folder
    digest: str  # of the version that was imported
    stamp: str  # of the file as it is now


@dataclass(frozen=True)
class ImportedCode:
    """The result of a cell on the first of its ranks, if that has changed."""

    files: tuple[ImportedFile, ...] = ()
    reloads: bool = False  # whether autoreload is on
    checksum: int = 0


class Script(Work):
    """A file or a module, and its arguments, all still to be expanded."""

    kind = TaskKind.CELL
    target: str
    arguments: tuple[str, ...]
    is_module: bool
    folder: str = ""  # where to find it, if not in the working folder
    enters: bool = False  # whether that becomes the working folder

    @property
    def source(self) -> str:
        """Without the arguments, which may hold a token."""
        return f"%spmd_run {'-m ' if self.is_module else ''}{self.target}"


class PostMortem(Work):
    """Open the debugger on the frames of the last cell's failure."""

    kind = TaskKind.DEBUG


class Call(Work):
    """Unlike a cell, it leaves the last cell's failure there to be debugged."""

    kind = TaskKind.CALL
    procedure: str
    arguments: dict[str, Any]


class Procedure(Generic[Result]):
    """Base of the dataclasses that hold a call's arguments. `Result` is a dataclass, or None."""

    is_interruptible: ClassVar[bool] = True

    def as_call(self) -> Call:
        return Call(type(self).__name__, vars(self))

    @classmethod
    def read_results(cls, texts: Mapping[int, str]) -> dict[int, Result]:
        """Of the ranks that have returned one."""
        (kind,) = get_args(vars(cls)["__orig_bases__"][0])
        return {rank: from_fields(kind, json.loads(text)) for rank, text in texts.items() if text}
