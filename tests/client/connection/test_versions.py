"""Meeting an allocation that another version started."""

import json

import pytest


@pytest.fixture
def started_by(open_notebook):
    """Leaves ranks with a variable, whose hub says that of itself. Returns a new kernel."""

    def start(**changes):
        first = open_notebook()
        first.run("%allocate host=local\n%spmd kept = 1")
        first.kill()
        (file,) = first.home.rglob("hub.json")
        fields = json.loads(file.read_text()) | changes
        file.write_text(json.dumps({k: v for k, v in fields.items() if v is not None}))
        return open_notebook()

    return start


@pytest.mark.usefixtures("no_torch")
def test_a_hub_that_cannot_resume_is_spoken_to_in_its_own_way(started_by):
    notebook = started_by(revision=None)
    notebook.run("%allocate host=local\nheld = jupyter_spmd.client.session.latest_link()")
    assert notebook.value("held.last_connection.line._conversation") is None
    assert notebook.by_rank("kept") == [1]
    assert "older jupyter_spmd, which has no %spmd_sync" in notebook.refuse("%spmd_sync")


@pytest.mark.slow
@pytest.mark.usefixtures("no_torch")
def test_later_additions_do_no_harm(started_by):
    notebook = started_by(revision=99, novelty="unheard of")
    notebook.run("%allocate host=local")
    assert notebook.by_rank("kept") == [1]


@pytest.mark.usefixtures("no_torch")
def test_another_protocol_says_what_to_do_and_can_still_be_ended(started_by):
    notebook = started_by(protocol=99)
    assert "To keep its variables, upgrade jupyter_spmd" in notebook.refuse("%allocate host=local")
    assert "was released" in notebook.run("%deallocate").text
    assert not list(notebook.home.rglob("secrets.json"))


@pytest.mark.slow
def test_without_payloads_a_pull_is_plain_pickles(started_by):
    notebook = started_by(revision=1)
    notebook.run("%allocate host=local\n%spmd import torch; ones = torch.ones(300_000)")
    notebook.run("%spmd_pull ones kept rank=0")
    assert notebook.value("ones.sum().item(), kept") == (300_000, 1)
    assert "which has no %spmd_push" in notebook.refuse("%spmd_push kept")
