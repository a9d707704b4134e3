"""Pinning and NCCL, on as many GPUs as this machine has."""

import subprocess
import sys

import pytest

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
