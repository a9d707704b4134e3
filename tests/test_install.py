"""Installed outside the checkout, the package runs the quickstart."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT)  # by way of the sdist
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository that holds the working tree, so that uncommitted work is tested too."""
    run("git", "init", "--bare", folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", f"--git-dir={folder}")
    run(*git, f"--work-tree={CHECKOUT}", "add", "--all")
    run(*git, f"--work-tree={CHECKOUT}", "commit", "--message=test")
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_quickstart_runs(source, tmp_path, python_without):
    python = python_without("jupyter_spmd")
    run(python, "-m", "pip", "install", source(tmp_path / "source"), cwd=tmp_path)
    where = run(python, "-c", "import jupyter_spmd; print(jupyter_spmd.__file__)", cwd=tmp_path)
    assert where.startswith(str(tmp_path))

    examples = shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    env = os.environ | {"HOME": str(tmp_path)}
    shown = run(python, "run_notebook.py", "quickstart.ipynb", cwd=examples, env=env)
    for expected in (
        f"Python   {python}",
        "[0-7] sum of ranks: 28.0",
        "[0-7] step 50 loss=0.000",
        "The cell failed on rank 6",
        "p batch.shape\ntorch.Size([4, 15])",
        "was released",
    ):
        assert expected in shown
