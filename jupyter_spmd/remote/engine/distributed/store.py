"""torch's rendezvous store, hosted outside the ranks, and the ranks' way into it."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import urlparse

from ..patches import Torch

_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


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

    def __init__(self) -> None:
        self._port = int(os.environ["MASTER_PORT"])
        self._task = self._attempt = 0

    def install(self) -> None:
        for patch in (Torch.ENV_RENDEZVOUS, Torch.TCP_RENDEZVOUS):
            patch.wrap(lambda handler: partial(self._join, handler))

    def begin_task(self, task: int) -> None:
        self._task, self._attempt = task, 0

    def _join(self, handler: Callable[..., Any], url: str, **options: Any) -> Iterator[Any]:
        from torch.distributed import PrefixStore

        self._attempt += 1
        port = urlparse(url).port or int(os.environ.get("MASTER_PORT", self._port))
        # On a port of the user's own choosing, no store listens until rank 0 hosts one.
        os.environ[_USE_AGENT_STORE] = str(port == self._port)
        store, rank, world_size = next(handler(url, **options))
        yield PrefixStore(f"spmd/{self._task}/{self._attempt}", store), rank, world_size
