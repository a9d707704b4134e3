"""What a cell costs as ranks are added, in the simulation of `benchmarks/scale`."""

import time

import pytest

from benchmarks.scale.job import read_counts
from benchmarks.scale.notebook import open_notebook


@pytest.fixture(scope="module")
def simulation():
    with open_notebook() as notebook:
        notebook.run("from benchmarks.scale.job import simulating; simulating().start()")
        yield notebook


@pytest.mark.parametrize(("nodes", "procs"), [(8, 2), (64, 8)])
def test_ranks_that_agree_cost_a_few_messages_however_many_they_are(simulation, nodes, procs):
    def least_cost(code, expect=""):
        """Of a few tries, as a busy machine may keep some nodes from their turn."""
        costs = []
        for _ in range(5):
            before = read_counts(simulation.state_dir)
            simulation.run(f"%%spmd\n{code}", expect)
            after = read_counts(simulation.state_dir)
            costs.append([now - then for now, then in zip(after, before, strict=True)])
        return type(after)(*map(min, zip(*costs, strict=True)))

    simulation.run("%deallocate")
    simulation.allocate(nodes, procs)
    printing = least_cost("same", f"[0-{nodes * procs - 1}] step 9")
    for cost in (printing, least_cost("collective")):
        assert 1 <= cost.pages <= 6
        assert cost.page_bytes < 2_500
        assert cost.from_agents <= 5 * nodes  # a slow cell adds probes and the status


@pytest.mark.slow
def test_the_widgets_usage_is_one_short_reply_however_many_ranks_agree(simulation):
    simulation.run("%deallocate")
    simulation.allocate(64, 8)
    before = read_counts(simulation.state_dir)
    simulation.run(f"%%spmd\ntrain {time.time()} 3", "[0-511] step 3")
    after = read_counts(simulation.state_dir)
    assert (replies := after.others - before.others)
    assert (after.other_bytes - before.other_bytes) / replies < 2_500
