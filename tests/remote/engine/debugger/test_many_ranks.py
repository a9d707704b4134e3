"""One prompt for many ranks, which wait for each other."""

import os
import re
import signal
import time

import pytest

from .waits import all_stopped

STEP = """
    %%spmd
    def step(x):
        breakpoint()
        dist.all_reduce(x)
        return x
"""


@pytest.fixture
def stopped(four):
    four.run(STEP)
    return all_stopped(four.start("%spmd step(torch.ones(1)).item()"), "0-3")


def untouched(notebook):
    return notebook.by_rank("world == id(dist.group.WORLD), total()") == [(True, 10)] * 4


def test_all_shows_the_odd_one_out_and_c_resumes_them_all(four, stopped):
    stopped.type("rank 2")
    assert stopped.at_prompt() == "(rank 2) ipdb> "
    stopped.type("x += 10; wide = True")
    assert stopped.type("all p x") == "[0-1,3] tensor([1.])\n[2]     tensor([11.])"
    assert stopped.type("p rank") == stopped.type("rank") == "2"
    stopped.type("c")
    assert stopped.text.endswith("[0-3] 14.0")
    assert untouched(four)


def test_all_steps_through_a_collective(stopped):
    assert "[0-3]\n" in stopped.type("all n")
    assert re.search(r"(?s)^\[0-3\]\n.*-> 4 +return x", stopped.type(""))
    assert stopped.type("all p x") == "[0-3] tensor([4.])"
    stopped.type("all c")
    assert stopped.text.endswith("[0-3] 4.0")


@pytest.mark.parametrize("leave", ["c", "q"])
def test_one_rank_that_steps_into_a_collective_hands_the_prompt_on(four, stopped, leave):
    stopped.type("rank 0")
    stopped.type("n")
    assert "Rank 0 is waiting for ranks that are stopped" in stopped.type("n")
    assert re.fullmatch(
        r"  \[0\]   waiting in all_reduce \(cell \d+, line 3\)\n"
        r"> \[1-3\] stopped at cell \d+, line 2, in step",
        stopped.type("ranks"),
    )
    stopped.type(leave)
    assert stopped.text.endswith("[0-3] 4.0")
    assert untouched(four)


def test_a_typed_collective_needs_all_of_its_ranks(four, stopped):
    stopped.type("rank 0")
    assert "in which ranks 1-3 would take no part" in stopped.type("total()")
    assert stopped.type("all p total()") == "[0-3] 10.0"
    stopped.type("c")
    assert stopped.text.endswith("[0-3] 4.0")
    assert untouched(four)


@pytest.mark.slow
def test_nor_do_ddp_and_dtensor_communicate_from_one_prompt(four):
    cell = four.start("""
        %%spmd
        from torch.distributed.tensor import distribute_tensor, init_device_mesh, Shard
        spread = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (4,)), [Shard(0)])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1))
        x = torch.ones(2, 1)
        loss = model(x).sum()
        if rank == 1: breakpoint()
        loss.backward()
        model.module.bias.grad.item()
    """)
    for command in ("p model(x)", "p spread.full_tensor()", "dist.barrier()"):
        assert "would take no part" in cell.type(command)
    assert cell.type("p (spread * 3).to_local()") == "tensor([3])"
    assert cell.type("all p 1") == "Left out, since not at this prompt: ranks 0,2-3.\n[1] 1"
    cell.type("c")
    assert cell.text.endswith("[0-3] 2.0")


def test_a_question_of_pdbs_that_all_ask_is_answered_once(stopped):
    stopped.type("all b 4")
    stopped.type("all cl")
    stopped.type("y")
    assert stopped.type("all p 1") == "[0-3] 1"
    stopped.type("c")
    assert stopped.finish().text.endswith("[0-3] 4.0")


def test_rank_equals_is_asked_about(stopped):
    assert "`rank 2` switches" in stopped.type("rank=2")
    assert len(set(stopped.type("all p rank").splitlines())) == 4
    stopped.type("c")


