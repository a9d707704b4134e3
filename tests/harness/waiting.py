"""Waiting for what gives no notice, such as a job leaving the queue."""

import os
import time

import psutil

PATIENCE_S = float(
    os.environ.get("SPMD_TEST_PATIENCE", 180)
)  # reached only by a test that is about to fail


def eventually(condition):
    deadline, gap = time.monotonic() + PATIENCE_S, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(gap)
        gap = min(gap * 1.5, 0.5)  # Asking SLURM takes CPU time from the other tests.
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
