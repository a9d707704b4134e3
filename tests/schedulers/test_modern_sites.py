"""What production sites do. `make test-modern` runs these on SLURM 24.11 and OpenSSH 10 too."""

import contextlib
import os
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from jupyter_spmd.client.connection.routes import Routes
from jupyter_spmd.remote.agent.old_files import KEPT_FOR_S, remove_old_files
from jupyter_spmd.remote.agent.placement import spans_numa_nodes
from jupyter_spmd.transport.base import NeedsUser, Route, TransportError
from jupyter_spmd.transport.factory import make_transport

from ..client.connection.faults import drop_logins, logins
from ..harness.cluster import IS_MODERN
from ..harness.waiting import PATIENCE_S, eventually

SCRIPT = """#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=1 --gres=gpu:2 -t 10
#SBATCH --output=train-%j.out
export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
export NAME=$(whoami)
mkdir -p tools && cp -sf /usr/bin/* tools && rm tools/s{run,control} && PATH=$PWD/tools
srun torchrun --nnodes=$SLURM_NNODES --nproc_per_node=2 \\
    -m platform
"""


def test_a_job_script_whose_set_up_unloads_slurm(tidy, notebook, cluster):
    (notebook.home / "train.sbatch").write_bytes(SCRIPT.replace("\n", "\r\n").encode())
    options = f"{cluster.options} {cluster.without_torch} python={sys.executable}"
    said = notebook.run(f"%allocate from=train.sbatch {options} srun=--export=ALL,FLAG=on").text
    assert "4 ranks on 2 nodes" in said
    names = ("NAME", "FLAG", "PMI_RANK", "SLURM_OOM_KILL_STEP")
    found = notebook.by_rank(f"[*map(__import__('os').environ.get, {names})]")
    assert found == [["spmd", "on", None, "0"]] * 4
    line = next(line for line in said.splitlines() if "Run it" in line).removeprefix("  Run it")
    assert "[0-3] Linux" in notebook.run(line).text
    cluster.shell("rm -r tools")


def test_a_held_job_with_one_thread_on_each_core(tidy, notebook, cluster):
    flags = "-N2 --exclusive --threads-per-core=1 --output=/dev/null"
    job = cluster.shell(f"sbatch --parsable {flags} --wrap 'sleep 999'")
    try:
        eventually(lambda: cluster.shell("squeue --noheader --format=%T") == "RUNNING")
        line = f"%allocate job={job} {cluster.options} {cluster.without_torch} gpus=1"
        assert "2 ranks on 2 nodes (node[1-2])" in notebook.run(line).text
        notebook.restart()
        assert "Re-attached" in notebook.run(line).text
        notebook.run("%deallocate")
        eventually(lambda: "spmd-" not in cluster.shell(f"scontrol show step {job}"))
    finally:
        cluster.shell(f"scancel {job}")


def test_a_wrapper_that_evaluates_its_arguments_and_clears_the_environment(tidy, notebook, cluster):
    """As `apptainer run --cleanenv` does with an image from Docker."""
    quoting = 'for word; do line="$line \\"$word\\""; done'
    runner = cluster.write(
        "run-image", f'#!/bin/sh\n{quoting}\neval exec env -i PATH=/usr/bin "$line"'
    )
    notebook.run(
        f"%allocate gpus=2 procs=1 wrap={runner} {cluster.options} {cluster.without_torch}"
    )
    assert notebook.by_rank("__import__('os').environ['CUDA_VISIBLE_DEVICES']") == ["0,1"]


@pytest.mark.skipif(not IS_MODERN, reason="only the modern cluster has Apptainer")
def test_real_apptainer(tidy, notebook, cluster):
    apptainer = "/opt/apptainer/bin/apptainer"
    if not cluster.shell(f"ls {apptainer} 2>/dev/null || true"):
        pytest.skip("installing Apptainer takes micromamba")
    setup = "export PATH=$PATH:/opt/apptainer/bin"
    links = "for name in bin sbin lib lib64; do ln -s usr/$name root/$name; done"
    cluster.shell(f"{setup}; mkdir -p root/{{usr,etc}}; {links}; apptainer -s build -F x.sif root")
    binds = ",".join({"/usr", "/etc/alternatives", sys.prefix, sys.base_prefix})
    wrap = f"apptainer exec --cleanenv --pid --bind {binds} x.sif"
    notebook.run(f'%%allocate nodes=2 gpus=2 wrap="{wrap}" {cluster.options}\n{setup}')
    notebook.run(
        "%spmd import os, torch.distributed as dist; dist.init_process_group(); dist.barrier()"
    )
    seen = "os.environ['APPTAINER_NAME'], os.environ['CUDA_VISIBLE_DEVICES']"
    assert notebook.by_rank(seen) == [("x.sif", "0,1")] * 4


