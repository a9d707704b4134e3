"""Getting nodes from the test cluster's SLURM, and giving them back."""

import json
import re
import sys
from contextlib import contextmanager

import pytest

from ..client.connection.faults import drop_logins
from ..harness.waiting import eventually


@pytest.fixture
def with_torch(cluster):
    """The start of an %allocate line. Afterwards the cluster has to be as it was."""
    yield f"%allocate {cluster.options}"
    eventually(cluster.is_clean)


@pytest.fixture
def allocate(with_torch, cluster):
    """The same for ranks that need no torch."""
    return f"{with_torch} {cluster.without_torch}"


@pytest.fixture
def notebook(allocate, open_notebook):
    return open_notebook()


@contextmanager
def all_gpus_taken(cluster):
    job = cluster.shell("sbatch --parsable -N2 --gpus-per-node=4 -t 30 --wrap 'sleep 999'")
    try:
        yield job
    finally:
        cluster.shell(f"scancel {job}")


@contextmanager
def hosts_file(cluster, host, edit):
    script = f"sed '{edit}' /etc/hosts >/tmp/hosts && mount --bind /tmp/hosts /etc/hosts"
    cluster.as_root(host, script)
    try:
        yield
    finally:
        cluster.as_root(host, "umount /etc/hosts")


def test_a_pending_job_shows_why_and_an_interrupt_cancels_it(notebook, allocate, cluster):
    with all_gpus_taken(cluster) as blocker:
        cell = notebook.start(f"{allocate} nodes=2 gpus=4")
        waiting = r"Job \d+ on testbed is PENDING \(Resources\). Expected start: \d{4}-\d\d-\d\d "
        cell.until(lambda cell: re.match(waiting, cell.text))
        notebook.interrupt()
        assert re.fullmatch(r"Interrupted: Job \d+ on testbed was cancelled.", cell.finish().error)
        assert (cluster.jobs(), cluster.secrets()) == ([blocker], [])


@pytest.mark.slow
def test_a_job_that_fits_one_of_its_partitions_keeps_waiting(notebook, allocate, cluster):
    with all_gpus_taken(cluster):
        cell = notebook.start(f"{allocate} gpus=1 partition=short,gpu time=1h")
        cell.until(lambda cell: "Expected start: 2" in cell.text)
    assert "1 h granted" in cell.finish().text


def test_a_restarted_kernel_keeps_its_place_in_the_queue(open_notebook, allocate, cluster):
    with all_gpus_taken(cluster) as blocker:
        first = open_notebook()
        first.start(f"{allocate} gpus=1").until(lambda cell: "PENDING" in cell.text)
        first.kill()
        (job,) = set(cluster.jobs()) - {blocker}
        second = open_notebook()
        second.start(f"{allocate} gpus=1").until(lambda cell: "PENDING" in cell.text)
        second.restart()
        cell = second.start(f"{allocate} gpus=1").until(lambda cell: "PENDING" in cell.text)
    assert cell.finish().text.startswith(f"Job {job} on testbed: 1 rank on 1 node")
    second.run("%deallocate")


def test_ranks_see_slurm_as_one_task_each(notebook, with_torch, cluster):
    banner = notebook.run(f"{with_torch} nodes=2 gpus=2 cpus=3 mem=2GB time=1:30").text
    assert "2 min granted" in banner  # SLURM rounds 90 seconds up
    assert f"Python   {sys.executable} " in banner
    assert "Folder   /home/spmd" in banner
    notebook.run("%spmd import os, socket")
    names = ["PROCID", "LOCALID", "NTASKS", "CPUS_PER_TASK", "MEM_PER_NODE", "GPUS_ON_NODE"]
    seen = notebook.by_rank(f"[socket.gethostname()] + [os.environ['SLURM_' + n] for n in {names}]")
    assert seen == [
        [f"node{1 + rank // 2}", str(rank), str(rank % 2), "4", "3", "2048", "2"]
        for rank in range(4)
    ]
    assert notebook.by_rank("os.environ['CUDA_VISIBLE_DEVICES']") == ["0,1"] * 4
    assert "Requeue=0" in cluster.shell("scontrol show job " + cluster.jobs()[0])
    assert re.search(r"\(node\[1-2\]\), .* left\n", notebook.run("%spmd_status").text)


