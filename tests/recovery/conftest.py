import pytest

from ..harness.kernel import Notebook

PRELUDE = """
    %%spmd
    import os, time, torch, torch.distributed as dist
    if dist.is_initialized():
        dist.destroy_process_group()
    def total(group=None):
        value = torch.tensor([rank + 1.0])
        dist.all_reduce(value, group=group)
        return value.item()
"""


@pytest.fixture(scope="package")
def _four_ranks(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("recovery"))
    notebook.run("%allocate nodes=2 procs=2 host=local")
    yield notebook
    notebook.close()


@pytest.fixture
def bare(_four_ranks):
    """Four shared ranks on two nodes, with no variables from earlier tests and no group."""
    notebook = _four_ranks
    notebook.give_back()
    if notebook.start("%spmd %reset -f").finish().error_name:  # an earlier test killed some
        notebook.run("%spmd_restart")
    notebook.run(PRELUDE)
    return notebook


@pytest.fixture
def four(bare):
    bare.run("%spmd dist.init_process_group('gloo'); world = id(dist.group.WORLD)")
    return bare
