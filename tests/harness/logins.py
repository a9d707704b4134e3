"""A user, keys and SSH servers, for the logins that the cluster's own aliases lack."""

import contextlib
import itertools
import shlex
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import paramiko

from .waiting import eventually


class Typist:
    """A user with answers ready. One that is an exception is raised at the prompt."""

    def __init__(self, *answers):
        self.answers, self.present = list(answers), True
        self.prompts, self.echoed, self.told = [], [], ""

    def is_present(self):
        return self.present

    def ask(self, prompt, secret):
        assert self.answers, f"unexpected prompt: {prompt}"
        self.prompts.append(prompt)
        if not secret:
            self.echoed.append(prompt)
        if isinstance(answer := self.answers.pop(0), BaseException):
            raise answer
        return answer

    def tell(self, text):
        self.told += text + "\n"


def new_key(path, passphrase="", kind="ed25519", flags=()):
    command = ["ssh-keygen", "-q", "-a", "1", "-t", kind, "-N", passphrase, "-f", path, *flags]
    subprocess.run(command, check=True)
    return path


def public(key):
    return Path(f"{key}.pub").read_text()


def certify(key, authority, name, *flags):
    command = ["ssh-keygen", "-q", "-s", authority, "-I", "test", "-n", name, *flags, f"{key}.pub"]
    subprocess.run(command, check=True)
    return Path(f"{key}-cert.pub")


class Sshd:
    """A further sshd on the login node, with its own settings, login shell and home folder."""

    _ports = itertools.count(2300)

    def __init__(self, cluster, settings, files, shell):
        self._cluster, self.port = cluster, next(self._ports)
        self._inside = f"/var/lib/sshd-{self.port}"
        self._folder = cluster.state / "login" / self._inside.lstrip("/")
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        accounts = (cluster.state / "etc/passwd").read_text()
        lines = [
            *settings,
            f"Port {self.port}",
            "PidFile @/pid",
            "LogLevel VERBOSE",
            "UsePAM yes",
            "AuthenticationMethods publickey",
            "AuthorizedKeysFile /home/spmd/.ssh/authorized_keys @/authorized_keys",
            "StrictModes no",
        ]
        if not any(line.startswith("HostKey") for line in settings):
            lines.append("HostKey /etc/ssh/login_key")
        own = {
            "config": "\n".join(lines).replace("@/", f"{self._inside}/"),
            "passwd": accounts.replace("/home/spmd:/bin/bash", f"{self._inside}:{shell}"),
        }
        for name, text in (files | own).items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text)
        start = "mount --bind passwd /etc/passwd; /usr/sbin/sshd -f $PWD/config -E $PWD/log"
        cluster.as_root(
            "login",
            f"""set -e; cd {self._inside}; chmod -f 600 host_key || true; chown spmd .
            /usr/sbin/nft insert rule inet firewall inbound tcp dport {self.port} accept
            unshare --mount sh -ec {shlex.quote(start)}""",
        )
        eventually((self._folder / "pid").exists)  # written once it listens

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def close(self):
        self._cluster.as_root("login", f"kill $(cat {self._inside}/pid); rm -rf {self._inside}")


class ScriptedServer:
    """A server on loopback that only authenticates: by `stages`, in their order.

    Keyboard-interactive goes through `rounds`, each of instructions and {prompt: answer}.
    """

    PASSWORD = "open sesame"

    def __init__(self, host_key, stages, rounds=(), approves=True, banner=None):
        self.stages, self.rounds, self.approves, self.banner = stages, rounds, approves, banner
        self.attempts, self.typed = [], []
        self._key = paramiko.Ed25519Key.from_private_key_file(str(host_key))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.sessions = []
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def pushes(self):
        return self.attempts.count("keyboard-interactive")

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                session = paramiko.Transport(self._listener.accept()[0])
                session.add_server_key(self._key)
                self.sessions.append(session)
                session.start_server(threading.Event(), _Script(self))

    def drop_logins(self):
        for session in self.sessions:
            session.close()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop_logins()


class _Script(paramiko.ServerInterface):
    def __init__(self, server):
        self._server, self._stages, self._rounds = server, list(server.stages), []

    def get_banner(self):
        return self._server.banner, "en"

    def get_allowed_auths(self, username):
        return self._stages[0]

    def _verdict(self, is_right):
        if not is_right:
            return paramiko.AUTH_FAILED
        if len(self._stages) == 1:
            return paramiko.AUTH_SUCCESSFUL
        del self._stages[0]
        return paramiko.AUTH_PARTIALLY_SUCCESSFUL

    def check_auth_none(self, username):
        self._server.attempts.append("none")
        return paramiko.AUTH_FAILED

    def check_auth_publickey(self, username, key):
        if self._server.attempts[-1] != "publickey":  # the first call only asks about the key
            self._server.attempts.append("publickey")
            return paramiko.AUTH_SUCCESSFUL if "publickey" in self._stages[0] else self._verdict(0)
        return self._verdict("publickey" in self._stages[0])

    def check_auth_password(self, username, password):
        self._server.attempts.append("password")
        self._server.typed.append(password)
        return self._verdict(password == self._server.PASSWORD)

    def check_auth_interactive(self, username, submethods):
        self._server.attempts.append("keyboard-interactive")
        self._rounds = list(self._server.rounds)
        return self._next_round()

    def check_auth_interactive_response(self, responses):
        self._server.typed += responses
        if responses != list(self._rounds.pop(0)[1].values()):
            return paramiko.AUTH_FAILED
        return self._next_round()

    def _next_round(self):
        if not self._rounds:
            return self._verdict(self._server.approves)
        instructions, prompts = self._rounds[0]
        return paramiko.InteractiveQuery("", instructions, *((each, True) for each in prompts))
