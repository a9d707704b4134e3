import textwrap

import pytest

from ....harness.kernel import Notebook
from ....harness.prelude import PRELUDE

HEADER = "import os, sys, time\nrank = int(os.environ['RANK'])\n"
GROUP = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"


class Project(Notebook):
    def write(self, name, text):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))

    def script(self, body, group=False):
        """Writes s.py, whose body begins on line 3, or with a group on line 5."""
        self.write("s.py", HEADER + GROUP * group + textwrap.dedent(body).lstrip("\n"))


@pytest.fixture(scope="package")
def _project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("scripts"))
    project.run("%allocate nodes=2 procs=2 host=local")
    project.run(PRELUDE)
    project.run("%spmd dist.init_process_group('gloo')")
    yield project
    project.close()


@pytest.fixture
def project(_project):
    """Four ranks on two nodes. Whatever a test's scripts do, their variables and group stay."""
    yield _project
    _project.give_back()
    assert _project.by_rank("total()") == [10.0] * 4
