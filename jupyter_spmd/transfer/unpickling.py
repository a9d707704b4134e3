"""Rebuilding values without changing what is here already, until the caller says so.

Left to itself, cloudpickle overwrites a class that it has met before, and gives each function a
private copy of its globals.
"""

from __future__ import annotations

import functools
import linecache
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

# By which this process knows its own classes from copies of the other side's.
own_classes: weakref.WeakSet[type] = weakref.WeakSet()
copied_classes: weakref.WeakSet[type] = weakref.WeakSet()

_CONSTANTS = (int, float, complex, str, bytes, tuple, frozenset, type(None))
_STATELESS = (*_CONSTANTS, type, types.FunctionType, types.ModuleType)


def storage(index: int, dtype: Any) -> None:
    """Only a name in the pickle, which `Unpickler` gives a meaning. So are the next two."""


def cell_globals() -> None:
    pass


def class_named(name: str) -> None:
    pass


def code(marshalled: bytes, lines: list[str]) -> types.CodeType:
    made: types.CodeType = marshal.loads(marshalled)
    if lines:  # with no time, so that the cache does not look for the file
        linecache.cache[made.co_filename] = (sum(map(len, lines)), None, lines, made.co_filename)
    return made


def _typed(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class Arrival:
    """What one payload does to a namespace and its classes."""

    def __init__(self, namespace: dict[str, Any], brought: dict[str, Any]) -> None:
        """`brought` holds the globals that came along with functions, from one push to the next."""
        self._namespace, self._brought = namespace, brought
        self.storages: list[Any] = []
        self.left_alone: set[str] = set()  # globals that came along, and differ from those here
        self._added: dict[str, Any] = {}  # at once, as rebuilding may call the functions
        self._renewed: dict[str, Any] = {}
        self._class_updates: list[Callable[[], object]] = []

    def commit(self) -> None:
        for update in self._class_updates:
            update()
        self._namespace.update(self._renewed)
        news = self._added | self._renewed
        self._brought |= {name: it for name, it in news.items() if isinstance(it, _STATELESS)}

    def undo(self) -> None:
        for name in self._added:
            self._namespace.pop(name, None)

    def storage(self, index: int, dtype: Any) -> Any:
        return self.storages[index] if dtype is None else _typed(self.storages[index], dtype)

    def cell_globals(self) -> dict[str, Any]:
        return self._namespace

    def class_named(self, name: str) -> type:
        if not isinstance(found := self._namespace.get(name), type):
            raise NameError(f"its class came from the ranks, so run the cell that defines {name}")
        return found

    def set_class_state(self, plain: Callable[..., Any], cls: type, state: Any) -> None:
        if cls in copied_classes:
            self._class_updates.append(functools.partial(plain, cls, state))
        elif cls not in own_classes:
            plain(cls, state)
            copied_classes.add(cls)

    def set_function_state(self, plain: Callable[..., Any], function: Any, state: Any) -> None:
        if function.__globals__ is self._namespace:
            used, state[1]["__globals__"] = state[1]["__globals__"], {}
            for name, value in used.items():
                self._offer(name, value)
        plain(function, state)

    def _offer(self, name: str, value: Any) -> None:
        if name not in self._namespace:
            self._namespace[name] = self._added[name] = value
        elif name in self._added or (here := self._namespace[name]) is value:
            pass
        elif name in self._brought and self._brought[name] is here:
            self._renewed[name] = value
        elif not (type(here) in (int, float, str) and type(value) is type(here) and here == value):
            self.left_alone.add(name)


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, arrival: Arrival) -> None:
        super().__init__(file)
        self._arrival = arrival

    def find_class(self, module: str, name: str) -> Any:
        found, arrival = super().find_class(module, name), self._arrival
        if module == __name__:
            return getattr(arrival, name, found)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            # Types such as float8 are saved with an untyped storage, and loaded from a typed one.
            return lambda storage, *rest: found(_typed(storage, sys.modules["torch"].uint8), *rest)
        setters = {
            "_class_setstate": arrival.set_class_state,
            "_function_setstate": arrival.set_function_state,
        }
        if module.startswith("cloudpickle") and name in setters:
            return functools.partial(setters[name], found)
        return found
