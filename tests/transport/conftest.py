import contextlib
import os
import subprocess

import psutil
import pytest

from jupyter_spmd.transport.factory import make_transport
from jupyter_spmd.transport.shell import Shell
from jupyter_spmd.transport.ssh.paramiko_client import keys as identities

from ..harness.logins import ScriptedServer, Sshd, Typist, new_key
from ..harness.waiting import eventually, is_alive


@pytest.fixture(autouse=True)
def no_inherited_keys(monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(identities, "_unlocked", {})


@pytest.fixture(params=["paramiko", "openssh"])
def client(request):
    return request.param


@pytest.fixture
def closing():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def password(cluster):
    return (cluster.state / "password").read_text().strip()


@pytest.fixture
def write_config(tmp_path):
    """Writes an SSH configuration for the alias `login`. A list repeats its setting."""

    def write(settings, rest=""):
        lines = [
            f'  {name} "{value}"' if isinstance(value, os.PathLike) else f"  {name} {value}"
            for name, values in settings.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        path = tmp_path / "ssh_config"
        path.write_text("\n".join(["Host login", *lines, rest, ""]))
        return path

    return write


@pytest.fixture
def config(cluster, write_config):
    """The cluster's login node as `login`, with some settings changed. Its aliases follow."""

    def write(rest="", **changes):
        settings = {
            "HostName": cluster.address,
            "User": "spmd",
            "IdentityFile": cluster.state / "id_ed25519",
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": cluster.state / "known_hosts",
        }
        return write_config(settings | changes, f"{rest}\n{cluster.ssh_config.read_text()}")

    return write


@pytest.fixture
def connect(client, closing):
    def make(config, user=None, host="login"):
        return closing(make_transport(host, str(config), client, user or Typist()))

    return make


@pytest.fixture
def whoami(connect):
    def log_in(config, user=None, host="login"):
        with contextlib.closing(Shell(connect(config, user, host))) as shell:
            return shell.run("whoami").output.strip()

    return log_in


@pytest.fixture
def sshd(cluster, closing):
    def start(*settings, files=None, shell="/bin/bash"):
        return closing(Sshd(cluster, settings, files or {}, shell))

    return start


@pytest.fixture
def scripted(tmp_path, write_config, closing):
    """Starts a `ScriptedServer`, and gives it a `config` in which it is `login`."""

    def start(*stages, settings=None, **script):
        key = new_key(tmp_path / "scripted")
        server = closing(ScriptedServer(key, stages, **script))
        known = tmp_path / "scripted_hosts"
        known.write_text(f"[127.0.0.1]:{server.port} {key.with_suffix('.pub').read_text()}")
        own = {"HostName": "127.0.0.1", "Port": server.port, "User": "me", "IdentityFile": key}
        server.config = write_config(own | {"UserKnownHostsFile": known} | (settings or {}))
        return server

    return start


@pytest.fixture
def agent(tmp_path_factory):
    """Starts an agent that holds some keys, and returns its socket."""
    address = tmp_path_factory.mktemp("agent") / "socket"
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as process:
        eventually(address.exists)

        def holding(*keys):
            env = os.environ | {"SSH_AUTH_SOCK": str(address)}
            subprocess.run(["ssh-add", "-q", *keys], env=env, check=True)
            return address

        yield holding
        process.terminate()


@pytest.fixture
def ssh_processes(tmp_path):
    """Finds every process that was given this test's SSH configuration."""

    def find():
        config = str(tmp_path / "ssh_config")
        everyone = psutil.process_iter(["cmdline"])
        return [
            each for each in everyone if config in (each.info["cmdline"] or []) and is_alive(each)
        ]

    return find


@pytest.fixture
def cut(cluster):
    @contextlib.contextmanager
    def cutting(host):
        cluster.control("cut", host)
        try:
            yield
        finally:
            cluster.control("heal", host)

    return cutting
