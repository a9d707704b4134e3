import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from jupyter_spmd.output.wording import without_colour

from ..conftest import two_local_nodes, unavailable
from ..harness.paths import EXAMPLES

# Without the first, JAX may look for a cloud's metadata server.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "disabled",
}
OFFLINE_OPTIONS = " ".join(f"env.{name}={value}" for name, value in OFFLINE.items())


def needs(*packages):
    if missing := [name for name in packages if not find_spec(name)]:
        unavailable(f"{', '.join(missing)} is not installed here; `make test-all` installs it")


@pytest.fixture(scope="package", autouse=True)
def _environment():
    """Each notebook has a new home folder, and the model is downloaded only once."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{sys.prefix}/huggingface"))
        yield


@pytest.fixture(scope="package")
def _two_ranks(_environment, tmp_path_factory):
    yield from two_local_nodes(tmp_path_factory.mktemp("two"), procs=1)


@pytest.fixture(scope="module")
def _fresh_ranks(_two_ranks):
    _two_ranks.give_back()
    _two_ranks.run("%spmd_restart nodes=2 procs=1")
    return _two_ranks


@pytest.fixture
def two(_fresh_ranks):
    """Two ranks, each on a node of its own. The tests of one file share their imports."""
    _fresh_ranks.give_back()
    _fresh_ranks.run("%spmd import os, torch, torch.distributed as dist")
    return _fresh_ranks


@pytest.fixture
def run_example(tmp_path):
    """Runs a copy of an example, and returns the output of its cells."""

    def run(name, *arguments):
        folder = shutil.copytree(EXAMPLES, tmp_path / "examples", dirs_exist_ok=True)
        command = [sys.executable, "run_notebook.py", name, *arguments]
        env = os.environ | {"HOME": str(tmp_path)}
        done = subprocess.run(command, cwd=folder, env=env, text=True, capture_output=True)
        shown = without_colour(done.stdout)
        assert done.returncode == 0, shown + done.stderr
        return "\n".join(line for line in shown.splitlines() if not line.startswith("│"))

    return run
