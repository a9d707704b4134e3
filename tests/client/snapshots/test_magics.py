"""%spmd_keep and %spmd_resume as they are typed, and what they leave on the disk."""

import contextlib
import json
import resource
import shutil

import psutil
import pytest

from ...harness import training
from ...harness.kernel import Notebook
from ...harness.paths import GOLDEN
from ...harness.training import KEEP, loop, state, steps_on_disk
from ...harness.waiting import eventually
from ...notebook.test_panel import Page

COUNTER = """
    %%spmd setup
    import os, torch
    weight, step = torch.zeros(2, requires_grad=True), 0
    opt = torch.optim.SGD([weight], lr=1)
    def train(steps):
        global step
        for _ in range(steps):
            weight.grad = torch.ones(2); opt.step(); step += 1
"""


@pytest.fixture(scope="module")
def _two_ranks(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("keeping"))
    notebook.run("%allocate host=local procs=2 env.SCRATCH=~/scratch env.SLURM_MEM_PER_NODE=4000")
    yield notebook
    notebook.close()


@pytest.fixture
def two(_two_ranks):
    yield _two_ranks
    _two_ranks.give_back()
    _two_ranks.run("%spmd_keep off\n%spmd_restart")
    for folder in (".jupyter_spmd/kept", "scratch"):
        shutil.rmtree(_two_ranks.home / folder, ignore_errors=True)


def test_bad_input_is_refused_and_nothing_is_kept(two):
    assert "%spmd_keep takes them" in two.refuse("%spmd_resume")
    assert "With %spmd_keep" in two.fail("%spmd ranks=1 __import__('os')._exit(1)").error
    two.run("%spmd_restart")
    two.run(COUNTER)
    two.run("%spmd huge = torch.zeros(1).expand(2**42)")
    for line, problem in {
        "now": "Nothing is being kept",
        "weight missing": "Nothing is kept. On ranks 0-1: `missing` is not defined",
        "weight[0]": "is not the name of a variable",
        "rank": "Each rank has its own",
        "opt opt.state": "Name only one of them",
        "weight every=50": "For steps, use steps=",
        "weight every=0s": "more than 0",
        "weight every=soon": "every= takes a time such as",
        "weight steps=0": "steps= takes a whole number",
        "weight step=5": "Did you mean steps=?",
        "every=2m": "Options go with the names",
        "weight dir=$UNSET/x": "$UNSET is not set in the job",
        "weight dir=/proc/x": "cannot be written to",
        "huge": "A snapshot takes 16384.0 GiB on the disk",
        "huge dir=none": "A snapshot takes 32768.0 GiB on local0, and 2 are held at a time",
    }.items():
        assert problem in two.refuse(f"%spmd_keep {line}"), line
    assert "Leave out wait=" in two.refuse("%%spmd setup wait=false\n1")
    assert two.run("%spmd_keep").text.startswith("Nothing is being kept")


def test_options_as_people_type_them(two):
    two.run(COUNTER)
    for options in (
        "weight,step every=1m30s",
        'weight, step --every "90 s"',
        "EVERY = 1:30 weight step",
    ):
        said = two.run(f"%spmd_keep {options} dir=None").text
        assert said.startswith("Keeping `weight`, `step` every 1 min 30 s, in memory only.")
    two.run("%spmd train(2)\n%spmd_restart procs=1")
    assert "only in memory, where it cannot be resharded" in two.refuse("%spmd_resume")
    two.run("%spmd_restart procs=2\n%spmd_resume\n%spmd_keep weight\n%spmd_keep NOW")
    assert two.by_rank("step") == [2, 2]
    with contextlib.closing(Page(two)) as page:
        assert page.watch(ranks=True)["ranks"]["snapshot"]["step"] == 2


