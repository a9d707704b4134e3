"""`jax.distributed.initialize()` with no arguments, and code that reads SLURM's variables."""

import psutil
import pytest

from ..harness.waiting import is_alive
from .conftest import OFFLINE_OPTIONS, needs

TOTAL = """
    %%spmd
    from jax.experimental.multihost_utils import process_allgather

    def everyone():
        return process_allgather(jax.numpy.array(10 * rank)).tolist()
"""
SCRIPT = """
import sys
from os import environ

import jax
from jax.experimental.multihost_utils import process_allgather

if sys.argv[1] == "bare":
    jax.distributed.initialize()
else:
    address = environ["SLURM_LAUNCH_NODE_IPADDR"] + ":12345"
    jax.distributed.initialize(address, int(environ["SLURM_NTASKS"]), int(environ["SLURM_PROCID"]))
nodes = process_allgather(jax.numpy.array(int(environ["SLURM_NODEID"])))
print("met", list(map(str, nodes)), "with GPUs", jax.config.read("jax_cuda_visible_devices"))
"""
PLACE = "jax.process_index(), jax.process_count(), everyone()"


@pytest.fixture(autouse=True)
def _jax():
    needs("jax")


def start_jax(notebook):
    notebook.run("%%spmd\nimport os, jax\njax.distributed.initialize()")
    notebook.run(TOTAL)


def test_local_ranks_find_each_other_and_a_restart_frees_one_that_waits(two):
    start_jax(two)
    assert two.by_rank(PLACE) == [(rank, 2, [0, 10]) for rank in range(2)]
    assert "RuntimeError" in two.fail("%spmd jax.distributed.initialize()").error
    assert two.by_rank("everyone()") == [[0, 10]] * 2

    old = list(map(psutil.Process, two.by_rank("os.getpid()")))
    cell = two.start("%%spmd\nassert rank == 0\neveryone()")
    cell.until(lambda cell: "[1] failed" in cell.states)
    two.give_back()
    assert "The cell failed on rank 1: AssertionError" in cell.error
    two.run("%spmd_restart")  # JAX has taken SIGTERM for itself
    assert not any(map(is_alive, old))
    start_jax(two)
    assert two.by_rank("everyone()") == [[0, 10]] * 2


def test_on_two_nodes_of_slurm(tidy, notebook, cluster):
    options = f"{cluster.options} {OFFLINE_OPTIONS} {cluster.without_torch}"
    cluster.shell("mkdir -p jax-project")
    notebook.run(f"%allocate {options} cwd=~/jax-project nodes=2 gpus=4 procs=2")
    start_jax(notebook)
    assert notebook.by_rank(PLACE) == [(rank, 4, [0, 10, 20, 30]) for rank in range(4)]
    # By the node's name, so it was JAX's own reading of SLURM's variables.
    found = notebook.by_rank("jax._src.distributed.global_state.coordinator_address")
    assert found == notebook.by_rank("'node1:' + os.environ['JAX_COORDINATOR_PORT']")
    assert notebook.by_rank("jax.config.read('jax_cuda_visible_devices')") == ["0,1", "2,3"] * 2

    # A script's ranks meet on a port of their own, while the notebook's keep theirs.
    (notebook.home / "meet.py").write_text(SCRIPT)
    for how in ("bare", "by-hand"):
        shown = notebook.run(f"%spmd_run procs=1 meet.py {how}").text
        assert "[0-1] met ['0', '1'] with GPUs 0,1,2,3" in shown
    assert notebook.by_rank("everyone()") == [[0, 10, 20, 30]] * 4
