"""Running a module's new code, and moving all that used its old definitions over to the new."""

from __future__ import annotations

import ast
import contextlib
import enum
import gc
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from ...common.stacks import is_library
from ..runtime.swap_references import replace_everywhere

Namespace = dict[str, Any]

_KEPT = ("__name__", "__spec__", "__loader__", "__path__", "__file__", "__package__")
_ABSENT = object()
# A class's attribute cache holds no reference of its own to what has been swapped out of it.
_retired: list[object] = []


def reload(module: ModuleType, importers: Iterable[tuple[Namespace, str]]) -> list[str]:
    """Returns the names that are new. If it raises, the module is as it was.

    `importers` are namespaces, each with source that has run in it.
    """
    new, old = vars(module), dict(vars(module))
    for name, value in old.items():
        if name not in _KEPT and not (isinstance(value, ModuleType) and "__path__" in old):
            del new[name]
    try:
        importlib.reload(module)
    except BaseException:
        new.clear()
        new.update(old)
        sys.modules[module.__name__] = module
        raise
    for namespace, source in importers:
        for alias, name in _imported_names(source, namespace, module.__name__, old):
            if name in old and namespace.get(alias, _ABSENT) is old[name] and name in new:
                namespace[alias] = new[name]
    pairs = list(_successors(old, new, module.__name__, set()))
    _move_classes([(before, after) for before, after in pairs if isinstance(before, type)])
    replace_everywhere(pairs)
    _retired.extend(before for before, _ in pairs)
    return [name for name in new if name not in old]


def _imported_names(
    source: str, namespace: Namespace, module: str, old: Namespace
) -> Iterator[tuple[str, str]]:
    """What `from module import …` has bound, since a number cannot be found by its identity."""
    if "import" not in source or module.rpartition(".")[2] not in source:
        return
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, ImportError):
        warnings.simplefilter("ignore")  # they were given when it ran
        for node in ast.walk(ast.parse(source)):
            if not isinstance(node, ast.ImportFrom):
                continue
            written = "." * node.level + (node.module or "")
            if importlib.util.resolve_name(written, namespace.get("__package__")) != module:
                continue
            for each in node.names:
                if each.name == "*":
                    yield from ((name, name) for name in old if not name.startswith("_"))
                else:
                    yield each.asname or each.name, each.name


def _successors(
    old: Mapping[str, Any], new: Mapping[str, Any], module: str, seen: set[int]
) -> Iterator[tuple[Any, Any]]:
    """The module's own functions, classes, methods and enum members, each with its new version."""
    for name, before in old.items():
        after = new.get(name, before)
        if isinstance(before, staticmethod | classmethod) and type(after) is type(before):
            before, after = before.__func__, after.__func__
        if after is before or id(before) in seen or not _is_definition(before, after, module):
            continue
        seen.add(id(before))
        yield before, after
        if isinstance(before, type):
            yield from _successors(vars(before), vars(after), module, seen)
        if isinstance(before, enum.EnumMeta):
            yield from _successors(before.__members__, after.__members__, module, seen)


def _is_definition(before: Any, after: Any, module: str) -> bool:
    """As opposed to data, such as a model that the module makes, which may have been trained."""
    if isinstance(before, type) or isinstance(after, type):
        return isinstance(before, type) and isinstance(after, type) and before.__module__ == module
    if isinstance(before, enum.Enum):
        return type(before).__module__ == module
    is_function = isinstance(before, FunctionType) or hasattr(type(before), "cache_info")
    if isinstance(before, FunctionType) and is_library(before.__code__.co_filename):
        is_function = "__wrapped__" in vars(before)  # a decorator has made it for this module
    return is_function and callable(after) and before.__module__ == module


def _move_classes(pairs: list[tuple[type, type]]) -> None:
    successors = {id(before): after for before, after in pairs}
    for before, _ in pairs:
        children: list[type] = type.__subclasses__(before)
        for child in children:
            if id(child) not in successors:
                with contextlib.suppress(TypeError):  # its __slots__ have changed
                    child.__bases__ = tuple(successors.get(id(b), b) for b in child.__bases__)
    for instance in gc.get_referrers(*(before for before, _ in pairs)) if pairs else ():
        if after := successors.get(id(type(instance))):
            with contextlib.suppress(TypeError):
                object.__setattr__(instance, "__class__", after)
