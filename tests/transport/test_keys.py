"""The user's keys, certificates and agent."""

import base64
from pathlib import Path

import pytest
from paramiko import Message

from jupyter_spmd import SpmdError

from ..harness.logins import Typist, certify, new_key, public

only_paramiko = pytest.mark.parametrize("client", ["paramiko"])
SMALL_RSA = ("-b", "2048")


@pytest.fixture
def accepting(sshd):
    """The port of a server that takes these keys."""
    return lambda *keys: sshd(files={"authorized_keys": "".join(map(public, keys))}).port


@only_paramiko
def test_every_kind_of_key_file(accepting, config, whoami, tmp_path):
    keys = [
        new_key(tmp_path / "rsa", "phrase", "rsa", SMALL_RSA),
        new_key(tmp_path / "pem", "phrase", "rsa", (*SMALL_RSA, "-m", "PEM")),
        new_key(tmp_path / "pkcs8", "phrase", "ecdsa", ("-m", "PKCS8")),
        new_key(tmp_path / "ecdsa", "", "ecdsa", ("-b", "521")),
    ]
    port = accepting(*keys)
    for key in keys:
        Path(f"{key}.pub").unlink()
        assert whoami(config(Port=port, IdentityFile=key), Typist("phrase")) == "spmd"


def test_only_a_key_that_would_do_is_unlocked(accepting, config, whoami, tmp_path):
    useless, key = new_key(tmp_path / "useless", "other"), new_key(tmp_path / "key", "phrase")
    user = Typist("mistyped", "phrase")
    assert whoami(config(Port=accepting(key), IdentityFile=[useless, key]), user) == "spmd"
    assert all(str(key) in prompt for prompt in user.prompts)
    assert user.echoed == []


@only_paramiko
def test_an_unlocked_key_serves_later_logins_unattended(accepting, config, connect, tmp_path):
    key, user = new_key(tmp_path / "key", "phrase"), Typist("phrase")
    transport = connect(config(Port=accepting(key), IdentityFile=key), user)
    transport.log_in()
    transport.close()
    user.present = False
    transport.log_in()
    assert transport.answers()


def test_the_agent(accepting, agent, config, whoami, tmp_path, monkeypatch):
    key = new_key(tmp_path / "key", kind="rsa", flags=SMALL_RSA)
    address, port = agent(key), accepting(key)
    key.unlink()
    named = config(Port=port, IdentityFile=tmp_path / "key.pub", IdentityAgent=address)
    assert whoami(named) == "spmd"

    monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
    unnamed = {"Port": port, "IdentityFile": tmp_path / "missing"}
    assert whoami(config(**unnamed, IdentitiesOnly="no")) == "spmd"
    for changes in ({"IdentitiesOnly": "yes"}, {"IdentitiesOnly": "no", "IdentityAgent": "none"}):
        with pytest.raises(SpmdError, match="refused"):
            whoami(config(**unnamed, **changes))


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_certificates(sshd, agent, config, whoami, tmp_path, kind):
    authority = new_key(tmp_path / "authority")
    key = new_key(tmp_path / "key", kind=kind, flags=SMALL_RSA * (kind == "rsa"))
    port = sshd("TrustedUserCAKeys @/authority", files={"authority": public(authority)}).port
    certificate = certify(key, authority, "spmd")
    assert whoami(config(Port=port, IdentityFile=key)) == "spmd"

    assert whoami(config(Port=port, IdentityFile=[certificate, key])) == "spmd"

    address = agent(key)
    elsewhere = certificate.rename(tmp_path / "spmd.crt")
    by_token = {"IdentityFile": key, "CertificateFile": elsewhere.with_name("%r.crt")}
    assert whoami(config(Port=port, **by_token)) == "spmd"

    key.unlink()
    held = {"IdentityFile": key, "IdentityAgent": address, "IdentitiesOnly": "no"}
    assert whoami(config(Port=port, **held)) == "spmd"


def test_too_many_keys_is_a_refusal(sshd, config, whoami, tmp_path):
    keys = [new_key(tmp_path / name) for name in "abc"]
    with pytest.raises(SpmdError, match="Too many authentication failures") as refusal:
        whoami(config(Port=sshd("MaxAuthTries 2").port, IdentityFile=keys))
    assert refusal.type is SpmdError


@only_paramiko
def test_keys_that_paramiko_cannot_use_are_named(accepting, config, whoami, tmp_path):
    kind, fido, broken = "sk-ssh-ed25519@openssh.com", tmp_path / "fido", tmp_path / "broken"
    blob = Message().add_string(kind).add_string(bytes(range(32))).add_string("ssh:").asbytes()
    Path(f"{fido}.pub").write_text(f"{kind} {base64.b64encode(blob).decode()}\n")
    fido.write_text("a handle that only the device can use")
    broken.write_text("not a key")
    with pytest.raises(SpmdError) as refusal:
        whoami(config(Port=accepting(fido), IdentityFile=[fido, broken]))
    assert f"{fido} is a hardware (FIDO) key, which needs ssh=openssh" in str(refusal.value)
    assert f"{broken} is not a key that paramiko can read" in str(refusal.value)
