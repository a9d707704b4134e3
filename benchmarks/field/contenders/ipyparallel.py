"""ipyparallel: a local `Cluster`, and `%%px` on a direct view.

Its pauses between launches are set to 0. Tensors go as NumPy arrays, which it sends without a copy,
and a push to all ranks goes through a broadcast view, which sends the data once. Output is shown
when the cell ends, because its live form sends all the text so far with every update.
"""

from __future__ import annotations

from .base import Contender

_START = """
import socket, ipyparallel
from traitlets.config import Config

config = Config()
config.LocalEngineSetLauncher.delay = 0
cluster = ipyparallel.Cluster(n={ranks}, delay=0, config=config, log_level=40)
client = cluster.start_and_connect_sync()
"""
_RESTART = """
import time
old = set(client.ids)
cluster.restart_engines_sync()
while len(set(client.ids) - old) < {ranks}:
    time.sleep(0.01)
"""
_ACTIVATE = """
view = client[client.ids[-{ranks}:]]
view.block = True
view.activate()
%pxconfig --progress-after -1 --no-stream
broadcast, last = client.broadcast_view(view.targets), client[view.targets[-1]]
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
def set_variables(**variables):
    import os
    os.environ.update(variables, MASTER_ADDR="127.0.0.1", WORLD_SIZE="{ranks}")
for result in [
    client[engine].apply_async(set_variables, RANK=str(rank), MASTER_PORT=str(port))
    for rank, engine in enumerate(view.targets)
]:
    result.get()
"""
_PUSH = """
def keep(array):
    globals()["tensor"] = torch.from_numpy(array)
{view}.apply_sync(keep, sent.numpy());
"""


class Ipyparallel(Contender):
    name = package = "ipyparallel"
    cannot = {  # noqa: RUF012
        "script": "It has no way to run a script in new processes, short of a restart.",
    }

    def start(self) -> None:
        self.kernel.run((_START + _ACTIVATE).format(ranks=self.ranks))

    def restart(self) -> None:
        self.kernel.run((_RESTART + _ACTIVATE).format(ranks=self.ranks))

    def cell(self, code: str) -> str:
        return f"%%px\n{code}"

    def tidy(self) -> None:
        self.kernel.run("client.results.clear(); client.metadata.clear()")

    def push(self, everywhere: bool) -> None:
        self.kernel.run(_PUSH.format(view="broadcast" if everywhere else "last"))

    def pull(self) -> None:
        self.kernel.run("received = torch.from_numpy(last.apply_sync(lambda: tensor.numpy()))")
