"""Finding what refers to an object, in a time that seldom depends on the size of the heap.

The search starts at the user's variables and stays out of bulk data. Reference counts tell when it
has found everything, and only otherwise is the whole heap searched.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress, filterfalse, starmap
from types import ModuleType
from typing import Any

_BULK_ITEMS = 1000  # a longer container is taken for data
_REFERENCES_PER_ROOT = 200_000
_BATCH = 64
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_OWN_REFERENCES = sum(map(sys.getrefcount, [object()]))  # those of a list, and of the asking


def holders_of(targets: list[Any], roots: Iterable[Any]) -> list[Any]:
    """All objects that refer to any of `targets`, but for that list.

    `roots` should lead to those that the caller itself has made.
    """
    unexplained = sum(map(sys.getrefcount, targets)) - _OWN_REFERENCES * len(targets)
    ids, holders = set(map(id, targets)), []
    for holder, held in _walk(roots):
        if holder is not targets and (count := sum(map(ids.__contains__, map(id, held)))):
            holders.append(holder)
            unexplained -= count
        if not unexplained:
            return holders
    found = (*holders, *_referrers(targets), *_holding(_untracked_containers(), ids))
    return list({id(each): each for each in found if each is not targets}.values())


def are_in_use(ids: Iterable[int]) -> bool:
    """True if the variables lead to all of these objects. False proves nothing."""
    missing, found = set(ids), _walk(())
    while missing and (step := next(found, None)):
        missing.difference_update(map(id, step[1]))
    return not missing


def reached_from(values: Iterable[Any]) -> Iterator[list[Any]]:
    """For each value, the objects that it leads to, though not by way of a namespace."""
    namespaces = {id(vars(sys.modules["__main__"])), *map(id, _namespaces())}
    for value in values:
        queue, seen, left = [value], {id(value)}, _REFERENCES_PER_ROOT
        for holder in queue:
            held = gc.get_referents(holder) if _may_hold(holder) else ()
            if (left := left - len(held)) < 0:
                break
            fresh = {id(x): x for x in held if id(x) not in seen and id(x) not in namespaces}
            seen.update(fresh)
            queue += fresh.values()
        yield queue


def _walk(roots: Iterable[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Objects, each once and with what it holds: from the roots, the variables and the modules."""
    variables, namespaces = vars(sys.modules["__main__"]), _namespaces()
    seen, visited = {id(variables), *map(id, namespaces)}, {id(variables)}
    yield variables, gc.get_referents(variables)
    for root in (*roots, *filter(_may_hold, list(variables.values())), *namespaces):
        if id(root) in visited:
            continue
        queue, left = [root], _REFERENCES_PER_ROOT
        seen.add(id(root))
        for holder in queue:
            visited.add(id(holder))
            yield holder, (held := gc.get_referents(holder))
            if (left := left - len(held)) < 0:
                break
            for each in held:
                if id(each) not in seen and _may_hold(each):
                    seen.add(id(each))
                    queue.append(each)


def _namespaces() -> list[dict[str, Any]]:
    """Of the modules, the likeliest first. They are read so that no lazy module is loaded."""
    latest_first = list(sys.modules.items())[::-1]
    ordered = sorted(latest_first, key=lambda item: "distributed" not in item[0])
    held = gc.get_referents(*(module for _, module in ordered))
    return [each for each in held if type(each) is dict]


def _may_hold(value: Any) -> bool:
    """Judged so that none of the user's code runs. A class would lead to all of its library."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        base: Any = next(each for each in _CONTAINERS if issubclass(kind, each))
        return bool(base.__len__(value) <= _BULK_ITEMS)
    return gc.is_tracked(value) and not issubclass(kind, type | ModuleType)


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


def _untracked_containers() -> list[Any]:
    """The collector does not list a dict or tuple that holds only such things as groups."""
    found: list[Any] = []
    # In one call, so that no other thread runs: a tuple that one is building must not be held.
    held = next(starmap(gc.get_referents, iter(gc.get_objects, None)))
    while held:
        level = list(filterfalse(gc.is_tracked, held))
        level = list(compress(level, map({dict, tuple}.__contains__, map(type, level))))
        level = list(dict(zip(map(id, level), level, strict=True)).values())
        found += level
        held = gc.get_referents(*level)
    return found
