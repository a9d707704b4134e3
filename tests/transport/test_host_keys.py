"""Knowing the server."""

import subprocess

import pytest

from jupyter_spmd import SpmdError

from ..harness.logins import Typist, certify, new_key, public


@pytest.fixture
def known(tmp_path):
    return tmp_path / "known hosts"


@pytest.fixture
def login_key(cluster):
    return cluster.state / "etc/ssh/login_key"


def fingerprint(key):
    return subprocess.check_output(["ssh-keygen", "-l", "-f", key], text=True).split()[1]


def test_an_unknown_key_is_asked_about_and_remembered(client, config, whoami, known, login_key):
    path = config(UserKnownHostsFile=known, HashKnownHosts="yes")
    with pytest.raises(SpmdError, match="was not accepted"):
        whoami(path, Typist("no"))
    absent = Typist()
    absent.present = False
    with pytest.raises(SpmdError, match=r"was not accepted|needs an answer"):
        whoami(path, absent)
    assert not known.exists()

    known.write_text("# a comment" + "\n" * (client == "openssh"))  # which needs the line ended
    assert whoami(path, user := Typist("what?", fingerprint(login_key))) == "spmd"
    assert fingerprint(login_key) in user.told
    assert user.echoed == user.prompts
    assert known.read_text().splitlines()[1].startswith("|1|")
    assert whoami(path) == "spmd"


def test_strict_host_key_checking(config, whoami, known):
    with pytest.raises(SpmdError, match="host key of login"):
        whoami(config(UserKnownHostsFile=known, StrictHostKeyChecking="yes"))
    assert whoami(config(UserKnownHostsFile="/dev/null", StrictHostKeyChecking="no")) == "spmd"
    lenient = {"StrictHostKeyChecking": "accept-new", "HostKeyAlias": "cluster"}
    assert whoami(config(UserKnownHostsFile=known, **lenient)) == "spmd"
    assert known.read_text().startswith("cluster ssh-ed25519 ")


@pytest.mark.parametrize("policy", ["ask", "accept-new"])
def test_a_changed_key_is_refused(cluster, config, whoami, known, tmp_path, policy):
    known.write_text(before := f"{cluster.address} {public(new_key(tmp_path / 'stranger'))}")
    with pytest.raises(SpmdError, match=r"(?is)has changed.*ssh-keygen -f") as refusal:
        whoami(config(UserKnownHostsFile=known, StrictHostKeyChecking=policy))
    assert refusal.type is SpmdError
    assert known.read_text() == before


def test_a_revoked_key_is_refused(cluster, config, whoami, known, login_key, tmp_path):
    known.write_text(f"{cluster.address} {public(login_key)}@revoked * {public(login_key)}")
    listed, krl = login_key.with_suffix(".pub"), tmp_path / "krl"
    subprocess.run(["ssh-keygen", "-q", "-k", "-f", krl, listed], check=True)
    for changes in (
        {"UserKnownHostsFile": known},
        *({"RevokedHostKeys": f} for f in (listed, krl)),
    ):
        with pytest.raises(SpmdError, match="revoked"):
            whoami(config(StrictHostKeyChecking="yes", **changes))


def test_the_known_one_of_several_keys_is_asked_for(sshd, cluster, config, whoami, known, tmp_path):
    key = new_key(tmp_path / "key", kind="rsa", flags=("-b", "2048"))
    server = sshd(
        "HostKey /etc/ssh/login_key", "HostKey @/host_key", files={"host_key": key.read_text()}
    )
    known.write_text(f"[{cluster.address}]:{server.port} {public(key)}")
    assert whoami(config(Port=server.port, UserKnownHostsFile=known)) == "spmd"


@pytest.mark.parametrize(
    ("name", "flags", "signer", "is_valid"),
    [
        ("cluster", [], "authority", True),
        ("another", [], "authority", False),
        ("cluster", ["-V", "-2d:-1d"], "authority", False),
        ("cluster", [], "stranger", False),
    ],
)
def test_host_certificates(sshd, config, whoami, known, tmp_path, name, flags, signer, is_valid):
    keys = {each: new_key(tmp_path / each) for each in ("host", "authority", "stranger")}
    certificate = certify(keys["host"], keys[signer], name, "-h", *flags)
    files = {"host_key": keys["host"].read_text(), "certificate": certificate.read_text()}
    server = sshd("HostKey @/host_key", "HostCertificate @/certificate", files=files)
    known.write_text(f"@cert-authority clu* {public(keys['authority'])}")
    path = config(Port=server.port, UserKnownHostsFile=known, HostKeyAlias="cluster")
    if is_valid:
        assert whoami(path) == "spmd"
    else:
        with pytest.raises(SpmdError, match="was not accepted"):
            whoami(path, Typist("no"))
