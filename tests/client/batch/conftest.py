import pytest

from ...harness.kernel import Notebook
from ...harness.waiting import eventually


@pytest.fixture(scope="module")
def _laptop(cluster, tmp_path_factory):
    home = tmp_path_factory.mktemp("laptop")
    profiles = tmp_path_factory.mktemp("config") / "spmd.toml"
    profiles.write_text(f"[profiles.default]\nhost='testbed'\nssh_config='{cluster.ssh_config}'")
    notebook = Notebook(home, env={"JUPYTER_SPMD_CONFIG": str(profiles)})
    yield notebook
    notebook.close()
    eventually(cluster.is_clean)


@pytest.fixture
def laptop(cluster, _laptop):
    """A notebook whose default profile is the test cluster. Its folder is the project."""
    yield _laptop
    _laptop.give_back()
    _laptop.run("jupyter_spmd.cancel(jupyter_spmd.submitted())")
    eventually(lambda: not cluster.jobs())
