"""What sites do to SLURM's commands, met by a kernel on the login node."""

import itertools
import shutil
from types import SimpleNamespace

import pytest

from jupyter_spmd.jobs import wait_for_start
from jupyter_spmd.jobs.job import Progress
from jupyter_spmd.schedulers.base import JobState, Phase

from ..harness.kernel import NotebookOnCluster
from ..harness.waiting import eventually


class Site:
    def __init__(self, cluster):
        self.cluster = cluster
        self.notebook = NotebookOnCluster(cluster, env={"PATH": f"{cluster.HOME}/site:/usr/bin"})
        self.allocate = f"%allocate {cluster.without_torch}"

    def replace(self, command, script):
        """`$real` is SLURM's own command. Each call is noted."""
        start = f'#!/bin/bash\nreal=/usr/bin/{command}\necho "$*" >>~/site/{command}.calls\n'
        self.cluster.write(f"site/{command}", start + script)

    def calls(self, command):
        return (self.cluster.home / "site" / f"{command}.calls").read_text().splitlines()

    def restore(self):
        shutil.rmtree(self.cluster.home / "site", ignore_errors=True)


@pytest.fixture(scope="module")
def _site(cluster):
    site = Site(cluster)
    site.notebook.run("environment = dict(os.environ)")
    yield site
    site.notebook.close()
    eventually(cluster.is_clean)


@pytest.fixture
def site(_site, cluster):
    yield _site
    _site.restore()
    _site.notebook.give_back()
    _site.notebook.run("%deallocate\nos.environ.clear(); os.environ.update(environment)")
    eventually(lambda: not (cluster.jobs() or cluster.secrets()))


def test_the_login_node_needs_no_ssh_and_values_stay_values(site, cluster):
    odd = "a b 'c' \"d\" $HOME `id` $(id) \\ %j é"
    site.notebook.run(f"odd = {odd!r}\nlines = odd + '\\n#SBATCH -N 9\\n'")
    folder = odd.replace("\\", "")  # sbatch takes a backslash in a log's path for an escape
    site.notebook.run(f"import shlex\nos.makedirs(folder := {folder!r}, exist_ok=True)")
    site.notebook.run("flag = '--comment=' + shlex.quote(lines)")
    options = "env.A='{lines}' cwd='{folder}' state_dir='{folder}/state' name={odd} sbatch={flag}"
    banner = site.notebook.run(f"%{site.allocate} {options}\nexport B='x $y\n\"z\"'").text
    assert " on this machine: 1 rank on 1 node (node1)" in banner
    site.notebook.run("%spmd import os")
    assert site.notebook.by_rank("os.environ['A'], os.environ['B'], os.getcwd()") == [
        (f"{odd}\n#SBATCH -N 9\n", 'x $y\n"z"', f"{cluster.HOME}/{folder}")
    ]
    assert cluster.shell("squeue --noheader --format=%k") == f"{odd}\n#SBATCH -N 9"
    (secret,) = cluster.secrets()
    assert secret.is_relative_to(cluster.home / folder)
    assert secret.with_name("job.log").exists()


def test_slurms_variables_give_defaults_and_break_nothing(site, cluster):
    variables = {
        "SBATCH_ACCOUNT": "usual",
        "SBATCH_TIMELIMIT": "5",
        "SBATCH_PARTITION": "short",
        "SBATCH_GRES": "gpu:3",
        "SBATCH_JOB_NAME": "other",
        "SBATCH_OUTPUT": "/dev/null",
        "SBATCH_EXPORT": "NONE",
        "SBATCH_REQUEUE": "1",
        "SBATCH_WAIT": "1",
        "SBATCH_ARRAY_INX": "1-3",
        "SQUEUE_PARTITION": "short",
        "SQUEUE_STATES": "PENDING",
        "SCANCEL_PARTITION": "short",
        "SLURM_TIME_FORMAT": "relative",
    }
    site.notebook.run(f"os.environ.update({variables})")
    banner = site.notebook.run(f"%{site.allocate} -p gpu -t 10 gpus=1\nexport FROM_SETUP=1").text
    assert "10 min granted" in banner
    assert cluster.shell("squeue --noheader --format='%a %P %K'") == "usual gpu N/A"
    assert "Requeue=0" in cluster.shell("scontrol show job " + cluster.jobs()[0])
    site.notebook.run("%spmd import os")
    seen = site.notebook.by_rank("os.environ['CUDA_VISIBLE_DEVICES'], os.environ['FROM_SETUP']")
    assert seen == [("0", "1")]


@pytest.mark.parametrize("answer", ["$id;west", "Submitted batch job $id on cluster west"])
def test_banners_and_a_cluster_in_sbatchs_answer(site, cluster, answer):
    site.replace("sbatch", f'id=$($real "$@"); printf "Hours left:\\n5000\\n{answer}\\nBye\\n"')
    for command in ("squeue", "scancel"):  # without slurmdbd, SLURM refuses --clusters
        without = 'for a; do [[ $a == --clusters=* ]] || kept+=("$a"); done; $real "${kept[@]}"'
        site.replace(command, f"echo CLUSTER: west; {without}")
    assert site.notebook.run(site.allocate).text.startswith(f"Job {cluster.jobs()[0]} on ")
    site.notebook.run("%deallocate")
    later = site.calls("squeue")[1:] + site.calls("scancel")  # the first looks for lost jobs
    assert all("--clusters=west" in call for call in later)


TIMES_OUT = '$real "$@" >/dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1'
NO_ANSWER = 'echo "Unable to contact slurm controller (connect failure)" >&2; exit 1'


def test_sbatch_fails_and_yet_queues_the_job(site, cluster):
    site.replace("sbatch", TIMES_OUT)
    assert site.notebook.run(site.allocate).text.startswith(f"Job {cluster.jobs()[0]} on ")
    assert len(site.calls("sbatch")) == 1


