"""Round trips on the SSH link: the time that a delay adds to each action, over that delay.

Needs the test cluster. Run it from the repository's root: python -m benchmarks.latency
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

from tests.harness.cluster import Cluster
from tests.harness.kernel import Notebook

CELLS = {
    "Empty cell": "%%spmd\npass",
    "Cell that prints": "%%spmd\nprint('rank', rank)",
    "%spmd_status": "%spmd_status",
    "%spmd_push, small": "small = 1\n%spmd_push small",
    "%spmd_pull, small": "%spmd_pull small",
    "%spmd_restart": "%spmd_restart",
}
REPEATS = 3


class Proxy:
    """Holds each byte for half of `delay` in either direction, and a new connection for all."""

    def __init__(self, host: str, port: int) -> None:
        self.delay, self._target = 0.0, (host, port)
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._join, "127.0.0.1", 0))
        self.port = server.sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(self.delay)
        far_reader, far_writer = await asyncio.open_connection(*self._target)
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        held: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def take() -> None:
            with contextlib.suppress(OSError):
                while data := await reader.read(2**18):
                    held.put_nowait((time.monotonic() + self.delay / 2, data))
            held.put_nowait((0, b""))

        async def deliver() -> None:
            with contextlib.closing(writer):
                while (item := await held.get())[1]:
                    await asyncio.sleep(item[0] - time.monotonic())
                    writer.write(item[1])

        await asyncio.gather(take(), deliver())


def measure(home: Path, line: str, seconds: dict[str, list[float]]) -> None:
    def timed(notebook: Notebook, title: str, code: str) -> str:
        began = time.perf_counter()
        text = notebook.run(code).text
        seconds[title].append(time.perf_counter() - began)
        return text

    with contextlib.closing(Notebook(home)) as first, contextlib.closing(Notebook(home)) as second:
        assert "4 ranks" in timed(first, "%allocate, new", line)
        assert "Re-attached" in timed(second, "%allocate, re-attaching", line)
        for _ in range(REPEATS):
            for title, code in CELLS.items():
                timed(second, title, code)
        assert second.value("small") == [1] * 4
        second.run("%deallocate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.1, help="seconds for a round trip")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ssh", default="paramiko", choices=["paramiko", "openssh"])
    options = parser.parse_args()
    seconds = {delay: defaultdict(list) for delay in (0.0, options.delay)}
    with contextlib.closing(Cluster()) as cluster, tempfile.TemporaryDirectory() as folder:
        proxy, config = Proxy(cluster.address, 22), Path(folder, "ssh_config")
        config.write_text(
            f"Host testbed\nHostName 127.0.0.1\nPort {proxy.port}\n"
            f"HostKeyAlias {cluster.address}\n{cluster.ssh_config.read_text()}"
        )
        # Importing torch adds no round trip, and would add its noise.
        line = (
            f"%allocate host=testbed ssh_config={config} ssh={options.ssh} nodes=2 procs=2 "
            f"name=latency {cluster.without_torch}"
        )
        measure(Path(folder), line, defaultdict(list))  # which uploads the bundle
        for _ in range(options.rounds):
            for proxy.delay, taken in seconds.items():
                measure(Path(folder), line, taken)
    print(f"{'':26}{'no delay':>10}{f'{options.delay * 1e3:.0f} ms':>10}{'round trips':>13}")
    for title in seconds[0.0]:
        near, far = (statistics.median(taken[title]) for taken in seconds.values())
        print(f"{title:26}{near:9.3f}s{far:9.3f}s{(far - near) / options.delay:13.1f}")


if __name__ == "__main__":
    main()
