"""Serves a node's streams, each in a thread of its own, so that no disk stalls the loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ....protocol.codec import Message
from ....protocol.errors import SpmdError
from ....protocol.streams import DialPort, FetchPath, StreamMessage, StreamOpened, SyncFolder
from ....transfer.streams import Stream, StreamBroken, Streams
from ...messages.agents import Task
from . import fetch, port_forward, sync
from .backups import Backups
from .fetch import Viewpoint

_CLEAN_UP_S = 1.0


class StreamServer:
    """Owns the node's open streams and their threads. The agent's loop calls it."""

    def __init__(
        self,
        node_name: str,
        folder: Path,
        working_folder: Path,
        send: Callable[[Message, int, bytes], object],
        viewpoint: Callable[[int], Viewpoint],
    ) -> None:
        self._node_name, self._send, self._viewpoint = node_name, send, viewpoint
        self._loop = asyncio.get_running_loop()
        self._streams = Streams(self._send_soon)
        self._threads: set[threading.Thread] = set()
        self._working_folder = working_folder
        self._backups = Backups(folder, node_name)
        self._syncs = 0
        self._syncs_seen: dict[int, int] = {}  # by rank

    def receive(self, message: StreamMessage, payload: bytes) -> None:
        if not isinstance(message, StreamOpened):
            self._streams.deliver(message, payload)
            return
        stream = self._streams.open(message.node, message.stream)
        thread = threading.Thread(target=self._run, args=(message, stream), daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # it must not cost the ranks
            self._threads.discard(thread)
            stream.close(f"{self._node_name} allows no more threads. Try again.")

    def noting_syncs(self, rank: int, task: Task) -> Task:
        seen, self._syncs_seen[rank] = self._syncs_seen.get(rank, 0), self._syncs
        return task if seen == self._syncs_seen[rank] else replace(task, after_sync=True)

    def stop(self) -> None:
        """Gives the threads a moment to remove their drafts."""
        self._streams.break_all(f"The agent on {self._node_name} is stopping.")
        deadline = time.monotonic() + _CLEAN_UP_S
        for thread in self._threads.copy():
            thread.join(max(0, deadline - time.monotonic()))

    def _send_soon(self, message: StreamMessage, payload: bytes) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._send, message, 0, payload)

    def _note_sync(self) -> None:
        self._syncs += 1

    def _run(self, request: StreamOpened, stream: Stream) -> None:
        try:
            match request:
                case SyncFolder():
                    sync.store(
                        request, self._working_folder, stream, self._note_sync, self._backups
                    )
                case FetchPath():
                    fetch.offer(request.path, self._viewpoint(request.rank), stream)
                case DialPort():
                    port_forward.dial(request.port, stream)
        except StreamBroken:
            pass
        except (SpmdError, OSError) as error:
            stream.close(f"{self._node_name}: {error}", is_answer=True)
        except Exception as error:  # noqa: BLE001 - the notebook would wait for ever
            traceback.print_exception(error)
            stream.close(
                f"{self._node_name} failed with {error!r}. The job's log has the traceback."
            )
        finally:
            stream.close()
            self._threads.discard(threading.current_thread())
