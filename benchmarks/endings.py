"""How soon a running cell names each way of losing its job, and what the srun relay costs.

Needs the test cluster, so root on Debian. Run it as `python -m benchmarks.endings`.
"""

import contextlib
import statistics
import threading
import time

import jupyter_spmd
from tests.harness.cluster import Cluster

MIB = 40


def allocate(cluster, host="testbed", **options):
    with contextlib.redirect_stdout(None):
        return jupyter_spmd.allocate(host=host, ssh_config=cluster.ssh_config, **options)


def seconds_until_named(cluster, fault, **options):
    ranks, began = allocate(cluster, nodes=2, gpus=1, **options), []
    threading.Timer(1, lambda: (began.append(time.monotonic()), fault(ranks.job))).start()
    try:
        ranks.run("import time; time.sleep(999)", quiet=True)
    except jupyter_spmd.SpmdError as error:
        return f"{time.monotonic() - began[0]:4.0f} s  {str(error).partition('. ')[0]}"


def link_costs(cluster, host):
    def timed(action):
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    with allocate(cluster, host) as ranks:
        ranks.run(f"import os; data = os.urandom({MIB} * 2**20)")
        cell = statistics.median(timed(lambda: ranks.run("", quiet=True)) for _ in range(100))
        return cell, statistics.median(timed(lambda: ranks.pull("data")) for _ in range(3))


def main():
    with contextlib.closing(Cluster()) as cluster:
        direct, relayed = (link_costs(cluster, host) for host in ("testbed", "testbed-hardened"))
        for what, one, other in zip(("empty cell", f"{MIB} MiB"), direct, relayed, strict=True):
            print(f"relay to forwarding, {what}: {other / one:.1f} ({other:.3f} s, {one:.3f} s)")
        print(seconds_until_named(cluster, lambda job: cluster.shell(f"scancel {job}")))
        rival = "sbatch -N2 --gpus-per-node=4 -o /dev/null --wrap true"
        print(seconds_until_named(cluster, lambda _: cluster.shell(rival), partition="preemptible"))
        for node in ("node1", "node2"):
            print(seconds_until_named(cluster, lambda _, node=node: cluster.control("cut", node)))
            cluster.control("heal", node)


if __name__ == "__main__":
    main()
