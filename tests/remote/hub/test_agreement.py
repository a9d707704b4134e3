"""The hub's merging of the nodes' events, and its records of old tasks."""

import random
from dataclasses import replace

import pytest

from jupyter_spmd.output.agreement import Agreement
from jupyter_spmd.protocol.errors import SpmdError
from jupyter_spmd.protocol.events import Cleared, Display, Finished, RankState, TaskKind, Text
from jupyter_spmd.remote.hub.tasks import Tasks

OTHERS = [
    Display({"text/plain": "1"}, {}),
    Display({"text/plain": "2"}, {}),
    Cleared(True),
    Finished(RankState.DONE),
    Finished(RankState.FAILED),
]


def as_one_rank_sees(events, rank):
    """Character by character, since it does not matter where text was cut."""
    seen = []
    for event in (each for each in events if rank in each.ranks):
        is_text = isinstance(event, Text)
        seen += [(event.task, c) for c in event.text] if is_text else [replace(event, ranks=None)]
    return seen


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_lost_or_reordered(seed):
    chance = random.Random(seed)
    for _ in range(100):
        held, added, taken = Agreement(), [], []
        for _ in range(chance.randint(1, 40)):
            text = Text("".join(chance.choices(["a\n", "a\n", "b\n", "a"], k=chance.randint(1, 5))))
            event = text if chance.random() < 0.8 else chance.choice(OTHERS)
            ranks = frozenset(chance.sample(range(5), chance.randint(1, 3)))
            added.append(replace(event, ranks=ranks, task=int(chance.random() < 0.1)))
            held.add(added[-1])
            if chance.random() < 0.05:
                taken += held.take()
        taken += held.take()
        for rank in range(5):
            assert as_one_rank_sees(taken, rank) == as_one_rank_sees(added, rank)


def test_nodes_that_agree_cost_one_event_wherever_they_cut_their_lines():
    held, lines = Agreement(), [f"step {n}\n" for n in range(20)]
    for node in range(20):
        ranks = frozenset({2 * node, 2 * node + 1})
        held.add(Text("".join(lines[:node]), ranks=ranks))
        held.add(Text("".join(lines[node:]), ranks=ranks))
        held.add(Finished(RankState.DONE, ranks=ranks))
    everyone = frozenset(range(40))
    assert held.take() == [
        Text("".join(lines), ranks=everyone),
        Finished(RankState.DONE, ranks=everyone),
    ]


def test_an_old_cell_is_still_found_in_the_journal_until_ten_thousand_have_followed():
    tasks = Tasks()
    for cell in range(1, 10_201):
        task = tasks.add(TaskKind.CELL if cell != 301 else TaskKind.CALL, cell, frozenset({0}))
        task.span.start, task.span.end = 10 * cell, 10 * cell + 5
        if cell != 7:  # which runs on in the background
            task.busy.clear()
    (number,) = tasks.of_cell(300)
    assert (tasks[number].title, tasks[number].span.start, tasks[number].span.end) == (
        "cell 300",
        3000,
        3005,
    )
    assert tasks[301].kind is TaskKind.CALL
    assert tasks.of_cell(None) == (10_200,)
    assert [tasks[number] for number in tasks.of_cell(7)] == tasks.open()
    with pytest.raises(SpmdError, match="last 10,000"):
        tasks[200]
