"""A simulated job: the real hub in a process of its own, and real agents, many to a process.

The agents' engines are simulated. All else is as on a cluster, down to a CURVE connection each.
"""

import asyncio
import mmap
import multiprocessing
import os
import resource
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import zmq.asyncio

from jupyter_spmd.protocol import records
from jupyter_spmd.remote.agent import server as agent
from jupyter_spmd.remote.common.allocation_folder import Folder
from jupyter_spmd.remote.common.file_limit import allow_open_files
from jupyter_spmd.remote.hub import server as hub
from jupyter_spmd.remote.hub.peers import Peers
from jupyter_spmd.schedulers.local import LocalScheduler

from .engines import SimulatedPool

ROOT = Path(__file__).parents[2]
FILE_LIMIT = 1024  # the hub's, soft and hard
_AGENTS_PER_PROCESS = 128
_FILES_PER_AGENT = 32
_METER = "meter"


class Counts(NamedTuple):
    hub_pid: int
    from_agents: int  # but for pings, which go by the clock
    pages: int  # messages to the notebook with a cell's events
    page_bytes: int
    others: int  # replies to it, such as the status
    other_bytes: int


def simulating():
    """While this is in force, `host=local` starts a simulated job, of any size."""

    def command(_, plan):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        script = f"{plan.folder}/{records.SCRIPT}"  # by which the scheduler knows the process
        return ["env", f"PYTHONPATH={path}", sys.executable, "-m", __name__, script]

    return mock.patch.object(LocalScheduler, "command", command)


def read_counts(state_dir):
    """Of the job that is running."""
    (secrets,) = Path(state_dir).glob(f"**/{records.SECRETS}")
    return Counts(*memoryview(secrets.with_name(_METER).read_bytes()).cast("q"))


def _run_hub(folder):
    os.setsid()  # as the real one has, and with that its own share of the CPU
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
    with open(folder.path / _METER, "w+b") as file:
        file.truncate(8 * len(Counts._fields))
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    at = {name: index for index, name in enumerate(Counts._fields)}
    counts[at["hub_pid"]] = os.getpid()

    class CountingPeers(Peers):
        def send(self, peer, frame):
            if peer in self._callers:
                kind = "page" if frame.startswith(b'{"type":"Page"') else "other"
                counts[at[f"{kind}s"]] += 1
                counts[at[f"{kind}_bytes"]] += len(frame)
            return super().send(peer, frame)

        def _receive(self, parts):
            is_agents = len(parts) == 2  # a notebook's have a stamp
            counts[at["from_agents"]] += is_agents and not parts[1].startswith(b'{"type":"Ping"')
            super()._receive(parts)

    with mock.patch.object(hub, "Peers", CountingPeers):
        hub.main(str(folder.path))


class _SharedContext(zmq.asyncio.Context):
    """One ZeroMQ thread for all of a process's agents, which the first to stop must not end."""

    close = zmq.asyncio.Context.destroy

    def destroy(self):
        pass


def _run_agents(folder, nodes):
    os.setsid()

    async def run():
        await asyncio.gather(*(agent.Agent(folder, node, None).run() for node in nodes))

    allow_open_files(_FILES_PER_AGENT * _AGENTS_PER_PROCESS)
    context = _SharedContext()
    with (
        mock.patch.object(agent, "EnginePool", SimulatedPool),
        mock.patch.object(zmq.asyncio, "Context", return_value=context),
    ):
        asyncio.run(run())
    context.close()


def main(script):
    path = Path(script).parent
    nodes = range(records.load(records.Record, (path / records.RECORD).read_text()).nodes)
    (path / records.NODES).write_text("".join(f"simulated{node}\n" for node in nodes))
    folder, forking = Folder(str(path)), multiprocessing.get_context("fork")
    processes = [forking.Process(target=_run_hub, args=(folder,))]
    for first in nodes[::_AGENTS_PER_PROCESS]:
        share = nodes[first : first + _AGENTS_PER_PROCESS]
        processes.append(forking.Process(target=_run_agents, args=(folder, share)))
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    (path / records.SECRETS).unlink(missing_ok=True)
    (path / records.ENDED).touch()


if __name__ == "__main__":
    main(sys.argv[1])
