"""NCCL waits on the host as it connects, and an abort waits for other communicators."""

import re

import pytest

from .backends import on_each_connection
from .test_stuck_ranks import HEALED, works

pytestmark = on_each_connection


@pytest.mark.parametrize(
    "first_use",
    [
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=device))",
        "total(unused)",
        "dist.all_to_all_single(ones(4), ones(4))",
        "rank == 0 and dist.recv(ones(), 1)",
        "dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), (rank + 1) % 4), "
        "dist.P2POp(dist.irecv, ones(), (rank - 1) % 4)])",
        "dist.new_group([0, 1])",
        "torch.distributed.device_mesh.init_device_mesh('cuda', (2, 2))",
    ],
    ids=["ddp", "subgroup", "all_to_all", "recv", "batch", "new_group", "mesh"],
)
def test_a_fault_before_a_first_use(four, first_use):
    four.run("%spmd import torch.distributed.device_mesh; unused = dist.new_group()")
    error = four.fail(f"%spmd assert rank != 1; {first_use}").error
    assert re.search(f"rank 1 never called.*\n(.*\n)*{HEALED}", error), error
    four.run(f"%%spmd\n{first_use}\nif rank == 1 and {'recv(o' in first_use}: dist.send(ones(), 0)")
    assert works(four)


@pytest.mark.parametrize("stuck", ["rank == 0 and dist.recv(ones(), 1)", "dist.all_reduce(ones())"])
def test_idle_communicators_do_not_hold_up_the_abort(four, stuck):
    four.run("""
        %%spmd
        total(dist.new_group())
        for peer in (1, 2, 3):
            if rank == 0: dist.recv(ones(), peer)
            if rank == peer: dist.send(ones(), 0)
    """)
    assert HEALED in four.fail(f"%spmd assert rank != 1; {stuck}").error
    assert works(four)


def test_a_mesh_can_be_made_after_a_healing_and_keeps_its_timeout(four):
    four.fail("%spmd assert rank != 1; total()")
    four.run("%spmd mesh = torch.distributed.device_mesh.init_device_mesh('cuda', (2, 2))")
    assert four.by_rank("total(mesh.get_group(1))") == [3, 3, 7, 7]
    # torch's own would go off while a debugger holds a rank.
    days = "mesh.get_group(1)._get_backend(device).options._timeout.days"
    assert min(four.by_rank(days)) > 20


def test_gloo_and_nccl_side_by_side(bare):
    bare.run("%spmd dist.init_process_group('cpu:gloo,cuda:nccl', **bound)")
    both = "dist.all_reduce(ones()); dist.all_reduce(torch.ones(1))"
    assert HEALED in bare.fail(f"%spmd assert rank != 1; {both}").error
    assert works(bare)
    assert bare.by_rank("dist.all_reduce(one := torch.ones(1)) or one.item()") == [4] * 4


def test_a_mistake_inside_a_batch_does_not_leave_it_open(four):
    ring = "dist.P2POp(dist.isend, ones(), (rank + 1) % 4), "
    ring += "dist.P2POp(dist.irecv, {}, (rank - 1) % 4)"
    four.fail(f"%spmd dist.batch_isend_irecv([{ring.format('torch.ones(1)')}])")
    assert works(four)
    four.run(f"%spmd [work.wait() for work in dist.batch_isend_irecv([{ring.format('ones()')}])]")
