"""`jupyter spmd doctor` names what is wrong, and the fix."""

import os
import re
import sys

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.client import doctor
from jupyter_spmd.options.profiles import FILES_VARIABLE

from ..harness.command import jupyter_spmd


def verdicts(text):
    return {subject: word for word, subject in re.findall(r"^(\w+) +(\w+)", text, re.MULTILINE)}


@pytest.fixture
def examine(cluster):
    def run(*arguments, **options):
        return jupyter_spmd("doctor", *arguments, "--ssh-config", cluster.ssh_config, **options)

    yield run
    assert cluster.jobs() == []


@pytest.mark.parametrize("client", ["paramiko", "openssh"])
@pytest.mark.parametrize(
    ("alias", "forwarding"), [("testbed-jump", "ok"), ("testbed-hardened", "note")]
)
def test_a_cluster_that_works(examine, alias, forwarding, client):
    status, text = examine(alias, "--ssh", client)
    expected = dict.fromkeys(["Login", "SLURM", "State", "Python"], "ok")
    assert (status, verdicts(text).items() >= expected.items()) == (0, True), text
    assert verdicts(text)["Forwarding"] == forwarding
    assert f"{sys.prefix}/bin/python" in text


def test_each_failure_comes_with_its_fix(examine, tmp_path):
    profile = tmp_path / "spmd.toml"
    profile.write_text("""
        [profiles.default]
        host = "testbed"
        partition = "nowhere"
        python = "/usr/bin/python3"
        state_dir = "/tmp/state"
    """)
    status, text = examine(env=os.environ | {FILES_VARIABLE: str(profile)})
    failed = [subject for subject, verdict in verdicts(text).items() if verdict == "FAILED"]
    assert (status, failed) == (1, ["SLURM", "State", "Python"])
    assert "The partitions are: gpu, short, preemptible." in text
    assert "Set state_dir to a folder that all of them share" in text
    assert "Run `/usr/bin/python3 -m pip install ipykernel`" in text

    text = examine("testbed", "--setup=module load python", "--python=python")[1]
    assert "module: command not found" in text
    status, text = examine("testbed-password")
    assert (status, verdicts(text)["Login"], "Widget" in verdicts(text)) == (1, "FAILED", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ('setup = "source ~/nope/bin/activate"', "at: source ~/nope/bin/activate"),
        ('cwd = "~/nope"', "/home/spmd/nope cannot be entered"),
        ('time = "3d"', "the partition allows 1-00:00:00"),
        ('wrap = "apptainer exec x.sif"', "There is no command apptainer"),
        ('setup = [". <(echo \'false; true\')", "[ -f ~/nope ] && . ~/nope"]', None),
    ],
)
def test_what_would_fail_only_after_the_queue(examine, tmp_path, setting, said):
    (profile := tmp_path / "spmd.toml").write_text(f"[profiles.default]\n{setting}")
    status, text = examine("testbed", env=os.environ | {FILES_VARIABLE: str(profile)})
    assert (status, (said or "") in text) == (int(bool(said)), True), text


def test_this_machine(tmp_path):
    status, text = jupyter_spmd("doctor", "local", "--state-dir", tmp_path)
    assert (status, verdicts(text)["SLURM"], verdicts(text)["Python"]) == (0, "note", "ok")


def test_a_jupyter_without_the_widgets_half(monkeypatch, tmp_path):
    (tmp_path / "anywidget").mkdir()
    monkeypatch.setattr(doctor, "jupyter_path", lambda _: [str(tmp_path)])
    with pytest.raises(SpmdError, match="pip install --force-reinstall ipywidgets`"):
        doctor._widget()
