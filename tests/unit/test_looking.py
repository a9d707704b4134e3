"""Looking at a rank's threads must not hang it, or hold its memory."""

import gc
import subprocess
import sys
import threading
import weakref

from jupyter_spmd.remote.recovery.activity import communicating_threads

from ..harness.waiting import PATIENCE_S

PROGRAM = """
import gc, threading, time
from jupyter_spmd.remote.stacks import Stack

class Garbage:
    def __del__(self): time.sleep(0.0001)  # lets go of the GIL, as closing a pipe does

def look():
    while True:
        for count in range(1, 9):
            gc.set_threshold(count)
            cycle = Garbage(); cycle.itself = cycle; del cycle
            Stack.of_main_thread()

gc.freeze()
threading.Thread(target=look, daemon=True).start()
for _ in range(2000):
    thread = threading.Thread(target=int); thread.start(); thread.join()
print("ended", flush=True)
__import__("os")._exit(0)
"""


def test_beside_a_collection_and_the_start_of_a_thread():
    command = [sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE_S) == "ended\n"


def test_a_functions_variables_are_freed_as_it_returns():
    def step():
        activations = set()
        (looking := threading.Thread(target=communicating_threads)).start()
        looking.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
