"""Which torch the ranks of a test use, and on which GPUs: real ones, or else simulated ones."""

import functools
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field

from ..simgpu.environments import Environment

_RELEASE = os.environ.get("SPMD_TEST_TORCH")
ENVIRONMENT = Environment(_RELEASE) if _RELEASE else None
PYTHON = str(ENVIRONMENT.python) if ENVIRONMENT else sys.executable

# NCCL refuses two ranks on one GPU of one host. So each rank names its own host, and uses sockets.
_SHARING = {
    "NCCL_HOSTID": "spmd-$RANK",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


@dataclass(frozen=True)
class Gpus:
    count: int
    is_simulated: bool
    variables: dict = field(default_factory=dict)

    def are_shared_by(self, ranks):
        return self.count < ranks

    def options(self, nodes=1, procs=1):
        """For %allocate, so that each of these ranks can use NCCL."""
        shape, variables = f"nodes={nodes} gpus={procs}", self.variables
        if self.are_shared_by(nodes * procs):
            shape, variables = f"gpus=1 procs={nodes * procs}", variables | _SHARING
        return f"{shape} {ranks_python(variables)}"


def ranks_python(variables=()):
    settings = (f'env.{name}="{value}"' for name, value in dict(variables).items())
    return " ".join([f"python={shlex.quote(PYTHON)}", *settings])


@functools.cache
def find_gpus():
    """None if the ranks' torch sees no GPU, and has no simulation built for it."""
    most = int(os.environ.get("SPMD_TEST_GPUS", 8))
    question = "import torch; print(torch.cuda.is_available() and torch.cuda.device_count() or 0)"
    if real := int(subprocess.check_output([PYTHON, "-c", question])):
        return Gpus(min(real, most), False)
    return ENVIRONMENT and Gpus(most, True, ENVIRONMENT.variables | {"SIMGPU_COUNT": most})
