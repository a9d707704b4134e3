"""`%spmd_forward`, to servers that local ranks run."""

import os
import re
import socket
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from jupyter_spmd.protocol.streams import StreamCredit, StreamData
from jupyter_spmd.transfer import streams

from ...harness.waiting import eventually
from .servers import SERVE, connect, echo, forward, get, is_closed
from .trees import drafts, sparse


def start_servers(notebook):
    notebook.run(f"{SERVE}\nserver = serve()")
    return notebook.by_rank("server.server_address[1]")


@pytest.fixture
def ports(site):
    """By rank, the port of its server."""
    yield start_servers(site.notebook)
    site.notebook.run("%spmd_forward stop\n%spmd server.shutdown(); server.server_close()")


def test_forwards_are_opened_once_listed_and_stopped(site, ports):
    notebook = site.notebook
    first, second = forward(notebook, ports[0]), forward(notebook, f"{ports[1]} rank=1")
    assert (get(first), get(second)) == ("rank 0", "rank 1")
    url = notebook.value(f"jupyter_spmd.current().forward({ports[0]}, quiet=True)")
    assert (url, forward(notebook, ports[0])) == (f"http://127.0.0.1:{first}", first)
    assert len(notebook.run("%spmd_forward").text.splitlines()) == 2
    listening = {c.laddr.ip for c in psutil.net_connections() if c.laddr and c.laddr.port == first}
    assert listening == {"127.0.0.1"}

    with connect(first) as idle:
        assert get(first) == "rank 0"  # so the idle one has been accepted too
        assert notebook.run(f"%spmd_forward {ports[0]} stop").text == f"Closed {url}"
        assert idle.recv(1) == b""
    assert (is_closed(first), get(second)) == (True, "rank 1")
    assert notebook.run(f"%spmd_forward stop {ports[0]}").text == "No such port is forwarded."


def test_many_connections_with_large_and_half_closed_requests(site, ports):
    port = forward(site.notebook, ports[0])
    requests = [os.urandom(size) for size in (20 * 2**20, 0, *range(1, 200_000, 1000))]
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(lambda data: echo(port, data), requests)) == requests


def test_readers_that_stall_hold_up_only_their_own_server(site, ports):
    def flooded():
        return site.notebook.by_rank("server.flooded")[0]

    port = forward(site.notebook, ports[0])
    stalled = [connect(port) for _ in range(3)]
    for connection in stalled:
        connection.sendall(b"flood\n")
    eventually(lambda: flooded() == flooded() > 3 * streams.UNREAD_BYTES)
    assert echo(port, data := os.urandom(5 * 2**20)) == data
    assert flooded() < 100 * 2**20  # mostly the buffers of TCP
    with stalled[0].makefile("rb") as reader:
        assert reader.read(40 * 2**20) == bytes(40 * 2**20)
    for connection in stalled:
        connection.close()
    eventually(lambda: site.notebook.by_rank("server.floods_ended")[0] == 3)


def test_all_streams_together_put_a_bounded_amount_in_the_link():
    sent = []
    ends = streams.Streams(lambda message, data: sent.append(len(data)))
    opened = [ends.open(0, str(name)) for name in range(8)]
    with ThreadPoolExecutor(len(opened)) as pool:
        writes = [pool.submit(stream.write, bytes(streams.UNREAD_BYTES)) for stream in opened]
        eventually(lambda: sum(sent) >= streams.IN_FLIGHT_BYTES)
        ends.deliver(StreamCredit(node=0, stream="unknown", arrived=2**30), b"")
        ends.deliver(StreamData(node=0, stream="unknown"), b"stale")
        assert sum(sent) == ends.in_flight == streams.IN_FLIGHT_BYTES
        ends.break_all("gone")
    assert sum(isinstance(write.exception(), streams.StreamBroken) for write in writes) >= 7
    assert ends.in_flight == 0


@pytest.mark.slow
def test_a_server_that_has_gone_or_is_late(site, ports):
    notebook, port = site.notebook, forward(site.notebook, ports[0])
    notebook.run("%spmd ranks=0 server.shutdown(); server.server_close()")
    with pytest.raises(urllib.error.HTTPError, match="502") as page:
        get(port)
    assert f"nothing is listening on port {ports[0]}" in page.value.read().decode()
    message = notebook.refuse(f"%spmd_forward {ports[0]}")
    assert f"nothing is listening on port {ports[0]}. Start the server there" in message

    cell = notebook.start(f"%spmd_forward {ports[0]}")
    cell.until(lambda cell: cell.text.startswith("Waiting for a server"))
    with socket.create_server(("127.0.0.1", ports[0])):
        assert f"127.0.0.1:{port}" in cell.finish().text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0", "0 is not a port"),
        ("70000", "70000 is not a port"),
        ("tensorboard", "'tensorboard' is not a port's number"),
        ("1 2", "one port at a time"),
        ("6006 rank=9", "rank 9"),
    ],
)
def test_bad_lines(site, line, message):
    assert message in site.notebook.refuse(f"%spmd_forward {line}")


@pytest.mark.slow
@pytest.mark.usefixtures("no_torch")
def test_streams_end_with_control_a_node_or_the_allocation(open_notebook, tmp_path):
    def fetch(notebook, rank):
        cell = notebook.start(f"%spmd_fetch big copy rank={rank}")
        return cell.until(lambda cell: cell.text.startswith("Fetching"))

    allocate = "%allocate host=local nodes=2 procs=1 name=both"
    sparse(tmp_path / "big", 2**30)
    first, second = open_notebook(), open_notebook("second.ipynb")
    first.run(allocate)
    ports = start_servers(first)
    old_port, cell = forward(first, ports[0]), fetch(first, 0)
    second.run(allocate)
    assert "Another notebook took control" in cell.finish().error
    assert "Another notebook has taken control" in first.refuse("%spmd_sync")
    with pytest.raises(urllib.error.HTTPError, match="502"):
        get(old_port)
    port = forward(second, ports[0])
    assert get(port) == "rank 0"

    agent = psutil.Process(second.by_rank("__import__('os').getppid()")[1]).parent()
    cell = fetch(second, 1)
    agent.kill()
    assert re.match(r"SpmdError: The agent on \S+ was lost", cell.finish().error)
    assert "was lost" in second.refuse("%spmd_fetch big rank=1")
    assert not drafts(tmp_path)
    assert not (tmp_path / "copy").exists()

    second.start("%deallocate").finish()
    assert is_closed(port)
