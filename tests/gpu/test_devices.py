"""Which GPU a rank gets, and moving its tensors."""

import pytest

from ..harness.devices import ranks_python
from ..harness.kernel import Notebook
from ..harness.waiting import eventually


@pytest.fixture(scope="module")
def _ranks(gpus, tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("gpus"))
    count = min(gpus.count, 2)
    assert "per node" in notebook.run(f"%allocate host=local {gpus.options(procs=count)}").text
    yield notebook, count
    notebook.close()


@pytest.fixture
def fresh(_ranks):
    """A rank for each of up to two GPUs, none of which has used CUDA."""
    notebook, count = _ranks
    notebook.run("%spmd_restart\n%spmd import os, threading, torch, torch.distributed as dist")
    notebook.count = count
    return notebook


def test_ranks_are_pinned_with_no_context_until_it_is_needed(fresh):
    assert not any(fresh.by_rank("torch.cuda.is_initialized()"))
    places = fresh.by_rank("(device.index, torch.ones(1).cuda().device.index)")
    assert places == [(rank, rank) for rank in range(fresh.count)]
    assert fresh.by_rank("torch.cuda.device_count()") == [fresh.count] * fresh.count
    assert len(set(fresh.by_rank("torch.rand(1, device=device).item()"))) == fresh.count


@pytest.mark.parametrize(
    "first_use",
    [
        "(thread := threading.Thread(target=torch.cuda.init)).start(); thread.join()",
        "dist.init_process_group(); dist.barrier()",
    ],
)
def test_the_pin_holds_whatever_uses_cuda_first(fresh, first_use):
    fresh.run(f"%spmd {first_use}; current = torch.cuda.current_device()")
    assert fresh.by_rank("current") == list(range(fresh.count))
    contexts = f"[n for n in range({fresh.count}) if torch._C._cuda_hasPrimaryContext(n)]"
    assert fresh.by_rank(contexts) == [[rank] for rank in range(fresh.count)]


def test_a_cell_may_hide_the_other_gpus(fresh):
    fresh.run("%spmd own = os.environ['CUDA_VISIBLE_DEVICES'].split(',')[local_rank]")
    fresh.run("%spmd os.environ['CUDA_VISIBLE_DEVICES'] = own")
    assert fresh.by_rank("torch.ones(1).cuda().device.index") == [0] * fresh.count


def test_values_are_pushed_reduced_and_pulled(fresh):
    fresh.run("import torch; start = torch.arange(3.0)\n%spmd_push start")
    fresh.run("""
        %%spmd
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group()
        dist.all_reduce(total := start.to(device))
        sharded = distribute_tensor(total, init_device_mesh("cuda", (world_size,)), [Shard(0)])
    """)
    fresh.run("%spmd_pull total sharded rank=0")
    expected = [0, fresh.count, 2 * fresh.count]
    assert fresh.value("total.tolist(), sharded.tolist()") == (expected, expected)
    assert fresh.value("total.device.type") == "cpu"


def test_a_cuda_error_belongs_to_its_cell_with_no_group_too(fresh):
    poison = (
        "ok = torch.ones(1, device=device) == 0; torch.cuda._sleep(10**8); torch._assert_async(ok)"
    )
    error = fresh.fail(f"%spmd ranks=0 kept = 7; {poison}").error
    assert "device-side assert" in error
    assert "rank 0 cannot use CUDA again" in error
    assert fresh.run("%spmd ranks=0 kept").text == "[0] 7"


SCRIPT = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
assert str(dist.get_rank()) not in sys.argv
dist.all_reduce(total := torch.ones(1, device="cuda"))
if "print" in sys.argv:
    print(total.item())
"""


@pytest.mark.parametrize("ending", ["print", "exit"])
def test_a_script_is_released_and_runs_again(fresh, ending):
    if fresh.count < 2:
        pytest.skip("needs two GPUs")
    (fresh.home / "train.py").write_text(SCRIPT)
    error = fresh.fail(f"%spmd_run train.py 1 {ending}").error
    assert "all_reduce, which rank 1 never called" in error
    assert "[0-1] 2.0" in fresh.run("%spmd_run train.py print").text


def test_ranks_that_share_a_gpu_are_told_so(gpus, notebook):
    notebook.run(f"%allocate host=local gpus=1 procs=2 {ranks_python(gpus.variables)}")
    cell = notebook.start("%spmd import torch; torch.distributed.init_process_group()").finish()
    assert "ranks share a GPU" in cell.text + cell.error
    assert notebook.by_rank("torch.ones(1, device=device).item()") == [1, 1]


def test_with_too_few_gpus_the_ranks_rehearse_on_the_cpu(gpus, notebook):
    hidden = gpus.variables | {"CUDA_VISIBLE_DEVICES": 0}
    banner = notebook.run(f"%allocate host=local gpus=2 {ranks_python(hidden)}").text
    assert "CPU, because this machine has 1 GPU" in banner
    notebook.run("%spmd import torch; torch.distributed.init_process_group()")
    notebook.run("%spmd torch.distributed.all_reduce(total := torch.ones(1, device=device))")
    assert notebook.by_rank("device.type, total.item()") == [("cpu", 2)] * 2


def test_nvml_gives_each_rank_its_own_gpu(gpus, fresh):
    if gpus.is_simulated:
        pytest.skip("the simulated GPU has no meters")
    fresh.run("%spmd held = torch.ones(2**28 * (rank + 1), device=device)")
    used = "[(rank.gpu_memory or 0) >> 30 for rank in jupyter_spmd.current().status().ranks]"
    eventually(lambda: all(gib > rank for rank, gib in enumerate(fresh.value(used))))
