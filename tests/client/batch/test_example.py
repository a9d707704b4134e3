"""The notebook that goes from a profile to a sweep."""

import os
import re
import subprocess
import sys

import pytest

from ...harness.paths import EXAMPLES
from ...harness.waiting import eventually
from .projects import hurrying


@pytest.mark.slow
def test_a_run_resumes_from_its_checkpoint_on_the_short_partition(cluster, tmp_path):
    cluster.write("venv/bin/activate", f"PATH={sys.prefix}/bin:$PATH")
    site = tmp_path / "spmd.toml"
    site.write_text(f"[profiles.default]\nhost='testbed'\nssh_config='{cluster.ssh_config}'")
    profiles = f"{EXAMPLES / 'batch' / 'spmd.toml'}{os.pathsep}{site}"
    env = os.environ | {"HOME": str(tmp_path), "JUPYTER_SPMD_CONFIG": profiles}
    command = [sys.executable, "run_notebook.py", "batch/batch.ipynb"]
    with hurrying(cluster):
        shown = subprocess.check_output(command, cwd=EXAMPLES, env=env, text=True)
    assert "# Each task runs: torchrun --nnodes=2 --nproc-per-node=1 train.py" in shown
    assert re.search(r"completed, requeued [0-9]+ time", shown)
    assert re.search(r"saved at step ([0-9]+)\n(?s:.*)resumed at step \1\n", shown)
    assert set(re.findall(r"step ([0-9]+) loss=", shown)) == {"80", "160", "240", "320"}
    assert float(re.findall(r"loss=([0-9.]+)", shown)[-1]) < 0.1
    assert len(re.findall(r"Job [0-9]+: cancelled", shown)) == 3
    eventually(cluster.is_clean)
