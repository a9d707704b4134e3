"""Replacing parts of torch, IPython and Python. Each process that does lists them as `Patch`es.

Those lists are all that a new release of one of them can break by renaming something.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable
from importlib import import_module
from types import FunctionType
from typing import Any


class Patch(enum.Enum):
    """A member's value is its target, as `module:name` or `module:Owner.name`."""

    @property
    def module(self) -> str:
        return str(self.value.partition(":")[0])

    def locate(self) -> tuple[Any, str]:
        """The target's owner, which may be None, and its name there. It imports the module."""
        *owners, name = self.value.partition(":")[2].split(".")
        return functools.reduce(_member, owners, import_module(self.module)), name

    def wrap(self, wrap: Callable[[Any], Any], on: object = None, also_in: str = "") -> None:
        """Put `wrap(original)` in the target's place, if there is an original.

        With `on`, only for that instance or table. With `also_in`, also in the modules of that
        package which have imported it by name.
        """
        owner, name = self.locate() if on is None else (on, self.value.rpartition(".")[2])
        if (original := _member(owner, name)) is None:
            return
        wrapper = wrap(original)
        if isinstance(wrapper, FunctionType):
            functools.update_wrapper(wrapper, original)
        owner.update({name: wrapper}) if isinstance(owner, dict) else setattr(owner, name, wrapper)
        for module_name, module in list(sys.modules.items()) if also_in else ():
            if module_name.startswith(also_in) and vars(module).get(name) is original:
                setattr(module, name, wrapper)

    def replace(self, replacement: object, on: object = None) -> None:
        self.wrap(lambda _: replacement, on)


def _member(owner: Any, name: str) -> Any:
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
