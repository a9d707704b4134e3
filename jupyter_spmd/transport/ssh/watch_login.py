"""Seeing a program that connects for us, `ssh` or a ProxyCommand, through its login."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...protocol.errors import SpmdError
from ..subprocess_stream import Child
from .askpass import Askpass
from .config import Destination
from .prompts import (
    APPROVAL_TIMEOUT_S,
    LONG_WAIT_S,
    REPLY_TIMEOUT_S,
    Conversation,
    needs_user,
    printable,
)
from .tcp import unreachable

_POLL_S = 0.02  # neither a log nor a new socket gives notice
_LAST_LINES = 20
# All that `ssh -v` adds. It is the only witness of a second factor that asks nothing.
_CHATTER = re.compile(
    r"debug\d: |OpenSSH_|Authenticated (to|using|with) |Transferred: |Bytes per second"
)
_INTERACTIVE = re.compile(
    r"debug1: (Next authentication method: keyboard-interactive|Server accepts key: .*-SK\b)"
)
_HOST_KEY = re.compile("Host key verification failed")
_DENIED = re.compile(r"Permission denied \((.*)\)")
_REFUSAL = re.compile(
    "Too many authentication failures|Unable to negotiate|administratively prohibited"
    r"|[Bb]ad (configuration|owner)|: not found|command not found|Unknown command"
)


def watch_login(
    command: Sequence[str] | str,
    host: Destination,
    conversation: Conversation,
    is_ready: Callable[[Child], bool],
    folder: Path | None = None,
) -> Child:
    """Starts `command`, and puts its words and questions to the user until it is ready.

    If the command removes a private `folder` when the kernel dies, our files go into that one.
    """
    with contextlib.closing(Askpass(conversation, folder)) as askpass:
        try:
            child = Child(command, askpass.env)
        except OSError as error:
            raise SpmdError(
                f"The program that connects to {host.alias} cannot be run: {error}. "
                f"`{host.ssh_command}` has to work."
            ) from error
        try:
            _follow(child, host, conversation, askpass, is_ready)
        except BaseException:
            child.kill()
            child.close()
            raise
    return child


def _follow(
    child: Child,
    host: Destination,
    conversation: Conversation,
    askpass: Askpass,
    is_ready: Callable[[Child], bool],
) -> None:
    progress = _Progress(host, conversation)
    while True:
        asks = askpass.has_question(_POLL_S)
        ready, running = is_ready(child), child.is_running
        progress.read(child.log())  # last, so that it holds all that led up to those
        if not (ready or running):
            raise failure(child, host, conversation.is_attended)
        progress.show()
        if ready:
            return
        if asks:
            askpass.answer()
            progress.await_user()
        elif progress.quiet > progress.patience:
            raise unreachable(host, "timed out")


class _Progress:
    """How long silence may last. ssh's ConnectTimeout would count typing at a jump host."""

    def __init__(self, host: Destination, conversation: Conversation) -> None:
        self._host, self._conversation = host, conversation
        self._lines_read, self._last_sign = 0, time.monotonic()
        self._is_interactive = self._has_spoken = False
        self.patience = host.timeout

    @property
    def quiet(self) -> float:
        return time.monotonic() - self._last_sign

    def read(self, log: str) -> None:
        for line in log.split("\n")[self._lines_read : -1]:
            self._lines_read += 1
            self._last_sign = time.monotonic()
            if _INTERACTIVE.match(line):
                self._conversation.involve_user("your password, code or approval")
                self._is_interactive = True
                self.await_user()
            elif line.startswith("debug1: Server accepts key"):  # an agent may want approval
                self.await_user()
            elif line.startswith("debug1: Authenticating to"):
                self.patience = max(self._host.timeout, REPLY_TIMEOUT_S)
            elif line.startswith("debug1: Entering interactive session"):  # on to the next host
                self.patience = self._host.timeout
            elif not _CHATTER.match(line):
                self._conversation.hold(line)
                self._has_spoken = True
                self.await_user()  # it may have said to open a link

    def await_user(self) -> None:
        self._last_sign = time.monotonic()
        if self._conversation.is_attended:
            self.patience = APPROVAL_TIMEOUT_S

    def show(self) -> None:
        waits = self.quiet > LONG_WAIT_S
        if self._is_interactive or waits:
            self._conversation.flush()
        if waits and self._has_spoken and self._host.hops[0].setting("proxycommand"):
            # The only sign that a ProxyCommand has sent a push, or opened a browser.
            self._conversation.needs_user_again = True


def last_words(child: Child) -> str:
    lines = [line for line in child.log().splitlines() if line and not _CHATTER.match(line)]
    return printable("\n".join(lines[-_LAST_LINES:]))


def failure(child: Child, host: Destination, is_attended: bool) -> SpmdError:
    """A program that has ended has either been refused, or not got through."""
    said = last_words(child)
    if _HOST_KEY.search(said):
        return SpmdError(
            f"The host key of {host.alias} was not accepted, so nothing was sent:\n{said}\n"
            f"Check it with the cluster's administrators; `{host.ssh_command}` has to work."
        )
    denied = _DENIED.search(said)
    if denied and not is_attended and re.search("password|keyboard-interactive", denied[1]):
        return needs_user(host.alias, "your password, code or approval")
    if denied or _REFUSAL.search(said) or child.process.returncode in (126, 127):
        return SpmdError(
            f"The login to {host.alias} was refused:\n{said}\n`{host.ssh_command}` has to work."
        )
    return unreachable(host, said)