def test_pushes_and_cells_are_run_again_in_order(two):
    two.run("size, large = 3, bytes(61 * 2**20)\n%spmd_push size\n%spmd_push large")
    two.run(COUNTER)
    two.run("%%spmd setup\ntable = [0] * size")
    two.run("%%spmd setup ranks=1\nonly = len(table)")
    two.run("%%spmd setup\ntable = [1] * size")
    two.run("size = 5\ndef double(x): return 2 * x\n%spmd_push size double")
    two.run("%spmd_keep weight opt step\n%spmd train(3)")
    two.restart()
    two.run("%allocate host=local procs=2 env.SCRATCH=~/scratch env.SLURM_MEM_PER_NODE=4000")
    two.fail("%spmd os._exit(1)")

    plan = two.run("%spmd_resume dry_run").text
    assert plan.startswith("Nothing was changed. %spmd_resume would do this:\nReplace ranks 0-1.")
    assert (
        "Run:\n    table = [1] * size\nRun on rank 1:\n    only = len(table)\nPush `size`" in plan
    )
    assert "died" in two.refuse("%spmd 1")
    said = two.run("%spmd_resume").text
    assert said.startswith("Ranks 0-1 are back. Resumed from step 3")
    assert "The push of `large` was too large to be remembered" in said
    seen = two.by_rank("table, globals().get('only'), double(size), weight.tolist()")
    assert seen == [([1] * 3, only, 10, [-3, -3]) for only in (None, 3)]


def test_a_cell_is_known_by_its_id(two):
    def run(code, cell_id):
        two.run(code, cell_id=cell_id)

    run("%%spmd setup\nfirst = 1", "a")
    run("%%spmd setup\nsecond = 2", "b")
    run("%%spmd setup\nthird = 3", "a")
    run("%%spmd\nsecond = 4", "b")
    two.run("%spmd_keep third")
    assert "this:\nRun:\n    third = 3\nLoad `third`" in two.run("%spmd_resume dry_run").text


def test_only_our_old_snapshots_are_pruned(two):
    folder = two.home / "scratch" / "my run"
    two.run(COUNTER)
    two.run('%spmd_keep weight step dir="$SCRATCH/my run"\n%spmd train(1)\n%spmd_keep now')
    shutil.copytree(max(folder.glob("step-1-*")), folder / "best")
    (folder / "step-0-mine").mkdir()
    for _ in range(3):
        two.run("%spmd train(1)\n%spmd_keep off\n%spmd_keep weight step dir=$SCRATCH/'my run'")
    assert steps_on_disk(folder) == [0, 3, 4]
    assert steps_on_disk(two.home / ".jupyter_spmd" / "kept") == [3, 4]
    assert "from step 1" in two.run(f"%spmd_resume dir='{folder}/best' setup=false").text
    assert two.by_rank("step, weight.tolist()") == [(1, [-1, -1])] * 2


def test_a_write_that_fails_leaves_the_one_before(two):
    two.run(COUNTER)
    two.run("%spmd table = torch.zeros(2**20)\n%spmd_keep step table\n%spmd_keep now")
    agent = psutil.Process(two.by_rank("os.getppid()")[0]).parent()
    (writer,) = (each for each in agent.children() if "snapshot-writer" in each.cmdline())
    kept = two.home / ".jupyter_spmd" / "kept"
    before = sorted(kept.glob("*/*"))
    writer.rlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # as a quota would
    two.run("%spmd step = 7")
    assert "could not be written to" in (refusal := two.refuse("%spmd_keep now"))
    assert "File too large" in refusal
    assert sorted(kept.glob("*/*")) == before
    writer.kill()
    eventually(lambda: writer.status() == psutil.STATUS_ZOMBIE)
    two.run("%spmd_keep now")


def test_memory_that_runs_short_later_costs_no_rank(two):
    two.run(COUNTER)
    two.run("%spmd table = torch.zeros(1)\n%spmd_keep step table steps=1")
    said = two.run("%spmd table = table.expand(2**42); train(3)").text
    assert "No snapshot was taken at step 1: on ranks 0-1, it needs 32768.0 GiB more" in said
    assert two.by_rank("step") == [3, 3]


