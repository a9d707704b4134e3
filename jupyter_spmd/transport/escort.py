"""Seeing a program that connects for us, `ssh` or a ProxyCommand, through its login."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Sequence

from ..protocol.errors import SpmdError
from .askpass import Askpass
from .child import Child
from .conversation import APPROVAL_TIMEOUT_S, LONG_WAIT_S, Conversation, needs_user, printable
from .dialing import unreachable
from .ssh_config import Destination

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


def escort(
    command: Sequence[str] | str,
    host: Destination,
    conversation: Conversation,
    is_ready: Callable[[Child], bool],
) -> Child:
    """Starts `command`, and puts its words and questions to the user until it is ready."""
    with contextlib.closing(Askpass(conversation)) as askpass:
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
    seen, last_sign, has_spoken, is_interactive = 0, time.monotonic(), False, False
    while True:
        asks = askpass.has_question(_POLL_S)
        ready, running = is_ready(child), child.is_running
        lines = child.log().split("\n")[:-1]  # read last, so that it holds all that led up to those
        for line in lines[seen:]:
            last_sign = time.monotonic()
            if _INTERACTIVE.match(line):
                conversation.involve_user("your password, code or approval")
                is_interactive = True
            elif not _CHATTER.match(line):
                conversation.hold(line)
                has_spoken = True
        seen, quiet = len(lines), time.monotonic() - last_sign
        if not (ready or running):
            raise failure(child, host, conversation.is_attended)
        if is_interactive or quiet > LONG_WAIT_S:
            conversation.flush()
        if ready:
            return
        # Our own clock, since ssh's ConnectTimeout would count typing at a jump host's prompt.
        awaits_user = conversation.is_attended and (has_spoken or conversation.needs_user_again)
        if asks:
            askpass.answer()
            last_sign = time.monotonic()
        elif quiet > (APPROVAL_TIMEOUT_S if awaits_user else host.timeout):
            raise unreachable(host, "timed out")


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
