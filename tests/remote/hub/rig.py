"""The hub's core with no socket, no loop and no ranks, on a clock that the test sets."""

from jupyter_spmd.protocol.events import Failure, Finished, RankState
from jupyter_spmd.protocol.messages import Run
from jupyter_spmd.protocol.ranks import read_ranks
from jupyter_spmd.protocol.work import Cell
from jupyter_spmd.remote.hub.core import Core
from jupyter_spmd.remote.hub.state import HubState


class Rig:
    """It stands in for the agents and the journal."""

    def __init__(self):
        self.now, self.is_out_of_step = 0.0, False
        self.journal, self.sent = [], []
        self.state = HubState(2, 2, lambda *_: self.is_out_of_step, lambda: self.now)
        self.core = Core(self.state, agents=self, pager=self, spawn=None)
        self.state.mark_ready(self.state.notebook)

    def send(self, rank_set, message, ranks=None):
        self.sent.append((rank_set.id, message))

    def record(self, event, task):
        self.journal.append(event)

    def add(self, nodes, procs, is_script):
        self.core.retire(self.state.script if is_script else self.state.notebook)
        rank_set = self.state.add_rank_set(nodes, procs, is_script)
        self.state.mark_ready(rank_set)
        return rank_set

    def run(self, ranks="0-3", work=None, on=None, background=False):
        run = Run(read_ranks(ranks), work or Cell("pass"), background=background)
        return self.core.start_task(on or self.state.notebook, run)

    def hear(self, event, of=None):
        """Returns what was journalled for it."""
        known = len(self.journal)
        self.core.receive(event, (of or self.state.current).id)
        return self.journal[known:]

    def finish(self, task, ranks, state=RankState.DONE, of=None, time=0.0):
        failure = None if state is RankState.DONE else Failure(state.value, lines=(1,), time=time)
        return self.hear(Finished(state, failure, task=task.number, ranks=read_ranks(ranks)), of)

    def states(self, of=None):
        return " ".join(rank.state.value for rank in (of or self.state.current).ranks)
