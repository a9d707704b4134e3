"""Looking at a rank's threads must not hang it, crash it, or hold its memory."""

import gc
import subprocess
import sys
import threading
import weakref

from jupyter_spmd.remote.common.stacks import Stack
from jupyter_spmd.remote.engine.recovery.thread_activity import communicating_threads
from jupyter_spmd.remote.engine.runtime.heap import holders_of

from ...harness.waiting import PATIENCE_S

PROGRAM = """
import gc, os, sys, threading, time, weakref
from jupyter_spmd.remote.common.stacks import Stack

class Garbage:
    def __del__(self): time.sleep(0.0001)  # lets go of the GIL, as closing a pipe does

# One at a time. Or it would pile up faster than a collection in the main thread could end.
garbage = weakref.WeakSet()

def look():
    while True:
        for count in range(1, 20):
            gc.set_threshold(count)
            if not garbage:
                cycle = Garbage(); cycle.itself = cycle; garbage.add(cycle); del cycle
            Stack.of_main_thread()

gc.freeze()
sys.setswitchinterval(0.0005)
threading.excepthook = lambda raised: (print(raised.exc_value, flush=True), os._exit(1))
threading.Thread(target=look, daemon=True).start()
for _ in range(2000):
    thread = threading.Thread(target=int); thread.start(); thread.join()
print("ended", flush=True)
os._exit(0)
"""


def test_beside_a_collection_and_the_start_of_a_thread():
    command = [sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE_S) == "ended\n"


def test_no_collection_starts_as_the_main_threads_frames_are_walked():
    begun_in, threshold = set(), gc.get_threshold()
    gc.callbacks.append(lambda *_: begun_in.add(sys._getframe(1).f_code.co_name))
    gc.set_threshold(1)
    try:
        (looking := threading.Thread(target=Stack.of_main_thread)).start()
        looking.join()
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()
    assert begun_in
    assert "walk_stack" not in begun_in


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


def test_a_search_of_the_heap_spares_a_tuple_that_another_thread_is_building():
    errors, is_over = [], threading.Event()

    def build():
        try:
            while not is_over.is_set():
                tuple(n for n in range(1000))
        except SystemError as error:
            errors.append(error)

    (builder := threading.Thread(target=build)).start()
    hidden = [[object()] * 2000]
    for _ in range(3):
        assert any(each is hidden[0] for each in holders_of([hidden[0][0]], ()))
    is_over.set()
    builder.join()
    assert errors == []
