"""Warning of variables that a cell sets after torch has read them."""

from __future__ import annotations

import os

from ...common.environment import READ_ON_IMPORT
from ..runtime import stdio

_NAMES = [name.encode() for name in READ_ON_IMPORT]
_VALUES: dict[bytes, bytes] = vars(os.environ)["_data"]  # os.environ raises for each missing one


class LateSettings:
    def __init__(self) -> None:
        self._known = list(map(_VALUES.get, _NAMES))

    def warn(self) -> None:
        known, self._known = self._known, list(map(_VALUES.get, _NAMES))
        if known == self._known:
            return
        for name, before, now in zip(READ_ON_IMPORT, known, self._known, strict=True):
            if before != now:
                stdio.warn(
                    f"this rank read {name} as it started, so changing it now affects "
                    f"only new processes. Pass env.{name}=... to %allocate."
                )
