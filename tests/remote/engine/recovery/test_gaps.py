"""What recovery cannot do is said at once."""

import pytest

from .backends import on_gloo, on_nccl
from .test_stuck_ranks import HEALED, works

pytestmark = pytest.mark.usefixtures("spent")


@on_gloo
def test_an_unknown_backend(bare):
    bare.run("%spmd import torch.testing._internal.distributed.fake_pg as fake")
    init = "dist.init_process_group('fake', rank=rank, world_size=4, store=fake.FakeStore())"
    assert "Warning: recovery does not know the fake backend" in bare.run(f"%spmd {init}").text


@on_gloo
def test_an_older_torch(bare):
    bare.run("%spmd torch.__version__ = type(torch.__version__)('2.6.0')")
    said = bare.run("%spmd dist.init_process_group()").text
    assert "Warning: recovery needs torch 2.9 or later in full. With 2.6.0" in said


@on_gloo
def test_a_torch_that_lacks_something(bare):
    bare.run("%spmd del torch.nn.parallel.DistributedDataParallel._remove_autograd_hooks")
    said = bare.run("%spmd dist.init_process_group()").text
    assert "has no DistributedDataParallel._remove_autograd_hooks, so DDP models are not" in said
    assert "Warning" not in bare.run("%spmd dist.new_group();").text


@on_nccl
def test_settings_that_weaken_recovery(bare):
    bare.run(
        "%spmd os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING='1', TORCH_FR_BUFFER_SIZE='0')"
    )
    said = bare.run("%spmd dist.init_process_group(**bound)").text
    assert "with TORCH_NCCL_ASYNC_ERROR_HANDLING=1, an error in NCCL can end a rank" in said
    assert "Flight Recorder is off" in said
    assert HEALED in bare.fail("%spmd assert rank != 1; total()").error
    assert works(bare)


def test_the_ranks_torch_has_all_that_is_patched(bare):
    bare.run("%spmd from jupyter_spmd.remote.engine.patches import Torch")
    located = "[(p.name, *p.locate()) for p in Torch]"
    has = "name in (owner if type(owner) is dict else dir(owner))"
    missing = bare.by_rank(f"[patch for patch, owner, name in {located} if not ({has})]")[0]
    assert set(missing) <= {"OWN_SET_TIMEOUT"}  # which older releases need no patch for
