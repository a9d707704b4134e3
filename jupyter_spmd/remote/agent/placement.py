"""Which GPU and CPUs each rank gets."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...output.wording import count
from ...protocol.records import Record
from ..messages.node import Warm


@dataclass(frozen=True)
class GpuPlan:
    description: str  # for the banner
    gpus: int = 0
    visible: str | None = None  # a new CUDA_VISIBLE_DEVICES

    def gpu_of(self, local_rank: int) -> int | None:
        return local_rank % self.gpus if self.gpus else None


def plan_gpus(record: Record, node: int, found: Warm, inherited: str | None) -> GpuPlan:
    """`inherited` is the CUDA_VISIBLE_DEVICES under which the fork server found its GPUs."""
    if not found.gpus:
        if found.torch_version is None:
            return GpuPlan("CPU, because this Python has no torch")
        if not found.cuda_built:
            return GpuPlan("CPU, because this build of torch has no CUDA")
        return GpuPlan("CPU, because torch finds no usable GPU" if record.gpus else "CPU")
    if record.has_slurm:
        return _on_gpus(record, found.gpus, None)
    # GPUs are hidden from CPU ranks, or init_process_group() would choose NCCL.
    if not record.gpus:
        return GpuPlan("CPU; pass gpus= to use this machine's GPUs", visible="")
    node, wanted = (node, record.nodes * record.gpus) if record.local else (0, record.gpus)
    if found.gpus < wanted:
        have = f"this machine has {count(found.gpus, 'GPU')}, not {wanted}"
        return GpuPlan(f"CPU, because {have}", visible="")
    names = inherited.split(",") if inherited else list(map(str, range(found.gpus)))
    share = names[node * record.gpus : (node + 1) * record.gpus]
    return _on_gpus(record, record.gpus, ",".join(share))


def _on_gpus(record: Record, gpus: int, visible: str | None) -> GpuPlan:
    shared = f", shared by {record.procs} ranks" if record.procs > gpus else ""
    return GpuPlan(f"{count(gpus, 'GPU')} per node{shared}", gpus, visible)


def cpu_share(cpus: Sequence[int], index: int, sharers: int) -> tuple[int, ...]:
    """An equal slice. With fewer CPUs than ranks, all of them, so that the kernel can balance."""
    each = len(cpus) // sharers
    return tuple(cpus[index * each : (index + 1) * each] if each else cpus)


def usable_cpus() -> list[int]:
    """With the threads of one core next to each other. Empty where nothing can be pinned."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    return sorted(os.sched_getaffinity(0), key=lambda cpu: (_first_sibling(cpu), cpu))


def spans_numa_nodes(cpus: Sequence[int], root: Path = Path("/sys/devices/system/cpu")) -> bool:
    """Then slice N need not lie beside GPU N, and no pinning is better than the wrong one."""
    return len({link.name for cpu in cpus for link in root.glob(f"cpu{cpu}/node[0-9]*")}) > 1


def _first_sibling(cpu: int) -> int:
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return int(path.read_text().replace("-", ",").split(",")[0]) if path.exists() else cpu
