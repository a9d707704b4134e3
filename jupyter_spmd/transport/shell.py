"""Running commands in one long-lived bash on the far machine.

A worker thread owns the stream and runs commands in order. So an interrupt in the notebook leaves
no command half sent, and a `scancel` always runs after the `sbatch` that was interrupted.
"""

from __future__ import annotations

import base64
import concurrent.futures
import contextlib
import functools
import queue
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .base import ByteStream, Transport, TransportError
from .timed_call import WAKE_S, Attempt

_COMMAND_TIMEOUT_S = 120.0
_SUSPICIOUS_S = 10.0  # after this much silence, ask whether it is the command or the network
_CLOSE_S = 2.0


@dataclass(frozen=True)
class Result:
    status: int
    output: str


_Command = tuple[str, bytes, "concurrent.futures.Future[Result]"]


class _NotSent(TransportError):
    """The command has certainly not run."""


class _Foreseen(Exception):
    """Ends a rehearsal at its first command."""


class _Ahead(threading.local):
    def __init__(self) -> None:
        self.is_rehearsing = False
        self.results: dict[str, Result] = {}  # by script


class Shell:
    """Any thread may call."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._leaving: threading.Thread | None = None
        self._ahead = _Ahead()

    def run(self, script: str, data: bytes = b"") -> Result:
        """`script` travels on standard input, so no other user can see it in a process list.

        `data` is the script's own input, which a lost connection may cut short.
        """
        if self._ahead.is_rehearsing:
            raise _Foreseen(script)
        if result := self._ahead.results.pop(script, None):
            return result
        try:
            return self._run(script, data)
        except _NotSent:  # the bash had ended unnoticed
            return self._run(script, data)

    def run_all(self, scripts: Iterable[str]) -> list[Result]:
        """In one round trip."""
        mark = secrets.token_hex(8)
        lines = (f"(eval {shlex.quote(script)}); printf {mark}%s{mark} $?" for script in scripts)
        fields = self.run("\n".join(lines)).output.split(mark)
        return [
            Result(int(s), output) for output, s in zip(fields[::2], fields[1::2], strict=False)
        ]

    @contextlib.contextmanager
    def reading_ahead(self, *reads: Callable[[], object]) -> Iterator[None]:
        """Runs the first command of each call in one round trip, for when the block makes it.

        Each is rehearsed as far as that command, and must change nothing.
        """
        ahead, scripts = self._ahead, []
        ahead.is_rehearsing = True
        try:
            for read in reads:
                try:
                    read()
                except _Foreseen as foreseen:
                    scripts.append(foreseen.args[0])
        finally:
            ahead.is_rehearsing = False
        ahead.results = dict(zip(scripts, self.run_all(scripts), strict=False)) if scripts else {}
        try:
            yield
        finally:
            ahead.results = {}

    def _run(self, script: str, data: bytes) -> Result:
        if not ((worker := self._worker) and worker.has_bash):
            self.transport.log_in()  # here, since the worker may not prompt
        result: concurrent.futures.Future[Result] = concurrent.futures.Future()
        with self._lock:
            self._worker = self._worker or _Worker(self.transport, self._leaving)
            self._worker.commands.put((script, data, result))
        while not concurrent.futures.wait([result], WAKE_S).done:
            pass
        return result.result()

    def close(self) -> None:
        """End the bash, so that none stays on the login node. `run` starts another.

        Commands that have been given still run first.
        """
        with self._lock:
            if not (worker := self._worker):
                return
            self._worker, self._leaving = None, worker.thread
            worker.commands.put(None)
        worker.thread.join(_CLOSE_S)


class _Worker:
    """Owns one bash, and the thread that feeds it commands from any other."""

    def __init__(self, transport: Transport, predecessor: threading.Thread | None) -> None:
        self._transport, self._predecessor = transport, predecessor
        self._bash: _Bash | None = None
        self.commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="spmd-shell", daemon=True)
        self.thread.start()

    @property
    def has_bash(self) -> bool:
        return (bash := self._bash) is not None and not bash.has_ended

    def _serve(self) -> None:
        if self._predecessor:
            self._predecessor.join()  # keeps commands in order across a `close`
        while command := self.commands.get():
            script, data, result = command
            try:
                self._bash = self._bash or _Bash(self._transport)
                result.set_result(self._bash.exchange(script, data))
            except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
                self._close()
                result.set_exception(error)
        self._close()

    def _close(self) -> None:
        bash, self._bash = self._bash, None
        if bash:
            bash.close()


class _Bash:
    """A stream has no timeout, so threads do its reading and writing, and the worker keeps time."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._stream: ByteStream = transport.open_shell()
        self._received: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.has_ended = False
        threading.Thread(target=self._read, name="spmd-shell-reader", daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            while data := self._stream.recv(2**16):
                self._received.put(data)
        self.has_ended = True
        self._received.put(b"")

    def _write(self, line: bytes) -> bool:
        try:
            self._stream.sendall(line)
        except (OSError, EOFError):
            self._received.put(b"")
            return False
        return True

    def exchange(self, script: str, data: bytes) -> Result:
        if self.has_ended:
            raise self._lost("it was closed", _NotSent)
        mark = secrets.token_hex(8)  # sets the output apart from whatever else is printed
        command, payload = f"(eval {shlex.quote(script)}) </dev/null 2>&1", ""
        if data:  # which bash would read a byte at a time. Were it ever left to, it is a comment.
            payload = f"#{base64.b64encode(data).decode()}\n"
            command = (
                f"head -c {len(payload)} | tail -c +2 | base64 --decode | "
                f"( (eval {shlex.quote(script)}) 2>&1; status=$?; cat >/dev/null; exit $status )"
            )
        # The braces keep bash from running a line that a lost connection has cut short.
        line = f"{{ printf {mark}; {command}; printf {mark}%s{mark} $?; }}\n{payload}"
        sending = Attempt(functools.partial(self._write, line.encode(errors="surrogateescape")))
        received = bytearray()
        while received.count(mark.encode()) < 3:
            if not (part := self._next()):
                if sending.ends_within(_CLOSE_S) and not sending.result():
                    raise self._lost("it was closed", _NotSent)
                # Not the command's own output, which may be half of a secret.
                said = received.partition(mark.encode())[0].decode(errors="replace")[-500:].strip()
                raise self._lost(said or "it was closed")
            received += part
        _, output, status, _ = received.decode(errors="replace").split(mark)
        return Result(int(status), output)

    def _next(self) -> bytes:
        deadline = time.monotonic() + _COMMAND_TIMEOUT_S
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                return self._received.get(timeout=min(left, _SUSPICIOUS_S))
            if not self._transport.answers() and self._received.empty():
                raise self._lost("the login does not answer")
        raise self._lost(f"a command gave no answer in {_COMMAND_TIMEOUT_S:.0f} s")

    def _lost(self, cause: str, kind: type[TransportError] = TransportError) -> TransportError:
        return kind(f"The shell on {self._transport.name} was lost: {cause}")

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._stream.close()
