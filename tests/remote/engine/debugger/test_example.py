"""The notebook that the manual walks through."""

import os
import subprocess
import sys

import pytest

from jupyter_spmd.output.wording import without_colour

from ....harness.paths import EXAMPLES


@pytest.mark.slow
def test_the_nan_is_found_on_rank_2_and_fixed(tmp_path):
    command = [sys.executable, "run_notebook.py", "debugging.ipynb"]
    env = os.environ | {"HOME": str(tmp_path)}
    shown = without_colour(subprocess.check_output(command, cwd=EXAMPLES, env=env, text=True))
    for expected in (
        "[2] step 3 loss=nan\n[0-3] step 4 loss=nan",
        "tensor([ True,  True,  True,  True,  True, False,  True,  True])",
        "[0-1,3] True\n[2]     False",
        "Cell 8 is still running.",
        "Cell 8 was interrupted.",
        "The gradient of the output of embed is not finite (NaN) on rank 2",
        "weight.grad differs: 4 values on ranks 0-3",
        " ms a step more in cell 13, line 6",
    ):
        assert expected in shown
    assert "tensor(True)" in shown.partition("[2] stopped at")[2]
