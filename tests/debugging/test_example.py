"""The notebook that the manual walks through."""

import os
import subprocess
import sys
from pathlib import Path

from jupyter_spmd.output.wording import without_colour

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_nan_is_found_on_rank_2_and_fixed(tmp_path):
    command = [sys.executable, "run_notebook.py", "debugging.ipynb"]
    env = os.environ | {"HOME": str(tmp_path)}
    shown = without_colour(subprocess.check_output(command, cwd=EXAMPLES, env=env, text=True))
    for expected in (
        "[2] step 3 loss=nan\n[0-3] step 4 loss=nan",
        "(rank 2) ipdb> p rows.isfinite().all()\ntensor(True)",
        "[0-1,3] True\n[2]     False",
        "(rank 2) ipdb> p standardise(shard[3]).isfinite().all()\ntensor(True)",
        "Cell 8 runs on, on ranks 0-3.",
        "Cell 8 was interrupted.",
    ):
        assert expected in shown
