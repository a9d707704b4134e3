"""job=: re-attaching by a job's id, and starting ranks in a job that the user holds."""

import re
import subprocess

import pytest

from jupyter_spmd import cli
from jupyter_spmd.schedulers.slurm import existing_job
from jupyter_spmd.transport.shell import Result

from ..harness.cluster import IS_MODERN
from ..harness.waiting import eventually

PLACE = "[os.environ.get(n) for n in ('SLURMD_NODENAME', 'SLURM_JOB_ID', 'CUDA_VISIBLE_DEVICES')]"


def only_the_job_is_left(cluster, job):
    listing = cluster.shell(f"scontrol show step {job}")
    steps = " ".join(re.findall(r" Name=(?!extern)(\S+)", listing))
    ours = [command for command in cluster.user_processes() if "jupyter_spmd" in command]
    return (cluster.jobs(), steps, cluster.secrets(), ours) == ([job], "batch", [], [])


def test_ranks_come_and_go_in_a_job_that_stays(hold, open_notebook, cluster):
    job = hold("--nodes=2 --ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=3")
    line = f"%allocate {cluster.options} job={job}"
    first, second = open_notebook("first.ipynb"), open_notebook("second.ipynb")
    assert f"srun --jobid={job} " in first.run(f"{line} dry_run").text
    banner = first.run(f"%{line}\nexport SET_UP_ON=$(hostname)").text
    assert banner.startswith(f"The step in job {job} on testbed: 4 ranks on 2 nodes (node[1-2])")
    first.run("%spmd import os, torch.distributed as d; d.init_process_group(); d.barrier()")
    assert first.by_rank(PLACE) == [[f"node{n}", job, "0,1"] for n in (1, 1, 2, 2)]
    seen = first.by_rank("os.environ['SET_UP_ON'], os.environ['SLURM_CPUS_PER_TASK']")
    assert seen == [("node1", "3")] * 4
    # As the job's own --signal would. With no cgroups, that kills the modern cluster's stepmgr.
    cluster.shell(f"scancel --signal=USR1 {job}{'.1' * IS_MODERN}")
    first.kill()

    assert "it has nodes=2 where this has nodes=1" in second.refuse(f"{line} nodes=1")
    assert "variables were kept" in second.run(f"{line} procs=2").text
    assert second.by_rank("d.get_rank()") == [0, 1, 2, 3]
    assert "The job itself goes on" in second.run("%deallocate").text
    eventually(lambda: only_the_job_is_left(cluster, job))

    small = f"{line} nodes=1 gpus=1 {cluster.without_torch}"
    assert "1 rank on 1 node (node1)" in second.run(small).text
    assert cli.main(["cancel", job, "--host=testbed", f"--ssh-config={cluster.ssh_config}"]) == 0
    eventually(lambda: only_the_job_is_left(cluster, job))
    assert "has ended" in second.refuse("%spmd 1")

    second.run(f"{small} linger=0s")
    second.kill()
    eventually(lambda: only_the_job_is_left(cluster, job))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "flags", "gpus", "step"),
    [("testbed", "--gres=gpu:2", "0,1", 0), ("testbed-hardened", "--gpus=8", "0,1,2,3", 1)],
)
def test_any_jobs_gpus_and_the_loss_of_either_step(
    hold, notebook, cluster, host, flags, gpus, step
):
    job = hold(f"--nodes=2 {flags}")
    place = f"host={host} ssh_config={cluster.ssh_config}"
    notebook.run(f"%allocate {place} job={job} procs=1 {cluster.without_torch}")
    notebook.run("%spmd import os")
    assert notebook.by_rank(PLACE) == [["node1", job, gpus], ["node2", job, gpus]]
    cluster.shell(f"scancel {job}.{step}")  # the script's or the agents', with no warning
    eventually(lambda: only_the_job_is_left(cluster, job))
    assert "has ended" in notebook.refuse("%spmd 1")


@pytest.mark.slow
def test_a_step_in_sallocs_job_ends_with_it(tidy, notebook, cluster):
    cluster.shell("salloc --no-shell --nodes=2")
    (job,) = cluster.jobs()
    try:
        banner = notebook.run(f"%allocate {cluster.options} job={job} {cluster.without_torch}").text
    finally:
        cluster.shell(f"scancel {job}")
    assert "2 ranks on 2 nodes" in banner
    eventually(lambda: not (cluster.jobs() or cluster.secrets()))
    assert "has ended: it was cancelled" in notebook.refuse("%spmd 1")


@pytest.mark.slow
def test_a_task_of_an_array_leaves_the_others_alone(hold, notebook, cluster):
    array = hold("--array=1-2", running=False)
    eventually(lambda: cluster.shell("squeue --noheader --format=%T") == "RUNNING\nRUNNING")
    cluster.shell(f"scontrol requeuehold {array}_1")
    line = f"%allocate {cluster.options} job={array}_2 {cluster.without_torch}"
    assert f"The step in job {array} " in notebook.run(line).text  # the last has the array's id
    assert "variables were kept" in notebook.run(line).text
    place = ["--host=testbed", f"--ssh-config={cluster.ssh_config}"]
    assert cli.main(["cancel", f"{array}_2", *place]) == 0
    eventually(lambda: "spmd" not in cluster.shell("squeue --steps --format=%j"))
    assert sorted(cluster.jobs()) == [f"{array}_1", f"{array}_2"]


