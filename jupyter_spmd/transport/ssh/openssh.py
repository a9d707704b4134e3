"""Logging in with the system's `ssh`: one master connection, and a process for each stream."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

from ...protocol.errors import SpmdError
from ..base import ByteStream, TransportError
from ..subprocess_stream import Child
from ..timed_call import WAKE_S
from .askpass import is_readable, private_folder
from .config import Destination
from .login import ROUND_TRIP_S, SHELL_COMMAND, Login, Session, SessionRefused
from .prompts import Conversation
from .tcp import check_reachable
from .watch_login import failure, last_words, watch_login

_CAN_SHARE = sys.platform != "win32"  # whether ssh has ControlMaster
_EXIT_S = 2
_SSH_FAILED = 255
_OPENED, _REFUSED = "master session id", "open refused by peer"

# Settings that suit a terminal and would break a stream.
_PLAIN = ["ClearAllForwardings=yes", "PermitLocalCommand=no", "RemoteCommand=none", "Tunnel=no"]
_PLAIN_SINCE_8_7 = ["ForkAfterAuthentication=no", "SessionType=default", "StdinNull=no"]
# Keeps a firewall from forgetting the connection, yet outlasts a cut of ten minutes.
_KEEPALIVE = ["ServerAliveInterval=30", "ServerAliveCountMax=20"]

# A master has no session, which might be the only one allowed, and so reads no input. This reads
# it instead, and ends the master when the kernel has gone, however it went.
_LIFELINE = """
exec 3<&0 </dev/null >/dev/null
(trap '' TERM; read -r _ <&3; rm -rf "$0"; kill 0) 2>/dev/null &
exec "$@" 3<&-
"""


def _ssh(host: Destination, flags: list[str], options: list[str]) -> list[str]:
    """The first value of a setting wins, so ours beat the configuration's."""
    options = [*options, *_PLAIN, *(_PLAIN_SINCE_8_7 if "sessiontype" in host.settings else [])]
    settings = [word for option in options for word in ("-o", option)]
    return ["ssh", "-T", "-x", *flags, *settings, *host.flags, host.name]


def _socket_flags(path: str) -> list[str]:
    return ["-S", path.replace("%", "%%")]


class OpenSshClient:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def borrow(self) -> Login | None:
        path = _CAN_SHARE and self._destination.setting("controlpath")
        return _Shared(self._destination, path) if path and _is_listening(path) else None

    def log_in(self, conversation: Conversation) -> Login:
        host = self._destination
        if not _CAN_SHARE:
            return _Separate(host)
        folder = private_folder()
        path = str(folder / "master")
        options = ["ControlMaster=yes", "ControlPersist=no", *_KEEPALIVE]
        if not conversation.is_attended:
            options.append("BatchMode=yes")
        ssh = _ssh(host, ["-v", "-N", *_socket_flags(path)], options)
        try:
            command = ["/bin/sh", "-c", _LIFELINE, str(folder), *ssh]
            master = watch_login(
                command, host, conversation, lambda _: os.path.exists(path), folder
            )
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return _Own(host, path, master)


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(_EXIT_S)
        try:
            probe.connect(path)
        except OSError:
            return False
    return True


class _Stream(Child):
    def why_ended(self) -> Exception:
        self.ends_within(_EXIT_S)
        said = last_words(self)
        return SessionRefused() if _REFUSED in said else EOFError(said)


class _Streams:
    """A login whose every stream is an `ssh` process."""

    def __init__(self, host: Destination, flags: list[str], options: list[str]) -> None:
        self._host, self._flags, self._options = host, flags, options
        self._streams: list[Child] = []
        self._closed = False

    def _start(self, flags: list[str], *command: str) -> _Stream:
        options = [*self._options, "BatchMode=yes", "LogLevel=ERROR"]
        stream = _Stream([*_ssh(self._host, [*flags, *self._flags], options), *command])
        self._streams.append(stream)
        for each in list(self._streams):
            if self._closed:
                each.close()
            elif each.socket.fileno() < 0:
                with contextlib.suppress(ValueError):  # another thread was first
                    self._streams.remove(each)
        return stream

    def open_session(self) -> Session:
        return self._start([], SHELL_COMMAND)

    def open_tunnel(self, host: str, port: int) -> ByteStream:
        """`ssh -W` does not say when it is through, so the far end has to speak first."""
        stream = self._start(["-W", f"[{host}]:{port}"])
        try:
            if not is_readable(stream.socket, ROUND_TRIP_S):
                raise TimeoutError("no answer")
            if not stream.socket.recv(1, socket.MSG_PEEK):
                if isinstance(error := stream.why_ended(), SessionRefused):
                    raise ConnectionError("forwarding is forbidden, or the port is closed")
                raise error
        except BaseException:
            stream.close()
            raise
        return stream

    def close(self) -> None:
        self._closed = True
        for stream in list(self._streams):
            stream.close()


class _Shared(_Streams):
    """Through a master's socket. Closing it leaves the master alone."""

    def __init__(self, host: Destination, path: str) -> None:
        # If the master says no, ssh would log in by itself. A proxy that fails prevents that.
        super().__init__(host, _socket_flags(path), ["ControlMaster=no", "ProxyCommand=false"])
        self._path = path

    def is_open(self) -> bool:
        return not self._closed and _is_listening(self._path)

    def ping(self) -> bool:
        """`ssh -O check` asks only the master. This asks the server, and starts nothing there."""
        with contextlib.suppress(OSError):
            with contextlib.closing(self._start(["-v", "-s"], "jupyter-spmd-ping")) as stream:
                stream.process.wait()
                log = stream.log()
            return (_OPENED in log or _REFUSED in log) and self.is_open()
        return False


class _Own(_Shared):
    def __init__(self, host: Destination, path: str, master: Child) -> None:
        super().__init__(host, path)
        self._master = master

    def is_open(self) -> bool:
        return not self._closed and self._master.is_running

    def close(self) -> None:
        super().close()
        self._master.close()  # the lifeline does the rest
        self._master.ends_within(_EXIT_S)
        shutil.rmtree(Path(self._path).parent, ignore_errors=True)


class _Separate(_Streams):
    """With no master, each stream logs in again. So only logins that ask nothing will do."""

    def __init__(self, host: Destination) -> None:
        super().__init__(host, [], [f"ConnectTimeout={host.timeout:.0f}", *_KEEPALIVE])
        with contextlib.closing(self._start([], "exit")) as trial:
            while not trial.ends_within(WAKE_S):
                pass
            if trial.process.returncode != _SSH_FAILED:
                return
            error = failure(trial, host, is_attended=True)
        if isinstance(error, TransportError):
            raise error
        raise SpmdError(
            f"{error}\nOn Windows, ssh=openssh cannot prompt. For a password, a code, a passphrase "
            "or a new host key, use ssh=paramiko, or WSL."
        )

    def is_open(self) -> bool:
        return not self._closed

    def ping(self) -> bool:
        with contextlib.suppress(TransportError):
            check_reachable(self._host)
            return self.is_open()
        return False
