"""Reaching the hub through a command's input and output, where TCP to it is not allowed."""

from __future__ import annotations

import contextlib
import secrets
import shlex
import threading

from ..transport.base import ByteStream, Route, TransportError
from ..transport.loopback_bridge import bridge
from .job import Job

_START_TIMEOUT_S = 30
# bash alone, since the ranks' Python may exist only in their container. A closed SSH connection
# sends the task no signal, so the end of its input has to end it.
_ON_NODE = """trap '' USR1 USR2  # which sbatch --signal sends to every step
exec 3<>"/dev/tcp/127.0.0.1/$1" || exit; printf %s "$2"
{ cat >&3; kill $$; } <&0 >/dev/null 2>&1 &
exec cat <&3"""


def relay(job: Job, port: int) -> Route:
    """An address for one connection to that port of the job's first node."""
    job.site.shell.close()  # a site may allow only one session
    mark = secrets.token_hex(8)
    task = shlex.join(["bash", "--norc", "-c", _ON_NODE, "relay", str(port), mark])
    with contextlib.ExitStack() as on_failure:
        stream = job.site.shell.transport.open_shell()
        on_failure.callback(stream.close)
        _start(stream, job.scheduler.on_first_node(job.record, job.folder, task) + "\n", mark)
        on_failure.pop_all()
    return bridge(stream)


def _start(stream: ByteStream, script: str, mark: str) -> None:
    timer = threading.Timer(_START_TIMEOUT_S, stream.close)
    timer.daemon = True
    timer.start()
    said = bytearray()
    try:
        with contextlib.suppress(OSError, EOFError):
            stream.sendall(script.encode())
            while byte := stream.recv(1):  # one by one, as all that follows the mark is the hub's
                said += byte
                if said.endswith(mark.encode()):
                    return
    finally:
        timer.cancel()
    last_lines = said.decode(errors="replace").strip().splitlines()[-2:]
    raise TransportError(f"relay: {' '.join(last_lines) or 'no answer'}")
