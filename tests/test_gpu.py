"""Pinning and NCCL, on as many GPUs as this machine has."""

import subprocess
import sys

import pytest

from .harness.waiting import eventually

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus():
    count = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", count])) or pytest.skip("needs CUDA")


def test_ranks_are_pinned_with_no_context_until_it_is_needed(gpus, notebook):
    notebook.run("import torch; torch.ones(1, device='cuda')")  # the notebook's own use of CUDA
    assert "per node" in notebook.run(f"%allocate gpus={gpus} host=local\n%spmd import torch").text
    assert notebook.by_rank("torch.cuda.is_initialized()") == [False] * gpus
    places = notebook.by_rank("(device.index, torch.ones(1).cuda().device.index)")
    assert places == [(rank, rank) for rank in range(gpus)]
    assert notebook.by_rank("torch.cuda.device_count()") == [gpus] * gpus
    assert len(set(notebook.by_rank("torch.rand(1, device=device, dtype=float).item()"))) == gpus


def test_nccl_reduces_and_the_result_arrives_on_the_cpu(gpus, notebook):
    notebook.run(f"%allocate gpus={gpus} host=local")
    notebook.run("""
        %%spmd
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", device_id=device)
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
    """)
    notebook.run("%spmd_pull total rank=0")
    assert notebook.value("total.item(), total.device.type") == (gpus, "cpu")


def test_with_too_few_gpus_the_ranks_rehearse_on_the_cpu(gpus, notebook):
    assert "CPU, because this machine has" in notebook.run(f"%allocate gpus={gpus + 1}").text
    assert notebook.by_rank("device.type") == ["cpu"] * (gpus + 1)


NCCL_MODEL = """
    %%spmd
    import torch, torch.distributed as dist
    dist.init_process_group("nccl", device_id=device if eager else None)
    subgroup = dist.new_group(list(range(world_size)))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    def step():
        model.zero_grad()
        model(torch.ones(1, 4, device=device)).sum().backward()
        dist.all_reduce(model.module.bias.grad, group=subgroup)
        return model.module.bias.grad.item()
    step()
"""


@pytest.mark.parametrize("eager", [False, True])
def test_nccl_groups_are_aborted_and_made_again(gpus, notebook, eager):
    """One GPU is enough: the error is one that NCCL's failures raise."""
    notebook.run(f"%allocate gpus={gpus} host=local\n%spmd eager = {eager}")
    notebook.run(NCCL_MODEL)
    error = notebook.fail("%spmd raise dist.DistBackendError('injected')").error
    assert "The process groups were healed" in error
    assert notebook.by_rank("step()") == [gpus] * gpus


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        "assert rank != 1; step()",
        "if rank != 1: dist.all_reduce(torch.ones(1, device=device));",
        "if rank == 0: dist.recv(torch.ones(1, device=device), 1); torch.cuda.synchronize()",
    ],
)
def test_ranks_that_wait_in_nccl_are_released(gpus, notebook, eager, code):
    if gpus < 2 or (not eager and "recv" in code):
        pytest.skip("needs two GPUs, and for recv a group that has connected")
    notebook.run(f"%allocate gpus={gpus} host=local\n%spmd eager = {eager}")
    notebook.run(NCCL_MODEL)
    assert "rank 1 never called" in notebook.fail(f"%spmd {code}").error
    assert notebook.by_rank("step()") == [gpus] * gpus


def test_nvml_gives_each_rank_its_own_gpu(gpus, notebook):
    notebook.run(f"%allocate gpus={gpus} host=local")
    notebook.run("%spmd import torch; held = torch.ones(2**28 * (rank + 1), device=device)")
    used = "[(rank.gpu_memory or 0) >> 30 for rank in jupyter_spmd.current().status().ranks]"
    eventually(lambda: all(gib > rank for rank, gib in enumerate(notebook.value(used))))
