import shutil
from types import SimpleNamespace

import pytest

from ...harness.kernel import Notebook
from ...harness.waiting import eventually
from .trees import drafts


@pytest.fixture(scope="package")
def _apart(tmp_path_factory):
    home, there = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("there")
    notebook = Notebook(home)
    notebook.run(f"%allocate nodes=2 procs=1 host=local cwd={there} env.RESULTS={there}/results")
    yield notebook, there
    notebook.close()


@pytest.fixture
def site(_apart, tmp_path):
    """Two local nodes that work in `there`, and a notebook in `here`. Both folders are empty."""
    notebook, there = _apart
    notebook.give_back()
    eventually(lambda: not drafts(there))
    for path in there.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    (here := tmp_path / "project").mkdir()
    notebook.run(f"import os; os.chdir({str(here)!r})")
    return SimpleNamespace(notebook=notebook, here=here, there=there)