@pytest.mark.usefixtures("no_torch")
def test_local_ranks_outlast_a_restart_that_kills_the_kernels_descendants(notebook):
    """As VS Code's does."""
    notebook.run("%allocate host=local\n%spmd x = 1")
    kernel = psutil.Process(notebook.value("__import__('os').getpid()"))
    for process in kernel.children(recursive=True):
        process.kill()
    notebook.restart()
    assert "Re-attached" in notebook.run("%allocate host=local").text
    assert notebook.by_rank("x") == [1]


class Away:
    """A user who types the password once, and then is not at the notebook."""

    def __init__(self, password):
        self.password, self.is_there = password, True

    def is_present(self):
        return self.is_there

    def ask(self, prompt, secret):
        return self.password

    def tell(self, text):
        pass


def test_waiting_for_the_user_does_not_get_the_laptop_blocked(tidy, cluster):
    user, log = (
        Away((cluster.state / "password").read_text().strip()),
        cluster.state / "login/var/log/sshd.log",
    )
    transport = make_transport("testbed-password", str(cluster.ssh_config), "paramiko", user)
    with contextlib.closing(transport):
        transport.log_in()
        eventually(lambda: logins(cluster))
        drop_logins(cluster)
        eventually(lambda: not (logins(cluster) or transport.answers()))
        user.is_there, before = False, log.read_text().count("onnection")
        for _ in range(40):
            with pytest.raises(NeedsUser):
                transport.log_in()
        user.is_there = True
        transport.log_in()
        assert transport.answers()
    assert log.read_text().count("onnection") - before < 10


def test_a_nodes_addresses_time_out_together():
    hosts, all_are_tried = list("abcdefghi"), threading.Barrier(9)

    def route(host, port):
        all_are_tried.wait(PATIENCE_S)
        if host != "h":
            raise TransportError(host)
        return Route((host, port))

    job = SimpleNamespace(
        site=SimpleNamespace(shell=SimpleNamespace(transport=SimpleNamespace(route=route)))
    )
    assert list(Routes(job).open_to(hosts, 1, problems := [])) == [("h", ("h", 1))]
    assert problems == list("abcdefgi")


def test_only_what_is_old_and_has_ended_is_removed(tmp_path):
    files = {
        "allocations/ended/record.json": "",
        "allocations/held/record.json": "",
        "allocations/held/secrets.json": "",
        "allocations/held/job.sh": "bundles/jupyter_spmd-held.zip",
        "allocations/not-ours/notes.txt": "",
        "runs/queued/secrets.json": "",
        "runs/queued/job.sh": "bundles/jupyter_spmd-queued.zip",
        "runs/ended/record.json": "",
        **{f"bundles/jupyter_spmd-{name}.zip": "" for name in ("held", "queued", "own", "unused")},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for path in tmp_path.rglob("*"):
        os.utime(path, (then := time.time() - KEPT_FOR_S - 60, then))
    (tmp_path / "allocations/recent").mkdir()
    (tmp_path / "allocations/recent/record.json").touch()
    remove_old_files(tmp_path / "bundles/jupyter_spmd-own.zip")
    gone = {name for name in (*files, "allocations/recent") if not (tmp_path / name).exists()}
    assert gone == {"allocations/ended/record.json", "bundles/jupyter_spmd-unused.zip"}


def test_cpus_of_several_numa_nodes_are_known(tmp_path):
    for cpu in range(4):
        (tmp_path / f"cpu{cpu}" / f"node{cpu // 2}").mkdir(parents=True)
    assert spans_numa_nodes([1, 2], tmp_path)
    assert not spans_numa_nodes([2, 3], tmp_path)
