"""Files that a release wrote must open in every later one. Never edit those in golden/v1."""

import json
import shutil
from pathlib import Path

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.jobs import known
from jupyter_spmd.options.profile_file import read_profile_file
from jupyter_spmd.output.transcript import Transcript
from jupyter_spmd.protocol import records
from jupyter_spmd.protocol.codec import decode
from jupyter_spmd.protocol.events import JournalHeader

from ..harness.paths import GOLDEN

V1 = GOLDEN / "v1"


def test_a_journal():
    header, *events = (decode(line).message for line in (V1 / "journal.jsonl").open("rb"))
    assert header == JournalHeader(1)
    transcript = Transcript()
    for event in events:
        if event.task == 1:
            transcript.apply(event)
    assert list(map(str, transcript.rows())) == ["[0-2] rank 0…2", "[0-2] 'shown'"]
    assert [state.value for state in transcript.states.values()] == ["done", "failed", "dead"]
    assert transcript.failures[1].summary == "ValueError: typed"


def test_records():
    record = records.load(records.Record, (V1 / "record.json").read_text())
    assert (record.world_size, record.linger, record.owner) == (3, 600, "name golden")
    assert records.load(records.HubAddress, (V1 / "hub.json").read_text()).hosts == ("127.0.0.1",)
    assert records.load(records.Secrets, (V1 / "keys.json").read_text()).env == {"A": "b"}


def test_a_record_from_a_later_release_is_refused_by_name():
    later = json.loads((V1 / "record.json").read_text()) | {"version": 999}
    with pytest.raises(SpmdError, match="Upgrade jupyter_spmd"):
        records.load(records.Record, json.dumps(later))


def test_a_steps_record_is_one_that_releases_without_steps_refuse():
    record = records.load(records.Record, (V1.parent / "v2" / "record.json").read_text())
    assert (record.step, record.job, record.profile) == (True, "4711", "mycluster")
    assert record.version == records.STEP_RECORD_VERSION > 1


def test_a_record_of_plain_hosts_is_one_that_releases_without_them_refuse():
    record = records.load(records.Record, (V1.parent / "v3" / "record.json").read_text())
    assert (record.machine, record.job, record.has_slurm) == ("gpu-a", "31337", False)
    assert record.version == records.HOSTS_RECORD_VERSION > records.STEP_RECORD_VERSION
    assert records.load(records.Record, (V1.parent / "v2" / "record.json").read_text()).has_slurm


def test_a_known_allocation(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    shutil.copytree(GOLDEN / "spmd-allocations", tmp_path / "spmd-allocations")
    (job,) = known.forget_all(lambda _: False)
    assert (job.record.job, job.line, job.deadline) == ("4711", "%allocate mycluster", 1.8e9)
    assert (job.notebook, job.is_attached) == ("train.ipynb", False)


def test_profiles():
    file = read_profile_file(V1 / "spmd.toml")
    assert (file.default, file.trust) == ("mycluster", (Path("/projects/lab"),))
    assert file.profiles == {
        "mycluster": {
            "host": "mycluster",
            "partition": "gpu,backfill",
            "account": "lab-42",
            "gpus": "4",
            "time": "02:00:00",
            "sbatch": "--exclusive '--comment=für Zoë'",
            "setup": "module load cuda/12.4\nsource ~/envs/train/bin/activate\n",
            "env.HF_HOME": "/scratch/$USER/hf",
            "env.OMP_NUM_THREADS": "8",
        },
        "laptop": {"host": "local", "procs": "2"},
    }