def test_jobs_that_will_not_do_are_explained(hold, notebook, cluster):
    running, ended = hold("--gpus=1"), hold("--hold", running=False)
    cluster.shell(f"scancel {ended}")
    cluster.as_root("login", "/usr/bin/sbatch --hold --output=/dev/null --wrap true")
    theirs = cluster.shell("squeue --noheader --user=root --format=%i")
    pending = hold("--begin=now+1hour", running=False)
    try:
        for options, expected in {
            f"job={pending}": "is PENDING (BeginTime). Run this again once it is running.",
            f"job={ended}": "has ended (CANCELLED)",
            f"job={theirs}": "belongs to root",
            "job=999999": "knows no job 999999",
            f"job={running} nodes=2": "has 1 node.",
            f"job={running} gpus=2": "has 1 GPU per node.",
            f"job={running} cpus=8": " per node, and this needs 8",
            f"job={running} time=1h mem=1G": "so time=, mem= cannot apply",
            f"job={running} setup=false": "failed during set-up",
            f"job={running} state_dir=/tmp/unshared": "pass a shared state_dir=",
        }.items():
            assert expected in notebook.refuse(f"%allocate {cluster.options} {options}"), options
    finally:
        cluster.as_root("login", f"/usr/bin/scancel {theirs}")
    assert "For a cluster's job, pass host=" in notebook.refuse(f"%allocate job={running}")
    cluster.shell(f"scancel {pending}")
    eventually(lambda: only_the_job_is_left(cluster, running))


@pytest.mark.slow
def test_another_notebook_shares_an_allocation_only_by_naming_it(tidy, open_notebook, cluster):
    first, second = open_notebook("first.ipynb"), open_notebook("second.ipynb")
    place = f"%allocate {cluster.options}"
    first.run(f"{place} procs=2 {cluster.without_torch}\n%spmd kept = rank")
    (job,) = cluster.jobs()
    assert "1 rank on" in second.run(f"{place} {cluster.without_torch}").text
    assert f"where this has job={job}" in second.refuse(f"{place} job={job}")
    second.run("%deallocate")
    elsewhere = second.refuse(f"{place} job={job} state_dir=~/other")
    assert "pass state_dir=/home/spmd/.jupyter_spmd." in elsewhere
    assert "variables were kept" in second.run(f"{place} job={job}").text
    assert second.by_rank("kept") == [0, 1]


def test_jupyter_inside_a_job(open_on_cluster, cluster):
    srun = ["srun", "--nodelist=node2", "--gpus=2", "--cpus-per-task=2", "--mem=1G"]
    binding = {"SLURM_CPU_BIND": "mask_cpu:0x80000000", "PMIX_RANK": "7", "SRUN_CPUS_PER_TASK": "9"}
    notebook = open_on_cluster(srun, binding)
    (job,) = cluster.jobs()
    notebook.run(f"%allocate job=$SLURM_JOB_ID {cluster.without_torch}\n%spmd import os")
    assert notebook.by_rank(PLACE) == [["node2", job, "0,1"]] * 2
    notebook.run("%deallocate")
    assert cluster.jobs() == [job]

    notebook.run(f"%allocate nodes=2 {cluster.without_torch}\n%spmd import os")
    (new,) = set(cluster.jobs()) - {job}
    assert notebook.by_rank(PLACE) == [["node1", new, None], ["node2", new, None]]
    leaked = f"{{*{[*binding, 'SLURM_GPUS', 'SLURM_MEM_PER_NODE']}}} & {{*os.environ}}"
    assert notebook.by_rank(f"sorted({leaked})") == [[], []]


class Transcribed:
    """A shell that answers scontrol with a given description."""

    transport = type("Transport", (), {"name": "site"})

    def __init__(self, description):
        self._description = description

    def run(self, script):
        stand_in = 'scontrol() { [ "$2" = hostnames ] && echo "${3//,/ }" || echo "$0"; }'
        command = ["bash", "-c", f"id() {{ echo 7; }}; {stand_in}; {script}", self._description]
        return Result(0, subprocess.check_output(command, text=True))


def test_nodes_that_differ():
    description = """JobId=52 ArrayJobId=50 ArrayTaskId=2 JobName=my job
   UserId=me(7) GroupId=me(7)
   JobState=RUNNING Reason=None Dependency=(null)
   NumNodes=3 NumCPUs=24 NumTasks=3
     Nodes=a,b CPU_IDs=0-3,32-35 Mem=1 GRES=gpu:a100:2(IDX:0,2),gpu:h100:1(IDX:3)
     Nodes=c CPU_IDs=0-7 Mem=1 GRES=shard:4(IDX:0),gpu:1(IDX:1)
"""
    job = existing_job.look_up(Transcribed(description), "50_2;west")
    assert job.id == "52;west"
    assert [(n.name, n.cpus, n.gpus) for n in job.nodes] == [("a", 8, 3), ("b", 8, 3), ("c", 8, 1)]
