"""A rank's answers. Each is found on a short-lived thread, as a shared disk may stall."""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ....protocol.completion import Found, Match, Move, Question, Route, Step, Topic
from . import help_text, paths, static_attributes
from .static_attributes import C_FUNCTIONS, PROPERTIES, Unknown, is_a

_MAX_THREADS = 4
_MAX_MATCHES = 2_000
_KINDS = {
    "module": (types.ModuleType,),
    "class": (type,),
    "function": (types.FunctionType, types.MethodType, classmethod, staticmethod, *C_FUNCTIONS),
    "property": (*PROPERTIES, types.GetSetDescriptorType),
}


class Answerer:
    """Limits how many look-ups run at once. The side thread calls it."""

    def __init__(self, shell: InteractiveShell, send: Callable[[Found, int], None]) -> None:
        self._shell, self._send = shell, send
        self._room = threading.Semaphore(_MAX_THREADS)

    def start(self, question: Question, number: int) -> None:
        if not self._room.acquire(blocking=False):
            self._send(Found(), number)
            return
        try:
            threading.Thread(
                target=self._reply, args=(question, number), name="spmd-lookup", daemon=True
            ).start()
        except RuntimeError as error:  # the process may have no more threads
            self._room.release()
            self._send(Found(problem=str(error)), number)

    def _reply(self, question: Question, number: int) -> None:
        try:
            found = self.answer(question)
        except Exception:  # noqa: BLE001 - logged by the hub; here it would print into a cell
            found = Found(problem=traceback.format_exc())
        self._room.release()
        with contextlib.suppress(ConnectionError):  # the agent has gone
            self._send(found, number)

    def answer(self, question: Question) -> Found:
        if question.topic in (Topic.HELP, Topic.SOURCE):
            with contextlib.suppress(Unknown):
                route, subject = self._first_known(question)
                name, in_full = str(route[-1].key or ""), question.topic is Topic.SOURCE
                return Found(help=help_text.describe(subject, name, in_full))
            return Found()
        try:
            return Found(tuple(self._matches(question))[:_MAX_MATCHES])
        except Unknown:
            return Found()

    def _matches(self, question: Question) -> Iterable[Match]:
        prefix = question.prefix
        match question.topic:
            case Topic.VARIABLES:
                return _named(self._variables(), prefix)
            case Topic.NAMES:
                return [*self._parameters(question), *_named(self._names(), prefix)]
            case Topic.ATTRIBUTES:
                return _named(_attributes(self._subject(question)), prefix)
            case Topic.KEYS:
                keys = static_attributes.items(self._subject(question))
                return [Match(json.dumps(k), "dict key") for k in keys if str(k).startswith(prefix)]
            case Topic.PATHS:
                return [Match(path, "path") for path in sorted(paths.paths(prefix))]
            case Topic.MAGICS:
                return [Match(m, "magic") for m in sorted(self._magics()) if m.startswith(prefix)]
            case _:
                package = str(question.subjects[0][0].key) if question.subjects else ""
                names = dict.fromkeys(paths.modules(package, prefix), sys)
                if question.topic is Topic.IMPORTABLES and sys.modules.get(package):
                    names |= _attributes(sys.modules[package])
                return _named(names, prefix)

    def _names(self) -> dict[str, Any]:
        return vars(builtins) | static_attributes.items(self._shell.user_ns)

    def _variables(self) -> dict[str, Any]:
        """The user's, without IPython's own."""
        variables = static_attributes.items(self._shell.user_ns)
        hidden = static_attributes.items(self._shell.user_ns_hidden)
        return {k: v for k, v in variables.items() if k not in hidden or hidden[k] is not v}

    def _magics(self) -> dict[str, Any]:
        manager = self._shell.magics_manager
        assert manager is not None
        return {
            escape + name: magic
            for escape, kind in (("%", "line"), ("%%", "cell"))
            for name, magic in static_attributes.items(manager.magics[kind]).items()
        }

    def _parameters(self, question: Question) -> list[Match]:
        try:
            names = help_text.keywords(self._subject(question))
        except Unknown:
            return []
        return [Match(name + "=", "param") for name in names if name.startswith(question.prefix)]

    def _subject(self, question: Question) -> Any:
        return static_attributes.settled(self._first_known(question)[1])

    def _first_known(self, question: Question) -> tuple[Route, Any]:
        for route in question.subjects:
            with contextlib.suppress(Unknown):
                return route, functools.reduce(
                    static_attributes.follow, route[1:], self._start(route[0])
                )
        raise Unknown

    def _start(self, step: Step) -> Any:
        if step.move is Move.MAGIC:  # without the stand-ins for those that are not imported yet
            scope = {name: m for name, m in self._magics().items() if _kind(m) == "function"}
        else:
            scope = (
                static_attributes.items(sys.modules) if step.move is Move.MODULE else self._names()
            )
        if (name := str(step.key)) not in scope:
            raise Unknown
        return scope[name]


def _attributes(value: Any) -> dict[str, Any]:
    found = static_attributes.members(value)
    if is_a(value, types.ModuleType) and type(lazy := found.get("__all__")) in (list, tuple):
        return dict.fromkeys(lazy or ()) | found
    return found


def _named(values: Mapping[str, Any], prefix: str) -> list[Match]:
    """Private names show once their underscore is typed."""
    names = (name for name in values if type(name) is str and name.isidentifier())
    wanted = (name for name in names if name.startswith(prefix) and (prefix or name[0] != "_"))
    return [Match(name, _kind(values[name])) for name in sorted(wanted, key=str.lower)]


def _kind(value: Any) -> str:
    return next((kind for kind, classes in _KINDS.items() if is_a(value, classes)), "instance")
