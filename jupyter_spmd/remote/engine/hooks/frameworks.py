"""Help for frameworks that torchrun's and SLURM's variables are not enough for."""

from __future__ import annotations

import contextlib
import functools
import os
from types import ModuleType
from typing import Any

from .after_import import after_import

_JAX_CLUSTERS = "jax._src.clusters"


def install(on_cpu: bool) -> None:
    if on_cpu and int(os.environ["WORLD_SIZE"]) > 1:
        # Unless it is asked for the CPU, Accelerate lets each rank train alone and says nothing.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    after_import(_JAX_CLUSTERS, _adopt_jax)
    after_import("accelerate.accelerator", _adopt_accelerate)


def _adopt_accelerate(module: ModuleType) -> None:
    """`end_training()` destroys the group, and Accelerate would never make another."""
    import torch.distributed as dist

    def forgetting_a_lost_group(plain: Any) -> Any:
        @functools.wraps(plain)
        def wrapper(accelerator: Any, *arguments: Any, **options: Any) -> None:
            had_group = module.PartialState._shared_state.get("num_processes", 1) > 1
            if had_group and dist.is_available() and not dist.is_initialized():
                module.AcceleratorState._reset_state(reset_partial_state=True)
            plain(accelerator, *arguments, **options)

        return wrapper

    with contextlib.suppress(AttributeError):  # Accelerate has moved its private parts
        module.Accelerator.__init__ = forgetting_a_lost_group(module.Accelerator.__init__)


def _adopt_jax(clusters: ModuleType) -> None:
    with contextlib.suppress(AttributeError, ValueError):  # JAX has moved its private parts
        _describe_ranks_to_jax(clusters)


def _describe_ranks_to_jax(clusters: Any) -> None:
    """For local ranks, and containers that clear SLURM's variables."""

    class Ranks(clusters.ClusterEnv):  # type: ignore[misc]
        name = "jupyter_spmd"

        @classmethod
        def is_env_present(cls) -> bool:
            return {"MASTER_ADDR", "JAX_COORDINATOR_PORT"} <= os.environ.keys()

        @classmethod
        def get_coordinator_address(cls, *_: object, **__: object) -> str:
            return f"{os.environ['MASTER_ADDR']}:{os.environ['JAX_COORDINATOR_PORT']}"

        @classmethod
        def get_process_count(cls) -> int:
            return int(os.environ["WORLD_SIZE"])

        @classmethod
        def get_process_id(cls) -> int:
            return int(os.environ["RANK"])

        @classmethod
        def get_local_process_id(cls) -> int:
            return int(os.environ["LOCAL_RANK"])

    # Right after SLURM, since the later ones ask a cloud's metadata server and wait for it.
    known = clusters.ClusterEnv._cluster_types
    known.insert(known.index(clusters.SlurmCluster) + 1, known.pop(known.index(Ranks)))
