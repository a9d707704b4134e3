"""Shift-Tab's text. It never calls an object's own `repr`, which for a DTensor may communicate."""

from __future__ import annotations

import enum
import inspect
import itertools
import linecache
import re
import sys
import types
from typing import Any

from . import static_attributes
from .static_attributes import C_FUNCTIONS, PROPERTIES, InstanceOf, Unknown, is_a

_PRINTABLE = (type(None), bool, float, complex, type(...))
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
_ITEMS_SHOWN = 8
_CHARS_SHOWN = 200
_MAX_HELP_CHARS = 200_000


class _Shown(str):
    """Stands in a signature for a default or an annotation."""

    def __repr__(self) -> str:
        return str(self)


def describe(value: Any, name: str, with_source: bool) -> str:
    subject = _documented(value)
    is_code = is_a(subject, (type, types.FunctionType, types.ModuleType, *C_FUNCTIONS))
    file, source = _source(subject if is_code else static_attributes.class_of(value))
    call = None if name.startswith("%") else _signature(value)  # a magic is not called
    sections = {
        "Signature": "" if call is None else _format_call(name, call),
        "Type": _name_of(static_attributes.class_of(value)),
        "Value": "" if is_code else _brief(value),
        "Source" if with_source and source else "Docstring": (with_source and source)
        or _docstring(subject),
        "File": file,
    }
    return "\n".join(
        f"\x1b[31m{title}:\x1b[0m{chr(10) if chr(10) in text else ' '}{text}"
        for title, text in sections.items()
        if text
    )[:_MAX_HELP_CHARS]


def keywords(value: Any) -> list[str]:
    """The parameters that a call can name."""
    if call := _signature(value):
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        return [name for name, each in call.parameters.items() if each.kind in named]
    # torch's C functions have theirs only on the first line of their text.
    return re.findall(r"[(,] ?(\w+)=", _docstring(_documented(value)).partition("\n")[0])


def _signature(value: Any) -> inspect.Signature | None:
    try:
        function = _called(value)
    except Unknown:
        return None
    bound = is_a(function, types.MethodType)
    if not is_a(function := _documented(function), (types.FunctionType, *C_FUNCTIONS)):
        return None
    try:
        whole = inspect.signature(function, follow_wrapped=False)
    except (ValueError, TypeError):  # C code need not have one
        return None
    parameters = list(whole.parameters.values())
    if bound and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    return whole.replace(parameters=parameters)


def _called(value: Any) -> Any:
    if is_a(value, type):
        initializer = static_attributes.attribute(InstanceOf(value), "__init__")
        if is_a(initializer, types.MethodType):
            return initializer
        if is_a(constructor := static_attributes.attribute(value, "__new__"), types.FunctionType):
            return types.MethodType(constructor, value)
        raise Unknown
    if is_a(value, (types.FunctionType, types.MethodType, *C_FUNCTIONS)):
        return value
    if "__wrapped__" in static_attributes.own_members(value):
        return value
    is_model = static_attributes.loaded_class("torch.nn", "Module") in static_attributes.lineage(
        static_attributes.class_of(value)
    )
    return static_attributes.attribute(value, "forward" if is_model else "__call__")


def _documented(value: Any) -> Any:
    """The function inside a method, a property or decorators."""
    if is_a(value, PROPERTIES):
        value = static_attributes.getter_of(value)
    elif is_a(value, types.MethodType):
        value = value.__func__
    for _ in range(20):  # wrappers may form a loop
        value = static_attributes.own_members(value).get("__wrapped__", value)
    return value


def _format_call(name: str, call: inspect.Signature) -> str:
    def shown(part: Any, show: Any) -> Any:
        return part if part is inspect.Parameter.empty else _Shown(show(part))

    parameters = [
        each.replace(default=shown(each.default, _brief), annotation=shown(each.annotation, _hint))
        for each in call.parameters.values()
    ]
    call = call.replace(
        parameters=parameters, return_annotation=shown(call.return_annotation, _hint)
    )
    return f"{name}{call}"