def test_a_job_that_was_queued_while_slurm_did_not_answer_is_found_later(site, cluster):
    site.replace("sbatch", TIMES_OUT)
    site.replace("squeue", NO_ANSWER)
    site.replace("scancel", NO_ANSWER)
    assert "did not say whether it took the job" in site.notebook.refuse(site.allocate)
    site.restore()
    (job,) = cluster.jobs()
    assert f"Job {job} on " in site.notebook.run(site.allocate).text
    assert cluster.jobs() == [job]


@pytest.mark.parametrize(
    ("squeue", "said"),
    [(NO_ANSWER, "Unable to contact"), ('$real "$@" | sed s/PENDING/NOVEL/', "NOVEL")],
    ids=["failing", "novel"],
)
def test_a_state_that_cannot_be_told_is_no_ending(site, cluster, squeue, said):
    site.replace("squeue", squeue)
    cell = site.notebook.start(f"{site.allocate} sbatch=--hold")
    cell.until(lambda cell: f"state unknown ({said}" in cell.text)
    cluster.shell(f"scontrol release {cluster.jobs()[0]}")
    assert "1 rank on 1 node" in cell.finish().text


@pytest.mark.parametrize("reason", ["InvalidQOS", "QOSMaxWallDurationPerJobLimit", "QOSMinGRES"])
def test_a_limit_that_only_accounting_knows_withdraws_the_job(site, cluster, reason):
    site.replace("squeue", f'$real "$@" | sed s/JobHeldUser/{reason}/')
    message = site.notebook.refuse(f"{site.allocate} sbatch=--hold")
    assert f"could never start ({reason}), so it was withdrawn" in message
    assert cluster.jobs() == []


def test_an_hour_in_the_queue_asks_slurm_twice_a_minute(monkeypatch):
    clock, asked = [0.0], []
    made_up = SimpleNamespace(
        monotonic=lambda: clock[-1], sleep=lambda s: clock.append(clock[-1] + s)
    )
    monkeypatch.setattr(wait_for_start, "time", made_up)
    job = SimpleNamespace(
        title="Job 1",
        state=lambda: asked.append(clock[-1]) or JobState(Phase.PENDING, "PENDING"),
        progress=lambda looks: Progress("", clock[-1] > 3600, False, (), ""),
    )
    wait_for_start.wait_until_ready(job, lambda text: None)
    assert min(round(b - a) for a, b in itertools.pairwise(asked) if a > 60) >= 30


def test_the_countdown_asks_nothing_of_slurm(site):
    site.replace("squeue", '$real "$@"')
    site.notebook.run(
        f"jupyter_spmd.client.connection.time_limit._SHORTEST_GAP_S = 3600\n{site.allocate}"
    )
    calls = site.calls("squeue")
    assert " left\n" in site.notebook.run("%spmd_status").text
    assert "variables were kept" in site.notebook.run(site.allocate).text
    assert site.calls("squeue") == calls


def test_a_time_limit_that_cannot_be_read_is_unknown_until_it_can(site):
    site.notebook.run(f"{site.allocate} time=1h name=limit")
    site.replace("squeue", NO_ANSWER)
    later = NotebookOnCluster(site.cluster, env={"PATH": f"{site.cluster.HOME}/site:/usr/bin"})
    try:
        said = later.run(f"{site.allocate} time=1h name=limit").text
        assert "time limit unknown, as SLURM does not answer" in said
        site.restore()
        eventually(lambda: " left\n" in later.run("%spmd_status").text)
    finally:
        later.run("%deallocate")
        later.close()


def test_a_job_whose_folder_was_deleted_is_named(site, cluster):
    site.notebook.run(f"{site.allocate} state_dir=~/lost name=lost")
    (job,) = cluster.jobs()
    cluster.shell("rm -r ~/lost")
    later = NotebookOnCluster(cluster)
    try:
        assert (
            f"`scancel {job}` ends it"
            in later.run(f"{site.allocate} state_dir=~/lost name=lost").text
        )
    finally:
        later.run("%deallocate")
        later.close()


def test_a_sites_refusal_is_shown_whole(site):
    site.replace("sbatch", "echo 'error: --mem is not allowed'; echo 'error: See the wiki'; exit 1")
    assert "error: --mem is not allowed\nerror: See the wiki" in site.notebook.refuse(site.allocate)


def test_slurms_warning_signal_ends_nothing_and_reaches_a_handler(site, cluster):
    site.notebook.run("%allocate nodes=2 sbatch=--signal=USR1@60")
    site.notebook.run("""
        %%spmd
        import signal, subprocess, threading, torch.distributed as dist
        child, warned = subprocess.Popen(["sleep", "999"]), threading.Event()
        if rank == 1:
            signal.signal(signal.SIGUSR1, lambda *_: warned.set())
    """)
    (job,) = cluster.jobs()
    # As --signal does when the time comes, with and without `B:`.
    cluster.shell(f"scancel --signal=USR1 --batch {job}; scancel --signal=USR1 {job}")
    site.notebook.run("%spmd ranks=1 while not warned.wait(0.05): pass")
    site.notebook.run(
        "%spmd again = []; signal.signal(signal.SIGUSR2, lambda *_: again.append(1));"
    )
    cluster.signal_as_cgroups_do("USR2")
    site.notebook.run("%spmd while not again: threading.Event().wait(0.05)")
    site.notebook.run("%spmd dist.init_process_group(); dist.barrier()")  # the store is there
    assert site.notebook.by_rank("child.poll()") == [None, None]
    site.notebook.run("%spmd_restart")  # and so are the templates
    assert cluster.jobs() == [job]
