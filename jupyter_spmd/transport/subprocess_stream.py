"""A helper program, such as `ssh`, as a byte stream. A thread ends it; Windows needs two more."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

_EXIT_GRACE_S = 2  # to pass on what was sent just before `close`
_READ_BYTES = 2**16

# Jupyter interrupts the kernel's whole process group. It also keeps `ssh` off our terminal.
DETACHED: dict[str, Any]
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
else:
    DETACHED = {"start_new_session": True}
_INHERITS_SOCKETS = sys.platform != "win32"


def run_detached(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        **DETACHED,
    )


class SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def sendall(self, data: bytes, /) -> None:
        self.socket.sendall(data)

    def recv(self, size: int, /) -> bytes:
        return self.socket.recv(size)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # closing alone would wake no `recv`
        self.socket.close()


class Child(SocketStream):
    """The stream is its standard input and output. What it writes to standard error is kept."""

    def __init__(self, command: Sequence[str] | str, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._lock, self._closed = threading.Lock(), False
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - `close` ends it
        ends = theirs.fileno() if _INHERITS_SOCKETS else subprocess.PIPE
        try:
            self.process = subprocess.Popen(
                command, bufsize=0, stdin=ends, stdout=ends, stderr=self._log, env=env, **DETACHED
            )
        except BaseException:
            for each in (ours, theirs, self._log):
                each.close()
            raise
        if self.process.stdin and self.process.stdout:
            _start(_feed, theirs, self.process.stdin)
            _start(_drain, self.process.stdout, theirs)
        else:
            theirs.close()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return not self.is_running

    def log(self) -> str:
        with self._lock:
            if self._closed:
                return ""
            self._log.seek(0)
            return self._log.read().decode(errors="replace").replace("\r", "")

    def kill(self) -> None:
        """With whatever it has started, such as the `ssh` to a jump host."""
        if self.is_running:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self.process.kill()
                else:
                    os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._log.close()
        super().close()
        _start(self._see_out)

    def _see_out(self) -> None:
        if not self.ends_within(_EXIT_GRACE_S):
            self.kill()


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="spmd-child", daemon=True).start()


def _feed(source: socket.socket, pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError), pipe:
        while data := source.recv(_READ_BYTES):
            while data:
                data = data[pipe.write(data) :]


def _drain(pipe: IO[bytes], sink: socket.socket) -> None:
    with contextlib.suppress(OSError), pipe, contextlib.closing(SocketStream(sink)):
        while data := pipe.read(_READ_BYTES):
            sink.sendall(data)
