"""What needs no cluster: job scripts, records, states, and the choice of code."""

import json
import shlex
import subprocess
import sys
import tarfile
from dataclasses import replace
from io import BytesIO

import pytest

from jupyter_spmd import BatchState, SpmdError
from jupyter_spmd.client.batch.code_snapshot import Snapshot
from jupyter_spmd.client.batch.submit import BatchOptions
from jupyter_spmd.jobs.batch.status import status_of
from jupyter_spmd.options.batch_request import OPTIONS, make_batch_request
from jupyter_spmd.options.request import make_request
from jupyter_spmd.protocol import batch_records
from jupyter_spmd.remote.batch.imports import python_path
from jupyter_spmd.schedulers.job_script.allocation import Plan
from jupyter_spmd.schedulers.job_script.batch import job_script, sbatch_command
from jupyter_spmd.schedulers.slurm.batch_queue import Row

from ...harness.paths import GOLDEN
from .projects import write

RECORD = GOLDEN / "v1" / "run.json"
SCRIPTS = {
    "batch-torchrun.sh": {
        "nodes": 2,
        "gpus": "h100:4",
        "time": "4h",
        "cwd": "$SCRATCH/run",
        "setup": "module load cuda\nexport A='it is'",
        "env": {"HF_TOKEN": "stays out of the script"},
    },
    "batch-srun.sh": {"gpus": 4, "launcher": "srun", "requeue": 0, "container": "jax.sqsh"},
}


def script_for(options):
    batch = make_batch_request(options, None, pytest.fail)
    plan = Plan(batch.request, "id", False, "/state/runs/id", "/state/a.zip", "/bin/py", "/work")
    return f"{job_script(plan, batch)}\n# {shlex.join(sbatch_command(plan, batch))}\n"


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_job_script(name):
    assert script_for(SCRIPTS[name]) == (GOLDEN / name).read_text()
    subprocess.run(["bash", "-n", GOLDEN / name], check=True)


def test_the_record_of_format_1_opens_and_a_later_one_is_refused():
    record = batch_records.load(RECORD.read_text())
    assert (record.job, record.name, record.world_size) == ("4711;west", "rates", 8)
    assert (record.launcher, record.arguments) == (batch_records.Launcher.TORCHRUN, ("--lr", "0.1"))
    with pytest.raises(SpmdError, match="Upgrade jupyter_spmd"):
        batch_records.load(json.dumps(json.loads(RECORD.read_text()) | {"version": 2}))


@pytest.mark.parametrize(
    ("row", "reports", "state", "said"),
    [
        (Row(reason="timed out", is_answer=False), {"starts": "1"}, "unknown", "timed out"),
        (Row(state="A_NEW_STATE"), {}, "unknown", "A_NEW_STATE"),
        (Row(state="COMPLETING"), {"starts": "1"}, "running", "running."),  # it may be requeued
        (Row(state="PENDING", reason="BeginTime"), {"starts": "2"}, "pending", "requeued 2 times"),
        (Row(), {"starts": "3", "outcome": "completed"}, "completed", "requeued 2 times"),
        (Row(state="OUT_OF_MEMORY"), {"outcome": "failed"}, "failed", "OUT_OF_MEMORY"),
        (Row(), {}, "failed", "left no report"),
    ],
)
def test_states(row, reports, state, said):
    status = status_of(batch_records.load(RECORD.read_text()), row, reports)
    assert status.state is BatchState(state)
    assert said in str(status)


def test_a_job_that_is_being_submitted_has_not_ended():
    record = replace(batch_records.load(RECORD.read_text()), job="")
    assert not status_of(record, Row(), {}).state.has_ended


def test_an_allocations_options_carry_over_only_to_its_own_site():
    allocated = make_request({"host": "a", "gpus": 2, "procs": 4, "qos": "q", "linger": "1h"})

    def given(**options):
        return make_batch_request(options, allocated, pytest.fail).request.given

    assert given(qos="", nodes=2) == {"host": "a", "gpus": "2", "procs": "4", "nodes": "2"}
    assert given(gpus=8) == {"host": "a", "gpus": "8", "qos": "q"}
    assert given(host="b") == {"host": "b"}
    assert given(profile="none") == {"profile": "none"}


def test_submit_takes_the_options_of_the_magic():
    assert OPTIONS.keys() - BatchOptions.__annotations__.keys() == {"dry_run"}


def test_which_folder_is_frozen(tmp_path, monkeypatch):
    names = ("a.py", "b.ipynb", "ignored.py", "tools/t.py", "scratch/s.py", "../beside/x.py")
    write(here := tmp_path / "project", dict.fromkeys(names, ""))
    write(here, {".gitignore": "scratch/\nignored.py"})
    monkeypatch.chdir(here)

    def frozen(script):
        packed = Snapshot((here / script).resolve(), ())._pack()
        with tarfile.open(fileobj=BytesIO(packed)) as archive:
            return {member.name for member in archive if member.isfile()} - {".gitignore"}

    assert frozen("tools/t.py") == {"a.py", "tools/t.py"}
    assert frozen("ignored.py") == {"a.py", "tools/t.py", "ignored.py"}
    assert frozen("scratch/s.py") == {"s.py"}
    assert frozen("../beside/x.py") == {"x.py"}
    for number in range(11):
        with (here / f"shard{number}").open("wb") as file:
            file.truncate(5 * 2**20)
    with pytest.raises(SpmdError, match=r"a snapshot is limited to 50 MiB(?s:.*)shard"):
        frozen("a.py")


def test_the_snapshot_comes_before_an_editable_install(tmp_path, monkeypatch):
    live, code = tmp_path / "live", tmp_path / "code"
    for folder in (live, code):
        write(folder, {"src/installed/__init__.py": "", "not_installed/__init__.py": ""})
    monkeypatch.setattr(sys, "path", [str(live / "src")])
    monkeypatch.chdir(code)
    assert python_path(code, str(live), "/other") == f"{code}/src:/other"
