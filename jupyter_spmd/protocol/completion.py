"""What Tab and Shift-Tab ask of a rank. The notebook reads the code, so that no rank parses any."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from .codec import Message
from .ranks import Ranks


class Topic(enum.Enum):
    VARIABLES = "variables"
    NAMES = "names"  # variables, built-ins, and the parameters of the subject
    ATTRIBUTES = "attributes"
    KEYS = "keys"  # answered in JSON
    MODULES = "modules"  # within the subject, if there is one
    IMPORTABLES = "importables"
    PATHS = "paths"
    MAGICS = "magics"
    HELP = "help"
    SOURCE = "source"


class Move(enum.Enum):
    VARIABLE = "variable"
    MODULE = "module"
    MAGIC = "magic"
    ATTRIBUTE = "attribute"
    ITEM = "item"
    CALL = "call"


@dataclass(frozen=True)
class Step:
    move: Move
    key: str | int | None = None  # for an item, None is any one


Route = tuple[Step, ...]  # an expression, from left to right


@dataclass(frozen=True)
class Question:
    topic: Topic
    prefix: str = ""
    subjects: tuple[Route, ...] = ()  # the first that leads anywhere is meant


class Lookup(Message):
    """Answered by `Found`, from one of these ranks. It is no task, and is not journalled."""

    ranks: Ranks
    question: Question


@dataclass(frozen=True)
class Match:
    text: str
    kind: str  # as IPython names the types of completions


class Found(Message):
    matches: tuple[Match, ...] = ()
    help: str = ""
    problem: str = ""  # a traceback of ours, for the job's log
