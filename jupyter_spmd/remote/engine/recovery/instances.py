"""A rank's models, optimizers and schedulers, noted as they are made, to spare a search."""

from __future__ import annotations

import functools
import gc
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from ..hooks.after_import import after_import
from ..patches import Torch
from ..runtime import heap

_made: dict[Torch, WeakValueDictionary[int, Any]] = {}
have_used_no_sync = WeakSet[Any]()  # DDP models


def watch(constructor: Torch) -> None:
    """It is a class's `__new__`, which copies and subclasses go through as well."""
    made = _made[constructor] = WeakValueDictionary()

    def install(_: object) -> None:
        base, _ = constructor.locate()

        def new(kind: type, *_: Any, **__: Any) -> Any:
            instance = super(base, kind).__new__(kind)
            made[id(instance)] = instance
            return instance

        # Libraries read a constructor's signature, which Python takes from this.
        constructor.wrap(lambda _: staticmethod(functools.wraps(base.__init__)(new)))

    after_import(constructor.module, install)


def watch_no_sync() -> None:
    def wrap(original: Any) -> Any:
        def no_sync(ddp: Any) -> Any:
            have_used_no_sync.add(ddp)
            return original(ddp)

        return no_sync

    Torch.NO_SYNC.wrap(wrap)


def made_by(constructor: Torch) -> list[Any]:
    """In the order of making."""
    return list(_made.get(constructor, {}).values())


def collect_unused() -> None:
    """A collection takes a time that grows with the heap, so only if one may be garbage."""
    if not heap.are_in_use(key for made in _made.values() for key in list(made)):
        gc.collect()
