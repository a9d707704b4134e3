"""Running pip and its like once for each environment, however many ranks share it."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import site
import sys
from collections import Counter
from collections.abc import Callable

from IPython.core.error import UsageError

from ..runtime.import_caches import invalidate_import_caches

_INSTALLER = re.compile(
    r"\b(pip[0-9.]*|conda|mamba|micromamba|uv)\s+(-\S+\s+)*"
    r"(install|uninstall|update|upgrade|remove|add|sync)\b"
)
_LOG = ".jupyter_spmd-installs"


class Installs:
    """Counts the installs of the current task, which name them alike on all ranks. Main thread."""

    def __init__(self) -> None:
        self._job = f"{os.environ['TORCHELASTIC_RUN_ID']}/{os.environ['MASTER_PORT']}"
        self._task, self._counts = 0, Counter[str]()

    def begin_task(self, task: int) -> None:
        self._task = task
        self._counts.clear()

    def run(self, command: str, start: Callable[[], int]) -> int:
        """The first rank to come runs an install, and the others wait for its exit status."""
        if not _INSTALLER.search(command):
            return start()
        self._counts[command] += 1
        name = f"{self._job}/{self._task}/{self._counts[command]}/{command}"
        status = _once(hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24], start)
        invalidate_import_caches()
        if status:
            raise UsageError(f"The install failed with status {status}.")
        return status


def _once(key: str, start: Callable[[], int]) -> int:
    """The log lies in the environment, so it is shared by just the ranks that share that."""
    folder = sys.prefix if os.access(sys.prefix, os.W_OK) else site.getuserbase()
    try:
        os.makedirs(folder, exist_ok=True)
        log = open(os.path.join(folder, _LOG), "a+")  # noqa: SIM115
        fcntl.lockf(log, fcntl.LOCK_EX)
    except OSError as error:
        raise UsageError(
            f"Nothing was installed: {folder} cannot be locked ({error.strerror}), and ranks that "
            "install at once would damage it. Install from a terminal on the cluster."
        ) from None
    with log:
        log.seek(0)
        if done := re.search(rf"^{key} (-?[0-9]+)$", log.read(), re.MULTILINE):
            return int(done[1])
        status = 1
        try:
            status = start()
        finally:  # after an interrupt too, or the next rank would begin again
            log.write(f"{key} {status}\n")
        return status
