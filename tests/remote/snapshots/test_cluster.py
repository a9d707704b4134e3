"""The last snapshot of a job, with no notebook, and a node that fails."""

import time

import pytest

from jupyter_spmd.remote.hub.features.snapshots.timing import lead_time

from ...client.connection.faults import cut
from ...harness import training
from ...harness.training import KEEP, loop, state, steps_on_disk, written
from ...harness.waiting import eventually
from ...schedulers.test_containers import BOX

# It stays at step 5 while the test looks away. Each pass is a moment, at which nothing changes.
LINGERING = loop(
    12, "while step == 5 and LINGERS: dist.barrier(); print('here'); time.sleep(0.2); spmd_step()"
)


@pytest.fixture
def kept(tidy, cluster):
    yield cluster.home / ".jupyter_spmd" / "kept"
    cluster.shell("rm -rf .jupyter_spmd/kept")


def leave_at_step_5(notebook, line, spread="fsdp"):
    """Returns what the run would end with."""
    notebook.run(line)
    notebook.run(training.setup(spread))
    notebook.run(loop(12))
    expected = state(notebook)
    notebook.run(training.setup(spread))
    notebook.run(f"{KEEP} every=1h\n%spmd_keep now")
    notebook.start(LINGERING.replace("LINGERS", "True")).until(lambda cell: "here" in cell.live)
    notebook.kill()
    return expected


def go_on(notebook, line):
    assert "%spmd_resume goes on from it" in notebook.run(line).text
    notebook.run("%spmd_resume")
    assert notebook.by_rank("step") == [5, 5]
    notebook.run(loop(12))
    return state(notebook)


@pytest.mark.parametrize("wrap", ["", pytest.param("wrap", marks=pytest.mark.slow)])
def test_sigterm_to_the_tasks_alone_brings_a_last_snapshot(kept, open_notebook, cluster, wrap):
    line = f"%allocate {cluster.options} nodes=2"
    if wrap:
        line += f' wrap="{BOX} --unshare-pid --bind ~/.jupyter_spmd ~/.jupyter_spmd"'
    expected = leave_at_step_5(open_notebook(), line)
    cluster.signal_as_cgroups_do("TERM")
    eventually(lambda: not cluster.jobs())
    assert go_on(open_notebook(), line) == expected


@pytest.mark.slow
def test_the_time_limit(kept, open_notebook, cluster):
    line = f"%allocate {cluster.options} nodes=2 time=3m"
    expected = leave_at_step_5(open_notebook(), line, "ddp")
    (secret,) = cluster.secrets()
    start, end = map(float, secret.with_name("deadline").read_text().split())
    before = set(kept.glob("*/step-*"))
    (last,) = eventually(lambda: set(kept.glob("*/step-*")) - before)
    assert (start + 3 * end) / 4 <= last.stat().st_mtime < end
    eventually(lambda: not cluster.jobs())
    assert go_on(open_notebook(), line) == expected


@pytest.mark.slow
def test_preemption(kept, open_notebook, cluster):
    line = f"%allocate {cluster.options} nodes=2 gpus=1 partition=preemptible"
    expected = leave_at_step_5(open_notebook(), line)
    cluster.shell("sbatch -N2 --gpus-per-node=4 -o /dev/null --wrap true")
    eventually(lambda: not cluster.jobs())
    assert go_on(open_notebook(), line) == expected


def test_a_deadline_a_failed_node_and_folders_that_will_not_do(kept, notebook, cluster):
    notebook.run(f"%allocate {cluster.options} nodes=2 time=2h")
    notebook.run(training.setup("fsdp"))
    said = notebook.run(f"{KEEP} dir=/tmp/own").text
    assert "in memory only.\nWarning: node2 does not share /tmp/own" in said
    notebook.run(f"{KEEP} every=1h")
    notebook.run(LINGERING.replace("LINGERS", "True").replace("%%spmd", "%%spmd wait=false"))
    eventually(lambda: "here" in notebook.run("%spmd_output wait=false").text)

    (secret,) = cluster.secrets()
    start, end = map(float, eventually(secret.with_name("deadline").read_text).split())
    assert end - start == 7200
    assert not steps_on_disk(kept)
    secret.with_name("deadline").write_text(f"{start} {time.time() + 5}")
    written(kept, *eventually(lambda: steps_on_disk(kept)))

    with cut(cluster, "node2"):
        eventually(lambda: "Without node2" in notebook.start("%spmd_resume").finish().text)
        assert notebook.by_rank("world_size, step") == [(1, 5)]
        eventually(lambda: "down" in cluster.shell("sinfo -h -n node2 -o %T"))
        notebook.run(loop(12))
    notebook.run("%deallocate")
    eventually(lambda: cluster.shell("sinfo -h -p gpu -o %t") == "idle")


@pytest.mark.parametrize(
    ("limit", "taking", "writing", "lead"),
    [(3600, 1, 2, 43), (120, 1, 2, 30), (3600, 20, 400, 1245)],
)
def test_the_last_one_is_as_late_as_its_size_allows(limit, taking, writing, lead):
    assert lead_time(limit, taking, writing) == lead
