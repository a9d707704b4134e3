"""Other users of a shared machine can neither run code on the ranks nor read the secret."""

import itertools
import json
import random
import secrets
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from jupyter_spmd.client.connection.link_state import LinkMachine
from jupyter_spmd.client.connection.requests import HubConnection, LinkLost
from jupyter_spmd.protocol import curve, messages
from jupyter_spmd.protocol.codec import decode, encode
from jupyter_spmd.transport.base import Route

from .harness.waiting import eventually


def folder_of(notebook):
    (found,) = (notebook.home / ".jupyter_spmd" / "allocations").iterdir()
    return found


@pytest.fixture
def folder(eight):
    return folder_of(eight)


@pytest.fixture
def address(folder):
    return "127.0.0.1", json.loads((folder / "hub.json").read_text())["port"]


@pytest.fixture
def secret(folder):
    return json.loads((folder / "secrets.json").read_text())["key"]


def test_the_secret_opens_the_hub_and_another_does_not(address, secret):
    def ask(secret):
        waiter = SimpleNamespace(ui=None, attend=lambda: False)
        with closing(HubConnection(Route(address), secret, LinkMachine(), None, waiter)) as hub:
            return hub.call(messages.GetStatus(), messages.StatusReport)

    assert len(ask(secret).ranks) == 8
    with pytest.raises(LinkLost):
        ask("0" * 64)


@pytest.mark.parametrize("knows_the_hubs_key", [False, True])
def test_a_peer_without_the_secret_is_turned_away(eight, address, secret, knows_the_hubs_key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        if knows_the_hubs_key:
            peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
            peer.curve_serverkey = curve._key_pair(secret, b"server")[0]
        outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with peer.get_monitor_socket(outcomes) as monitor:
            peer.connect("tcp://{}:{}".format(*address))
            peer.send(encode(messages.Attach()))
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
    assert eight.by_rank("rank") == list(range(8))


def test_the_secret_is_in_one_private_file(eight, folder, secret):
    for path in (folder.parents[1], folder, folder / "secrets.json", folder / "journal.jsonl"):
        assert path.stat().st_mode & 0o077 == 0, path
    assert [f.name for f in folder.iterdir() if secret in f.read_text()] == ["secrets.json"]
    script = psutil.Process(int(eight.value("jupyter_spmd.current().job")))
    for process in script.children(recursive=True):
        assert secret not in str((process.cmdline(), process.environ()))


def listening_ports(processes):
    sockets = (each for process in processes for each in process.net_connections("inet"))
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_only_the_hub_and_torchs_store_listen_and_locally_on_loopback(bare):
    bare.run("%spmd_restart")  # so that no process group is left
    hub = json.loads((folder_of(bare) / "hub.json").read_text())["port"]
    store = int(bare.by_rank("__import__('os').environ['MASTER_PORT']")[0])
    script = psutil.Process(int(bare.value("jupyter_spmd.current().job")))
    ours = listening_ports(script.children(recursive=True))
    assert ours == {("127.0.0.1", hub), ("127.0.0.1", store)}


ZMTP_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(20, b"\0") + bytes(32)
GARBAGE = [
    b"GET / HTTP/1.1\r\n\r\n",
    random.Random(0).randbytes(2**20),
    b"\xff" * 64,
    ZMTP_GREETING + b"\x06" + (2**62).to_bytes(8, "big"),  # announces a frame of that length
    ZMTP_GREETING + b"\x04\x05hello",
    b"\x01\x00" + encode(messages.Release()),  # as the oldest ZeroMQ would begin
]


def test_garbage_on_either_port_harms_nothing_and_learns_nothing(four):
    hub = json.loads((folder_of(four) / "hub.json").read_text())["port"]
    store = int(four.by_rank("__import__('os').environ['MASTER_PORT']")[0])
    for port, garbage in itertools.product((hub, store), GARBAGE):
        answer = b""
        with socket.create_connection(("127.0.0.1", port)) as peer, suppress(OSError):
            peer.sendall(garbage)
            peer.shutdown(socket.SHUT_WR)
            while data := peer.recv(2**16):
                answer += data
        assert len(answer) <= len(ZMTP_GREETING) + 40  # a greeting, and perhaps a refusal
    with ExitStack() as silent:
        for _ in range(200):
            silent.enter_context(socket.create_connection(("127.0.0.1", hub)))
        four.run("%spmd dist.barrier(dist.new_group())")


def test_nonsense_from_a_peer_with_the_secret_costs_only_its_connection(eight, address, secret):
    nonsense = [
        [b"\xff not json"],
        [b'{"type": "Unheard", "number": 1}\n'],
        [b'{"type": "Follow", "number": 1, "task": -5}\n'],
        [b'{"type": "Join", "number": 1}\n'],
        [b"[" * 100_000],
        [b"", b"not a stamp", b"more"],
    ]
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        with curve.connect(peer, address, secret, curve.NODE_PATIENCE_S) as dropped:
            for parts in nonsense:
                peer.send_multipart(parts)
            replies = [decode(peer.recv()).message for _ in nonsense[:-1]]
            assert all(isinstance(reply, messages.Refused) for reply in replies)
            peer.send(bytes(curve.MAX_FRAME_BYTES + 1))
            dropped.recv_multipart()
        peer.linger = 0
    assert eight.by_rank("rank") == list(range(8))


@pytest.mark.parametrize(
    "alias", ["testbed", pytest.param("testbed-hardened", marks=pytest.mark.slow)]
)
def test_other_users_of_a_cluster_see_no_secret(cluster, open_notebook, alias):
    notebook, token = open_notebook(), "token-" + secrets.token_hex(8)
    kernel = psutil.Process(notebook.value("__import__('os').getpid()"))
    its_own_ports = listening_ports([kernel])
    cluster.shell("mkdir -p -m 755 open-to-all")
    options = f"host={alias} ssh_config={cluster.ssh_config} state_dir=~/open-to-all"
    banner = notebook.run(f"%allocate {options} nodes=2 env.HF_TOKEN={token}").text
    assert notebook.by_rank("__import__('os').environ['HF_TOKEN']") == [token] * 2
    assert listening_ports([kernel, *kernel.children(recursive=True)]) == its_own_ports

    (file,), (job,) = cluster.secrets(), cluster.jobs()
    hidden = (token, json.loads(file.read_text())["key"])
    public = [
        banner,
        *cluster.user_processes(),
        *(str(process.cmdline()) for process in kernel.children(recursive=True)),
        cluster.shell(f"scontrol -dd show job {job}; scontrol write batch_script {job} -"),
        cluster.shell("scontrol show step; env"),
    ]
    assert not [text for text in public for secret in hidden if secret in text]
    for secret in hidden:
        holders = subprocess.run(
            ["grep", "-rlFD", "skip", secret, cluster.state], capture_output=True
        )
        assert holders.stdout.decode().split() == [str(file)]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (file, *file.parents[:2]))
    notebook.run("%deallocate")
    eventually(cluster.is_clean)
