"""Waiting for a rank's GPU, in ways that an interrupt or a release can end.

CUDA's own waits hear no signal, and some of torch's hold the GIL. So a thread does the waiting.
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..patches import Torch
from ..runtime.interrupts import Released
from .wrapping import around

_BEFORE_TORCHS_OWN = 1  # a priority among those that say where a storage is


class _Sync:
    def __init__(self, synchronize: Callable[[], object]) -> None:
        self.is_done = False
        self.error: RuntimeError | None = None
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # which no signal leaves locked
        threading.Thread(target=self._run, args=[synchronize], name="spmd-gpu", daemon=True).start()

    def _run(self, synchronize: Callable[[], object]) -> None:
        try:
            synchronize()
        except RuntimeError as error:
            self.error = error.with_traceback(None)
        finally:
            self.is_done = True
            self.wake.put(None)


class Gpu:
    """`wake` and the properties are for the side thread, which must make no call of CUDA's."""

    def __init__(self, own: int | None) -> None:
        self._own = own
        self._waits: dict[_Sync, threading.Thread] = {}
        self._drain: _Sync | None = None
        self._is_given_up = False
        self.is_draining = False
        # Whether what is on the GPU depends on an operation that has been aborted, or will be.
        self.depends_on_aborted_work: Callable[[], bool] = lambda: False
        self.may_be_stuck: Callable[[], bool] = lambda: False

    def install(self) -> None:
        """Saving a tensor holds the GIL until the GPU is ready, so no abort could follow."""
        torch.serialization.register_package(_BEFORE_TORCHS_OWN, self._before_copy, lambda *_: None)
        Torch.SAVE.wrap(around(self.save), also_in="torch")

    def _before_copy(self, storage: Any) -> None:
        if storage.device.type == "cuda" and self.may_be_stuck():
            self.wait_for_stream()

    def save(self, original: Any, obj: object, f: Any, *arguments: Any, **options: Any) -> Any:
        # A release must not come after an earlier checkpoint of that name has been emptied.
        if isinstance(f, str | os.PathLike) and self.may_be_stuck():
            self.wait_for_stream()
        return original(obj, f, *arguments, **options)

    def for_connecting(self) -> torch.device:
        """A script may choose its device only after it has made its group."""
        return torch.device("cuda", torch.cuda.current_device() or self._own or 0)

    def wait_for_stream(self) -> None:
        """For all that this thread's next kernel would wait for."""
        devices = _devices_in_use()
        if devices and not torch.cuda.is_current_stream_capturing():
            streams = [torch.cuda.current_stream(device) for device in devices]
            self._wait(_Sync(lambda: list(map(torch.cuda.Stream.synchronize, streams))))

    def wait_for_device(self) -> None:
        if devices := _devices_in_use():
            self._wait(_Sync(lambda: list(map(torch.cuda.synchronize, devices))))

    def drain(self, patience: float | None) -> None:
        """At a task's end. What is not done after `patience` seconds shows in `is_busy`."""
        if not (devices := _devices_in_use()) or (self._is_given_up and self._is_pending):
            return
        known, self._is_given_up = self.error, False
        self._drain = _Sync(lambda: list(map(torch.cuda.synchronize, devices)))
        self.is_draining = True
        try:
            self._wait(self._drain, patience)
        except RuntimeError:
            if not known:  # or no cell could succeed any more, not even one that saves the rest
                raise
        finally:
            self.is_draining = False

    def give_up(self) -> None:
        """Later cells do not wait for what the GPU has still not finished."""
        self._is_given_up = self._is_pending

    def _wait(self, sync: _Sync, patience: float | None = None) -> None:
        try:
            self._waits[sync] = threading.current_thread()
            while not (sync.is_done or self.depends_on_aborted_work()):
                sync.wake.get(timeout=patience)
        except queue.Empty:
            return
        finally:
            self._waits.pop(sync, None)
        if self.depends_on_aborted_work():
            raise Released
        if sync.error:
            raise sync.error

    def wake(self) -> None:
        for sync in list(self._waits):
            sync.wake.put(None)

    def is_awaited_by(self, thread: threading.Thread) -> bool:
        return thread in list(self._waits.values())

    @property
    def _is_pending(self) -> bool:
        return self._drain is not None and not self._drain.is_done

    @property
    def is_busy(self) -> bool:
        return self._is_pending and not self._is_given_up

    @property
    def is_usable(self) -> bool:
        return not (self._is_pending or self.error)

    @property
    def error(self) -> str:
        """An error that a wait for the whole device meets stays for the life of the process."""
        error = self._drain and self._drain.error
        return str(error).partition("\n")[0] if error else ""


def _devices_in_use() -> list[int]:
    if not torch.cuda.is_initialized():
        return []
    has_context = vars(torch._C)["_cuda_hasPrimaryContext"]  # only CUDA builds have it
    return list(filter(has_context, range(torch.cuda.device_count())))
