"""%spmd_profile names a slow rank and a leak, and writes one trace of all ranks."""

import collections
import gzip
import json

import pytest

from .backends import on_gloo

DATA = """
import time, torch

class Rows(torch.utils.data.IterableDataset):
    def __init__(self, delay):
        self.delay = delay

    def __iter__(self):
        while True:
            time.sleep(self.delay)
            yield torch.ones(4)
"""
# On NCCL the others run ahead, and their wait shows only in `.item()`.
LOOP = """
    %%spmd wait=false
    import slow_data
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.utils.data.DataLoader(slow_data.Rows({delay})):
        loss = model(x.to(device)).sum()
        loss.backward()
        loss.item()
        opt.step(); opt.zero_grad()
"""


@pytest.fixture
def loop(four):
    (four.home / "slow_data.py").write_text(DATA)

    def start(delay):
        four.run(LOOP.format(delay=delay))
        four.run("%spmd at=step pass")

    yield start
    four.run("%spmd_interrupt")


def test_a_slow_loader_is_named_with_its_line(four, loop):
    loop("0.3 * (rank == 3)")
    cell = four.run("%spmd_profile 2s")
    first = cell.text.splitlines()[0]
    assert first.startswith("rank 3: ")
    assert first.endswith(" ms a step more in slow_data.py:10, loading data")
    assert cell.html.count("display:flex;width:200px") == 4

    four.run("profile = jupyter_spmd.current().profile(steps=5)")
    mostly = "[max(('computing', 'waiting', 'loading'), key=vars(r).get) for r in profile.ranks]"
    assert four.value(mostly) == ["waiting"] * 3 + ["loading"]
    names = "[t.name for t in __import__('threading').enumerate()]"
    assert "spmd-sample" not in four.run(f"%spmd at=now {names}").text


def test_a_leak_is_named(four):
    # Blocks of this size are always new memory, and never malloc's spare.
    body = """
kept = []
for _ in range(16):
    kept.append(ones(9 * 2**20) if rank == 1 else None)
    time.sleep(0.15); total(); spmd_step()
del kept
"""
    four.run(f"found = jupyter_spmd.current().profile(code={body!r}).findings")
    leaks = four.value("[([*f.ranks], f.amount) for f in found if f.kind == 'leak']")
    assert leaks[0] == ([1], pytest.approx(36 * 2**20, rel=0.5))


def test_ranks_that_work_alike_get_no_finding(four):
    said = four.run("%%spmd_profile\nfor _ in range(4):\n    time.sleep(0.5); total()").text
    assert said.startswith("No rank holds the others up, and no memory keeps growing.")


def test_the_trace_has_all_ranks_on_one_clock(four, loop):
    loop("0.1 * (rank == 3)")
    said = four.run("%spmd_profile steps=3 trace=run.json").text
    assert "run.json has the trace of ranks 0-3" in said
    events = json.loads((four.home / "run.json").read_text())["traceEvents"]
    check_format(events)
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    steps = collections.defaultdict(list)
    for event in events:
        if event["name"] == "Optimizer.step#SGD.step" and "GPU" not in names[event["pid"]]:
            steps[names[event["pid"]]].append(event["ts"])
    assert {name: len(each) for name, each in steps.items()} == {f"rank {r}": 3 for r in range(4)}
    # No rank can take a step before all have taken the one before.
    by_step = list(zip(*map(sorted, steps.values()), strict=True))
    assert 0 < max(by_step[0]) < min(by_step[1]) <= max(by_step[1]) < min(by_step[2])


def check_format(events):
    """What the Trace Event Format asks of each phase, and what a merge could break."""
    owners = {}
    for event in events:
        assert event["ph"] in "XiIMsftC"
        assert isinstance(event["name"], str)
        assert 0 < event["pid"] < 2**31
        if event["ph"] == "M":
            assert isinstance(event["args"]["name"], str)
            continue
        assert event["ts"] >= 0
        assert event["ph"] != "X" or event["dur"] >= 0
        for key in (("tid", event["tid"]), *[("id", event.get("id"))] * (event["ph"] in "sft")):
            assert owners.setdefault(key, event["pid"] // 100) == event["pid"] // 100


@on_gloo
def test_a_body_or_a_script_is_profiled_too(four):
    four.run("%%spmd_profile trace=body.JSON.gz ranks=1-2\nones(8) @ ones(8);")
    events = json.loads(gzip.decompress((four.home / "body.JSON.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "aten::matmul" for event in events) == 2

    (four.home / "late.py").write_text(
        "import time, torch, torch.distributed as dist\n"
        "dist.init_process_group()\n"
        "while True:\n"
        "    time.sleep(0.3 * dist.get_rank())\n"
        "    dist.all_reduce(torch.ones(1), async_op=True).wait()\n"
        "    spmd_step()\n"
    )
    four.run("%spmd_run nodes=1 wait=false late.py\n%spmd at=step pass")
    first = four.run("%spmd_profile 2000 ms").text.splitlines()[0]
    four.run("%spmd_interrupt")
    assert first.startswith("rank 1: ")
    assert first.endswith(" more in late.py:4")


@on_gloo
def test_an_interrupt_ends_the_profile_and_not_the_loop(four, loop):
    loop(0.01)
    cell = four.start("%spmd_profile 1h")
    cell.until(lambda cell: "Profiling for" in cell.text)
    four.interrupt()
    assert "interrupted" in cell.finish().error
    assert four.value("jupyter_spmd.current().is_running()")
    assert "on ranks 0-3" in four.run("%spmd_profile 0.5").text


@on_gloo
def test_bad_input(four):
    for line, reason in {
        "": "No cell is running on ranks 0-3",
        "soon": "is not a time",
        "2h": "up to an hour",
        "5s steps=3": "Give a time, or else steps=",
        "steps=0": "steps= takes a whole number",
        "steps=101 trace=a.json": "from 1 to 100",
        "trace=train.py": "ends in .json",
        "trace=absent/a.json": "cannot be made",
        "run.json": "trace=run.json",
    }.items():
        assert reason in four.refuse(f"%spmd_profile {line}")
    assert "as long as its body" in four.refuse("%%spmd_profile 5s\npass")
    assert four.fail("%%spmd_profile trace=a.json\n1 / 0").error_name == "CellError"
    own = "ones() + 1\nwith torch.profiler.profile():\n    ones() * 2"
    assert "a.json has the trace" in four.run(f"%%spmd_profile trace=a.json\n{own}").text
    assert four.by_rank("torch.autograd._profiler_enabled()") == [False] * 4
