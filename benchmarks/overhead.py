"""What jupyter_spmd adds to a cell and to a message, as ratios within one run."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable

from jupyter_client.manager import run_kernel
from jupyter_client.session import Session

from jupyter_spmd.protocol.codec import decode, encode
from jupyter_spmd.protocol.events import Text


def compare(title: str, ours: Callable[[], object], theirs: Callable[[], object], n: int) -> None:
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(n):  # interleaved, so that both meet the same noise
        for action, taken in zip((ours, theirs), times, strict=True):
            began = time.perf_counter()
            action()
            taken.append(time.perf_counter() - began)
    first, second = map(statistics.median, times)
    print(f"{title}: {first * 1e3:.3f} ms / {second * 1e3:.3f} ms = {first / second:.2f}")


def empty_cell() -> None:
    with tempfile.TemporaryDirectory() as state, run_kernel() as kernel:

        def run(code: str) -> None:
            reply = kernel.execute_interactive(code, output_hook=lambda _: None)
            if reply["content"]["status"] != "ok":
                sys.exit(reply["content"]["evalue"])

        run(f"%load_ext jupyter_spmd\n%allocate nodes=2 procs=4 host=local state_dir='{state}'")
        try:
            title = "Empty cell, 8 ranks / plain kernel"
            compare(title, lambda: run("%%spmd\npass"), lambda: run("pass"), 300)
        finally:
            run("%deallocate")


def message() -> None:
    session, event = Session(key=b"key"), Text("step 1\n", task=1, ranks=frozenset(range(4)))

    def through_session() -> object:
        frames = session.serialize(session.msg("stream", {"text": event.text, "ranks": "0-3"}))
        return session.deserialize(session.feed_identities(frames)[1])

    title = "Encode and decode, our codec / jupyter_client's Session"
    compare(title, lambda: decode(encode(event)), through_session, 5000)


if __name__ == "__main__":
    empty_cell()
    message()
