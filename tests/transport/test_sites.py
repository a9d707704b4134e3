"""Login nodes with odd shells, strict limits and a failing network."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jupyter_spmd.transport import shell as shells
from jupyter_spmd.transport.base import TransportError
from jupyter_spmd.transport.shell import Result, Shell
from jupyter_spmd.transport.ssh import config as ssh_config
from jupyter_spmd.transport.ssh import login

from ..harness.logins import Typist
from ..harness.waiting import eventually
from .test_contract import read_line

NOISY = {
    ".tcshrc": "echo tcsh says hello\n",
    ".config/fish/config.fish": "echo fish says hello; echo and complains >&2\n",
    ".bash_profile": "printf 'Quota: 93%%'; echo oh >&2; module() { echo loaded $2; }; set -ex\n",
}


def says(stream, word):
    stream.sendall(f"echo {word}\n".encode())
    return read_line(stream) == word


def succeeds(call):
    with contextlib.suppress(TransportError):
        call()
        return True
    return False


@pytest.mark.parametrize("login_shell", ["/usr/bin/tcsh", "/usr/bin/fish"])
def test_other_login_shells_and_banners(sshd, config, connect, closing, login_shell):
    server = sshd("Banner @/.tcshrc", files=NOISY, shell=login_shell)
    transport = connect(config(Port=server.port))
    shell = closing(Shell(transport))
    assert shell.run("echo $SHELL; module load 'x!'") == Result(0, f"{login_shell}\nloaded x!\n")
    assert shell.run("false").status == 1
    assert says(closing(transport.open_shell()), "clean")


def test_a_shell_that_will_not_start_says_why(sshd, config, whoami):
    server = sshd(files={".bash_profile": "echo Your account is suspended >&2; exit 1"})
    with pytest.raises(TransportError, match="did not start a shell: Your account is suspended"):
        whoami(config(Port=server.port))


def test_one_session_is_enough(sshd, config, connect, closing, monkeypatch):
    server = sshd("MaxSessions 1", files={".bash_profile": "trap 'sleep 0.2' EXIT"})
    transport = connect(config(Port=server.port))
    shell = closing(Shell(transport))
    assert shell.run("true").status == 0
    shell.close()
    only = closing(transport.open_shell())
    with monkeypatch.context() as patch:
        patch.setattr(login, "_RELEASE_S", 0)
        with pytest.raises(TransportError, match="refused another session"):
            shell.run("true")
    with socket.create_connection(transport.route("127.0.0.1", 22)) as routed:
        assert read_line(routed).startswith("SSH-2.0")
    assert says(only, "intact")
    only.close()
    assert shell.run("true").status == 0
    assert server.log.count("Accepted publickey") == 1


def test_routes_that_are_forbidden_or_dropped(cluster, connect, closing, cut, monkeypatch):
    for alias, cause in (("testbed-hardened", "prohibited|forbidden"), ("testbed", "no answer")):
        transport = connect(cluster.ssh_config, host=alias)
        transport.log_in()
        stream = closing(transport.open_shell())
        with cut("node2"), monkeypatch.context() as patch:
            if alias == "testbed":
                patch.setattr(login, "ROUND_TRIP_S", 0.3)
            with pytest.raises(TransportError, match=cause):
                transport.route("node2", 6818)
        assert says(stream, "intact")
        assert transport.answers()


def test_a_login_outlasts_a_cut(config, connect, closing, cut, password, monkeypatch):
    transport = connect(config(Port=2202), user := Typist(password))
    shell = closing(Shell(transport))
    assert shell.run("true").status == 0
    stream = closing(transport.open_shell())
    user.present = False
    with cut("login"), monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(login, "ROUND_TRIP_S", 0.3)
        patch.setattr(ssh_config, "_CONNECT_TIMEOUT_S", 0.3)
        patch.setattr(shells, "_SUSPICIOUS_S", 0.3)
        calls = [
            pool.submit(transport.log_in),
            pool.submit(transport.open_shell),
            pool.submit(transport.route, "127.0.0.1", 22),
            pool.submit(shell.run, "true"),
        ]
        assert [type(call.exception()) for call in calls] == [TransportError] * 4
    eventually(lambda: succeeds(transport.log_in))
    assert says(stream, "kept")
    stream.close()
    assert shell.run("echo again").output == "again\n"
    shell.close()
    assert len(user.prompts) == 1


def test_a_shell_whose_login_ended_logs_in_again(cluster, config, connect, closing, password):
    transport = connect(config(Port=2202), user := Typist(password, password))
    shell = closing(Shell(transport))
    cluster.shell(f"kill {shell.run('echo $PPID').output}")
    eventually(lambda: not transport.answers())
    eventually(lambda: succeeds(lambda: shell.run("true")))
    assert len(user.prompts) == 2
