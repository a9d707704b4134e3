import uuid

import pytest

from ...harness.gate import Gate
from ...harness.waiting import eventually


@pytest.fixture
def allocate(cluster):
    """Makes an %allocate line for an alias. Afterwards the cluster has to be as it was."""

    def line(alias="testbed", torch=False):
        options = f"host={alias} ssh_config={cluster.ssh_config}"
        return f"%allocate {options}" if torch else f"%allocate {options} {cluster.without_torch}"

    yield line
    eventually(cluster.is_clean)


@pytest.fixture
def notebook(allocate, open_notebook):
    return open_notebook()


class ClusterGate(Gate):
    def __init__(self, cluster, name):
        super().__init__(cluster.home / name)
        self.wait = self.wait.replace(str(cluster.home), "/home/spmd")
        (cluster.home / name).mkdir()


@pytest.fixture
def gate(cluster):
    gate = ClusterGate(cluster, f"gate-{uuid.uuid4().hex}")
    yield gate
    gate.open()
