"""Processes that die, and %spmd_restart."""

import os
import re
import signal

import psutil
import pytest

from ....harness.prelude import PRELUDE
from ....harness.waiting import eventually, is_alive
from .backends import on_gloo
from .test_stuck_ranks import HEALED, waited_in


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("__import__('ctypes').string_at(0)", "was killed by SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL (often for running out of memory)"),
        ("os.kill(os.getpid(), 15); time.sleep(999)", "was killed by SIGTERM"),
        ("os._exit(7)", "exited with code 7"),
    ],
)
def test_a_rank_dies_while_the_others_wait(four, backend, death, cause):
    cell = four.fail(f"%%spmd\nkept = rank\nif rank == 2: print('last words'); {death}\ntotal()")
    assert f"Rank 2 died: it {cause} on local1." in cell.error
    assert "[2] last words" in cell.text
    assert re.search(rf"\[0-1,3\] {waited_in('all_reduce')}", cell.error)
    assert "gloo" not in cell.error
    assert (
        "SIGKILL" in cause or f"{cause} on local1\n    cell {cell.number}, line 2\n" in cell.error
    )

    refusal = four.refuse("%spmd 1")
    assert "ranks=0-1,3 cells. %spmd_restart gives fresh ranks." in refusal
    assert four.run("%spmd ranks=0-1,3 kept").text == "[0-1,3] 0…3"
    assert "are closed, because rank 2 died" in four.fail("%spmd ranks=0-1,3 total()").error

    four.run("%spmd_restart")
    backend.prepare(four)
    assert four.by_rank("dist.init_process_group(**bound) or total()") == [10] * 4


def test_a_rank_that_is_killed_from_outside_was_last_seen_somewhere(four):
    victim = four.by_rank("os.getpid()")[3]
    cell = four.start("%%spmd\nif rank == 3: time.sleep(999)\nif rank: total()")
    cell.until(lambda cell: "waiting" in cell.states)
    os.kill(victim, signal.SIGKILL)
    assert f"last seen at cell {cell.number}, line 1" in cell.finish().error


def test_a_sharded_model_is_not_said_to_be_safe_after_a_death(trainer):
    error = trainer.fail("%spmd run = Fsdp(); rank == 2 and os._exit(1); run.train(1)").error
    assert "a dead rank's shards are lost" in error


def test_the_survivors_can_make_a_smaller_group(four):
    four.fail("%spmd os._exit(1) if rank == 3 else total()")
    smaller = "dist.destroy_process_group(); dist.init_process_group(rank=rank, world_size=3)"
    said = four.run(f"%spmd ranks=0-2 {smaller}; total()").text
    assert "Warning: this group is not all ranks" in said
    assert said.endswith("\n[0-2] 6.0")


@on_gloo
def test_mismatched_collectives_that_abort(four):
    cell = four.fail("%spmd dist.all_reduce(ones(1000 if rank == 1 else 10))")
    assert "was killed by SIGABRT" in cell.error
    assert "in all_reduce" in cell.error


@on_gloo
def test_a_restart_changes_the_world_within_what_is_held(bare):
    old = [psutil.Process(pid) for pid in bare.by_rank("os.getpid()")]
    assert "has room for nodes=2 procs=2" in bare.refuse("%spmd_restart procs=3")
    assert "a whole number from 1" in bare.refuse("%spmd_restart nodes=0")
    assert all(map(is_alive, old))
    try:
        for options, size in (("nodes=1", 2), ("procs=1", 1), ("--nodes 2", 2)):
            bare.run(f"%spmd_restart {options}")
            bare.run(PRELUDE)
            sums = bare.by_rank("dist.init_process_group() or (world_size, total())")
            assert sums == [(size, sum(range(size + 1)))] * size
        assert not any(map(is_alive, old))
        assert "2 ranks on 2 simulated nodes" in bare.run("%spmd_status").text
    finally:
        bare.run("%spmd_restart nodes=2 procs=2")


def test_a_cold_restart_that_cannot_import_ends_no_rank(notebook, tmp_path):
    (tmp_path / "site").mkdir()
    notebook.run("%allocate procs=2 env.PYTHONPATH=~/site")
    (tmp_path / "site" / "torch.py").write_text("raise ImportError")
    notebook.run("%spmd_restart\n%spmd import torch; kept = rank")
    assert "the ranks keep their variables" in notebook.refuse("%spmd_restart cold")
    assert notebook.by_rank("kept") == [0, 1]
    (tmp_path / "site" / "torch.py").unlink()
    notebook.run("%spmd_restart cold")
    assert notebook.by_rank("'kept' in globals()") == [False] * 2


def test_the_store_is_started_again(four):
    rank = psutil.Process(four.by_rank("dist.new_group() and os.getpid()")[0])
    ranks = four.by_rank("os.getpid()")
    (store,) = [each for each in rank.parent().children() if each.pid not in ranks]
    store.kill()
    store.wait()
    assert HEALED in four.fail("%spmd dist.new_group(backend='gloo')").error  # NCCL's needs none
    assert four.by_rank("total(dist.new_group()), total()") == [(10, 10)] * 4


def start_waiting(notebook):
    """Returns a cell in which all ranks but the last wait for it, and that rank's process."""
    notebook.run("%allocate nodes=2 procs=1")
    notebook.run(PRELUDE)
    last = psutil.Process(notebook.by_rank("dist.init_process_group() or os.getpid()")[-1])
    cell = notebook.start("%spmd print('in'); time.sleep(999 * rank); total()")
    return cell.until(lambda cell: cell.live == "[0-1] in"), last


def test_a_lost_template(notebook):
    cell, rank = start_waiting(notebook)
    rank.parent().kill()
    assert "Rank 1 died: it was lost with its parent process" in cell.finish().error
    notebook.run("%spmd_restart")
    assert notebook.by_rank("rank") == [0, 1]


def test_a_lost_agent(notebook):
    cell, rank = start_waiting(notebook)
    rank.parent().parent().kill()
    assert "Rank 1 died: it was lost with the agent on local1" in cell.finish().error
    eventually(lambda: not is_alive(rank))
    assert notebook.run("%spmd ranks=0 callable(total)").text == "[0] True"
    assert "Restart with nodes=1" in notebook.refuse("%spmd_restart")
    notebook.run("%spmd_restart nodes=1")
    assert notebook.by_rank("world_size") == [1]


def test_a_lost_hub(notebook):
    cell, rank = start_waiting(notebook)
    script = psutil.Process(int(rank.parents()[3].pid))
    (hub,) = (p for p in script.children(recursive=True) if p.cmdline()[2:3] == ["hub"])
    os.kill(hub.pid, signal.SIGKILL)
    assert "has ended: its hub was killed by SIGKILL" in cell.finish().error
    eventually(lambda: not is_alive(script))