def test_torchdatas_loader_goes_on_with_the_same_batches_and_random_numbers(two):
    two.run("""
        %%spmd setup
        import os, torch
        from torchdata.stateful_dataloader import StatefulDataLoader
        torch.manual_seed(rank)
        loader, seen = StatefulDataLoader(range(20), batch_size=2, shuffle=True), []
    """)
    cell = """
        %%spmd
        for batch in loader:
            {}
            seen.append((batch.tolist(), torch.rand(1).item()))
            spmd_step()
    """
    two.run(cell.format("pass"))
    expected = two.by_rank("seen")
    two.run(
        "%spmd torch.manual_seed(rank); seen = []; loader = StatefulDataLoader(range(20), 2, True)"
    )
    two.run("%spmd_keep loader seen steps=4")
    two.fail(cell.format("assert len(seen) < 6"))
    assert "from step 4" in two.run("%spmd_resume").text
    two.run(cell.format("pass"))
    assert two.by_rank("seen") == expected


def test_a_snapshot_of_format_1_resumes_and_a_later_one_is_refused(two):
    """Four ranks took it, of an FSDP2 model."""
    sample = GOLDEN / "snapshot-v1"
    assert "from step 6" in two.run(f"%spmd_resume dir={sample / 'snapshot'}").text
    assert json.loads(json.dumps(state(two)[1])) == json.loads((sample / "state.json").read_text())
    assert two.by_rank("pushed") == [{"lr": 0.1}] * 2

    manifest = json.loads((sample / "snapshot" / "spmd-snapshot.json").read_text())
    (later := two.home / "scratch").mkdir()
    (later / "spmd-snapshot.json").write_text(json.dumps(manifest | {"version": 2}))
    assert "Upgrade jupyter_spmd" in two.refuse(f"%spmd_resume dir={later}")


def test_a_lost_node_a_lost_hub_and_the_next_job(notebook):
    notebook.run("%allocate host=local nodes=3")
    notebook.run(training.setup("fsdp"))
    notebook.run(f"{KEEP} steps=4")
    notebook.run(loop(6))
    notebook.run("%spmd_keep now")
    expected, job = state(notebook)[0], notebook.value("jupyter_spmd.current().job")
    first, second, _ = (psutil.Process(pid).parent() for pid in notebook.by_rank("os.getppid()"))
    second.kill()
    eventually(lambda: "dead" in notebook.run("%spmd_status").text)

    said = notebook.run("%spmd_resume").text
    assert said.startswith("Without local1, there are 2 ranks, all new. Resumed from step 6")
    assert state(notebook) == [expected] * 2
    assert notebook.by_rank("os.environ['GROUP_RANK']") == ["0", "1"]

    (hub,) = (each for each in first.children() if each.cmdline()[2:3] == ["hub"])
    cell = notebook.start("%spmd print('in'); time.sleep(999)").until(lambda cell: cell.live)
    hub.kill()
    assert "and then %spmd_resume for the last snapshot" in cell.finish().error
    assert f"Snapshot step 6 of job {job}" in notebook.run("%allocate host=local").text
    assert f"no snapshot of job 1, but of {job}" in notebook.refuse("%spmd_resume job=1")
    assert f"Resumed from step 6 of job {job}" in notebook.run(f"%spmd_resume job={job}").text
    assert state(notebook) == [expected]


def test_a_snapshot_after_an_evaluation_with_fsdp(two):
    """Which leaves the outermost module's parameters gathered."""
    two.run("""
        %%spmd setup
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group()
        model = fully_shard(torch.nn.Linear(4, 4))
        opt = torch.optim.AdamW(model.parameters())
    """)
    evaluate = "%spmd with torch.no_grad(): y = model(torch.ones(4)).tolist()"
    two.run(f"%spmd model(torch.ones(4)).sum().backward(); opt.step()\n{evaluate}")
    before = two.by_rank("y")
    two.run(f"%spmd_keep model opt dir=none\n%spmd_resume\n{evaluate}\n%spmd_resume setup=false")
    assert two.by_rank("y, len(opt.state)") == [(each, 2) for each in before]
