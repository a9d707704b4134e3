"""Running commands in one long-lived bash on the far machine.

A worker thread owns the stream and runs commands in order. So an interrupt in the notebook leaves
no command half sent, and a `scancel` always runs after the `sbatch` that was interrupted.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import secrets
import shlex
import threading
from dataclasses import dataclass

from .base import ByteStream, Transport, TransportError

_WAKE_S = 0.2  # Windows delivers an interrupt only between waits


@dataclass(frozen=True)
class Result:
    status: int
    output: str


_Command = tuple[str, "concurrent.futures.Future[Result]"]


class Shell:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._commands: queue.SimpleQueue[_Command | None] | None = None

    def run(self, script: str) -> Result:
        """`script` travels on standard input, so no other user can see it in a process list."""
        if self._commands is None:
            self.transport.log_in()
            self._commands = queue.SimpleQueue()
            worker = _Worker(self.transport, self._commands)
            threading.Thread(target=worker.serve, name="spmd-shell", daemon=True).start()
        result: concurrent.futures.Future[Result] = concurrent.futures.Future()
        self._commands.put((script, result))
        while not concurrent.futures.wait([result], _WAKE_S).done:
            pass
        return result.result()

    def close(self) -> None:
        """End the bash, so that none stays on the login node. `run` starts another."""
        if self._commands:
            self._commands.put(None)
            self._commands = None


class _Worker:
    def __init__(self, transport: Transport, commands: queue.SimpleQueue[_Command | None]) -> None:
        self._transport, self._commands = transport, commands
        self._stream: ByteStream | None = None

    def serve(self) -> None:
        while command := self._commands.get():
            script, result = command
            try:
                result.set_result(self._exchange(script))
            except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
                self._close()
                result.set_exception(error)
        self._close()

    def _close(self) -> None:
        if self._stream:
            with contextlib.suppress(OSError, EOFError):
                self._stream.close()
            self._stream = None

    def _exchange(self, script: str) -> Result:
        stream = self._stream = self._stream or self._transport.open_shell()
        mark = secrets.token_hex(8)  # sets the output apart from the login's banners
        command = f"(eval {shlex.quote(script)}) </dev/null 2>&1"
        line = f"printf {mark}; {command}; printf {mark}%s{mark} $?\n"
        received = bytearray()
        try:
            stream.sendall(line.encode())
            while received.count(mark.encode()) < 3:
                if not (data := stream.recv(2**16)):
                    raise EOFError(received.decode(errors="replace")[-500:].strip())
                received += data
        except (OSError, EOFError) as error:
            self._transport.close()
            cause = str(error) or (
                "no answer" if isinstance(error, TimeoutError) else "it was closed"
            )
            raise TransportError(
                f"The shell on {self._transport.name} was lost: {cause}"
            ) from error
        _, output, status, _ = received.decode(errors="replace").split(mark)
        return Result(int(status), output)
