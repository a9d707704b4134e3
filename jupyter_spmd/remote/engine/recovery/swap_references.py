"""Finding a rank's objects, and pointing all references to some of them at others."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, filterfalse
from typing import Any

from ...common.processes import no_collections

Replacements = dict[int, Any]  # by the id of what they replace

_BATCH = 64
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__")


def instances(*bases: type) -> list[list[Any]]:
    """Of each base, in one pass over the heap, which is what takes the time."""
    classes, unvisited = set(bases), list(bases)
    while unvisited:
        children: set[type] = set(type.__subclasses__(unvisited.pop())) - classes
        classes |= children
        unvisited += children
    found = gc.get_referrers(*classes) if classes else []
    return [[each for each in found if base in type(each).__mro__] for base in bases]


@no_collections()  # one would stop tracking a tuple after the untracked ones had been listed
def replace_everywhere(pairs: Sequence[tuple[Any, Any]], frozen: Iterable[dict[str, Any]]) -> None:
    """`frozen` are namespaces from before the fork, which the collector no longer lists."""
    roots = list(frozen)
    unlisted = [*roots, *_untracked_containers(roots)]
    olds, news = [old for old, _ in pairs], {id(old): new for old, new in pairs}
    visited = {id(pairs), id(olds), id(news), id(unlisted), *map(id, pairs)}
    kept = []  # so that no id is used again
    while olds:
        holders = _referrers(olds)
        holders += _holding(unlisted, set(map(id, olds)))
        kept.append(olds)
        olds = []
        visited |= {id(olds), id(holders)}
        for holder in holders:
            # What cannot be changed is copied, and replaced in its turn.
            if id(holder) not in visited and (copy := _repoint(holder, news)) is not None:
                if id(holder) not in news:
                    olds.append(holder)
                news[id(holder)] = copy


def _referrers(targets: list[Any]) -> list[Any]:
    """Python 3.13 also lists the tuple of the call's own arguments, which a mark gives away."""
    mark = object()
    found = gc.get_referrers(mark, *targets)
    return [each for each in found if not (type(each) is tuple and each[0] is mark)]


def _holding(containers: list[Any], ids: set[int]) -> Iterator[Any]:
    """Few do, so they are asked in batches."""
    for start in range(0, len(containers), _BATCH):
        batch = containers[start : start + _BATCH]
        if not ids.isdisjoint(map(id, gc.get_referents(*batch))):
            yield from (c for c in batch if not ids.isdisjoint(map(id, gc.get_referents(c))))


def _untracked_containers(roots: list[Any]) -> list[Any]:
    """The collector does not list a dict or tuple that holds only such things as groups."""
    found: list[Any] = []
    level = gc.get_objects() + roots
    while level:
        level = list(filterfalse(gc.is_tracked, gc.get_referents(*level)))
        level = list(compress(level, map({dict, tuple}.__contains__, map(type, level))))
        level = list(dict(zip(map(id, level), level, strict=True)).values())
        found += level
    return found


def _repoint(holder: Any, news: Replacements) -> Any:
    """Changes `holder`, or returns a changed copy if it is immutable."""

    def new(value: Any) -> Any:
        return news.get(id(value), value)

    kind = type(holder)
    if issubclass(kind, dict):
        if any(id(key) in news for key in holder):
            items = [(new(key), value) for key, value in holder.items()]
            holder.clear()
            holder.update(items)
        for key in [key for key, value in holder.items() if id(value) in news]:
            dict.__setitem__(holder, key, new(holder[key]))
    elif issubclass(kind, list | deque):
        for at in [at for at, value in enumerate(holder) if id(value) in news]:
            holder[at] = new(holder[at])
    elif kind is set:
        stale = {value for value in holder if id(value) in news}
        holder -= stale
        holder |= set(map(new, stale))
    elif issubclass(kind, tuple):
        with contextlib.suppress(TypeError):  # a tuple type that is made in C
            return tuple.__new__(kind, map(new, holder))
    elif kind is types.MethodType:
        return types.MethodType(holder.__func__, new(holder.__self__))
    elif kind is types.CellType:
        holder.cell_contents = new(holder.cell_contents)
    elif kind is functools.partial:
        holder.__setstate__((new(holder.func), new(holder.args), holder.keywords, vars(holder)))
    elif kind is types.FunctionType:
        for name in _FUNCTION_FIELDS:
            setattr(holder, name, new(getattr(holder, name)))
    else:
        _repoint_attributes(holder, news)
    return None


def _repoint_attributes(holder: Any, news: Replacements) -> None:
    """Past any `__setattr__`, so that frozen dataclasses are changed too."""
    with contextlib.suppress(AttributeError):
        _repoint(object.__getattribute__(holder, "__dict__"), news)
    for base in type(holder).__mro__:
        for slot in vars(base).values():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError, TypeError):  # unset or read-only
                    if id(value := slot.__get__(holder)) in news:
                        slot.__set__(holder, news[id(value)])
