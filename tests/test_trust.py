"""Other users of a shared machine can neither run code on the ranks nor read the secret."""

import json

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from jupyter_spmd.client.connection import HubConnection, LinkLost
from jupyter_spmd.protocol import link, messages
from jupyter_spmd.protocol.codec import encode


@pytest.fixture
def folder(eight):
    (found,) = (eight.home / ".jupyter_spmd" / "allocations").iterdir()
    return found


@pytest.fixture
def address(folder):
    return "127.0.0.1", json.loads((folder / "hub.json").read_text())["port"]


@pytest.fixture
def secret(folder):
    return json.loads((folder / "secrets.json").read_text())["key"]


def test_the_secret_opens_the_hub_and_another_does_not(address, secret):
    connection = HubConnection(address, secret)
    assert len(connection.call(messages.GetStatus(), messages.StatusReport).ranks) == 8
    connection.close()
    with pytest.raises(LinkLost):
        HubConnection(address, "0" * 64).call(messages.GetStatus(), messages.StatusReport)


@pytest.mark.parametrize("knows_the_hubs_key", [False, True])
def test_a_peer_without_the_secret_is_turned_away(eight, address, secret, knows_the_hubs_key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        if knows_the_hubs_key:
            peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
            peer.curve_serverkey = link._key_pair(secret, b"server")[0]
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
