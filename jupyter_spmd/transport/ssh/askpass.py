"""Carrying the questions of `ssh`, which has no terminal here, to the user.

Answers cross a socket in a folder that only the user can enter, and then a pipe.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shlex
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

from ...protocol.errors import SpmdError
from .prompts import Conversation

_PROGRAM = Path(__file__).with_name("askpass_program.py")
_LONGEST_FOLDER = 60  # a socket's path may have 104 bytes, and ssh adds 17 to that of its own
_QUESTION_TIMEOUT_S = 5


def private_folder() -> Path:
    """One in which sockets can be made and programs run."""
    for parent in (tempfile.gettempdir(), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", Path.home()):
        with contextlib.suppress(OSError):
            if parent and len(os.fsencode(parent)) <= _LONGEST_FOLDER:
                if os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0):
                    continue
                return Path(tempfile.mkdtemp(prefix="spmd-", dir=parent))
    raise SpmdError(
        "There is no folder for ssh's sockets. Set TMPDIR to a short path in which you can "
        "write and run programs."
    )


class Askpass:
    """On Windows, where Python has no Unix sockets, it is never asked anything."""

    def __init__(self, conversation: Conversation, parent: Path | None) -> None:
        self._conversation = conversation
        self._cleanup = contextlib.ExitStack()
        self._listener: socket.socket | None = None
        self.env = dict(os.environ)
        if sys.platform != "win32":
            folder = Path(tempfile.mkdtemp(dir=parent)) if parent else private_folder()
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(address := str(folder / "questions"))
            self._listener.listen()
            command = shlex.join([sys.executable, "-I", "-S", str(_PROGRAM), address])
            (script := folder / "askpass").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            script.chmod(0o700)
            self.env |= {"SSH_ASKPASS": str(script), "SSH_ASKPASS_REQUIRE": "force"}
            self.env.setdefault("DISPLAY", "none")  # before 8.4, ssh asks only if there is one

    def has_question(self, within: float) -> bool:
        if not self._listener:
            time.sleep(within)
            return False
        return is_readable(self._listener, within)

    def answer(self) -> None:
        """If this raises, kill `ssh` before `close`."""
        assert self._listener
        connection = self._cleanup.enter_context(self._listener.accept()[0])
        connection.settimeout(_QUESTION_TIMEOUT_S)
        with contextlib.suppress(ConnectionError, TimeoutError), connection.makefile("rb") as lines:
            if (line := lines.readline()).endswith(b"\n"):  # ssh ends a notice that is over
                connection.sendall(self._reply(*json.loads(line)).encode() + b"\n")

    def _reply(self, kind: str, prompt: str) -> str:
        conversation = self._conversation
        if "(yes/no" in prompt or "type 'yes'" in prompt:  # a host key, which is then remembered
            return conversation.ask(prompt, secret=False)
        conversation.involve_user("your password, code or approval")
        if kind == "none":  # such as a request to touch a key
            conversation.tell(prompt)
            return ""
        if kind == "confirm":
            return conversation.ask(f"{prompt} (yes/no)", secret=False) or "no"
        return conversation.ask(prompt)

    def close(self) -> None:
        self._cleanup.close()


def is_readable(connection: socket.socket, within: float) -> bool:
    if (number := connection.fileno()) < 0:
        return True  # another thread has closed it, as reading will say
    if sys.platform == "win32":
        return bool(select.select([number], [], [], within)[0])
    poll = select.poll()  # select() fails in a kernel that has over 1,024 files open
    poll.register(number, select.POLLIN)
    return bool(poll.poll(1000 * within))
