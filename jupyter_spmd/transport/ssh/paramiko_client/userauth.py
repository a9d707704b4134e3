"""Proving who the user is (RFC 4252 and 4256), over a connection that paramiko has encrypted.

paramiko's own methods prompt on its network thread, cannot ask whether a key would do before
unlocking it, and hide which methods remain. Here its thread only queues the server's messages.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import queue
import time
from typing import Any

import paramiko
from paramiko import Message

from ....protocol.errors import SpmdError
from ...timed_call import WAKE_S
from ..config import Destination
from ..prompts import APPROVAL_TIMEOUT_S, LONG_WAIT_S, REPLY_TIMEOUT_S, Conversation, printable
from .keys import CERTIFICATE, Identities, Identity
from .ssh_agent import Agent

_SERVICE_REQUEST, _SERVICE_ACCEPT = 5, 6
_REQUEST, _FAILURE, _SUCCESS, _BANNER = 50, 51, 52, 53
_CONTINUE, _ANSWERS = 60, 61  # 60 is "this key would do", "new password" or questions, by method
_SWITCHES = {
    "publickey": "pubkeyauthentication",
    "keyboard-interactive": "kbdinteractiveauthentication",
    "password": "passwordauthentication",
}


class _Outcome(enum.Enum):
    REFUSED = enum.auto()
    PARTIAL = enum.auto()
    ACCEPTED = enum.auto()


class _Inbox:
    """Stands in for paramiko's `AuthHandler`."""

    def __init__(self, session: Any) -> None:
        self.messages: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._accepted = False
        self._handler_table = {
            kind: functools.partial(self._take, kind)
            for kind in (_SERVICE_ACCEPT, _FAILURE, _SUCCESS, _BANNER, _CONTINUE)
        }
        self._on_success = session._auth_trigger
        session.auth_handler = self

    def _take(self, kind: int, message: Message) -> None:
        if kind == _SUCCESS:
            self._accepted = True
            self._on_success()
        self.messages.put((kind, message))

    def is_authenticated(self) -> bool:
        return self._accepted

    def abort(self) -> None:
        pass


