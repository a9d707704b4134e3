"""The fork server of scripts' engines. It is apart from the notebook's, so that it can import more,
and so that it can be replaced, and all of its descendants ended, at no cost to the variables.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable

from ..engine.scripts import main as engine
from ..messages.node import Warm
from .server import ForkServer

# Any optimizer imports the first, which takes longer than torch itself.
_LIKELY_IMPORTS = ("torch._dynamo", "numpy.random")
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class ScriptForkServer(ForkServer):
    engine_role = "script-engine"
    engine_main: Callable[..., None] = staticmethod(engine.main)

    def warm_up(self) -> Warm:
        if (warm := super().warm_up()).torch_version and not self.starts_afresh:
            _import_more()
        return warm


def _import_more() -> None:
    before = dict(os.environ)
    os.environ[_ASK_NVML] = "1"  # or is_available() starts the driver, which no fork survives
    for name in _LIKELY_IMPORTS:
        with contextlib.suppress(Exception):  # a script that needs it gets the error itself
            importlib.import_module(name)
    os.environ.clear()
    os.environ.update(before)


main = ScriptForkServer.main
