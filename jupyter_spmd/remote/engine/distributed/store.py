"""torch's rendezvous store, hosted outside the ranks, and the ranks' way into it."""

from __future__ import annotations

import contextlib
import os
import signal
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlparse

from ...paths import BUNDLE
from ..hooks.after_import import after_import
from ..patches import Python, Torch

_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_PATIENCE = timedelta(seconds=5)


def host_store(listener: int, port: int) -> None:
    from torch.distributed import TCPStore

    host = partial(TCPStore, "127.0.0.1", port, is_master=True, wait_for_workers=False)
    try:
        _store = host(master_listen_fd=listener)
    except NotImplementedError:  # libuv's server in torch 2.6 takes no listening socket
        _store = host(master_listen_fd=listener, use_libuv=False)
    while True:
        signal.pause()


class Rendezvous:
    """Lets `init_process_group` run again and again on one store.

    Keys left by an earlier group would mislead the next, so each gets a prefix. The prefix counts
    from the task, which all ranks agree on even after a cell that only some of them finished.
    """

    def __init__(self, port: int | None = None) -> None:
        self.port = port or int(os.environ["MASTER_PORT"])
        self._address = os.environ.get("MASTER_ADDR", "")
        self._task = self._attempt = 0
        self._asked: Counter[str] = Counter()

    def install(self) -> None:
        for patch in (Torch.ENV_RENDEZVOUS, Torch.TCP_RENDEZVOUS):
            patch.wrap(lambda handler: partial(self._join, handler))

    def pass_on_to_children(self) -> None:
        """multiprocessing sends a spawned process this data before anything else."""

        def prepare(plain: Any, name: str) -> Any:
            return plain(name) | {"jupyter_spmd": _Adoption(self.port, self._task)}

        Python.PREPARATION_DATA.wrap(lambda plain: partial(prepare, plain))

    def begin_task(self, task: int) -> None:
        self._task, self._attempt = task, 0
        self._asked.clear()

    def agree(self, question: str, answer: bool) -> bool:
        """The answer of the first rank that came to this question. Nobody waits for the others."""
        self._asked[question] += 1
        name = zlib.crc32(ascii(question).encode())
        key = f"spmd/agreed/{self._task}/{name}/{self._asked[question]}"
        with contextlib.suppress(ImportError, RuntimeError):  # there is no torch, or no store
            return bool(self.connect().compare_set(key, "", str(answer)) == b"True")
        return answer

    def connect(self) -> Any:
        from torch.distributed import TCPStore

        return TCPStore(self._address, self.port, timeout=_PATIENCE)

    def _join(self, handler: Callable[..., Any], url: str, **options: Any) -> Iterator[Any]:
        from torch.distributed import PrefixStore

        self._attempt += 1
        port = urlparse(url).port or int(os.environ.get("MASTER_PORT", self.port))
        # On a port of the user's own choosing, no store listens until rank 0 hosts one.
        os.environ[_USE_AGENT_STORE] = str(port == self.port)
        store, rank, world_size = next(handler(url, **options))
        yield PrefixStore(f"spmd/{self._task}/{self._attempt}", store), rank, world_size


class _Adoption(NamedTuple):
    port: int
    task: int

    def __reduce__(self) -> tuple[Any, ...]:
        """The process that loads this cannot import our code yet."""
        call = f"from {__name__} import adopt_in_child; adopt_in_child{tuple(self)}"
        return exec, (f"import sys; sys.path.insert(0, {BUNDLE!r}); {call}", {})


def adopt_in_child(port: int, task: int) -> None:
    """For a process that `mp.spawn` has started, whose script may choose a port of its own."""
    rendezvous = Rendezvous(port)
    rendezvous.begin_task(task)
    after_import("torch.distributed.rendezvous", lambda _: rendezvous.install())
