"""The whole job, from %allocate to %deallocate, here and on the cluster."""

import re
import sys

import psutil
import pytest

from .harness.waiting import eventually, is_alive

TRAIN = """
    %%spmd
    import torch, torch.distributed as dist
    dist.init_process_group()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    print("training")
    for step in range(30):
        inputs = torch.randn(32, 4, device=device)
        loss = (model(inputs).squeeze() - inputs.sum(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"step {step} loss={loss:.4f}")
"""
RAISE = """
    %%spmd
    def check(batch):
        size = len(batch)
        if rank == 6:
            raise ValueError("bad batch")
    check([rank] * 3)
"""


def work(notebook):
    number = r"\d+\.\d{4}"
    steps = "".join(rf"\n\[0-7\] step {step} loss={number}…{number}" for step in (0, 10, 20))
    assert re.fullmatch(r"\[0-7\] training" + steps, notebook.run(TRAIN).text)
    assert all(notebook.by_rank("losses[-1] < losses[0] / 100"))
    assert len(set(notebook.by_rank("str(model.module.weight.tolist())"))) == 1

    failed = notebook.fail(RAISE)
    assert failed.error.startswith("[6] ValueError")
    assert failed.error.endswith(
        "The cell failed on rank 6: ValueError: bad batch. Inspect it with %debug_rank 6"
    )

    debugged = notebook.run("%debug_rank 6", typed=["p batch, size", "q"])
    assert "([6, 6, 6], 3)" in debugged.text
    assert [prompt["prompt"] for prompt in debugged.prompts] == ["(rank 6) ipdb> "] * 2

    assert notebook.run("%spmd dist.barrier(); len(losses)").text == "[0-7] 30"


@pytest.mark.slow
def test_on_this_machine(notebook):
    banner = notebook.run("%allocate nodes=2 gpus=4").text
    assert "This machine: 8 ranks on 2 simulated nodes" in banner
    assert re.search("Devices +(CPU, because|4 GPUs per node)", banner)
    assert "after 10 min idle" in banner
    work(notebook)

    script = psutil.Process(int(notebook.value("jupyter_spmd.current().job")))
    family = [script, *script.children(recursive=True)]
    assert len(family) > 8
    assert notebook.run("%deallocate").text == "The local allocation was released."
    assert not [process for process in family if is_alive(process)]
    assert not list(notebook.home.rglob("secrets.json*"))


def test_on_the_cluster(notebook, cluster):
    line = f"%allocate nodes=2 gpus=4 time=1h30m {cluster.options} python={sys.executable}"
    banner = notebook.run(line).text
    (job,) = cluster.jobs()
    assert f"Job {job} on testbed: 8 ranks on 2 nodes (node[1-2]), 1 h 30 min granted" in banner
    assert "after 1 h idle" in banner
    work(notebook)

    assert notebook.run("%deallocate").text == f"Job {job} on testbed was released."
    assert not cluster.secrets()
    eventually(cluster.is_clean)
