"""A job that ends says why, and its output stays."""

import re
import shlex
import socket
from types import SimpleNamespace

import pytest

from jupyter_spmd.remote.agent import orphaned_job

from ...harness.command import jupyter_spmd
from ...harness.waiting import eventually
from .faults import cut, drop_logins, says_reconnecting

WORK = """
    %%spmd
    import time, torch.distributed as dist
    dist.init_process_group()
    print("so far")
    while True:
        dist.barrier()
        time.sleep(0.05)
"""


def at_work(notebook):
    return notebook.start(WORK).until(lambda cell: cell.live.endswith("] so far"))


def assert_named(notebook, cell, cause):
    assert cell.finish().error.startswith("SpmdError: Job "), cell.error
    assert f"has ended: {cause}" in cell.error
    assert "] so far" in cell.text
    assert f"has ended: {cause}" in notebook.refuse("%spmd 1")
    assert "so far" in notebook.run("%spmd_output").text


@pytest.mark.parametrize(
    "alias", ["testbed", pytest.param("testbed-hardened", marks=pytest.mark.slow)]
)
def test_scancel(notebook, allocate, cluster, alias):
    notebook.run(f"{allocate(alias, torch=True)} nodes=2\nheld = jupyter_spmd.current()")
    earlier = notebook.run("%spmd print('first of', rank)\n%spmd print('x' * 2_000_000, 'end')")
    cell = at_work(notebook)
    cluster.shell(f"scancel {cluster.jobs()[0]}")
    assert_named(notebook, cell, "it was cancelled")
    text = notebook.run(f"%spmd_output cell={earlier.number} ranks=1").text
    assert text.startswith("── rank 1 ──\nfirst of 1\nxxx")
    assert notebook.value(f"held.output(cell={earlier.number})[0][-6:]") == "x end\n"
    assert "has no cell 99" in notebook.refuse("%spmd_output cell=99")


@pytest.mark.slow
def test_preemption(notebook, allocate, cluster):
    notebook.run(f"{allocate(torch=True)} nodes=2 gpus=1 partition=preemptible")
    cell = at_work(notebook)
    cluster.shell("sbatch -N2 --gpus-per-node=4 -o /dev/null --wrap true")
    assert_named(notebook, cell, "it was preempted")


def test_the_time_limit_is_announced_and_named(notebook, allocate, cluster):
    notebook.run(f"{allocate(torch=True)} partition=short")
    cell = at_work(notebook)
    cell.until(lambda cell: "reaches its time limit in " in str(cell.snapshots[-1]))
    assert_named(notebook, cell, "it reached its time limit")
    assert "Save what you need, or have %spmd_keep do that" in cell.text


def test_status_knows_of_a_changed_time_limit(notebook, allocate, cluster):
    notebook.run(f"{allocate()} time=2h")
    cluster.shell(f"scontrol update jobid={cluster.jobs()[0]} timelimit=10")
    notebook.run("jupyter_spmd.client.connection.time_limit._SHORTEST_GAP_S = 0")
    eventually(lambda: notebook.value("jupyter_spmd.current().status().time_left") <= 600)


@pytest.mark.slow
def test_a_failure_of_the_hubs_node(notebook, allocate, cluster):
    notebook.run(f"{allocate(torch=True)} nodes=2")
    cell = at_work(notebook)
    with cut(cluster, "node1"):
        assert_named(notebook, cell.until(says_reconnecting), "a node failed")
    eventually(lambda: cluster.shell("sinfo -h -p gpu -o %t") == "idle")


@pytest.mark.slow
def test_the_job_outlasts_the_failure_of_another_node(notebook, allocate, cluster):
    notebook.run(f"{allocate()} nodes=2\n%spmd wait=false __import__('time').sleep(999)")
    with cut(cluster, "node2"):
        eventually(lambda: "down" in cluster.shell("sinfo -h -n node2 -o %T"))
        cell = notebook.start("%spmd_output")
        cell.until(lambda cell: "No answer from node2" in str(cell.snapshots[-1:]))
        notebook.give_back()
        notebook.run("%spmd_restart nodes=1")
        assert notebook.by_rank("world_size") == [1]
    notebook.run("%deallocate")
    eventually(lambda: cluster.shell("sinfo -h -p gpu -o %t") == "idle")


def test_output_that_was_missed_is_shown_though_the_job_has_ended(
    notebook, allocate, cluster, gate
):
    notebook.run(allocate())
    cell = notebook.start(f"%%spmd\nprint('so far')\n{gate.wait}\nprint('while', 'away')")
    cell.until(lambda cell: cell.live == "[0] so far")
    (journal,) = (secret.with_name("journal.jsonl") for secret in cluster.secrets())
    with cut(cluster):
        drop_logins(cluster)  # or the output would be on its way when the network heals
        gate.open()
        eventually(lambda: "while away" in journal.read_text())
        cluster.shell(f"scancel {cluster.jobs()[0]}")
    assert_named(notebook, cell, "it was cancelled")
    assert "[0] so far\n[0] while away" in cell.text


@pytest.mark.slow
def test_a_job_that_ended_with_no_kernel_is_explained_once(allocate, open_notebook, cluster):
    first, line = open_notebook(), allocate()
    first.run(f"{line}\n%spmd print('over', 'night')")
    first.kill()
    (job,) = cluster.jobs()
    cluster.shell(f"scancel {job}")
    eventually(lambda: not cluster.jobs())

    second = open_notebook()
    text = second.run(line).text
    assert f"Job {job} on testbed has ended since it was last used: it was cancelled" in text
    command = shlex.split(re.search("`jupyter spmd (.*)`", text)[1])
    assert jupyter_spmd(*command) == (0, "── rank 0 ──\nover night\n")
    assert "has ended" not in second.run(f"%deallocate\n{line}").text


def test_an_agent_ends_the_job_only_once_slurm_has_given_up_the_first_node(tmp_path, monkeypatch):
    commands = {
        "squeue": f"[ -e {tmp_path}/asked ] && echo b || echo a b; touch {tmp_path}/asked",
        "scontrol": 'shift 2; echo "$@"',
        "scancel": f'echo "$@" >>{tmp_path}/cancelled',
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    folder = SimpleNamespace(node_names=["a", "b"], write=(written := {}).__setitem__)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        orphaned_job.end_if_first_node_failed(folder, closed.getsockname())
    assert not (tmp_path / "asked").exists()

    monkeypatch.setattr(orphaned_job, "_answers", lambda _: False)
    monkeypatch.setattr(orphaned_job, "_GAP_S", 0)
    orphaned_job.end_if_first_node_failed(folder, ("a", 1))
    assert (tmp_path / "cancelled").read_text() == "7\n"
    assert written == {"reason": "a node failed (a)"}
