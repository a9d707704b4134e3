"""How merging a training log scales with the ranks. The ranks are simulated; the rest is real."""

import json
import random
import time

from jupyter_spmd.notebook.display.saved_output import static_outputs
from jupyter_spmd.notebook.display.widget_state import snapshot_of
from jupyter_spmd.output.transcript import Transcript
from jupyter_spmd.protocol.events import Finished, RankState, Started, TaskKind, Text

STEPS = 200
STEPS_PER_REFRESH = 10


def line(rank, step, noise):
    stamp = f"2026-03-01 07:{step // 60:02}:{step % 60:02},{noise.randrange(1000):03}"
    return (
        f"[rank{rank}]:[titan] {stamp} - root - INFO - \x1b[31mstep: {step:3}  "
        f"\x1b[32mloss: {8 - step / 50 + noise.gauss(0, 0.05):7.4f}  "
        f"\x1b[33mmemory: {noise.uniform(61, 62):5.2f}GiB  "
        f"\x1b[34mtps: {noise.randrange(9_800, 10_200):,}\x1b[39m\n"
    )


def measure(size):
    noise, transcript, ranks = random.Random(0), Transcript(), frozenset(range(size))
    transcript.apply(Started(TaskKind.CELL, 1, "", ranks=ranks))
    spent = message = 0
    for step in range(STEPS):
        events = [Text(line(rank, step, noise), ranks=frozenset({rank})) for rank in ranks]
        began = time.process_time()
        for event in events:
            transcript.apply(event)
        if step % STEPS_PER_REFRESH == 0:
            snapshot = snapshot_of(transcript, transcript.rows(last=300), "", ())
            message = max(message, len(json.dumps(snapshot)))
        spent += time.process_time() - began
    transcript.apply(Finished(RankState.DONE, ranks=ranks))
    outputs = static_outputs(transcript)
    rows = outputs[0][0]["text/plain"].count("\n") + 1
    return spent / (size * STEPS), rows, message, len(json.dumps(outputs))


if __name__ == "__main__":
    results = {size: measure(size) for size in (64, 512, 4096)}
    print("ranks  time per line, to 64 ranks'  rows  largest message  saved cell")
    for size, (per_line, rows, message, saved) in results.items():
        ratio = f"{per_line / results[64][0]:.2f} ({per_line * 1e6:.0f} µs)"
        print(f"{size:5}  {ratio:27}  {rows:4}  {message / 1e3:12.0f} kB  {saved / 1e3:7.0f} kB")
