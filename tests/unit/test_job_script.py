import shlex
from pathlib import Path

from jupyter_spmd.schedulers.request import make_request
from jupyter_spmd.schedulers.script import Plan, job_script, sbatch_command

GOLDEN = Path(__file__).parents[1] / "golden"


def plan(**options):
    return Plan(make_request(options), "id", False, "/state/id", "/state/a.zip", "/bin/py", "/work")


def test_the_job_script():
    full = plan(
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
    )
    text = f"{job_script(full)}\n# {shlex.join(sbatch_command(full))}\n"
    assert text == (GOLDEN / "job.sh").read_text()


def test_slurm_is_asked_for_nothing_that_the_user_did_not_ask_for():
    flags = {word.partition("=")[0] for word in sbatch_command(plan())[1:-1]}
    assert flags == {
        "--parsable", "--job-name", "--output", "--no-requeue", "--nodes", "--ntasks-per-node",
    }  # fmt: skip
