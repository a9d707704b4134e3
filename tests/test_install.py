"""Installed outside the checkout, with Node.js or without, the package runs the quickstart."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pexpect
import pytest

import jupyter_spmd

from .conftest import unavailable
from .harness.paths import CHECKOUT
from .harness.waiting import PATIENCE_S

EXTENSION = "share/jupyter/labextensions/jupyter-spmd"
WARNING = "comes without its JupyterLab extension"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _default_build(monkeypatch):
    monkeypatch.delenv("SPMD_LABEXTENSION", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)  # A checkout there would hide the install.


@pytest.fixture
def npm():
    return shutil.which("npm") or unavailable("building the JupyterLab extension needs Node.js")


def without_node(folder):
    """An environment whose PATH has every other program."""
    folder.mkdir()
    programs = {p.name: p for place in os.get_exec_path()[::-1] for p in Path(place).glob("*")}
    for name in programs.keys() - {"node", "nodejs", "npm", "npx"}:
        (folder / name).symlink_to(programs[name].absolute())
    return os.environ | {"PATH": str(folder)}


def git_url(folder):
    """Of a repository that holds the working tree, so that uncommitted work is tested too."""
    run("git", "init", "--bare", folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", f"--git-dir={folder}")
    run(*git, f"--work-tree={CHECKOUT}", "add", "--all")
    run(*git, f"--work-tree={CHECKOUT}", "commit", "--message=test")
    return f"git+file://{folder}"


def check_quickstart(python, tmp_path):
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


def test_a_wheel_carries_the_extension_and_the_kernelspec(npm, tmp_path, python_without):
    build = (sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist")
    run(*build, "--sdist", CHECKOUT)
    shutil.unpack_archive(next(tmp_path.glob("dist/*.tar.gz")), tmp_path / "sdist")
    (source,) = (tmp_path / "sdist").iterdir()
    assert not (source / "labextension" / "node_modules").exists()
    run(*build, "--wheel", source, env=without_node(tmp_path / "bin"))
    python = python_without("jupyter_spmd")
    run(python, "-m", "pip", "install", next(tmp_path.glob("dist/*.whl")), cwd=tmp_path)

    prefix = python.parents[1]
    package = json.loads((prefix / EXTENSION / "package.json").read_text())
    assert (prefix / EXTENSION / package["jupyterlab"]["_build"]["load"]).is_file()
    assert package["version"] == jupyter_spmd.__version__
    kernel = json.loads((prefix / "share/jupyter/kernels/spmd/kernel.json").read_text())
    assert (kernel["display_name"], kernel["argv"][0]) == ("Python (SPMD)", "python")
    check_quickstart(python, tmp_path)


@pytest.mark.slow
def test_an_install_from_git_needs_no_node(tmp_path, python_without):
    python = python_without("jupyter_spmd")
    shown, status = pexpect.run(
        f"{python} -m pip install {git_url(tmp_path / 'source')}",
        cwd=tmp_path,
        env=without_node(tmp_path / "bin"),
        timeout=PATIENCE_S,
        withexitstatus=True,
        encoding="utf-8",
    )
    assert status == 0, shown
    assert f"{WARNING}: there is no npm on PATH." in shown
    assert not (python.parents[1] / EXTENSION).exists()
    assert (python.parents[1] / "share/jupyter/kernels/spmd/kernel.json").is_file()
    check_quickstart(python, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "succeeds", "said"),
    [
        ("auto", True, f"{WARNING}: `npm ci"),
        ("require", False, "The JupyterLab extension was not built: `npm ci"),
        ("skip", True, None),
        ("yes", False, "Set it to one of auto, require, skip."),
    ],
)
def test_a_build_where_npm_cannot_get_its_packages(npm, tmp_path, mode, succeeds, said):
    clone = tmp_path / "clone"
    run("git", "clone", git_url(tmp_path / "source").removeprefix("git+"), clone)
    offline = {"npm_config_offline": "true", "npm_config_cache": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target=wheel"],
        cwd=clone,
        env=os.environ | offline | {"SPMD_LABEXTENSION": mode},
        capture_output=True,
        text=True,
        start_new_session=True,  # away from the terminal, which would get the warning too
    )
    assert (done.returncode == 0) == succeeds, done.stderr
    assert said in done.stderr if said else "npm" not in done.stderr
    if succeeds:
        with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
            assert not [name for name in wheel.namelist() if EXTENSION in name]
