"""The shared four ranks, here on gloo, on NCCL, and on NCCL with `device_id=`."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from ....conftest import need_gpus
from ....harness.devices import ranks_python
from ....harness.kernel import Notebook
from ....harness.prelude import PRELUDE
from .backends import BOUND, GLOO, NCCL

WORKLOADS = "%%spmd\n" + Path(__file__).with_name("workloads.py").read_text()


@dataclass(frozen=True)
class Backend:
    name: str
    is_bound: bool

    @property
    def is_nccl(self):
        return self.name == "nccl"

    def options(self, nodes, procs):
        """For %allocate."""
        if self.is_nccl:
            return f"host=local {need_gpus().options(nodes, procs)}"
        return f"host=local nodes={nodes} procs={procs} {ranks_python()}"

    def prepare(self, notebook):
        """Defines `total`, `ones`, and `bound`, which has the options for init_process_group."""
        notebook.run(PRELUDE)
        notebook.run(f"%spmd bound = {'dict(device_id=device)' if self.is_bound else '{}'}")


@pytest.fixture(params=[GLOO, NCCL, BOUND])
def backend(request):
    name, _, binding = request.param.partition("-")
    return Backend(name, bool(binding))


@pytest.fixture(scope="session")
def _notebooks():
    notebooks = {}
    yield notebooks
    for notebook in notebooks.values():
        notebook.close()


@pytest.fixture
def _four_ranks(backend, _notebooks, tmp_path_factory):
    options = backend.options(nodes=2, procs=2)
    if backend.name not in _notebooks:
        _notebooks[backend.name] = Notebook(tmp_path_factory.mktemp(backend.name))
        _notebooks[backend.name].run(f"%allocate {options}")
    return _notebooks[backend.name]


@pytest.fixture
def bare(bare, backend):
    backend.prepare(bare)
    return bare


@pytest.fixture
def four(bare):
    bare.run("%spmd dist.init_process_group(**bound); world = id(dist.group.WORLD)")
    return bare


@pytest.fixture
def trainer(four):
    four.run(WORKLOADS)
    return four


@pytest.fixture
def spent(bare):
    """For a test that leaves the ranks unfit for the next, though they live."""
    yield
    bare.give_back()
    bare.run("%spmd_restart")


@pytest.fixture
def simulated(four):
    """For faults that only the simulation can be told to have."""
    if not need_gpus().is_simulated:
        pytest.skip("needs the simulated GPU")
    four.run("%spmd import ctypes; simulation = ctypes.CDLL('libcuda.so.1')")
    return four
