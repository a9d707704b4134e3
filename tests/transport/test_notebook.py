"""Logging in from a real kernel."""

import socket
from pathlib import Path

import pytest

from ..harness.kernel import Notebook
from ..harness.logins import new_key
from ..harness.waiting import PATIENCE_S, eventually

ALIASES = {
    "testbed": 0,
    "testbed-jump": 0,
    "testbed-password": 1,
    "testbed-mfa": 1,
    "testbed-hardened": 0,
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("login"))
    yield notebook
    notebook.close()


def dry_run(config, client, host="login"):
    return f"%allocate host={host} ssh_config='{config}' ssh={client} dry_run"


def private_folders(processes):
    words = (word for process in processes for word in process.info["cmdline"])
    folders = {Path(word).parent for word in words if word.endswith("/master")}
    return folders | {Path(p.environ()["SSH_ASKPASS"]).parent for p in processes}


@pytest.mark.parametrize(("alias", "prompts"), ALIASES.items())
def test_every_alias_logs_in(kernel, cluster, client, password, alias, prompts):
    cell = kernel.run(dry_run(cluster.ssh_config, client, alias), typed=[password])
    assert "sbatch" in cell.text
    assert [prompt["password"] for prompt in cell.prompts] == [True] * prompts
    assert password not in cell.text


def test_a_new_host_key_and_a_mistyped_password(kernel, config, client, password, tmp_path):
    line = dry_run(config(Port=2201, UserKnownHostsFile=tmp_path / "hosts"), client)
    cell = kernel.run(line, typed=["yes", "wrong", password])
    assert "SHA256:" in cell.text
    assert [prompt["password"] for prompt in cell.prompts] == [False, True, True]


def test_problems_come_with_no_traceback(kernel, config, client, tmp_path):
    stranger = config(IdentityFile=new_key(tmp_path / "stranger"))
    assert "refused" in kernel.refuse(dry_run(stranger, client))
    assert "no way to prompt" in kernel.refuse(dry_run(config(Port=2202), client), stdin=False)
    assert "is not a file" in kernel.refuse(dry_run("missing", client))
    assert "not an SSH alias" in kernel.refuse(dry_run(config(), client, "-oProxyCommand=x"))


def test_an_interrupt_at_a_prompt_leaves_nothing(kernel, scripted, client, ssh_processes):
    server = scripted("password")
    cell = kernel.start(dry_run(server.config, client))
    cell.at_prompt()
    folders = private_folders(ssh_processes())
    kernel.interrupt()
    assert cell.finish().error == "Interrupted: The login to login was given up."
    eventually(lambda: not ssh_processes() and not server.sessions[0].is_active())
    assert not any(folder.exists() for folder in folders)
    assert server.typed == []


def test_an_interrupt_in_mid_login_hangs_up(kernel, write_config, client, ssh_processes):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE_S)
        config = write_config({"HostName": "127.0.0.1", "Port": silent.getsockname()[1]})
        cell = kernel.start(dry_run(config, client))
        with silent.accept()[0] as connection, connection.makefile("rb") as sent:
            connection.settimeout(PATIENCE_S)
            assert sent.readline().startswith(b"SSH-2.0")
            kernel.interrupt()
            assert cell.finish().error_name == "Interrupted"
            assert sent.read() == b""
    eventually(lambda: not ssh_processes())


@pytest.mark.parametrize("at_prompt", [False, True])
def test_ssh_does_not_outlive_a_killed_kernel(notebook, scripted, ssh_processes, at_prompt):
    server = scripted("password")
    cell = notebook.start(f"""
        USER = jupyter_spmd.client.session.default.ui
        from jupyter_spmd.transport.factory import make_transport
        transport = make_transport("login", "{server.config}", "openssh", USER)
        transport.log_in()
    """)
    cell.at_prompt()
    if not at_prompt:
        cell.type(server.PASSWORD)
        notebook.interrupt()  # goes to the kernel's whole process group
        assert notebook.value("transport.answers()")
    folders = private_folders(ssh_processes())
    assert {folder.stat().st_mode & 0o777 for folder in folders if folder.exists()} == {0o700}
    assert not any(server.PASSWORD in f"{p.cmdline()} {p.environ()}" for p in ssh_processes())
    notebook.kill()
    eventually(lambda: not ssh_processes() and not any(folder.exists() for folder in folders))
    assert server.typed == [server.PASSWORD] * (not at_prompt)


@pytest.mark.slow
def test_a_second_factor_is_asked_once_for_each_login(notebook, cluster, client, password):
    line = f"%allocate host=testbed-mfa ssh_config={cluster.ssh_config} ssh={client}"
    line += f" {cluster.without_torch}"
    assert len(notebook.run(f"{line}\n%spmd kept = 1", typed=[password] * 2).prompts) == 1
    assert notebook.by_rank("kept") == [1]
    assert notebook.run("%deallocate", typed=[password]).prompts == []
    eventually(cluster.is_clean)


@pytest.mark.slow
def test_ranks_run_through_one_session_with_no_forwarding(notebook, cluster, sshd, config, client):
    server = sshd("MaxSessions 1", "AllowTcpForwarding no", shell="/usr/bin/tcsh")
    options = f"ssh_config={config(Port=server.port)} ssh={client} state_dir=/home/spmd/strict"
    notebook.run(f"%allocate host=login {options} cwd=/tmp {cluster.without_torch}")
    assert notebook.by_rank("rank") == [0]
    notebook.run("%deallocate")
    eventually(cluster.is_clean)
    assert server.log.count("Accepted publickey") == 1
