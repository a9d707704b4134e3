"""Pointing all references to some of a rank's objects at others."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Sequence
from typing import Any

from ...common.processes import no_collections
from .heap import holders_of

Replacements = dict[int, Any]  # by the id of what they replace

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__")


@no_collections()  # one would stop tracking a tuple after the untracked ones had been listed
def replace_everywhere(pairs: Sequence[tuple[Any, Any]], *roots: object) -> None:
    """`roots` lead to holders that the user's variables do not, which makes the search quick."""
    olds, news = [old for old, _ in pairs], {id(old): new for old, new in pairs}
    own = {id(pairs), id(news), *map(id, pairs)}
    kept = []  # so that no id is used again
    while olds:
        kept.append(olds)
        olds = _repoint_all(holders_of(olds, (pairs, news, *roots)), news, own)
        own.add(id(kept[-1]))


def _repoint_all(holders: list[Any], news: Replacements, skipped: set[int]) -> list[Any]:
    """Returns those that cannot be changed. They are copied, to be replaced in their turn."""
    copied = []
    for holder in holders:
        if id(holder) not in skipped and (copy := _repoint(holder, news)) is not None:
            if id(holder) not in news:
                copied.append(holder)
            news[id(holder)] = copy
    return copied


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
        return types.MethodType(new(holder.__func__), new(holder.__self__))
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
