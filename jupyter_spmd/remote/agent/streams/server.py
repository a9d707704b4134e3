"""The agent's part. Each errand runs in a thread of its own, so that no disk stalls the loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from ....protocol.codec import Message
from ....protocol.errors import SpmdError
from ....protocol.messages import Task
from ....protocol.streams import DialPort, Errand, FetchPath, PipeOpened, SyncFolder
from ....transfer.streams import Pipe, PipeBroken, Pipes
from ...messages.node import TaskAfterSync
from . import fetch, port_forward, sync
from .backups import Originals
from .fetch import Viewpoint

_CLEAN_UP_S = 1.0


class Errands:
    def __init__(
        self,
        node_name: str,
        folder: Path,
        workplace: Path,
        send: Callable[[Message, int, bytes], object],
        viewpoint: Callable[[int], Viewpoint],
    ) -> None:
        self._node_name, self._send, self._viewpoint = node_name, send, viewpoint
        self._loop = asyncio.get_running_loop()
        self._pipes = Pipes(self._send_soon)
        self._threads: set[threading.Thread] = set()
        self._workplace = workplace
        self._originals = Originals(folder, node_name)
        self._syncs = 0
        self._syncs_seen: dict[int, int] = {}  # by rank

    def receive(self, message: Errand, payload: bytes) -> None:
        if not isinstance(message, PipeOpened):
            self._pipes.deliver(message, payload)
            return
        pipe = self._pipes.open(message.node, message.pipe)
        thread = threading.Thread(target=self._run, args=(message, pipe), daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # it must not cost the ranks
            self._threads.discard(thread)
            pipe.close(f"{self._node_name} allows no more threads. Try again.")

    def noting_syncs(self, rank: int, task: Task) -> Task:
        seen, self._syncs_seen[rank] = self._syncs_seen.get(rank, 0), self._syncs
        return task if seen == self._syncs_seen[rank] else TaskAfterSync(task.task, task.run)

    def stop(self) -> None:
        """Gives the threads a moment to remove their drafts."""
        self._pipes.break_all(f"The agent on {self._node_name} is stopping.")
        deadline = time.monotonic() + _CLEAN_UP_S
        for thread in self._threads.copy():
            thread.join(max(0, deadline - time.monotonic()))

    def _send_soon(self, message: Errand, payload: bytes) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._send, message, 0, payload)

    def _note_sync(self) -> None:
        self._syncs += 1

    def _run(self, request: PipeOpened, pipe: Pipe) -> None:
        try:
            match request:
                case SyncFolder():
                    sync.store(request, self._workplace, pipe, self._note_sync, self._originals)
                case FetchPath():
                    fetch.offer(request.path, self._viewpoint(request.rank), pipe)
                case DialPort():
                    port_forward.dial(request.port, pipe)
        except PipeBroken:
            pass
        except (SpmdError, OSError) as error:
            pipe.close(f"{self._node_name}: {error}", is_answer=True)
        except Exception as error:  # noqa: BLE001 - the notebook would wait for ever
            traceback.print_exception(error)
            pipe.close(f"{self._node_name} failed with {error!r}. The job's log has the traceback.")
        finally:
            pipe.close()
            self._threads.discard(threading.current_thread())
