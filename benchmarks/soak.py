"""Seeded fault injection: a random model, rank, moment and kind of fault in each trial.

    python -m benchmarks.soak [--trials 200] [--seed 0] [--cluster-share 0.2] [--gpus]

A trial passes if control comes back, and training then either ends at the loss of a run without
faults, or was said to have parted. An interrupt of a loop that is stepping may not part the ranks.
After a killed rank, %spmd_resume has to lead to that same loss.
The cluster's share needs what the cluster tests need, and `--gpus`, which uses NCCL, what the `gpu`
tests need.
"""

from __future__ import annotations

import argparse
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_spmd.output.wording import CHECKING_GROUPS
from tests.harness.cluster import Cluster
from tests.harness.devices import find_gpus, ranks_python
from tests.harness.kernel import Notebook
from tests.remote.engine.recovery.conftest import WORKLOADS
from tests.remote.engine.recovery.test_training import KINDS

STEPS = 6
STEPPING = "interrupt at a random time"
KILL = "kill"
# Each is the code that strikes, and whether the notebook then interrupts.
FAULTS = {
    "raise": ("None", False),
    "raise late": ("lambda: (time.sleep({delay}), 1 / 0)", False),
    "raise in a large transfer": ("raise_in_transfer", False),
    "leave the cell": ("leave", False),
    "interrupt a sleeping rank": ("lambda: (print('struck'), time.sleep(999))", True),
    STEPPING: ("lambda: print('struck')", True),
    KILL: ("lambda: (time.sleep({delay} / 10), os.kill(os.getpid(), 9))", False),
}
PRELUDE = """%%spmd setup
import gc, time
class Leave(Exception): pass
def leave(): raise Leave
def raise_in_transfer(): raise ValueError
def count_steps(run):
    taken = []
    run.optimizer.register_step_post_hook(lambda *_: taken.append(1))
    return taken
def train(run, steps, large):
    try:
        while run.step < steps:
            data = large and torch.ones(2**23, device=device)
            transfer = large and dist.all_reduce(data, group=side, async_op=True)
            run.train(run.step + 1)
            large and transfer.wait()
    except Leave:
        pass
dist.init_process_group()
side = dist.new_group()
# Groups last until they are destroyed, as under torchrun. So all trials share them.
init_device_mesh = functools.cache(init_device_mesh)
run = None  # for TIDY to delete after a restart
"""
TIDY = "%spmd del run; torch.compiler.reset(); gc.collect();"


@dataclass
class Results:
    outcomes: Counter[str] = field(default_factory=Counter)
    stepping: int = 0
    seconds: list[float] = field(default_factory=list)
    resources: list[list[tuple[int, int, int]]] = field(default_factory=list)


def set_up_ranks(notebook: Notebook) -> None:
    notebook.run(WORKLOADS.replace("%%spmd", "%%spmd setup"))
    notebook.run(PRELUDE)


