"""nbdistributed: `%dist_init`, and `%%distributed` cells.

Its `%dist_reset` runs `pkill -f` on patterns such as `torch.*distributed`, which would end other
programs on the machine. So a restart calls the managers' own `shutdown`, which ends only its
workers. It has no magic for variables, so tensors go through its `set_var` and `get_var` messages,
as NumPy arrays. Its timeline, which it sends again after every cell, is cleared between samples.
"""

from __future__ import annotations

from ..kernel import Failure, Output
from .base import Contender

_LOAD = """
%load_ext nbdistributed
magics = get_ipython().magics_manager.registry["DistributedMagic"]
"""
# Without the last line, the notebook's own cells would go to the ranks too.
_INIT = """
%dist_init -n {ranks}
magics._disable_distributed_mode()
"""
_STOP = "magics._process_manager.shutdown(); magics._comm_manager.shutdown()"
# %dist_init returns after 2 s, and a cell is lost to any worker that has not connected by then.
_AWAIT = """
for attempt in range(2000):
    try:
        magics._comm_manager.send_to_all("get_status", {}, timeout=0.05)
        break
    except TimeoutError:
        pass
"""
_PUSH = """
link = magics._comm_manager
link.send_to_ranks({ranks}, "set_var", dict(name="tensor", value=sent.numpy()), 100)
link.send_to_ranks({ranks}, "execute", "tensor = torch.from_numpy(tensor)");
"""
_PULL = """
link = magics._comm_manager
link.send_to_rank({rank}, "execute", "tensor = tensor.numpy()")
received = torch.from_numpy(link.send_to_rank({rank}, "get_var", "tensor", 100)["value"])
"""
_SIGNS_OF_FAILURE = ("Error on Rank", "Error executing distributed code", "No distributed workers")


class Nbdistributed(Contender):
    name = package = "nbdistributed"
    cannot = {  # noqa: RUF012
        "script": "It has no way to run a script in new processes, short of a restart.",
    }

    def start(self) -> None:
        self.kernel.run(_LOAD + _INIT.format(ranks=self.ranks) + _AWAIT)

    def restart(self) -> None:
        self.kernel.run(_STOP + _INIT.format(ranks=self.ranks) + _AWAIT)

    def cell(self, code: str) -> str:
        return f"%%distributed\n{code}"

    def run(self, code: str) -> Output:
        output = super().run(code)
        for sign in _SIGNS_OF_FAILURE:  # it prints its errors, and the cell succeeds
            if (at := output.printed.find(sign)) >= 0:
                raise Failure(output.printed[at:].splitlines()[0])
        return output

    def tidy(self) -> None:
        self.kernel.run("%timeline_clear")

    def push(self, everywhere: bool) -> None:
        ranks = list(range(self.ranks))
        self.kernel.run(_PUSH.format(ranks=ranks if everywhere else ranks[-1:]))

    def pull(self) -> None:
        self.kernel.run(_PULL.format(rank=self.ranks - 1))
