"""Making imports see the files that have appeared since Python listed their folders."""

from __future__ import annotations

import importlib
import sys

from ...paths import BUNDLE


def invalidate_import_caches() -> None:
    # The bundle never changes, yet Python would read its index again for each of our packages.
    for path in list(sys.path_importer_cache):
        if str(path).startswith(BUNDLE):
            sys.path_importer_cache.pop(path, None)
    importlib.invalidate_caches()