class Authentication:
    """Owns the progress of one login. The thread that logs in drives it."""

    def __init__(
        self, session: paramiko.Transport, host: Destination, conversation: Conversation
    ) -> None:
        self._session: Any = session
        self._host, self._conversation = host, conversation
        self._who = f"{host.user}@{host.hostname}"
        self._inbox = _Inbox(session)
        self._methods = _usable_methods(host)
        self._offered: list[str] = []  # the methods that the server would go on with
        self._notes: list[str] = []
        self._used: set[bytes] = set()
        self._tries_left = 0
        self._has_banner = False

    def run(self) -> None:
        """Raises SpmdError for a refusal, and OSError or EOFError for the network."""
        self._send(_SERVICE_REQUEST, Message().add_string("ssh-userauth"))
        self._send(_REQUEST, self._body("none", Message()))  # in the same round trip
        self._receive()
        outcome = self._outcome(*self._receive())
        with contextlib.closing(Agent(self._host)) as agent:
            identities = Identities(self._host, agent, self._conversation, self._notes)
            while outcome is not _Outcome.ACCEPTED:
                if (outcome := self._pass_stage(identities)) is _Outcome.REFUSED:
                    raise self.refusal()

    def _pass_stage(self, identities: Identities) -> _Outcome:
        host = self._host
        self._notes.clear()
        # Shared by both ways of typing a password, as sites lock an account after a few.
        self._tries_left = int(host.setting("numberofpasswordprompts"))
        for method in self._methods:
            if method not in self._offered:
                continue
            outcome = self._by_key(identities) if method == "publickey" else self._by_typing(method)
            if outcome is not _Outcome.REFUSED:
                return outcome
        return _Outcome.REFUSED

    def _by_key(self, identities: Identities) -> _Outcome:
        tried = set(self._used)
        for identity in identities:
            if identity.public in tried:
                continue
            tried.add(identity.public)
            if (outcome := self._offer(identity)) is not _Outcome.REFUSED:
                self._used.add(identity.public)
                return outcome
            if "publickey" not in self._offered:
                break
        if not self._notes:
            self._notes.append("no key was found")
        return _Outcome.REFUSED

    def _offer(self, identity: Identity) -> _Outcome:
        how = identity.kind.removesuffix(CERTIFICATE)
        if how == "ssh-rsa":
            known = self._session.server_extensions.get("server-sig-algs", b"rsa-sha2-512")
            how = "rsa-sha2-512" if b"rsa-sha2-512" in known else "rsa-sha2-256"
        algorithm = how + CERTIFICATE * identity.kind.endswith(CERTIFICATE)

        def fields(signed: bool) -> Message:
            return Message().add_boolean(signed).add_string(algorithm).add_string(identity.public)

        kind, reply = self._request("publickey", fields(signed=False))
        if kind == _CONTINUE:
            covered = Message().add_string(self._session.session_id).add_byte(bytes([_REQUEST]))
            covered.add_bytes(self._body("publickey", fields(signed=True)).asbytes())
            if not (signature := identity.sign(covered.asbytes(), how)):
                return _Outcome.REFUSED
            kind, reply = self._request("publickey", fields(signed=True).add_string(signature))
        if (outcome := self._outcome(kind, reply)) is _Outcome.REFUSED:
            self._notes.append(f"{identity.label} was refused")
        return outcome

    def _by_typing(self, method: str) -> _Outcome:
        while self._tries_left > 0 and method in self._offered:
            self._conversation.involve_user("your password, code or approval")
            outcome, asked = self._by_password() if method == "password" else self._by_questions()
            if outcome is not _Outcome.REFUSED:
                return outcome
            if not asked:  # nothing was mistyped, and another try might be another push
                self._notes.append(f"{method} was refused")
                break
            self._tries_left -= 1
            if self._tries_left:
                self._conversation.tell("Permission denied, please try again.")
            else:
                self._notes.append("the password or code was refused")
        return _Outcome.REFUSED

    def _by_password(self) -> tuple[_Outcome, bool]:
        password = self._conversation.ask(f"{self._who}'s password:")
        kind, reply = self._request("password", Message().add_boolean(False).add_string(password))
        if kind == _CONTINUE:
            raise SpmdError(
                f"The password of {self._who} has expired. "
                f"Run `{self._host.ssh_command}` in a terminal to change it."
            )
        return self._outcome(kind, reply), True

    def _by_questions(self) -> tuple[_Outcome, bool]:
        devices = Message().add_string("").add_string(self._host.setting("kbdinteractivedevices"))
        (kind, reply), asked = self._request("keyboard-interactive", devices), False
        while kind == _CONTINUE:
            title, instructions, _ = _text(reply), _text(reply), _text(reply)
            self._conversation.tell(f"{title}\n{instructions}")
            answers = Message().add_int(count := reply.get_int())
            for _ in range(count):
                above, newline, line = _text(reply).rstrip().rpartition("\n")
                reply.get_boolean()  # whether to echo, but what is echoed is saved in the notebook
                answers.add_string(self._conversation.ask(f"{above}{newline}({self._who}) {line}"))
                asked = True
            self._send(_ANSWERS, answers)
            kind, reply = self._receive()
        return self._outcome(kind, reply), asked

    def _body(self, method: str, fields: Message) -> Message:
        body = Message().add_string(self._host.user).add_string("ssh-connection")
        return body.add_string(method).add_bytes(fields.asbytes())

    def _request(self, method: str, fields: Message) -> tuple[int, Message]:
        self._send(_REQUEST, self._body(method, fields))
        return self._receive()

    def _send(self, kind: int, fields: Message) -> None:
        self._session._send_message(Message().add_byte(bytes([kind])).add_bytes(fields.asbytes()))

    def _receive(self) -> tuple[int, Message]:
        """The clock starts here, so it never counts typing."""
        began, conversation = time.monotonic(), self._conversation
        while True:
            was_active = self._session.is_active()
            with contextlib.suppress(queue.Empty):
                kind, message = self._inbox.messages.get(timeout=WAKE_S * was_active)
                if kind != _BANNER:
                    return kind, message
                conversation.hold(_text(message))
                self._has_banner = True
                continue
            if not was_active:
                raise EOFError
            if (waited := time.monotonic() - began) > LONG_WAIT_S:
                conversation.flush()
            awaits_user = conversation.is_attended and (
                conversation.needs_user_again or self._has_banner
            )
            usual = max(self._host.timeout, REPLY_TIMEOUT_S)
            if waited > (APPROVAL_TIMEOUT_S if awaits_user else usual):
                raise TimeoutError("timed out")

    def _outcome(self, kind: int, reply: Message) -> _Outcome:
        if kind == _SUCCESS:
            return _Outcome.ACCEPTED
        if kind != _FAILURE:
            raise ConnectionError(f"the server sent message {kind} out of turn")
        self._offered = _text(reply).split(",")
        return _Outcome.PARTIAL if reply.get_boolean() else _Outcome.REFUSED

    def refusal(self, farewell: str = "") -> SpmdError:
        host, notes = self._host, list(dict.fromkeys(self._notes))
        self._conversation.flush()  # a banner may say why
        if farewell:
            notes.append(f"the server then said {printable(farewell)!r}")
            if "Too many" in farewell and self._tries_left:
                notes.append("`IdentitiesOnly yes` offers fewer keys")
        if unused := [m for m in self._offered if m in _SWITCHES and m not in self._methods]:
            why = "BatchMode" if host.is_on("batchmode") else "the SSH configuration"
            notes.append(f"it would take {' or '.join(unused)}, which {why} rules out")
        if foreign := [method for method in self._offered if method and method not in _SWITCHES]:
            kerberos = " (Kerberos)" if any("gssapi" in method for method in foreign) else ""
            notes.append(
                f"it would take {' or '.join(foreign)}{kerberos}, which paramiko cannot do, "
                "so pass ssh=openssh"
            )
        if host.setting("pkcs11provider"):
            notes.append("a PKCS11Provider needs ssh=openssh")
        causes = "; ".join(notes)
        other_client = " If it does, pass ssh=openssh." if "ssh=openssh" not in causes else ""
        return SpmdError(
            f"{host.alias} refused the login of {self._who}: {causes}. "
            f"`{host.ssh_command}` has to work.{other_client}"
        )


def _usable_methods(host: Destination) -> list[str]:
    preferred = host.setting("preferredauthentications") or ",".join(_SWITCHES)
    usable = ["publickey"] if host.is_on("batchmode") else _SWITCHES
    return [name for name in preferred.split(",") if name in usable and host.is_on(_SWITCHES[name])]


def _text(message: Message) -> str:
    return message.get_binary().decode(errors="replace")
