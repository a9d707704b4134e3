"""Taking what cells have defined to processes that start afresh, under spawn and forkserver.

multiprocessing pickles a class or function as its name, and the new process finds that by running
the main script again. Cells have no script. So here they travel whole, with the globals that they
use, into the worker's `__main__`. What the worker sends back goes by name, as usual.
"""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from multiprocessing import context, spawn
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from ...paths import BUNDLE
from ..patches import Python

_CachedFunction = type(functools.cache(len))
_DEFINITIONS = (type, types.FunctionType, _CachedFunction)
_ONLY_AT_THE_START = [f"multiprocessing.{m}" for m in ("queues", "sharedctypes", "synchronize")]


@functools.cache
def install() -> None:
    workers = _FreshWorkers()
    os.register_at_fork(after_in_parent=workers.note_fork, after_in_child=workers.forget)

    def dump(pickler: ForkingPickler, value: object) -> None:
        if _main_has_no_file() and workers.may_read_this():
            _Carrier().dump(pickler, value)
        else:
            pickle.Pickler.dump(pickler, value)

    def dumps(value: object, protocol: int | None = None) -> memoryview:
        try:
            return plain_dumps(value, protocol)
        except pickle.PicklingError:
            if workers.latest_is_fresh:
                raise
        # With both kinds of worker about, this may be for a forked one, which needs only names.
        pickle.Pickler.dump(ForkingPickler(buffer := io.BytesIO(), protocol), value)
        return buffer.getbuffer()

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = plain_preparation(name)
        if _main_has_no_file():
            # "" has to follow %cd, and must not hide this module behind a checkout of ours.
            data["sys_path"] = [BUNDLE, *(entry or os.getcwd() for entry in sys.path)]
        return data

    plain_dumps, plain_preparation = ForkingPickler.dumps, spawn.get_preparation_data
    Python.PREPARATION_DATA.replace(get_preparation_data)
    Python.DUMP.replace(dump)
    Python.DUMPS.replace(staticmethod(dumps))


def _main_has_no_file() -> bool:
    main = _main_namespace()
    return not (main.get("__file__") or main.get("__spec__"))


def _main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _FreshWorkers:
    """Forked workers have the definitions already, and should not be sent copies of globals."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._started: list[weakref.ref[Any]] = []  # replaced whole, as queues' threads read it
        self.latest_is_fresh = False

    def note_fork(self) -> None:
        self.latest_is_fresh = False

    def may_read_this(self) -> bool:
        if starting := context.get_spawning_popen():
            self._started = [*self._living(), weakref.ref(starting)]
            self.latest_is_fresh = True
        # A pool that replaces its workers may have none for a moment.
        return self.latest_is_fresh or bool(self._living())

    def _living(self) -> list[weakref.ref[Any]]:
        return [each for each in self._started if getattr(each(), "returncode", 0) is None]


class _WorkersMain:
    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()


class _Carrier:
    """Adds to one of multiprocessing's picklers, so tensors and locks are still shared."""

    def __init__(self) -> None:
        self._whole = cloudpickle.Pickler(io.BytesIO())
        self._whole.globals_ref[id(_main_namespace())] = _WorkersMain()
        self._globals: dict[str, tuple[str, object]] = {}  # who uses each, and its value

    def dump(self, pickler: Any, value: object) -> None:
        try:
            self._dump(pickler, value)
        except Exception as error:  # a value's own __reduce__ may raise anything
            for name, (user, used) in reversed(self._globals.items()):  # innermost first
                if not isinstance(used, _DEFINITIONS) and not _Carrier()._can_send(used):
                    raise pickle.PicklingError(
                        f"`{user}` uses the global `{name}`, which cannot be sent to a spawned "
                        f"process ({error}). Create it in the worker, or start workers by fork."
                    ) from None
            raise

    def _dump(self, pickler: Any, value: object) -> None:
        pickler.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **pickler.dispatch_table}
        pickler.reducer_override = self._reduce
        pickle.Pickler.dump(pickler, value)

    def _can_send(self, value: object) -> bool:
        with contextlib.suppress(Exception):
            self._dump(ForkingPickler(io.BytesIO()), value)
            return True
        return False

    def _reduce(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the cell's name
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, _CachedFunction) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters(), _name_in_main(value))
        reduced = self._whole.reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        *making, set_state = reduced
        source = None
        if isinstance(value, types.FunctionType):
            source = linecache.cache.get(value.__code__.co_filename)
            source = source if source and source[-1] == value.__code__.co_filename else None
            if value.__globals__ is _main_namespace():
                used = reduced[2][1]["__globals__"]
                if not context.get_spawning_popen():  # a pool's initializer has to set these
                    for name in [k for k in used if type(used[k]).__module__ in _ONLY_AT_THE_START]:
                        del used[name]
                self._globals |= {name: (value.__qualname__, used[name]) for name in used}
        return (*making, functools.partial(_settle, set_state, _name_in_main(value), source))


def _name_in_main(value: Any) -> str:
    name: str = value.__name__
    return name if _main_namespace().get(name) is value else ""


# The rest runs in the worker.


def _arrive() -> dict[str, Any]:
    install()  # for workers of its own
    if sys.breakpointhook is sys.__breakpointhook__:  # pdb would read end-of-file and raise
        sys.breakpointhook = _skip_breakpoint
    return _main_namespace()


def _skip_breakpoint(*_: object, **__: object) -> None:
    print("breakpoint() was skipped: a worker process has no prompt.")
    sys.breakpointhook = lambda *_, **__: None


def _settle(set_state: Callable[..., Any], name: str, source: Any, value: Any, state: Any) -> None:
    main = _main_namespace()
    if source:  # so that its tracebacks show the cell's lines
        linecache.cache[source[-1]] = source
    if isinstance(value, types.FunctionType) and value.__globals__ is main:
        # A later task must not undo what a pool's initializer has set.
        sent = state[1]["__globals__"]
        for kept in [k for k in sent if k in main and not isinstance(sent[k], _DEFINITIONS)]:
            del sent[kept]
    set_state(value, state)
    if name:
        main[name] = value


def _cached(function: Callable[..., Any], parameters: dict[str, Any], name: str) -> object:
    cached = functools.lru_cache(**parameters)(function)
    if name:
        _main_namespace()[name] = cached
    return cached
