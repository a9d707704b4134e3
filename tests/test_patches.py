"""What we replace in torch, IPython and Python is still there to be replaced."""

import pytest

from jupyter_spmd.notebook.patches import Kernel
from jupyter_spmd.patching import Patch
from jupyter_spmd.remote.engine.patches import Ipython, Python, Torch

from .harness.paths import CHECKOUT

PATCHES = [*Python, *Ipython, *Torch, *Kernel]


def test_these_are_all_the_lists():
    assert set(Patch.__subclasses__()) == {Python, Ipython, Torch, Kernel}


@pytest.mark.parametrize("patch", PATCHES, ids=str)
def test_each_target_exists(patch):
    owner, name = patch.locate()
    assert callable(owner[name] if isinstance(owner, dict) else getattr(owner, name))


def test_each_is_applied_somewhere():
    source = "".join(path.read_text() for path in (CHECKOUT / "jupyter_spmd").rglob("*.py"))
    assert [patch for patch in PATCHES if str(patch) not in source] == []
