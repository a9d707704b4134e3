import collections
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import hypothesis
import pytest

from .harness import cluster as testbed
from .harness.devices import find_gpus
from .harness.gate import Gate
from .harness.kernel import Notebook
from .harness.prelude import PRELUDE
from .harness.waiting import eventually

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

OWN_PYTHON = sysconfig.get_python_version()
SHARED_RANKS = {"_eight_ranks", "_four_ranks", "_apart", "_project", "each_python"}
# The tests that use these start their own kernels or ranks, or train models.
COSTLY_FIXTURES = {"open_notebook", "no_torch", "python_without", "kernel", "simulation", "trainer"}
COSTLY_MARKERS = {"slow", "cluster", "browser", "frameworks", "gpu"}
FAST_TESTS_PER_FILE = 3


def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.keys() if hasattr(item, "callspec") else set()
        for name, marker in (("cluster", "cluster"), ("chromium", "browser"), ("gpus", "gpu")):
            if name in item.fixturenames and name not in parameters:
                item.add_marker(marker)
        if item.path.parent.name == "frameworks":
            item.add_marker("frameworks")
        if "each_python" in item.fixturenames and item.callspec.params["each_python"] != OWN_PYTHON:
            item.add_marker("slow")
    for item in fast_tests(items):
        item.add_marker("fast")


def fast_tests(items):
    """Those that need no kernel, and one case of each file's first tests on shared ranks."""
    chosen = collections.defaultdict(set)
    for item in items:
        fixtures, markers = set(item.fixturenames), {mark.name for mark in item.iter_markers()}
        if fixtures & COSTLY_FIXTURES or markers & COSTLY_MARKERS:
            continue
        if fixtures & SHARED_RANKS:
            names = chosen[item.path]
            if item.originalname in names or len(names) == FAST_TESTS_PER_FILE:
                continue
            names.add(item.originalname)
        yield item


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need_gpus():
    return find_gpus() or pytest.skip("needs a GPU, or the simulated one of `make test-gpu`")


@pytest.fixture(scope="session")
def gpus():
    return need_gpus()


@pytest.fixture(scope="session")
def cluster():
    if reason := testbed.why_unavailable():
        unavailable(reason)
    cluster = testbed.Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def tidy(cluster):
    """Afterwards the cluster has to be as it was. Name it before the notebooks."""
    yield
    eventually(cluster.is_clean)


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or unavailable("the browser tests need chromium on PATH")


@pytest.fixture
def labextension():
    if not Path(sys.prefix, "share/jupyter/labextensions/jupyter-spmd").exists():
        unavailable("the JupyterLab extension is not installed; building it needs Node.js")


@pytest.fixture
def open_notebook(tmp_path):
    """Opens notebooks that share a home folder, and releases what they hold afterwards."""
    opened = []

    def open_one(*arguments, **options):
        opened.append(Notebook(tmp_path, *arguments, **options))
        return opened[-1]

    yield open_one
    for notebook in opened:
        notebook.close()


@pytest.fixture
def notebook(open_notebook):
    return open_notebook()


def two_local_nodes(home, procs):
    notebook = Notebook(home)
    notebook.run(f"%allocate nodes=2 procs={procs} host=local")
    yield notebook
    notebook.close()


@pytest.fixture(scope="session")
def _eight_ranks(tmp_path_factory):
    yield from two_local_nodes(tmp_path_factory.mktemp("shared"), procs=4)


@pytest.fixture
def eight(_eight_ranks):
    """A notebook with eight local ranks on two nodes, shared by the tests that leave it whole."""
    return _eight_ranks


@pytest.fixture(scope="session")
def _four_ranks(tmp_path_factory):
    yield from two_local_nodes(tmp_path_factory.mktemp("four"), procs=2)


@pytest.fixture
def bare(_four_ranks):
    """Four shared ranks on two nodes, with no variables from earlier tests and no group."""
    notebook = _four_ranks
    notebook.give_back()
    if notebook.start("%spmd %reset -f").finish().error_name:  # some are dead or busy
        notebook.run("%spmd_restart")
    notebook.run(PRELUDE)
    return notebook


@pytest.fixture
def four(bare):
    bare.run("%spmd dist.init_process_group('gloo'); world = id(dist.group.WORLD)")
    return bare


@pytest.fixture(scope="module", params=["3.10", "3.11", "3.12", "3.13", "3.14"])
def each_python(request, tmp_path_factory):
    """A notebook with one rank, on each Python in turn. Only the tests' own has torch."""
    found = [Path(sys.prefix, "bin", f"python{request.param}")]
    found.append(Path(sys.prefix, request.param, "bin", "python"))
    if not (python := next(filter(Path.exists, found), None)):
        pytest.skip(f"`make test-slow` found no Python {request.param}")
    notebook = Notebook(tmp_path_factory.mktemp("python"))
    assert f"({request.param}." in notebook.run(f"%allocate host=local python={python}").text
    yield notebook
    notebook.close()


@pytest.fixture
def no_torch(tmp_path_factory, monkeypatch):
    """Hides torch from the kernels and local ranks that a test starts, which saves seconds."""
    folder = tmp_path_factory.mktemp("no-torch")
    (folder / "sitecustomize.py").write_text(testbed.HIDE_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def python_without(tmp_path):
    """Makes a real interpreter that has this one's packages, but for the one named."""

    def make(package):
        folder = tmp_path / f"without-{package}"
        venv.create(folder, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.removeprefix("_editable_impl_").lstrip("_").startswith(package):
                (site / entry.name).symlink_to(entry)
        return folder / "bin" / "python"

    return make


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()  # or a failed test would leave shared ranks waiting
