"""Monarch: a mesh on `this_host()`, with an actor that runs code in a lasting namespace.

It has no cell magic, so a cell is one call of an endpoint. Calls are awaited, since `get()` warns
in a kernel. Log forwarding is left off: local ranks then write to the kernel's own descriptors,
which ipykernel shows, and that is several times quicker in a flood. Tensors go as NumPy arrays,
which avoids `torch.save`; without RDMA hardware, an `RDMABuffer` saves nothing. A script runs
through its `SPMDActor`, on a new mesh.
"""

from __future__ import annotations

from .base import Contender

_DEFINE = """
from monarch.actor import Actor, endpoint, this_host
from monarch.spmd import SPMDActor, setup_torch_elastic_env_async

class Rank(Actor):
    def __init__(self):
        self.names = {}

    @endpoint
    def run(self, code):
        exec(code, self.names)

    @endpoint
    def keep(self, array):
        self.names["tensor"] = self.names["torch"].from_numpy(array)

    @endpoint
    def give(self):
        return self.names["tensor"].numpy()
"""
_SPAWN = """
mesh = this_host().spawn_procs(per_host={{"gpus": {ranks}}})
actors = mesh.spawn("ranks", Rank)
await setup_torch_elastic_env_async(mesh)
last = actors.slice(gpus={ranks} - 1)
"""
_SCRIPT = """
fresh = this_host().spawn_procs(per_host={{"gpus": {ranks}}})
runners = fresh.spawn("script", SPMDActor)
address, port = await runners.slice(gpus=0).get_host_port.call_one(None)
await runners.main.call(address, port, [{name!r}])
"""


class Monarch(Contender):
    name = "Monarch"
    package = "torchmonarch"
    late_lines = True

    def start(self) -> None:
        self.kernel.run(_DEFINE + _SPAWN.format(ranks=self.ranks))

    def restart(self) -> None:
        self.kernel.run("await mesh.stop()" + _SPAWN.format(ranks=self.ranks))

    def cell(self, code: str) -> str:
        return f"await actors.run.call({code!r});"

    def run_script(self, name: str) -> None:
        self.kernel.run(_SCRIPT.format(ranks=self.ranks, name=name))

    def tidy(self) -> None:
        self.kernel.run("if 'fresh' in globals(): await globals().pop('fresh').stop()")

    def push(self, everywhere: bool) -> None:
        self.kernel.run(f"await {'actors' if everywhere else 'last'}.keep.call(sent.numpy());")

    def pull(self) -> None:
        self.kernel.run("received = torch.from_numpy(await last.give.call_one())")
