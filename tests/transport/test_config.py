"""The SSH configuration, and the hosts on the way."""

import contextlib
import os
import socket
import subprocess

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.transport.base import NeedsUser, TransportError
from jupyter_spmd.transport.shell import Shell
from jupyter_spmd.transport.ssh import config as ssh_config
from jupyter_spmd.transport.ssh import openssh, watch_login

from ..harness.logins import Typist, new_key
from ..harness.waiting import eventually

only_openssh = pytest.mark.parametrize("client", ["openssh"])


def test_a_user_and_port_can_be_part_of_the_host(config, whoami):
    assert whoami(config(User="nobody", Port=2201), host="spmd@login:22") == "spmd"


def test_include_match_and_tokens(cluster, whoami, tmp_path, monkeypatch):
    monkeypatch.setenv("KEYS", str(tmp_path))
    (tmp_path / "spmd at login").symlink_to(cluster.state / "id_ed25519")
    (tmp_path / "included").write_text(f"""
        Match originalhost login exec "true"
            HostName {cluster.address}
        Match host {cluster.address} !user nobody
            User spmd
            IdentityFile "${{KEYS}}/%r at %n"
            UserKnownHostsFile {cluster.state}/known_hosts
    """)
    (path := tmp_path / "my config").write_text(f"Include {tmp_path}/incl*\n")
    assert whoami(path) == "spmd"


def test_jump_hosts_are_resolved_in_order(write_config):
    path = write_config({"ProxyJump": "me@a:2,ssh://b,[::1]:3"}, "Host a b\n ProxyJump first")
    hops = ssh_config.resolve("login", path).hops
    assert [(hop.hostname, hop.port) for hop in hops] == [
        ("first", 22),
        ("a", 2),
        ("b", 22),
        ("::1", 3),
        ("login", 22),
    ]
    with pytest.raises(SpmdError, match="loop"):
        ssh_config.resolve("login", write_config({"ProxyJump": "a"}, "Host a\n ProxyJump login"))


def test_a_chain_of_jumps_asks_for_each_host(config, connect, closing, password):
    # The bastion leads to the login node's second factor, and that to its plain port.
    inner = "Host testbed-inner\n HostName login\n Port 2202"
    path = config(inner, HostName="login", ProxyJump="testbed-bastion,testbed-inner")
    transport = connect(path, user := Typist(password))
    assert closing(Shell(transport)).run("echo ${SSH_CONNECTION##* }").output == "22\n"
    assert len(user.prompts) == 1
    transport.close()
    user.present = False
    with pytest.raises(NeedsUser):
        transport.log_in()


def test_a_proxy_command_may_prompt(config, connect, closing, password, tmp_path, ssh_processes):
    proxy = f"ssh -F {tmp_path}/ssh_config -W %h:%p testbed-password"
    transport = connect(config(HostName="login", ProxyCommand=proxy), Typist(password))
    assert closing(Shell(transport)).run("whoami").output == "spmd\n"
    transport.close()
    eventually(lambda: not ssh_processes())


def test_a_proxy_that_waits_for_approval_is_not_run_unattended(
    config, connect, tmp_path, monkeypatch
):
    monkeypatch.setattr(watch_login, "LONG_WAIT_S", 0)
    os.mkfifo(approval := tmp_path / "approval")
    (proxy := tmp_path / "proxy").write_text(
        f"echo Open this link >&2; read -r _ <{approval}\n"
        f"exec ssh -F {tmp_path}/ssh_config -W login:22 testbed-bastion"
    )

    class Approver(Typist):
        def tell(self, text):
            if "Open this link" in text:
                approval.write_text("yes\n")

    transport = connect(config(HostName="login", ProxyCommand=f"sh {proxy}"), user := Approver())
    transport.log_in()
    transport.close()
    user.present = False
    with pytest.raises(NeedsUser):
        transport.log_in()


def test_a_refusal_on_the_way_is_not_network_trouble(config, whoami, tmp_path):
    stranger = f"Host testbed-bastion\n User nobody\n IdentityFile {new_key(tmp_path / 'key')}"
    for rest, changes, expected in [
        ("", {"HostName": "node1", "ProxyJump": "testbed-bastion"}, "forbids|prohibited"),
        (stranger, {"HostName": "login", "ProxyJump": "testbed-bastion"}, "refused"),
        ("", {"ProxyCommand": "no-such-proxy %h"}, "no-such-proxy"),
    ]:
        with pytest.raises(SpmdError, match=expected) as refusal:
            whoami(config(rest, **changes))
        assert refusal.type is SpmdError


def test_a_closed_or_silent_port_is_network_trouble(write_config, connect):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        path = write_config({"HostName": "127.0.0.1", "Port": port, "ConnectTimeout": 1})
        for _ in ("closed", "silent"):
            with pytest.raises(TransportError, match=f"Cannot reach login at 127.0.0.1:{port}"):
                connect(path).log_in()
            server.listen()


def test_settings_for_a_terminal_do_no_harm(config, whoami):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        path = config(
            RemoteCommand="tmux attach",
            RequestTTY="force",
            LocalForward=f"127.0.0.1:{taken.getsockname()[1]} localhost:22",
            ExitOnForwardFailure="yes",
            PermitLocalCommand="yes",
            LocalCommand="echo noise",
            ForkAfterAuthentication="yes",
            StdinNull="yes",
            SessionType="none",
            LogLevel="QUIET",
        )
        assert whoami(path) == "spmd"


@pytest.mark.parametrize("client", ["paramiko"])
def test_algorithms_that_paramiko_lacks_are_left_to_openssh(config, whoami):
    with pytest.raises(SpmdError, match=r"no algorithm in common.*ssh=openssh"):
        whoami(config(Ciphers="chacha20-poly1305@openssh.com"))
    assert whoami(config(KexAlgorithms="curve25519-sha256")) == "spmd"


@only_openssh
def test_without_a_master_a_prompt_is_explained(config, whoami, monkeypatch):
    monkeypatch.setattr(openssh, "_CAN_SHARE", False)
    with pytest.raises(SpmdError, match=r"On Windows.*ssh=paramiko"):
        whoami(config(Port=2202))


@only_openssh
def test_the_users_master_is_used_and_never_ended(config, connect, tmp_path_factory, tmp_path):
    socket_path = tmp_path_factory.mktemp("m") / "spmd"
    sharing = {"ControlMaster": "auto", "ControlPath": socket_path.with_name("%r")}
    with subprocess.Popen(["ssh", "-N", "-F", config(**sharing), "login"]) as master:
        try:
            eventually(socket_path.exists)
            path = config(IdentityFile=tmp_path / "no key", **sharing)
            transport = connect(path, user := Typist())
            for _ in range(2):
                with contextlib.closing(Shell(transport)) as shell:
                    assert shell.run("whoami").output == "spmd\n"
                with pytest.raises(TransportError):
                    transport.route("127.0.0.1", 9)
                transport.close()
            assert master.poll() is None
        finally:
            master.terminate()
    user.present = False
    with pytest.raises(NeedsUser):  # what the master's login took is not known
        transport.log_in()