def test_torchs_breakpoint(four):
    cell = four.start("%%spmd\nfor i in range(3):\n    dist.breakpoint(2, skip=1)\ntotal()")
    assert cell.at_prompt() == "(rank 2) ipdb> "
    assert cell.type("p i") == "1"
    assert f"[2] stopped at cell {cell.number}, line 2" in cell.type("c")
    cell.type("q")
    assert cell.text.endswith("[0-3] 10.0")
    assert "There is no rank 4" in four.fail("%spmd dist.breakpoint(4)").error


def test_switching_to_a_running_rank_stops_it(four, gate):
    cell = four.start(
        f"%%spmd\nif rank == 0: breakpoint()\nif rank == 1:\n    {gate.wait}\ntotal()"
    )
    assert "while not" in cell.type("rank 1")
    assert cell.at_prompt() == "(rank 1) ipdb> "
    assert re.search(r"(?s)Rank 2 cannot prompt.*waiting for ranks 0-1", cell.type("rank 2"))
    gate.open()
    cell.type("c")
    assert cell.text.endswith("[0-3] 10.0")


@pytest.mark.slow
def test_a_pause_outlasts_the_groups_timeout(bare):
    cell = bare.start("""
        %%spmd
        import datetime
        if rank == 1: breakpoint()
        dist.init_process_group(timeout=datetime.timedelta(seconds=5))
        world = id(dist.group.WORLD)
        if rank == 1: breakpoint()
        if rank < 2: (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
        total()
    """)
    for pause in (7, 16):  # the passing of time is what is tested
        cell.at_prompt()
        time.sleep(pause)
        assert "waiting" in cell.type("ranks")
        cell.type("c")
    assert cell.text.endswith("[0-3] 10.0")
    assert not any(snapshot["notes"] for snapshot in cell.snapshots)
    assert untouched(bare)


def test_a_failure_elsewhere_releases_nobody_until_the_pause_ends(four):
    cell = four.start("%%spmd\nassert rank != 0\nif rank == 1: breakpoint()\ntotal()")
    while "[2-3] waiting" not in (listing := cell.type("ranks")):
        pass
    assert "[0]   failed AssertionError" in listing
    cell.type("c")
    assert "which rank 0 never called" in cell.error


@pytest.mark.slow
def test_a_breakpoint_in_a_compiled_function(four):
    four.run(STEP)
    cell = four.start("%spmd torch.compile(step, backend='eager')(torch.ones(1)).item()")
    all_stopped(cell, "0-3").type("c")
    assert cell.text.endswith("[0-3] 4.0")


@pytest.mark.slow
def test_a_breakpoint_in_a_worker_process_says_that_it_was_skipped(four):
    loader = "torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: breakpoint())"
    assert "was skipped: a worker process" in four.run(f"%spmd ranks=0 list({loader})").text


@pytest.mark.slow
def test_with_no_prompt_a_breakpoint_fails_the_cell(four):
    error = four.fail("%spmd rank < 2 and breakpoint(); total()", stdin=False).error
    assert "RuntimeError: breakpoint() needs a prompt" in error
    assert four.by_rank("total()") == [10] * 4


def test_an_interrupt_at_the_prompt_ends_the_cell(four, stopped):
    four.interrupt()
    assert stopped.finish().error.endswith("The cell was interrupted on ranks 0-3.")
    assert "bdb" not in stopped.error
    assert untouched(four)


def test_a_rank_dies_while_it_is_stopped(four, stopped):
    stopped.type("rank 0")
    os.kill(int(stopped.type("p os.getpid()")), signal.SIGKILL)
    said = stopped.type("p 1")
    while stopped.at_prompt() == "(rank 0) ipdb> ":
        said += stopped.type("p 1")
    assert "Rank 0 died: it was killed by SIGKILL" in said
    stopped.type("c")
    assert "Rank 0 died" in stopped.error
    assert four.run("%spmd ranks=1-3 callable(step)").text == "[1-3] True"


def test_a_post_mortem_serves_every_rank_that_did_not_finish(four):
    four.fail("%%spmd\ndef work(n):\n    assert n != 20\n    dist.barrier()\nwork(rank * 10)")
    cell = four.start("%debug_rank")
    assert cell.at_prompt() == "(rank 2) ipdb> "
    assert cell.type("all p n > 25") == "[0-2] False\n[3]   True"
    assert "line 2, in work: AssertionError" in cell.type("ranks")
    cell.type("q")
    assert four.by_rank("total()") == [10] * 4
