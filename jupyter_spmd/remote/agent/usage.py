"""The memory and the GPUs that a node's engines use."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Mapping

import psutil

from ...protocol.events import RankState
from ...protocol.messages import RankStatus, StatusReport
from ...protocol.usage import pool
from ..messages.node import ForkEngine
from .engine_handle import EngineHandle
from .nvml import GpuMeter, GpuUse


class UsageMeter:
    """Knows which GPU each local rank has. The agent's loop calls it."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._meter = GpuMeter()
        self._gpu_names: dict[int, str] = {}  # by local rank

    def note_gpus(self, requests: Iterable[ForkEngine]) -> None:
        for local_rank, request in enumerate(requests):
            if (gpu := request.gpu) is not None:
                visible = request.env.get("CUDA_VISIBLE_DEVICES")
                self._gpu_names[local_rank] = visible.split(",")[gpu] if visible else str(gpu)

    async def most_gpu_memory(self) -> int:
        """The latest figures will not do, as they may be from while the last script ran."""
        gpus = await asyncio.to_thread(self._meter.read_anew, set(self._gpu_names.values()))
        return max((memory or 0 for _, memory in gpus.values()), default=0)

    def report(self, engines: Mapping[int, EngineHandle], pooled: bool) -> StatusReport:
        gpus = self._meter.read(set(self._gpu_names.values()))
        ranks = []
        for local_rank, (rank, engine) in enumerate(engines.items()):
            status = RankStatus(*(who := (rank, self._node_name, RankState.IDLE)))
            with contextlib.suppress(psutil.Error):  # it has just died
                if engine.pid and (memory := psutil.Process(engine.pid).memory_info().rss):
                    gpu = gpus.get(self._gpu_names.get(local_rank, ""), GpuUse())
                    status = RankStatus(*who, engine.pid, memory, "", *gpu)
            ranks.append(status)
        report = StatusReport(tuple(ranks))
        return StatusReport((), pooled=pool([report.usage()])) if pooled else report
