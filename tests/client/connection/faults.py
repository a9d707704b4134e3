"""What networks and login nodes do to a connection."""

from contextlib import contextmanager, suppress

import psutil


@contextmanager
def cut(cluster, host="login"):
    cluster.control("cut", host)
    try:
        yield
    finally:
        cluster.control("heal", host)


@contextmanager
def slow_link(cluster, rate):
    """Holds back what the login node sends."""
    qdisc = "/usr/sbin/tc qdisc {} dev uplink root"
    cluster.as_root("login", f"{qdisc.format('add')} tbf rate {rate} burst 16kb limit 4mb")
    try:
        yield
    finally:
        cluster.as_root("login", qdisc.format("del"))


def logins(cluster):
    """The processes of the test cluster's sshd that serve its user."""
    init = psutil.Process(int((cluster.state / "login.pid").read_text()))
    uid, found = cluster.home.stat().st_uid, []
    for process in init.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.uids().real == uid and process.name().startswith("sshd"):
                found.append(process)
    return found


def drop_logins(cluster):
    for process in logins(cluster):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def says_reconnecting(cell):
    return "reconnecting…" in cell.text
