"""What every transport promises."""

import hashlib
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jupyter_spmd.transport import shell as shells
from jupyter_spmd.transport import subprocess_stream
from jupyter_spmd.transport.base import TransportError
from jupyter_spmd.transport.factory import make_transport
from jupyter_spmd.transport.shell import Result, Shell
from jupyter_spmd.transport.ssh import openssh

from ..harness.logins import Typist
from ..harness.waiting import PATIENCE_S, eventually

NOISE = random.Random(0).randbytes(2**20) + b"\n~.\n\r\n\x03\x04"

GREET_AND_ECHO = """
import contextlib, socket
server, heard = socket.create_server(("127.0.0.1", 0)), False
print(server.getsockname()[1], flush=True)
while not heard:  # a transport may try the port first
    with contextlib.suppress(OSError), server.accept()[0] as peer:
        peer.sendall(b"hello")
        while data := peer.recv(65536):
            heard = True
            peer.sendall(data)
print("ended", flush=True)
"""


@pytest.fixture(
    params=[
        "local",
        *(
            pytest.param(name, marks=pytest.mark.cluster)
            for name in ("paramiko", "openssh", "openssh as on Windows")
        ),
    ]
)
def transport(request, closing, monkeypatch):
    if "Windows" in request.param:
        monkeypatch.setattr(openssh, "_CAN_SHARE", False)
        monkeypatch.setattr(subprocess_stream, "_INHERITS_SOCKETS", False)
    host = config = None
    if request.param != "local":
        host, config = "testbed", str(request.getfixturevalue("cluster").ssh_config)
    transport = closing(make_transport(host, config, request.param.split()[0], Typist()))
    transport.log_in()
    return transport


@pytest.fixture
def shell(transport, closing):
    return closing(Shell(transport))


def read(stream, size):
    data = b""
    while len(data) < size:
        more = stream.recv(size - len(data))
        assert more, data
        data += more
    return data


def read_line(stream):
    line = b""
    while not line.endswith(b"\n"):
        line += read(stream, 1)
    return line.decode().strip()


def echoes(stream):
    with ThreadPoolExecutor() as pool:
        pool.submit(stream.sendall, NOISE)
        return read(stream, len(NOISE)) == NOISE


def test_commands_give_their_status_and_both_outputs_to_any_thread(shell):
    assert shell.run("echo 'é $x'; echo err >&2; exit 3") == Result(3, "é $x\nerr\n")
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda n: (shell.run(f"echo {n}").output, shell.close())[0], range(4))
        assert list(results) == [f"{n}\n" for n in range(4)]


def test_a_stream_is_binary_safe_and_closing_it_ends_a_read(transport):
    stream = transport.open_shell()
    stream.sendall(b"echo started >&2; exec cat\n")
    assert read_line(stream) == "started"
    assert echoes(stream)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(stream.recv, 1)
        eventually(reading.running)
        stream.close()
        assert isinstance(reading.exception(PATIENCE_S), OSError) or reading.result() == b""
    with pytest.raises((OSError, EOFError)):
        stream.sendall(b"x")


def test_a_route_carries_bytes_and_a_refused_one_harms_nothing(transport, closing):
    server = closing(transport.open_shell())
    server.sendall(f"exec {sys.executable} -S -c '{GREET_AND_ECHO}'\n".encode())
    port = int(read_line(server))
    with pytest.raises(TransportError, match=f"127.0.0.2:{port}"):
        transport.route("127.0.0.2", port)
    with socket.create_connection(transport.route("127.0.0.1", port)) as connection:
        assert read(connection, 5) == b"hello"
        assert echoes(connection)
    assert read_line(server) == "ended"


def test_closing_a_shell_ends_its_bash(shell):
    first = shell.run("echo $$").output.strip()
    shell.close()
    eventually(lambda: shell.run(f"kill -0 {first}").status)


def test_a_lost_or_stuck_shell_leaves_other_streams_alone(transport, shell, closing, monkeypatch):
    other = closing(transport.open_shell())
    other.sendall(b"echo $$\n")
    other_pid = read_line(other)
    with pytest.raises(TransportError, match="was lost"):
        shell.run("kill -9 $$")
    assert shell.run("true").status == 0
    with monkeypatch.context() as patch:
        patch.setattr(shells, "_COMMAND_TIMEOUT_S", 0.2)
        with pytest.raises(TransportError, match="gave no answer"):
            shell.run(f"tail --pid={other_pid} -s 0.1 -f /dev/null")
    transport.log_in()
    other.sendall(b"echo alive\n")
    assert read_line(other) == "alive"
    assert shell.run("echo again").output == "again\n"


def test_a_closed_transport_can_log_in_again(transport, shell):
    assert shell.run("true").status == 0
    assert transport.answers()
    transport.close()
    assert shell.run("echo back").output == "back\n"


def test_a_command_gets_its_data_whole_and_what_it_leaves_unread_is_not_run(shell):
    digest = hashlib.sha256(NOISE).hexdigest()
    assert shell.run("sha256sum", NOISE) == Result(0, f"{digest}  -\n")
    assert shell.run("echo no >&2; exit 3", b"\necho ran\n" * 50_000) == Result(3, "no\n")
    assert shell.run("echo next") == Result(0, "next\n")