def trial(notebook: Notebook, chance: random.Random, results: Results) -> str:
    kind, fault = chance.choice(KINDS), chance.choice(list(FAULTS))
    moment = chance.choice(["start", "forward", "loss", "backward", "step"])
    strike, interrupts = FAULTS[fault]
    delay, rank, visit = chance.uniform(0, 0.4), chance.randrange(4), chance.randint(1, 3)
    steps = 10**9 if interrupts else STEPS
    print(f"{kind}, {fault}, rank {rank}, {moment} {visit}", end=": ", file=sys.stderr, flush=True)
    notebook.run(f"%%spmd setup\nrun = {kind}(); taken = count_steps(run)")
    if fault == KILL:
        notebook.run("%spmd_keep run.model run.optimizer run.step taken steps=1\n%spmd_keep now")
    cell = notebook.start(
        f"%%spmd\nFaults.arm({rank}, {moment!r}, {visit}, {strike.format(delay=delay)})\n"
        f"train(run, {steps}, {'large' in fault})"
    )
    began = time.monotonic()
    if interrupts:
        cell.until(lambda cell: cell.ranks_that_printed("struck"))
        time.sleep(delay)
        began = time.monotonic()
        notebook.interrupt()
        if fault != STEPPING and not cell.ends_within(0.5):  # rather than wait 10 s for a step
            notebook.interrupt()
    said = cell.finish().error + cell.text
    if CHECKING_GROUPS in said:  # A second interrupt gives the notebook back during the healing.
        rest = notebook.start("%spmd_output")
        said += rest.finish().error + rest.text
    # Timed only where no rank has work of its own to finish first, as compiling is.
    if (kind != "DdpCompiled" and fault in ("raise", "leave the cell")) or interrupts:
        results.seconds.append(time.monotonic() - began)
    if fault == KILL:
        said = notebook.run("%spmd_resume\n%spmd_keep off").text
    notebook.run("%spmd Faults.arm(None, None, 0)")
    if "cannot be healed" in said:
        return f"FAILED to heal:\n{said}"
    if "step ran without" in said:
        return f"DAMAGED:\n{said}"
    has_parted = re.search("optimizers are out of step|stopped halfway|now differ", said)
    if fault == STEPPING:
        counts = set(notebook.by_rank("run.step, len(taken)"))
        if has_parted or len(counts) > 1 or len(set(*counts)) > 1:
            return f"PARTED BY AN INTERRUPT: {counts}\n{said}"
    if has_parted:
        return "said to have parted"
    # A fault may fall between the optimizer's step and the loop's own count of it.
    notebook.run("%spmd run.step = len(taken)")
    end = max(notebook.by_rank("run.step")) + 2
    got, expected = (notebook.by_rank(f"{run}.train({end})") for run in ("run", f"{kind}()"))
    same = all(abs(a - b) <= 1e-4 * abs(b) for a, b in zip(got, expected, strict=True))
    results.stepping += fault == STEPPING
    return "same loss" if same else f"SILENTLY WRONG: {got} for {expected}\n{said}"


def soak(place: str, ranks: str, trials: int, chance: random.Random) -> bool:
    results = Results()
    with tempfile.TemporaryDirectory() as home:
        notebook = Notebook(Path(home))
        try:
            notebook.run(f"%allocate {place} {ranks}")
            set_up_ranks(notebook)
            for number in range(trials):
                print(number, end=" ", file=sys.stderr)
                try:
                    outcome = trial(notebook, chance, results)
                except AssertionError as error:
                    outcome = f"STUCK OR BROKEN: {error}"
                    notebook.give_back()
                    notebook.run("%spmd_restart")
                    set_up_ranks(notebook)
                results.outcomes[outcome.partition(":")[0]] += 1
                print(outcome, file=sys.stderr, flush=True)
                notebook.run(TIDY)
                results.resources.append(notebook.by_rank("resources()"))
        finally:
            notebook.close()
    report(place, results)
    return results.outcomes.keys() <= {"same loss", "said to have parted"}


def report(place: str, results: Results) -> None:
    print(f"{place.split()[0]}: {dict(results.outcomes)}")
    print(f"  {results.stepping} interrupts of a stepping loop left the ranks together")
    times = sorted(results.seconds)
    median, slow = statistics.median(times), times[int(0.95 * (len(times) - 1))]
    print(f"  control back after {median:.2f} s (median), {slow:.2f} s (95%), {times[-1]:.2f} s")
    quarter = len(results.resources) // 4
    for at, name in enumerate(("threads", "descriptors", "memory")):
        most = [max(rank[at] for rank in ranks) for ranks in results.resources]
        early, late = max(most[quarter : 2 * quarter]), max(most[-quarter:])
        print(f"  {name}, last quarter / second quarter: {late} / {early} = {late / early:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster-share", type=float, default=0.2)
    parser.add_argument("--gpus", action="store_true")
    arguments = parser.parse_args()
    ranks = f"nodes=2 procs=2 {ranks_python()}"
    if arguments.gpus:
        gpus = find_gpus() or sys.exit("There is no GPU. SPMD_TEST_TORCH=newest simulates them.")
        ranks = gpus.options(nodes=2, procs=2)
    chance, remote = (
        random.Random(arguments.seed),
        round(arguments.trials * arguments.cluster_share),
    )
    passed = soak("host=local", ranks, arguments.trials - remote, chance)
    if remote:
        cluster = Cluster()
        try:
            passed &= soak(cluster.options, ranks, remote, chance)
        finally:
            cluster.close()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
