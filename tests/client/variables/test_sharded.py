"""A DTensor arrives whole, and a mistake with one leaves no rank waiting."""

import pytest

MESHES = """
    %%spmd
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    whole = torch.arange(15.0).view(5, 3)
"""


@pytest.fixture
def meshed(four):
    four.run(MESHES)
    return four


def test_each_placement(meshed):
    meshed.run("""
        %%spmd
        parts = {
            "uneven": distribute_tensor(whole, line, [Shard(0)]),
            "twice": distribute_tensor(whole, grid, [Shard(1), Shard(0)]),
            "copied": distribute_tensor(whole, grid, [Replicate(), Shard(0)]),
            "inner": distribute_tensor(whole, grid["inner"], [Shard(1)]),
            "summed": DTensor.from_local(whole / 4, line, [Partial()]),
        }
        stage = distribute_tensor(whole + rank // 2, grid["inner"], [Shard(0)])
    """)
    meshed.run("import torch\n%spmd_pull parts rank=3\n%spmd_pull stage")
    whole = meshed.value("torch.arange(15.0).view(5, 3).tolist()")
    assert meshed.value("[part.tolist() for part in parts.values()]") == [whole] * 5
    assert meshed.value("{type(part) for part in parts.values()} == {torch.Tensor}")
    assert meshed.value("[each[0, 0].item() for each in stage]") == [0, 0, 1, 1]
    assert meshed.by_rank("total()") == [10] * 4


def test_the_weights_of_a_sharded_model(meshed):
    meshed.run("""
        %%spmd
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        expected = model(whole).tolist()
        fully_shard(model, mesh=line)
        state, weight = model.state_dict(), model[0].weight
    """)
    assert "state = model.state_dict()" in meshed.refuse("%spmd_pull model rank=0")
    meshed.run("""
        import torch
        %spmd_pull state weight whole expected rank=1
        copy = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        copy.load_state_dict(state)
    """)
    assert meshed.value("copy(whole).tolist() == expected")
    assert meshed.value("type(weight).__name__, weight.requires_grad") == ("Parameter", True)


def test_a_tensor_parallel_model_is_refused_and_weights_can_go_back(meshed):
    meshed.run("""
        %%spmd
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        model = parallelize_module(torch.nn.Linear(3, 4), line, ColwiseParallel())
        state = model.state_dict()
    """)
    assert "state = model.state_dict()" in meshed.refuse("%spmd_pull model rank=0")
    meshed.run("%spmd_pull state rank=0\nstate['bias'].fill_(7)\n%spmd_push state")
    meshed.run(
        "%spmd set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))"
    )
    assert meshed.by_rank("model.bias.to_local().tolist()") == [[7]] * 4


def test_holders_that_disagree_or_are_busy(meshed, gate):
    meshed.run("""
        %%spmd
        part = distribute_tensor(whole, line, [Shard(0)])
        odd = [part] if rank < 3 else []
        if rank != 2:
            rare = part
    """)
    assert "holds other DTensors on rank 3" in meshed.refuse("%spmd_pull odd rank=0")
    refusal = meshed.refuse("%spmd_pull rare rank=0")
    assert "On rank 2: `rare` is not defined" in refusal
    assert "sharded over ranks 0-3" in refusal
    meshed.run(f"%%spmd ranks=1 wait=false\n{gate.wait}")
    assert "must all take part" in meshed.refuse("%spmd_pull part rank=0")
    gate.open()
    meshed.run("%spmd_output")
    assert meshed.by_rank("total()") == [10] * 4
