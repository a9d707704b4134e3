"""Passwords, codes and pushes."""

import time

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.transport.base import NeedsUser, TransportError
from jupyter_spmd.transport.factory import make_transport

from ..harness.logins import ScriptedServer, Typist
from ..harness.waiting import eventually

PASSWORD, INTERACTIVE = ScriptedServer.PASSWORD, "keyboard-interactive"
CODE = ("Look at your token.", {"Code: ": "123456"})
PUSH = ("Approve the push on your phone.", {})
LOGINS = {
    "key then code": (["publickey", INTERACTIVE], [CODE], ["123456"]),
    "password then code": (["password", INTERACTIVE], [CODE], [PASSWORD, "123456"]),
    "key then push": (["publickey", INTERACTIVE], [PUSH], []),
    "two questions then push": (
        [INTERACTIVE],
        [("Welcome.", {"Password: ": PASSWORD, "1. Push\n2. Call\nOption: ": "1"}), PUSH],
        [PASSWORD, "1"],
    ),
}


@pytest.mark.parametrize(("stages", "rounds", "answers"), LOGINS.values(), ids=LOGINS)
def test_each_factor_is_used_once_and_never_unattended(scripted, connect, stages, rounds, answers):
    server, user = scripted(*stages, rounds=rounds), Typist(*answers)
    transport = connect(server.config, user)
    transport.log_in()
    transport.log_in()
    assert (server.pushes, server.typed, user.echoed) == (1, answers, [])
    assert all(instructions in user.told for instructions, _ in rounds)
    assert not any("\n" in prompt for prompt in user.prompts)

    user.present, attempts = False, list(server.attempts)
    transport.log_in()
    server.drop_logins()
    eventually(lambda: not transport.answers())
    with pytest.raises(NeedsUser):
        transport.log_in()
    assert server.attempts == attempts

    user.present, user.answers = True, list(answers)
    transport.log_in()
    assert server.pushes == 2

    user.present = False
    server.close()
    eventually(lambda: not transport.answers())
    with pytest.raises(TransportError, match="Cannot reach login"):
        transport.log_in()


def test_a_key_alone_logs_in_again_unattended(scripted, connect):
    server, user = scripted("publickey"), Typist()
    transport = connect(server.config, user)
    transport.log_in()
    user.present = False
    server.drop_logins()
    eventually(lambda: not transport.answers())
    transport.log_in()
    assert transport.answers()


def test_a_first_login_with_nobody_there_sends_no_push(scripted, connect):
    server, user = scripted("publickey", INTERACTIVE, rounds=[PUSH]), Typist()
    user.present = False
    with pytest.raises(NeedsUser):
        connect(server.config, user).log_in()
    assert server.pushes == 0


def test_a_password_may_be_mistyped_twice(scripted, connect):
    server = scripted("password", banner="Use your \x1b[2Jcampus password.\n")
    connect(server.config, user := Typist("a", "b", PASSWORD)).log_in()
    assert "campus password" in user.told
    assert "\x1b" not in user.told
    assert "try again" in user.told
    with pytest.raises(SpmdError, match="refused") as refusal:
        connect(server.config, Typist("a", "b", "c")).log_in()
    assert refusal.type is SpmdError


@pytest.mark.parametrize("client", ["paramiko"])
def test_a_denied_push_is_not_sent_again(scripted, connect):
    server = scripted("publickey", INTERACTIVE, rounds=[PUSH], approves=False)
    with pytest.raises(SpmdError, match="refused"):
        connect(server.config).log_in()
    assert server.pushes == 1


def test_preferred_authentications_choose_the_method(scripted, connect):
    settings = {"PreferredAuthentications": "password"}
    server = scripted(f"publickey,{INTERACTIVE},password", rounds=[CODE], settings=settings)
    connect(server.config, Typist(PASSWORD)).log_in()
    assert server.attempts == ["none", "password"]


def test_batch_mode_asks_nothing(scripted, connect):
    server = scripted("password", settings={"BatchMode": "yes"})
    with pytest.raises(SpmdError, match=r"refused(.|\n)*password"):
        connect(server.config).log_in()
    assert server.attempts == ["none"]


def test_typing_does_not_count_against_the_timeout(scripted, connect, monkeypatch):
    server, now, late = scripted("password"), time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(late))

    class Slow(Typist):
        def ask(self, prompt, secret):
            late.append(600)
            return PASSWORD

    connect(server.config, Slow()).log_in()
    assert server.typed == [PASSWORD]


def test_kerberos_is_left_to_openssh(scripted):
    server = scripted("gssapi-with-mic")
    with pytest.raises(SpmdError, match=r"Kerberos.*ssh=openssh"):
        make_transport("login", str(server.config), "paramiko", Typist()).log_in()
