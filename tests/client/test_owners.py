"""Which notebook an allocation belongs to, and the list of those that are known."""

import json

import pytest

from ..harness.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_torch")
ALLOCATE = "%allocate host=local"
LEFT_ALONE = "belongs to another notebook that had this name, and is left alone"


def pid_of_rank(notebook):
    return notebook.by_rank("__import__('os').getpid()")


def known_of(notebook):
    folder = notebook.home / ".local/share/jupyter/spmd-allocations"
    return [json.loads(file.read_text()) for file in folder.glob("*.json")]


def test_a_new_notebook_with_a_renamed_ones_name_gets_its_own_ranks(open_notebook):
    first = open_notebook("Untitled.ipynb")
    first.run(ALLOCATE)
    own = pid_of_rank(first)
    second = open_notebook("Untitled.ipynb")
    said = second.run(ALLOCATE).text
    assert (LEFT_ALONE in said, "Warning" in said) == (True, False)
    other = pid_of_rank(second)
    assert own == pid_of_rank(first) != other
    for notebook, pid in ((first, own), (second, other)):
        notebook.restart()
        notebook.run(ALLOCATE)
        assert pid_of_rank(notebook) == pid


def test_so_it_does_after_the_renamed_ones_kernel_has_gone(open_notebook, tmp_path):
    (file := tmp_path / "Untitled.ipynb").touch()
    first = open_notebook(file.name)
    first.run(ALLOCATE)
    own, (entry,) = pid_of_rank(first), known_of(first)
    first.kill()
    file.rename(tmp_path / "train.ipynb")
    file.touch()
    second = open_notebook(file.name)
    assert LEFT_ALONE in second.run(ALLOCATE).text
    second.run(f"%deallocate\n{entry['line']}")
    assert pid_of_rank(second) == own


def test_an_allocation_is_known_until_it_ends(notebook):
    notebook.run(ALLOCATE)
    (entry,) = known_of(notebook)
    assert (entry["version"], entry["notebook"]) == (1, str(notebook.home / "test.ipynb"))
    notebook.run("%deallocate")
    eventually(lambda: not known_of(notebook))
    assert "No allocation on this machine has the id" in notebook.refuse(entry["line"])


def test_cells_of_two_kernels_with_one_number_stay_apart(notebook):
    numbers = []
    for word in ("first", "second"):
        notebook.restart()
        notebook.run(ALLOCATE)
        numbers.append(notebook.run(f"%spmd print({word!r})").number)
    assert numbers[0] == numbers[1]
    assert notebook.run(f"%spmd_output cell={numbers[0]}").text == "── rank 0 ──\nsecond"
    read = "[e.text for e in read_journal.events_of_cell(job, None) if hasattr(e, 'text')]"
    notebook.run(
        "from jupyter_spmd.jobs import read_journal; job = jupyter_spmd.current()._link.job"
    )
    eventually(lambda: "".join(notebook.value(read)) == "second\n")
