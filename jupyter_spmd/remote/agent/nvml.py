"""How busy a node's GPUs are, from the driver's own library. It makes no CUDA context."""

from __future__ import annotations

import ctypes
import threading
from functools import cached_property
from typing import NamedTuple

_LIBRARY = "libnvidia-ml.so.1"
_PATIENCE_S = 0.05  # a driver that is starting or in trouble can take many seconds
_LONG_PATIENCE_S = 1.0


class GpuUse(NamedTuple):
    percent: int | None = None  # MIG slices report none
    memory: int | None = None


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


class GpuMeter:
    """Asks in a thread of its own, so that a slow driver never holds up the agent."""

    def __init__(self) -> None:
        self._latest: dict[str, GpuUse] = {}
        self._asking: threading.Thread | None = None

    def read(self, gpus: set[str]) -> dict[str, GpuUse]:
        """The latest figures of these GPUs, named as in CUDA_VISIBLE_DEVICES."""
        if gpus and not (self._asking and self._asking.is_alive()):
            asking = threading.Thread(target=self._measure, args=(gpus,), daemon=True)
            asking.start()
            self._asking = asking
            asking.join(_PATIENCE_S)
        return self._latest

    def read_anew(self, gpus: set[str]) -> dict[str, GpuUse]:
        """Figures from after this call, or none. It blocks for a while."""
        self._wait()
        self._latest = {}
        self.read(gpus)
        self._wait()
        return self._latest

    def _wait(self) -> None:
        if asking := self._asking:
            asking.join(_LONG_PATIENCE_S)

    @cached_property
    def _nvml(self) -> ctypes.CDLL | None:
        try:
            nvml = ctypes.CDLL(_LIBRARY)
        except OSError:
            return None
        return nvml if nvml.nvmlInit_v2() == 0 else None

    def _measure(self, gpus: set[str]) -> None:
        if nvml := self._nvml:
            self._latest = {gpu: _use_of(nvml, gpu) for gpu in gpus}


def _use_of(nvml: ctypes.CDLL, gpu: str) -> GpuUse:
    """Each call returns 0 for success."""
    device, rates, memory = ctypes.c_void_p(), _Utilization(), _Memory()
    if gpu.strip().isdecimal():
        missing = nvml.nvmlDeviceGetHandleByIndex_v2(int(gpu), ctypes.byref(device))
    else:
        missing = nvml.nvmlDeviceGetHandleByUUID(gpu.strip().encode(), ctypes.byref(device))
    if missing:
        return GpuUse()
    return GpuUse(
        None if nvml.nvmlDeviceGetUtilizationRates(device, ctypes.byref(rates)) else rates.gpu,
        None if nvml.nvmlDeviceGetMemoryInfo(device, ctypes.byref(memory)) else memory.used,
    )
