"""At a prompt, it is the other ranks' GPUs that wait, and a tensor may be behind a collective."""

import time

import pytest

from ..debugger.waits import all_stopped
from .backends import on_nccl
from .test_stuck_ranks import HEALED, works

pytestmark = on_nccl

STEP = "%%spmd\nx = ones()\nbreakpoint()\ndist.all_reduce(x)\nx.item()"


def untouched(notebook):
    return notebook.by_rank("world == id(dist.group.WORLD), total()") == [(True, 10)] * 4


def test_reading_a_tensor_behind_a_collective_hands_the_prompt_on(four):
    cell = all_stopped(four.start(STEP), "0-3")
    cell.type("rank 0")
    assert "in which ranks 1-3 would take no part" in cell.type("total()")
    assert cell.type("all p total()") == "[0-3] 10.0"
    cell.type("n")
    cell.type("n")
    assert "Rank 0 is waiting for ranks that are stopped" in cell.type("p x.item()")
    cell.type("c")
    assert cell.finish().text.endswith("[0-3] 4.0")
    assert untouched(four)


def test_an_interrupt_at_the_prompt_frees_the_gpus_that_wait(four):
    cell = four.start("%%spmd\nif rank == 1: breakpoint()\ntotal()")
    while "[0,2-3] waiting" not in cell.type("ranks"):
        pass
    four.interrupt()
    assert HEALED in cell.finish().error
    assert works(four)


def test_a_post_mortem_reads_the_gpu_on_every_rank(four):
    four.fail("%%spmd\ndef work(x):\n    assert rank != 2\n    total()\nwork(ones() * rank)")
    cell = four.start("%debug_rank")
    assert cell.type("p x.item()") == "2.0"
    cell.type("rank 3")
    cell.type("up")
    assert cell.type("p x.item()") == "3.0"
    cell.type("q")
    assert works(four)


def test_a_breakpoint_in_a_backward_hook(four):
    cell = four.start("""
        %%spmd
        def hook(gradient):
            if rank == 1: breakpoint()
            return gradient
        weight = ones().requires_grad_()
        weight.register_hook(hook)
        (3 * weight).sum().backward()
        total()
    """)
    cell.at_prompt()
    assert cell.type("p gradient.item()") == "3.0"
    cell.type("c")
    assert cell.finish().text.endswith("[0-3] 10.0")


@pytest.mark.slow
def test_a_pause_outlasts_the_groups_timeout(four):
    four.run("%spmd short = dist.new_group(timeout=__import__('datetime').timedelta(seconds=4))")
    cell = four.start("%%spmd\nif rank == 1: breakpoint()\ntotal(short)")
    cell.at_prompt()
    time.sleep(8)  # the passing of time is what is tested
    cell.type("c")
    assert cell.text.endswith("[0-3] 10.0")
    assert untouched(four)
