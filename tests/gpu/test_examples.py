"""The examples on GPU ranks: as they are written, and on two nodes with another %allocate line."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jupyter_spmd.options.profiles import FILES_VARIABLE
from jupyter_spmd.output.wording import without_colour

from ..conftest import unavailable
from ..frameworks.conftest import OFFLINE
from ..harness.devices import PYTHON, ranks_python
from ..harness.paths import EXAMPLES

MODELS = Path(PYTHON).parents[1] / "huggingface"  # where the cluster's nodes see it too
# Each example's ranks, and what it has to show.
EXPECTED = {
    "quickstart": (
        8,
        [r"\[0-7\] sum of ranks: 28.0", r"step 50 loss=0\.000", r"torch.Size\(\[4, 15\]\)"],
    ),
    "debugging": (
        4,
        [
            r"\[2\] step 3 loss=nan\n\[0-3\] step 4 loss=nan",
            r"\[0-1,3\] True\n\[2\]     False",
            r"(?s)\[2\] stopped at.*tensor\(True, device='cuda:\d'\).*Cell 8 was interrupted",
        ],
    ),
    "script": (4, [r"(?s)Re-attached.*\[0-3\] step 500 loss=0\.0"]),
    "parallelism": (
        4,
        [
            r"(?s)ddp on 1: loss=(\d\.\d)(.*(pipeline|tensor_parallel|fsdp2) on 4: loss=\1){3}",
            r"\[0-3\] 5 calls of c10d::_?reduce_scatter",
        ],
    ),
    "generators": (4, [r"(?s)a bug in the reward.*Ran after step.*\[2-3\] 'rank'"]),
    "fine_tuning": (
        2,
        [r"\(4, \{'text': None\}\)", r"\[0-1\] optimizer steps: 8\n\[0-1\] checksum: -?[\d.]+\n"],
    ),
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in EXPECTED]


def model_variables():
    fetch = (
        "from transformers import AutoModelForCausalLM as model, AutoTokenizer as tokenizer\n"
        "for each in (model, tokenizer): each.from_pretrained('distilbert/distilgpt2')"
    )
    variables = OFFLINE | {"HF_HOME": str(MODELS)}
    env = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    if subprocess.run([PYTHON, "-c", fetch], env=env, capture_output=True).returncode:
        unavailable("the ranks need transformers and distilgpt2, which `make test-all` fetches")
    subprocess.run(["chmod", "-R", "a+rX", MODELS], check=True)
    return variables | {"HF_HUB_OFFLINE": "1"}


def variables_for(name, gpus):
    return gpus.variables | (model_variables() if name == "fine_tuning" else {})


def run_example(name, folder, *arguments, **variables):
    copy = shutil.copy(EXAMPLES / f"{name}.ipynb", folder)  # as some write files beside themselves
    command = [sys.executable, EXAMPLES / "run_notebook.py", copy, *arguments]
    env = os.environ | {"HOME": str(folder)} | variables
    done = subprocess.run(command, env=env, text=True, capture_output=True)
    shown = without_colour(done.stdout)
    assert done.returncode == 0, shown[-5000:] + done.stderr
    assert re.search(r"Devices +\d GPUs? per node", shown), shown
    for pattern in EXPECTED[name][1]:
        assert re.search(pattern, shown), f"{pattern} is not in\n{shown}"


@pytest.mark.parametrize("name", ["quickstart", *SLOW[1:]])
def test_as_it_is_written(gpus, tmp_path, name):
    if gpus.are_shared_by(ranks := EXPECTED[name][0]):
        pytest.skip(f"needs {ranks} GPUs")
    settings = {"host": "local", "python": PYTHON}
    settings |= {f"env.{key}": str(value) for key, value in variables_for(name, gpus).items()}
    lines = ['default = "gpus"', "[profiles.gpus]"]
    lines += (f"{key} = {json.dumps(value)}" for key, value in settings.items())
    (profile := tmp_path / "gpus.toml").write_text("\n".join(lines))
    run_example(name, tmp_path, **{FILES_VARIABLE: str(profile)})


@pytest.mark.parametrize("name", [SLOW[0], "debugging", *SLOW[2:]])
def test_on_two_nodes(gpus, cluster, tmp_path, name):
    if not gpus.is_simulated:
        pytest.skip("the test cluster's nodes have no real GPUs")
    shape = f"nodes=2 gpus={EXPECTED[name][0] // 2}"
    options = f"{shape} {cluster.options} {ranks_python(variables_for(name, gpus))}"
    run_example(name, tmp_path, "--allocate", options)
