"""The transfers again, to a compute node of the test cluster, against OpenSSH to its login node."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..arena import Arena, make_ready, running
from ..contenders import Spmd
from ..contenders.base import expect
from ..results import US, Ratio, Row
from .transfer import MB, NOTE, TITLES, move

CAT = "`ssh cat`"


def measure(arena: Arena) -> list[Row]:
    from tests.harness.cluster import Cluster, why_unavailable  # only this work needs them

    arena.clear()
    rows = [Row(f"{title} over SSH", "MB/s", (Ratio(CAT, at_least=0.7),)) for title in TITLES]
    rows[0].note = "OpenSSH has its defaults, and its login is not timed."
    rows[-1].note = NOTE
    kinds = arena.kinds("ssh", rows)
    for row in rows:
        row.absent |= {k.name: "Not set up on the test cluster." for k in kinds if k is not Spmd}
    if Spmd not in kinds:
        return rows
    if reason := why_unavailable():
        for row in rows:
            row.absent[US] = f"Skipped: {reason}."
        return rows
    data = os.urandom(MB * 10**6)
    with arena.turn(US, rows), contextlib.closing(Cluster()) as cluster:
        (file := cluster.home / "field-benchmark.bin").write_bytes(data)
        try:
            with running(Spmd(4, f"{cluster.options} linger=1m")) as ours:
                make_ready(ours)
                for _ in arena.rounds(3):
                    move(ours, rows)
                    rows[0].add(CAT, MB / _download(cluster.ssh_config, file.name, data))
                    rate = MB / _upload(cluster.ssh_config, data)
                    rows[1].add(CAT, rate)
                    rows[2].add(CAT, rate)
        finally:
            file.unlink()
    return rows


def _download(config: Path, name: str, data: bytes) -> float:
    received = bytearray(len(data))
    with _logged_in(config, f"read go; cat {name}") as ssh:
        began = time.perf_counter()
        ssh.stdin.close()
        ssh.stdout.readinto(received)
        seconds = time.perf_counter() - began
    expect(CAT, zlib.crc32(received), zlib.crc32(data))
    return seconds


def _upload(config: Path, data: bytes) -> float:
    with _logged_in(config, "wc -c") as ssh:  # as quick as `cat >/dev/null`, and can be checked
        began = time.perf_counter()
        ssh.stdin.write(data)
        ssh.stdin.close()
        count = ssh.stdout.readline()
        seconds = time.perf_counter() - began
    expect(CAT, count, b"%d\n" % len(data))
    return seconds


@contextlib.contextmanager
def _logged_in(config: Path, script: str) -> Iterator[subprocess.Popen[bytes]]:
    command = ["ssh", "-F", str(config), "testbed", f"echo; {script}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:
        ssh.stdout.readline()
        yield ssh
