"""Large transfers over a Unix socket, over TLS, and over TLS that the hub relays."""

import contextlib
import socket
from dataclasses import replace

import pytest

from jupyter_spmd.client.variables.direct import make_identity
from jupyter_spmd.transfer.direct import DirectConnection, Listener, enter_nearby

from ...test_trust import GARBAGE
from .watching import WATCH

SIZE = 24 * 2**20
CHECKSUM = "__import__('zlib').crc32(bulk)"


@pytest.fixture
def going(eight):
    def go(way):
        eight.run(WATCH)
        eight.run(f"""
            ranks, bulk = jupyter_spmd.current(), bytearray(os.urandom({SIZE}))
            usual, ranks._connector = ranks._connector, type(ranks._connector)(ranks._node_streams)
            ranks._connector.is_nearby = {way == "unix"}
            ranks._connector.is_firewalled = {way == "hub"}
            %spmd bulk = b''
        """)
        return eight

    yield go
    eight.run("ranks._connector = usual\n%spmd del bulk")


@pytest.mark.parametrize(("way", "copies"), [("unix", 8), ("tls", 1), ("hub", 1)])
def test_the_bytes_leave_once_and_an_interrupt_changes_nothing(going, way, copies):
    notebook = going(way)
    notebook.run("import signal\ndef interrupt(): os.kill(os.getpid(), signal.SIGINT)")
    stopped = notebook.start("with watched(interrupt): ranks.push({'bulk': bulk})").finish()
    assert "nothing was changed" in stopped.error
    assert notebook.by_rank("len(bulk)") == [0] * 8

    notebook.run("with watched() as seen: ranks.push({'bulk': bulk})\nbulk.append(bulk.pop())")
    assert notebook.by_rank(CHECKSUM) == [notebook.value(CHECKSUM)] * 8
    by_hub, directly = notebook.value("seen.by_hub, seen.directly")
    assert directly / SIZE == pytest.approx(copies, rel=0.2 if copies > 1 else 0.01)
    assert by_hub / SIZE == pytest.approx(int(way == "hub"), abs=0.02)

    stopped = notebook.start("with watched(interrupt): ranks.pull('bulk', rank=5)").finish()
    assert "nothing was changed" in stopped.error
    notebook.run("with watched() as seen: back = ranks.pull('bulk', rank=5)")
    assert notebook.value("back == bulk, seen.by_hub > 2**20") == (True, way == "hub")


@pytest.mark.parametrize("opens_again", [True, False])
def test_a_broken_connection_is_opened_again_or_the_hub_takes_over(going, opens_again):
    notebook = going("tls")
    notebook.run(f"""
        def cut():
            seen.direct.break_off()
            if not {opens_again}:
                held.routes.route_to = mock.Mock(side_effect=ConnectionError)
        with watched(cut) as seen: ranks.push({{"bulk": bulk}})
        pushed = seen
        vars(held.routes).pop("route_to", None)
        with watched(cut) as seen: back = ranks.pull("bulk", rank=0)
        vars(held.routes).pop("route_to", None)
    """)
    assert notebook.by_rank(CHECKSUM) == [notebook.value("zlib.crc32(back)")] * 8
    assert notebook.value("back == bulk")
    assert notebook.value("[it.by_hub < 2**20 for it in (pushed, seen)]") == [opens_again] * 2


def test_a_connection_that_never_opens_ends_the_transfer_with_its_cause(going):
    notebook = going("tls")
    notebook.run("ranks.push({'bulk': bulk}, ranks=0)")
    notebook.run("ranks._connector.enter = mock.Mock(side_effect=ConnectionError('no way in'))")
    for transfer in ("%spmd_push bulk", "%spmd_pull bulk rank=0"):
        assert "keeps breaking (no way in)" in notebook.refuse(transfer)
    assert notebook.by_rank("len(bulk)") == [SIZE] + [0] * 7


def connect(endpoint):
    if endpoint.port:
        return socket.create_connection((endpoint.hosts[0], endpoint.port))
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(f"\0{endpoint.hosts[0]}")
    return peer


@pytest.mark.parametrize("has_tls", [False, True])
def test_an_endpoint_opens_to_its_token_alone(has_tls):
    identity, on_the_wire = make_identity(is_local=True) if has_tls else None, bytearray()

    def enter(endpoint, trusted=identity):
        return (
            DirectConnection(connect(endpoint)).enter(endpoint, trusted.certificate)
            if has_tls
            else enter_nearby(endpoint)
        )

    with contextlib.closing(
        Listener(lambda direct: direct.write(b"private"), identity)
    ) as listener:
        endpoint = listener.endpoint
        for garbage in GARBAGE:
            with connect(endpoint) as peer, contextlib.suppress(OSError):
                peer.sendall(garbage)
                peer.shutdown(socket.SHUT_WR)
                while data := peer.recv(2**16):
                    on_the_wire += data
        assert len(on_the_wire) <= len(GARBAGE)  # a greeting each
        with pytest.raises(ConnectionError), enter(replace(endpoint, token="0" * 32)) as direct:
            direct.take(1)
        with pytest.raises(OSError, match=r"stranger|CERTIFICATE_VERIFY_FAILED"):
            enter(replace(endpoint, answer="0" * 32), make_identity(is_local=True))
        with connect(endpoint), enter(endpoint) as direct:  # beside a stranger who says nothing
            assert direct.take(7) == b"private"
    with pytest.raises(ConnectionRefusedError):
        enter(endpoint)


def test_a_request_that_fails_on_a_rank_is_refused_and_the_next_one_works(eight):
    eight.run(
        "%%spmd\n"
        "from jupyter_spmd.transfer.serialization import Payload\n"
        "small, read = rank, Payload.__bytes__\n"
        "def fail_once(*_):\n"
        "    Payload.__bytes__ = read\n"
        "    raise MemoryError\n"
        "if rank == 1: Payload.__bytes__ = fail_once"
    )
    assert "Rank 1: MemoryError" in eight.refuse("%spmd_pull small")
    assert eight.by_rank("small") == list(range(8))
