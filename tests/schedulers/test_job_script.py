import shlex
import subprocess

import pytest

from jupyter_spmd.options.request import make_request
from jupyter_spmd.schedulers.job_script.allocation import (
    Plan,
    Step,
    job_script,
    sbatch_command,
    step_command,
)

from ..harness.paths import GOLDEN


def plan(step=None, local=False, number=None, **options):
    paths = ("/state/allocations/id", "/state/bundles/a.zip", "/bin/py", "/work")
    return Plan(make_request(options), "id", local, *paths, step, number)


PLANS = {
    "job.sh": plan(
        nodes=2,
        gpus="h100:4",
        time="2h",
        cpus=8,
        mem="64G",
        partition="gpu",
        constraint="a|b",
        sbatch="--comment='two words'",
        python="~/my env/bin/python",
        cwd="$SCRATCH/run",
        setup="module load cuda\nexport A='it is'",
        env={"HF_TOKEN": "stays out of the script"},
    ),
    "container.sh": plan(
        container="nvcr.io#nvidia/pytorch:25.01-py3", mounts="/data:ro,~/a:/b", cwd="/workspace"
    ),
    "wrap.sh": plan(nodes=2, wrap="apptainer exec --nv '$SCRATCH/my image.sif'"),
    "step.sh": plan(Step("4711;west", ("node1", "node2"), 16), nodes=2, gpus=4),
    "local.sh": plan(local=True, nodes=2),
    "host.sh": plan(number=1, hosts="a,me@b", gpus=8),
}


@pytest.mark.parametrize("name", PLANS)
def test_the_job_script(name):
    full = PLANS[name]
    command = step_command(full) if full.step else sbatch_command(full) * full.has_slurm
    text = job_script(full) + f"\n# {shlex.join(command)}\n" * bool(command)
    assert text == (GOLDEN / name).read_text()
    subprocess.run(["bash", "-n", GOLDEN / name], check=True)


def test_slurm_is_asked_for_nothing_that_the_user_did_not_ask_for():
    flags = {word.partition("=")[0] for word in sbatch_command(plan())[1:-1]}
    assert flags == {
        "--parsable", "--job-name", "--output", "--no-requeue", "--no-kill", "--nodes",
        "--ntasks-per-node",
    }  # fmt: skip


def test_gpus_are_not_asked_for_twice():
    flags = sbatch_command(plan(gpus=4, sbatch="--gres gpu:2,nvme:1 --gres=gpu:h100:1 -x a"))
    assert flags[-5:-1] == ["--gpus-per-node=4", "--gres=nvme:1", "-x", "a"]
    assert "--gres=gpu:2" in sbatch_command(plan(sbatch="--gres=gpu:2"))
