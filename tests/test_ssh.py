"""Logging in to the test cluster."""

import socket
import subprocess

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.transport import ssh_config
from jupyter_spmd.transport.paramiko_ssh import ParamikoTransport
from jupyter_spmd.transport.shell import Shell


@pytest.fixture
def config(cluster, tmp_path):
    """Writes an SSH configuration for the alias `login`, with some settings changed."""

    def write(**changes):
        settings = {
            "HostName": cluster.address,
            "User": "spmd",
            "IdentityFile": cluster.state / "id_ed25519",
            "IdentitiesOnly": "yes",
            "UserKnownHostsFile": cluster.state / "known_hosts",
        } | changes
        path = tmp_path / "my ssh config"
        path.write_text("Host login\n" + "".join(f'  {k} "{v}"\n' for k, v in settings.items()))
        return path

    return write


def new_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path


def whoami(path, host="login"):
    shell = Shell(ParamikoTransport(ssh_config.resolve(host, path)))
    try:
        return shell.run("whoami").output.strip()
    finally:
        shell.close()
        shell.transport.close()


def test_login_problems_are_explained(notebook, cluster, config, tmp_path):
    stranger = new_key(tmp_path / "stranger")
    changed = tmp_path / "changed_hosts"
    changed.write_text(f"{cluster.address} {stranger.with_suffix('.pub').read_text()}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        for changes, expected in [
            ({"HostName": "127.0.0.1", "Port": port}, f"Cannot reach login at 127.0.0.1:{port}"),
            ({"UserKnownHostsFile": changed}, "The host key of login has changed"),
            ({"UserKnownHostsFile": tmp_path / "none"}, "is not in known_hosts"),
            ({"IdentityFile": stranger}, f"{stranger} was refused"),
            ({"IdentityFile": new_key(tmp_path / "locked", "passphrase")}, "ssh-add"),
            ({"Port": 2201}, "logs in by key alone"),
        ]:
            line = f"%allocate host=login ssh_config='{config(**changes)}'"
            assert expected in notebook.refuse(line)
    assert "is not a file" in notebook.refuse("%allocate host=login ssh_config=missing")
    assert "not an SSH alias" in notebook.refuse("%allocate host=-oProxyCommand=x")
    assert cluster.jobs() == []


def test_a_user_and_port_can_be_part_of_the_host(config):
    assert whoami(config(User="nobody", Port=2201), "spmd@login:22") == "spmd"


def test_known_hosts_may_be_hashed_and_hold_markers(cluster, config, tmp_path):
    known = tmp_path / "known hosts"
    lines = (cluster.state / "known_hosts").read_text()
    authority = new_key(tmp_path / "authority").with_suffix(".pub").read_text()
    known.write_text(lines)
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", known], check=True, capture_output=True)
    known.write_text(f"@cert-authority * {authority}{known.read_text()}")
    assert whoami(config(UserKnownHostsFile=known)) == "spmd"

    known.write_text(lines + "".join(f"@revoked {line}\n" for line in lines.splitlines()))
    with pytest.raises(SpmdError, match="is revoked"):
        whoami(config(UserKnownHostsFile=known))


def test_a_login_that_drops_is_made_again(notebook, cluster):
    notebook.run(f"%allocate {cluster.options}\n%spmd kept = 1")
    notebook.run("jupyter_spmd.current()._attachment.job.site.shell.transport.close()")
    first_try = notebook.start("%spmd_status").finish()
    assert first_try.error_name is None or "keeps its variables" in first_try.error
    assert notebook.by_rank("kept") == [1]
