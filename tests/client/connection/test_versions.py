"""Meeting an allocation that another version started."""

import json
import subprocess

import pytest

from ...conftest import unavailable
from ...harness.command import jupyter_spmd
from ...harness.paths import CHECKOUT

pytestmark = pytest.mark.usefixtures("no_torch")

FIRST_RELEASE = "1a5dfdc"


@pytest.fixture
def started_by(open_notebook):
    """Leaves ranks with a variable, whose hub says that of itself. Returns a new kernel."""

    def start(**changes):
        first = open_notebook()
        first.run("%allocate host=local\n%spmd kept = 1")
        first.kill()
        (file,) = first.home.rglob("hub.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return open_notebook()

    return start


@pytest.fixture
def first_release(tmp_path_factory):
    """A folder with its code."""
    folder = tmp_path_factory.mktemp("first-release")
    command = ["git", "-C", CHECKOUT, "archive", FIRST_RELEASE, "jupyter_spmd"]
    if (archived := subprocess.run(command, capture_output=True)).returncode:
        unavailable(f"needs commit {FIRST_RELEASE}, and so a clone with its history")
    subprocess.run(["tar", "-xC", folder], input=archived.stdout, check=True)
    return folder


def test_a_job_of_the_first_release_is_named_and_ended_and_its_output_opens(
    open_notebook, first_release, monkeypatch
):
    with monkeypatch.context() as older:
        older.setenv("PYTHONPATH", str(first_release), prepend=":")
        first = open_notebook()
    assert first.value("jupyter_spmd.__file__").startswith(str(first_release))
    first.run("%allocate procs=2 host=local\n%spmd kept = 7 + rank\n%spmd_pull kept")
    first.run("%spmd print('kept', kept)")
    job = first.value("jupyter_spmd.current().job")
    first.kill()

    notebook = open_notebook()
    refusal = notebook.refuse("%allocate procs=2 host=local")
    assert "was started by an older jupyter_spmd" in refusal
    assert "use that version. Otherwise, %deallocate and %allocate again." in refusal
    place = "--host=local", f"--state-dir={notebook.home}/.jupyter_spmd"
    assert job in jupyter_spmd("list", *place)[1]
    assert "was released" in notebook.run("%deallocate").text
    assert not list(notebook.home.rglob("secrets.json"))
    shown = jupyter_spmd("output", job, *place)[1]
    assert ("kept 7" in shown, "kept 8" in shown) == (True, True)
    notebook.run("%allocate procs=2 host=local")


@pytest.mark.slow
def test_later_additions_do_no_harm(started_by):
    notebook = started_by(novelty="unheard of")
    notebook.run("%allocate host=local")
    assert notebook.by_rank("kept") == [1]


def test_a_later_protocol_says_what_to_do_and_can_still_be_ended(started_by):
    notebook = started_by(protocol=99)
    assert "To keep its variables, upgrade jupyter_spmd" in notebook.refuse("%allocate host=local")
    assert "was released" in notebook.run("%deallocate").text
    assert not list(notebook.home.rglob("secrets.json"))
