"""DeepSpeed turns to MPI if any of the launcher's variables is missing, even for one rank."""

import pytest

from .conftest import needs


@pytest.mark.parametrize("size", [2, 1])
def test_it_starts_without_mpi_and_trains(two, size):
    needs("deepspeed")
    two.run(f"%spmd_restart nodes={size}")
    two.run("""
        %%spmd
        import deepspeed, torch

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes a minute to build
        deepspeed.init_distributed("gloo")
        torch.nn.init.zeros_((model := torch.nn.Linear(1, 1, bias=False)).weight)
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1),
            config={"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0},
        )
        engine.backward(engine(torch.tensor([rank + 1.0])).sum())
        engine.step()
    """)
    mean_gradient = (size + 1) / 2
    assert two.by_rank("engine.world_size, model.weight.item()") == [(size, -mean_gradient)] * size
