"""Keeping one SSH login for all shells and routes, whichever client makes it.

Any thread may call. A login is made in the calling thread, since only that one may prompt.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol, TypeVar

from ...protocol.errors import Interrupted
from ..base import ByteStream, Route, TransportError, User
from ..loopback_bridge import bridge
from ..timed_call import WAKE_S, Attempt, call_within
from .config import Destination
from .prompts import Conversation, needs_user, printable
from .tcp import check_reachable

SHELL_COMMAND = "bash -l"  # reads alike in every login shell, and sets PATH and `module` up
ROUND_TRIP_S = 5.0
_RELEASE_S = 5.0  # sshd counts a closed session until its process has ended
_SHELL_START_S = 120.0
_OTHER_LOGIN_S = 15.0
# TCP doubles its pause between tries, so a login can stay silent as long again as a cut lasted.
_UNNOTICED_S = 10.0
_LONGEST_PAUSE_S = 120.0
_LONGEST_ATTENDED_S = 30.0

T = TypeVar("T")


class SessionRefused(Exception):
    """The server allows this login no further session now."""


class Session(ByteStream, Protocol):
    def why_ended(self) -> Exception:
        """`SessionRefused`, or an EOFError with what was written to standard error."""


class Login(Protocol):
    """Its calls may block for as long as the network is cut, and fail with OSError or EOFError."""

    def is_open(self) -> bool:
        """Whether it is not known to have ended. This one does not block."""

    def ping(self) -> bool: ...

    def open_session(self) -> Session:
        """Runs `SHELL_COMMAND`."""

    def open_tunnel(self, host: str, port: int) -> ByteStream: ...

    def close(self) -> None: ...


class Client(Protocol):
    def borrow(self) -> Login | None:
        """A login that the user has made already."""

    def log_in(self, conversation: Conversation) -> Login: ...


class _Kept:
    """A login, and what is known of its health."""

    def __init__(self, login: Login) -> None:
        self.login = login
        self._lock = threading.Lock()
        self._ping: Attempt[bool] | None = None
        self._silent_since: float | None = None
        self.due: float | None = None  # when it should have answered, now that the network is back

    def answers(self, seconds: float | None = None) -> bool:
        began = time.monotonic()
        with self._lock:
            if self._ping is None or self._ping.ends_within(0):  # or they pile up during a cut
                self._ping = Attempt(self.login.ping)
            ping = self._ping
        if ping.ends_within(seconds or ROUND_TRIP_S) and ping.result():
            self._silent_since = self.due = None
            return True
        self._silent_since = self._silent_since or began
        return False

    def note_network_is_back(self) -> float:
        now = time.monotonic()
        silence = now - (self._silent_since or now) + _UNNOTICED_S
        self.due = now + min(silence, _LONGEST_PAUSE_S)
        return self.due


class SshTransport:
    """Owns the login that is kept, and makes a new one when that has gone."""

    def __init__(self, destination: Destination, client: Client, user: User) -> None:
        self.name = destination.alias
        self._destination, self._client, self._user = destination, client, user
        self._turn = threading.Lock()  # held for the whole of a login
        self._lock = threading.Lock()  # for the two below
        self._kept: _Kept | None = None
        self._closings = 0
        self._needs_user = self._is_users_turn = False

    def log_in(self) -> None:
        try:
            with self._own_turn():
                self._log_in()
        except KeyboardInterrupt:
            raise Interrupted(f"The login to {self.name} was given up.") from None

    @contextlib.contextmanager
    def _own_turn(self) -> Iterator[None]:
        deadline = time.monotonic() + _OTHER_LOGIN_S
        while not self._turn.acquire(timeout=WAKE_S):
            if time.monotonic() > deadline and not self._user.is_present():
                raise TransportError(f"The login to {self.name} is still being made.")
        try:
            yield
        finally:
            self._turn.release()

    def _log_in(self) -> None:
        closings, old = self._closings, self._kept
        self._is_users_turn &= not self._user.is_present()
        if old and (old.answers() or (self._needs_user and self._recovers(old))):
            return
        if (borrowed := self._client.borrow()) and (new := _Kept(borrowed)).answers():
            self._needs_user = True  # for all we know
            self._keep(new, closings)
            return
        if borrowed:
            borrowed.close()
        if self._needs_user and not self._user.is_present():
            self._check_reachable()
            self._is_users_turn = True
            raise needs_user(self.name, "your password, code or approval again")
        conversation = Conversation(self.name, self._user)
        try:
            login = self._client.log_in(conversation)
        except BaseException:
            self._needs_user |= conversation.needs_user_again
            raise
        self._needs_user = conversation.needs_user_again
        self._keep(_Kept(login), closings)

    def _check_reachable(self) -> None:
        """From OpenSSH 9.8, sshd blocks an address that keeps connecting without logging in."""
        if not self._is_users_turn:
            check_reachable(self._destination)

    def _recovers(self, old: _Kept) -> bool:
        """Gives a silent login its chance, as a new one would cost another second factor."""
        if not old.login.is_open():
            return False
        if (due := old.due) is None:
            self._check_reachable()
            due = old.note_network_is_back()
        if (left := due - time.monotonic()) <= 0:
            try:
                self._check_reachable()
            except TransportError:
                old.due = None  # cut again
                raise
            return False
        if self._user.is_present():
            return old.answers(min(left, _LONGEST_ATTENDED_S))
        if old.answers(min(left, ROUND_TRIP_S)):
            return True
        if old.login.is_open():
            raise TransportError(
                f"{self.name} can be reached again, but the login is still silent."
            )
        return False

    def _keep(self, new: _Kept, closings: int) -> None:
        with self._lock:
            wanted = closings == self._closings
            spare, self._kept = (self._kept, new) if wanted else (new, None)
        if spare:
            spare.login.close()
        if not wanted:
            raise TransportError(f"The login to {self.name} was closed while it was being made.")

    def answers(self) -> bool:
        kept = self._kept
        return kept is not None and kept.answers()

    def open_shell(self) -> ByteStream:
        kept, pause = self._current(), 0.05
        deadline = time.monotonic() + _RELEASE_S
        while True:
            try:
                return _start_shell(kept)
            except SessionRefused:
                if time.monotonic() > deadline:
                    raise TransportError(
                        f"{self.name} refused another session on this login. Its MaxSessions "
                        "are in use; try again when one has ended."
                    ) from None
            except (OSError, EOFError) as error:
                cause = printable(str(error)).strip() or "the connection was closed"
                raise TransportError(f"{self.name} did not start a shell: {cause}") from error
            time.sleep(pause)  # the server gives no notice of a free session
            pause = min(2 * pause, 1.0)

    def route(self, host: str, port: int) -> Route:
        tunnel = partial(self._current().login.open_tunnel, host, port)
        try:
            return bridge(call_within(ROUND_TRIP_S, tunnel, lambda late: late.close(), "no answer"))
        except (OSError, EOFError) as error:
            raise TransportError(f"{host}:{port}: {error}") from error

    def close(self) -> None:
        with self._lock:
            kept, self._kept = self._kept, None
            self._closings += 1
        if kept:
            kept.login.close()

    def _current(self) -> _Kept:
        if (kept := self._kept) is None:
            raise TransportError(f"There is no login to {self.name}.")
        return kept


def _start_shell(kept: _Kept) -> Session:
    session = _while_answering(kept, kept.login.open_session, lambda late: late.close())
    try:
        _while_answering(kept, lambda: _skip_banners(session), lambda _: None)
    except BaseException:
        session.close()
        raise
    return session


def _while_answering(kept: _Kept, call: Callable[[], T], dispose: Callable[[T], object]) -> T:
    """Start-up files may be slow, which is no reason to be slow to notice a cut network."""
    attempt, deadline = Attempt(call), time.monotonic() + _SHELL_START_S
    try:
        while not attempt.ends_within(ROUND_TRIP_S):
            if not kept.answers():
                raise TimeoutError("the login does not answer.")
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"`{SHELL_COMMAND}` hangs there. Look in your shell's start-up files for "
                    "something that waits for input or starts another shell."
                )
        return attempt.result()
    except BaseException:
        attempt.abandon(dispose)
        raise


def _skip_banners(session: Session) -> None:
    """Reads past all that the start-up files print, and joins bash's two outputs."""
    mark, received = secrets.token_hex(8), b""
    with contextlib.suppress(OSError):  # reading then tells why
        # In two parts, as start-up files may have left `set -v` or `set -x` on.
        session.sendall(f"set +evx; exec 2>&1; printf %s%s {mark} ready\n".encode())
    while f"{mark}ready".encode() not in received:
        try:
            data = session.recv(2**16)
        except ConnectionError:
            data = b""
        if not data:
            if isinstance(error := session.why_ended(), EOFError):
                raise EOFError(f"{received[-500:].decode(errors='replace')}{error}")
            raise error
        received = received[-500:] + data
