"""The notebook that iterates on a script."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from ....harness.paths import EXAMPLES


@pytest.mark.slow
def test_the_edit_brings_the_loss_down(tmp_path):
    copy = shutil.copy(EXAMPLES / "script.ipynb", tmp_path)  # as it writes files beside itself
    command = [sys.executable, EXAMPLES / "run_notebook.py", copy]
    shown = subprocess.check_output(command, env=os.environ | {"HOME": str(tmp_path)}, text=True)
    linear, edited, again = map(float, re.findall(r"\[0-3\] step 200 loss=([0-9.]+)", shown))
    assert edited == again < 0.05 < 0.3 < linear
    assert "[0-3] step 500 loss=" in shown.partition("Re-attached.")[2]
