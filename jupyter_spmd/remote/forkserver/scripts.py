"""The fork server of scripts' engines. It is apart from the notebook's, so that it can import more,
and so that it can be replaced, and all of its descendants ended, at no cost to the variables.
"""

from __future__ import annotations

from collections.abc import Callable

from ..engine.scripts import main as engine
from ..messages.node import Warm
from .server import ForkServer


class ScriptForkServer(ForkServer):
    engine_role = "script-engine"
    engine_main: Callable[..., None] = staticmethod(engine.main)

    def warm_up(self) -> Warm:
        if (warm := super().warm_up()).torch_version:
            self.import_more()
        return warm


main = ScriptForkServer.main
