"""Reading objects from their dictionaries, so that no property or `__getattr__` runs.

Even `isinstance` and `vars` can run an object's code, hence the plainer forms here.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import itertools
import os
import re
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....protocol.completion import Move, Step
from ...common.stacks import Frame

PROPERTIES = (property, functools.cached_property)
C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType)
_STORED = (types.MemberDescriptorType, type(vars(Frame)["file"]))  # slots, and named tuples' fields
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
_WRAPPED_MODULES = ("_orig_mod", "_fsdp_wrapped_module")  # their wrappers pass attributes on
_MAX_ITEMS = 200_000  # the user's code stands still while they are copied
_TENSOR_FACTS = ("shape", "dtype", "device", "ndim", "requires_grad")
_TENSOR_VIEWS = ("data", "grad", "T", "mT")


class Unknown(Exception):
    """Only running code could tell."""


@dataclass(frozen=True)
class InstanceOf:
    """Stands in for a value of which only the class is known."""

    cls: type


def is_a(value: object, classes: type | tuple[type, ...] | None) -> bool:
    wanted = classes if type(classes) is tuple else (classes,)
    return any(base is cls for base in lineage(type(value)) for cls in wanted)


def class_of(value: Any) -> type:
    return value.cls if type(value) is InstanceOf else type(value)


def loaded_class(module: str, name: str) -> type | None:
    """None if it has not been imported, in which case it has no instances either."""
    found: type | None = own_members(sys.modules.get(module)).get(name)
    return found


def class_members(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(lineage(cls)):
        found |= own_members(base)
    return found


def lineage(cls: type) -> tuple[type, ...]:
    bases: tuple[type, ...] = vars(type)["__mro__"].__get__(cls)
    return bases


def own_members(value: Any) -> dict[str, Any]:
    if is_a(value, type):
        return dict(vars(type)["__dict__"].__get__(value).copy())
    for base in lineage(type(value)):
        slot = own_members(base).get("__dict__")
        if is_a(slot, (types.GetSetDescriptorType, types.MemberDescriptorType)):
            return dict(dict.items(slot.__get__(value)))  # type: ignore[union-attr]
    return {}


def members(value: Any) -> dict[str, Any]:
    """Every attribute, as it is stored."""
    found = class_members(value if is_a(value, type) else class_of(value)) | _held(value)
    if type(value) is InstanceOf:  # such as a data class's fields
        found = dict.fromkeys(items(found.get("__annotations__"))) | found
    return {name: member for name, member in found.items() if type(name) is str}


def _held(value: Any) -> dict[str, Any]:
    if is_a(value, type) or type(value) is InstanceOf:
        return {}
    own = own_members(value)
    if is_a(value, loaded_class("torch.nn", "Module")):
        for registry in _MODULE_REGISTRIES:
            own |= items(own.get(registry))
        for wrapped in (own[name] for name in _WRAPPED_MODULES if name in own):
            own = _held(wrapped) | own
    elif "__getattr__" in class_members(type(value)):  # as in a configuration, or a data frame
        own = items(value) | own
    return own


def items(value: Any) -> dict[Any, Any]:
    """What a mapping holds under text and whole numbers. Other keys would need hashing."""
    pairs: list[tuple[Any, Any]] = []
    if is_a(value, dict):
        pairs = list(itertools.islice(dict.items(value), _MAX_ITEMS))
    elif is_a(value, collections.UserDict):
        return items(own_members(value).get("data"))
    elif type(value) is type(os.environ):
        pairs = list(value.items())
    elif is_a(value, loaded_class("torch.nn", "ModuleDict")):
        return items(own_members(value).get("_modules"))
    elif is_a(value, loaded_class("torch.nn", "ParameterDict")):
        return items(own_members(value).get("_parameters"))
    elif type(value) is loaded_class("pandas", "DataFrame"):
        frame: Any = value
        pairs = [(name, InstanceOf(sys.modules["pandas"].Series)) for name in frame.columns]
    return {key: item for key, item in pairs if type(key) is str or type(key) is int}


def settled(value: Any) -> Any:
    """In place of a property, what it says that it returns."""
    if is_a(value, types.GetSetDescriptorType):
        raise Unknown
    return _result(getter_of(value)) if is_a(value, PROPERTIES) else value


def follow(value: Any, step: Step) -> Any:
    value = settled(value)
    if step.move is Move.ATTRIBUTE:
        return attribute(value, str(step.key))
    return _item(value, step.key) if step.move is Move.ITEM else _result(value)


def attribute(value: Any, name: str) -> Any:
    """A property comes back as it is."""
    if name in (held := _held(value)):
        return held[name]
    if name not in (shared := class_members(value if is_a(value, type) else class_of(value))):
        raise Unknown
    member = shared[name]
    if is_a(member, staticmethod):
        return member.__func__
    if is_a(member, classmethod) and callable(member.__func__):
        return types.MethodType(member.__func__, value)
    if is_a(value, type):
        return member
    if is_a(member, (types.FunctionType, types.MethodDescriptorType)):
        return types.MethodType(member, value)
    if is_a(member, types.GetSetDescriptorType) and is_tensor(value):
        return _of_tensor(value, name, member)
    if is_a(member, _STORED) and type(value) is not InstanceOf:
        with contextlib.suppress(AttributeError):  # a slot that is not set
            return member.__get__(value)
    return member


def is_tensor(value: Any) -> bool:
    return any(base is loaded_class("torch", "Tensor") for base in lineage(class_of(value)))


def _of_tensor(tensor: Any, name: str, descriptor: Any) -> Any:
    if name in _TENSOR_VIEWS:
        return InstanceOf(class_of(tensor))
    if name in _TENSOR_FACTS and type(tensor) is not InstanceOf:
        # Or a subclass would hear of it. A nested tensor has no shape.
        with sys.modules["torch"]._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
            return descriptor.__get__(tensor)
    return descriptor


def getter_of(descriptor: Any) -> Any:
    return descriptor.fget if is_a(descriptor, property) else own_members(descriptor).get("func")


def _item(value: Any, key: str | int | None) -> Any:
    if is_tensor(value):
        return InstanceOf(class_of(value))
    if any(is_a(value, loaded_class("torch.nn", name)) for name in ("Sequential", "ModuleList")):
        value = list(items(own_members(value).get("_modules")).values())
    with contextlib.suppress(LookupError):
        if is_a(value, (list, tuple)) and not isinstance(key, str):
            return (list if is_a(value, list) else tuple).__getitem__(value, key or 0)
        return items(value)[key]
    raise Unknown


def _result(function: Any) -> Any:
    """What a call would return, going by its annotation or by the way torch documents it."""
    if is_a(function, type):
        return InstanceOf(function)
    if is_a(function, loaded_class("torch.nn", "Module")):
        function = attribute(function, "forward")
    receiver = None
    if is_a(function, types.MethodType):
        function, receiver = function.__func__, function.__self__
    hint: Any = None
    scope: Mapping[str, Any] = own_members(sys.modules.get("torch"))
    if is_a(function, types.FunctionType):
        hint, scope = function.__annotations__.get("return"), function.__globals__
    elif is_a(function, C_FUNCTIONS):
        hint = "Tensor" if re.match(r".*\) -> Tensor\b", (function.__doc__ or "").strip()) else None
    moves_a_model = function is own_members(loaded_class("torch.nn", "Module")).get("to")
    if receiver is not None and (moves_a_model or _is_self(hint)):
        return InstanceOf(receiver) if is_a(receiver, type) else receiver
    if type(hint) is str:
        head, *rest = hint.partition("[")[0].split(".")
        hint = functools.reduce(attribute, rest, scope.get(head, vars(builtins).get(head)))
    if type(hint) is types.GenericAlias:
        hint = hint.__origin__
    if not is_a(hint, type):
        raise Unknown
    return InstanceOf(hint)


def _is_self(hint: object) -> bool:
    if type(hint) is str:
        return hint == "Self"
    forms = (own_members(sys.modules.get(name)) for name in ("typing", "typing_extensions"))
    return any("Self" in form and hint is form["Self"] for form in forms)
