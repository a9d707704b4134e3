"""torch's own checkpoints, compiler and profiler."""

import json
import shutil

import pytest

from ..conftest import unavailable

MODEL = """
    %%spmd
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel

    class Net(nn.Module):
        def __init__(self, seed=0):
            super().__init__()
            torch.manual_seed(seed)
            self.inner, self.outer = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.outer(self.inner(x).sin() + x).square().mean()

    def train(model, optimizer, steps):
        losses = []
        for step in steps:
            rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + rank))
            optimizer.zero_grad()
            (loss := model(rows)).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.05)

    dist.init_process_group()
"""


@pytest.mark.parametrize("save", ["save({})", "async_save({}).result()"])
def test_a_sharded_checkpoint_resumes_the_same_run(two, tmp_path, save):
    two.run(MODEL)
    two.run(f"""
        %%spmd
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard

        def state_of(model, optimizer):
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

        model = fully_shard(Net())
        train(model, optimizer := adam(model), range(2))
        dcp.{save.format(f"state_of(model, optimizer), checkpoint_id='{tmp_path}'")}
        unbroken = train(model, optimizer, range(2, 5))

        model = fully_shard(Net(seed=1))
        dcp.load(state := state_of(model, optimizer := adam(model)), checkpoint_id="{tmp_path}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    """)
    assert two.by_rank("model.inner.weight.to_local().shape[0]") == [4, 4]
    assert len(list(tmp_path.glob("*.distcp"))) == 2
    assert two.by_rank("train(model, optimizer, range(2, 5))") == two.by_rank("unbroken")


def test_a_cells_model_is_compiled_once_and_trains_as_it_does_eagerly(two):
    if not shutil.which("g++"):
        unavailable("torch.compile needs g++")
    two.run(MODEL)
    two.run("""
        %%spmd
        from torch._dynamo.utils import counters
        from torch._inductor import config, metrics

        config.fx_graph_cache = False  # or a second run would generate no kernels
        eager = DistributedDataParallel(Net())
        expected = train(eager, adam(eager), range(4))
        compiled = torch.compile(DistributedDataParallel(Net()))
        losses = train(compiled, optimizer := adam(compiled), range(2))
    """)
    two.run("%spmd losses += train(compiled, optimizer, range(2, 4))")
    assert two.by_rank("counters['stats']['unique_graphs']") == [1, 1]
    assert all(two.by_rank("metrics.generated_kernel_count"))
    for losses, expected in two.by_rank("losses, expected"):
        assert losses == pytest.approx(expected, rel=1e-4)


def test_each_ranks_trace_has_its_collectives_and_can_be_fetched(two, tmp_path):
    two.run(MODEL)
    two.run("""
        %%spmd
        model = DistributedDataParallel(Net())
        with torch.profiler.profile(with_stack=True) as profile:
            train(model, adam(model), range(3))
        profile.export_chrome_trace(f"trace-{rank}.json")
    """)
    two.run(f"%spmd_fetch trace-1.json {tmp_path} rank=1")
    trace = json.loads((tmp_path / "trace-1.json").read_text())
    names = [event["name"] for event in trace["traceEvents"]]
    assert trace["distributedInfo"]["rank"] == 1
    assert names.count("gloo:all_reduce") == 3
    assert any(name.endswith(": train") for name in names)
