"""Files and ports on the test cluster, whose nodes have a shared home and a /tmp each."""

import hashlib
import os
import socket

import pytest

from ...harness.waiting import eventually
from ..connection.faults import drop_logins
from .servers import SERVE, echo, forward, get, is_closed
from .trees import read, sparse, write


@pytest.fixture
def notebook(cluster, open_notebook, tmp_path):
    (tmp_path / "project").mkdir()
    notebook = open_notebook()
    notebook.run("%cd project")
    yield notebook
    notebook.close()
    eventually(cluster.is_clean)


def test_a_shared_folder_is_written_once_and_ports_are_the_nodes_own(notebook, cluster, tmp_path):
    notebook.run(f"%allocate {cluster.options} nodes=2 procs=1 {cluster.without_torch}")
    write(tmp_path / "project", {"synced/model.py": "SIZE = 3"})
    try:
        assert notebook.run("%spmd_sync synced").text == (
            "Copied 1 file (8 B) to /home/spmd/synced on node1, node2 (shared): model.py\n"
            "The ranks work in your home folder. For another, pass cwd= to %allocate."
        )
        assert notebook.by_rank("__import__('synced.model').model.SIZE") == [3, 3]
    finally:
        cluster.shell("rm -rf synced")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    notebook.run(f"{SERVE}\nserver = serve(socket.gethostname() if rank else 'localhost', {port})")
    assert forward(notebook, port) == port
    other = forward(notebook, f"{port} rank=1")
    assert (get(port), get(other)) == ("rank 0", "rank 1")

    job = notebook.value("jupyter_spmd.current().job")
    notebook.run("%spmd !truncate --size=1G /tmp/big")
    cell = notebook.start("%spmd_fetch /tmp/big").until(lambda cell: "Fetching" in cell.text)
    cluster.shell(f"scancel {job}")
    assert cell.finish().error.startswith(f"SpmdError: Job {job} on testbed has ended")
    assert os.listdir(tmp_path / "project") == ["synced"]
    eventually(lambda: is_closed(port) and is_closed(other))


@pytest.mark.slow
def test_nodes_own_disks_where_ssh_forwarding_is_forbidden(notebook, cluster, tmp_path):
    def on_nodes(script):
        for node in ("node1", "node2"):
            cluster.as_root(node, script)

    here, login = tmp_path / "project", f"host=testbed-hardened ssh_config={cluster.ssh_config}"
    on_nodes("mkdir -p /tmp/small && mount -t tmpfs -o size=8m,mode=1777 tmpfs /tmp/small")
    try:
        notebook.run(f"%allocate {login} nodes=2 procs=1 cwd=/tmp/small {cluster.without_torch}")
        write(here, {"data": "old"})
        assert "on node1, node2 (2 separate folders)" in notebook.run("%spmd_sync").text

        sparse(here / "data", 9 * 2**20)
        message = notebook.refuse("%spmd_sync")
        assert "node1: /tmp/small/data cannot be written (No space left on device)" in message
        notebook.run("%spmd import os; open('out', 'w').write(f'rank {rank}')")
        eventually(lambda: notebook.by_rank("sorted(os.listdir())") == [["data", "out"]] * 2)
        notebook.run("%spmd_fetch . back rank=1")
        assert read(here / "back") == {"data": "old", "out": "rank 1"}

        notebook.run(f"{SERVE}\nserver = serve()")
        port = forward(notebook, f"{notebook.by_rank('server.server_address[1]')[1]} rank=1")
        assert echo(port, data := os.urandom(5 * 2**20)) == data

        notebook.run("%spmd ranks=0 !head -c 40M /dev/urandom >/tmp/noise; md5sum /tmp/noise >sum")
        cell = notebook.start("%spmd_fetch /tmp/noise\n%spmd_fetch sum")
        cell.until(lambda cell: "Fetching" in cell.text)
        drop_logins(cluster)
        assert (cell.finish().error, "Reconnected" in cell.text) == ("", True)
        assert hashlib.md5((here / "noise").read_bytes()).hexdigest() in (here / "sum").read_text()
        assert get(port) == "rank 1"
    finally:
        on_nodes("umount --lazy /tmp/small && rm -rf /tmp/small /tmp/noise")