@pytest.mark.slow
def test_python3_after_set_up_stands_in_for_an_interpreter_that_is_not_there(notebook, allocate):
    notebook.run("import os, sys\nfolder = os.path.dirname(sys.executable)")
    notebook.run("sys.executable = '/laptop/bin/python'")
    folder = notebook.value("folder")
    notebook.run(f"%{allocate}\nexport PATH={folder}:$PATH\nexport FROM_SETUP='a b'")
    assert notebook.by_rank("__import__('sys').executable") == [f"{folder}/python3"]
    assert notebook.by_rank("__import__('os').environ['FROM_SETUP']") == ["a b"]


@pytest.mark.slow
def test_requests_that_cannot_work_say_why_and_leave_nothing(notebook, allocate, cluster):
    for options, expected in {
        "partition=nowhere": "Invalid partition name specified",
        "gpus=9": "Requested node configuration is not available",
        "nodes=5": "could never start (Partition",
        "partition=short time=1h": "Ask for less time=",
        "python=/usr/bin/python3": "/usr/bin/python3 has no ipykernel. Install it there",
        "python=/usr/bin/python3 setup=true": "node1: /usr/bin/python3 has no ipykernel.",
        "python=~/none/python": "node1: there is no Python at /home/spmd/none/python",
        "python=$NOT_SET/usr/bin/python3": "$NOT_SET is not set in the job",
        "cwd=${NOT_SET}/tmp": "$NOT_SET is not set in the job",
        "state_dir=$NOT_SET/tmp": "$NOT_SET is not set on testbed",
        "setup='module load cuda'": "failed during set-up",
        "state_dir=/tmp/unshared": "pass a shared state_dir=",
    }.items():
        assert expected in (message := notebook.refuse(f"{allocate} {options}")), options
        assert "setup='m" not in options or "module: command not found" in message
        assert not cluster.secrets()
        eventually(lambda: not cluster.jobs())


@pytest.mark.slow
def test_a_partial_start_names_the_missing_node(notebook, allocate, cluster):
    stalling = cluster.home / "stalling-python"
    stalling.write_text(
        f'#!/bin/sh\n[ "$(hostname)" = node2 ] && exec sleep 999\nexec {sys.executable} "$@"\n'
    )
    stalling.chmod(0o755)
    notebook.run("jupyter_spmd.jobs.job.START_TIMEOUT_S = 8")
    message = notebook.refuse(f"{allocate} nodes=2 python=~/stalling-python")
    assert "node2 did not start within 8 s" in message


def test_dry_run_submits_nothing(notebook, allocate, cluster):
    text = notebook.run(f"{allocate} gpus=h100:4 dry_run").text
    assert "--gpus-per-node=h100:4" in text
    assert cluster.jobs() == []


def test_a_killed_kernel_costs_no_variables(notebook, open_notebook, allocate):
    notebook.run(f"{allocate} nodes=2\n%spmd kept = rank")
    notebook.kill()
    restarted = open_notebook()
    assert "variables were kept" in restarted.run(f"{allocate} nodes=2").text
    assert restarted.by_rank("kept") == [0, 1]


def test_a_killed_kernel_leaves_nothing_once_linger_has_passed(notebook, allocate, cluster):
    notebook.run(f"{allocate} nodes=2 linger=0s\n%spmd !setsid sleep 999 &")
    eventually(lambda: "sleep 999" in cluster.user_processes())
    notebook.kill()
    eventually(cluster.is_clean)


@pytest.mark.slow
def test_a_job_that_is_cancelled_from_outside_is_reported(notebook, allocate, cluster):
    notebook.run(f"{allocate} nodes=2")
    cell = notebook.start("%spmd import time; print('in'); time.sleep(999)")
    cell.until(lambda cell: cell.live == "[0-1] in")
    cluster.shell(f"scancel {cluster.jobs()[0]}")
    assert "has ended" in cell.finish().error
    assert "run %allocate for new ranks" in notebook.refuse("%spmd 1")


