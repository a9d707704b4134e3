"""Trainers on ranks 0-1 and generators on ranks 2-3, each with their own cell and group."""

import os
import re
import subprocess
import sys

import pytest

from ....harness.paths import EXAMPLES
from ....harness.waiting import eventually

SET_UP = """
    %%spmd
    trainers, generators = dist.new_group([0, 1]), dist.new_group([2, 3])
    class Trainer(Ddp):
        def spread(self, model):
            return super().spread(model, process_group=trainers)
        def train(self, steps):
            for self.step in range(self.step, steps):
                self.optimizer.zero_grad()
                self.backward(*self.batch())
                self.update()
            self.step = steps
    rounds = 0
"""
GENERATE = """
    %%spmd ranks=2-3 wait=false
    while True:
        assert total(generators) == 7
        rounds += 1
        spmd_step()
"""


@pytest.fixture
def apart(trainer):
    trainer.run(SET_UP)
    yield trainer
    trainer.give_back()
    trainer.run("%spmd_interrupt")


def generators_go_on(notebook):
    def rounds():
        return notebook.run("%spmd ranks=2 at=now rounds").text

    before = rounds()
    eventually(lambda: rounds() != before)


def states(notebook):
    return re.findall(r"^\d +\w+ +(\w+)", notebook.run("%spmd_status").text, re.MULTILINE)


def test_the_trainers_fail_and_heal_while_the_generators_run(apart):
    apart.run(GENERATE)
    apart.run("%spmd ranks=0-1 run = Trainer()")
    for fault in ((1, "backward", 2), (0, "forward", 3)):
        error = apart.fail(f"%spmd ranks=0-1 Faults.arm{fault}; run.train(6)").error
        assert f"injected in {fault[1]}" in error
        assert "healed" not in error or "were healed" in error
        generators_go_on(apart)
    apart.run("%spmd ranks=0-1 plain = Trainer(); plain.train(6); run.train(6)")
    assert apart.run("%spmd ranks=0-1 run.state() == plain.state()").text == "[0-1] True"
    apart.run("%spmd_interrupt")
    assert apart.by_rank("total()") == [10] * 4
    apart.fail("%spmd rank == 3 or total();")  # after which all groups are healed together
    assert apart.by_rank("total(trainers if rank < 2 else generators)") == [3, 3, 7, 7]


def test_one_cell_is_interrupted_or_paused_alone(apart):
    apart.run(GENERATE)
    apart.run("%spmd ranks=0-1 run = Trainer()")
    apart.run("%spmd ranks=0-1 wait=false run.train(10**9)")
    assert apart.run("%spmd ranks=2-3 at=step total(generators)").text.startswith("[2-3] 7.0\n")
    assert apart.run("%spmd at=step total()").text.startswith("[0-3] 10.0\n")
    assert re.fullmatch(r"Cell \d+ was interrupted\.", apart.run("%spmd_interrupt ranks=0").text)
    assert apart.run("%spmd_interrupt ranks=0-1").text == "No cell is running on ranks 0-1."
    generators_go_on(apart)


def test_an_interrupt_of_one_that_waits_spares_the_other(apart):
    apart.run(GENERATE)
    cell = apart.start("%spmd ranks=0-1 print('in'); time.sleep(999) if rank else total(trainers)")
    cell.until(lambda cell: cell.live == "[0-1] in")
    apart.interrupt()
    assert cell.finish().error.endswith("The cell was interrupted on ranks 0-1.")
    assert apart.run("%spmd ranks=0-1 total(trainers)").text == "[0-1] 3.0"
    generators_go_on(apart)


def test_a_background_rank_waits_for_the_next_cell_of_an_idle_peer(apart):
    apart.run("%spmd ranks=2 wait=false dist.recv(weights := ones(), 0); got = weights.item()")
    eventually(lambda: states(apart)[2] == "waiting")
    apart.run("%spmd ranks=0-1 total(trainers)")
    apart.run("%spmd ranks=0 dist.send(ones() * 5, 2)")
    eventually(lambda: states(apart)[2] != "waiting")
    apart.run("%spmd_interrupt")
    assert apart.run("%spmd ranks=2 got").text == "[2] 5.0"


def test_in_the_foreground_or_in_a_collective_it_is_released(apart):
    assert "waited in recv" in apart.fail("%spmd ranks=2 dist.recv(ones(), 0)").error
    apart.run("%spmd ranks=2 wait=false total()")
    assert "which ranks 0-1,3 never called" in apart.fail("%spmd_output").error
    assert apart.by_rank("total()") == [10] * 4


def test_a_rank_that_waits_so_outlasts_the_healing_of_its_peers(apart):
    apart.run("%%spmd ranks=2 wait=false\nwhile True: dist.recv(ones(), 0); rounds += 1")
    apart.run("%spmd ranks=0 dist.send(ones(), 2)")
    error = apart.fail("%spmd ranks=0-1 1 / rank; total(trainers)").error
    assert "The process groups were healed" in error
    apart.run("%spmd ranks=0 dist.send(ones(), 2)")
    eventually(lambda: states(apart)[2] == "waiting")
    assert re.search(r"Cell \d+ was interrupted", apart.run("%spmd_interrupt").text)
    assert apart.by_rank("total()") == [10] * 4


@pytest.mark.slow
def test_the_example(tmp_path):
    command = [sys.executable, "run_notebook.py", "generators.ipynb"]
    env = os.environ | {"HOME": str(tmp_path)}
    shown = subprocess.check_output(command, cwd=EXAMPLES, env=env, text=True)
    assert re.search(r"(?s)in the reward.*\[2-3\] 11\n.*Ran after step.*\[2-3\] 'rank'", shown)
