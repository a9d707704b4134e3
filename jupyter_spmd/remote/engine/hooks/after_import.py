"""Acting on a library when the user imports it, and no sooner."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


@dataclass(eq=False)
class _Watcher:
    name: str
    action: Callable[[ModuleType], object]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (each.find_spec(name, path, target) for each in finders)
        if not (spec := next(filter(None, others), None)):
            return None
        loader: Any = spec.loader
        plain = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            plain(module)
            vars(loader).pop("exec_module", None)
            sys.meta_path.remove(self)
            self.action(module)

        loader.exec_module = exec_module
        return spec