@pytest.mark.slow
def test_a_job_of_another_cluster_with_the_same_home_is_left_alone(
    allocate, open_notebook, cluster
):
    first, line = open_notebook(), allocate
    first.run(line)
    (secret,) = cluster.secrets()
    record = secret.with_name("record.json")
    fields = json.loads(record.read_text())
    assert fields["cluster"] == "testbed"
    record.write_text(json.dumps(fields | {"cluster": "another", "job": "999999"}))
    assert "has ended" not in open_notebook().run(f"{line}\n%deallocate").text
    assert cluster.secrets() == [secret]


@pytest.mark.slow
def test_a_waiting_job_outlasts_a_dropped_login_and_a_wrong_code(notebook, allocate, cluster):
    line = f"{allocate.replace('host=testbed', 'host=testbed-mfa')} gpus=1"
    password = (cluster.state / "password").read_text().strip()
    with all_gpus_taken(cluster) as blocker:
        cell = notebook.start(line, typed=[password, *["mistyped"] * 3])
        cell.until(lambda cell: "PENDING" in cell.text)
        (job,) = set(cluster.jobs()) - {blocker}
        drop_logins(cluster)
        assert "is still held. Run the same %allocate again" in cell.finish().error
    assert f"Job {job} on" in notebook.run(line, typed=[password]).text


@pytest.mark.slow
def test_two_allocations_share_a_node(open_notebook, with_torch):
    notebooks = [open_notebook(name) for name in ("first.ipynb", "second.ipynb")]
    for notebook in notebooks:
        notebook.run(f"{with_torch} procs=2 sbatch=--nodelist=node1")
        notebook.run("%spmd import torch.distributed as dist; dist.init_process_group()")
    for notebook in notebooks:
        notebook.run("%spmd dist.barrier()\n%deallocate")


ALL_REDUCE = """
    %%spmd
    import os, torch, torch.distributed as dist
    dist.init_process_group()
    total = torch.ones(1)
    dist.all_reduce(total)
    total.item()
"""


@pytest.mark.slow
@pytest.mark.parametrize("host", ["node1", "node2"])
def test_the_first_nodes_name_may_resolve_to_loopback(notebook, with_torch, cluster, host):
    with hosts_file(cluster, host, r"s/^\S*\(\s.*node1\)/127.0.1.1\1/"):
        notebook.run(f"{with_torch} nodes=2")
        assert notebook.run(ALL_REDUCE).text == "[0-1] 2.0"
        assert all(a.endswith(".11") for a in notebook.by_rank("os.environ['MASTER_ADDR']"))


@pytest.mark.slow
def test_the_users_own_address_and_interface_are_kept(notebook, allocate, cluster):
    message = notebook.refuse(f"{allocate} nodes=2 env.MASTER_ADDR=node2")
    assert "cannot reach the first node at MASTER_ADDR=node2" in message
    address = cluster.shell("getent hosts node1").split()[0]
    notebook.run(f"{allocate} nodes=2 env.MASTER_ADDR={address} env.GLOO_SOCKET_IFNAME=mine")
    settings = "[__import__('os').environ[n] for n in ('MASTER_ADDR', 'GLOO_SOCKET_IFNAME')]"
    assert notebook.by_rank(settings) == [[address, "mine"]] * 2


def test_healing_and_restarting_across_nodes(notebook, with_torch, cluster):
    notebook.run(f"{with_torch} nodes=2 gpus=2")
    (job,) = cluster.jobs()
    notebook.run(ALL_REDUCE)
    error = notebook.fail("%spmd assert rank != 3; dist.barrier()").error
    assert "[0-2] waited in barrier" in error
    assert notebook.run("%spmd dist.all_reduce(total); total.item()").text == "[0-3] 16.0"

    for options, nodes, expected in (("nodes=1", 1, "[0-1] 2.0"), ("cold nodes=2", 2, "[0-3] 4.0")):
        notebook.run(f"%spmd_restart {options}")
        assert notebook.run(ALL_REDUCE).text == expected
        assert set(notebook.by_rank("os.environ['SLURM_NTASKS']")) == {str(2 * nodes)}
    assert cluster.jobs() == [job]