def _hint(annotation: Any) -> str:
    if type(annotation) is str:
        return annotation
    if is_a(annotation, type) or _module_of(type(annotation)) in ("typing", "types"):
        return inspect.formatannotation(annotation)
    return _brief(annotation)


def _brief(value: Any, depth: int = 2) -> str:
    cls = type(value)
    if cls is str or cls is bytes:
        return repr(value[:_CHARS_SHOWN]) + ("…" if len(value) > _CHARS_SHOWN else "")
    if any(cls is plain for plain in _PRINTABLE) or (cls is int and value.bit_length() < 600):
        return repr(value)
    if any(
        cls is static_attributes.loaded_class("torch", name) for name in ("Size", "dtype", "device")
    ):
        return repr(value)
    if static_attributes.is_tensor(value) and cls is not InstanceOf:
        facts = (
            f"{f}={_brief(static_attributes.attribute(value, f))}"
            for f in ("shape", "dtype", "device")
        )
        return f"{_name_of(cls)}({', '.join(facts)})"
    if is_a(value, enum.Enum):
        return f"{_name_of(cls)}.{static_attributes.own_members(value).get('_name_')}"
    if depth and any(cls is container for container in _BRACKETS):
        return _brief_container(value, depth - 1)
    return (
        _name_of(value) if is_a(value, type) else f"<{_name_of(static_attributes.class_of(value))}>"
    )


def _brief_container(value: Any, depth: int) -> str:
    keyed = type(value) is dict
    first = list(itertools.islice(value.items() if keyed else value, _ITEMS_SHOWN))
    parts = [
        f"{_brief(item[0], 0)}: {_brief(item[1], depth)}" if keyed else _brief(item, depth)
        for item in first
    ]
    if len(value) > len(first):
        parts.append(f"… {len(value):,} in all")
    return ", ".join(parts).join(_BRACKETS[type(value)])


def _name_of(cls: type) -> str:
    return str(vars(type)["__name__"].__get__(cls))


def _module_of(cls: type) -> str:
    return str(vars(type)["__module__"].__get__(cls))


def _docstring(value: Any) -> str:
    if is_a(value, (types.FunctionType, types.GetSetDescriptorType, *C_FUNCTIONS)):
        texts = [value.__doc__]
    else:
        bases = static_attributes.lineage(
            value if is_a(value, type) else static_attributes.class_of(value)
        )[:-1]
        own = [value] if is_a(value, types.ModuleType) else [value, *bases]
        texts = [static_attributes.own_members(each).get("__doc__") for each in own]
    return next((inspect.cleandoc(text) for text in texts if type(text) is str and text), "")


def _source(value: Any) -> tuple[str, str]:
    """The file and the text. `inspect.getsource` would prod every lazy module that is loaded."""
    if is_a(value, types.FunctionType):
        file = value.__code__.co_filename
        return file, _block(linecache.getlines(file)[value.__code__.co_firstlineno - 1 :])
    if is_a(value, types.ModuleType):
        file = static_attributes.own_members(value).get("__file__")
        return (file, "".join(linecache.getlines(file))) if type(file) is str else ("", "")
    if not is_a(value, type):
        return "", ""
    methods = (
        m for m in static_attributes.own_members(value).values() if is_a(m, types.FunctionType)
    )
    home = static_attributes.own_members(sys.modules.get(_module_of(value))).get("__file__")
    opening = re.compile(rf"\s*class\s+{re.escape(_name_of(value))}\b")
    for file in dict.fromkeys([home or "", *(method.__code__.co_filename for method in methods)]):
        lines = linecache.getlines(file)
        if starts := [at for at, line in enumerate(lines) if opening.match(line)]:
            return file, _block(lines[starts[0] :])
    return "", ""


def _block(lines: list[str]) -> str:
    return "".join(inspect.getblock(lines)).rstrip()
